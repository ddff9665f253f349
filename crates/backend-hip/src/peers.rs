//! Copies between devices.

use std::ffi::c_int;

use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{DevicePtr, Peers, RawStream};

use crate::HipBackend;

// SAFETY: these are the runtime's calls of the same meaning.
unsafe impl Peers for HipBackend {
    fn admit_peer(&self, peer: usize) -> Result<bool> {
        let (own, peer) = (self.context.device, peer as c_int);
        self.context.with(|api| {
            // SAFETY: the runtime writes an integer.
            let can_reach = || unsafe { written(|can| api.hipDeviceCanAccessPeer(can, peer, own)) };
            let opens = || self.pool.as_ref().is_none_or(|pool| pool.open_to(api, peer).is_ok());
            Ok(peer == own || (can_reach()? != 0 && opens()))
        })
    }

    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        (to_device, to): (usize, DevicePtr),
        (from_device, from): (usize, DevicePtr),
        bytes: usize,
    ) -> Result<()> {
        let (to_device, from_device) = (to_device as c_int, from_device as c_int);
        let (to, from, stream) = (to.as_ptr(), from.as_ptr(), stream.as_ptr());
        // SAFETY: the stream is live, and both ranges stay valid until the copy has run.
        self.context.with(|api| unsafe {
            api.hipMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream)
        })
    }
}
