//! The pool of device memory that a device's streams share.

mod growth;
#[cfg(all(test, not(streamfence_loom)))]
mod tests;

use std::mem;
use std::sync::Arc;

pub(crate) use growth::Source;

use super::blocks::{BlockId, Blocks, Taken};
use super::storage::Spares;
use super::{Marks, MemoryStats, Points, Timeline};
use crate::backend::ALIGNMENT;
use crate::native::Driver;
use crate::server::Lane;
use crate::sync::{Mutex, MutexGuard};
use crate::{Fence, Result};
use growth::Segment;

pub(crate) struct Pool<T = Lane, S: Source = Arc<Driver>> {
    source: S,
    limit: usize,
    pub(crate) marks: Marks,
    /// Never held across a driver call, so dropping a buffer does not wait for one.
    state: Mutex<State<T>>,
    /// Held while growing or trimming, so that two threads do not both take the last of the limit.
    segments: Mutex<Vec<Segment<S>>>,
}

pub(super) struct State<T> {
    blocks: Blocks<T>,
    pub(super) stats: MemoryStats,
    /// Resolves at the next release, if an allocation is waiting.
    released: Option<Fence>,
    pub(super) spares: Spares,
}

/// Memory for one buffer, and the pool's lock, under which the caller finishes making that.
pub(super) type Grant<'a, T> = (Taken<T>, MutexGuard<'a, State<T>>);

impl<T: Timeline> State<T> {
    /// Counts a new buffer.
    #[inline]
    fn count(&mut self, len: usize) {
        self.stats.in_use += len;
        self.stats.peak = self.stats.peak.max(self.stats.in_use);
        self.stats.buffers += 1;
        self.stats.allocations += 1;
    }

    /// A number for the buffer just allocated, which no other has.
    #[inline]
    pub(super) fn serial(&self) -> u64 {
        self.stats.allocations
    }

    /// Takes a buffer's memory back. The caller resolves the fence, after unlocking.
    #[inline]
    #[must_use]
    pub(super) fn release(&mut self, id: BlockId, len: usize, uses: Points<T>) -> Option<Fence> {
        self.stats.in_use -= len;
        self.stats.buffers -= 1;
        self.blocks.release(id, uses);
        self.released.take()
    }
}

impl<T: Timeline, S: Source> Pool<T, S> {
    pub(crate) fn new(source: S, limit: usize) -> Self {
        let (blocks, spares) = Default::default();
        let stats = MemoryStats { limit, ..MemoryStats::default() };
        let state = Mutex::new(State { blocks, stats, released: None, spares });
        Self { source, limit, marks: Marks::default(), state, segments: Mutex::default() }
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let state = self.reclaimed();
        MemoryStats { pending: state.blocks.held_bytes(), ..state.stats }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock()
    }

    /// Gives memory for use on `stream`. There is at least one byte.
    #[inline]
    pub(super) fn allocate(&self, bytes: usize, stream: u64) -> Result<Grant<'_, T>> {
        let Some(len) = self.padded(bytes) else { return Err(self.out_of_memory(bytes, None)) };
        let mut state = self.lock();
        if let Some(taken) = state.blocks.take(len as u64, stream) {
            state.count(len);
            return Ok((taken, state));
        }
        drop(state);
        self.search(len, stream).map_or_else(|| self.grow(bytes, len, stream), Ok)
    }

    /// Hands back everything. No buffer is left, and the device has stopped.
    pub(crate) fn clear(&self) {
        let mut segments = self.segments.lock();
        let blocks = mem::take(&mut self.lock().blocks);
        drop(blocks);
        segments.clear();
    }

    /// The size of the block for a request, unless that is over the limit.
    #[inline]
    fn padded(&self, bytes: usize) -> Option<usize> {
        bytes.checked_next_multiple_of(ALIGNMENT).filter(|len| *len <= self.limit)
    }

    #[cold]
    fn search(&self, len: usize, stream: u64) -> Option<Grant<'_, T>> {
        let mut state = self.reclaimed();
        let taken = state.blocks.search(len as u64, stream)?;
        state.count(len);
        Some((taken, state))
    }

    /// The state, with no block held by work that has finished.
    fn reclaimed(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.lock();
        state.blocks.reclaim(|range| self.marks.clear(range));
        state
    }
}
