//! Threads for jobs that may block: users' closures, sleeps on events, and clean-up.
//!
//! While a job is queued, some thread is always on its way to take it, so one that blocks delays no
//! other. Threads end when they have been idle for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use crate::process;

const LINGER: Duration = Duration::from_millis(500);
/// Beyond this many threads, a new one starts slowly. A flood of quick jobs then drains before it
/// has made a flood of threads.
const EAGER_THREADS: usize = 4;
const SLOW_START: Duration = Duration::from_micros(200);

type Job = Box<dyn FnOnce() + Send>;

/// A forked child must not touch its parent's pool, whose lock may be held and whose threads are gone.
static POOLS: [Pool; 32] = [const { Pool::new() }; 32];

/// Runs `job` on another thread. A panic in it is reported by the panic hook and goes no further.
pub(crate) fn spawn(job: impl FnOnce() + Send + 'static) {
    if cfg!(streamfence_loom) {
        // loom has too few threads to spare.
        return job();
    }
    process::watch_forks();
    let pool = &POOLS[process::fork_depth() as usize % POOLS.len()];
    let mut state = pool.lock();
    state.jobs.push_back(Box::new(job));
    pool.summon(state);
}

struct Pool {
    state: Mutex<State>,
    queued: Condvar,
}

struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    /// Threads that are starting or waiting for a job.
    spare: usize,
}

impl Pool {
    const fn new() -> Self {
        let state = State { jobs: VecDeque::new(), threads: 0, spare: 0 };
        Self { state: Mutex::new(state), queued: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sees to it that a thread comes for the next job, if there is one.
    fn summon(&'static self, mut state: MutexGuard<'static, State>) {
        while !state.jobs.is_empty() {
            if state.spare > 0 {
                drop(state);
                return self.queued.notify_one();
            }
            state.threads += 1;
            state.spare += 1;
            let slow = state.threads > EAGER_THREADS;
            drop(state);
            let builder = thread::Builder::new().name("streamfence-helper".into());
            if builder.spawn(move || self.serve(slow)).is_ok() {
                return;
            }
            // The system is out of threads. Ours will get to the job; with none, keep trying.
            thread::sleep(SLOW_START);
            state = self.lock();
            state.threads -= 1;
            state.spare -= 1;
            if state.threads > 0 {
                return self.queued.notify_one();
            }
        }
    }

    fn serve(&'static self, slow: bool) {
        if slow {
            thread::sleep(SLOW_START);
        }
        let mut state = self.lock();
        loop {
            let waited = self.queued.wait_timeout_while(state, LINGER, |s| s.jobs.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.spare -= 1;
            let Some(job) = state.jobs.pop_front() else {
                state.threads -= 1;
                return;
            };
            self.summon(state);
            // The payload is the user's too, and may panic when it is dropped.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(catch_unwind(AssertUnwindSafe(job)))));
            state = self.lock();
            state.spare += 1;
        }
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use std::sync::{Arc, Barrier, mpsc};

    use super::*;

    #[test]
    fn jobs_that_block_on_each_other_all_run_even_after_a_panic() {
        const JOBS: usize = 50;
        spawn(|| panic!("on purpose"));
        let barrier = Arc::new(Barrier::new(JOBS));
        let (done, results) = mpsc::channel();
        for _ in 0..JOBS {
            let (barrier, done) = (Arc::clone(&barrier), done.clone());
            spawn(move || done.send(barrier.wait().is_leader()).unwrap());
        }
        let results = (0..JOBS).map(|_| results.recv_timeout(Duration::from_secs(60)).unwrap());
        assert_eq!(results.filter(|leader| *leader).count(), 1);
    }
}
