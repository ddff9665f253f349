//! The held blocks in the order of the uses that hold them, so that finding those whose uses have
//! finished looks at no other.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;
use std::sync::Arc;

use slab::Slab;

use super::{Block, State};
use crate::memory::steps::step;
use crate::memory::{Point, Points, Timeline};

/// Most held blocks are soon taken again by their stream, so this many wait before they are sorted.
const MOST_UNSORTED: usize = 32;

pub(super) struct Holds<T> {
    /// By the stream's id. None is empty.
    streams: BTreeMap<u64, Queue<T>>,
    unsorted: Vec<usize>,
}

struct Queue<T> {
    timeline: Arc<T>,
    /// A command's number, and a block that it holds.
    blocks: BTreeSet<(u64, usize)>,
}

impl<T> Default for Holds<T> {
    fn default() -> Self {
        Self { streams: BTreeMap::new(), unsorted: Vec::new() }
    }
}

impl<T: Timeline> Holds<T> {
    #[inline]
    pub(super) fn add(&mut self, id: usize, blocks: &Slab<Block<T>>) {
        if self.unsorted.len() == MOST_UNSORTED {
            self.sort(blocks);
        }
        self.unsorted.push(id);
    }

    #[inline]
    pub(super) fn remove(&mut self, id: usize, uses: &Points<T>) {
        if let Some(index) = self.unsorted.iter().rposition(|held| *held == id) {
            self.unsorted.swap_remove(index);
            return;
        }
        for point in uses.iter() {
            let queue = self.streams.get_mut(&point.timeline.id()).expect("the block was sorted");
            queue.blocks.remove(&(point.number, id));
            if queue.blocks.is_empty() {
                self.streams.remove(&point.timeline.id());
            }
        }
    }

    pub(super) fn sort(&mut self, blocks: &Slab<Block<T>>) {
        for id in self.unsorted.drain(..) {
            let State::Held(uses) = &blocks[id].state else { unreachable!("it is still held") };
            for Point { timeline, number } in uses.iter() {
                step();
                let new = || Queue { timeline: Arc::clone(timeline), blocks: BTreeSet::new() };
                self.streams.entry(timeline.id()).or_insert_with(new).blocks.insert((*number, id));
            }
        }
    }

    /// The sorted blocks of which a use on one of these streams has finished.
    pub(super) fn moved_on(&self, streams: impl RangeBounds<u64>) -> Vec<usize> {
        let done = self.streams.range(streams).flat_map(|(_, Queue { timeline, blocks })| {
            let completed = timeline.completed();
            blocks.iter().inspect(|_| step()).take_while(move |(number, _)| *number <= completed)
        });
        let mut ids: Vec<_> = done.map(|&(_, id)| id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// Each stream's first use of a sorted block.
    pub(super) fn earliest(&self) -> Vec<Point<T>> {
        let first = |Queue { timeline, blocks }: &Queue<T>| {
            Some(Point { timeline: Arc::clone(timeline), number: blocks.first()?.0 })
        };
        self.streams.values().filter_map(first).collect()
    }
}
