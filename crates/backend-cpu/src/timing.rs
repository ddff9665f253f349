//! Stamps: operations that read the host's clock when their stream reaches them.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use streamfence_core::backend::{RawKernel, RawStamp, RawStream, Timing};
use streamfence_core::{Error, ErrorKind, Result};

use crate::module::Kernel;
use crate::stream::Operation;
use crate::{CpuBackend, lock};

#[derive(Clone, Default)]
pub(crate) struct Stamp(Arc<Mutex<Option<Instant>>>);

impl Stamp {
    pub fn take(&self) {
        *lock(&self.0) = Some(Instant::now());
    }

    fn time(&self) -> Result<Instant> {
        let time = *lock(&self.0);
        time.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the stamp has not been taken"))
    }
}

// SAFETY: a stamp is taken in its stream's order. A `RawStamp` is a boxed `Stamp`.
unsafe impl Timing for CpuBackend {
    fn create_stamp(&self) -> Result<RawStamp> {
        Ok(RawStamp::from_ptr(Box::into_raw(Box::<Stamp>::default())))
    }

    unsafe fn record_stamp(&self, stamp: RawStamp, stream: RawStream) -> Result<()> {
        // SAFETY: the stamp is live.
        let stamp = unsafe { &*stamp.as_ptr::<Stamp>() };
        *lock(&stamp.0) = None;
        // SAFETY: the stream is live, and the operation owns what it writes to.
        unsafe { self.submit(stream, Operation::Stamp(stamp.clone())) }
    }

    unsafe fn nanos_between(&self, from: RawStamp, to: RawStamp) -> Result<i64> {
        // SAFETY: both stamps are live.
        let time = |stamp: RawStamp| unsafe { &*stamp.as_ptr::<Stamp>() }.time();
        let (from, to) = (time(from)?, time(to)?);
        // One of the two saturates at zero.
        Ok((to - from).as_nanos() as i64 - (from - to).as_nanos() as i64)
    }

    unsafe fn destroy_stamp(&self, stamp: RawStamp) -> Result<()> {
        // SAFETY: the handle came from `create_stamp`, and this is its last use.
        drop(unsafe { Box::from_raw(stamp.as_ptr::<Stamp>()) });
        Ok(())
    }

    unsafe fn prepare_kernel(&self, kernel: RawKernel) -> Result<()> {
        // SAFETY: the kernel's module is loaded.
        unsafe { Kernel::from_handle(kernel) }.code.prepare()
    }
}
