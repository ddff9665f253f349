//! The capability of sharing device memory between processes.

use super::DevicePtr;
use crate::Result;

/// What another process needs to map an allocation. Only the back end knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHandle(pub [u8; 64]);

/// Memory that other processes can map. Without it, only fences cross between processes.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). The memory works wherever that from
/// [`allocate`](super::ComputeBackend::allocate) does, also on every other back end in the process
/// that has the same name and [`device_id`](Self::device_id).
///
/// Callers open only handles that another process made for that device, with the allocation's size.
/// They may open one several times, and close it as often. Nothing is freed while it is open.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait SharedMemory: Send + Sync {
    /// Names the physical device, in the same words in each process that can share its memory.
    fn device_id(&self) -> Result<String>;

    /// The size of which an allocation must be a multiple to share its pages with no other.
    fn granularity(&self) -> usize;

    /// Allocates a multiple of the granularity. No other user must be able to find the memory.
    fn allocate_shared(&self, bytes: usize) -> Result<(DevicePtr, MemoryHandle)>;

    /// Frees a whole allocation. May stall the device.
    unsafe fn free_shared(&self, memory: DevicePtr, bytes: usize) -> Result<()>;

    /// Maps another process's allocation. It is an error if that process has just ended.
    unsafe fn open_shared(&self, handle: &MemoryHandle, bytes: usize) -> Result<DevicePtr>;

    /// Undoes one [`open_shared`](Self::open_shared). May stall the device.
    unsafe fn close_shared(&self, memory: DevicePtr, bytes: usize) -> Result<()>;
}
