//! Moving a vacant block into and out of the indices that find it. Free blocks take the short way.

use std::mem;

use super::{Block, Blocks, EDGE, LARGEST_SPACED, State, holder, reordered_use};
use crate::memory::{Points, Timeline};

impl<T: Timeline> Blocks<T> {
    #[inline]
    pub(super) fn file_recent(&mut self) {
        if let Some(id) = self.recent.take() {
            self.free(id);
        }
    }

    pub(super) fn free(&mut self, id: usize) {
        self.vacate(id);
        self.file_free(id);
    }

    /// Tells a taken block's segment that the block is about to be filed.
    #[inline(always)]
    pub(super) fn vacate(&mut self, id: usize) {
        let Block { len, segment, .. } = self.all[id];
        self.vacancies.change(segment);
        let segment = &mut self.segments[segment];
        segment.taken -= len;
        self.vacant_bytes += if segment.taken == 0 { segment.len } else { 0 };
    }

    /// Takes a vacant block out of its indices, and gives the uses that held it.
    #[inline(always)]
    pub(super) fn lift(&mut self, id: usize) -> Points<T> {
        let block = &mut self.all[id];
        let State::Free = block.state else { return self.lift_held(id) };
        block.state = State::Taken;
        self.tiers[block.tier].free.remove(id);
        Points::default()
    }

    fn lift_held(&mut self, id: usize) -> Points<T> {
        let block = &mut self.all[id];
        let State::Held(uses) = mem::replace(&mut block.state, State::Taken) else {
            unreachable!("a taken block is in no index")
        };
        let used = block.used;
        self.tiers[block.tier].held.remove(&(holder(&uses), block.len, used, id));
        self.reordered_bytes -= if used > 0 && block.len <= LARGEST_SPACED { block.len } else { 0 };
        self.holds.remove(id, &uses);
        self.held_bytes -= block.len;
        uses
    }

    #[inline(always)]
    pub(super) fn file(&mut self, id: usize, uses: Points<T>) {
        if uses.is_empty() { self.file_free(id) } else { self.file_held(id, uses) }
    }

    pub(super) fn file_held(&mut self, id: usize, uses: Points<T>) {
        let (block, used) = (&mut self.all[id], reordered_use(&uses));
        self.tiers[block.tier].held.insert((holder(&uses), block.len, used, id));
        self.reordered_bytes += if used > 0 && block.len <= LARGEST_SPACED { block.len } else { 0 };
        self.held_bytes += block.len;
        (block.used, block.state) = (used, State::Held(uses));
        self.holds.add(id, &self.all);
    }

    #[inline(always)]
    fn file_free(&mut self, mut id: usize) {
        let Block { before, after, tier, .. } = self.all[id];
        if self.is_free(after) {
            self.tiers[tier].free.remove(after);
            self.absorb_next(id);
        }
        if self.is_free(before) {
            self.tiers[tier].free.remove(before);
            self.absorb_next(before);
            id = before;
        }
        let block = &mut self.all[id];
        block.state = State::Free;
        self.tiers[tier].free.insert(id, block.len);
        if (block.before, block.after) == (EDGE, EDGE)
            && !mem::replace(&mut self.segments[block.segment].is_listed, true)
        {
            self.emptied.push(block.segment);
        }
    }

    #[inline]
    pub(super) fn absorb_next(&mut self, id: usize) {
        let Block { len, after, .. } = self.all.remove(self.all[id].after);
        let block = &mut self.all[id];
        (block.len, block.after) = (block.len + len, after);
        if let Some(next) = self.all.get_mut(after) {
            next.before = id;
        }
    }

    #[inline]
    fn is_free(&self, id: usize) -> bool {
        self.all.get(id).is_some_and(|block| matches!(block.state, State::Free))
    }
}
