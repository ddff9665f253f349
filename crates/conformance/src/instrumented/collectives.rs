//! Collectives, forwarded where the wrapped back end has them.

use streamfence_core::backend::{
    Collective, Collectives, ComputeBackend, ID_BYTES, RawCommunicator, RawStream,
};
use streamfence_core::{Error, ErrorKind, Result};

use super::ledger::{Checked, Ledger};
use super::{Call, Instrumented, Object};

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_collectives(&self) -> Result<&dyn Collectives> {
        let missing = || Error::new(ErrorKind::Unsupported, "the wrapped back end has no ranks");
        self.inner.collectives().ok_or_else(missing)
    }

    /// For a loss of the device, which must hold `lost`. A collective may otherwise never end.
    pub(super) fn abort_communicators(&self) {
        let Some(collectives) = self.inner.collectives() else { return };
        for inner in self.ledger(Ledger::lose_communicators) {
            // SAFETY: it is live. Its users hold `lost`, and from now on leave it alone.
            let _ = unsafe { collectives.abort(RawCommunicator(inner)) };
        }
    }
}

/// Gives the inner communicator, if it is still there.
fn remove(
    communicator: RawCommunicator,
) -> impl FnOnce(&mut Ledger) -> Checked<Option<RawCommunicator>> {
    move |ledger| {
        let is_lost = ledger.get(Object::Communicator, communicator.0)?.lost;
        let inner = ledger.remove(Object::Communicator, communicator.0)?;
        Ok((!is_lost).then_some(RawCommunicator(inner)))
    }
}

// SAFETY: each method does what the wrapped back end does, or fails before it.
unsafe impl<B: ComputeBackend> Collectives for Instrumented<B> {
    fn load(&self) -> Result<()> {
        self.inner_collectives()?.load()
    }

    fn create_id(&self) -> Result<[u8; ID_BYTES]> {
        self.enter(Call::CreateId, |_| Ok(()))?;
        self.inner_collectives()?.create_id()
    }

    fn join(&self, id: &[u8; ID_BYTES], rank: usize, size: usize) -> Result<RawCommunicator> {
        self.enter(Call::Join, |_| Ok(()))?;
        let inner = self.inner_collectives()?.join(id, rank, size)?;
        let add = |l: &mut Ledger| l.add(Object::Communicator, inner.0, |e| e.place = (rank, size));
        Ok(RawCommunicator(self.ledger(add)))
    }

    unsafe fn is_ready(&self, communicator: RawCommunicator) -> Result<bool> {
        let inner =
            self.enter(Call::IsReady, |l| Ok(l.get(Object::Communicator, communicator.0)?.inner))?;
        match &*self.lost() {
            Some(error) => Err(error.clone()),
            // SAFETY: the communicator is live.
            None => unsafe { self.inner_collectives()?.is_ready(RawCommunicator(inner)) },
        }
    }

    unsafe fn enqueue(
        &self,
        communicator: RawCommunicator,
        stream: RawStream,
        group: &[Collective],
    ) -> Result<()> {
        let check = |ledger: &mut Ledger| {
            let entry = ledger.get(Object::Communicator, communicator.0)?;
            let (inner, (rank, size)) = (entry.inner, entry.place);
            for op in group {
                let (read, written) = (op.bytes_read(rank, size), op.bytes_written(rank, size));
                // An operation that neither reads nor writes is reported as empty.
                if read > 0 || written == 0 {
                    ledger.range(Object::Memory, op.from.0, read)?;
                }
                if written > 0 {
                    ledger.range(Object::Memory, op.to.0, written)?;
                }
            }
            Ok(RawCommunicator(inner))
        };
        // SAFETY: the handles and the memory are live.
        self.queue(Call::Enqueue, stream, check, |stream, inner| unsafe {
            self.inner_collectives()?.enqueue(inner, stream, group)
        })
    }

    unsafe fn abort(&self, communicator: RawCommunicator) -> Result<()> {
        // SAFETY: the communicator was live.
        Self::destroy(self, Call::Abort, remove(communicator), |inner| unsafe {
            inner.map_or(Ok(()), |inner| self.inner_collectives()?.abort(inner))
        })
    }

    unsafe fn destroy(&self, communicator: RawCommunicator) -> Result<()> {
        // SAFETY: the communicator was live.
        Self::destroy(self, Call::Destroy, remove(communicator), |inner| unsafe {
            inner.map_or(Ok(()), |inner| self.inner_collectives()?.destroy(inner))
        })
    }
}
