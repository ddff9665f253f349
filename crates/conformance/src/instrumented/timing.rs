//! Stamps, forwarded where the wrapped back end has them.

use streamfence_core::backend::{ComputeBackend, RawKernel, RawStamp, RawStream, Timing};
use streamfence_core::{Error, ErrorKind, Result};

use super::ledger::Ledger;
use super::{Call, Instrumented, Object};

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_timing(&self) -> Result<&dyn Timing> {
        (self.inner.timing())
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the wrapped back end has no clock"))
    }
}

// SAFETY: each method does what the wrapped back end does, or fails with nothing queued.
unsafe impl<B: ComputeBackend> Timing for Instrumented<B> {
    fn create_stamp(&self) -> Result<RawStamp> {
        self.enter(Call::CreateStamp, |_| Ok(()))?;
        let stamp = self.inner_timing()?.create_stamp()?;
        Ok(RawStamp(self.ledger(|ledger| ledger.add(Object::Stamp, stamp.0, |_| ()))))
    }

    unsafe fn record_stamp(&self, stamp: RawStamp, stream: RawStream) -> Result<()> {
        let timing = self.inner_timing()?;
        let check = |ledger: &mut Ledger| {
            let entry = ledger.get(Object::Stamp, stamp.0)?;
            entry.recorded = true;
            Ok(RawStamp(entry.inner))
        };
        // SAFETY: both are live.
        self.queue(Call::RecordStamp, stream, check, |on, s| unsafe { timing.record_stamp(s, on) })
    }

    unsafe fn nanos_between(&self, from: RawStamp, to: RawStamp) -> Result<i64> {
        let (from, to) = self.enter(Call::NanosBetween, |ledger| {
            let mut inner = |RawStamp(id)| match ledger.get(Object::Stamp, id)? {
                entry if entry.recorded => Ok(RawStamp(entry.inner)),
                _ => Err(format!("Stamp {id} was never recorded")),
            };
            Ok((inner(from)?, inner(to)?))
        })?;
        // SAFETY: both are live, and our caller promises that they are taken.
        unsafe { self.inner_timing()?.nanos_between(from, to) }
    }

    unsafe fn destroy_stamp(&self, stamp: RawStamp) -> Result<()> {
        let timing = self.inner_timing()?;
        let remove = |ledger: &mut Ledger| ledger.remove(Object::Stamp, stamp.0).map(RawStamp);
        // SAFETY: the stamp was live, and our caller promises that it is not in flight.
        self.destroy(Call::DestroyStamp, remove, |s| unsafe { timing.destroy_stamp(s) })
    }

    unsafe fn prepare_kernel(&self, kernel: RawKernel) -> Result<()> {
        let inner = self.enter(Call::PrepareKernel, |ledger| ledger.kernel(kernel.0))?;
        // SAFETY: the kernel is live, and our caller has a launch of it.
        unsafe { self.inner_timing()?.prepare_kernel(RawKernel(inner)) }
    }
}
