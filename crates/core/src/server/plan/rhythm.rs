//! Where batches are cut, so that repeating work is cut in the same places every time.
//!
//! Cuts depend on a command's position alone, counted from where the stream last started on an idle
//! device. So a step that the host waits for is cut like the last one, and work that never pauses
//! is cut along its period. If the queue runs dry between two cuts, only that batch is affected.

use super::pace::WORTHWHILE;
use super::period::{LONGEST_PERIOD, Period};
use super::{LONGEST, Plan, SHORTEST};
use crate::server::stats::BatchEnd;

/// The longest batch up to each position. The device idles until the first batch is ready, so that
/// is short, and each later one is ready before the one ahead of it has run.
const START: &[(usize, usize)] = &[(8, 8), (24, 16), (56, 32), (120, 64)];
/// Capturing takes nearly as long as running small kernels, so such batches grow far more slowly.
const START_WITH_CALLS: &[(usize, usize)] = &[(8, 8), (24, 16), (512, 32), (2048, 64)];
/// A stream counts as one with native calls for this many commands after the last.
const CALL_MEMORY: usize = 1024;
/// Work that has gone on for this long is probably no step that the host is about to wait for, unless
/// the last rounds were longer.
const LONGEST_STEP: usize = 512;
/// A round of up to this many commands gains more from one call of the driver than from an early start.
pub(crate) const BURST: usize = 16;
/// A round with more periods than this is a long loop, and not a model's layers.
const MOST_LAYERS: usize = 256;
/// Behind a slow submitter, a batch has at most this share of the commands before it, which is about
/// the lead that the device can have by then. The same goes for those after it, in which the device
/// has to catch up.
const SLOW_SHARE: usize = 4;
/// So many commands may go out one by one as they come, before there is a queue to plan with.
const HEAD_START: usize = 2;

pub(crate) struct Rhythm {
    period: Period,
    position: usize,
    /// A round is the commands from one start to the next. The newest comes first.
    last_rounds: [usize; 3],
    round: usize,
    was_long_loop: bool,
    /// Whether the last batch ended where it would end again.
    is_at_cut: bool,
    since_call: usize,
    /// The most commands that are expected to fit in a batch's time.
    in_time: usize,
}

impl Default for Rhythm {
    fn default() -> Self {
        let period = Period::default();
        Self {
            period,
            position: 0,
            last_rounds: [0; 3],
            round: 0,
            was_long_loop: false,
            is_at_cut: true,
            since_call: CALL_MEMORY,
            in_time: LONGEST,
        }
    }
}

impl Rhythm {
    /// The stream starts afresh. If the device has other work, there is no need to start small.
    pub(crate) fn restart(&mut self, is_device_idle: bool) {
        self.was_long_loop =
            self.period.length().is_some_and(|period| self.round > MOST_LAYERS * period);
        self.period.clear();
        self.last_rounds = [self.round, self.last_rounds[0], self.last_rounds[1]];
        self.round = 0;
        let started = self.start().last().map_or(0, |(position, _)| *position);
        (self.position, self.is_at_cut) = (if is_device_idle { 0 } else { started }, true);
    }

    /// Bounds batches to so many commands, or to `in_step` in work that the host is about to wait for.
    pub(crate) fn limit_time_to(&mut self, commands: usize, in_step: usize) {
        let may_end = |last| (self.round + 1..=LONGEST_PERIOD).contains(last);
        let is_step = self.position < LONGEST_STEP
            || self.left_of_step().is_some()
            || self.last_rounds[..2].iter().all(may_end);
        self.in_time = if is_step { in_step } else { commands };
    }

    /// The bound in a step whose [supply](super::Supply) is slow. It is short at both ends.
    pub(crate) fn longest_in_slow_step(&self) -> usize {
        let to_nearer_end = self.position.min(self.left_of_step().unwrap_or(usize::MAX));
        let fewest = if self.has_calls() { WORTHWHILE } else { WORTHWHILE / 2 };
        1 << (to_nearer_end / SLOW_SHARE).max(fewest).ilog2()
    }

    /// The commands that have gone out since the last start.
    pub(crate) fn sent(&self) -> usize {
        self.round
    }

    /// Takes in a command that has gone out.
    #[inline]
    pub(crate) fn count(&mut self, key: u64, is_call: bool) {
        self.period.push(key);
        self.position += 1;
        self.round += 1;
        self.since_call = if is_call { 0 } else { self.since_call + 1 };
    }

    /// Takes in how a plan ended.
    pub(crate) fn follow(&mut self, plan: &Plan) {
        self.is_at_cut =
            !matches!(plan.end, None | Some(BatchEnd::QueueEmpty | BatchEnd::NotRepeated));
    }

    /// A command that joins no batch has gone out, and the next run starts behind it every time.
    pub(crate) fn follow_command_apart(&mut self) {
        self.is_at_cut = true;
    }

