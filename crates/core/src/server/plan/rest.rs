//! Whether a stream's next command begins a new round.

use std::time::{Duration, Instant};

/// A submitter that is silent for longer has left its step unfinished.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) enum Rest {
    #[default]
    No,
    /// The stream went idle amid a step. A framework pauses there, say for a library to plan a call,
    /// and starting afresh would move every later cut.
    Paused(Instant),
    /// The host may be waiting for all the work so far.
    Yes,
}

impl Rest {
    pub(crate) fn go_idle(&mut self, is_amid_step: bool, now: impl FnOnce() -> Instant) {
        if let Self::No = self {
            *self = if is_amid_step { Self::Paused(now()) } else { Self::Yes };
        }
    }

    /// A command has come. Returns whether it is the first of a round.
    #[inline]
    pub(crate) fn end(&mut self, now: impl FnOnce() -> Instant) -> bool {
        match std::mem::take(self) {
            Self::No => false,
            Self::Paused(since) => now() - since > LONGEST_PAUSE,
            Self::Yes => true,
        }
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    #[test]
    fn idleness_ends_a_round_unless_it_is_a_short_pause_amid_a_step() {
        let start = Instant::now();
        let ends = |mut rest: Rest, is_amid_step, micros| {
            rest.go_idle(is_amid_step, || start);
            rest.go_idle(is_amid_step, || unreachable!());
            let ends = rest.end(|| start + Duration::from_micros(micros));
            assert!(!rest.end(|| unreachable!()));
            ends
        };
        assert_eq!([1000, 1001].map(|micros| ends(Rest::No, true, micros)), [false, true]);
        assert!(ends(Rest::No, false, 0) && ends(Rest::Yes, true, 0));
    }
}
