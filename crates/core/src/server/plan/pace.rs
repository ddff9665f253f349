//! How long a stream's commands take, which bounds its batches and its work in flight by time.
//!
//! Nothing can come between a batch's commands: no event for a stream that turns out to need one,
//! no memory that is given back, and no urgent stream. And long kernels gain nothing from a long batch.

use std::time::Duration;

use super::{LONGEST, SHORTEST};

/// A batch's expected time.
const PLAIN: Duration = Duration::from_millis(1);
/// A stream waits for about one batch of each other one in its hardware queue. Those run side by side,
/// which single launches would not.
const COMPETING: Duration = Duration::from_micros(300);
/// A framework's or a library's host time is close to its kernels'. So the device is always one batch
/// behind the host, and a step that is waited for ends that much later.
const IN_STEP: Duration = Duration::from_micros(120);
/// Fewer commands are not worth a capture, nor a cut of their own in a step.
pub(super) const WORTHWHILE: usize = 16;
/// The fewest commands in a turn. Their measured time includes the wait for the host, so batches that
/// were cut by time alone would get shorter whenever the host fell behind, and slow it further.
const TURN: usize = 32;

/// The work in flight that outlasts a wake-up of the host with much to spare, and with little.
const AMPLE_FLIGHT: Duration = Duration::from_micros(2500);
const LEAN_FLIGHT: Duration = Duration::from_micros(600);
/// Many streams of quicker commands are limited by the host, which short batches would slow further.
const SLOW: Duration = Duration::from_micros(20);
/// What an outranked stream's commands are taken for until they have been measured.
const CAUTIOUS_GUESS: Duration = Duration::from_micros(100);

/// Running dry twice within this many measurements doubles the bounds. As many without undo that.
const CALM: u32 = 32;
const MOST_DOUBLINGS: u32 = 3;

/// What the bounds depend on, besides time.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Company {
    pub(crate) rivals: Rivals,
    pub(crate) has_calls: bool,
}

/// The other streams that are using the device.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Rivals {
    #[default]
    Few,
    Many,
    Urgent,
    /// An urgent one, among so many others that they [take turns](Pace::takes_turns).
    UrgentInThrong,
}

pub(crate) struct Pace {
    company: Company,
    /// The last measurements of one command, the newest first, and zero where there is none yet.
    each: [Duration; 4],
    /// Commands too few for a measurement, and their time.
    partial: (u64, Duration),
    /// Measurements since the device last ran dry, and what that has done to the bounds.
    calm: u32,
    doublings: u32,
    longest: usize,
    longest_in_step: usize,
    most_in_flight: u64,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            company: Company::default(),
            each: [Duration::ZERO; 4],
            partial: (0, Duration::ZERO),
            calm: CALM,
            doublings: 0,
            longest: LONGEST,
            longest_in_step: LONGEST,
            most_in_flight: u64::MAX,
        }
    }
}

impl Pace {
    #[inline]
    pub(crate) fn adapt_to(&mut self, company: Company) {
        if self.company == company {
            return;
        }
        self.company = company;
        if self.takes_turns() {
            self.doublings = 0;
        }
        if matches!(company.rivals, Rivals::Urgent | Rivals::UrgentInThrong) {
            let guess = Some(self.each[0]).filter(|newest| !newest.is_zero());
            let unknown = self.each.iter_mut().filter(|each| each.is_zero());
            unknown.for_each(|each| *each = guess.unwrap_or(CAUTIOUS_GUESS));
        }
        self.set_bounds();
    }

    /// Takes in that the device needed about `time` for these commands.
    pub(crate) fn note(&mut self, commands: u64, time: Duration) {
        self.partial = (self.partial.0 + commands, self.partial.1 + time);
        if self.partial.0 < SHORTEST as u64 {
            return;
        }
        let (commands, time) = std::mem::take(&mut self.partial);
        self.each.rotate_right(1);
        self.each[0] = time / commands as u32;
        self.calm = self.calm.wrapping_add(1);
        if self.calm.is_multiple_of(CALM) {
            self.doublings = self.doublings.saturating_sub(1);
        }
        self.set_bounds();
    }

