//! How a pool's segments are divided. A plain data structure, with no lock and no driver.
//!
//! A block is taken, free, or held by the unfinished uses of its last buffer. Free neighbours merge.
//! Held ones do not, since the earlier would then stay held for as long as the later.
//!
//! Each segment is in a *tier*, and a request names the tiers that it may be served from.

mod filing;
mod holds;
#[cfg(test)]
mod tests;
mod vacancies;

use std::collections::BTreeSet;
use std::ops::{Range, RangeBounds};
use std::panic::Location;
use std::{iter, mem};

use slab::Slab;

use super::bins::Bins;
use super::steps::step;
use super::{Point, Points, Timeline};
use holds::Holds;
use vacancies::Vacancies;

/// The holder of a block that several streams still use.
const NOBODY: u64 = u64::MAX;
/// Work on larger buffers fills the device, and gains nothing from running beside other work.
pub(super) const LARGEST_SPACED: u64 = 1 << 20;
/// The neighbour at either end of a segment.
const EDGE: usize = usize::MAX;

/// The line that allocated a buffer.
pub(crate) type Caller = &'static Location<'static>;

/// Names a taken block. A split or a merge leaves the first part its number.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockId(usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentId(usize);

pub(crate) struct Taken<T> {
    pub(crate) id: BlockId,
    pub(crate) address: u64,
    /// The unfinished uses that come with the memory.
    pub(crate) inherited: Points<T>,
}

/// What a block is wanted for.
#[derive(Clone)]
pub(super) struct Request {
    pub(super) len: u64,
    /// It may have blocks that this stream holds.
    pub(super) stream: u64,
    /// If that stream reorders, [`Blocks::take`] leaves the blocks that later commands than this hold.
    pub(super) latest: u64,
    pub(super) tiers: Range<usize>,
    pub(super) caller: Caller,
}

struct Block<T> {
    address: u64,
    len: u64,
    before: usize,
    after: usize,
    segment: usize,
    /// Its segment's.
    tier: usize,
    /// Of its buffer, or of the last.
    caller: Caller,
    /// While it is held, its [`reordered_use`] as of then.
    used: u64,
    state: State<T>,
}

enum State<T> {
    Taken,
    Free,
    Held(Points<T>),
}

struct Segment {
    first: usize,
    len: u64,
    /// The bytes of its taken blocks.
    taken: u64,
    /// Whether it is in the list of emptied segments.
    is_listed: bool,
}

#[derive(Default)]
struct Tier {
    free: Bins,
    /// The holder, length, [`reordered_use`] and number of each held block.
    held: BTreeSet<(u64, u64, u64, usize)>,
}

fn holder<T: Timeline>(uses: &Points<T>) -> u64 {
    if let [only] = &**uses { only.timeline.id() } else { NOBODY }
}

/// The command that holds a block if its stream reorders, and otherwise zero. So such a stream gets
/// its oldest blocks first, and any other gets the same ones in every step.
#[inline]
fn reordered_use<T: Timeline>(uses: &Points<T>) -> u64 {
    match &**uses {
        [only] if only.timeline.rests_blocks() => only.number,
        _ => 0,
    }
}

pub(super) struct Blocks<T> {
    all: Slab<Block<T>>,
    segments: Slab<Segment>,
    tiers: Vec<Tier>,
    holds: Holds<T>,
    vacancies: Vacancies,
    /// Every segment that is wholly free, and some that have been used again since.
    emptied: Vec<usize>,
    held_bytes: u64,
    /// The part of those that reordering streams hold in small blocks.
    reordered_bytes: u64,
    /// The size of the segments that have no taken block.
    vacant_bytes: u64,
    /// The last block to be freed still reads as taken, since the next request is often its size.
    recent: Option<usize>,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        let (all, segments, tiers, holds, vacancies, emptied) = Default::default();
        let (held_bytes, reordered_bytes, vacant_bytes, recent) = (0, 0, 0, None);
        Self {
            all,
            segments,
            tiers,
            holds,
            vacancies,
            emptied,
            held_bytes,
            reordered_bytes,
            vacant_bytes,
            recent,
        }
    }
}

