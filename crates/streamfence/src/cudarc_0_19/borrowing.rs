//! `cudarc`'s memory as our buffers.
//!
//! Everything goes through the slice's own stream. Asking for the pointer makes that stream wait for
//! the slice's events, and dropping the guard records them there. With one stream, `cudarc` records
//! none, and that stream holds all the work.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};

use super::streams::{check_stream, dropper, fence_behind, wait};
use crate::{Buffer, Pod, Result, Stream};

/// Makes a buffer of a slice. Any stream of the device may use it, and follows `cudarc`'s work on
/// it; `stream` waits for that work. The slice is dropped once the buffer is, and our work is done.
#[track_caller]
pub fn adopt_slice<T: Pod>(stream: &Stream, mut slice: CudaSlice<T>) -> Result<Buffer<T>> {
    let (home, len) = (Arc::clone(slice.stream()), slice.len());
    check_stream(stream.device(), &home)?;
    let (address, _) = slice.device_ptr_mut(&home);
    // SAFETY: the callback owns the slice, so nothing else uses or frees the memory.
    unsafe { adopt(stream, &home, address, len, dropper(home.context(), slice)) }
}

/// Calls `work` with a slice or a view as a buffer to read. What it submits, on any stream of the
/// device, follows `cudarc`'s writes, and `cudarc`'s later writes follow it.
///
/// If that work has failed by the time it is issued, this waits for it to end, and gives the failure.
///
/// # Safety
///
/// `work` must not write the buffer. No clone or slice of it, nor a graph that uses it, may outlive
/// the call.
#[track_caller]
pub unsafe fn borrow<T: Pod, R>(
    stream: &Stream,
    view: &impl DevicePtr<T>,
    work: impl FnOnce(&Buffer<T>) -> Result<R>,
) -> Result<R> {
    let home = view.stream();
    check_stream(stream.device(), home)?;
    let (address, _record) = view.device_ptr(home);
    // SAFETY: the view is borrowed for the call, and the caller vouches for the rest.
    unsafe { borrow_memory(stream, home, address, view.len(), |buffer| work(buffer)) }
}

/// Like [`borrow`], for work that may write. It follows `cudarc`'s reads too, and they follow it.
///
/// # Safety
///
/// No clone or slice of the buffer, nor a graph that uses it, may outlive the call.
#[track_caller]
pub unsafe fn borrow_mut<T: Pod, R>(
    stream: &Stream,
    view: &mut impl DevicePtrMut<T>,
    work: impl FnOnce(&mut Buffer<T>) -> Result<R>,
) -> Result<R> {
    let (home, len) = (Arc::clone(view.stream()), view.len());
    check_stream(stream.device(), &home)?;
    let (address, _record) = view.device_ptr_mut(&home);
    // SAFETY: the view is borrowed for the call, and the caller vouches for the rest.
    unsafe { borrow_memory(stream, &home, address, len, work) }
}

/// # Safety
///
/// The memory is ours to use behind `home`'s work, until `release` runs.
#[track_caller]
unsafe fn adopt<T: Pod>(
    stream: &Stream,
    home: &CudaStream,
    address: u64,
    len: usize,
    release: impl FnOnce() + Send + 'static,
) -> Result<Buffer<T>> {
    // SAFETY: the caller's promise.
    let buffer = unsafe { stream.device().adopt_buffer(crate::DevicePtr(address), len, release) }?;
    fence_behind(stream.device(), home)?.wait_async(stream)?;
    stream.declare((buffer.overwrite(),))?;
    Ok(buffer)
}

/// When this returns or unwinds, our work on the memory is done, or `home` waits for it.
///
/// # Safety
///
/// The memory is ours to use behind `home`'s work, and `work` keeps no handle to it.
#[track_caller]
unsafe fn borrow_memory<T: Pod, R>(
    stream: &Stream,
    home: &CudaStream,
    address: u64,
    len: usize,
    work: impl FnOnce(&mut Buffer<T>) -> Result<R>,
) -> Result<R> {
    let (in_use, released) = mpsc::channel::<()>();
    // SAFETY: the caller's promise, and the waits below.
    let buffer = unsafe { adopt(stream, home, address, len, move || drop(in_use)) }?;
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut buffer.clone())));
    // As a write, so that it follows the reads on our other streams too.
    let returned = (stream.declare((buffer.read_write(),)))
        .and_then(|()| wait(stream.device(), home, &stream.fence()));
    if returned.is_err() {
        // A failed fence does not say that the device has let go of the memory, but this does.
        drop(buffer);
        let _ = released.recv();
    }
    let value = outcome.unwrap_or_else(|panic| resume_unwind(panic))?;
    returned.map(|()| value)
}
