//! The server's half of a stream: it takes commands in order and hands them to the driver.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::batcher::{Batcher, Sent};
use super::call_thread::CallThread;
use super::failure::Failure;
use super::kernels::KnownKernels;
use super::observer::Observer;
use crate::backend::RawKernel;
use crate::driver::NativeStream;
use crate::fence::{FenceSource, Listening, Stage};
use crate::memory::Timeline;
use crate::server::Lane;
use crate::server::commands::cancel::Cancel;
use crate::server::commands::timing::ReadClock;
use crate::server::commands::{Command, Op, Outcome, Performer};
use crate::server::flight::Flight;
use crate::util::helpers::HelperPool;
use crate::{Error, Fence, Result, WaitPolicy};

/// A query costs a tenth of a launch, so a run of lone launches makes one in this many steps.
const STEPS_PER_QUERY: u32 = 8;
/// Queries slow the call thread's own use of the driver, so they are this far apart during its jobs.
const QUERY_INTERVAL: Duration = Duration::from_micros(20);
/// A batch of calls is expected back within this time. Sleeping meanwhile would delay the next one.
const LONGEST_BATCH: Duration = Duration::from_millis(2);
/// A competing stream's batch ends within this time, unless its kernels are long.
const SHORT_BATCH: Duration = Duration::from_millis(1);

/// It has no lock: one thread at a time owns it, and calls [`advance`](Self::advance) in a loop.
/// It never waits. A command that cannot go yet holds this one stream, and the thread is free.
///
/// Three rules keep that safe.
///
/// - **A fence gets its event before any later command goes out.** Otherwise it would wait for work
///   behind it, which may in turn wait for whoever holds the fence.
/// - **Before the stream is held or parked, all issued work gets an event.** Otherwise nobody would
///   see that work end, and its fences, its memory and other streams would wait for the hold.
/// - **Before it parks, everything that it waits for has a waker on the lane.** A waker that fires
///   too early is not lost either, since the lane refuses to park an issuer that has been nudged.
///
/// Poison is read just before a command is issued, and written just after. Commands that conflict
/// are issued in their order, on any streams, so each sees what the ones before it left.
pub(crate) struct Issuer {
    pub(super) lane: Arc<Lane>,
    /// Since when its thread has found nothing to do.
    pub(super) idle_since: Option<Instant>,
    /// What a submitter met as the issuer. The next thread to drive it aborts the server.
    pub(super) fatal: Option<Error>,
    backlog: Backlog,
    failure: Failure,
    observer: Observer,
    batcher: Batcher,
    flight: Flight,
    /// What the first command in the backlog waits for.
    held_by: Option<(Fence, Stage)>,
    /// Whether the backlog is being left to grow, which lasts microseconds.
    is_growing: bool,
    /// What will wake the issuer if it is parked.
    listening: Vec<Listening>,
    /// The command at which blocked submitters were last offered room.
    offered_at: u64,
    steps_unasked: u32,
    /// When the driver was last asked during a batch of calls.
    asked_at: Instant,
}

impl Issuer {
    pub(crate) fn new(lane: Arc<Lane>, stream: NativeStream) -> Box<Self> {
        Box::new(Self {
            idle_since: None,
            fatal: None,
            backlog: Backlog::new(&lane),
            failure: Failure::default(),
            observer: Observer::default(),
            batcher: Batcher::default(),
            flight: Flight::new(Arc::clone(&lane), stream),
            held_by: None,
            is_growing: false,
            listening: Vec::new(),
            offered_at: 0,
            steps_unasked: 0,
            asked_at: Instant::now(),
            lane,
        })
    }

    /// Does a little of whatever can be done, and returns whether there was anything. An error ends
    /// the whole server: it is not a command's failure.
    pub(super) fn advance(&mut self) -> Result<bool> {
        self.lane.check_aborted()?;
        self.listening.clear();
        let is_too_soon = self.is_growing && self.batcher.has_just_grown();
        let mut moved = !is_too_soon && self.backlog.collect(&self.lane);
        moved |= self.place_fences(false)?;
        let (before, mut is_busy) = (self.flight.issued(), false);
        if self.issue()? {
            moved = true;
            self.after_issue()?;
            let is_at_launch = self.backlog.commands.front().and_then(Command::as_launch).is_some();
            is_busy =
                (is_at_launch && self.flight.issued() == before + 1) || self.is_between_jobs();
        }
        self.steps_unasked = if is_busy { (self.steps_unasked + 1) % STEPS_PER_QUERY } else { 0 };
        let asks = self.is_time_to_ask();
        Ok(self.retire(asks)? | self.run_errands()? | moved)
    }

