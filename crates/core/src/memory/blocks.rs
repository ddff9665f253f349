//! How a pool's segments are divided. A plain data structure, with no lock and no driver.
//!
//! A block is taken, free, or held by the unfinished uses of its last buffer. Free neighbours merge.
//! Held ones do not, since the earlier would then stay held for as long as the later.

use std::collections::BTreeSet;
use std::ops::Range;
use std::{iter, mem};

use slab::Slab;

use super::bins::{Bins, GLANCE};
use super::{Points, Timeline};

/// The holder of a block that several streams still use.
const NOBODY: u64 = u64::MAX;
/// The neighbour at either end of a segment.
const EDGE: usize = usize::MAX;

/// Names a taken block, or a segment. A split or a merge leaves the first part its number.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockId(usize);

pub(crate) struct Taken<T> {
    pub(crate) id: BlockId,
    pub(crate) address: u64,
    /// The unfinished uses that come with the memory.
    pub(crate) inherited: Points<T>,
}

struct Block<T> {
    address: u64,
    len: u64,
    before: usize,
    after: usize,
    state: State<T>,
}

enum State<T> {
    Taken,
    Free,
    Held(Points<T>),
}

fn holder<T: Timeline>(uses: &Points<T>) -> u64 {
    if let [only] = &**uses { only.timeline.id() } else { NOBODY }
}

pub(super) struct Blocks<T> {
    all: Slab<Block<T>>,
    free: Bins,
    /// The holder, length and number of each held block.
    held: BTreeSet<(u64, u64, usize)>,
    held_bytes: u64,
    /// The last block to be freed still reads as taken, since the next request is often its size.
    recent: Option<usize>,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        let (all, free, held) = Default::default();
        Self { all, free, held, held_bytes: 0, recent: None }
    }
}

impl<T: Timeline> Blocks<T> {
    /// Adds a segment, and takes its first `len` bytes. Their block's number is the segment's too.
    pub(super) fn add_segment(&mut self, segment: Range<u64>, len: u64) -> Taken<T> {
        let (address, whole) = (segment.start, segment.end - segment.start);
        let block = Block { address, len: whole, before: EDGE, after: EDGE, state: State::Free };
        let id = self.all.insert(block);
        self.free.insert(id, whole);
        self.occupy(id, len)
    }

    /// Removes a segment if all of it is free.
    pub(super) fn remove_segment(&mut self, BlockId(id): BlockId) -> bool {
        self.file_recent();
        let is_free = self.is_free(id) && self.all[id].after == EDGE;
        if is_free {
            self.free.remove(id);
            self.all.remove(id);
        }
        is_free
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes as usize
    }

    /// The uses that hold each held block.
    pub(super) fn holds(&self) -> impl Iterator<Item = &Points<T>> {
        self.held.iter().filter_map(|&(_, _, id)| match &self.all[id].state {
            State::Held(uses) => Some(uses),
            _ => None,
        })
    }

    /// The longest block that a segment will have once nothing is held.
    pub(super) fn longest_vacancy(&mut self, BlockId(segment): BlockId) -> u64 {
        self.file_recent();
        let runs = self.onward(segment).scan(0, |run, block| {
            *run = if matches!(block.state, State::Taken) { 0 } else { *run + block.len };
            Some(*run)
        });
        runs.max().unwrap_or(0)
    }

    /// Takes a tight block that `stream` may have, if one is quick to find.
    #[inline]
    pub(super) fn take(&mut self, len: u64, stream: u64) -> Option<Taken<T>> {
        match self.recent.take_if(|id| self.all[*id].len == len) {
            Some(id) => {
                let address = self.all[id].address;
                Some(Taken { id: BlockId(id), address, inherited: Points::default() })
            }
            None => self.take_filed(len, stream),
        }
    }

    fn take_filed(&mut self, len: u64, stream: u64) -> Option<Taken<T>> {
        self.file_recent();
        let mut best = self.free.find(len, GLANCE);
        if !self.held.is_empty()
            && let Some(&(holder, held, id)) = self.held.range((stream, len, 0)..).next()
            && holder == stream
            && best.is_none_or(|(free, _)| held <= free)
        {
            best = Some((held, id));
        }
        best.map(|(_, id)| self.occupy(id, len))
    }

