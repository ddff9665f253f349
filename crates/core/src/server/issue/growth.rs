//! Leaving the backlog to grow. Without that, a server that keeps up with its submitter would only
//! see short runs.

use std::time::{Duration, Instant};

use super::backlog::Backlog;
use crate::server::flight::Flight;
use crate::server::plan::{LONGEST, Rhythm};

/// Work behind the oldest submission, in launches, that keeps the device busy while a run grows.
const BUSY_LOAD: usize = 32;
/// A submitter that has been silent this long has probably finished its run.
const SILENCE: Duration = Duration::from_micros(10);
/// A batch that has come before is so much cheaper than its pieces that an idle device waits this
/// long for the rest of it.
const PATIENCE: Duration = Duration::from_micros(30);
/// In pieces, a batch of keyed calls runs their closures, and costs about this much for each command.
/// So it is worth the wait while its submitter is quicker than that.
const UNBATCHED_CALL: Duration = Duration::from_micros(5);
/// Collecting commands takes their submitter's lock, so a growing run is left alone for this long.
const INTERVAL: Duration = Duration::from_micros(2);

#[derive(Default)]
pub(super) struct Growth(Option<Growing>);

struct Growing {
    len: usize,
    began: Instant,
    last_grew: Instant,
}

impl Growth {
    pub(super) fn has_just_grown(&self) -> bool {
        self.0.as_ref().is_some_and(|growing| growing.last_grew.elapsed() < INTERVAL)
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
        let is_busy = flight.load_behind_oldest() >= enough;
        if !(is_busy || rhythm.expects_more()) || len >= LONGEST || !backlog.fences.is_empty() {
            self.end();
            return false;
        }
        let now = Instant::now();
        let growing = self.0.get_or_insert(Growing { len, began: now, last_grew: now });
        if growing.len != len {
            (growing.len, growing.last_grew) = (len, now);
        }
        let (silence, patience) = match flight.lane().calls.has_keys() {
            true => (PATIENCE, PATIENCE + UNBATCHED_CALL * len as u32),
            false => (SILENCE, PATIENCE),
        };
        now - growing.last_grew < silence && (is_busy || now - growing.began < patience)
    }
}
