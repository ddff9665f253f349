//! Keeping work on the host for as long as the device has enough.
//!
//! What has been issued can be neither cancelled nor overtaken. So a stream issues only as far ahead
//! as its [`Pace`] allows, and keeps its waits on the host if they could block another stream. Both
//! limits end by themselves as the device works, and both are lifted for commands that are hurried.

use std::time::Instant;

use super::Flight;
use super::traffic::Presence;
use crate::memory::Timeline;
use crate::server::Lane;
use crate::server::plan::{Company, Pace, Rivals};

pub(super) struct Throttle {
    presence: Presence,
    pace: Pace,
    /// The submissions that have been retired since the pace last learnt of any.
    ended: Option<Ended>,
    /// When a submission was last seen to end with another behind it.
    last_end: Option<Instant>,
    /// Whether work has been kept back since the last submission ended.
    has_held_back: bool,
}

/// Submissions whose ends were seen together count as one, since only the last has a known time.
struct Ended {
    commands: u64,
    /// When the first was issued, unless any says nothing about the length of its commands.
    issued: Option<Instant>,
}

impl Throttle {
    pub(super) fn new(lane: &Lane) -> Self {
        let presence = lane.server.traffic.join(lane.options.priority);
        let (pace, ended, last_end, has_held_back) = Default::default();
        let mut throttle = Self { presence, pace, ended, last_end, has_held_back };
        throttle.look_around(lane);
        throttle
    }

    /// Takes in that work is being issued, and gives the time. Under loom there is none.
    pub(super) fn note_activity(&mut self, lane: &Lane) -> Option<Instant> {
        let now = (!cfg!(streamfence_loom)).then(Instant::now)?;
        self.presence.note_work(now);
        self.presence.start(lane.server.config.overlap);
        self.look_around(lane);
        Some(now)
    }

    #[inline]
    fn look_around(&mut self, lane: &Lane) {
        let rivals = match self.presence.is_outranked() {
            true if self.presence.is_in_throng() => Rivals::UrgentInThrong,
            true => Rivals::Urgent,
            false if self.presence.is_competing() => Rivals::Many,
            false => Rivals::Few,
        };
        self.pace.adapt_to(Company { rivals, has_calls: lane.calls.is_regular() });
    }

    /// Takes in a retired submission.
    pub(super) fn count(&mut self, commands: u64, issued: Option<Instant>) {
        let ended = self.ended.get_or_insert(Ended { commands: 0, issued });
        *ended = Ended { commands: ended.commands + commands, issued: issued.and(ended.issued) };
    }

    /// No more submissions have ended for now.
    #[inline]
    pub(super) fn learn(&mut self, lane: &Lane, is_empty: bool) {
        let Some(Ended { commands, issued }) = self.ended.take() else { return };
        if is_empty && !self.has_held_back {
            self.presence.stop();
        }
        let began = issued.map(|issued| self.last_end.map_or(issued, |end| end.max(issued)));
        let time = began.map(|began| began.elapsed());
        self.last_end = (!is_empty).then(Instant::now);
        if std::mem::take(&mut self.has_held_back) && is_empty && !self.pace.takes_turns() {
            return self.pace.note_starved(commands, time);
        }
        // With too few threads, ends are seen late. An outranked stream has to know all the same.
        if let Some(time) = time
            && (self.presence.is_outranked() || !lane.server.workers.is_crowded())
        {
            self.pace.note(commands, time);
        }
    }
}

impl Flight {
    pub(crate) fn pace(&self) -> &Pace {
        &self.throttle.pace
    }

    #[inline]
    pub(crate) fn suits_overlap(&self) -> bool {
        self.pace().is_quick() && self.throttle.presence.has_room_to_overlap()
    }

    /// Whether someone needs the next command issued.
    #[inline]
    pub(crate) fn is_hurried(&self) -> bool {
        self.lane.hurried() > self.issued()
    }

    /// Whether the issued work is expected to last until more can follow.
    #[inline]
    pub(crate) fn has_enough_for_now(&self) -> bool {
        self.issued() - self.lane.completed() >= self.pace().most_in_flight() && !self.is_hurried()
    }

    /// Takes in that work is waiting only because the flight has enough.
    pub(crate) fn hold_back(&mut self) {
        self.throttle.has_held_back = true;
    }

    /// Whether other streams would notice an event that can be slept on. It holds up its hardware
    /// queue until the work ahead of it is done.
    pub(super) fn is_competing(&self) -> bool {
        self.throttle.presence.is_competing()
    }

    /// A native wait blocks its hardware queue, and a cancellation's fence, for as long as it lasts.
    pub(crate) fn may_wait_natively(&self) -> bool {
        !self.is_cancelled() && (self.is_hurried() || !self.throttle.presence.shares_a_queue())
    }
}
