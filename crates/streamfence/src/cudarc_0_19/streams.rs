//! Streams, and the order between them.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
use cudarc::driver::{CudaContext, CudaStream, result};

use super::{check_context, refused};
use crate::{Device, Fence, Result, Stream, StreamHandle, StreamOptions, invalid};

const LEGACY: StreamHandle = StreamHandle(1);
const PER_THREAD: StreamHandle = StreamHandle(2);

/// Makes a stream of ours that issues its work on `cudarc`'s, and keeps that alive. See
/// [`Device::adopt_stream`].
///
/// # Safety
///
/// The stream must not be captured while ours lives or has work.
pub unsafe fn adopt_stream(device: &Device, stream: &Arc<CudaStream>) -> Result<Stream> {
    check_stream(device, stream)?;
    let release = dropper(stream.context(), Arc::clone(stream));
    // SAFETY: the stream is of the primary context, and `release` keeps it.
    unsafe { device.adopt_stream(handle(stream), StreamOptions::default(), release) }
}

/// Our stream as one of `cudarc`'s, once the work submitted so far has been issued. See
/// [`Stream::handle`].
///
/// # Safety
///
/// The result, and the slices made on it, must go before the last clone of `stream` and before a
/// shutdown. It must not be captured. `cudarc` does not count it when deciding whether to track
/// events, so the caller orders it against the context's default stream.
pub unsafe fn share_stream(stream: &Stream, context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
    check_context(stream.device(), context)?;
    // SAFETY: the handle is of that context, and the caller keeps it alive.
    Ok(unsafe { context.wrap_borrowed_stream(stream.handle()?.as_ptr()) })
}

/// A fence behind the work that `cudarc`'s stream holds now.
pub fn fence_behind(device: &Device, stream: &CudaStream) -> Result<Fence> {
    let stream = for_events(device, stream)?;
    // SAFETY: the stream is borrowed, of the primary context, and not capturing.
    unsafe { device.fence_behind(stream) }
}

/// Makes `cudarc`'s stream wait for a fence. See [`Fence::wait_foreign`].
pub fn wait(device: &Device, stream: &CudaStream, fence: &Fence) -> Result<()> {
    let stream = for_events(device, stream)?;
    // SAFETY: the stream is borrowed, and of the primary context.
    unsafe { fence.wait_foreign(device, stream) }
}

fn handle(stream: &CudaStream) -> StreamHandle {
    StreamHandle::from_ptr(stream.cu_stream())
}

/// The server refuses the per-thread default stream, but that takes turns with the legacy one.
fn for_events(device: &Device, stream: &CudaStream) -> Result<StreamHandle> {
    check_stream(device, stream)?;
    Ok(if handle(stream) == PER_THREAD { LEGACY } else { handle(stream) })
}

pub(super) fn check_stream(device: &Device, stream: &CudaStream) -> Result<()> {
    device.health()?;
    check_context(device, stream.context())?;
    if stream.capture_status().map_err(refused)? != CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(invalid("cudarc's stream is capturing a graph; end the capture first"));
    }
    Ok(())
}

/// Drops one of `cudarc`'s objects on a helper thread. A slice frees its memory in whatever context
/// is current, and a helper has none.
pub(super) fn dropper<T: Send>(
    context: &Arc<CudaContext>,
    object: T,
) -> impl FnOnce() + Send + use<T> {
    let context = Arc::clone(context);
    move || {
        // SAFETY: the context is retained.
        context.record_err(unsafe { result::ctx::set_current(context.cu_ctx()) });
        drop((object, context));
        // SAFETY: null leaves the thread with no context, as it was.
        let _ = unsafe { result::ctx::set_current(ptr::null_mut()) };
    }
}
