//! Device and pinned memory.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::{self, NonNull};

use cubecl_hip_sys::{
    hipHostMallocPortable, hipMemAccessDesc, hipMemAccessFlags_hipMemAccessFlagsProtReadWrite,
    hipMemAllocationType_hipMemAllocationTypePinned, hipMemLocation,
    hipMemLocationType_hipMemLocationTypeDevice, hipMemPool_t, hipMemPoolProps, hipStream_t,
};
use streamfence_core::StreamOptions;
use streamfence_core::backend::support::{too_large, written};
use streamfence_core::backend::{ALIGNMENT, DevicePtr};

use crate::api::Api;
use crate::device::Context;
use crate::status::{OUT_OF_MEMORY, Status};
use crate::stream;
use crate::wear::HEADROOM;

/// A pool of our own, with a stream that holds no work. `hipFree` would wait for every stream.
#[derive(Debug)]
pub(crate) struct Pool {
    handle: hipMemPool_t,
    side: hipStream_t,
}

// SAFETY: the runtime locks pools and streams itself.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// Pools are still in beta, so one is used only if a first allocation from it works.
    pub(crate) fn new(context: &Context) -> Option<Self> {
        if !context.has_pools {
            return None;
        }
        // Streams of one priority share a few hardware queues, where ours could sit behind a kernel.
        let urgent = StreamOptions::default().priority(*context.info.priorities.start());
        // SAFETY: zero is each property's default, and what is destroyed here was never shared.
        let pool = context.with(|api| unsafe {
            let mut properties: hipMemPoolProps = mem::zeroed();
            properties.allocType = hipMemAllocationType_hipMemAllocationTypePinned;
            properties.location.type_ = hipMemLocationType_hipMemLocationTypeDevice;
            properties.location.id = context.device;
            let handle = written(|pool| api.hipMemPoolCreate(pool, &properties))?;
            let side = stream::create(api, &urgent);
            let side = side.inspect_err(|_| _ = api.hipMemPoolDestroy(handle))?.as_ptr();
            let pool = Self { handle, side };
            let trial = pool.allocate(api, ALIGNMENT).and_then(|memory| pool.free(api, memory));
            trial.inspect_err(|_| _ = pool.destroy(api)).map(|()| pool)
        });
        pool.ok()
    }

    /// Maps the pool's memory, present and future, into another device.
    pub(crate) fn open_to(&self, api: &Api, peer: c_int) -> Result<(), Status> {
        let access = hipMemAccessDesc {
            location: hipMemLocation {
                type_: hipMemLocationType_hipMemLocationTypeDevice,
                id: peer,
            },
            flags: hipMemAccessFlags_hipMemAccessFlagsProtReadWrite,
        };
        // SAFETY: the pool is live, and the list has one entry.
        unsafe { api.hipMemPoolSetAccess(self.handle, &access, 1) }
    }

    pub(crate) fn allocate(&self, api: &Api, bytes: usize) -> Result<DevicePtr, Status> {
        // SAFETY: the pool and the stream are live, and memory that is freed here was never shared.
        unsafe {
            let memory = address("hipMallocFromPoolAsync", |at| {
                api.hipMallocFromPoolAsync(at, bytes, self.handle, self.side)
            })?;
            let memory = memory.as_ptr();
            (api.hipStreamSynchronize(self.side).map(|()| DevicePtr::from_ptr(memory)))
                .inspect_err(|_| _ = api.hipFreeAsync(memory, self.side))
        }
    }

    /// # Safety
    ///
    /// The memory must be from this pool, and no longer in use.
    pub(crate) unsafe fn free(&self, api: &Api, memory: DevicePtr) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe {
            api.hipFreeAsync(memory.as_ptr(), self.side)?;
            // Trimming skips memory until the stream has passed its free.
            api.hipStreamSynchronize(self.side)?;
            api.hipMemPoolTrimTo(self.handle, 0)
        }
    }

    /// # Safety
    ///
    /// The pool must not be used again.
    pub(crate) unsafe fn destroy(&self, api: &Api) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { api.hipStreamDestroy(self.side).and(api.hipMemPoolDestroy(self.handle)) }
    }
}

/// Some runtimes report a lack of memory as success with a null pointer.
fn address(
    call: &'static str,
    allocate: impl FnOnce(&mut *mut c_void) -> Result<(), Status>,
) -> Result<NonNull<c_void>, Status> {
    let mut memory = ptr::null_mut();
    allocate(&mut memory)?;
    NonNull::new(memory).ok_or(Status { call, code: OUT_OF_MEMORY })
}

pub(crate) fn allocate_plain(api: &Api, bytes: usize) -> Result<DevicePtr, Status> {
    // SAFETY: the runtime writes an address.
    let memory = address("hipMalloc", |at| unsafe { api.hipMalloc(at, bytes) })?;
    Ok(DevicePtr::from_ptr(memory.as_ptr()))
}

pub(crate) fn allocate_pinned(api: &Api, bytes: usize) -> Result<NonNull<u8>, Status> {
    // SAFETY: the runtime writes an address.
    address("hipHostMalloc", |at| unsafe { api.hipHostMalloc(at, bytes, hipHostMallocPortable) })
        .map(NonNull::cast)
}

pub(crate) fn available(api: &Api) -> Result<usize, Status> {
    // SAFETY: the runtime writes two integers.
    unsafe { written(|free| api.hipMemGetInfo(free, &mut 0)) }
}

/// Refuses more than the device has, and with batching, what would leave its rewrites too little.
pub(crate) fn check_room(context: &Context, bytes: usize) -> streamfence_core::Result<()> {
    let all = context.info.total_memory;
    if bytes > all {
        return Err(too_large(bytes, all).with_native_code(OUT_OF_MEMORY));
    }
    if context.info.capabilities.batching && context.with(available)? < bytes + HEADROOM {
        return Err(Status { call: "the check of free memory", code: OUT_OF_MEMORY }.into());
    }
    Ok(())
}
