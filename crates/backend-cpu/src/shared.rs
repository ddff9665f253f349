//! Memory and events for other processes: System V segments that only this user may attach.
//!
//! Each is marked for removal at once, so it ends with its last attachment, however that process
//! ends. Linux still lets others attach it until then. Unlike a `memfd`, it takes no descriptor.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fs, io, mem, ptr};

use streamfence_core::backend::{
    DevicePtr, MemoryHandle, RawEvent, SharedEventHandle, SharedEvents, SharedMemory,
};
use streamfence_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::event::Event;

/// The segment's size, and a handle that tells it from a later one with the same number.
fn describe(segment: c_int) -> io::Result<(usize, MemoryHandle)> {
    // SAFETY: the structure holds only integers, and the kernel fills it.
    let status = unsafe {
        let mut status: libc::shmid_ds = mem::zeroed();
        if libc::shmctl(segment, libc::IPC_STAT, &mut status) != 0 {
            return Err(io::Error::last_os_error());
        }
        status
    };
    let mut handle = MemoryHandle([0; 64]);
    handle.0[..4].copy_from_slice(&segment.to_le_bytes());
    handle.0[4..12].copy_from_slice(&i128::from(status.shm_ctime).to_le_bytes()[..8]);
    Ok((status.shm_segsz, handle))
}

fn attach(segment: c_int) -> io::Result<DevicePtr> {
    // SAFETY: the kernel chooses an address that nothing else has.
    let start = unsafe { libc::shmat(segment, ptr::null(), 0) };
    if start.addr() == usize::MAX {
        return Err(io::Error::last_os_error());
    }
    Ok(DevicePtr::from_ptr(start))
}

/// A forked child cannot use the memory, and should not keep it alive.
fn keep_from_children(memory: DevicePtr, bytes: usize) -> DevicePtr {
    // SAFETY: the range is one attachment, which only handles that a child refuses lead to.
    unsafe { libc::madvise(memory.as_ptr(), bytes, libc::MADV_DONTFORK) };
    memory
}

/// # Safety
///
/// Nothing may use the attachment again.
unsafe fn detach(memory: DevicePtr) {
    // SAFETY: the caller's promise.
    unsafe { libc::shmdt(memory.as_ptr::<c_void>()) };
}

fn create(bytes: usize) -> io::Result<(DevicePtr, MemoryHandle)> {
    // SAFETY: the call takes only numbers.
    let segment = unsafe { libc::shmget(libc::IPC_PRIVATE, bytes, 0o600) };
    if segment < 0 {
        return Err(io::Error::last_os_error());
    }
    let attached = attach(segment);
    // SAFETY: this command reads no structure.
    unsafe { libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut()) };
    let memory = attached?;
    // SAFETY: nothing has seen the address.
    let (_, handle) = describe(segment).inspect_err(|_| unsafe { detach(memory) })?;
    Ok((keep_from_children(memory, bytes), handle))
}

// SAFETY: an attachment is ordinary memory of this process, and lasts until it is detached.
unsafe impl SharedMemory for Device {
    /// Segments' numbers mean nothing outside their namespace.
    fn device_id(&self) -> Result<String> {
        let namespace = fs::read_link("/proc/self/ns/ipc").unwrap_or_else(|_| "ipc".into());
        Ok(format!("namespace {}", namespace.display()))
    }

    fn granularity(&self) -> usize {
        // SAFETY: the call takes only a number.
        usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(DevicePtr, MemoryHandle)> {
        self.health.check()?;
        self.memory.count(bytes, || {
            create(bytes).map_err(|cause| {
                format!("{cause}, where `kernel.shmmax`, `shmall` and `shmmni` limit shared memory")
            })
        })
    }

    unsafe fn free_shared(&self, memory: DevicePtr, bytes: usize) -> Result<()> {
        self.memory.discount(bytes);
        // SAFETY: the caller's promise.
        unsafe { self.close_shared(memory, bytes) }
    }

    unsafe fn open_shared(&self, handle: &MemoryHandle, bytes: usize) -> Result<DevicePtr> {
        self.health.check()?;
        let segment = bytemuck::pod_read_unaligned::<c_int>(&handle.0[..4]).to_le();
        let failed = |kind, cause: &dyn std::fmt::Display| {
            Error::new(kind, format!("cannot attach the exporter's shared memory: {cause}"))
        };
        let gone = || failed(ErrorKind::PeerLost, &"it is gone");
        let memory = attach(segment).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL | libc::EIDRM) => gone(),
            Some(libc::ENOMEM) => failed(ErrorKind::OutOfMemory, &cause),
            _ => failed(ErrorKind::Unavailable, &cause),
        })?;
        if describe(segment).ok() != Some((bytes, *handle)) {
            // SAFETY: nothing has seen the address.
            unsafe { detach(memory) };
            return Err(gone());
        }
        Ok(keep_from_children(memory, bytes))
    }

    unsafe fn close_shared(&self, memory: DevicePtr, _: usize) -> Result<()> {
        // A kernel that cannot be stopped may still use it.
        if !self.health.has_stragglers() {
            // SAFETY: the caller is done with it, and so is every kernel.
            unsafe { detach(memory) };
        }
        Ok(())
    }
}

/// An attached page, which starts with an event's two counts.
struct Page(DevicePtr);

impl AsRef<[AtomicU64; 2]> for Page {
    fn as_ref(&self) -> &[AtomicU64; 2] {
        // SAFETY: the page is attached until the drop, and every process treats it so.
        unsafe { &*self.0.as_ptr() }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: this was the attachment's only owner.
        unsafe { detach(self.0) };
    }
}

// SAFETY: only the recording stream raises the second count, in its order.
unsafe impl SharedEvents for Device {
    fn create_shared_event(&self) -> Result<(RawEvent, SharedEventHandle)> {
        let (page, handle) = create(self.granularity()).map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("cannot share an event: {cause}"))
        })?;
        Ok((Event::shared(Arc::new(Page(page))).into_raw(), SharedEventHandle(handle.0)))
    }

    unsafe fn open_shared_event(&self, handle: &SharedEventHandle) -> Result<RawEvent> {
        // SAFETY: the handle is that of another process's page.
        let page = unsafe { self.open_shared(&MemoryHandle(handle.0), self.granularity()) }?;
        Ok(Event::shared(Arc::new(Page(page))).into_raw())
    }
}