    /// Takes in that the device ran out of work while more was held back. Either the commands have
    /// become quicker, or the host is too slow for these bounds. They took at most `time`.
    pub(crate) fn note_starved(&mut self, commands: u64, time: Option<Duration>) {
        match time.and_then(|time| time.checked_div(commands as u32)) {
            Some(each) if 2 * each <= self.estimate() => self.each = [each; 4],
            _ if std::mem::take(&mut self.calm) < CALM => {
                self.doublings = MOST_DOUBLINGS.min(self.doublings + 1);
            }
            _ => {}
        }
        self.set_bounds();
    }

    /// The most commands for one batch.
    pub(crate) fn longest(&self) -> usize {
        self.longest
    }

    /// The same, for work that the host is about to wait for.
    pub(crate) fn longest_in_step(&self) -> usize {
        self.longest_in_step.min(self.longest)
    }

    /// With this many commands in flight, the next batch can wait.
    #[inline]
    pub(crate) fn most_in_flight(&self) -> u64 {
        self.most_in_flight
    }

    /// Whether nothing follows a long batch until that is done, so that the stream runs dry on purpose.
    ///
    /// A batch blocks its hardware queue only while it waits for its stream's last one. So these may
    /// be long, which spares the host, and the other streams keep the device busy between them.
    #[inline]
    pub(crate) fn takes_turns(&self) -> bool {
        self.company.rivals == Rivals::UrgentInThrong
    }

    /// Whether kernels are short enough for the time between them to matter.
    #[inline]
    pub(crate) fn is_quick(&self) -> bool {
        self.estimate() < SLOW
    }

    /// Other streams and delays make work look slower, so the quickest time is the truest. But an end
    /// that is seen late also shortens the next measurement, which the mean of the two undoes.
    fn estimate(&self) -> Duration {
        let means = self.each.windows(2).map(|pair| (pair[0] + pair[1]) / 2);
        means.min().filter(|_| !self.each.contains(&Duration::ZERO)).unwrap_or_default()
    }

