//! Whether a step's commands come so slowly that the device waits for them.
//!
//! A batch cannot go before its last command has come. That costs nothing behind a quick submitter,
//! which soon has the whole step queued. A framework takes about as long to submit a small kernel as
//! the device does to run it, and [`Rhythm`](super::Rhythm) then cuts its steps differently.

use std::time::{Duration, Instant};

/// Each round is judged by so many of its first commands.
const SAMPLE: usize = 128;
/// At this time for each command, waiting for a long batch costs more than two short ones do.
const SLOW: Duration = Duration::from_micros(1);
/// A change moves the cuts, and so costs new chains. It takes this many rounds in a row.
const PATIENCE: u8 = 3;

#[derive(Default)]
pub(crate) struct Supply {
    /// When this round began, until it has been judged.
    began: Option<Instant>,
    is_slow: bool,
    /// The latest rounds that were the other way.
    contrary: u8,
}

impl Supply {
    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow
    }

    /// A round begins. If the last one was not judged, it counts as quick.
    pub(crate) fn restart(&mut self, now: Instant) {
        if self.began.replace(now).is_some() {
            self.judge(false);
        }
    }

    /// Takes in how many of the round's commands have been sent, and how many more are queued.
    #[inline]
    pub(crate) fn note(&mut self, sent: usize, queued: usize, now: impl FnOnce() -> Instant) {
        let come = sent + queued;
        let Some(began) = self.began.take_if(|_| come >= SAMPLE) else { return };
        let is_slow = now() - began > SLOW * come as u32;
        // If few have been sent, the stream was held up, and may only have looked late.
        if !is_slow || sent >= SAMPLE / 4 {
            self.judge(is_slow);
        }
    }

    fn judge(&mut self, is_slow: bool) {
        self.contrary = if is_slow == self.is_slow { 0 } else { self.contrary + 1 };
        if self.contrary == PATIENCE {
            (self.is_slow, self.contrary) = (is_slow, 0);
        }
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    /// A round with one look at the queue, this long after its start.
    fn round(supply: &mut Supply, [sent, queued]: [usize; 2], micros: u64) -> bool {
        let start = Instant::now();
        supply.restart(start);
        supply.note(sent, queued, || start + Duration::from_micros(micros));
        supply.is_slow()
    }

    fn after_many(look: [usize; 2], micros: u64) -> Supply {
        let mut supply = Supply::default();
        (0..9).for_each(|_| _ = round(&mut supply, look, micros));
        supply
    }

    #[test]
    fn a_submitter_is_slow_if_it_takes_over_a_microsecond_for_each_command() {
        assert_eq!([200, 201].map(|micros| after_many([120, 80], micros).is_slow()), [false, true]);
    }

    #[test]
    fn neither_a_short_round_nor_a_held_stream_makes_it_so() {
        let is_slow = |look| after_many(look, 5000).is_slow();
        assert_eq!([[32, 96], [32, 95], [31, 97]].map(is_slow), [true, false, false]);
    }

    #[test]
    fn a_held_stream_can_show_only_that_its_submitter_is_quick() {
        let is_slow = |micros| {
            let mut supply = after_many([120, 8], 300);
            (0..9).fold(true, |_, _| round(&mut supply, [0, 200], micros))
        };
        assert_eq!([100, 5000].map(is_slow), [false, true]);
    }

    #[test]
    fn it_takes_three_rounds_in_a_row_to_change_either_way() {
        let mut supply = Supply::default();
        let verdicts = [300, 300, 30, 300, 300, 300, 30, 30, 30]
            .map(|micros| u8::from(round(&mut supply, [120, 8], micros)));
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 0]);
    }

    #[test]
    fn a_round_is_judged_once_and_a_short_one_as_quick() {
        let mut supply = after_many([120, 8], 300);
        (0..9).for_each(|_| supply.note(500, 0, || unreachable!()));
        assert_eq!([(); 4].map(|()| round(&mut supply, [1, 1], 300)), [true, true, true, false]);
    }
}
