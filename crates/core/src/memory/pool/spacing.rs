//! Memory for streams that reorder.
//!
//! A dropped buffer's block would go straight to the stream's next buffer. The two then conflict, and
//! work that is independent runs in a row. So such a stream leaves its latest blocks alone.
//!
//! That changes addresses from one step to the next, and each change costs a node's rewrite. So a
//! stream that has finished its work starts afresh, and a step that is waited for gets the same ones.

use std::sync::Arc;

use super::{Grant, Pool, State, Upstream};
use crate::memory::blocks::{Caller, LARGEST_SPACED, Request};
use crate::memory::stream_cache::CACHE_BYTES;
use crate::memory::{Item, StreamCache, Timeline};

/// A block rests for this many commands, which no batch is longer than.
pub(super) const SPACING: u64 = 128;
/// The most that rests on all streams together, or else this share of the limit.
const MOST_BYTES: usize = 32 << 20;
const MOST_SHARE: usize = 16;

/// Which of its dropped blocks a stream may take now.
#[derive(Clone, Copy)]
pub(crate) struct Spacing {
    stream: u64,
    /// No later command may have used the block.
    latest: u64,
    starts_afresh: bool,
}

impl Spacing {
    /// For a stream whose last command has this number.
    pub(crate) fn of(stream: &impl Timeline, last: u64) -> Self {
        let (latest, starts_afresh) = (last.saturating_sub(SPACING), stream.completed() >= last);
        Self { stream: stream.id(), latest, starts_afresh }
    }
}

impl<T: Timeline> StreamCache<T> {
    /// The quick way to [`allocate_spaced`](Pool::allocate_spaced). Starting afresh is left to that.
    pub(crate) fn take_spaced(
        &self,
        len: usize,
        spacing: Spacing,
        caller: Caller,
    ) -> Option<Item<T>> {
        (!spacing.starts_afresh).then(|| self.take_rested(len, caller, spacing.latest))?
    }
}

impl<T: Timeline> State<T> {
    /// A cache counts as full.
    fn resting_bytes(&self) -> usize {
        self.blocks.reordered_bytes() + self.resting_caches * CACHE_BYTES
    }
}

impl<T: Timeline, S: Upstream> Pool<T, S> {
    fn most_resting(&self) -> usize {
        MOST_BYTES.min(self.limit / MOST_SHARE)
    }

    /// Opens a stream's cache for its resting blocks, if that leaves half their room to the pool.
    pub(crate) fn offer_rest(&self, state: &mut State<T>, cache: &Arc<StreamCache<T>>) {
        if state.resting_bytes() + CACHE_BYTES <= self.most_resting() / 2 {
            state.open_cache(cache, true);
        }
    }

    /// Gives memory that the stream's commands have not used lately, if that can be spared.
    pub(crate) fn allocate_spaced(
        &self,
        bytes: usize,
        Spacing { stream: id, latest, starts_afresh }: Spacing,
        caller: Caller,
    ) -> Option<Grant<'_, T>> {
        let request = self.request(bytes, id, caller).filter(|it| it.len <= LARGEST_SPACED)?;
        let request = Request { latest, ..request };
        let (most, mut state) = (self.most_resting(), self.lock());
        if starts_afresh {
            state.close_caches(Some(id));
            state.blocks.reclaim_from(id..=id, |range| self.poison.clear(range));
        }
        if state.resting_bytes() >= most {
            // Their streams may be idle.
            state.close_caches_if(StreamCache::rests);
            state.blocks.reclaim(|range| self.poison.clear(range));
            if state.resting_bytes() >= most {
                return None;
            }
        }
        if let Some(taken) = state.take(&request) {
            return Some((taken, state));
        }
        let has_room = self.limit - state.stats.reserved >= 2 * most;
        drop(state);
        // No stream has this id, so only free blocks will do.
        let request = Request { stream: 0, ..request };
        self.search(&request).or_else(|| {
            if !has_room || self.segments.lock().is_refused {
                return None;
            }
            self.grow(bytes, &request).inspect_err(|_| self.segments.lock().is_refused = true).ok()
        })
    }
}
