//! Capturing a stream.

use std::sync::Arc;

use super::{Driver, NativeStream};
use crate::backend::{Captures, ComputeBackend, RawCapture, RawKernel, Rewritable, Work};
use crate::{Error, ErrorKind, Result};

/// Work that was queued on a stream and has not run.
pub(crate) struct Capture {
    pub(super) driver: Arc<Driver>,
    pub(super) raw: RawCapture,
}

pub(super) fn captures(backend: &dyn ComputeBackend) -> Result<&dyn Captures> {
    backend
        .captures()
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the back end cannot capture"))
}

impl Capture {
    /// As a node of a graph, which must be built while this lives.
    pub(crate) fn work(&self) -> Work<'_> {
        Work::Captured(self.raw)
    }

    /// Our own launches in it had these kernels.
    pub(crate) fn rewritable(&self, kernels: &[RawKernel]) -> Option<Rewritable> {
        // SAFETY: the owner is alive.
        let find = |backend: &_| Ok(unsafe { captures(backend)?.rewritable(self.raw, kernels) });
        self.driver.call(find).ok()?
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        self.driver.destroy(|backend| unsafe { captures(backend)?.destroy_capture(self.raw) });
    }
}

/// The caller has the stream to itself from the beginning of a capture to its end.
impl NativeStream {
    pub(crate) fn begin_capture(&self) -> Result<()> {
        // SAFETY: the owner is alive.
        self.driver().call(|backend| unsafe { captures(backend)?.begin_capture(self.raw) })
    }

    pub(crate) fn end_capture(&self) -> Result<Capture> {
        // SAFETY: the owner is alive.
        let raw =
            self.driver().call(|backend| unsafe { captures(backend)?.end_capture(self.raw) })?;
        Ok(Capture { driver: Arc::clone(self.driver()), raw })
    }

    /// Discards the capture so far, calls `work`, and begins another, even if that panics.
    pub(crate) fn outside_capture<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Resume<'a>(&'a NativeStream);
        impl Drop for Resume<'_> {
            fn drop(&mut self) {
                // What the caller queues next would run out of order, and nothing can stop it.
                let _ = self.0.begin_capture().map_err(|error| self.0.driver().lose(error));
            }
        }
        drop(self.end_capture());
        let _resume = Resume(self);
        work()
    }
}
