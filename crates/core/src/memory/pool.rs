//! The pool of device memory that a device's streams share.

mod growth;
mod segments;
mod spacing;
#[cfg(all(test, not(streamfence_loom)))]
mod tests;
mod tiers;

use std::mem;
use std::sync::Arc;

pub(crate) use growth::Upstream;
pub(crate) use spacing::Spacing;

use super::blocks::{BlockId, Blocks, Caller, Request, Taken};
use super::{MemoryHolder, MemoryStats, Points, Poison, Record, StreamCache, Timeline, holders};
use crate::backend::ALIGNMENT;
use crate::driver::Driver;
use crate::util::sync::{Mutex, MutexGuard};
use crate::{Fence, Result};
use segments::Segments;

pub(crate) struct Pool<T, S: Upstream = Arc<Driver>> {
    upstream: S,
    limit: usize,
    pub(crate) poison: Poison,
    /// Never held across a driver call, so dropping a buffer does not wait for one.
    state: Mutex<State<T>>,
    /// Held while growing or trimming, so that two threads do not both take the last of the limit.
    segments: Mutex<Segments<S::Memory>>,
}

pub(crate) struct State<T> {
    blocks: Blocks<T>,
    pub(crate) stats: MemoryStats,
    /// Resolves at the next release, if an allocation is waiting.
    released: Option<Fence>,
    pub(crate) spares: Spares,
    /// Whether a thread has found the lock taken since a cache was last offered.
    is_crowded: bool,
    caches: Vec<Arc<StreamCache<T>>>,
    /// How many of those are for resting blocks.
    resting_caches: usize,
    /// Streams that have ended since that last made the pool look at its held blocks.
    ended: usize,
}

/// Records with no memory. They hold their device, so they are kept only while a stream does too.
#[derive(Default)]
pub(crate) struct Spares {
    pub(crate) records: Vec<Record>,
    pub(crate) streams: usize,
}

/// Memory for one buffer, and the pool's lock, under which the caller finishes making that.
pub(crate) type Grant<'a, T> = (Taken<T>, MutexGuard<'a, State<T>>);

impl<T: Timeline> State<T> {
    #[inline(always)]
    fn take(&mut self, request: &Request) -> Option<Taken<T>> {
        let taken = self.blocks.take(request);
        if taken.is_some() {
            self.count(request.len as usize);
        }
        taken
    }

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
    pub(crate) fn serial(&self) -> u64 {
        self.stats.allocations
    }

    /// Takes a buffer's memory back. The caller resolves the fence, after unlocking.
    #[inline]
    #[must_use]
    pub(crate) fn release(&mut self, id: BlockId, len: usize, uses: Points<T>) -> Option<Fence> {
        self.stats.in_use -= len;
        self.stats.buffers -= 1;
        self.blocks.release(id, uses);
        self.released.take()
    }

    /// Opens a cache if the lock is crowded.
    #[inline(always)]
    pub(crate) fn offer(&mut self, cache: &Arc<StreamCache<T>>) {
        if mem::take(&mut self.is_crowded) {
            self.open_cache(cache, false);
        }
    }

    /// Does nothing while an allocation waits for the next release.
    fn open_cache(&mut self, cache: &Arc<StreamCache<T>>, rests: bool) {
        if self.released.is_none() && !cache.is_open() {
            cache.open(rests);
            self.resting_caches += usize::from(rests);
            self.caches.push(Arc::clone(cache));
        }
    }

    /// Closes the caches of one stream, or of all. The caller has a handle to the device.
    pub(crate) fn close_caches(&mut self, stream: Option<u64>) {
        self.close_caches_if(|cache| stream.is_none_or(|stream| stream == cache.stream));
    }

    fn close_caches_if(&mut self, is_meant: impl Fn(&StreamCache<T>) -> bool) {
        for cache in self.caches.extract_if(.., |cache| is_meant(cache)) {
            let (items, taken) = cache.close();
            self.stats.allocations += taken;
            self.resting_caches -= usize::from(cache.rests());
            for item in items {
                self.stats.in_use -= item.whole.bytes;
                self.stats.buffers -= 1;
                self.blocks.release(item.block, item.uses);
            }
        }
    }
}

