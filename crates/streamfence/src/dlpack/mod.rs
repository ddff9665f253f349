//! [DLPack](https://dmlc.github.io/dlpack/latest/): tensors that pass to and from PyTorch, JAX,
//! NumPy and others without a copy, on the CPU, CUDA and HIP.
//!
//! | Python's protocol | here |
//! |---|---|
//! | our `__dlpack_device__()` | [`device`] |
//! | our `__dlpack__(stream=s, max_version=v)` | [`Tensor::export`], or [`Tensor::export_legacy`] if `v` is absent or below 1 |
//! | their `__dlpack__(stream=…)` | [`stream_argument`], then [`Tensor::import`] or [`Tensor::import_legacy`] |
//! | `atexit` | [`stop_deleters`] |
//!
//! ```
//! use streamfence::dlpack::{self, DataType, Tensor};
//!
//! let (producer, consumer) = (streamfence::open("auto")?, streamfence::open("auto")?);
//! let (theirs, ours) = (producer.stream()?, consumer.stream()?);
//! let matrix = Tensor::new(&theirs.upload(&[1.0f32, 2.0, 3.0, 4.0])?, DataType::F32, &[2, 2])?;
//!
//! // SAFETY: the consumer's stream is the one that was named, and the import keeps it alive.
//! let shared = unsafe {
//!     let managed = matrix.export(&theirs, dlpack::stream_argument(&ours)?)?;
//!     Tensor::import(&ours, managed)?
//! };
//! assert_eq!(shared.shape(), [2, 2]);
//! assert_eq!(ours.download(&shared.buffer::<f32>()?)?.wait_sync()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), streamfence::Error>(())
//! ```
//!
//! A hand-over orders the work before it. From then on, neither side's work waits for the other's:
//! hand the tensor over again to take turns.

mod data_type;
mod deleters;
mod export;
mod import;
mod layout;
mod platform;
pub mod sys;
mod tensor;

pub use data_type::DataType;
pub use deleters::stop_deleters;
pub use platform::{device, stream_argument};
pub use tensor::Tensor;
