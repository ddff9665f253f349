//! The graphs that a stream keeps, the runs that it has seen, and what it can afford to build.
//!
//! Building a node costs several launches. A stream earns that first, by launching with a backlog,
//! so a short burst never pays for graphs that it will not use again.

use std::collections::VecDeque;

use super::{Form, Member, Plan, Route, Wiring};

/// Enough for the longest period, in the shortest batches with calls.
const MOST_SHAPES: usize = 256;
const MOST_NODES: usize = 8192;
const MOST_CREDIT: usize = 3 * 1024;
/// Where work is cut by chance, some runs come twice. A chain is built only after this many times.
const HABIT: u32 = if cfg!(streamfence_loom) { 1 } else { 3 };
/// After the driver refuses a chain, this many commands go out alone.
const PAUSE: usize = 4096;
/// A run whose captures keep failing is tried again after at most this many repeats.
const LONGEST_REST: u32 = 256;

/// What a run launches, without the arguments, and its place in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    hash: u64,
    pub(crate) nodes: usize,
}

impl Sequence {
    pub(crate) fn of(members: &[Member], place: usize) -> Self {
        let nodes = members.iter().filter(|member| member.form != Form::Empty);
        nodes.fold(Self { hash: place as u64, nodes: 0 }, |Self { hash, nodes }, member| Self {
            hash: mix(hash, member.key),
            nodes: nodes + 1,
        })
    }

    pub(super) fn with(self, wiring: &Wiring) -> Self {
        Self { hash: wiring.words().fold(self.hash, mix), ..self }
    }
}

fn mix(hash: u64, word: u64) -> u64 {
    let mixed = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A chain for any launches that have no clusters.
    General,
    /// A chain for one sequence.
    Repeated,
    /// A chain for one sequence, whose nodes overlap or branch.
    Wired,
    /// The captured graphs of one sequence.
    Captured,
}

impl Purpose {
    /// The launches that pay for one node. A repeated run has general chains to fall back on, so it
    /// has less to gain.
    fn price(self) -> usize {
        match self {
            _ if cfg!(streamfence_loom) => 1,
            Self::General | Self::Captured => 3,
            Self::Repeated | Self::Wired => 8,
        }
    }
}

struct Shape<T> {
    purpose: Purpose,
    sequence: Sequence,
    wiring: Option<Wiring>,
    /// Captures in a row that fitted no graph, and the repeats to sit out because of them.
    misses: u32,
    rest: u32,
    native: T,
}

/// `T` is what the driver has made of a shape.
pub(crate) struct Shapes<T> {
    /// The one used last is at the end.
    kept: Vec<Shape<T>>,
    /// The latest runs, and how often each has come.
    seen: VecDeque<(Sequence, u32)>,
    credit: usize,
    pause: usize,
}

impl<T> Default for Shapes<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), seen: VecDeque::new(), credit: 0, pause: 0 }
    }
}

impl<T> Shapes<T> {
    pub(crate) fn find(&self, sequence: Sequence) -> Option<usize> {
        self.find_wired(sequence, None)
    }

    /// The wiring is compared in full, since a wrong one would change results.
    pub(super) fn find_wired(&self, sequence: Sequence, wiring: Option<&Wiring>) -> Option<usize> {
        (self.kept.iter())
            .rposition(|shape| shape.sequence == sequence && shape.wiring.as_ref() == wiring)
    }

    pub(super) fn general(&self, nodes: usize) -> Option<usize> {
        (self.kept.iter())
            .rposition(|shape| shape.purpose == Purpose::General && shape.sequence.nodes == nodes)
    }

    #[cfg(all(test, not(streamfence_loom)))]
    pub(super) fn len(&self) -> usize {
        self.kept.len()
    }

    pub(super) fn is_general(&self, index: usize) -> bool {
        self.kept[index].purpose == Purpose::General
    }

    pub(super) fn is_resting(&self, index: usize) -> bool {
        self.kept[index].rest > 0
    }

    pub(super) fn has_seen(&self, sequence: Sequence) -> bool {
        self.seen.iter().any(|(seen, _)| *seen == sequence)
    }

    pub(super) fn is_habit(&self, sequence: Sequence) -> bool {
        self.seen.contains(&(sequence, HABIT))
    }

    pub(super) fn can_pay(&self, purpose: Purpose, nodes: usize) -> bool {
        self.credit >= purpose.price() * nodes
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pause > 0
    }

    /// Takes in a plan that has been carried out.
    pub(crate) fn follow(&mut self, plan: &Plan) {
        self.pause = self.pause.saturating_sub(plan.commands);
        if plan.earns {
            self.credit = MOST_CREDIT.min(self.credit + plan.commands);
        }
        if let Route::Chain(index, sequence) = plan.route {
            self.touch(index).sequence = sequence;
        }
        let Some(run) = plan.run.filter(|_| plan.earns) else { return };
        if let Some(index) = self.find(run) {
            self.kept[index].rest = self.kept[index].rest.saturating_sub(1);
        }
        if let Some((_, times)) = self.seen.iter_mut().find(|(seen, _)| *seen == run) {
            *times = HABIT.min(*times + 1);
        } else {
            self.seen.truncate(MOST_SHAPES - 1);
            self.seen.push_front((run, 1));
        }
    }

    /// Pays for a new shape, and gives back those that have to make way for it.
    pub(crate) fn add(&mut self, purpose: Purpose, sequence: Sequence, native: T) -> Vec<T> {
        self.add_wired(purpose, sequence, None, native)
    }

