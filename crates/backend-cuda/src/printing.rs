//! Getting what kernels `printf` out before their fence resolves.
//!
//! The driver prints when a thread waits for an event, and never when one only asks about it, as the
//! server does. So once a module that prints is loaded, a complete event is also waited for.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use streamfence_core::backend::RawEvent;

use crate::api::Api;
use crate::status::Status;

const FUNCTION: &[u8] = b"vprintf";

#[derive(Debug, Default)]
pub(crate) struct Printing {
    /// Whatever passes a kernel to the server's threads also publishes this.
    is_on: AtomicBool,
    imported: Mutex<HashSet<RawEvent>>,
}

impl Printing {
    pub(crate) fn note_image(&self, image: &[u8]) {
        if memchr::memmem::find(image, FUNCTION).is_some() {
            self.is_on.store(true, Relaxed);
        }
    }

    /// Events of other processes, which may be recorded again at any time. A wait could then block.
    pub(crate) fn imported(&self) -> MutexGuard<'_, HashSet<RawEvent>> {
        self.imported.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// The event must be live.
    #[inline]
    pub(crate) unsafe fn flush_behind(&self, api: &Api, complete: RawEvent) -> Result<(), Status> {
        if !self.is_on.load(Relaxed) || self.imported().contains(&complete) {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { api.cuEventSynchronize(complete.as_ptr()) }
    }
}