    /// Whether this round, with what is queued, has not got as far as one of the last two did.
    pub(crate) fn expects_more(&self, queued: usize) -> bool {
        self.last_rounds[..2].iter().any(|commands| self.round + queued < *commands)
    }

    /// The commands still to come, if this round may be like two of the last three. So one odd round
    /// does not move the cuts of those after it.
    pub(crate) fn left_of_step(&self) -> Option<usize> {
        let [last, earlier, earliest] = self.last_rounds;
        let usual = if earlier == earliest { earlier } else { last };
        let is_known = [earlier, earliest].contains(&usual) && usual <= LONGEST_PERIOD;
        (is_known && self.round < usual).then(|| usual - self.round)
    }

    /// The length of the round that begins here, if the last two were alike and short. As a chain, it
    /// reaches the device sooner than its commands would one by one, even if there is only one.
    pub(crate) fn burst(&self) -> Option<usize> {
        let [last, earlier, _] = self.last_rounds;
        (self.round == 0 && last == earlier && (1..=BURST).contains(&last)).then_some(last)
    }

    pub(crate) fn repeats(&self) -> bool {
        self.period.length().is_some()
    }

    /// Whether a run that starts here is likely to start here again.
    pub(super) fn is_aligned(&self) -> bool {
        let starts_period = |period| self.position.is_multiple_of(period);
        self.is_at_cut
            || self.position <= HEAD_START
            || self.period.length().is_some_and(starts_period)
    }

    /// Tells apart the batches of one step. The same kernels come in each layer with other weights, so
    /// a chain that keeps its place in the step keeps most of its arguments too.
    pub(super) fn place(&self) -> usize {
        match self.period.length() {
            _ if self.left_of_step().is_some() && !self.was_long_loop => self.round,
            Some(period) if period > LONGEST => self.position % period,
            _ => 0,
        }
    }

    /// The commands up to the next cut, and what that cut is for.
    pub(super) fn room(&self) -> (usize, BatchEnd) {
        let stage = self.start().iter().find(|(until, _)| self.position < *until);
        let (left, longest, cause) = match (self.burst(), stage) {
            (Some(burst), _) => (burst, burst, BatchEnd::Start),
            (_, Some((until, longest))) => (until - self.position, *longest, BatchEnd::Start),
            (_, None) => (usize::MAX, LONGEST, BatchEnd::Length),
        };
        let (longest, cause) =
            if self.in_time < longest { (self.in_time, BatchEnd::Time) } else { (longest, cause) };
        // The rest of a stage goes as one batch.
        (if left <= longest { left } else { self.along_period(longest) }, cause)
    }

    fn along_period(&self, longest: usize) -> usize {
        // Whole periods could be too few commands for a chain.
        let Some(period) = self.period.length().filter(|_| longest > SHORTEST) else {
            return longest;
        };
        let phase = self.position % period;
        if period > longest {
            let piece = period.div_ceil(period.div_ceil(longest));
            (piece - phase % piece).min(period - phase)
        } else if phase > 0 && !self.is_at_cut {
            period - phase
        } else {
            longest / period * period - phase
        }
    }

