//! Stamps, which are events with timing on. Nobody sleeps on one, so its lock is always free.

use cubecl_hip_sys::hipEventDefault;
use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{RawStamp, RawStream, Timing};

use crate::device::Context;

// SAFETY: each method is the runtime's call of the same meaning.
unsafe impl Timing for Context {
    fn create_stamp(&self) -> Result<RawStamp> {
        // SAFETY: the runtime writes a handle.
        self.with(|api| unsafe {
            written(|event| api.hipEventCreateWithFlags(event, hipEventDefault))
        })
        .map(|event| RawStamp::from_ptr(event))
    }

    unsafe fn record_stamp(&self, stamp: RawStamp, stream: RawStream) -> Result<()> {
        // SAFETY: both are live.
        self.with(|api| unsafe { api.hipEventRecord(stamp.as_ptr(), stream.as_ptr()) })
    }

    unsafe fn nanos_between(&self, from: RawStamp, to: RawStamp) -> Result<i64> {
        let (from, to) = (from.as_ptr(), to.as_ptr());
        // SAFETY: both are live, and the runtime writes a number.
        self.with(|api| unsafe { written(|millis| api.hipEventElapsedTime(millis, from, to)) })
            .map(|millis| (f64::from(millis) * 1e6).round() as i64)
    }

    unsafe fn destroy_stamp(&self, stamp: RawStamp) -> Result<()> {
        // SAFETY: this is the event's last use.
        self.with(|api| unsafe { api.hipEventDestroy(stamp.as_ptr()) })
    }
}
