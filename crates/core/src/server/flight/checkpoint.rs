//! Closing submissions with events, and attaching fences to them.

use std::sync::Arc;

use super::submissions::Submissions;
use super::watch::SleepPermit;
use super::{CALL_LOAD, Flight};
use crate::backend::EventKind;
use crate::driver::Event;
use crate::memory::Timeline;
use crate::server::plan::SHORTEST;
use crate::{Error, Fence, Result};

/// A submission ends by itself at this load, so that room and memory come back steadily.
const SUBMISSION_LOAD: usize = 64;
/// Leaves most of the device's sleepable events to other streams.
const MAX_SLEEPABLE: usize = 6;

impl Flight {
    /// Resolves `fence` when command `number`, which has been issued, is done.
    pub(crate) fn attach(
        &mut self,
        number: u64,
        fence: Fence,
        failure: Option<Error>,
    ) -> Result<()> {
        if number
            > self.submissions.closed.back().map_or(self.lane.completed(), |newest| newest.last)
        {
            self.checkpoint()?;
        }
        match number <= self.lane.completed() {
            true => fence.resolve(failure.map_or(Ok(()), Err)),
            false => self.submissions.attach(number, fence, failure),
        }
        Ok(())
    }

    /// Resolves `fence` with the command that is being issued.
    pub(crate) fn attach_next(&mut self, fence: Fence, failure: Option<Error>) {
        self.submissions.attach_next(fence, failure);
    }

    /// The same, for a fence that does not share the stream's failure.
    pub(crate) fn pass_next(&mut self, fence: Fence) {
        self.add_load(1);
        self.submissions.open.passing.push(fence);
    }

    /// A fence behind the work so far, right after a checkpoint.
    pub(crate) fn fence_at_end(&mut self) -> Fence {
        let reached = Fence::on_host();
        match self.submissions.closed.back_mut() {
            Some(newest) => newest.fences.push((reached.clone(), None)),
            None => reached.resolve(Ok(())),
        }
        reached
    }

    /// Closes the open submission if it is long, or if someone is waiting for what it holds.
    pub(crate) fn keep_track(&mut self) -> Result<()> {
        let open = &self.submissions.open;
        let is_long =
            open.load >= SUBMISSION_LOAD || self.open_commands() >= self.pace().longest() as u64;
        if is_long || open.is_awaited() { self.checkpoint() } else { Ok(()) }
    }

    fn open_commands(&self) -> u64 {
        let newest = self.submissions.closed.back();
        self.issued() - newest.map_or_else(|| self.lane.completed(), |newest| newest.last)
    }

    /// Closes the open submission, so that all issued work will be seen to finish.
    pub(crate) fn checkpoint(&mut self) -> Result<()> {
        if self.submissions.open.load == 0 {
            self.submissions.merge_open().into_iter().for_each(|done| self.complete(done));
            self.throttle.learn(&self.lane, self.submissions.is_empty());
            return Ok(());
        }
        let permit = self.events.expects_sleep().then(|| self.sleep_permit()).flatten();
        let kind = if permit.is_some() { EventKind::Sleepable } else { EventKind::Polled };
        let event = self.events.record(kind, &self.stream)?;
        let Submissions { open, closed, .. } = &mut self.submissions;
        let now = self.throttle.note_activity(&self.lane);
        // A few commands on an idle stream would show the device's latency, and not their length.
        let is_telling = open.load >= SHORTEST * CALL_LOAD || !closed.is_empty();
        (open.permit, open.timed_from) =
            (permit, now.filter(|_| is_telling && open.causes.is_empty()));
        self.close(self.issued(), event);
        Ok(())
    }

    /// Closes a submission with each of the commands that are being issued, which a chain has given events.
    pub(crate) fn end_submissions_at(&mut self, events: &[Arc<Event>]) {
        self.throttle.note_activity(&self.lane);
        let issued = self.issued();
        for (event, last) in events.iter().zip(issued + 1..) {
            if last > issued + 1 {
                self.add_load(CALL_LOAD);
            }
            self.close(last, Arc::clone(event));
        }
    }

    fn close(&mut self, last: u64, event: Arc<Event>) {
        let open = &mut self.submissions.open;
        (open.event, open.is_unconfirmed) = (Some(event), self.unconfirmed.is_any());
        self.submissions.close(last);
    }

    pub(super) fn sleep_permit(&self) -> Option<SleepPermit> {
        let held = self.submissions.closed.iter().filter(|closed| closed.permit.is_some()).count();
        (held < MAX_SLEEPABLE && !self.is_competing())
            .then(|| self.lane.server.watch.sleep_permit())
            .flatten()
    }
}
