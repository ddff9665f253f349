//! Commands of streams, as far as memory cares.

use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use smallvec::SmallVec;

use super::steps::step;

/// So many points are quicker to walk through than to search.
pub(super) const FEW: usize = 8;

/// A stream's numbered commands.
pub(crate) trait Timeline {
    /// Unique, and not zero.
    fn id(&self) -> u64;
    /// Commands up to this number are done.
    fn completed(&self) -> u64;

    /// Whether its dropped blocks rest, so that their reuse does not chain independent commands together.
    fn rests_blocks(&self) -> bool {
        false
    }
}

/// One command of one stream.
pub(crate) struct Point<T> {
    pub(crate) timeline: Arc<T>,
    pub(crate) number: u64,
}

impl<T: Timeline> Point<T> {
    pub(crate) fn is_done(&self) -> bool {
        step();
        self.timeline.completed() >= self.number
    }

    #[inline]
    pub(super) fn is_on(&self, timeline: &Arc<T>) -> bool {
        step();
        Arc::ptr_eq(&self.timeline, timeline)
    }
}

impl<T> Clone for Point<T> {
    fn clone(&self) -> Self {
        step();
        Self { timeline: Arc::clone(&self.timeline), number: self.number }
    }
}

impl<T: Timeline> PartialEq for Point<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is_on(&other.timeline) && self.number == other.number
    }
}

/// At most one point on each timeline: the latest, which stands for the earlier ones. They are in
/// the order of the timelines' ids, and finished ones may drop out at any time.
pub(crate) struct Points<T>(ManuallyDrop<SmallVec<[Point<T>; 1]>>);

impl<T: Timeline> Points<T> {
    #[inline]
    pub(super) fn of(timeline: &Arc<T>, number: u64) -> Self {
        let point = Point { timeline: Arc::clone(timeline), number };
        Self(ManuallyDrop::new(SmallVec::from_buf([point])))
    }

    #[inline]
    pub(crate) fn add(&mut self, timeline: &Arc<T>, number: u64) {
        if !self.renew(timeline, number) {
            self.add_timeline(timeline, number);
        }
    }

    /// Moves the timeline's point on, and returns whether it has one.
    #[inline]
    pub(super) fn renew(&mut self, timeline: &Arc<T>, number: u64) -> bool {
        let found = match self.0.as_mut_slice() {
            [only] => Some(only).filter(|only| only.is_on(timeline)),
            points => find(points, timeline),
        };
        found.map(|point| point.number = point.number.max(number)).is_some()
    }

    /// The number of its point, if that is on this timeline and there is no other.
    #[inline]
    pub(super) fn alone_on(&mut self, timeline: &Arc<T>) -> Option<&mut u64> {
        let [only] = self.0.as_mut_slice() else { return None };
        only.is_on(timeline).then_some(&mut only.number)
    }

    #[inline(never)]
    fn add_timeline(&mut self, timeline: &Arc<T>, number: u64) {
        // Room for as many again spreads the cost of looking at them all.
        if self.0.len() == self.0.capacity() {
            self.drop_done();
            let left = self.0.len();
            self.0.reserve(left);
        }
        let index = position(&self.0, timeline);
        self.0.insert(index, Point { timeline: Arc::clone(timeline), number });
    }

    pub(crate) fn drop_done(&mut self) {
        self.0.retain(|point| !point.is_done());
    }

    /// Adds the points of `others` that are neither done nor on `except`.
    #[inline]
    pub(super) fn add_open(&mut self, others: &Self, except: Option<&Arc<T>>) {
        for point in others.iter() {
            if !except.is_some_and(|timeline| point.is_on(timeline)) && !point.is_done() {
                self.add(&point.timeline, point.number);
            }
        }
    }

    /// The same for all of `others`. The first that are given move in as they are.
    #[inline]
    pub(super) fn absorb_open(&mut self, mut others: Self) {
        if !self.is_empty() {
            return self.add_open(&others, None);
        }
        others.drop_done();
        *self = others;
    }

    #[inline]
    pub(super) fn is_only_on(&self, timeline: &Arc<T>) -> bool {
        self.0.iter().all(|point| point.is_on(timeline))
    }
}

fn position<T: Timeline>(points: &[Point<T>], timeline: &Arc<T>) -> usize {
    points.partition_point(|point| point.timeline.id() < timeline.id())
}

#[inline(never)]
fn find<'a, T: Timeline>(
    points: &'a mut [Point<T>],
    timeline: &Arc<T>,
) -> Option<&'a mut Point<T>> {
    let start = if points.len() > FEW { position(points, timeline) } else { 0 };
    points[start..].iter_mut().take(FEW).find(|point| point.is_on(timeline))
}

impl<T> std::ops::Deref for Points<T> {
    type Target = [Point<T>];

    fn deref(&self) -> &[Point<T>] {
        &self.0
    }
}

impl<T> Default for Points<T> {
    fn default() -> Self {
        Self(ManuallyDrop::default())
    }
}

impl<T> Drop for Points<T> {
    /// Most are empty, and allocating drops several. `SmallVec`'s own drop would be a call for each.
    #[inline(always)]
    fn drop(&mut self) {
        if !self.0.is_empty() || self.0.spilled() {
            drop(mem::take(&mut *self.0));
        }
    }
}

impl<T> Clone for Points<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
