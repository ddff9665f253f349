//! Whole allocations of device and pinned memory.

use std::ptr::NonNull;
use std::sync::Arc;

use super::Driver;
use crate::Result;
use crate::backend::DevicePtr;

/// The device must be done with it when it is dropped.
pub(crate) struct DeviceMemory {
    driver: Arc<Driver>,
    pub(crate) address: DevicePtr,
    pub(crate) bytes: usize,
}

impl DeviceMemory {
    pub(crate) fn new(driver: &Arc<Driver>, bytes: usize) -> Result<Self> {
        let address = driver.call(|backend| backend.allocate(bytes))?;
        Ok(Self { driver: Arc::clone(driver), address, bytes })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the device is done with the memory.
        self.driver.destroy(|backend| unsafe { backend.free(self.address, self.bytes) });
    }
}

pub(crate) struct PinnedMemory {
    driver: Arc<Driver>,
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: this is plain memory, reached only through ranges that do not overlap.
unsafe impl Send for PinnedMemory {}
// SAFETY: as above.
unsafe impl Sync for PinnedMemory {}

impl PinnedMemory {
    /// Makes one allocation, and divides it into `count` ranges of `capacity` bytes.
    pub(crate) fn ranges(
        driver: &Arc<Driver>,
        count: usize,
        capacity: usize,
    ) -> Result<Vec<PinnedRange>> {
        let bytes = count * capacity;
        let start = driver.call(|backend| backend.allocate_pinned(bytes))?;
        let memory = Arc::new(Self { driver: Arc::clone(driver), start, bytes });
        let range = |offset| PinnedRange { memory: Arc::clone(&memory), offset, capacity, len: 0 };
        Ok((0..bytes).step_by(capacity).map(range).collect())
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and no range is left for a copy to use.
        self.driver.destroy(|backend| unsafe { backend.free_pinned(self.start, self.bytes) });
    }
}

/// The sole access to a part of a pinned allocation.
pub(crate) struct PinnedRange {
    memory: Arc<PinnedMemory>,
    offset: usize,
    capacity: usize,
    len: usize,
}

impl PinnedRange {
    pub(super) fn start(&self) -> NonNull<u8> {
        // SAFETY: the offset is within the allocation.
        unsafe { self.memory.start.add(self.offset) }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn set_len(&mut self, len: usize) {
        assert!(len <= self.capacity);
        self.len = len;
    }

    /// No copy may be in flight.
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, within the allocation, and in no other range.
        unsafe { NonNull::slice_from_raw_parts(self.start(), self.len).as_mut() }
    }
}
