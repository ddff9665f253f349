mod upkeep;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::*;
use crate::memory::Stripes;
use crate::memory::steps::assert_flat;
use crate::memory::stripes::tests::{any_stripes, mask};

pub(crate) struct Clock {
    id: u64,
    completed: AtomicU64,
    reorders: bool,
}

impl Clock {
    pub(crate) fn new(id: u64) -> Arc<Self> {
        Arc::new(Self { id, completed: AtomicU64::new(0), reorders: false })
    }

    pub(crate) fn reordering(id: u64) -> Arc<Self> {
        Arc::new(Self { id, completed: AtomicU64::new(0), reorders: true })
    }

    pub(crate) fn reach(&self, number: u64) {
        self.completed.store(number, Relaxed);
    }
}

impl Timeline for Clock {
    fn id(&self) -> u64 {
        self.id
    }

    fn completed(&self) -> u64 {
        self.completed.load(Relaxed)
    }

    fn rests_blocks(&self) -> bool {
        self.reorders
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
    let uses = &mut Uses::default();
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
    let uses = &mut Uses::default();
    assert_eq!(record(uses, 0..4, Mode::ReadWrite, (&a, 1)), []);
    assert_eq!(record(uses, 4..8, Mode::ReadWrite, (&b, 1)), []);
    assert_eq!(record(uses, 3..5, Mode::Read, (&b, 2)), [(1, 1)]);
    assert_eq!(uses.take_unfinished().len(), 2);
}

#[test]
fn a_single_use_of_any_kind_holds_the_memory() {
    let (a, modes) = (Clock::new(1), [Mode::Read, Mode::Unordered, Mode::Overwrite]);
    for (mode, rows) in modes.into_iter().flat_map(|mode| [(mode, 1), (mode, 2)]) {
        let (mut uses, stripes) = (Uses::default(), Stripes { start: 0, width: 2, pitch: 4, rows });
        uses.record_stripes(stripes, mode, (&a, 1), &mut Points::default());
        assert_eq!([(); 2].map(|()| uses.take_unfinished().len()), [1, 0], "{mode:?} of {rows}");
    }
}

#[test]
fn a_growing_cache_keeps_few_spans() {
    let a = Clock::new(1);
    let uses = &mut Uses::default();
    for step in 1..5_000 {
        record(uses, step..step + 1, Mode::Overwrite, (&a, 2 * step));
        record(uses, 0..1 << 20, Mode::Read, (&a, 2 * step + 1));
        a.reach(2 * step - 1);
        let layers = uses.layers_before(Mode::Overwrite);
        assert!(layers.flat_map(Layer::iter).count() <= SWEEP_INTERVAL);
    }
}

#[test]
fn unordered_uses_follow_ordered_ones_and_not_each_other() {
    let [a, b, c] = [1, 2, 3].map(Clock::new);
    let uses = &mut Uses::default();
    uses.inherit(0..8, Points::of(&c, 1));
    assert_eq!(record(uses, 0..8, Mode::Unordered, (&a, 1)), [(3, 1)]);
    assert_eq!(record(uses, 0..8, Mode::Unordered, (&b, 1)), [(3, 1)]);
    assert_eq!(record(uses, 0..8, Mode::Unordered, (&a, 2)), []);
    assert_eq!(record(uses, 0..4, Mode::Read, (&c, 2)), [(1, 2), (2, 1)]);
    assert_eq!(record(uses, 4..8, Mode::Unordered, (&a, 3)), []);
    assert_eq!(record(uses, 0..8, Mode::Unordered, (&a, 4)), [(3, 2)]);
    assert_eq!(record(uses, 0..8, Mode::Unordered, (&b, 2)), [(3, 2)]);
    assert_eq!(record(uses, 6..8, Mode::Overwrite, (&c, 3)), [(1, 4), (2, 2)]);
}

/// One use of a random history. Its number on its stream is its place in that, counting from 1.
struct Past {
    stream: usize,
    bytes: u128,
    mode: Mode,
    /// A bit for each use that is sure to have finished when this one has, itself included.
    implies: u128,
}

#[test]
fn a_use_follows_all_that_it_conflicts_with_and_nothing_else() {
    let (random, mut were_wide) = (&mut fastrand::Rng::with_seed(1), 0);
    let modes = [Mode::Read, Mode::Unordered, Mode::Overwrite];
    for _ in 0..300 {
        let clocks: Vec<_> = (1..=[2, 3, 20][random.usize(..3)]).map(Clock::new).collect();
        let (usual_mode, has_gaps) = (modes[random.usize(..3)], random.bool());
        let (mut uses, mut past, mut done) = (Uses::default(), Vec::<Past>::new(), 0u128);
        let (mut stripes, mut was_wide) = (any_stripes(random), false);
        for index in 0..128 {
            if index > 0 && random.u8(..30) == 0 {
                done |= past[random.usize(..index)].implies;
                for (use_, number) in past.iter().zip(1..).filter(|(_, n)| done >> (n - 1) & 1 == 1)
                {
                    clocks[use_.stream].reach(number);
                }
            }
            stripes = match random.u8(..10) {
                0..3 => stripes,
                3 => Stripes::solid(&(random.u64(..2)..random.u64(60..120))),
                4 if has_gaps => Stripes { start: random.u64(..20), width: 2, pitch: 9, rows: 5 },
                5 | 6 if has_gaps => any_stripes(random),
                _ => Stripes { rows: 1, ..any_stripes(random) },
            };
            let mode = if random.u8(..4) == 0 { modes[random.usize(..3)] } else { usual_mode };
            let (stream, bytes) = (random.usize(..clocks.len()), mask(stripes.each_row()));
            let mut follows = Points::default();
            uses.record_stripes(stripes, mode, (&clocks[stream], index as u64 + 1), &mut follows);

            let conflicts = |use_: &Past| use_.bytes & bytes != 0 && mode.conflicts_with(use_.mode);
            let mut implies =
                past.iter().rfind(|use_| use_.stream == stream).map_or(0, |u| u.implies);
            let needed =
                past.iter().filter(|use_| conflicts(use_)).fold(0, |all, u| all | u.implies);
            for followed in follows.iter().map(|point| point.number as usize - 1) {
                assert!(past[followed].stream != stream && needed >> followed & 1 == 1);
                implies |= past[followed].implies;
            }
            let is_before = |index: usize| (implies | done) >> index & 1 == 1;
            assert!((0..index).filter(|index| conflicts(&past[*index])).all(is_before));
            past.push(Past { stream, bytes, mode, implies: implies | 1 << index });
            was_wide |= uses.layers_before(Mode::Overwrite).count() > 3;
        }
        let open = uses.take_unfinished();
        let implied = open.iter().map(|point| past[point.number as usize - 1].implies);
        assert_eq!(implied.fold(done, |all, implies| all | implies), u128::MAX);
        were_wide += usize::from(was_wide);
    }
    assert!(were_wide > 30, "wide uses are hardly tested: {were_wide}");
}

const SHARED: [Mode; 2] = [Mode::Read, Mode::Unordered];

/// In no order, and with gaps between.
fn page(index: u64, pages: u64) -> Range<u64> {
    let start = index * 7919 % pages * 16;
    start..start + 8
}

#[test]
fn the_whole_arena_costs_the_same_however_many_slices_were_used() {
    let modes = [Mode::Read, Mode::Unordered, Mode::Overwrite];
    for (of_slices, of_whole) in modes.into_iter().flat_map(|a| modes.map(|b| (a, b))) {
        for (is_finished, user) in [(true, 0), (true, 1), (false, 0), (false, 1)] {
            assert_flat(100, |pages| {
                let (clocks, uses) = ([1, 2].map(Clock::new), &mut Uses::default());
                for index in 0..pages {
                    record(uses, page(index, pages), of_slices, (&clocks[0], index + 1));
                }
                clocks[0].reach(if is_finished { pages } else { 0 });
                for number in pages + 1..=2 * pages {
                    record(uses, 0..16 * pages, of_whole, (&clocks[user], number));
                }
            });
        }
    }
}

#[test]
fn writing_slices_between_uses_of_the_whole_costs_the_same_however_many_are_unfinished() {
    for (mode, writer) in SHARED.into_iter().flat_map(|mode| [(mode, 0), (mode, 1)]) {
        assert_flat(100, |pages| {
            let (clocks, uses) = ([1, 2, 3].map(Clock::new), &mut Uses::default());
            record(uses, 0..16 * pages, mode, (&clocks[2], 1));
            for index in 1..=pages {
                record(uses, page(index, pages), Mode::Overwrite, (&clocks[writer], 2 * index));
                record(uses, 0..16 * pages, mode, (&clocks[0], 2 * index + 1));
            }
        });
    }
}

#[test]
fn streams_cost_the_same_however_many_share_a_buffer() {
    for mode in SHARED {
        assert_flat(200, |streams| {
            let (clocks, uses) =
                (Vec::from_iter((1..=streams).map(Clock::new)), &mut Uses::default());
            for (clock, index) in clocks.iter().zip(0..) {
                record(uses, page(index, streams), Mode::Overwrite, (clock, 1));
            }
            let weights = 16 * streams..17 * streams;
            for number in [2, 3] {
                clocks
                    .iter()
                    .for_each(|clock| drop(record(uses, weights.clone(), mode, (clock, number))));
            }
            let follows = record(uses, weights, Mode::Overwrite, (&clocks[0], 4));
            assert_eq!(follows.len(), clocks.len() - 1);
            assert_eq!(uses.take_unfinished().len(), clocks.len());
        });
    }
}

#[test]
fn strided_uses_cost_the_same_however_many_are_unfinished() {
    let column: fn(u64, u64) -> _ =
        |at, all| Stripes { start: 6 + 4 * at, width: 4, pitch: 4 * all, rows: 4 };
    let tile: fn(u64, u64) -> _ = |at, _| Stripes { start: 16 * at, width: 2, pitch: 4, rows: 4 };
    for (shape, streams) in [(column, 1), (column, 3), (tile, 1), (tile, 3)] {
        assert_flat(200, |copies| {
            let (clocks, uses) = ([1, 2, 3].map(Clock::new), &mut Uses::default());
            for index in 0..copies {
                let writer = (&clocks[index as usize % streams], 2 * index + 1);
                let follows = &mut Points::default();
                uses.record_stripes(shape(index, copies), Mode::Overwrite, writer, follows);
                record(uses, 0..17 * copies, Mode::Read, (&clocks[0], 2 * index + 2));
            }
        });
    }
}
