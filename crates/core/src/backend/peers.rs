//! The capability of copying between devices of one driver.

use super::{DevicePtr, RawStream};
use crate::Result;

/// Direct copies between devices whose back ends have the same name. Devices go by their index, and
/// the two may be the same.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). The other device is open during each call, and
/// until the copy has run.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait Peers: Send + Sync {
    /// Lets device `peer` copy to and from this back end's memory, and returns whether it can.
    fn admit_peer(&self, peer: usize) -> Result<bool>;

    /// Queues a copy between this device and one that has admitted it.
    unsafe fn copy_peer(
        &self,
        stream: RawStream,
        to: (usize, DevicePtr),
        from: (usize, DevicePtr),
        bytes: usize,
    ) -> Result<()>;
}
