//! Copies between devices, forwarded where the wrapped back end has them.

use streamfence_core::backend::{ComputeBackend, DevicePtr, Peers, RawStream};
use streamfence_core::{Error, ErrorKind, Result};

use super::ledger::Ledger;
use super::{Call, Instrumented, Object};

// SAFETY: each method does what the wrapped back end does, or fails with nothing queued.
unsafe impl<B: ComputeBackend> Peers for Instrumented<B> {
    fn admit_peer(&self, peer: usize) -> Result<bool> {
        self.enter(Call::AdmitPeer, |_| Ok(()))?;
        self.inner.peers().map_or(Ok(false), |peers| peers.admit_peer(peer))
    }

    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        to: (usize, DevicePtr),
        from: (usize, DevicePtr),
        bytes: usize,
    ) -> Result<()> {
        let missing = || Error::new(ErrorKind::Unsupported, "the wrapped back end has no peers");
        let inner = self.inner.peers().ok_or_else(missing)?;
        let check = |ledger: &mut Ledger| {
            let [to, from] = [to, from].map(|(_, at)| ledger.range(Object::Memory, at.0, bytes));
            to.or(from)
        };
        // SAFETY: our end is live, and our caller vouches for the other.
        self.queue(Call::CopyPeer, stream, check, |s, ()| unsafe {
            inner.copy_peer(s, to, from, bytes)
        })
    }
}
