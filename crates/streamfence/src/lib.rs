//! A GPU compute server. Any thread or task submits work, each device's server issues it in order,
//! and a [`Fence`] says when it is done or why it failed. One program runs on CUDA, HIP and the CPU.
//!
//! ```
//! use streamfence::LaunchConfig;
//!
//! const SOURCE: &str = r#"
//! extern "C" __global__ void saxpy(float a, const float* x, float* y, unsigned n) {
//!     unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
//!     if (i < n) y[i] += a * x[i];
//! }"#;
//!
//! let device = streamfence::open("auto")?;
//! let stream = device.stream()?;
//! let saxpy = device.compile(SOURCE)?.kernel("saxpy")?;
//!
//! let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
//! let mut y = stream.upload(&[10.0f32, 20.0, 30.0])?;
//! // SAFETY: the arguments match the kernel, which stays within 3 elements.
//! unsafe { stream.launch(&saxpy, LaunchConfig::linear(3), (2.0f32, &x, &mut y, 3u32))? };
//! assert_eq!(stream.download(&y)?.wait_sync()?, [12.0, 24.0, 36.0]);
//! # Ok::<(), streamfence::Error>(())
//! ```
//!
//! - A [`Device`] makes [`Stream`]s and compiles [`Kernel`]s. All are cheap handles for any thread,
//!   and the same types on every back end.
//! - Submitting does not wait for the work. The server sees each stream's queue, and sends launches,
//!   small transfers and [library calls](Stream::native_keyed) to the driver in batches.
//! - A [`Buffer`] orders its own uses across streams.
//! - A [`Fence`] can be blocked on, polled, awaited on any executor, or waited for by a stream.
//!   Every fence resolves.
//!
//! The features `cpu`, `cuda` and `hip`, all on by default, select the back ends. None links a GPU
//! library or needs a toolkit to build.
//!
//! To mix with other code, see [`Stream::native`], [`Device::adopt_buffer`] and [`dlpack`]. The
//! features `cudarc-0_19` and `cubecl-0_11` each add a module for that crate's types.

#[cfg(feature = "cubecl-0_11")]
pub mod cubecl_0_11;
#[cfg(feature = "cudarc-0_19")]
pub mod cudarc_0_19;
mod discovery;
pub mod dlpack;
#[cfg(doctest)]
mod misuse;
#[cfg(doctest)]
mod nesting;

pub use bytemuck::{self, Pod};
pub use discovery::{backend, devices, open, open_with};
pub use half;
#[cfg(feature = "cpu")]
pub use streamfence_backend_cpu as cpu;
#[cfg(feature = "cuda")]
pub use streamfence_backend_cuda as cuda;
#[cfg(feature = "hip")]
pub use streamfence_backend_hip as hip;
pub use streamfence_core::*;

fn invalid(message: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
