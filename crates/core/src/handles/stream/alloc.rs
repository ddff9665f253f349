//! Allocating buffers, at once or when there is room.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;

use super::Stream;
use crate::handles::buffer::SharedStorage;
use crate::memory::Caller;
use crate::util::error::Site;
use crate::{Buffer, ErrorKind, Fence, FenceFuture, Result};

impl Stream {
    /// Allocates a buffer whose bytes are arbitrary. It may be memory that this stream's earlier
    /// work is still using, so another stream's first use of it may wait for that work.
    #[inline]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        match self.allocate(len, Location::caller()) {
            Err(error) => Err(error.during(&self.site(&"alloc"))),
            buffer => buffer,
        }
    }

    #[inline]
    pub(super) fn allocate<T: Pod>(&self, len: usize, caller: Caller) -> Result<Buffer<T>> {
        let (device, lane) = (self.device(), self.lane());
        Buffer::allocate(device, len, |bytes| {
            let allocate = move || SharedStorage::allocate(device, lane, bytes, caller);
            lane.server.making_room(self.blocks, allocate)
        })
    }

    /// Like [`alloc`](Self::alloc), but waits while dropped buffers that unfinished work still uses
    /// are in the way. Await the result, or call [`wait_sync`](Allocation::wait_sync).
    ///
    /// It gives [`ErrorKind::OutOfMemory`] as soon as the end of that work would not make room: it
    /// never waits for a buffer to be dropped.
    ///
    /// ```
    /// # use streamfence::Config;
    /// let device = streamfence::open_with("auto", Config::default().memory_limit(1 << 20))?;
    /// let (first, second) = (device.stream()?, device.stream()?);
    /// drop(first.zeros::<u8>(1 << 20)?);
    /// let buffer = second.alloc_when_free::<u8>(1 << 20).wait_sync()?;
    /// assert_eq!(buffer.len(), 1 << 20);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    #[track_caller]
    pub fn alloc_when_free<T: Pod>(&self, len: usize) -> Allocation<T> {
        let site = self.site(&"alloc_when_free");
        Allocation { stream: self.clone(), len, site, obstacle: None, element: PhantomData }
    }
}

/// The future of [`Stream::alloc_when_free`].
///
/// It reserves nothing, so dropping it is harmless, and other allocations may get the memory first.
/// Polling never waits for work, but may ask the driver for memory as [`Stream::alloc`] does.
#[must_use = "nothing is allocated until this is awaited or waited for"]
pub struct Allocation<T> {
    stream: Stream,
    len: usize,
    site: Site,
    obstacle: Option<FenceFuture>,
    element: PhantomData<fn() -> T>,
}

enum Attempt<T> {
    Over(Result<Buffer<T>>),
    RetryAfter(Fence),
}

impl<T: Pod> Allocation<T> {
    /// Blocks this thread until there is a buffer, or waiting cannot make room.
    pub fn wait_sync(self) -> Result<Buffer<T>> {
        loop {
            match self.attempt() {
                Attempt::Over(outcome) => return outcome,
                // Failed work frees its memory too, and a lost device shows in the next attempt.
                Attempt::RetryAfter(obstacle) => drop(obstacle.wait_sync()),
            }
        }
    }

    fn attempt(&self) -> Attempt<T> {
        let (device, lane) = (self.stream.device(), self.stream.lane());
        let storage = |bytes| SharedStorage::allocate(device, lane, bytes, self.site.location());
        let allocate =
            || Buffer::allocate(device, self.len, storage).map_err(|e| e.during(&self.site));
        let is_short = |outcome: &Result<_>| {
            outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
        };
        let outcome = allocate();
        if !is_short(&outcome) {
            return Attempt::Over(outcome);
        }
        let prospects = lane.server.pool.prospects(self.len.saturating_mul(size_of::<T>()));
        let shared = lane.server.hurry_shared_memory();
        // What became free before the pool was asked is not among the prospects.
        match (allocate(), prospects) {
            (outcome, Some((released, commands))) if is_short(&outcome) => {
                let done = commands.iter().map(|point| point.timeline.fence_at(point.number));
                Attempt::RetryAfter(Fence::any(done.chain([released]).chain(shared)))
            }
            (outcome, None) if is_short(&outcome) => {
                shared.map_or(Attempt::Over(outcome), Attempt::RetryAfter)
            }
            (outcome, _) => Attempt::Over(outcome),
        }
    }
}

impl<T: Pod> Future for Allocation<T> {
    type Output = Result<Buffer<T>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            if let Some(obstacle) = &mut self.obstacle {
                drop(ready!(Pin::new(obstacle).poll(context)));
            }
            match self.attempt() {
                Attempt::Over(outcome) => return Poll::Ready(outcome),
                Attempt::RetryAfter(obstacle) => self.obstacle = Some(obstacle.into_future()),
            }
        }
    }
}

impl<T> fmt::Debug for Allocation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = std::any::type_name::<T>();
        write!(f, "Allocation([{element}; {}] for {:?})", self.len, self.stream)
    }
}
