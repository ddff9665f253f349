//! Taking a tensor from a producer.

use std::ptr::NonNull;
use std::slice;

use super::Tensor;
use super::deleters::Owner;
use super::layout::Layout;
use super::platform::{Platform, device};
use super::sys::{self, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor};
use crate::{DevicePtr, Error, ErrorKind, Result, Stream, invalid};

impl Tensor {
    /// Takes a producer's tensor over, also if this fails. Any stream of the device may then use its
    /// buffer, and follows whatever the producer has made `stream` wait for.
    ///
    /// The deleter runs on a helper thread, once the last handle has gone and our work on the memory
    /// is done. `stream` is kept until then. After an error it runs within this call, or soon after.
    /// Under Python, see [`stop_deleters`](super::stop_deleters).
    ///
    /// # Safety
    ///
    /// - `managed` must be a tensor that nobody has consumed, and describe its memory truly.
    /// - The producer must have been given this stream's [`stream_argument`](super::stream_argument),
    ///   or have finished its work.
    /// - If the tensor [is read-only](Self::is_read_only), nothing may write its buffer.
    /// - The caller orders any later use by the producer, and by other imports of the same memory.
    #[track_caller]
    pub unsafe fn import(
        stream: &Stream,
        managed: NonNull<DLManagedTensorVersioned>,
    ) -> Result<Self> {
        let raw = managed.as_ptr();
        // SAFETY: every version begins with these fields.
        let (DLPackVersion { major, minor }, deleter) = unsafe { ((*raw).version, (*raw).deleter) };
        let owner = Owner { managed, deleter };
        if major != 1 {
            let message =
                format!("the tensor is of DLPack {major}.{minor}; ask for `max_version` 1");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: version 1 has this layout, and the caller vouches for the rest.
        unsafe { Self::adopt(stream, (*raw).dl_tensor, (*raw).flags, owner) }
    }

    /// Like [`import`](Self::import), from a producer older than version 1.
    ///
    /// # Safety
    ///
    /// As for [`import`](Self::import).
    #[track_caller]
    pub unsafe fn import_legacy(
        stream: &Stream,
        managed: NonNull<DLManagedTensor>,
    ) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            let DLManagedTensor { dl_tensor, deleter, .. } = managed.read();
            Self::adopt(stream, dl_tensor, 0, Owner { managed, deleter })
        }
    }

    #[track_caller]
    unsafe fn adopt(
        stream: &Stream,
        view: DLTensor,
        flags: u64,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        let (ours, info) = (stream.device(), stream.device().info());
        let platform = Platform::of(info)?;
        if !platform.reaches(info.index, view.device) {
            return Err(invalid(format!(
                "the tensor is on {:?}, and the stream on {info}, which is {:?}; move the tensor, \
                 or use a stream of its device",
                view.device,
                device(ours)?
            )));
        }
        if view.dtype.bits < 8 && flags & sys::FLAG_SUBBYTE_PADDED != 0 {
            let message = "the tensor's values are padded to a byte each; pass it as bytes";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the caller vouches for the view.
        let layout = unsafe { layout_of(&view) }?;
        let (address, len) = extent(&view, &layout)?;
        // The producer was told of the stream, and may use it in its deleter.
        let held = (owner, stream.clone());
        // SAFETY: the memory is the producer's to share, and stays until `owner` is dropped.
        let bytes = unsafe { ours.adopt_buffer::<u8>(address, len, move || drop(held)) }?;
        if platform != Platform::Host {
            stream.declare((bytes.overwrite(),))?;
        }
        let is_read_only = flags & sys::FLAG_READ_ONLY != 0;
        Ok(Self { bytes, data_type: view.dtype, layout, is_read_only })
    }
}

/// # Safety
///
/// The shape and the strides are each null, or have `ndim` values.
unsafe fn layout_of(view: &DLTensor) -> Result<Layout> {
    let ndim = usize::try_from(view.ndim).ok().filter(|&ndim| ndim == 0 || !view.shape.is_null());
    let ndim = ndim.ok_or_else(|| {
        invalid(format!("the tensor has {} axes, and its shape is at {:?}", view.ndim, view.shape))
    })?;
    let read = |values: *mut i64| {
        // SAFETY: the caller's promise.
        (ndim > 0 && !values.is_null()).then(|| unsafe { slice::from_raw_parts(values, ndim) })
    };
    let shape = convert(read(view.shape).unwrap_or_default(), "shape")?;
    let strides = read(view.strides).map(|strides| convert(strides, "strides")).transpose()?;
    Layout::new(&shape, strides.as_deref())
}

fn convert<T: TryFrom<i64>>(values: &[i64], what: &str) -> Result<Vec<T>> {
    let converted: Option<_> = values.iter().map(|&value| value.try_into().ok()).collect();
    converted.ok_or_else(|| invalid(format!("a tensor cannot have {what} {values:?}")))
}

/// The lowest address that the tensor reaches, and the bytes from there to its highest.
fn extent(view: &DLTensor, layout: &Layout) -> Result<(DevicePtr, usize)> {
    let size = view.dtype.size()?;
    if layout.reach.is_empty() {
        return Ok((DevicePtr(0), 0));
    }
    let extent = || {
        let len = layout.reach.len().checked_mul(size)?;
        let data = DevicePtr::from_ptr(NonNull::new(view.data)?.as_ptr()).0;
        let below = layout.reach.start.unsigned_abs() * size;
        Some((DevicePtr(data.checked_add(view.byte_offset)?.checked_sub(below as u64)?), len))
    };
    extent().ok_or_else(|| {
        invalid(format!(
            "elements {:?} of {size} bytes, from {:?} plus {}, are not a range of memory",
            layout.reach, view.data, view.byte_offset
        ))
    })
}
