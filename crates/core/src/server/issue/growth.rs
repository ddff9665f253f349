//! Leaving the backlog to grow. Without that, a server that keeps up with its submitter would only
//! see short runs.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use crate::server::flight::Flight;
use crate::server::plan::{LONGEST, Rhythm};

/// Work behind the oldest submission, in launches, that keeps the device busy while a run grows.
const BUSY_LOAD: usize = 32;
/// A submitter that has been silent this long has probably finished its run.
const SILENCE: Duration = Duration::from_micros(10);
/// The same, where more is expected. A framework may pause for a library's call.
const LONG_SILENCE: Duration = Duration::from_micros(50);
/// A run that is cut short goes in odd pieces, which cost the host up to this much for each command.
/// So even an idle device waits for the rest of it, while the submitter is quicker than that.
const COST_IN_PIECES: Duration = Duration::from_micros(4);
/// Collecting commands takes their submitter's lock and cache lines. So a growing run is left alone for
/// the time of this many commands, within these bounds. The upper one is short of a silence.
const COMMANDS_PER_LOOK: u32 = 4;
const INTERVAL: Range<Duration> = Duration::from_micros(2)..Duration::from_micros(8);

#[derive(Default)]
pub(super) struct Growth(Option<Growing>);

struct Growing {
    len: usize,
    began: Instant,
    last_grew: Instant,
}

impl Growth {
    pub(super) fn has_just_grown(&self) -> bool {
        self.0.as_ref().is_some_and(|Growing { len, began, last_grew }| {
            let interval = (*last_grew - *began) * COMMANDS_PER_LOOK / *len as u32;
            last_grew.elapsed() < interval.clamp(INTERVAL.start, INTERVAL.end)
        })
    }

    pub(super) fn end(&mut self) {
        self.0 = None;
    }

    /// Whether more commands are likely to come, and are worth waiting for.
    pub(super) fn may_go_on(
        &mut self,
        backlog: &Backlog,
        rhythm: &Rhythm,
        flight: &Flight,
    ) -> bool {
        let (len, enough) = (backlog.commands.len(), if rhythm.repeats() { 1 } else { BUSY_LOAD });
        let (is_busy, is_expected) =
            (flight.load_behind_oldest() >= enough, rhythm.expects_more(len));
        if !(is_busy || is_expected) || len >= LONGEST || !backlog.fences.is_empty() {
            self.end();
            return false;
        }
        let now = Instant::now();
        let growing = self.0.get_or_insert(Growing { len, began: now, last_grew: now });
        if growing.len != len {
            (growing.len, growing.last_grew) = (len, now);
        }
        let is_worth_it =
            is_busy || now - growing.began < LONG_SILENCE + COST_IN_PIECES * len as u32;
        is_worth_it && now - growing.last_grew < if is_expected { LONG_SILENCE } else { SILENCE }
    }
}
