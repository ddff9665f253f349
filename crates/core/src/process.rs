//! What a fork and an exit mean for the server's threads.
//!
//! A forked child has our memory but none of our threads, so older handles must refuse to work
//! there. An exiting process has our threads but is tearing the driver down, so they must stop
//! calling it.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

/// How long an exit waits for driver calls that are under way.
const EXIT_GRACE: Duration = Duration::from_secs(1);

static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static VISITORS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static RUNS_EXIT: Cell<bool> = const { Cell::new(false) };
}

/// How many forks lie between this process and the one that first used the library.
#[inline]
pub(crate) fn fork_depth() -> u32 {
    FORK_DEPTH.load(Relaxed)
}

pub(crate) fn is_forked() -> bool {
    fork_depth() > 0
}

#[inline]
pub(crate) fn is_exiting() -> bool {
    EXITING.load(Relaxed)
}

/// The process in which an object was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        watch_forks();
        Self(fork_depth())
    }

    #[inline]
    pub(crate) fn is_here(self) -> bool {
        self.0 == fork_depth()
    }

    /// Fails where no server thread would ever answer.
    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if !self.is_here() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "this handle was made before a fork, and its server stayed in the parent; \
                 open the device after forking",
            ));
        }
        if is_exiting() && RUNS_EXIT.get() {
            return Err(exiting());
        }
        Ok(())
    }
}

fn exiting() -> Error {
    Error::new(ErrorKind::Shutdown, "the process is exiting")
}

/// Returns only if the exit is stuck, perhaps joining a thread that waits for us. Failing its work
/// any sooner would set off panics in threads that the exit is about to end quietly.
pub(crate) fn outlive_exit() -> Error {
    static STUCK: AtomicBool = AtomicBool::new(false);
    if !STUCK.load(Relaxed) {
        std::thread::sleep(2 * EXIT_GRACE);
        STUCK.store(true, Relaxed);
    }
    exiting()
}

/// Held by one of our threads while it calls the driver. An exit waits for it.
pub(crate) struct Visit(());

impl Visit {
    /// Gives nothing once the process is exiting.
    pub(crate) fn begin() -> Option<Self> {
        VISITORS.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !EXITING.load(SeqCst))
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITORS.fetch_sub(1, SeqCst);
    }
}

/// Makes sure that a later fork is noticed.
pub(crate) fn watch_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORK_DEPTH.fetch_add(1, Relaxed);
            VISITORS.store(0, Relaxed);
        }
        // Not a `Once`: a fork in the middle of one would block the child for ever.
        static WATCHING: AtomicBool = AtomicBool::new(false);
        if !WATCHING.load(Relaxed) && !WATCHING.swap(true, Relaxed) {
            // SAFETY: the handler touches only atomics, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }
}

/// Stops our threads at exit. Handlers run last in, first out, so call this after a driver has
/// started and registered its own.
pub(crate) fn watch_exit(driver: &str) {
    extern "C" fn at_exit() {
        RUNS_EXIT.set(true);
        if EXITING.swap(true, SeqCst) {
            return;
        }
        let start = Instant::now();
        while VISITORS.load(SeqCst) > 0 && start.elapsed() < EXIT_GRACE {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    // Handlers cannot be removed, so register one for each driver and not for each device opened.
    static WATCHED: Mutex<Vec<String>> = Mutex::new(Vec::new());
    if let Ok(mut watched) = WATCHED.try_lock() {
        if watched.iter().any(|name| name == driver) {
            return;
        }
        watched.push(driver.into());
    }
    // SAFETY: the handler is a plain function that does not unwind.
    #[cfg(unix)]
    unsafe {
        libc::atexit(at_exit);
    }
}
