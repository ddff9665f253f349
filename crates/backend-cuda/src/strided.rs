//! Strided copies, through `cuMemcpy2DAsync`.

use std::ptr;

use cudarc::driver::sys::CUDA_MEMCPY2D;
use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use streamfence_core::Result;
use streamfence_core::backend::{Copy2d, RawStream, StridedCopies};

use crate::device::Context;

// SAFETY: this is the driver's call of the same meaning.
unsafe impl StridedCopies for Context {
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()> {
        let copy = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CU_MEMORYTYPE_DEVICE,
            srcHost: ptr::null(),
            srcDevice: copy.from.0,
            srcArray: ptr::null_mut(),
            srcPitch: copy.from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CU_MEMORYTYPE_DEVICE,
            dstHost: ptr::null_mut(),
            dstDevice: copy.to.0,
            dstArray: ptr::null_mut(),
            dstPitch: copy.to_pitch,
            WidthInBytes: copy.width,
            Height: copy.rows,
        };
        // SAFETY: the stream is live, and the rows stay valid until the copy has run.
        self.with(|api| unsafe { api.cuMemcpy2DAsync_v2(&copy, stream.as_ptr()) })
    }
}
