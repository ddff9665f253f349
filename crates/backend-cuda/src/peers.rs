//! Copies between devices.

use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{DevicePtr, Peers, RawStream};

use crate::CudaBackend;
use crate::device;

// SAFETY: these are the driver's calls of the same meaning.
unsafe impl Peers for CudaBackend {
    fn admit_peer(&self, peer: usize) -> Result<bool> {
        let (own, peer) = (self.context.device, device::find(crate::api::api()?, peer)?);
        self.context.with(|api| {
            // SAFETY: the driver writes an integer.
            let can_reach = || unsafe { written(|can| api.cuDeviceCanAccessPeer(can, peer, own)) };
            Ok(peer == own || (can_reach()? != 0 && self.heap.open_to(api, peer).is_ok()))
        })
    }

    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        to: (usize, DevicePtr),
        from: (usize, DevicePtr),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: both ranges stay valid. Addressing is unified, so the driver knows their devices.
        self.context
            .with(|api| unsafe { api.cuMemcpyAsync(to.1.0, from.1.0, bytes, stream.as_ptr()) })
    }
}
