//! The CUDA back end of streamfence.
//!
//! - **Nothing is linked.** The driver and NVRTC are loaded at run time, into one table of entry
//!   points with `cudarc`'s types. A missing library or symbol is an error. Any CUDA 12.0 driver
//!   will do, and only compiling needs NVRTC.
//! - **The primary context** is shared with the CUDA runtime and every other library in the process.
//!   Each call leaves the thread's current context as it found it.
//! - **Memory** comes from a private stream-ordered pool, since `cuMemFree` stalls the whole device.
//! - **Kernels are loaded eagerly**, since a lazy load would stall the first launch.
//!
//! ```
//! match streamfence_backend_cuda::devices() {
//!     Ok(devices) => devices.iter().for_each(|device| println!("{device}")),
//!     Err(reason) => println!("no CUDA here: {reason}"),
//! }
//! ```

mod api;
mod attributes;
mod backend;
mod capture;
mod chain;
mod collectives;
mod compile;
mod components;
mod contents;
mod device;
mod event;
mod graph;
mod image;
mod inspection;
mod interop;
mod memory;
mod module;
mod node;
mod peers;
mod printing;
mod ptx;
mod second_form;
mod shared;
mod status;
mod stream;
mod strided;
mod tensor_map;
mod timing;
mod toolkit;
mod transfers;
mod variables;

pub use backend::CudaBackend;
pub use compile::compile;
pub use components::components;
pub use device::devices;
pub use module::ForeignModule;
pub use tensor_map::{Promotion, Swizzle, TensorLayout, TensorMap};
