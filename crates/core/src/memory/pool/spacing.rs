//! Memory for streams that reorder.
//!
//! A dropped buffer's block would go straight to the stream's next buffer. The two then conflict, and
//! work that is independent runs in a row. So such a stream leaves its latest blocks alone.
//!
//! That changes addresses from one step to the next, and each change costs a node's rewrite. So a
//! stream that has finished its work starts afresh, and a step that is waited for gets the same ones.

use super::{Grant, Pool, Upstream};
use crate::memory::Timeline;
use crate::memory::blocks::{Caller, LARGEST_SPACED, Request};

/// A block rests for this many commands, which no batch is longer than.
pub(super) const SPACING: u64 = 128;
/// The most that rests on all streams together, or else this share of the limit.
const MOST_BYTES: usize = 32 << 20;
const MOST_SHARE: usize = 16;

impl<T: Timeline, S: Upstream> Pool<T, S> {
    /// Gives memory that the stream's commands up to `last` have not used lately, if that can be spared.
    pub(crate) fn allocate_spaced(
        &self,
        bytes: usize,
        stream: &T,
        last: u64,
        caller: Caller,
    ) -> Option<Grant<'_, T>> {
        let id = stream.id();
        let request = self.request(bytes, id, caller).filter(|it| it.len <= LARGEST_SPACED)?;
        let request = Request { latest: last.saturating_sub(SPACING), ..request };
        let most = MOST_BYTES.min(self.limit / MOST_SHARE);
        let mut state = self.lock();
        if stream.completed() >= last {
            state.blocks.reclaim_from(id..=id, |range| self.poison.clear(range));
        }
        if state.blocks.reordered_bytes() >= most {
            state.blocks.reclaim(|range| self.poison.clear(range));
            if state.blocks.reordered_bytes() >= most {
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
