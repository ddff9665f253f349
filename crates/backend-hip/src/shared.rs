//! Memory and events for other processes. Memory is a whole `hipMalloc` block each, since a handle
//! opens all of one.

use cubecl_hip_sys::{
    hipEventDisableTiming, hipEventInterprocess, hipIpcEventHandle_t, hipIpcMemHandle_t,
    hipIpcMemLazyEnablePeerAccess,
};
use streamfence_core::Result;
use streamfence_core::backend::support::{uuid_text, written};
use streamfence_core::backend::{
    DevicePtr, MemoryHandle, RawEvent, SharedEventHandle, SharedEvents, SharedMemory,
};

use crate::device::Context;
use crate::event::Event;
use crate::memory;

// SAFETY: each method is the runtime's call of the same meaning, and a process has one set of
// addresses for a device.
unsafe impl SharedMemory for Context {
    /// Some cards have no UUID, and the partitions of others have one PCI address.
    fn device_id(&self) -> Result<String> {
        // SAFETY: the runtime writes a structure whose layout its name fixes.
        let of = self.with(|api| unsafe {
            written(|properties| api.hipGetDevicePropertiesR0600(properties, self.device))
        })?;
        let (domain, bus, slot) = (of.pciDomainID, of.pciBusID, of.pciDeviceID);
        Ok(format!("PCI {domain:04x}:{bus:02x}:{slot:02x}, UUID {}", uuid_text(of.uuid.bytes)))
    }

    /// The runtime packs smaller allocations into blocks of this size.
    fn granularity(&self) -> usize {
        2 << 20
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(DevicePtr, MemoryHandle)> {
        memory::check_room(self, bytes)?;
        // SAFETY: the runtime writes a handle, and nothing has seen what is freed here.
        self.with(|api| unsafe {
            let memory = memory::allocate_plain(api, bytes)?;
            let handle = written(|handle| api.hipIpcGetMemHandle(handle, memory.as_ptr()))
                .inspect_err(|_| _ = api.hipFree(memory.as_ptr()))?;
            Ok((memory, MemoryHandle(handle.reserved.map(|byte| byte as _))))
        })
    }

    unsafe fn free_shared(&self, memory: DevicePtr, _: usize) -> Result<()> {
        // SAFETY: this is the allocation's last use, in any process.
        self.with(|api| unsafe { api.hipFree(memory.as_ptr()) })
    }

    unsafe fn open_shared(&self, handle: &MemoryHandle, _: usize) -> Result<DevicePtr> {
        let handle = hipIpcMemHandle_t { reserved: handle.0.map(|byte| byte as _) };
        // SAFETY: the handle is another process's, and the runtime writes an address.
        let memory = self.with(|api| unsafe {
            written(|memory| api.hipIpcOpenMemHandle(memory, handle, hipIpcMemLazyEnablePeerAccess))
        })?;
        Ok(DevicePtr::from_ptr(memory))
    }

    unsafe fn close_shared(&self, memory: DevicePtr, _: usize) -> Result<()> {
        // SAFETY: this is the last use through one opening.
        self.with(|api| unsafe { api.hipIpcCloseMemHandle(memory.as_ptr()) })
    }
}

// SAFETY: each method is the runtime's call of the same meaning. A query reads a shared word, which
// only the device clears, in stream order.
unsafe impl SharedEvents for Context {
    fn create_shared_event(&self) -> Result<(RawEvent, SharedEventHandle)> {
        let flags = hipEventInterprocess | hipEventDisableTiming;
        // SAFETY: the runtime writes two handles, and nothing has seen what is destroyed here.
        self.with(|api| unsafe {
            let event = written(|event| api.hipEventCreateWithFlags(event, flags))?;
            let handle = written(|handle| api.hipIpcGetEventHandle(handle, event))
                .inspect_err(|_| _ = api.hipEventDestroy(event))?;
            let handle = SharedEventHandle(handle.reserved.map(|byte| byte as _));
            Ok((Event::polled(event, false).into_raw(), handle))
        })
    }

    unsafe fn open_shared_event(&self, handle: &SharedEventHandle) -> Result<RawEvent> {
        let handle = hipIpcEventHandle_t { reserved: handle.0.map(|byte| byte as _) };
        // SAFETY: the handle is another process's, and the runtime writes one of ours.
        let event =
            self.with(|api| unsafe { written(|event| api.hipIpcOpenEventHandle(event, handle)) })?;
        Ok(Event::polled(event, true).into_raw())
    }
}
