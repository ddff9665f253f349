//! Strided copies, through `hipMemcpy2DAsync`.

use cubecl_hip_sys::hipMemcpyKind_hipMemcpyDeviceToDevice as ON_DEVICE;
use streamfence_core::Result;
use streamfence_core::backend::{Copy2d, RawStream, StridedCopies};

use crate::device::Context;

// SAFETY: this is the runtime's call of the same meaning.
unsafe impl StridedCopies for Context {
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()> {
        let Copy2d { to, to_pitch, from, from_pitch, width, rows, .. } = copy;
        let (to, from, stream) = (to.as_ptr(), from.as_ptr(), stream.as_ptr());
        // SAFETY: the stream is live, and the rows stay valid until the copy has run.
        self.with(|api| unsafe {
            api.hipMemcpy2DAsync(to, to_pitch, from, from_pitch, width, rows, ON_DEVICE, stream)
        })
    }
}
