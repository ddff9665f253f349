//! Having a helper watch the oldest leg, while the stream is parked.

use std::mem;
use std::sync::Arc;
use std::task::Wake;
use std::time::Instant;

use super::Flight;
use crate::backend::EventKind;
use crate::server::Lane;
use crate::{Fence, Result, WaitPolicy};

/// Unused events that an idle stream keeps.
const SPARE_EVENTS: usize = 32;

impl Flight {
    /// Sees to it that the lane is nudged when the oldest leg's event completes. If that has
    /// happened, returns the fence that the leg still waits for.
    pub(in crate::server) fn watch(&mut self) -> Result<Option<Fence>> {
        let Some(leg) = self.legs.front() else {
            self.spare.truncate(SPARE_EVENTS);
            return Ok(None);
        };
        let Some(mut event) = leg.event.clone().filter(|_| leg.watched_since.is_none()) else {
            return Ok(leg.causes.first().filter(|_| leg.event.is_none()).cloned());
        };
        if event.kind == EventKind::Polled
            && self.legs.len() == 1
            && self.loan.is_none()
            && !self.lane.is_shared()
            && let Some(alarm) = self.alarm()
        {
            // Nothing has been issued since, so a second event marks the same place.
            let polled = mem::replace(&mut event, self.record(EventKind::Sleepable)?);
            self.legs[0].kept.push(Box::new(polled));
            self.legs[0].alarm = Some(alarm);
            self.legs[0].event = Some(Arc::clone(&event));
        }
        self.streak = 0;
        let start = *self.legs[0].watched_since.insert(Instant::now());
        let server = &self.lane.server;
        let is_urgent = server.config.wait_policy != WaitPolicy::Sleep
            && (self.legs.len() == 1 || !self.legs[0].fences.is_empty());
        let arrival = Arc::new(Arrival(Arc::clone(&self.lane))).into();
        server.watch.wake_after(event, arrival, is_urgent.then(|| self.forecast.lookout(start)));
        Ok(None)
    }
}

/// Tells a lane that its oldest event is complete.
struct Arrival(Arc<Lane>);

impl Wake for Arrival {
    fn wake(self: Arc<Self>) {
        self.0.retire_and_nudge();
    }
}
