//! Uploads, a chunk at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use super::{Action, Effect, Operands, Outcome, Part, Performer};
use crate::backend::Transfer;
use crate::memory::{Budget, CHUNK, Permit, Region, Staged};
use crate::server::flight::QUICK_COPY;
use crate::server::{Lane, Server};
use crate::util::helpers::{Foreign, HelperPool};
use crate::util::scoped::share;
use crate::util::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// The staging that an upload cycles through if it cannot all be staged.
pub(crate) const WINDOW: usize = 16 * CHUNK;
/// Up to this size, the pinned pool's lock would be most of an upload's cost.
pub(crate) const TINY: usize = 256;
/// Waking a helper pays only if it has this much to copy.
const BYTES_PER_THREAD: usize = 2 * CHUNK;

/// The pieces in which an upload cycles through a window.
pub(crate) fn chunk_size(window: usize) -> usize {
    window.div_ceil(4).min(CHUNK)
}

pub(super) fn threads_for(server: &Server, bytes: usize) -> usize {
    (bytes / BYTES_PER_THREAD).clamp(1, server.config.copy_threads)
}

/// Unlike a plain cast, this takes elements of no size.
pub(crate) fn bytes_of<T: Pod>(elements: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(elements).unwrap_or_default()
}

/// Staged bytes, their place in the upload, and the room that they take.
pub(crate) struct Chunk {
    staged: Staged,
    offset: usize,
    _room: Option<Permit>,
}

impl Chunk {
    pub(crate) fn new(
        mut staged: Staged,
        data: &[u8],
        offset: usize,
        room: Option<Permit>,
    ) -> Self {
        staged.bytes().copy_from_slice(data);
        Self { staged, offset, _room: room }
    }

    pub(super) fn bytes(&mut self) -> &[u8] {
        self.staged.bytes()
    }

    /// Uploads it, and gives its size. The flight keeps it even if the call is lost with the device.
    pub(super) fn send(self, on: &mut Performer<'_>, to: Region) -> Result<usize> {
        let bytes = self.staged.len();
        let sent = on.transfer(bytes, |stream| stream.upload(to.at(self.offset), &self.staged));
        on.flight.keep(self);
        sent.map(|()| bytes)
    }
}

/// The chunks of a large upload, which threads stage in any order while others are on their way.
///
/// They share a window that no later command can take. If they competed for the stream's room,
/// commands behind the upload could take it all, and neither would ever finish.
pub(crate) struct Feed {
    window: Arc<Budget>,
    /// None once the upload is over.
    chunks: Mutex<Option<VecDeque<Result<Chunk>>>>,
}

impl Feed {
    pub(crate) fn new(window: Arc<Budget>) -> Arc<Self> {
        Arc::new(Self { window, chunks: Mutex::new(Some(VecDeque::new())) })
    }

    /// Stages `data` in chunks of `size`, and returns whether the upload took them all.
    pub(crate) fn supply(&self, lane: &Arc<Lane>, data: &[u8], size: usize) -> bool {
        let (next, supplied) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let threads = threads_for(&lane.server, data.len());
        share(threads, &|| {
            while let offset = next.fetch_add(size, Relaxed)
                && offset < data.len()
            {
                let piece = &data[offset..data.len().min(offset + size)];
                let chunk = self.window.acquire(piece.len(), true).and_then(|room| {
                    Ok(Chunk::new(
                        lane.server.staging.take_guarded(piece.len())?,
                        piece,
                        offset,
                        Some(room),
                    ))
                });
                let is_good = chunk.is_ok();
                let Some(()) = self.chunks.lock().as_mut().map(|queue| queue.push_back(chunk))
                else {
                    return;
                };
                lane.nudge();
                if !is_good {
                    return;
                }
                supplied.fetch_add(piece.len(), Relaxed);
            }
        });
        supplied.into_inner() == data.len()
    }
}

/// Bytes that an upload owns.
trait Owned: Send + Sync {
    fn bytes(&self) -> &[u8];
}

impl<T: Pod + Send + Sync> Owned for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytes_of(self)
    }
}

pub(crate) struct Upload {
    sent: usize,
    supply: Supply,
}

enum Supply {
    Whole(Option<Chunk>),
    /// It will probably join a batch as a kernel's argument, and so is staged only if it goes alone.
    Tiny(Box<[u8]>, Option<Permit>),
    /// The submitter is staging it, within a window of its own.
    Submitter(Arc<Feed>),
    /// Staged only when its turn comes, so that a backlog of these pins nothing.
    Owned(Foreign<Box<dyn Owned>>),
    /// Helpers are staging what was owned, within the flight's window.
    Helpers(Arc<Feed>),
}

