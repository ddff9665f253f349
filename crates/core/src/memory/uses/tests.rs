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
