//! The unfinished uses of a buffer, which order its next use and decide its reuse.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Mode;
use super::range_map::RangeMap;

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
}

const FEW_SPANS: usize = 16;

impl<T: Timeline> Uses<T> {
    /// The uses of a new buffer whose memory an earlier one may still be using.
    pub(crate) fn inheriting(range: Range<u64>, earlier: Points<T>) -> Self {
        let mut spans = RangeMap::default();
        if !earlier.is_empty() {
            spans.insert(range, Span { write: earlier, reads: Points::default() });
        }
        Self { spans, sweep_at: FEW_SPANS }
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

    /// What must finish before the memory is free.
    pub(crate) fn unfinished(&self) -> Points<T> {
        let mut points = Points::default();
        for span in self.spans.values() {
            points.add_open(&span.write, None);
            points.add_open(&span.reads, None);
        }
        points
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    pub(crate) struct Clock(u64, AtomicU64);

    impl Clock {
        pub(crate) fn new(id: u64) -> Arc<Self> {
            Arc::new(Self(id, AtomicU64::new(0)))
        }

        pub(crate) fn reach(&self, number: u64) {
            self.1.store(number, Relaxed);
        }
    }

    impl Timeline for Clock {
        fn id(&self) -> u64 {
            self.0
        }

        fn completed(&self) -> u64 {
            self.1.load(Relaxed)
        }
    }

    fn record(
        uses: &mut Uses<Clock>,
        range: Range<u64>,
        mode: Mode,
        at: (&Arc<Clock>, u64),
    ) -> Vec<(u64, u64)> {
        let mut follows = Points::default();
        uses.record(range, mode, at, &mut follows);
        follows.iter().map(|point| (point.timeline.id(), point.number)).collect()
    }

    #[test]
    fn reads_follow_the_write_and_a_write_follows_both() {
        let [a, b, c] = [1, 2, 3].map(Clock::new);
        let uses = &mut Uses::inheriting(0..8, Points::default());
        assert_eq!(record(uses, 0..8, Mode::Overwrite, (&a, 5)), []);
        assert_eq!(record(uses, 0..8, Mode::Read, (&a, 6)), []);
        assert_eq!(record(uses, 0..8, Mode::Read, (&b, 1)), [(1, 5)]);
        assert_eq!(record(uses, 2..4, Mode::Read, (&c, 1)), [(1, 5)]);
        assert_eq!(record(uses, 4..8, Mode::ReadWrite, (&b, 2)), [(1, 6)]);
        a.reach(6);
        assert_eq!(record(uses, 0..8, Mode::Overwrite, (&a, 7)), [(2, 2), (3, 1)]);
    }

    #[test]
    fn disjoint_ranges_are_independent() {
        let [a, b] = [1, 2].map(Clock::new);
        let uses = &mut Uses::inheriting(0..8, Points::default());
        assert_eq!(record(uses, 0..4, Mode::ReadWrite, (&a, 1)), []);
        assert_eq!(record(uses, 4..8, Mode::ReadWrite, (&b, 1)), []);
        assert_eq!(record(uses, 3..5, Mode::Read, (&b, 2)), [(1, 1)]);
        assert_eq!(uses.unfinished().len(), 2);
    }

    #[test]
    fn a_growing_cache_keeps_few_spans() {
        let a = Clock::new(1);
        let uses = &mut Uses::inheriting(0..1 << 20, Points::default());
        for step in 1..5_000 {
            record(uses, step..step + 1, Mode::Overwrite, (&a, 2 * step));
            record(uses, 0..1 << 20, Mode::Read, (&a, 2 * step + 1));
            a.reach(2 * step - 1);
            assert!(uses.spans.len() <= FEW_SPANS);
        }
    }
}
