//! A stand-in for AMD's libraries, so that the HIP back end can be tested with no AMD GPU.
//!
//! It exports the symbols of HIP, hiprtc, comgr and RCCL that the back end uses, and runs them on another
//! back end, asynchronously. `.ci/hip-stand-in` lays it out as a `ROCM_PATH`. It shows that our calls
//! are right by our reading of HIP, and nothing about AMD's hardware.
//!
//! It takes the harshest behaviour that any HIP has, or that HIP leaves undefined:
//!
//! - The current device is per thread, and every object must belong to it.
//! - A dead handle, a range outside its allocation, and host memory that is not pinned are refused.
//! - `hipEventSynchronize` holds the event's lock, and spins unless the event has timing and the
//!   blocking flag.
//! - `hipFree` and `hipHostFree` wait for every stream. A full pool gives success and null.
//! - A memory handle opens only in another process, on the same device. Closing waits for every stream.
//! - A graph runs out of memory after enough rewrites, and cannot be destroyed in flight.
//! - A rewrite with device memory full aborts the process. From 6.3, its block must fit the old kernel.
//! - While a stream captures, its earlier events cannot be waited for. From 6.2, querying or sleeping
//!   on one ruins the capture, as does waiting for the stream or, on any thread, for the device.
//! - During a capture in the global mode, only a relaxed thread may allocate, free or wait, and in 6.0
//!   none may wait. From 6.2 the attempt ruins the capture.
//! - A ruined stream refuses work until another capture has ended on it. One that ends with a loose
//!   branch is left capturing, and aborts the process when used.
//! - From 6.2, an event cannot be queried or slept on once its stream is destroyed.
//! - A collective's output must be open to every device with a rank in the process.
//! - An unknown architecture aborts the process.
//!
//! | variable | values |
//! |---|---|
//! | `HIP_STAND_IN_OVER` | `cpu` for two CPU devices (the default), `cuda` for two on GPU 0 |
//! | `HIP_STAND_IN_ROCM` | the version to behave as, 6.3 by default. Before 6.2 there are no pools. Later ones than 6.3 differ only in the number that they report. |
//! | `HIP_STAND_IN_FLAW` | a flaw for the back end to notice: `no-pools`, `broken-pools`, `ignored-rewrites`, `blocking-rewrites`, `blocking-destroys`, `stale-rewrites`, `no-graphs`, `no-peers`, `small-memory`, `late-peers` |
//!
//! Each exported function asks of its caller what AMD's does. Handles are numbers, never reused.
#![allow(non_snake_case, non_upper_case_globals)]

mod capture;
mod code_object;
mod device;
mod event;
mod executable;
mod graph;
mod inspection;
mod memory;
mod module;
mod rccl;
mod rtc;
mod runtime;
mod shared;
mod stream;
mod work;