    pub(crate) fn add_wired(
        &mut self,
        purpose: Purpose,
        sequence: Sequence,
        wiring: Option<Wiring>,
        native: T,
    ) -> Vec<T> {
        self.credit = self.credit.saturating_sub(purpose.price() * sequence.nodes);
        self.kept.push(Shape { purpose, sequence, wiring, misses: 0, rest: 0, native });
        let mut nodes = 0;
        let newest = self.kept.iter().rev().take(MOST_SHAPES).take_while(|shape| {
            nodes += shape.sequence.nodes;
            nodes <= MOST_NODES
        });
        let unused = self.kept.len() - newest.count();
        self.kept.drain(..unused).map(|shape| shape.native).collect()
    }

    pub(crate) fn native(&mut self, index: usize) -> &mut T {
        &mut self.kept[index].native
    }

    pub(crate) fn wired(&mut self, index: usize) -> (&mut T, Option<&Wiring>) {
        let Shape { native, wiring, .. } = &mut self.kept[index];
        (native, wiring.as_ref())
    }

    /// Takes in whether a capture fitted a graph that the shape had. One that does not is slower
    /// than no capture at all, so a sequence that keeps missing rests for longer and longer.
    pub(crate) fn note_capture(&mut self, index: usize, has_fitted: bool) {
        let shape = self.touch(index);
        shape.misses = if has_fitted { 0 } else { shape.misses + 1 };
        shape.rest = LONGEST_REST.min((1 << shape.misses.min(16)) / 8);
    }

    /// The driver has refused a chain.
    pub(crate) fn pause(&mut self) {
        self.pause = PAUSE;
    }

    pub(crate) fn remove(&mut self, index: usize) -> T {
        self.kept.remove(index).native
    }

    pub(crate) fn take_all(&mut self) -> Vec<T> {
        self.kept.drain(..).map(|shape| shape.native).collect()
    }

    fn touch(&mut self, index: usize) -> &mut Shape<T> {
        self.kept[index..].rotate_left(1);
        self.kept.last_mut().expect("the index is that of a shape")
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    fn sequence(keys: &[u64]) -> Sequence {
        let member = |&key| Member { key, form: Form::Node, weight: 1, can_overlap: false };
        Sequence::of(&Vec::from_iter(keys.iter().map(member)), 0)
    }

    fn earning(commands: usize, run: Option<Sequence>) -> Plan {
        Plan { commands, run, earns: true, ..Plan::alone(None) }
    }

    #[test]
    fn no_key_hides_those_before_it() {
        for last in [0, 1, u64::MAX] {
            assert_ne!(sequence(&[1, last]), sequence(&[2, last]));
        }
    }

    #[test]
    fn credit_is_earned_up_to_a_cap_and_spent_by_the_node() {
        let mut shapes = Shapes::default();
        let affords = |shapes: &Shapes<()>| {
            let purposes = [Purpose::General, Purpose::Captured, Purpose::Repeated];
            purposes
                .map(|purpose| (1..).take_while(|&nodes| shapes.can_pay(purpose, nodes)).count())
        };
        shapes.follow(&Plan { earns: false, ..earning(100, None) });
        assert_eq!(affords(&shapes), [0; 3]);
        (0..2).for_each(|_| shapes.follow(&earning(24, None)));
        assert_eq!(affords(&shapes), [16, 16, 6]);
        shapes.add(Purpose::Repeated, sequence(&[1, 2, 3]), ());
        assert_eq!(affords(&shapes), [8, 8, 3]);
        shapes.follow(&earning(100_000, None));
        assert_eq!(affords(&shapes), [1024, 1024, 384]);
    }

    #[test]
    fn a_run_is_a_habit_from_its_third_time() {
        let (mut shapes, run) = (Shapes::<()>::default(), sequence(&[1]));
        let mut after_another = || {
            shapes.follow(&earning(1, Some(run)));
            shapes.is_habit(run)
        };
        assert_eq!([(); 4].map(|()| after_another()), [false, false, true, true]);
    }

    #[test]
    fn only_the_latest_runs_and_shapes_are_kept() {
        let (mut shapes, last) = (Shapes::default(), MOST_SHAPES as u64);
        let mut unused = Vec::new();
        for key in 0..=last {
            (0..2).for_each(|_| shapes.follow(&earning(1, Some(sequence(&[key])))));
            unused.extend(shapes.add(Purpose::Repeated, sequence(&[key]), key));
        }
        assert_eq!(unused, [0]);
        assert_eq!([0, 1, last].map(|key| shapes.has_seen(sequence(&[key]))), [false, true, true]);
        assert_eq!(shapes.remove(1), 2);
        assert_eq!(shapes.take_all(), Vec::from_iter([1].into_iter().chain(3..=last)));
        assert_eq!(shapes.find(sequence(&[1])), None);
    }

    #[test]
    fn each_miss_doubles_the_rest_and_a_fit_ends_it() {
        let (mut shapes, run) = (Shapes::default(), sequence(&[1]));
        shapes.add(Purpose::Captured, run, ());
        let mut rest_after = |has_fitted| {
            shapes.note_capture(0, has_fitted);
            let repeat = || shapes.is_resting(0).then(|| shapes.follow(&earning(1, Some(run))));
            std::iter::from_fn(repeat).take(1000).count()
        };
        assert_eq!([false; 12].map(&mut rest_after), [0, 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 256]);
        assert_eq!([true, false].map(rest_after), [0, 0]);
    }
}