    fn set_bounds(&mut self) {
        let Company { rivals, has_calls } = self.company;
        let (batch, flight) = match rivals {
            Rivals::Urgent => (COMPETING, LEAN_FLIGHT),
            Rivals::UrgentInThrong => (PLAIN, LEAN_FLIGHT),
            Rivals::Many if !self.is_quick() => (COMPETING, LEAN_FLIGHT),
            Rivals::Many | Rivals::Few => (PLAIN, AMPLE_FLIGHT),
        };
        let fewest = match has_calls {
            _ if self.takes_turns() => TURN,
            true => WORTHWHILE,
            false => SHORTEST,
        };
        let each = self.estimate().as_nanos().max(1) as u64;
        let within = |time: Duration| time.as_nanos() as u64 / each;
        let bounds =
            [(&mut self.longest, batch, fewest), (&mut self.longest_in_step, IN_STEP, WORTHWHILE)];
        for (longest, time, fewest) in bounds {
            let fits = ((within(time) as usize).max(fewest) << self.doublings).min(2 * LONGEST);
            // Each change moves the cuts, and so costs new chains.
            if 3 * fits < 2 * *longest || fits >= 2 * *longest {
                *longest = (1 << fits.ilog2()).min(LONGEST);
            }
        }
        // Otherwise one batch runs while the host follows up the last.
        let least = if self.takes_turns() { SHORTEST } else { 2 * self.longest };
        self.most_in_flight = (within(flight) << self.doublings).max(least as u64);
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    fn micros(count: u64) -> Duration {
        Duration::from_micros(count)
    }

    fn in_company(is_outranked: bool, has_calls: bool) -> Pace {
        let mut pace = Pace::default();
        let rivals = if is_outranked { Rivals::Urgent } else { Rivals::Few };
        pace.adapt_to(Company { rivals, has_calls });
        pace
    }

    fn after(pace: &mut Pace, micros_each: &[u64]) -> usize {
        micros_each.iter().for_each(|each| pace.note(64, micros(64 * each)));
        pace.longest()
    }

    fn bounds(pace: &Pace) -> (usize, u64) {
        (pace.longest(), pace.most_in_flight())
    }

    #[test]
    fn slow_kernels_shorten_batches_and_one_delay_does_not() {
        let pace = &mut Pace::default();
        assert_eq!(after(pace, &[1, 5000, 1, 2, 1]), LONGEST);
        assert_eq!(after(pace, &[100; 4]), 8);
        assert_eq!(after(pace, &[10_000; 4]), SHORTEST);
        assert_eq!(after(pace, &[1, 1]), LONGEST);
    }

    #[test]
    fn an_end_that_is_seen_late_does_not_lengthen_batches() {
        assert_eq!(
            after(&mut in_company(true, false), &[100, 100, 199, 1, 100, 100, 100]),
            SHORTEST
        );
    }

    #[test]
    fn single_commands_add_up_to_a_measurement() {
        let mut pace = Pace::default();
        (1..4 * SHORTEST).for_each(|_| pace.note(1, micros(50)));
        assert_eq!(pace.longest(), LONGEST);
        pace.note(1, micros(50));
        assert_eq!(bounds(&pace), (16, 50));
    }

    #[test]
    fn a_step_has_shorter_batches_and_those_with_calls_stay_worth_a_capture() {
        for (micros_each, has_calls, longest) in [
            (1, true, [LONGEST; 2]),
            (3, false, [LONGEST, 32]),
            (9, false, [LONGEST, 16]),
            (1000, true, [16, 16]),
            (1000, false, [SHORTEST; 2]),
        ] {
            let mut pace = in_company(false, has_calls);
            assert_eq!([after(&mut pace, &[micros_each; 4]), pace.longest_in_step()], longest);
        }
    }

    #[test]
    fn a_stream_that_takes_turns_has_long_batches_and_nothing_behind_them() {
        let mut pace = in_company(true, false);
        (0..9).for_each(|_| pace.note_starved(4, None));
        assert!(!pace.takes_turns());
        pace.adapt_to(Company { rivals: Rivals::UrgentInThrong, has_calls: false });
        assert!(pace.takes_turns());
        assert_eq!(bounds(&pace), (TURN, 6));
        after(&mut pace, &[1000; 4]);
        assert_eq!(bounds(&pace), (TURN, SHORTEST as u64));
    }

    #[test]
    fn among_many_streams_only_work_that_is_known_to_be_slow_is_bounded() {
        let mut pace = Pace::default();
        pace.adapt_to(Company { rivals: Rivals::Many, has_calls: false });
        assert_eq!(pace.longest(), LONGEST);
        after(&mut pace, &[4; 4]);
        assert_eq!(bounds(&pace), (LONGEST, 625));
        after(&mut pace, &[100; 4]);
        assert_eq!(bounds(&pace), (SHORTEST, 8));
    }

    #[test]
    fn commands_are_quick_below_twenty_microseconds() {
        let pace = &mut Pace::default();
        let are_quick = [19, 20].map(|micros| {
            after(pace, &[micros; 4]);
            pace.is_quick()
        });
        assert_eq!(are_quick, [true, false]);
    }

    #[test]
    fn a_pace_near_a_limit_does_not_flip_it() {
        let pace = &mut Pace::default();
        assert_eq!(after(pace, &[30; 4]), 32);
        for micros in [33, 29, 40, 17] {
            assert_eq!(after(pace, &[micros; 4]), 32);
        }
    }

    #[test]
    fn an_outranked_stream_is_cautious_until_it_knows_better() {
        let mut pace = in_company(true, false);
        assert_eq!(bounds(&pace), (SHORTEST, 8));
        pace.note_starved(8, Some(micros(16)));
        assert_eq!(bounds(&pace), (LONGEST, 300));
        after(&mut pace, &[20; 4]);
        assert_eq!(bounds(&pace), (16, 32));
        pace.adapt_to(Company::default());
        assert_eq!(bounds(&pace), (32, 125));
    }

    #[test]
    fn a_host_that_keeps_falling_behind_widens_the_bounds_for_a_while() {
        let mut pace = in_company(true, false);
        let starve = |pace: &mut Pace| {
            pace.note_starved(8, Some(micros(5000)));
            bounds(pace)
        };
        assert_eq!(
            [(); 5].map(|()| starve(&mut pace)),
            [(4, 8), (8, 16), (16, 32), (32, 64), (32, 64)]
        );
        assert_eq!(after(&mut pace, &[100; CALM as usize - 1]), 32);
        assert_eq!(after(&mut pace, &[100]), 16);
        assert_eq!(after(&mut pace, &[100; 2 * CALM as usize]), SHORTEST);
        assert_eq!(starve(&mut pace), (4, 8));
    }

    #[test]
    fn a_host_that_falls_behind_also_gets_more_work_in_flight() {
        let mut pace = Pace::default();
        after(&mut pace, &[100; 4]);
        assert_eq!(bounds(&pace), (8, 25));
        (0..2).for_each(|_| pace.note_starved(8, None));
        assert_eq!(bounds(&pace), (16, 50));
    }
}
