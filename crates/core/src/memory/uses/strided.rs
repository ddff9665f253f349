//! Uses that have gaps. Each is one entry, however many rows it has.
//!
//! While a buffer has any, its other uses move in here too. The quick path of [`Uses::record`] then
//! finds no span, so launches pay no check for this.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::{Point, Points, Timeline, Uses};
use crate::memory::{Mode, Stripes};

pub(super) struct Strided<T> {
    solid: Uses<T>,
    gapped: Vec<(Stripes, Mode, Point<T>)>,
}

impl<T: Timeline> Strided<T> {
    /// Forgets finished uses, and finds the conflicts among the others.
    fn conflicts(
        &mut self,
        meets: impl Fn(Stripes) -> bool,
        mode: Mode,
        timeline: &Arc<T>,
        follows: &mut Points<T>,
    ) {
        self.gapped.retain(|(.., point)| !point.is_done());
        for (stripes, earlier, point) in &self.gapped {
            if !point.is_on(timeline) && (mode.writes() || earlier.writes()) && meets(*stripes) {
                follows.add(&point.timeline, point.number);
            }
        }
    }

    pub(super) fn unfinished(&self) -> Points<T> {
        let mut points = self.solid.unfinished();
        for (.., point) in self.gapped.iter().filter(|(.., point)| !point.is_done()) {
            points.add(&point.timeline, point.number);
        }
        points
    }
}

impl<T: Timeline> Uses<T> {
    /// Like [`record`](Self::record), for rows with gaps between them.
    pub(crate) fn record_stripes(
        &mut self,
        stripes: Stripes,
        mode: Mode,
        (timeline, number): (&Arc<T>, u64),
        follows: &mut Points<T>,
    ) {
        let mut strided = self.strided.take().unwrap_or_else(|| {
            let solid = mem::replace(self, Self::inheriting(0..0, Points::default()));
            Box::new(Strided { solid, gapped: Vec::new() })
        });
        for (range, span) in strided.solid.spans.entries(&stripes.extent()) {
            if stripes.touches(range) {
                span.conflicts(mode, timeline, follows);
            }
        }
        strided.conflicts(|earlier| earlier.meets(stripes), mode, timeline, follows);
        strided
            .gapped
            .retain(|(s, m, point)| (*s, *m) != (stripes, mode) || !point.is_on(timeline));
        strided.gapped.push((stripes, mode, Point { timeline: Arc::clone(timeline), number }));
        self.strided = Some(strided);
    }

    /// Notes a use with no gaps, in a buffer that has had one with gaps.
    #[cold]
    pub(super) fn record_among(
        &mut self,
        mut strided: Box<Strided<T>>,
        range: Range<u64>,
        mode: Mode,
        command: (&Arc<T>, u64),
        follows: &mut Points<T>,
    ) {
        strided.conflicts(|earlier| earlier.touches(&range), mode, command.0, follows);
        strided.solid.record(range, mode, command, follows);
        if strided.gapped.is_empty() {
            *self = strided.solid;
        } else {
            self.strided = Some(strided);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::Clock;
    use super::*;
    use crate::memory::stripes::tests::{any_stripes, mask};

    /// Each use has a stream of its own, so what it follows can be told exactly.
    #[test]
    fn a_use_follows_all_that_it_conflicts_with_and_nothing_else() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut uses = Uses::inheriting(0..0, Points::default());
            // The bytes, the mode, and a bit for each use that is sure to come before.
            let mut past: Vec<(u128, Mode, u32)> = Vec::new();
            for id in 0..12 {
                let (clock, stripes) = (Clock::new(id), any_stripes(random));
                let mode = if random.bool() { Mode::Read } else { Mode::Overwrite };
                let mut follows = Points::default();
                let bytes = if random.bool() {
                    uses.record_stripes(stripes, mode, (&clock, 1), &mut follows);
                    mask(stripes.each_row())
                } else {
                    uses.record(stripes.row(0), mode, (&clock, 1), &mut follows);
                    mask([stripes.row(0)])
                };
                let conflicts = |index: &usize| {
                    past[*index].0 & bytes != 0 && (mode.writes() || past[*index].1.writes())
                };
                let followed = || follows.iter().map(|point| point.timeline.id() as usize);
                assert!(followed().all(|index| conflicts(&index)));
                let before = followed().fold(0, |bits, index| bits | 1 << index | past[index].2);
                assert!((0..past.len()).filter(conflicts).all(|index| before & 1 << index != 0));
                past.push((bytes, mode, before));
            }
            let open = uses.take_unfinished();
            let ids = open.iter().map(|point| point.timeline.id() as usize);
            assert_eq!(ids.fold(0, |bits, index| bits | 1 << index | past[index].2), 0xfff);
        }
    }
}