    /// Returns whether there were any. A batch's job may be using the graphs, so they wait for that.
    #[inline]
    fn run_errands(&mut self) -> Result<bool> {
        if !self.lane.errands.is_any() || self.batcher.has_job() {
            return Ok(false);
        }
        let errands = self.lane.errands.take();
        self.backlog.collect(&self.lane);
        errands.into_iter().try_for_each(|errand| errand(self)).map(|()| true)
    }

    fn is_time_to_ask(&mut self) -> bool {
        if self.batcher.calls_since().is_none() {
            return self.steps_unasked == 0;
        }
        let is_due = self.asked_at.elapsed() >= QUERY_INTERVAL;
        if is_due {
            self.asked_at = Instant::now();
        }
        is_due
    }

    pub(super) fn expects_job_soon(&self) -> bool {
        self.batcher.calls_since().is_some_and(|start| start.elapsed() < LONGEST_BATCH)
    }

    /// Whether a short batch is about to end, and work is waiting for that. If hundreds of such streams
    /// parked, the one helper that watches their events would set the pace for all.
    pub(super) fn expects_room_soon(&self, idle_since: Instant) -> bool {
        // On the CPU, the kernels need the cores.
        !self.lane.server.info.capabilities.host_memory
            && self.lane.waiting.policy != WaitPolicy::Sleep
            && self.has_backlog()
            && self.flight.has_enough_for_now()
            && idle_since.elapsed() < SHORT_BATCH
    }

    /// Issues the one command of a stream that was idle. It resolves no fence, since a submitter may
    /// be holding a lock that the fence's waker needs.
    pub(super) fn issue_first(&mut self) -> Result<()> {
        self.lane.check_aborted()?;
        self.backlog.collect(&self.lane);
        if self.backlog.fences.next(self.flight.issued()).is_none() && self.issue()? {
            // A wait is coming, and waking a server thread should not come before its event.
            if self.lane.waiting.is_ping_pong() {
                self.flight.checkpoint()?
            } else {
                self.flight.keep_track()?
            }
        }
        // Its next owner should look at the queue at once.
        self.is_growing = false;
        Ok(())
    }

    /// Completes the work that is done, and returns whether there was any.
    pub(super) fn retire(&mut self, asks: bool) -> Result<bool> {
        let moved = self.flight.retire(asks)?;
        if let Some(late) = self.flight.take_late_failure() {
            self.failure.set_late(&self.lane, late);
        }
        self.observer.pass_ticket_on(&mut self.flight)?;
        Ok(moved)
    }

    /// Gives all issued work an event.
    pub(super) fn checkpoint(&mut self) -> Result<()> {
        self.flight.checkpoint()
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.commands.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        !self.has_backlog() && self.backlog.fences.is_empty() && self.flight.is_empty()
    }

    /// Whether the call thread is probably waiting for its next batch.
    fn is_between_jobs(&self) -> bool {
        self.lane.calls.is_regular() && self.has_backlog() && !self.flight.has_job()
    }

    fn after_issue(&mut self) -> Result<()> {
        // A fence may have arrived during the call, and its event should not wait for a query.
        if !self.has_backlog() {
            self.backlog.collect(&self.lane);
        }
        // A timed fence should follow its work with no event between.
        if self.backlog.commands.front().is_some_and(Command::is_timed_fence) {
            self.place_fences(true)?;
            self.issue()?;
        }
        self.place_fences(false)?;
        self.flight.keep_track()?;
        // Waking a submitter for each free place would cost more than the launches.
        let issued = self.flight.issued();
        if issued - self.offered_at > self.lane.server.config.queue_commands as u64 / 2 {
            self.offered_at = issued;
            self.lane.offer_room();
        }
        Ok(())
    }

    /// Gives an event to each held fence whose work has been issued. Those right before a timed
    /// fence share its event.
    fn place_fences(&mut self, is_at_timed_fence: bool) -> Result<bool> {
        let (issued, mut any) = (self.flight.issued(), false);
        while let Some((number, fence)) = self.backlog.fences.take_next(issued) {
            let failure = self.failure.tell(&fence);
            if number == issued {
                self.batcher.rest();
            }
            match is_at_timed_fence && number == issued {
                true => self.flight.attach_next(fence, failure),
                false => self.flight.attach(number, fence, failure)?,
            }
            any = true;
        }
        Ok(any)
    }

