//! Memory and events that processes share, forwarded where the wrapped back end can.

use streamfence_core::backend::{
    ComputeBackend, DevicePtr, MemoryHandle, RawEvent, SharedEventHandle, SharedEvents,
    SharedMemory,
};
use streamfence_core::{Error, ErrorKind, Result};

use super::ledger::Ledger;
use super::{Call, Instrumented, Object};

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_shared(&self) -> Result<&dyn SharedMemory> {
        let missing =
            || Error::new(ErrorKind::Unsupported, "the wrapped back end shares no memory");
        self.inner.shared_memory().ok_or_else(missing)
    }

    fn inner_events(&self) -> Result<&dyn SharedEvents> {
        let missing =
            || Error::new(ErrorKind::Unsupported, "the wrapped back end shares no events");
        self.inner.shared_events().ok_or_else(missing)
    }
}

// SAFETY: each method does what the wrapped back end does, or fails before it.
unsafe impl<B: ComputeBackend> SharedMemory for Instrumented<B> {
    fn device_id(&self) -> Result<String> {
        self.inner_shared()?.device_id()
    }

    fn granularity(&self) -> usize {
        self.inner_shared().map_or(1, SharedMemory::granularity)
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(DevicePtr, MemoryHandle)> {
        let is_whole = bytes > 0 && bytes.is_multiple_of(self.granularity());
        let check =
            is_whole.then_some(()).ok_or_else(|| format!("{bytes} bytes are no whole pages"));
        self.enter(Call::AllocateShared, |_| check)?;
        let (memory, handle) = self.inner_shared()?.allocate_shared(bytes)?;
        self.ledger(|ledger| ledger.add_allocation(Object::Shared, memory.0, bytes));
        Ok((memory, handle))
    }

    unsafe fn free_shared(&self, memory: DevicePtr, bytes: usize) -> Result<()> {
        let remove = |l: &mut Ledger| l.remove_allocation(Object::Shared, memory.0, bytes);
        // SAFETY: it was a whole live allocation, and our caller promises that it is idle.
        self.destroy(Call::FreeShared, remove, |()| unsafe {
            self.inner_shared()?.free_shared(memory, bytes)
        })
    }

    unsafe fn open_shared(&self, handle: &MemoryHandle, bytes: usize) -> Result<DevicePtr> {
        self.enter(Call::OpenShared, |_| Ok(()))?;
        // SAFETY: passed on from our caller.
        let memory = unsafe { self.inner_shared()?.open_shared(handle, bytes) }?;
        self.ledger(|ledger| ledger.open_import(memory.0, bytes));
        Ok(memory)
    }

    unsafe fn close_shared(&self, memory: DevicePtr, bytes: usize) -> Result<()> {
        let remove = |ledger: &mut Ledger| ledger.close_import(memory.0, bytes);
        // SAFETY: it was open, and our caller promises that it is idle.
        self.destroy(Call::CloseShared, remove, |()| unsafe {
            self.inner_shared()?.close_shared(memory, bytes)
        })
    }
}

// SAFETY: each method does what the wrapped back end does, or fails before it.
unsafe impl<B: ComputeBackend> SharedEvents for Instrumented<B> {
    fn create_shared_event(&self) -> Result<(RawEvent, SharedEventHandle)> {
        self.enter(Call::CreateSharedEvent, |_| Ok(()))?;
        let (event, handle) = self.inner_events()?.create_shared_event()?;
        Ok((RawEvent(self.ledger(|ledger| ledger.add(Object::Event, event.0, |_| ()))), handle))
    }

    unsafe fn open_shared_event(&self, handle: &SharedEventHandle) -> Result<RawEvent> {
        self.enter(Call::OpenSharedEvent, |_| Ok(()))?;
        // SAFETY: passed on from our caller.
        let event = unsafe { self.inner_events()?.open_shared_event(handle) }?;
        Ok(RawEvent(self.ledger(|l| l.add(Object::Event, event.0, |entry| entry.recorded = true))))
    }
}
