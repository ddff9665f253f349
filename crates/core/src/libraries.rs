//! Keeping an exit from destroying a library that is at work on one of our threads.
//!
//! NVRTC, hiprtc and cuBLAS crash if their static objects go in the middle of a call. Exit handlers
//! run last in, first out, and a library registers its own as it is loaded and first used. So ours is
//! registered again around such calls. An exit during one is caught by a thread-local of the main
//! thread, whose destructor runs before any handler.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Result, process};

/// Handlers cannot be removed. This many follow the first uses of every library, in practice.
const MOST_HANDLERS: u32 = 256;

static EXITING: AtomicBool = AtomicBool::new(false);

/// A kind of call into other libraries.
pub(crate) struct Calls {
    /// How long an exit waits for those under way.
    patience: Duration,
    handlers: AtomicU32,
    /// A forked child counts apart, since its parent's will never end there.
    running: [AtomicUsize; 32],
}

pub(crate) static COMPILES: Calls = Calls::new(Duration::from_secs(30));
/// These are the user's closures, which may be blocked for good.
pub(crate) static NATIVE_CALLS: Calls = Calls::new(Duration::from_secs(1));

/// A call that an exit waits for.
pub(crate) struct Running(&'static AtomicUsize);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Calls {
    const fn new(patience: Duration) -> Self {
        Self { patience, handlers: AtomicU32::new(0), running: [const { AtomicUsize::new(0) }; 32] }
    }

    fn running(&self) -> &AtomicUsize {
        &self.running[process::fork_depth() as usize % self.running.len()]
    }

    /// Gives nothing once the process is exiting.
    pub(crate) fn begin(&'static self) -> Option<Running> {
        self.running().fetch_add(1, SeqCst);
        Some(Running(self.running())).filter(|_| !EXITING.load(SeqCst))
    }

    /// Puts our exit handler ahead of all that are registered now.
    pub(crate) fn register_handler(&self) {
        if self
            .handlers
            .try_update(SeqCst, SeqCst, |n| (n < MOST_HANDLERS).then_some(n + 1))
            .is_ok()
        {
            // SAFETY: the handler is a plain function that does not unwind.
            #[cfg(unix)]
            unsafe {
                libc::atexit(wait_for_calls);
            }
        }
    }
}

extern "C" fn wait_for_calls() {
    if EXITING.swap(true, SeqCst) {
        return;
    }
    let start = Instant::now();
    for calls in [&NATIVE_CALLS, &COMPILES] {
        while calls.running().load(SeqCst) > 0 && start.elapsed() < calls.patience {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// On the main thread, makes its end wait for the calls. Another thread's end is no exit.
pub(crate) fn watch_main_thread() {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            wait_for_calls();
        }
    }
    thread_local! {
        static WATCH: Watch = const { Watch };
        static HAS_LOOKED: Cell<bool> = const { Cell::new(false) };
    }
    if HAS_LOOKED.replace(true) {
        return;
    }

    // Any thread can be named `main`, but only the real one has the process's id.
    // SAFETY: this call takes nothing and cannot fail.
    #[cfg(target_os = "linux")]
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) } == std::process::id() as libc::c_long;
    #[cfg(not(target_os = "linux"))]
    let is_main = false;
    if is_main {
        let _ = WATCH.try_with(|_| ());
    }
}

/// Runs `compile` unless the process is exiting. The compiler must have been loaded.
pub(crate) fn holding_exit<T>(compile: impl FnOnce() -> Result<T>) -> Result<T> {
    let _running = COMPILES.begin().ok_or_else(process::outlive_exit)?;
    COMPILES.register_handler();
    let outcome = compile();
    COMPILES.register_handler();
    outcome
}
