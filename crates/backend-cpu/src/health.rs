//! Device faults.
//!
//! A fault has two steps. First the device *stops*: no piece of work starts, and running kernels
//! leave at their next chance. Once they have left, the device is *lost*, and callers are told.
//! A kernel that never leaves must not hide the fault, so after a grace period the loss is reported
//! anyway, and memory stays mapped for as long as that kernel runs.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use streamfence_core::{Error, ErrorKind, Result};

const GRACE: Duration = Duration::from_millis(250);

/// Why a piece of work did not finish.
pub(crate) enum Halt {
    /// The device has stopped.
    Stopped,
    /// The kernel faulted, for this reason.
    Fault(String),
}

#[derive(Default)]
pub(crate) struct Health {
    stopped: AtomicBool,
    lost: OnceLock<Error>,
    kernels: AtomicUsize,
    transfers: AtomicUsize,
}

impl Health {
    pub fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed)
    }

    pub fn run_kernel(&self, piece: impl FnOnce() -> Result<(), Halt>) -> Result<(), Halt> {
        self.admit(&self.kernels, piece)?
    }

    pub fn run_transfer(&self, piece: impl FnOnce()) -> Result<(), Halt> {
        self.admit(&self.transfers, piece)
    }

    fn admit<T>(&self, running: &AtomicUsize, piece: impl FnOnce() -> T) -> Result<T, Halt> {
        // Counting comes before looking, so that `stop` either sees this piece or is seen by it.
        running.fetch_add(1, SeqCst);
        let outcome = (!self.stopped.load(SeqCst)).then(piece);
        running.fetch_sub(1, SeqCst);
        // A kernel that left early because of the stop has not done its work.
        outcome.filter(|_| !self.is_stopped()).ok_or(Halt::Stopped)
    }

    /// Stops the device, and waits for what is running. Only the first call does, and gives true.
    pub fn stop(&self) -> bool {
        if self.stopped.swap(true, SeqCst) {
            return false;
        }
        let deadline = Instant::now() + GRACE;
        while self.transfers.load(SeqCst) > 0 || (self.has_kernels() && Instant::now() < deadline) {
            thread::sleep(Duration::from_micros(200));
        }
        true
    }

    pub fn lose(&self, cause: &str) {
        let message = format!("{cause}; the CPU device runs nothing more, so open a new one");
        self.lost.get_or_init(|| Error::new(ErrorKind::DeviceLost, message));
    }

    /// Whether a kernel is still running although the device has stopped.
    pub fn has_stragglers(&self) -> bool {
        self.stopped.load(SeqCst) && self.has_kernels()
    }

    fn has_kernels(&self) -> bool {
        self.kernels.load(SeqCst) > 0
    }
}
