//! The pool of device memory that a device's streams share.

use std::mem;
use std::sync::Arc;

use super::blocks::Blocks;
use super::{Marks, Points};
use crate::backend::{ALIGNMENT, DevicePtr};
use crate::native::{DeviceMemory, Driver};
use crate::server::Lane;
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

const MIB: usize = 1 << 20;

/// A device's memory use, in bytes. Each buffer counts as a multiple of 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by buffers that have not been dropped.
    pub in_use: usize,
    /// Taken from the driver: what is in use, what unfinished work needs, and what is cached.
    pub reserved: usize,
    /// The most that has been in use at once.
    pub peak: usize,
}

pub(crate) struct Pool {
    driver: Arc<Driver>,
    /// The configured limit, or the device's size if that is less.
    limit: usize,
    pub(crate) marks: Marks,
    /// Never held across a driver call, so dropping a buffer does not wait for one.
    state: Mutex<State>,
    /// Held while growing or trimming, so that two threads do not both take the last of the limit.
    segments: Mutex<Vec<DeviceMemory>>,
}

#[derive(Default)]
struct State {
    blocks: Blocks<Lane>,
    stats: MemoryStats,
}

type Taken = (u64, Points<Lane>);

impl State {
    fn count(&mut self, len: usize, taken: Option<Taken>) -> Option<Taken> {
        let taken = taken?;
        self.stats.in_use += len;
        self.stats.peak = self.stats.peak.max(self.stats.in_use);
        Some(taken)
    }
}

impl Pool {
    pub(crate) fn new(driver: &Arc<Driver>, limit: usize) -> Self {
        Self {
            driver: Arc::clone(driver),
            limit,
            marks: Marks::default(),
            state: Mutex::default(),
            segments: Mutex::default(),
        }
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        self.state.lock().stats
    }

    /// Gives memory for use on `stream`, and the unfinished uses that come with it.
    pub(crate) fn allocate(&self, bytes: usize, stream: u64) -> Result<(DevicePtr, Points<Lane>)> {
        let len = bytes.checked_next_multiple_of(ALIGNMENT).filter(|len| *len <= self.limit);
        let len = len.ok_or_else(|| self.out_of_memory(bytes, None))?;
        let (address, inherited) = match self.take(len, stream) {
            Some(taken) => taken,
            None => self.grow(len, stream).map_err(|cause| match cause {
                Some(cause) if cause.kind() != ErrorKind::OutOfMemory => cause,
                cause => self.out_of_memory(bytes, cause),
            })?,
        };
        Ok((DevicePtr(address), inherited))
    }

    pub(crate) fn release(&self, address: DevicePtr, bytes: usize, unfinished: Points<Lane>) {
        let len = bytes.next_multiple_of(ALIGNMENT);
        if unfinished.is_empty() {
            self.marks.clear(address.0..address.0 + len as u64);
        }
        let mut state = self.state.lock();
        state.stats.in_use -= len;
        state.blocks.release(address.0, unfinished);
    }

    /// Hands back every segment that is wholly free.
    pub(crate) fn trim(&self) {
        self.shed(&mut self.segments.lock());
    }

    /// Hands back everything. No buffer is left, and the device has stopped.
    pub(crate) fn clear(&self) {
        let state = mem::take(&mut *self.state.lock());
        drop(state);
        self.segments.lock().clear();
    }

    fn take(&self, len: usize, stream: u64) -> Option<Taken> {
        let mut state = self.state.lock();
        let taken = state.blocks.take(len as u64, stream).or_else(|| {
            state.blocks.reclaim(|range| self.marks.clear(range));
            state.blocks.take(len as u64, stream)
        });
        state.count(len, taken)
    }

    /// Fails with the driver's error, or with none if the limit is in the way.
    fn grow(&self, len: usize, stream: u64) -> Result<Taken, Option<Error>> {
        let mut segments = self.segments.lock();
        // Another thread may have grown the pool meanwhile.
        if let Some(taken) = self.take(len, stream) {
            return Ok(taken);
        }
        let room = || self.limit - self.stats().reserved;
        let obtain = |bytes: usize| match bytes.min(room() / ALIGNMENT * ALIGNMENT) {
            bytes if bytes < len => Err(None),
            bytes => DeviceMemory::new(&self.driver, bytes).map_err(Some),
        };
        let segment = match obtain(self.segment_size(len)) {
            Err(Some(error)) if error.kind() != ErrorKind::OutOfMemory => return Err(Some(error)),
            Ok(segment) => segment,
            Err(_) => {
                let mut state = self.state.lock();
                let joined = state.blocks.take_joined(len as u64, stream);
                if let Some(taken) = state.count(len, joined) {
                    return Ok(taken);
                }
                drop(state);
                self.shed(&mut segments);
                obtain(len)?
            }
        };
        let mut state = self.state.lock();
        state.stats.reserved += segment.bytes;
        crate::report::pool_grew(segment.bytes, state.stats.reserved);
        state.blocks.add_segment(segment.address.0, segment.bytes as u64);
        segments.push(segment);
        let taken = state.blocks.take(len as u64, stream);
        state.count(len, taken).ok_or(None)
    }

    /// Small requests share a segment, but one small buffer should not pin much of a tight limit.
    fn segment_size(&self, len: usize) -> usize {
        let shared = if len <= MIB { 2 * MIB } else { 32 * MIB };
        len.max(shared.min(self.limit / 16).next_multiple_of(ALIGNMENT))
    }

    fn shed(&self, segments: &mut Vec<DeviceMemory>) {
        let mut state = self.state.lock();
        state.blocks.reclaim(|range| self.marks.clear(range));
        let free: Vec<_> = segments
            .extract_if(.., |segment| {
                state.blocks.remove_segment(segment.address.0, segment.bytes as u64)
            })
            .collect();
        state.stats.reserved -= free.iter().map(|segment| segment.bytes).sum::<usize>();
        drop(state);
        drop(free);
    }

    #[cold]
    fn out_of_memory(&self, bytes: usize, cause: Option<Error>) -> Error {
        let MemoryStats { in_use, reserved, .. } = self.stats();
        let obstacle = match &cause {
            Some(cause) => format!("the driver has no more ({})", cause.message()),
            None => format!("the limit is {}", self.limit),
        };
        let message = format!(
            "cannot allocate {bytes} bytes: {in_use} are in use, {reserved} are reserved, and \
             {obstacle}; drop buffers, or wait for the work that uses dropped ones"
        );
        let error = Error::new(ErrorKind::OutOfMemory, message);
        match cause.and_then(|cause| cause.native_code()) {
            Some(code) => error.with_native_code(code),
            None => error,
        }
    }
}
