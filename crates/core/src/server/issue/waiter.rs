//! The application's own threads as issuers.
//!
//! A hand-over to a server thread and back costs over a microsecond if that thread is awake, and a
//! hundred if it sleeps. So a thread that blocks on a fence drives the stream's issuer itself, when
//! that is free, and its next command on an idle stream goes to the driver within the call.
//!
//! None of this is needed for progress. Whoever takes an issuer puts it down again, or parks it with
//! its wakers set, before it sleeps or returns. All else here is hints.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::call_thread::CallThread;
use super::issuer::Issuer;
use crate::fence::Producer;
use crate::server::Lane;
use crate::server::plan::BURST;
use crate::server::queue::Seat;
use crate::util::exit::{self, ExitGuard};
use crate::util::forecast::Repeats;
use crate::util::spin::Spin;
use crate::util::sync::{self, lock};
use crate::{Fence, WaitPolicy};

/// How long after a wait the next round is expected to begin.
const NEXT_ROUND: Duration = Duration::from_micros(100);

#[cfg(not(streamfence_loom))]
thread_local!(static HAS_WAITED: Cell<bool> = const { Cell::new(false) });
#[cfg(streamfence_loom)]
loom::thread_local!(static HAS_WAITED: Cell<bool> = Cell::new(false));

/// Whether this thread has waited for a small round since it last asked. Only then does it issue a
/// command itself. One that submits many, or feeds many idle streams, is better off going on with that.
pub(crate) fn has_just_waited() -> bool {
    HAS_WAITED.with(Cell::take)
}

/// How a stream's waits are spent.
pub(crate) struct Waiting {
    pub(crate) policy: WaitPolicy,
    pub(crate) waiter_spin: Spin,
    server_spin: Spin,
    /// Whether a waiter would take the issuer.
    is_wanted: sync::atomic::AtomicBool,
    /// Whether a waiter sleeps until shortly before an end that it expects.
    is_asleep: AtomicBool,
    /// Until when more work is expected, in nanoseconds from `origin`.
    expected_until: AtomicU64,
    origin: Instant,
    /// The command that was last waited for.
    last_awaited: AtomicU64,
    /// The commands between the last two waits.
    last_round: AtomicU64,
    lengths: Mutex<Repeats>,
}

impl Waiting {
    pub(crate) fn new(policy: WaitPolicy, cores: usize) -> Self {
        Self {
            policy,
            waiter_spin: Spin::for_waiter(policy, cores),
            server_spin: Spin::for_server(policy, cores),
            is_wanted: sync::atomic::AtomicBool::new(false),
            is_asleep: AtomicBool::new(false),
            expected_until: AtomicU64::new(0),
            origin: Instant::now(),
            last_awaited: AtomicU64::new(0),
            last_round: AtomicU64::new(0),
            lengths: Mutex::default(),
        }
    }

    /// Whether each command is waited for.
    pub(super) fn is_ping_pong(&self) -> bool {
        self.last_round.load(Relaxed) <= 1
    }

    /// Whether a round is one batch at most. A second thread then has nothing to add.
    fn has_small_rounds(&self) -> bool {
        self.last_round.load(Relaxed) <= BURST as u64
    }

    /// Whether a waiter has asked for the issuer. It is offered once, so that a waiter who has lost
    /// its core does not keep a server thread busy with offers.
    pub(super) fn take_request(&self) -> bool {
        self.is_wanted() && self.is_wanted.swap(false, Relaxed)
    }

    fn is_wanted(&self) -> bool {
        self.is_wanted.load(Relaxed)
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    /// Pauses one of our threads for a moment, or returns false if it has been idle for long enough.
    pub(super) fn pause_for_work(&self, since: Instant) -> bool {
        self.server_spin.pause(since) || self.server_spin.pause_until(self.expected_until())
    }

    /// Whether a large round is about to begin.
    pub(super) fn expects_work(&self) -> bool {
        Instant::now() < self.expected_until()
    }

    fn expected_until(&self) -> Instant {
        self.origin + Duration::from_nanos(self.expected_until.load(Relaxed))
    }

    fn expect_work_until(&self, time: Instant) {
        self.expected_until.store((time - self.origin).as_nanos() as u64, Relaxed);
    }
}

impl Issuer {
    /// Issues the command that this thread has just submitted to an idle stream.
    pub(crate) fn issue_as_submitter(mut self: Box<Self>) {
        if let Some(_guard) = ExitGuard::begin() {
            // An abort resolves fences, which is left to the next thread.
            self.fatal = self.attempt(Self::issue_first).err();
        }
        let seat = if self.lane.waiting.has_small_rounds() { Seat::Reserved } else { Seat::Ready };
        Arc::clone(&self.lane).put_down(self, seat);
    }

