//! Keeping an exit from destroying a compiler that is at work.
//!
//! NVRTC and hiprtc crash if their static objects go in the middle of a compile. Exit handlers run
//! last in, first out, and the compilers register more of theirs during their first compile. So
//! ours is registered both before that and after. An exit during it is caught by a thread-local of
//! the main thread, whose destructor runs before any handler.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Result, process};

/// How long an exit waits for compiles that are under way.
const PATIENCE: Duration = Duration::from_secs(30);
/// Handlers cannot be removed. This many follow the first compiles of every compiler, in practice.
const MOST_HANDLERS: u32 = 256;

static EXITING: AtomicBool = AtomicBool::new(false);
static HANDLERS: AtomicU32 = AtomicU32::new(0);

/// Compiles under way. A forked child counts apart, since its parent's will never end there.
fn running() -> &'static AtomicUsize {
    static RUNNING: [AtomicUsize; 32] = [const { AtomicUsize::new(0) }; 32];
    &RUNNING[process::fork_depth() as usize % RUNNING.len()]
}

extern "C" fn wait_for_compiles() {
    if EXITING.swap(true, SeqCst) {
        return;
    }
    let start = Instant::now();
    while running().load(SeqCst) > 0 && start.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}

fn register_handler() {
    if HANDLERS.try_update(SeqCst, SeqCst, |n| (n < MOST_HANDLERS).then_some(n + 1)).is_ok() {
        // SAFETY: the handler is a plain function that does not unwind.
        #[cfg(unix)]
        unsafe {
            libc::atexit(wait_for_compiles);
        }
    }
}

/// On the main thread, makes its end wait for compiles. Another thread's end is no exit.
pub(super) fn watch_main_thread() {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            wait_for_compiles();
        }
    }
    thread_local!(static WATCH: Watch = const { Watch });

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
pub(super) fn holding_exit<T>(compile: impl FnOnce() -> Result<T>) -> Result<T> {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            running().fetch_sub(1, SeqCst);
        }
    }
    running().fetch_add(1, SeqCst);
    let guard = Running;
    if EXITING.load(SeqCst) {
        drop(guard);
        return Err(process::outlive_exit());
    }
    register_handler();
    let outcome = compile();
    register_handler();
    outcome
}
