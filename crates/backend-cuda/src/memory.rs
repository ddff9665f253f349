//! Device and pinned memory.

use std::ffi::c_int;
use std::mem;
use std::ptr::NonNull;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
use cudarc::driver::sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
use cudarc::driver::sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
use cudarc::driver::sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
use cudarc::driver::sys::{
    CU_MEMHOSTALLOC_PORTABLE, CUdevice, CUmemAccessDesc, CUmemLocation, CUmemPoolProps,
    CUmemoryPool,
};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{DevicePtr, RawStream};
use streamfence_core::{ErrorKind, Result, StreamOptions};

use crate::api::Api;
use crate::device::Context;
use crate::status::{OUT_OF_MEMORY, Status};
use crate::stream;

/// Where device memory comes from.
#[derive(Debug)]
pub(crate) enum Heap {
    /// A pool that nobody else draws on, with a stream that never holds work, so that waiting for
    /// it waits for no kernel.
    Pool { pool: CUmemoryPool, side: RawStream },
    /// `cuMemAlloc`, whose `cuMemFree` waits for every running kernel.
    Plain,
}

// SAFETY: the driver lets any thread use a pool and a stream.
unsafe impl Send for Heap {}
// SAFETY: as above.
unsafe impl Sync for Heap {}

impl Heap {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        if !context.has(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? {
            return Ok(Self::Plain);
        }
        match context.with(|api| Self::pool(api, context.device)) {
            // Some virtual GPUs claim pools and then refuse one.
            Err(error) if error.kind() != ErrorKind::DeviceLost => Ok(Self::Plain),
            outcome => outcome,
        }
    }

    fn pool(api: &Api, device: CUdevice) -> Result<Self, Status> {
        // SAFETY: zero is the default of every property.
        unsafe {
            let mut properties: CUmemPoolProps = mem::zeroed();
            properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = location_of(device);
            let pool = written(|pool| api.cuMemPoolCreate(pool, &properties))?;
            let side = stream::create(api, &StreamOptions::default())
                .inspect_err(|_| _ = api.cuMemPoolDestroy(pool))?;
            Ok(Self::Pool { pool, side })
        }
    }

    /// Maps the pool's memory, present and future, into another device. The driver stages copies of
    /// memory that is not mapped.
    pub(crate) fn open_to(&self, api: &Api, peer: CUdevice) -> Result<(), Status> {
        let &Self::Pool { pool, .. } = self else { return Ok(()) };
        let access = CUmemAccessDesc {
            location: location_of(peer),
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the pool is live, and the list has one entry.
        unsafe { api.cuMemPoolSetAccess(pool, &access, 1) }
    }

    pub(crate) fn allocate(&self, api: &Api, bytes: usize) -> Result<DevicePtr, Status> {
        let &Self::Pool { pool, side } = self else {
            // SAFETY: the driver writes an address.
            return unsafe { written(|memory| api.cuMemAlloc_v2(memory, bytes)) }.map(DevicePtr);
        };
        let side = side.as_ptr();
        // SAFETY: the pool and the stream are live, and nothing has seen memory that is freed here.
        unsafe {
            // A request that fails may leave the pool holding what it had gathered so far.
            let memory = written(|memory| api.cuMemAllocFromPoolAsync(memory, bytes, pool, side))
                .inspect_err(|_| _ = api.cuMemPoolTrimTo(pool, 0))?;
            // Other streams may use the memory only once this one has reached the allocation.
            api.cuStreamSynchronize(side).inspect_err(|_| _ = api.cuMemFreeAsync(memory, side))?;
            Ok(DevicePtr(memory))
        }
    }

    /// # Safety
    ///
    /// The memory must be from [`allocate`](Self::allocate), and no longer in use.
    pub(crate) unsafe fn free(&self, api: &Api, memory: DevicePtr) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe {
            let &Self::Pool { pool, side } = self else { return api.cuMemFree_v2(memory.0) };
            api.cuMemFreeAsync(memory.0, side.as_ptr())?;
            // The pool lets go only of memory whose free the host has seen finish.
            api.cuStreamSynchronize(side.as_ptr())?;
            api.cuMemPoolTrimTo(pool, 0)
        }
    }

    /// # Safety
    ///
    /// The heap must not be used again.
    pub(crate) unsafe fn destroy(&self, api: &Api) -> Result<(), Status> {
        let &Self::Pool { pool, side } = self else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { api.cuStreamDestroy_v2(side.as_ptr()).and(api.cuMemPoolDestroy(pool)) }
    }
}

fn location_of(device: CUdevice) -> CUmemLocation {
    // SAFETY: a location is its type and an integer, whose field has different names in different
    // bindings.
    unsafe { mem::transmute::<[c_int; 2], _>([CU_MEM_LOCATION_TYPE_DEVICE as c_int, device]) }
}

pub(crate) fn available(api: &Api) -> Result<usize, Status> {
    // SAFETY: the driver writes two integers.
    unsafe { written(|free| api.cuMemGetInfo_v2(free, &mut 0)) }
}

pub(crate) fn allocate_pinned(api: &Api, bytes: usize) -> Result<NonNull<u8>, Status> {
    // SAFETY: the driver writes an address. Portable memory counts as pinned on every device.
    let memory = unsafe { written(|at| api.cuMemHostAlloc(at, bytes, CU_MEMHOSTALLOC_PORTABLE)) }?;
    NonNull::new(memory.cast()).ok_or(Status { call: "cuMemHostAlloc", code: OUT_OF_MEMORY })
}