    /// Completes finished work on the helper that saw it end, so that its waiters need not wait for
    /// a server thread to wake up.
    pub(crate) fn retire_as_helper(mut self: Box<Self>) {
        let lane = Arc::clone(&self.lane);
        self.idle_since = None;
        let issuer = match ExitGuard::begin() {
            Some(_guard) => {
                self.guarded(|it| it.lane.check_aborted().and_then(|()| it.retire(true)))
            }
            None => Some((self, false)),
        };
        issuer.into_iter().for_each(|(issuer, _)| lane.put_down(issuer, Seat::Ready));
    }
}

impl Producer for Lane {
    fn wait_for(self: Arc<Self>, fence: &Fence, deadline: Option<Instant>) {
        let (waiting, start) = (&self.waiting, Instant::now());
        if let Some(deadline) = deadline {
            // A driver's call may block for any time, so a wait with a timeout makes none.
            let is_open = || !fence.is_resolved() && Instant::now() < deadline;
            #[allow(clippy::missing_spin_loop, reason = "the pause has one")]
            while is_open() && waiting.waiter_spin.pause(start) {}
        } else if waiting.policy != WaitPolicy::Sleep {
            let number = fence.place().map_or(0, |place| place.number);
            let round = number.saturating_sub(waiting.last_awaited.swap(number, Relaxed));
            waiting.last_round.store(round, Relaxed);
            let is_small = waiting.has_small_rounds();
            Wait { lane: &self, fence, start, is_small }.run();
            HAS_WAITED.with(|has_waited| has_waited.set(is_small));
        }
        fence.sleep(deadline);
    }

    fn hurry(self: Arc<Self>, number: u64) {
        Lane::hurry(&self, number);
    }
}

/// One blocking wait with no timeout.
struct Wait<'a> {
    lane: &'a Arc<Lane>,
    fence: &'a Fence,
    start: Instant,
    /// Whether few commands have come since the last wait.
    is_small: bool,
}

impl Wait<'_> {
    fn run(&self) {
        let waiting = &self.lane.waiting;
        let lengths = if waiting.policy == WaitPolicy::Spin || cfg!(streamfence_loom) {
            Repeats::default()
        } else {
            *lock(&waiting.lengths)
        };
        // Spinning at the start is no use to a wait that is expected to be long.
        let spins = !lengths.are_all_long();
        waiting.is_asleep.store(!spins, Relaxed);
        self.attend(|since, has_backlog| {
            (spins || has_backlog) && waiting.waiter_spin.pause(since)
        });
        let (mut lateness, mut has_roused, mut covered) = (None, false, Duration::ZERO);
        while self.is_open()
            && let Some(window) = lengths.next_window(covered.max(self.start.elapsed()))
        {
            covered = window.end;
            let (wake_at, until) = (self.start + window.start, self.start + window.end);
            let is_sleep = Instant::now() < wake_at;
            waiting.is_asleep.store(true, Relaxed);
            self.fence.sleep(Some(wake_at));
            waiting.is_asleep.store(false, Relaxed);
            lateness = is_sleep.then(|| wake_at.elapsed());
            has_roused = self.rouse(until);
            self.attend(|_, _| waiting.waiter_spin.pause_until(until));
        }
        waiting.is_asleep.store(false, Relaxed);
        self.fence.sleep(None);
        lock(&waiting.lengths).note(self.start.elapsed(), lateness);
        if has_roused {
            waiting.expect_work_until(Instant::now() + NEXT_ROUND);
        }
    }

    fn is_open(&self) -> bool {
        !self.fence.is_resolved()
    }

    /// Wakes the threads that the next round will need, if it is like the last.
    fn rouse(&self, until: Instant) -> bool {
        let rouses = !self.is_small && self.lane.waiting.server_spin.has_cores_to_spare();
        if rouses {
            self.lane.waiting.expect_work_until(until + NEXT_ROUND);
            self.lane.summon_thread();
            CallThread::rouse(self.lane);
        }
        rouses
    }

    /// Drives the issuer whenever it is free, until the wait is over or `pause` gives up. That is
    /// told since when nothing has happened, and whether commands are waiting for this thread.
    fn attend(&self, pause: impl Fn(Instant, bool) -> bool) {
        let (lane, mut since) = (self.lane, Instant::now());
        let (mut issuer, mut exit_guard) = (None, None);
        while self.is_open() {
            if issuer.is_none() && (cfg!(streamfence_loom) || lane.seat() != Seat::Taken) {
                exit_guard = ExitGuard::begin();
                issuer = exit_guard.as_ref().and_then(|_| lane.take_issuer());
            }
            let is_wanted = issuer.is_none() && self.is_small;
            if lane.waiting.is_wanted() != is_wanted {
                lane.waiting.is_wanted.store(is_wanted, Relaxed);
            }
            let moved;
            (issuer, moved) = issuer.and_then(|issuer| issuer.guarded(Issuer::advance)).unzip();
            if moved == Some(true) || issuer.as_ref().is_some_and(|it| it.expects_job_soon()) {
                since = Instant::now();
            }
            if moved != Some(true)
                && !pause(since, issuer.as_ref().is_some_and(|it| it.has_backlog()))
            {
                break;
            }
            if exit::is_exiting() {
                break;
            }
        }
        if lane.waiting.is_wanted() {
            lane.waiting.is_wanted.store(false, Relaxed);
        }
        // Work behind our fence is for a server thread, which parks only when it has nothing to do.
        let unparked = issuer.and_then(|mut issuer| {
            issuer.idle_since = None;
            if issuer.is_idle() || (self.is_open() && !issuer.has_backlog()) {
                issuer.park()
            } else {
                Some(issuer)
            }
        });
        unparked.into_iter().for_each(|issuer| lane.put_down(issuer, Seat::Ready));
        drop(exit_guard);
    }
}
