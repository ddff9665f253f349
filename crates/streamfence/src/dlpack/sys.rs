//! The structures of [`dlpack.h`](https://dmlc.github.io/dlpack/latest/c_api.html), whose layout
//! is fixed for version 1.

use std::ffi::c_void;

use super::DataType;

/// `kDLCPU`
pub const CPU: i32 = 1;
/// `kDLCUDA`
pub const CUDA: i32 = 2;
/// `kDLCUDAHost`: pinned host memory.
pub const CUDA_HOST: i32 = 3;
/// `kDLROCM`
pub const ROCM: i32 = 10;
/// `kDLROCMHost`: pinned host memory.
pub const ROCM_HOST: i32 = 11;
/// `kDLCUDAManaged`: memory that any CUDA device can use.
pub const CUDA_MANAGED: i32 = 13;

/// The flag of a tensor that the consumer must not write.
pub const FLAG_READ_ONLY: u64 = 1;
/// The flag of a tensor whose values of less than a byte each take a whole one.
pub const FLAG_SUBBYTE_PADDED: u64 = 1 << 2;

/// The version of a tensor's producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLPackVersion {
    /// Changes with the layout.
    pub major: u32,
    /// Changes when device types or data types are added.
    pub minor: u32,
}

/// Where a tensor's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct DLDevice {
    /// [`CPU`], [`CUDA`], [`ROCM`] and so on.
    pub device_type: i32,
    /// The device's number.
    pub device_id: i32,
}

/// A view of memory, which owns nothing.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DLTensor {
    /// An address on the device, or null if there are no elements.
    pub data: *mut c_void,
    /// Where the memory is.
    pub device: DLDevice,
    /// The number of axes.
    pub ndim: i32,
    /// The type of each element.
    pub dtype: DataType,
    /// The length of each axis.
    pub shape: *mut i64,
    /// Each axis's step in elements. Older producers give null for row-major order.
    pub strides: *mut i64,
    /// From `data` to the first element.
    pub byte_offset: u64,
}

/// A tensor and its owner, as before version 1. Its Python capsule is named `dltensor`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensor {
    /// The view.
    pub dl_tensor: DLTensor,
    /// For the producer's own use.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, to give the tensor back. It frees this structure too.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// A tensor and its owner. Its Python capsule is named `dltensor_versioned`.
#[derive(Debug)]
#[repr(C)]
pub struct DLManagedTensorVersioned {
    /// With another major version, only the deleter may be used.
    pub version: DLPackVersion,
    /// For the producer's own use.
    pub manager_ctx: *mut c_void,
    /// What the consumer calls, once, to give the tensor back. It frees this structure too.
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    /// [`FLAG_READ_ONLY`] and others.
    pub flags: u64,
    /// The view.
    pub dl_tensor: DLTensor,
}
