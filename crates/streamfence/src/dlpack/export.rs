//! Giving a tensor to a consumer.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::Tensor;
use super::platform::{Platform, device};
use super::sys::{self, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor};
use crate::{Buffer, Error, ErrorKind, Result, Stream, StreamHandle};

/// The first version with 8-bit floats. Ours always has strides, as later ones require.
const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 1 };

/// What an exported tensor holds until its deleter runs.
struct Loan {
    bytes: Buffer<u8>,
    consumer: Option<StreamHandle>,
    /// The shape, and then the strides.
    axes: Vec<i64>,
}

impl Tensor {
    /// Hands the tensor to a consumer, whose stream is given as `__dlpack__` received it.
    ///
    /// The hand-over is work on `stream`, and follows the tensor's uses on any stream. On a GPU,
    /// this blocks until all that has been issued, and makes the consumer's stream wait for it
    /// (none, for -1). On the CPU it blocks until that is done. A failure of the stream or of the
    /// bytes is returned.
    ///
    /// The deleter may run on any thread, and does not block. Consumers call it with their kernels
    /// still queued, so the memory is kept until their stream has finished what it then holds.
    ///
    /// # Safety
    ///
    /// `consumer`, if it is a handle, must be a stream of the device's primary context. Now and when
    /// the deleter runs, it must be alive and not capturing. If that cannot be promised, pass -1 and
    /// use [`Fence::wait_foreign`](crate::Fence::wait_foreign); the consumer must then finish its
    /// work before it calls the deleter.
    #[track_caller]
    pub unsafe fn export(
        &self,
        stream: &Stream,
        consumer: Option<i64>,
    ) -> Result<NonNull<DLManagedTensorVersioned>> {
        unsafe extern "C" fn delete(managed: *mut DLManagedTensorVersioned) {
            // SAFETY: the consumer gives back, once, the box that was made below.
            unsafe { end_loan(Box::from_raw(managed).manager_ctx) }
        }
        // SAFETY: passed on to the caller.
        let (dl_tensor, manager_ctx) = unsafe { self.lend(stream, consumer) }?;
        Ok(NonNull::from(Box::leak(Box::new(DLManagedTensorVersioned {
            version: VERSION,
            manager_ctx,
            deleter: Some(delete),
            flags: if self.is_read_only { sys::FLAG_READ_ONLY } else { 0 },
            dl_tensor,
        }))))
    }

    /// Like [`export`](Self::export), for a consumer older than version 1. That has no way to say
    /// that a tensor is read-only, so such a one is refused.
    ///
    /// # Safety
    ///
    /// As for [`export`](Self::export).
    #[track_caller]
    pub unsafe fn export_legacy(
        &self,
        stream: &Stream,
        consumer: Option<i64>,
    ) -> Result<NonNull<DLManagedTensor>> {
        unsafe extern "C" fn delete(managed: *mut DLManagedTensor) {
            // SAFETY: the consumer gives back, once, the box that was made below.
            unsafe { end_loan(Box::from_raw(managed).manager_ctx) }
        }
        if self.is_read_only {
            let message = "a read-only tensor needs DLPack 1.0 or later; export a copy instead";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: passed on to the caller.
        let (dl_tensor, manager_ctx) = unsafe { self.lend(stream, consumer) }?;
        let managed = DLManagedTensor { dl_tensor, manager_ctx, deleter: Some(delete) };
        Ok(NonNull::from(Box::leak(Box::new(managed))))
    }

    /// Orders the consumer behind our work. Gives the view, and the boxed [`Loan`] that backs it.
    #[track_caller]
    unsafe fn lend(
        &self,
        stream: &Stream,
        consumer: Option<i64>,
    ) -> Result<(DLTensor, *mut c_void)> {
        let (ours, bytes) = (stream.device(), self.bytes.clone());
        let (platform, device) = (Platform::of(ours.info())?, device(ours)?);
        let (consumer, size) = (platform.find_stream(consumer)?, self.data_type.size()?);
        match self.is_read_only {
            true => stream.declare((&bytes,))?,
            false => stream.declare((bytes.read_write(),))?,
        }
        match consumer {
            // SAFETY: the caller vouches for the stream.
            Some(consumer) => unsafe { stream.fence().wait_foreign(ours, consumer) }?,
            None if platform == Platform::Host => stream.synchronize()?,
            None => drop(stream.fence().event(ours)?),
        }

        let first = bytes.address().as_ptr::<u8>().wrapping_add(self.offset() * size);
        // Not every consumer reads `byte_offset`, so the pointer has it all.
        let data = if bytes.is_empty() { ptr::null_mut() } else { first.cast() };
        let lengths = self.shape().iter().map(|&len| len as i64);
        let mut axes: Vec<_> = lengths.chain(self.strides().iter().map(|&s| s as i64)).collect();
        let (shape, ndim) = (axes.as_mut_ptr(), self.shape().len());
        let view = DLTensor {
            data,
            device,
            ndim: ndim as i32,
            dtype: self.data_type,
            shape,
            strides: shape.wrapping_add(ndim),
            byte_offset: 0,
        };
        Ok((view, Box::into_raw(Box::new(Loan { bytes, consumer, axes })).cast()))
    }
}

/// # Safety
///
/// `loan` came from [`Tensor::lend`], and this is its last use.
unsafe fn end_loan(loan: *mut c_void) {
    // SAFETY: the caller's promise.
    let Loan { bytes, consumer, axes } = *unsafe { Box::from_raw(loan.cast::<Loan>()) };
    drop(axes);
    let Some(consumer) = consumer else { return };
    // SAFETY: whoever exported the tensor vouched for the stream until now.
    match unsafe { bytes.device().fence_behind(consumer) } {
        Ok(done) => done.on_complete(move |_| drop(bytes)),
        Err(error) if error.kind() == ErrorKind::DeviceLost => {}
        // Nothing can say when the consumer is done, so the memory is never reused.
        Err(_) => std::mem::forget(bytes),
    }
}