impl<T: Timeline> Blocks<T> {
    /// Adds a segment to the request's first tier, and serves the request from its start.
    pub(super) fn add_segment(
        &mut self,
        range: Range<u64>,
        request: &Request,
    ) -> (SegmentId, Taken<T>) {
        let (address, len, tier) = (range.start, range.end - range.start, request.tiers.start);
        let (segment, caller, state) = (self.segments.vacant_key(), request.caller, State::Free);
        let block = Block {
            address,
            len,
            before: EDGE,
            after: EDGE,
            segment,
            tier,
            caller,
            used: 0,
            state,
        };
        let first = self.all.insert(block);
        self.segments.insert(Segment { first, len, taken: 0, is_listed: false });
        self.tiers.resize_with(self.tiers.len().max(tier + 1), Tier::default);
        self.tiers[tier].free.insert(first, len);
        self.vacancies.add(segment, tier, len);
        self.vacant_bytes += len;
        (SegmentId(segment), self.occupy(first, request))
    }

    /// The segments that are wholly free.
    pub(super) fn free_segments(&mut self) -> Vec<SegmentId> {
        self.file_recent();
        self.emptied.retain(|&segment| {
            step();
            let Segment { first, is_listed, .. } = &mut self.segments[segment];
            *is_listed = matches!(self.all[*first], Block { state: State::Free, after: EDGE, .. });
            *is_listed
        });
        self.emptied.iter().copied().map(SegmentId).collect()
    }

    /// Removes some of the segments that [`free_segments`](Self::free_segments) has just given.
    pub(super) fn remove_segments(&mut self, free: impl IntoIterator<Item = SegmentId>) {
        for SegmentId(segment) in free {
            let Segment { first, len, .. } = self.segments.remove(segment);
            self.tiers[self.all.remove(first).tier].free.remove(first);
            self.vacancies.remove(segment);
            self.vacant_bytes -= len;
        }
        self.emptied.retain(|segment| self.segments.contains(*segment));
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes as usize
    }

    pub(super) fn reordered_bytes(&self) -> usize {
        self.reordered_bytes as usize
    }

    /// The size of the segments that will be wholly free once nothing is held.
    pub(super) fn vacant_bytes(&mut self) -> usize {
        self.file_recent();
        self.vacant_bytes as usize
    }

    /// About the length of the longest free block.
    pub(super) fn longest_free(&mut self) -> usize {
        self.file_recent();
        self.tiers.iter().map(|tier| tier.free.longest()).max().unwrap_or(0) as usize
    }

    /// Each stream's earliest use that holds a block, as of the last [`reclaim`](Self::reclaim).
    pub(super) fn earliest_holds(&self) -> Vec<Point<T>> {
        self.holds.earliest()
    }

    /// The caller and length of each block that is not free, with the uses of a held one.
    pub(super) fn occupants(
        &mut self,
    ) -> impl Iterator<Item = (Caller, usize, Option<&Points<T>>)> {
        self.file_recent();
        self.all.iter().filter_map(|(_, block)| match &block.state {
            State::Free => None,
            State::Taken => Some((block.caller, block.len as usize, None)),
            State::Held(uses) => Some((block.caller, block.len as usize, Some(uses))),
        })
    }

    /// Takes a tight block, if one is quick to find.
    #[inline(always)]
    pub(super) fn take(&mut self, request: &Request) -> Option<Taken<T>> {
        let suits = |id: &mut usize| {
            let Block { len, tier, .. } = self.all[*id];
            len == request.len && request.tiers.contains(&tier)
        };
        let Some(id) = self.recent.take_if(suits) else { return self.take_filed(request) };
        let block = &mut self.all[id];
        block.caller = request.caller;
        Some(Taken { id: BlockId(id), address: block.address, inherited: Points::default() })
    }

    fn take_filed(&mut self, request: &Request) -> Option<Taken<T>> {
        self.file_recent();
        let Request { len, stream, latest, .. } = *request;
        let (_, id) = self.tiers_of(request).find_map(|tier| {
            let Tier { free, held } = &self.tiers[tier];
            let mut best = free.find(len);
            if !held.is_empty()
                && let Some(&(holder, held, used, id)) = held.range((stream, len, 0, 0)..).next()
                && holder == stream
                && used <= latest
                && best.is_none_or(|(free, _)| held <= free)
            {
                best = Some((held, id));
            }
            best
        })?;
        Some(self.occupy(id, request))
    }

    /// Like [`take`](Self::take), but misses nothing, and joins the stream's blocks with their
    /// neighbours.
    pub(super) fn search(&mut self, request: &Request) -> Option<Taken<T>> {
        self.file_recent();
        let (_, id) = self.tiers_of(request).find_map(|tier| {
            self.survey(tier, request.len);
            self.vacancies.shortest_for(request.stream, tier, request.len)
        })?;
        Some(self.occupy(id, request))
    }

