//! The unfinished uses of a buffer, which order its next use and decide its reuse.

mod strided;
#[cfg(test)]
pub(super) mod tests;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Mode;
use super::range_map::RangeMap;
use strided::Strided;

/// A stream's numbered commands, as far as memory cares.
pub(crate) trait Timeline {
    /// Unique, and not zero.
    fn id(&self) -> u64;
    /// Commands up to this number are done.
    fn completed(&self) -> u64;
}

/// One command of one stream.
pub(crate) struct Point<T> {
    pub(crate) timeline: Arc<T>,
    pub(crate) number: u64,
}

impl<T: Timeline> Point<T> {
    pub(crate) fn is_done(&self) -> bool {
        self.timeline.completed() >= self.number
    }

    fn is_on(&self, timeline: &Arc<T>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline)
    }
}

impl<T> Clone for Point<T> {
    fn clone(&self) -> Self {
        Self { timeline: Arc::clone(&self.timeline), number: self.number }
    }
}

impl<T: Timeline> PartialEq for Point<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is_on(&other.timeline) && self.number == other.number
    }
}

/// At most one point on each timeline: the latest, which stands for the earlier ones.
pub(crate) struct Points<T>(SmallVec<[Point<T>; 1]>);

impl<T: Timeline> Points<T> {
    #[inline]
    pub(crate) fn add(&mut self, timeline: &Arc<T>, number: u64) {
        if let Some(point) = self.0.iter_mut().find(|point| point.is_on(timeline)) {
            point.number = point.number.max(number);
        } else {
            self.add_timeline(timeline, number);
        }
    }

    #[inline(never)]
    fn add_timeline(&mut self, timeline: &Arc<T>, number: u64) {
        self.drop_done();
        self.0.push(Point { timeline: Arc::clone(timeline), number });
    }

    pub(crate) fn drop_done(&mut self) {
        self.0.retain(|point| !point.is_done());
    }

    /// Adds the points of `others` that are neither done nor on `except`.
    #[inline]
    fn add_open(&mut self, others: &Self, except: Option<&Arc<T>>) {
        for point in others.iter() {
            if !except.is_some_and(|timeline| point.is_on(timeline)) && !point.is_done() {
                self.add(&point.timeline, point.number);
            }
        }
    }

    #[inline]
    fn is_only_on(&self, timeline: &Arc<T>) -> bool {
        self.0.iter().all(|point| point.is_on(timeline))
    }
}

impl<T> std::ops::Deref for Points<T> {
    type Target = [Point<T>];

    fn deref(&self) -> &[Point<T>] {
        &self.0
    }
}

impl<T> Default for Points<T> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<T> Clone for Points<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// The last write to some bytes, and the reads since.
struct Span<T> {
    write: Points<T>,
    reads: Points<T>,
}

impl<T: Timeline> Span<T> {
    fn conflicts(&self, mode: Mode, timeline: &Arc<T>, found: &mut Points<T>) {
        found.add_open(&self.write, Some(timeline));
        if mode.writes() {
            found.add_open(&self.reads, Some(timeline));
        }
    }

    #[inline]
    fn note(&mut self, mode: Mode, timeline: &Arc<T>, number: u64) {
        if mode.writes() { &mut self.write } else { &mut self.reads }.add(timeline, number);
    }
}

impl<T> Default for Span<T> {
    fn default() -> Self {
        Self { write: Points::default(), reads: Points::default() }
    }
}

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        Self { write: self.write.clone(), reads: self.reads.clone() }
    }
}

impl<T: Timeline> PartialEq for Span<T> {
    fn eq(&self, other: &Self) -> bool {
        *self.write == *other.write && *self.reads == *other.reads
    }
}

/// The uses of one allocation, by byte range.
pub(crate) struct Uses<T> {
    spans: RangeMap<Span<T>>,
    /// Finished uses are swept out when there are this many spans.
    sweep_at: usize,
    strided: Option<Box<Strided<T>>>,
}

const FEW_SPANS: usize = 16;

impl<T: Timeline> Uses<T> {
    /// The uses of a new buffer whose memory an earlier one may still be using.
    pub(crate) fn inheriting(range: Range<u64>, earlier: Points<T>) -> Self {
        let mut spans = RangeMap::default();
        if !earlier.is_empty() {
            spans.insert(range, Span { write: earlier, reads: Points::default() });
        }
        Self { spans, sweep_at: FEW_SPANS, strided: None }
    }

    /// Notes a use, and adds the other streams' commands that it must follow to `follows`.
    #[inline]
    pub(crate) fn record(
        &mut self,
        range: Range<u64>,
        mode: Mode,
        (timeline, number): (&Arc<T>, u64),
        follows: &mut Points<T>,
    ) {
        // Most uses repeat the last one's range on the same stream, and only move its number on.
        if let Some(span) = self.spans.exact(&range)
            && span.write.is_only_on(timeline)
            && (!mode.writes() || span.reads.is_only_on(timeline))
        {
            return span.note(mode, timeline, number);
        }
        self.record_anew(range, mode, (timeline, number), follows);
    }

    #[inline(never)]
    fn record_anew(
        &mut self,
        range: Range<u64>,
        mode: Mode,
        (timeline, number): (&Arc<T>, u64),
        follows: &mut Points<T>,
    ) {
        if let Some(strided) = self.strided.take() {
            return self.record_among(strided, range, mode, (timeline, number), follows);
        }
        self.spans.overlapping(&range).for_each(|span| span.conflicts(mode, timeline, follows));
        if mode.writes() {
            // The write finishes after all that it follows, and so stands for it.
            self.spans.remove(&range);
        }
        self.spans.update(&range, |span| {
            span.write.drop_done();
            span.note(mode, timeline, number);
        });
        if self.spans.len() >= self.sweep_at {
            self.sweep();
        }
    }

    fn sweep(&mut self) {
        self.spans.compact(|span| {
            span.write.drop_done();
            span.reads.drop_done();
            !(span.write.is_empty() && span.reads.is_empty())
        });
        self.sweep_at = FEW_SPANS.max(2 * self.spans.len());
    }

    /// Forgets every use, and gives those that must finish before the memory is free.
    #[inline]
    pub(crate) fn take_unfinished(&mut self) -> Points<T> {
        if self.spans.len() == 0 && self.strided.is_none() {
            return Points::default();
        }
        std::mem::replace(self, Self::inheriting(0..0, Points::default())).unfinished()
    }

    fn unfinished(&self) -> Points<T> {
        let mut points = self.strided.as_deref().map(Strided::unfinished).unwrap_or_default();
        for span in self.spans.values() {
            points.add_open(&span.write, None);
            points.add_open(&span.reads, None);
        }
        points
    }
}
