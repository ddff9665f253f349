//! The thread that makes a stream's native calls.
//!
//! A closure is the user's and may block, so no server thread runs it. The stream is held meanwhile,
//! and its issuer goes on resolving earlier fences. The thread is a helper that stays for a moment
//! after each job, which spares a run of jobs a wake-up each.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use super::library::{Library, States};
use crate::Result;
use crate::driver::NativeStream;
use crate::server::Lane;
use crate::util::exit::{ExitGuard, NATIVE_CALLS, outlive_exit};
use crate::util::helpers::HelperPool;
use crate::util::sync::Mutex;
use crate::util::sync::atomic::AtomicBool;
use crate::util::sync::atomic::Ordering::Relaxed;

type Work = Box<dyn FnOnce(&Lane) + Send>;

#[derive(Default)]
pub(crate) struct CallThread {
    next: Mutex<Next>,
    /// Whether there is work, for the thread to spin on.
    has_work: AtomicBool,
    states: Mutex<States>,
    /// A hint that the stream has made native calls.
    is_used: std::sync::atomic::AtomicBool,
    /// A hint that some had no key, so that each round of its work will need the thread.
    is_regular: std::sync::atomic::AtomicBool,
    /// A hint that some had one.
    has_keys: std::sync::atomic::AtomicBool,
}

/// The thread leaves only under this lock, and only if there is no work. So none is left behind.
#[derive(Default)]
struct Next {
    work: Option<Work>,
    has_thread: bool,
}

/// Holds an exit up before it reaches the driver or the user's libraries, unless it has begun.
fn hold_exit() -> Option<(ExitGuard, ExitGuard)> {
    ExitGuard::begin().zip(NATIVE_CALLS.begin())
}

impl CallThread {
    /// There is no other work under way.
    pub(super) fn start(lane: &Arc<Lane>, work: Work) {
        lane.calls.is_used.store(true, Relaxed);
        Self::summon(lane, Some(work));
    }

    /// Wakes the thread ahead of work that is expected.
    pub(super) fn rouse(lane: &Arc<Lane>) {
        if lane.calls.is_regular() {
            Self::summon(lane, None);
        }
    }

    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    /// The stream has a call with no key.
    pub(crate) fn expect_more(&self) {
        self.is_regular.store(true, Relaxed);
    }

    pub(crate) fn is_regular(&self) -> bool {
        self.is_regular.load(Relaxed)
    }

    pub(crate) fn note_key(&self) {
        // The issuer reads this cache line, so it is written only for a change.
        if !self.has_keys() {
            self.has_keys.store(true, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn has_keys(&self) -> bool {
        self.has_keys.load(Relaxed)
    }

    fn summon(lane: &Arc<Lane>, work: Option<Work>) {
        let mut next = lane.calls.next.lock();
        if work.is_some() {
            next.work = work;
            lane.calls.has_work.store(true, Relaxed);
        }
        if !mem::replace(&mut next.has_thread, true) {
            drop(next);
            let lane = Arc::clone(lane);
            HelperPool::Tasks.spawn_for(lane.id, move || {
                while let Some(work) = lane.calls.next_work(&lane) {
                    work(&lane);
                }
            });
        }
    }

    fn next_work(&self, lane: &Lane) -> Option<Work> {
        let start = Instant::now();
        #[allow(clippy::missing_spin_loop, reason = "the pause has one")]
        while !self.has_work.load(Relaxed) && lane.waiting.pause_for_work(start) {}
        let mut next = self.next.lock();
        self.has_work.store(false, Relaxed);
        next.has_thread = next.work.is_some();
        next.work.take()
    }

    /// Runs `calls` with the context current.
    pub(super) fn enter<T>(
        lane: &Lane,
        stream: &NativeStream,
        calls: impl FnOnce(&mut Library<'_>) -> Result<T>,
    ) -> Result<T> {
        let Some(_guard) = hold_exit() else { return Err(outlive_exit()) };
        let mut states = mem::take(&mut *lane.calls.states.lock());
        let (had_states, mut calls, mut outcome) = (states.len(), Some(calls), None);
        let entered = lane.server.driver.enter(&mut || {
            outcome = calls.take().map(|calls| calls(&mut Library::new(lane, stream, &mut states)));
        });
        // A new state is a sign of a library's first use, and any call may be one.
        static ENTRIES: AtomicU64 = AtomicU64::new(1);
        if ENTRIES.fetch_add(1, Relaxed).is_power_of_two() || states.len() > had_states {
            NATIVE_CALLS.register_handler();
        }
        *lane.calls.states.lock() = states;
        entered.and_then(|()| outcome.expect("`enter` makes the call"))
    }

    /// Drops the calls' states, newest first. The stream is empty, and not yet destroyed.
    pub(super) fn drop_states(lane: &Lane) {
        let mut states = mem::take(&mut *lane.calls.states.lock());
        let mut drop_each = || {
            while let Some(state) = states.pop() {
                let _ = catch_unwind(AssertUnwindSafe(|| drop(state)));
            }
        };
        match hold_exit() {
            // A lost device may have no context to enter.
            Some(_guard) => {
                lane.server.driver.enter(&mut drop_each).unwrap_or_else(|_| drop_each())
            }
            None => mem::forget(states),
        }
    }
}