    /// Issues the next command, or a batch of them. Returns whether it got any further.
    fn issue(&mut self) -> Result<bool> {
        (self.held_by, self.is_growing) = (None, false);
        let sent = match self.batcher.resume(&self.backlog, &mut self.flight)? {
            Some(sent) => sent,
            None if !self.has_backlog() || self.flight.is_full() => return Ok(false),
            None => self.send()?,
        };
        let outcome = match sent {
            Sent::Batch(commands, failure) => {
                self.finish(commands);
                self.failure.cause = self.failure.cause.take().or(failure);
                return Ok(true);
            }
            Sent::Growing => {
                self.is_growing = true;
                return Ok(false);
            }
            Sent::Pending(outcome) => outcome,
            Sent::Alone => self.perform()?,
        };
        match outcome {
            Outcome::Done => self.finish(1),
            Outcome::Advanced => {}
            Outcome::Held(by) => {
                self.held_by = by;
                if self.is_cancelling() {
                    self.backlog.collect(&self.lane);
                    self.backlog.cancels().for_each(|(cancel, _)| cancel.answer(&mut self.flight));
                }
                // Commands that needed nothing of the driver end right here, which may end the hold.
                let completed = self.lane.completed();
                return self.flight.checkpoint().map(|()| self.lane.completed() != completed);
            }
        }
        Ok(true)
    }

    /// Whether the first command is to be skipped. Work that a helper has counts as issued.
    #[inline]
    fn is_cancelling(&self) -> bool {
        self.flight.is_cancelled()
            && !self.flight.has_job()
            && !self.backlog.commands[0].is_running()
    }

    #[cold]
    fn fail_as_cancelled(&mut self) -> Result<()> {
        self.backlog.collect(&self.lane);
        // Fences behind issued work keep their outcomes.
        self.place_fences(false)?;
        let (_, site) = self.backlog.cancels().next().expect("it is queued before it is announced");
        self.failure.set_cancelled(Cancel::cause().during(site));
        Ok(())
    }

    fn send(&mut self) -> Result<Sent> {
        if self.is_cancelling() && self.failure.cause.is_none() {
            self.fail_as_cancelled()?;
        }
        let Self { backlog, flight, failure: Failure { cause, .. }, lane, .. } = self;
        let is_new_work = || !backlog.has_begun && backlog.commands[0].op.effect().is_work();
        if flight.has_enough_for_now() && cause.is_none() && is_new_work() {
            flight.hold_back();
            return Ok(Sent::Pending(Outcome::Held(None)));
        }
        let is_at_rest = || flight.is_empty() && !flight.has_job() && is_new_work();
        if cause.is_none()
            && let Some(load) = lane.server.load_ahead_of(lane, is_at_rest)
        {
            return Ok(Sent::Pending(Outcome::until(&load)));
        }
        if let Some(held) = self.observer.admit(backlog, flight, cause.is_none()) {
            return Ok(Sent::Pending(held));
        }
        if cause.is_none() {
            *cause = backlog.commands[0].operands.find_poison(&lane.server.pool.poison);
        }
        let may_batch = lane.server.config.batching && !backlog.has_begun && !flight.is_tracing();
        if may_batch && cause.is_none() {
            self.batcher.send(backlog, flight)
        } else {
            Ok(Sent::Alone)
        }
    }

    fn perform(&mut self) -> Result<Outcome> {
        self.backlog.has_begun = true;
        let Command { op, operands, site } = &mut self.backlog.commands[0];
        let (server, flight, failure) =
            (&*self.lane.server, &mut self.flight, &mut self.failure.cause);
        op.perform(&mut Performer { server, flight, failure, site }, operands)
    }

