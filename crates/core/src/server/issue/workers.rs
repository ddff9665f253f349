//! The server's threads. A lane summons one through a channel, and it drives that lane's issuer for
//! as long as there is work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::issuer::Issuer;
use super::summons::Summons;
use crate::driver::Driver;
use crate::server::Lane;
use crate::server::queue::{Parking, Seat};
use crate::util::exit::{self, ExitGuard};
use crate::util::sync::atomic::Ordering::Relaxed;
use crate::util::sync::atomic::{AtomicIsize, AtomicUsize};
use crate::util::sync::thread;
use crate::{Config, Error, ErrorKind, Result};

/// How long an issuer is left for a waiter to take. A thread that stands by looks this often.
const GRACE: Duration = Duration::from_micros(5);
/// How long an urgent stream keeps a thread that others are waiting for.
const URGENT_TURN: Duration = Duration::from_micros(200);
/// With fewer lanes than this in line, an early event costs more than it saves: it holds up the other
/// streams in its hardware queue.
const LONG_LINE: isize = 16;

pub(crate) struct Workers {
    driver: Arc<Driver>,
    /// A waiter may end a lane before its summons is even sent, and one that nobody receives must
    /// not keep the server alive.
    summons: Summons<Weak<Lane>>,
    /// Threads with no lane, less lanes with no thread. It only guides scheduling.
    slack: AtomicIsize,
    /// How many more threads may start.
    unstarted: AtomicUsize,
}

impl Workers {
    /// Starts the first thread, so that there is always one.
    pub(crate) fn start(driver: &Arc<Driver>, config: &Config) -> Result<Arc<Self>> {
        let workers = Arc::new(Self {
            driver: Arc::clone(driver),
            summons: Summons::new(),
            slack: AtomicIsize::new(0),
            unstarted: AtomicUsize::new(config.threads - 1),
        });
        workers.add_thread().map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot start a server thread: {error}"))
        })?;
        Ok(workers)
    }

    pub(crate) fn summon(self: &Arc<Self>, lane: &Arc<Lane>) {
        self.summons.send(Arc::downgrade(lane), lane.is_urgent());
        if self.slack.fetch_sub(1, Relaxed) <= 0
            && self.unstarted.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1)).is_ok()
        {
            // Without it, the threads that there are share the work, and a later summons tries again.
            if self.add_thread().is_err() {
                self.unstarted.fetch_add(1, Relaxed);
            }
        }
    }

    /// Whether lanes are waiting for a thread.
    pub(crate) fn is_crowded(&self) -> bool {
        self.slack.load(Relaxed) < 0
    }

    /// Ends the threads. Every stream has ended.
    pub(crate) fn stop(&self) {
        self.summons.stop();
    }

    fn add_thread(self: &Arc<Self>) -> std::io::Result<()> {
        let workers = Arc::clone(self);
        thread::Builder::new().name("streamfence-server".into()).spawn(move || workers.serve())?;
        self.slack.fetch_add(1, Relaxed);
        Ok(())
    }

    fn serve(self: Arc<Self>) {
        if let Some(_guard) = ExitGuard::begin() {
            let _ = self.driver.call(|backend| {
                backend.attach_thread();
                Ok(())
            });
        }
        while let Some(lane) = self.summons.receive() {
            let unfinished = lane.upgrade().and_then(|lane| {
                self.stand_by(&lane);
                self.drive(lane.answer_summons()?)
            });
            self.slack.fetch_add(1, Relaxed);
            if let Some((issuer, seat)) = unfinished {
                Arc::clone(&issuer.lane).put_down(issuer, seat);
            }
        }
        self.stop();
    }

    /// Stays near while the application's own thread is the issuer, so that more work finds a thread
    /// awake. Returns when there is such work, or none has come for a while.
    fn stand_by(&self, lane: &Lane) {
        let (mut last, mut since) = (None, None);
        while !self.is_crowded() && !cfg!(streamfence_loom) {
            let seat = lane.seat();
            let now = Some((seat, lane.issued()));
            if seat == Seat::Ready || (seat == Seat::Reserved && now == last) {
                return;
            }
            let looked = Instant::now();
            if now != last {
                (last, since) = (now, Some(looked));
            }
            // Each look takes the lane's cache line from a thread that is at work on it. But the start
            // of a large round should not be kept waiting.
            let interval = if lane.waiting.expects_work() { Duration::ZERO } else { GRACE };
            loop {
                if !lane.waiting.pause_for_work(since.unwrap_or(looked)) || lane.waiting.is_asleep()
                {
                    return;
                }
                if looked.elapsed() >= interval {
                    break;
                }
            }
        }
    }

    /// Drives an issuer until it parks or ends. Gives it back if someone else should have it or this
    /// thread.
    fn drive(&self, mut issuer: Box<Issuer>) -> Option<(Box<Issuer>, Seat)> {
        let guard = ExitGuard::begin();
        let turn_ends = issuer.lane.is_urgent().then(|| Instant::now() + URGENT_TURN);
        loop {
            if guard.is_none() || exit::is_exiting() {
                drop(guard);
                issuer.abort(&exit::outlive_exit());
                return None;
            }
            let moved;
            (issuer, moved) = issuer.guarded(Issuer::advance)?;
            if moved || issuer.expects_job_soon() {
                issuer.idle_since = None;
            }
            if !moved {
                if !issuer.has_backlog() && issuer.lane.waiting.take_request() {
                    return Some((issuer, Seat::Reserved));
                }
                // Otherwise its work would get an event only when it parks or is waited for, and a
                // thread that waits for many streams would pay for each one's in turn.
                if !issuer.has_backlog() && self.slack.load(Relaxed) <= -LONG_LINE {
                    (issuer, _) = issuer.guarded(Issuer::checkpoint)?;
                }
                let since = *issuer.idle_since.get_or_insert_with(Instant::now);
                let keeps_turn = || self.is_crowded() && issuer.expects_room_soon(since);
                if !issuer.lane.waiting.pause_for_work(since) && !keeps_turn() {
                    issuer = issuer.park()?;
                }
            }
            if self.is_crowded() && turn_ends.is_none_or(|end| Instant::now() >= end) {
                return Some((issuer, Seat::Ready));
            }
        }
    }
}

/// What any thread that drives an issuer needs.
impl Issuer {
    /// An error or a panic ends the issuer, and the server with it.
    #[inline]
    pub(super) fn guarded<T>(
        mut self: Box<Self>,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<(Box<Self>, T)> {
        match self.attempt(work) {
            Ok(value) => Some((self, value)),
            Err(reason) => {
                self.abort(&reason);
                None
            }
        }
    }

    /// A panic is a loss of the device.
    #[inline]
    pub(super) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.fatal.take().map_or(Ok(()), Err)?;
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|panic| {
            let cause = Error::panicked(ErrorKind::DeviceLost, "the server", panic);
            Err(self.lane.server.driver.lose(cause))
        })
    }

    /// Gives the issuer back if it has more to do after all.
    pub(super) fn park(self: Box<Self>) -> Option<Box<Self>> {
        let (issuer, may_park) = self.guarded(Self::prepare_to_park)?;
        if !may_park {
            return Some(issuer);
        }
        let lane = Arc::clone(&issuer.lane);
        match lane.park(issuer) {
            Parking::Nudged(issuer) => return Some(issuer),
            Parking::Parked => {}
            Parking::Ended(issuer) => issuer.end(),
        }
        None
    }
}