    /// Whether a segment will have a free block this long once nothing is held.
    pub(super) fn will_fit(&mut self, len: u64) -> bool {
        self.file_recent();
        (0..self.tiers.len()).any(|tier| {
            self.survey(tier, len);
            self.vacancies.will_fit(tier, len)
        })
    }

    /// Vacates a block that was taken.
    #[inline(always)]
    pub(super) fn release(&mut self, BlockId(id): BlockId, unfinished: Points<T>) {
        if !unfinished.is_empty() {
            self.vacate(id);
            self.file_held(id, unfinished);
        } else if let Some(earlier) = self.recent.replace(id) {
            self.free(earlier);
        }
    }

    /// Frees the held blocks whose uses have finished, and reports their ranges.
    pub(super) fn reclaim(&mut self, freed: impl FnMut(Range<u64>)) {
        self.reclaim_from(.., freed);
    }

    /// The same, looking only at the uses of the streams with these ids.
    pub(super) fn reclaim_from(
        &mut self,
        streams: impl RangeBounds<u64>,
        mut freed: impl FnMut(Range<u64>),
    ) {
        self.file_recent();
        self.holds.sort(&self.all);
        for id in self.holds.moved_on(streams) {
            let mut uses = self.lift(id);
            uses.drop_done();
            let Block { address, len, segment, .. } = self.all[id];
            if uses.is_empty() {
                freed(address..address + len);
            }
            self.vacancies.change(segment);
            self.file(id, uses);
        }
        self.holds.sort(&self.all);
    }

    #[inline]
    fn tiers_of(&self, request: &Request) -> Range<usize> {
        request.tiers.start..request.tiers.end.min(self.tiers.len())
    }

    /// Brings the tier's vacancies up to date, unless none could be this long.
    fn survey(&mut self, tier: usize, len: u64) {
        self.vacancies.survey(tier, len, |segment| {
            let numbered = |id: usize| Some((id, self.all.get(id)?)).inspect(|_| step());
            iter::successors(numbered(self.segments[segment].first), move |(_, b)| {
                numbered(b.after)
            })
        });
    }

    /// Makes one taken block of the vacant bytes that start with block `id`.
    #[inline(always)]
    fn occupy(&mut self, id: usize, request: &Request) -> Taken<T> {
        let block = &self.all[id];
        if !matches!(block.state, State::Free) || block.len < request.len {
            return self.occupy_run(id, request);
        }
        let (address, last) = (block.address, self.lift(id));
        self.keep_start(id, request, last);
        Taken { id: BlockId(id), address, inherited: Points::default() }
    }

    /// The same, where some of those bytes are held.
    fn occupy_run(&mut self, id: usize, request: &Request) -> Taken<T> {
        let (mut inherited, mut last) = (Points::default(), self.lift(id));
        loop {
            last.iter().for_each(|point| inherited.add(&point.timeline, point.number));
            if self.all[id].len >= request.len {
                break;
            }
            let next = self.all[id].after;
            (last, self.all[id].caller) = (self.lift(next), self.all[next].caller);
            self.absorb_next(id);
        }
        self.keep_start(id, request, last);
        Taken { id: BlockId(id), address: self.all[id].address, inherited }
    }

    /// Cuts a lifted block down to the request, and files the rest with the uses that `last` held it.
    #[inline(always)]
    fn keep_start(&mut self, id: usize, &Request { len, caller, .. }: &Request, last: Points<T>) {
        let earlier = mem::replace(&mut self.all[id].caller, caller);
        let Block { address, len: whole, after, segment, tier, .. } = self.all[id];
        if whole > len {
            let (address, caller, state) = (address + len, earlier, State::Taken);
            let rest = Block {
                address,
                len: whole - len,
                before: id,
                after,
                segment,
                tier,
                caller,
                used: 0,
                state,
            };
            let rest = self.all.insert(rest);
            (self.all[id].len, self.all[id].after) = (len, rest);
            if let Some(next) = self.all.get_mut(after) {
                next.before = rest;
            }
            self.file(rest, last);
        }
        self.vacancies.change(segment);
        let segment = &mut self.segments[segment];
        self.vacant_bytes -= if segment.taken == 0 { segment.len } else { 0 };
        segment.taken += len;
    }
}