    /// Takes commands that have been issued or skipped off the backlog.
    fn finish(&mut self, count: usize) {
        let (server, first) = (&self.lane.server, &self.backlog.commands[0]);
        self.flight.end_trace(self.failure.cause.is_some());
        // A point in time that someone holds passes the failure on, as a fence does.
        self.failure.note(
            &self.lane,
            || matches!(&first.op, Op::ReadClock(ReadClock(at, _)) if Arc::strong_count(at) > 1),
        );
        let mut number = self.flight.issued();
        for command in self.backlog.commands.range(..count) {
            command.operands.settle_poison(&server.pool.poison, self.failure.cause.as_ref());
            number += u64::from(!matches!(command.op, Op::Dependency(_)));
            self.flight.note_if_unconfirmed(number, &command.operands);
            if server.config.batching {
                self.batcher.count(command);
            }
        }
        self.backlog.remove(count);
        self.flight.set_issued(number);
    }

    /// Arranges to be woken by whatever it is waiting for. Returns whether it may park.
    pub(super) fn prepare_to_park(&mut self) -> Result<bool> {
        // Nothing would wake it if no more came.
        if self.is_growing {
            return Ok(false);
        }
        // The nudge for an event's end may have been spent on a step that did not ask the driver.
        if self.batcher.calls_since().is_some() && self.retire(true)? {
            return Ok(false);
        }
        self.flight.checkpoint()?;
        self.lane.offer_room();
        if self.is_idle() {
            self.batcher.go_idle();
        } else if self.lane.waiting.policy == WaitPolicy::Spin && !self.flight.is_empty() {
            std::thread::yield_now();
            return Ok(false);
        }
        if let Some((fence, _)) = &self.held_by
            && let FenceSource::Remote(remote) = fence.source()
        {
            remote.holds(fence, Arc::clone(&self.lane) as _);
        }
        let awaited = self.flight.watch()?.map(|fence| (fence, Stage::Resolved));
        for (fence, stage) in awaited.iter().chain(&self.held_by) {
            self.listening.push(fence.wake_at(*stage, Waker::from(Arc::clone(&self.lane))));
        }
        Ok(true)
    }

    /// What a fence behind all the work so far gives.
    pub(crate) fn outcome(&self) -> Result<()> {
        self.failure.cause.clone().map_or(Ok(()), Err)
    }

    /// Forgets its kernels, and gives the graphs that it keeps. Those must outlast the work in flight.
    pub(crate) fn take_graphs(&mut self) -> impl Send + use<> {
        self.backlog.kernels = KnownKernels::default();
        self.batcher.take_graphs()
    }

    /// Drops `thing` when the work issued so far is done.
    pub(crate) fn keep_until_done(&mut self, thing: impl Send + 'static) -> Result<()> {
        self.flight.keep(thing);
        self.flight.checkpoint()
    }

    /// The kernels that the backlog names, in order, each with the number of its command.
    pub(crate) fn queued_kernels(&self) -> impl Iterator<Item = (RawKernel, u64)> {
        let numbered = self.backlog.commands.iter().filter(|c| !matches!(c.op, Op::Dependency(_)));
        (numbered.zip(self.flight.issued() + 1..))
            .flat_map(|(command, number)| command.kernels().iter().map(move |k| (*k, number)))
    }

    /// Whether the device, or a helper on its behalf, has work of this stream's.
    pub(crate) fn has_flight(&self) -> bool {
        !self.flight.is_empty() || self.flight.has_job()
    }

    /// Hands back the memory that the backlog does not use now.
    pub(super) fn trim(&mut self) {
        self.backlog.trim();
    }

    /// Destroys the stream, whose work is done.
    pub(super) fn end(mut self: Box<Self>) {
        let lane = Arc::clone(&self.lane);
        self.failure.log_if_untold(&lane);
        // The destructors of native calls' states are the user's.
        let has_states = lane.calls.is_used();
        let pool = if has_states { HelperPool::Background } else { HelperPool::Server };
        pool.spawn(move || {
            if has_states {
                // A state may own the kernels of a captured graph.
                drop(self.batcher.take_graphs());
                CallThread::drop_states(&lane);
            }
            drop(self);
            lane.end_extension();
            lane.server.forget(&lane);
        });
    }

    /// Drops the unissued work, and destroys the stream once the device is done with the rest.
    pub(super) fn abort(mut self: Box<Self>, reason: &Error) {
        if self.lane.check_aborted().is_ok() {
            self.lane.server.abort(reason);
        }
        self.listening.clear();
        self.backlog.collect(&self.lane);
        self.backlog.remove(self.backlog.commands.len());
        if self.flight.is_empty() && !self.flight.has_job() {
            return self.end();
        }
        HelperPool::Background.spawn(move || {
            self.flight.quiesce();
            self.end();
        });
    }
}