impl<T: Timeline, S: Upstream> Pool<T, S> {
    pub(crate) fn new(upstream: S, limit: usize) -> Self {
        let (blocks, spares) = Default::default();
        let stats = MemoryStats { limit, ..MemoryStats::default() };
        let state = Mutex::new(State {
            blocks,
            stats,
            released: None,
            spares,
            is_crowded: false,
            caches: Vec::new(),
            resting_caches: 0,
            ended: 0,
        });
        Self { upstream, limit, poison: Poison::default(), state, segments: Mutex::default() }
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let state = self.gathered();
        MemoryStats { pending: state.blocks.held_bytes(), ..state.stats }
    }

    /// Looks at every block, under the lock.
    pub(crate) fn holders(&self, label: impl Fn(&T) -> String) -> Vec<MemoryHolder> {
        let state = &mut *self.gathered();
        holders::list(state.blocks.occupants(), state.stats, label)
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, State<T>> {
        // Streams' caches would only multiply loom's runs.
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
    pub(crate) fn allocate(
        &self,
        bytes: usize,
        stream: u64,
        caller: Caller,
    ) -> Result<Grant<'_, T>> {
        let Some(request) = self.request(bytes, stream, caller) else {
            return Err(self.out_of_memory(bytes, None));
        };
        let mut state = self.lock();
        if let Some(taken) = state.take(&request) {
            return Ok((taken, state));
        }
        drop(state);
        self.search(&request).map_or_else(|| self.grow(bytes, &request), Ok)
    }

    /// The same, if a block is quick to find. Handing that to `finish` where it lies saves a third of
    /// an allocation's time.
    #[inline(always)]
    pub(crate) fn allocate_quickly<R>(
        &self,
        bytes: usize,
        stream: u64,
        caller: Caller,
        finish: impl FnOnce(&mut Taken<T>, MutexGuard<'_, State<T>>) -> R,
    ) -> Option<R> {
        let (request, mut state) = (self.request(bytes, stream, caller)?, self.lock());
        let mut taken = state.blocks.take(&request);
        let taken = taken.as_mut()?;
        state.count(request.len as usize);
        Some(finish(taken, state))
    }

    /// A held block keeps its streams' records, and only a lack of free blocks would release it
    /// otherwise. Looking takes a step for each stream, so it is done once in as many ends.
    pub(crate) fn note_end_of_stream(&self) {
        let mut state = self.lock();
        state.ended += 1;
        if state.ended > state.spares.streams {
            state.ended = 0;
            state.blocks.reclaim(|range| self.poison.clear(range));
        }
    }

    /// Hands back everything. No buffer is left, and the device has stopped.
    pub(crate) fn clear(&self) {
        let mut segments = self.segments.lock();
        let blocks = mem::take(&mut self.lock().blocks);
        drop(blocks);
        *segments = Segments::default();
    }

    /// The size of the block for a request, unless that is over the limit.
    #[inline]
    fn padded(&self, bytes: usize) -> Option<usize> {
        bytes.checked_next_multiple_of(ALIGNMENT).filter(|len| *len <= self.limit)
    }

    #[inline]
    fn request(&self, bytes: usize, stream: u64, caller: Caller) -> Option<Request> {
        let len = self.padded(bytes)?;
        Some(Request { len: len as u64, stream, latest: u64::MAX, tiers: tiers::of(len), caller })
    }

    #[cold]
    fn search(&self, request: &Request) -> Option<Grant<'_, T>> {
        let mut state = self.reclaimed();
        let taken = state.blocks.search(request)?;
        state.count(request.len as usize);
        Some((taken, state))
    }

    /// Like [`reclaimed`](Self::reclaimed), with no block in a stream's cache either.
    fn gathered(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.lock();
        state.close_caches(None);
        state.blocks.reclaim(|range| self.poison.clear(range));
        state
    }

    /// The state, with no block held by work that has finished.
    fn reclaimed(&self) -> MutexGuard<'_, State<T>> {
        let mut state = self.lock();
        state.blocks.reclaim(|range| self.poison.clear(range));
        state
    }
}
