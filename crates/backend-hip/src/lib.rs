//! The HIP back end of streamfence, for AMD GPUs on Linux with ROCm 6.0 or later.
//!
//! **It has not run on AMD hardware.** `docs/backends.md` lists the evidence that there is.
//!
//! - **Nothing is linked.** HIP and hiprtc are loaded at run time, into one table of entry points
//!   with `cubecl-hip-sys`'s types. A missing library or symbol is an error.
//! - **The current device** of a thread, and its capture mode, are the same after each call as before it.
//! - **A sleeper has an event of its own**, since HIP locks an event while a thread waits for it.
//! - **What only hardware could clear is off** until it is [asked for](#optimisations).
//! - **Kernels keep CUDA's names**, through a prelude, on wavefronts of 32 and 64.
//!
//! ```
//! match streamfence_backend_hip::devices() {
//!     Ok(devices) => println!("{} AMD GPUs", devices.len()),
//!     Err(reason) => println!("no HIP here: {reason}"),
//! }
//! ```
//!
//! # Optimisations
//!
//! `STREAMFENCE_HIP_ENABLE` takes words with commas between. `batching` turns on chains, native graphs
//! and transfer kernels. `captures` turns on those and, before ROCm 6.4, stream capture. Both then
//! depend on a trial of chains, when a process first opens a device.
//!
#![doc = include_str!("calls.md")]

mod api;
mod backend;
mod capture;
mod chain;
mod choices;
mod collectives;
mod compile;
mod components;
mod device;
mod escort;
mod event;
mod graph;
mod image;
mod inspection;
mod interop;
mod memory;
mod module;
mod peers;
mod relaxed;
mod shared;
mod status;
mod stream;
mod strided;
mod timing;
mod trial;
mod wear;

pub use backend::HipBackend;
pub use compile::compile;
pub use components::components;
pub use device::devices;
