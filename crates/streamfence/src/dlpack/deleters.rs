//! Calling producers' deleters, for as long as that is safe.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Result};

static STOPPED: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Calls a producer's deleter when it is dropped.
pub(super) struct Owner<M> {
    pub(super) managed: NonNull<M>,
    pub(super) deleter: Option<unsafe extern "C" fn(*mut M)>,
}

// SAFETY: the protocol has deleters run on any thread, and Python's take the GIL for it.
unsafe impl<M> Send for Owner<M> {}

impl<M> Drop for Owner<M> {
    fn drop(&mut self) {
        RUNNING.fetch_add(1, SeqCst);
        if let Some(deleter) = self.deleter.filter(|_| !STOPPED.load(SeqCst)) {
            // SAFETY: this is the tensor's one consumer, and it is done.
            unsafe { deleter(self.managed.as_ptr()) }
        }
        RUNNING.fetch_sub(1, SeqCst);
    }
}

/// Stops calling the deleters of imported tensors, in this whole process and for good, and waits for
/// those that are running. The tensors are leaked instead.
///
/// A Python binding must call this from `atexit`, with the GIL released. Deleters run on helper
/// threads, and one that asks for the GIL while the interpreter ends aborts the process.
pub fn stop_deleters(timeout: Duration) -> Result<()> {
    STOPPED.store(true, SeqCst);
    let start = Instant::now();
    while RUNNING.load(SeqCst) > 0 {
        if start.elapsed() >= timeout {
            let message = format!("a deleter still runs after {timeout:?}; it may need the GIL");
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn stopping_waits_for_a_running_deleter_and_starts_no_other() {
        static MEETING: Barrier = Barrier::new(2);
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn deleter(_: *mut ()) {
            if CALLS.fetch_add(1, SeqCst) == 0 {
                MEETING.wait();
                MEETING.wait();
            }
        }
        let delete = || drop(Owner { managed: NonNull::dangling(), deleter: Some(deleter) });
        thread::spawn(delete);
        MEETING.wait();
        assert_eq!(stop_deleters(Duration::ZERO).unwrap_err().kind(), ErrorKind::Timeout);
        MEETING.wait();
        stop_deleters(Duration::from_secs(60)).unwrap();
        delete();
        assert_eq!(CALLS.load(SeqCst), 1);
    }
}