    /// Like [`take`](Self::take), but misses nothing, and joins the stream's blocks with their
    /// neighbours.
    pub(super) fn search(&mut self, len: u64, stream: u64) -> Option<Taken<T>> {
        self.file_recent();
        let usable = |block: &Block<T>| match &block.state {
            State::Held(uses) => holder(uses) == stream,
            state => matches!(state, State::Free),
        };
        let own = self.held.range((stream, 0, 0)..(stream + 1, 0, 0));
        let runs = own.filter_map(|&(_, _, id)| {
            let start = Some(self.all[id].before).filter(|id| self.is_free(*id)).unwrap_or(id);
            // Each run is measured once, from its first held block.
            if self.all.get(self.all[start].before).is_some_and(usable) {
                return None;
            }
            let run = self.onward(start).take_while(|block| usable(block));
            Some((run.map(|block| block.len).sum(), start)).filter(|(run, _)| *run >= len)
        });
        let (_, id) = runs.chain(self.free.find(len, usize::MAX)).min()?;
        Some(self.occupy(id, len))
    }

    /// Vacates a block that was taken.
    #[inline]
    pub(super) fn release(&mut self, BlockId(id): BlockId, unfinished: Points<T>) {
        if !unfinished.is_empty() {
            self.file(id, unfinished);
        } else if let Some(earlier) = self.recent.replace(id) {
            self.file_free(earlier);
        }
    }

    /// Frees the held blocks whose uses have finished, and reports their ranges.
    pub(super) fn reclaim(&mut self, mut freed: impl FnMut(Range<u64>)) {
        let moved_on = |id: &usize| match &self.all[*id].state {
            State::Held(uses) => uses.iter().any(|point| point.is_done()),
            _ => false,
        };
        let ids: Vec<_> = self.held.iter().map(|&(_, _, id)| id).filter(moved_on).collect();
        for id in ids {
            let mut uses = self.lift(id);
            uses.drop_done();
            if uses.is_empty() {
                let Block { address, len, .. } = self.all[id];
                freed(address..address + len);
            }
            self.file(id, uses);
        }
    }

    /// Makes one taken block of the `len` vacant bytes that start with block `id`.
    fn occupy(&mut self, id: usize, len: u64) -> Taken<T> {
        let (mut inherited, mut last) = (Points::default(), self.lift(id));
        loop {
            last.iter().for_each(|point| inherited.add(&point.timeline, point.number));
            if self.all[id].len >= len {
                break;
            }
            last = self.lift(self.all[id].after);
            self.absorb_next(id);
        }
        let Block { address, len: whole, after, .. } = self.all[id];
        if whole > len {
            let (address, state) = (address + len, State::Taken);
            let rest =
                self.all.insert(Block { address, len: whole - len, before: id, after, state });
            (self.all[id].len, self.all[id].after) = (len, rest);
            if let Some(next) = self.all.get_mut(after) {
                next.before = rest;
            }
            self.file(rest, last);
        }
        Taken { id: BlockId(id), address, inherited }
    }

    /// Takes a vacant block out of its index, and gives the uses that held it.
    #[inline]
    fn lift(&mut self, id: usize) -> Points<T> {
        let block = &mut self.all[id];
        let State::Held(uses) = mem::replace(&mut block.state, State::Taken) else {
            self.free.remove(id);
            return Points::default();
        };
        self.held.remove(&(holder(&uses), block.len, id));
        self.held_bytes -= block.len;
        uses
    }

    fn file(&mut self, id: usize, uses: Points<T>) {
        if uses.is_empty() {
            return self.file_free(id);
        }
        let block = &mut self.all[id];
        self.held.insert((holder(&uses), block.len, id));
        self.held_bytes += block.len;
        block.state = State::Held(uses);
    }

    #[inline]
    fn file_recent(&mut self) {
        if let Some(id) = self.recent.take() {
            self.file_free(id);
        }
    }

    fn file_free(&mut self, mut id: usize) {
        let Block { before, after, .. } = self.all[id];
        if self.is_free(after) {
            self.free.remove(after);
            self.absorb_next(id);
        }
        if self.is_free(before) {
            self.free.remove(before);
            self.absorb_next(before);
            id = before;
        }
        self.all[id].state = State::Free;
        self.free.insert(id, self.all[id].len);
    }

    #[inline]
    fn absorb_next(&mut self, id: usize) {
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

    /// The blocks from this one to the end of its segment.
    fn onward(&self, id: usize) -> impl Iterator<Item = &Block<T>> {
        iter::successors(self.all.get(id), |block| self.all.get(block.after))
    }
}
