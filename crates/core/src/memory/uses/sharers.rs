//! Uses that need no order among themselves: a buffer's reads, or its unordered uses.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::{Command, Layer, sweep};
use crate::memory::points::FEW;
use crate::memory::{Points, Timeline};

pub(super) struct Sharers<T> {
    common: Layer<T>,
    /// By stream. A use that spans many slices of other streams goes here. In the common layer it
    /// would have to be noted on each of them, each time.
    wide: BTreeMap<u64, Wide<T>>,
}

struct Wide<T> {
    layer: Layer<T>,
    /// The stream's latest use in the layer.
    last: Points<T>,
}

impl<T> Default for Sharers<T> {
    #[inline]
    fn default() -> Self {
        Self { common: Layer::default(), wide: BTreeMap::new() }
    }
}

impl<T: Timeline> Sharers<T> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.common.is_empty() && self.wide.is_empty()
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = &Layer<T>> {
        iter::once(&self.common).chain(self.wide.values().map(|wide| &wide.layer))
    }

    /// Removes every use, and hands over points that stand for them.
    #[inline]
    pub(super) fn drain(&mut self, mut take: impl FnMut(Points<T>)) {
        self.common.drain(&mut take);
        if !self.wide.is_empty() {
            std::mem::take(&mut self.wide).into_values().for_each(|wide| take(wide.last));
        }
    }

    /// Moves the stream's use of exactly this range on, and returns whether it has one.
    #[inline]
    pub(super) fn renew(&mut self, range: &Range<u64>, (timeline, number): Command<'_, T>) -> bool {
        self.common.exact(range).is_some_and(|points| points.renew(timeline, number))
    }

    /// Readies the range for a write, if it is plain that no other stream shares it. The stream
    /// stays a sharer, for its next read, and so its number must stand for the write too.
    #[inline(always)]
    pub(super) fn renew_if_alone(
        &mut self,
        range: &Range<u64>,
        (timeline, number): Command<'_, T>,
    ) -> bool {
        self.wide.is_empty()
            && match self.common.exact(range) {
                Some(points) => points.alone_on(timeline).map(|own| *own = number).is_some(),
                None => self.common.is_empty() || self.common.first(range).is_none(),
            }
    }

    /// Adds a use, and reports each part of its range that the stream did not share yet.
    #[inline]
    pub(super) fn join(
        &mut self,
        range: Range<u64>,
        (timeline, number): Command<'_, T>,
        mut is_new: impl FnMut(&Range<u64>),
    ) {
        if self.wide.is_empty() && self.common.first(&range).is_none() {
            is_new(&range);
            return self.common.put((range, Points::of(timeline, number)));
        }
        let layer = self.layer_for(&range, (timeline, number));
        layer.update(&range, |piece, points| {
            if !points.renew(timeline, number) {
                is_new(piece);
                points.add(timeline, number);
            }
        });
        layer.join(&range, |a, b| a.len() <= FEW && **a == **b);
    }

    fn layer_for(
        &mut self,
        range: &Range<u64>,
        (timeline, number): Command<'_, T>,
    ) -> &mut Layer<T> {
        let own = self.wide.get(&timeline.id());
        if own.is_none_or(|wide| wide.layer.first(range).is_none())
            && !self.is_crowded(range, timeline)
        {
            return &mut self.common;
        }
        let new = || Wide { layer: Layer::default(), last: Points::default() };
        let wide = self.wide.entry(timeline.id()).or_insert_with(new);
        wide.last.add(timeline, number);
        &mut wide.layer
    }

    /// Whether other streams' unfinished uses cut the range into many pieces.
    fn is_crowded(&mut self, range: &Range<u64>, timeline: &Arc<T>) -> bool {
        if self.common.overlapping(range).nth(FEW).is_none() {
            return false;
        }
        let (mut rest, mut pieces) = (range.clone(), 0);
        while pieces <= FEW
            && let Some((held, points)) = self.common.first_mut(&rest)
        {
            let held = held.clone();
            points.drop_done();
            pieces += usize::from(!points.is_only_on(timeline));
            if points.is_empty() {
                self.common.cut(&held, drop);
            }
            rest.start = held.end;
        }
        pieces > FEW
    }

    /// Removes the uses of `range`, and hands them over. Finished ones may be left out.
    #[inline]
    pub(super) fn cut(
        &mut self,
        range: &Range<u64>,
        mut take: impl FnMut((Range<u64>, Points<T>)),
    ) {
        self.common.cut(range, &mut take);
        if !self.wide.is_empty() {
            self.wide.retain(|_, wide| {
                wide.layer.cut(range, &mut take);
                wide.last.drop_done();
                !(wide.layer.is_empty() || wide.last.is_empty())
            });
        }
    }

    /// Forgets finished uses, and counts the rest.
    pub(super) fn sweep(&mut self) -> usize {
        let mut left = sweep(&mut self.common);
        self.wide.retain(|_, wide| {
            left += sweep(&mut wide.layer);
            !wide.layer.is_empty()
        });
        left
    }
}
