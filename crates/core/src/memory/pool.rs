//! The pool of device memory that a device's streams share.

mod growth;
#[cfg(all(test, not(streamfence_loom)))]
mod tests;

use std::mem;
use std::sync::Arc;

pub(crate) use growth::Source;

use super::blocks::{BlockId, Blocks, Taken};
use super::storage::Spares;
use super::{Marks, MemoryStats, Points, Shelf, Timeline};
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
    /// Whether a thread has found the lock taken since a shelf was last offered.
    is_crowded: bool,
    shelves: Vec<Arc<Shelf<T>>>,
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

    /// Opens a shelf if the lock is crowded, unless an allocation waits for the next release.
    #[inline]
    pub(super) fn offer(&mut self, shelf: &Arc<Shelf<T>>) {
        if mem::take(&mut self.is_crowded) && self.released.is_none() && !shelf.is_open() {
            shelf.open();
            self.shelves.push(Arc::clone(shelf));
        }
    }

    /// Closes the shelves of one stream, or of all. The caller has a handle to the device.
    pub(super) fn close_shelves(&mut self, stream: Option<u64>) {
        for shelf in self.shelves.extract_if(.., |shelf| stream.is_none_or(|s| s == shelf.stream)) {
            let (items, taken) = shelf.close();
            self.stats.allocations += taken;
            for item in items {
                self.stats.in_use -= item.whole.bytes;
                self.stats.buffers -= 1;
                self.blocks.release(item.block, item.uses);
            }
        }
    }
}

impl<T: Timeline, S: Source> Pool<T, S> {
    pub(crate) fn new(source: S, limit: usize) -> Self {
        let (blocks, spares) = Default::default();
        let stats = MemoryStats { limit, ..MemoryStats::default() };
        let state = Mutex::new(State {
            blocks,
            stats,
            released: None,
            spares,
            is_crowded: false,
            shelves: Vec::new(),
        });
        Self { source, limit, marks: Marks::default(), state, segments: Mutex::default() }
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let state = self.gathered();
        MemoryStats { pending: state.blocks.held_bytes(), ..state.stats }
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State<T>> {
        // Shelves would only multiply loom's runs.
        if cfg!(streamfence_loom) {
            return self.state.lock();
        }
        self.state.try_lock().unwrap_or_else(|| {
            let mut state = self.state.lock();
            state.is_crowded = true;
            state
        })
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

    /// Like [`reclaimed`](Self::reclaimed), with no block on a shelf either.
    fn gathered(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.lock();
        state.close_shelves(None);
        state.blocks.reclaim(|range| self.marks.clear(range));
        state
    }

    /// The state, with no block held by work that has finished.
    fn reclaimed(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.lock();
        state.blocks.reclaim(|range| self.marks.clear(range));
        state
    }
}