impl Upload {
    pub(crate) fn whole(chunk: Chunk) -> Self {
        Self { sent: 0, supply: Supply::Whole(Some(chunk)) }
    }

    pub(crate) fn tiny(data: &[u8], room: Permit) -> Self {
        Self { sent: 0, supply: Supply::Tiny(data.into(), Some(room)) }
    }

    pub(crate) fn fed(feed: &Arc<Feed>) -> Self {
        Self { sent: 0, supply: Supply::Submitter(Arc::clone(feed)) }
    }

    pub(crate) fn owned<T: Pod + Send + Sync>(data: Vec<T>) -> Self {
        Self { sent: 0, supply: Supply::Owned(Foreign::new(Box::new(data))) }
    }

    fn next_chunk(
        &mut self,
        bytes: usize,
        lane: &Arc<Lane>,
        window: &Arc<Budget>,
    ) -> Option<Result<Chunk>> {
        let data = match &mut self.supply {
            Supply::Whole(chunk) => return chunk.take().map(Ok),
            Supply::Tiny(data, room) => {
                if let Some(staged) = lane.server.staging.try_take(bytes) {
                    return Some(Ok(Chunk::new(staged, data, 0, room.take())));
                }
                *self = Self::owned(data.to_vec());
                return self.next_chunk(bytes, lane, window);
            }
            Supply::Submitter(feed) | Supply::Helpers(feed) => {
                return feed.chunks.lock().as_mut()?.pop_front();
            }
            Supply::Owned(data) => data,
        };
        if bytes <= QUICK_COPY
            && let Some(room) = window.try_acquire(bytes)
            && let Some(staged) = lane.server.staging.try_take(bytes)
        {
            return Some(Ok(Chunk::new(staged, data.get()?.bytes(), 0, Some(room))));
        }
        let (data, feed, lane) = (data.take()?, Feed::new(Arc::clone(window)), Arc::clone(lane));
        let size = chunk_size(window.limit());
        self.supply = Supply::Helpers(Arc::clone(&feed));
        HelperPool::Copies.spawn(move || {
            feed.supply(&lane, data.bytes(), size);
            drop(Foreign::new(data));
        });
        None
    }
}

impl Drop for Upload {
    /// After a failure or an abort, threads may still be staging, or waiting for room to.
    fn drop(&mut self) {
        if let Supply::Submitter(feed) | Supply::Helpers(feed) = &self.supply {
            let unsent = feed.chunks.lock().take();
            drop(unsent);
        }
        if let Supply::Submitter(feed) = &self.supply {
            feed.window.close(&Error::untraced(ErrorKind::Shutdown, "the upload was dropped"));
        }
    }
}

impl Action for Upload {
    fn effect(&self) -> Effect {
        let is_here = matches!(self.supply, Supply::Whole(_) | Supply::Tiny(..));
        if is_here { Effect::Brief } else { Effect::Involved }
    }

    fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome> {
        let [to] = operands.regions();
        if on.failure.is_some() {
            return Ok(Outcome::Done);
        }
        match self.next_chunk(to.bytes, on.flight.lane(), on.flight.window()) {
            None => return Ok(Outcome::Held(None)),
            Some(Ok(chunk)) => self.sent += chunk.send(on, to)?,
            Some(Err(error)) => on.fail(error)?,
        }
        Ok(if self.sent == to.bytes { Outcome::Done } else { Outcome::Advanced })
    }

    fn part(&mut self, server: &Server, operands: &Operands) -> Part {
        let bytes = match &mut self.supply {
            Supply::Whole(chunk) => chunk.as_mut().map(Chunk::bytes),
            Supply::Tiny(data, _) => Some(&**data),
            Supply::Owned(data) => data.get().map(|data| data.bytes()),
            Supply::Submitter(_) | Supply::Helpers(_) => None,
        };
        let ([to], Some(bytes)) = (operands.regions(), bytes) else { return Part::LARGE_TRANSFER };
        Part::transfer(server, Transfer::Write { to: to.address, bytes }, None)
    }
}

/// An upload straight from the user's pinned memory.
pub(crate) struct WritePinned(pub(crate) Arc<Staged>);

impl Action for WritePinned {
    fn effect(&self) -> Effect {
        Effect::Brief
    }

    fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome> {
        let [to] = operands.regions();
        let asked = on.transfer(to.bytes, |stream| stream.upload(to.address, &self.0));
        on.flight.keep(Arc::clone(&self.0));
        asked.map(|()| Outcome::Done)
    }

    fn part(&mut self, server: &Server, operands: &Operands) -> Part {
        let [to] = operands.regions();
        // SAFETY: the memory came with the command, and nobody can write it until that is done.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.start().as_ptr(), self.0.len()) };
        Part::transfer(server, Transfer::Write { to: to.address, bytes }, None)
    }
}
