//! One suite that proves a back end, and the server above it, against streamfence's contracts.
//!
//! Call [`main`] from a test target with `harness = false`:
//!
//! ```no_run
//! # use streamfence_backend_cpu::CpuBackend as MyBackend;
//! fn main() -> std::process::ExitCode {
//!     streamfence_conformance::main(|| Ok(MyBackend::new()))
//! }
//! ```
//!
//! The calling process only supervises. It runs its own executable again as a worker, which takes
//! one test at a time and is replaced after a failure, a hang or a crash.
//!
//! [`Instrumented`] wraps a back end to inject faults and count its objects, in any test.

mod harness;
mod instrumented;
pub mod kernels;
mod suite;
mod support;

use std::ffi::OsString;
use std::process::ExitCode;

use streamfence_core::Result;
use streamfence_core::backend::ComputeBackend;

pub use instrumented::{Call, Instrumented, Object, Probe};

/// Runs the suite with the process's arguments, which are those of `cargo test` and nextest.
///
/// Each call of `factory` must give a new back end for the same device. Those of one process must
/// share their device addresses, and any of them must load an image that another compiled.
pub fn main<B: ComputeBackend>(
    factory: impl Fn() -> Result<B> + Send + Sync + 'static,
) -> ExitCode {
    main_with_args(std::env::args_os().skip(1), factory)
}

/// The names of the tests.
pub fn names() -> impl Iterator<Item = String> {
    suite::all().map(harness::Scenario::name)
}

/// As [`main`], for a program with a command line of its own. `args` has no program name.
///
/// Workers start with the program's original command line, so that must lead to this call again.
pub fn main_with_args<B: ComputeBackend>(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    factory: impl Fn() -> Result<B> + Send + Sync + 'static,
) -> ExitCode {
    let args = args.into_iter().map(Into::into).collect();
    harness::run(args, Box::new(move || Ok(Box::new(factory()?))))
}
