//! The capabilities of sharing device memory and events between processes.

use super::{DevicePtr, RawEvent};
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

/// What another process needs to open an event. Only the back end knows what it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedEventHandle(pub [u8; 64]);

/// Events that other processes can query. They need [`SharedMemory::device_id`]. Without them, an
/// imported fence passes only when its exporter says so.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend), whose methods take these events as polled ones.
/// An opened event is complete only if the work before a record is done that is no older than the
/// last one that had returned when the query began. That holds also once the other process has
/// faulted, destroyed the event or died. Neither a query nor destroying it waits for that process.
///
/// Callers record an event always on the same stream. An opened one they only query and destroy.
pub unsafe trait SharedEvents: Send + Sync {
    /// Making and destroying it may stall the device.
    fn create_shared_event(&self) -> Result<(RawEvent, SharedEventHandle)>;

    /// Opening and destroying it may stall the device.
    ///
    /// # Safety
    ///
    /// Another process has made the handle for this device, and recorded the event.
    unsafe fn open_shared_event(&self, handle: &SharedEventHandle) -> Result<RawEvent>;
}
