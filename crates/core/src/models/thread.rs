//! loom's threads, of which a model has five at most.

use std::cell::Cell;

/// In words. loom's default is too small for the server.
const STACK: usize = 1 << 14;

thread_local! {
    /// One value for a whole model, since loom runs all its threads on one of the system's.
    pub(super) static HELPERS: Cell<usize> = const { Cell::new(0) };
}

pub(crate) struct Builder;

impl Builder {
    #[expect(clippy::new_ret_no_self, reason = "stands in for the standard one")]
    pub(crate) fn new() -> loom::thread::Builder {
        loom::thread::Builder::new().stack_size(STACK)
    }
}

pub(super) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    Builder::new().spawn(work).expect("loom's threads always start")
}

/// Runs a helper's job: on a thread while the model has some to spare, and else at once. It never
/// gives the job back, but the type lets the caller's own code still compile.
pub(crate) fn help<Job: FnOnce() + Send + 'static>(job: Job) -> Option<Job> {
    match HELPERS.get().checked_sub(1) {
        Some(left) => {
            HELPERS.set(left);
            spawn(job);
        }
        None => job(),
    }
    None
}
