//! The server, streams, fences and back-end interface of streamfence.
#![allow(dead_code)]

pub mod backend;
mod error;
mod info;
mod options;
mod process;

pub use error::{Backtrace, BoxError, Error, ErrorKind, Result};
pub use info::{Capabilities, DeviceInfo, Limits};
pub use options::{CompileOptions, LaunchConfig, StreamFlags, StreamOptions};
