//! Stamps, which are events with timing on. None is sleepable, so none uses up an interrupt.
//!
//! Kernels need no preparing: their code is loaded with their module.

use std::ffi::c_uint;

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{RawStamp, RawStream, Timing};
use streamfence_core::{Error, ErrorKind, Result};

use crate::device::Context;

// SAFETY: each method is the driver call of the same meaning.
unsafe impl Timing for Context {
    fn create_stamp(&self) -> Result<RawStamp> {
        // SAFETY: the driver writes a handle.
        self.with(|api| unsafe {
            written(|event| api.cuEventCreate(event, CU_EVENT_DEFAULT as c_uint))
        })
        .map(|event| RawStamp::from_ptr(event))
    }

    unsafe fn record_stamp(&self, stamp: RawStamp, stream: RawStream) -> Result<()> {
        // SAFETY: both are live.
        self.with(|api| unsafe { api.cuEventRecord(stamp.as_ptr(), stream.as_ptr()) })
    }

    unsafe fn nanos_between(&self, from: RawStamp, to: RawStamp) -> Result<i64> {
        let (from, to, mut millis) = (from.as_ptr(), to.as_ptr(), 0.0);
        // SAFETY: both are live, and the driver writes a number.
        let called = self.with(|api| unsafe {
            (api.cuEventElapsedTime_v2(&mut millis, from, to))
                .or_else(|| api.cuEventElapsedTime(&mut millis, from, to))
                .transpose()
        })?;
        let missing = || Error::new(ErrorKind::Unsupported, "the driver lacks cuEventElapsedTime");
        called.map(|()| (f64::from(millis) * 1e6).round() as i64).ok_or_else(missing)
    }

    unsafe fn destroy_stamp(&self, stamp: RawStamp) -> Result<()> {
        // SAFETY: this is the event's last use.
        self.with(|api| unsafe { api.cuEventDestroy_v2(stamp.as_ptr()) })
    }
}