    fn start(&self) -> &'static [(usize, usize)] {
        if self.has_calls() { START_WITH_CALLS } else { START }
    }

    fn has_calls(&self) -> bool {
        self.since_call < CALL_MEMORY
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    fn send(rhythm: &mut Rhythm, keys: impl IntoIterator<Item = usize>) {
        keys.into_iter().for_each(|key| rhythm.count(key as u64, false));
    }

    /// At the start of a round, after some of these lengths.
    fn after_rounds(lengths: &[usize]) -> Rhythm {
        let mut rhythm = Rhythm::default();
        for &length in lengths {
            send(&mut rhythm, 0..length);
            rhythm.restart(true);
        }
        rhythm
    }

    /// Well into work that repeats and never pauses.
    fn at_phase(period: usize, phase: usize) -> Rhythm {
        let mut rhythm = Rhythm::default();
        send(&mut rhythm, (0..40 * period + phase).map(|index| index % period));
        rhythm
    }

    #[test]
    fn a_step_is_known_if_two_of_the_last_three_were_alike_and_of_a_fair_length() {
        let left = |lengths: &[usize]| after_rounds(lengths).left_of_step();
        for length in [1, LONGEST_PERIOD] {
            for lengths in [[9, length, length], [length, 9, length], [length, length, 9]] {
                assert_eq!(left(&lengths), Some(length));
            }
        }
        for lengths in [&[8][..], &[8, 8, 7, 9], &[0, 0], &[LONGEST_PERIOD + 1; 2]] {
            assert_eq!(left(lengths), None);
        }
    }

    #[test]
    fn a_slow_step_has_short_batches_at_both_ends() {
        let longest = |last_rounds: &[usize], has_call, position| {
            let mut rhythm = after_rounds(last_rounds);
            rhythm.count(0, has_call);
            send(&mut rhythm, 1..position);
            rhythm.longest_in_slow_step()
        };
        let positions = [1, 63, 64, 300, 536, 537];
        assert_eq!(positions.map(|at| longest(&[600; 2], false, at)), [8, 8, 16, 64, 16, 8]);
        assert_eq!(positions.map(|at| longest(&[600; 2], true, at)), [16, 16, 16, 64, 16, 16]);
        assert_eq!(longest(&[], false, 537), 128);
    }

    #[test]
    fn more_is_expected_until_a_round_is_as_long_as_the_last_two() {
        let expects = |sent| {
            let mut rhythm = after_rounds(&[90, 20, 3]);
            send(&mut rhythm, 0..sent);
            rhythm.expects_more(2)
        };
        assert_eq!([0, 17, 18].map(expects), [true, true, false]);
    }

    #[test]
    fn only_a_short_round_that_repeats_is_a_burst() {
        let first_batch = |length| after_rounds(&[length; 2]).room().0;
        assert_eq!([3, BURST, BURST + 1].map(first_batch), [3, BURST, 8]);
        assert_eq!(after_rounds(&[4, 3]).burst(), None);
        let mut begun = after_rounds(&[8, 8]);
        send(&mut begun, [0]);
        assert_eq!(begun.burst(), None);
    }

    #[test]
    fn a_long_loop_has_no_places() {
        let place = |periods: usize| {
            let mut rhythm = Rhythm::default();
            for _ in 0..2 {
                send(&mut rhythm, (0..3 * periods).map(|index| index % 3));
                rhythm.restart(true);
            }
            send(&mut rhythm, 0..5);
            rhythm.place()
        };
        assert_eq!([MOST_LAYERS, MOST_LAYERS + 1].map(place), [5, 0]);
    }

    #[test]
    fn a_steps_limit_holds_only_as_long_as_a_step_may_be() {
        let room = |last_rounds: &[usize], position| {
            let mut rhythm = after_rounds(last_rounds);
            send(&mut rhythm, 0..position);
            rhythm.limit_time_to(64, 16);
            rhythm.room().0
        };
        assert_eq!([LONGEST_STEP - 1, LONGEST_STEP].map(|at| room(&[0, 0], at)), [16, 64]);
        assert_eq!([899, 900].map(|at| room(&[900, LONGEST_PERIOD], at)), [16, 64]);
        assert_eq!(room(&[900, LONGEST_PERIOD + 1], 600), 64);
        assert_eq!(room(&[900, 900, 9], 600), 16);
    }

    #[test]
    fn a_restart_forgets_what_was_sent_and_that_it_repeats() {
        let mut rhythm = at_phase(5, 0);
        assert_eq!((rhythm.sent(), rhythm.repeats()), (200, true));
        rhythm.restart(false);
        assert_eq!((rhythm.sent(), rhythm.repeats()), (0, false));
    }

    #[test]
    fn a_place_counts_within_a_known_round_or_a_period_of_several_batches() {
        let in_round = |sent| {
            let mut rhythm = after_rounds(&[20, 20]);
            send(&mut rhythm, 0..sent);
            rhythm.place()
        };
        assert_eq!([0, 5, 19, 20, 21].map(in_round), [0, 5, 19, 0, 0]);
        let in_period = |period| at_phase(period, 3).place();
        assert_eq!([5, LONGEST, LONGEST + 1].map(in_period), [0, 0, 3]);
    }

    #[test]
    fn a_run_behind_a_command_apart_is_aligned() {
        let mut rhythm = Rhythm::default();
        send(&mut rhythm, 0..5);
        rhythm.follow(&Plan::alone(None));
        assert!(!rhythm.is_aligned());
        rhythm.follow_command_apart();
        assert!(rhythm.is_aligned());
    }

    #[test]
    fn batches_grow_slowly_for_a_while_after_a_call() {
        let fourth_batch = |since_call: usize| {
            let mut rhythm = Rhythm::default();
            rhythm.count(0, true);
            send(&mut rhythm, 56..since_call);
            rhythm.restart(true);
            send(&mut rhythm, 0..56);
            rhythm.room().0
        };
        assert_eq!([CALL_MEMORY - 1, CALL_MEMORY].map(fourth_batch), [32, 64]);
    }

    #[test]
    fn a_batch_ends_on_a_period_or_an_even_part_of_one() {
        for (period, phase, is_at_cut, room) in [
            (7, 0, false, 126),
            (7, 3, true, 123),
            // A batch that began in an odd place ends soon, so that the next is a usual one.
            (7, 3, false, 4),
            (201, 30, true, 71),
            (201, 150, true, 51),
        ] {
            let rhythm = Rhythm { is_at_cut, ..at_phase(period, phase) };
            assert_eq!(rhythm.room().0, room, "at {phase} of {period}");
        }
    }

    #[test]
    fn the_shortest_batch_is_not_cut_to_a_period() {
        let mut rhythm = at_phase(3, 60);
        rhythm.limit_time_to(SHORTEST, SHORTEST);
        assert_eq!(rhythm.room(), (SHORTEST, BatchEnd::Time));
    }
}
