//! The server, streams, fences and back-end interface of streamfence.
//!
//! Programs depend on the `streamfence` crate, which re-exports this one and finds devices. Depend
//! on this one to write a [`backend`].
//!
//! All policy is here, and no vendor:
//!
//! - Submitting only checks a command and queues it. A server thread talks to the driver, and since
//!   it sees the queue, it can pour many launches into one call.
//! - No server thread blocks on the device or runs a closure of the user's, so one stream's wait is
//!   never another's.
//! - Buffers remember their unfinished uses. That one record orders streams and decides when memory
//!   is reused.
//! - A failure travels with the stream, the bytes and the fences that it touches, and nowhere else.

pub mod backend;

mod args;
mod buffer;
mod cache;
mod collective;
mod config;
mod device;
mod error;
mod exit;
mod fence;
mod forecast;
mod graph;
mod helpers;
mod info;
mod interop;
mod ipc;
mod loan;
mod memory;
#[cfg(streamfence_loom)]
mod models;
mod module;
mod native;
mod options;
mod pending;
mod pinned;
mod prefetch;
mod process;
mod report;
mod server;
mod spin;
mod stream;
mod sync;
mod timing;
mod trace;

pub use args::{Args, BufferArg, KernelArg, KernelArgs};
pub use backend::{ComputeBackend, DevicePtr, EventHandle, StreamHandle};
pub use buffer::Buffer;
pub use cache::CacheStats;
pub use collective::{
    Communicator, CommunicatorId, CommunicatorOptions, DataType, Element, Group, Reduction,
    Rendezvous,
};
pub use config::{Config, WaitPolicy};
pub use device::{Device, ServerStats};
pub use error::{Backtrace, BoxError, Error, ErrorKind, Result};
pub use fence::{Fence, FenceFuture, Signal};
pub use graph::{Graph, Node, Recording};
pub use info::{Capabilities, DeviceInfo, Limits};
pub use interop::{NativeCall, SharedEvent};
pub use ipc::{Export, ExportHandle};
pub use memory::MemoryStats;
pub use module::{Kernel, Module};
pub use options::{CompileOptions, LaunchConfig, StreamFlags, StreamOptions};
pub use pending::{Pending, PendingFuture};
pub use pinned::Pinned;
pub use stream::{Allocation, Backlog, Rows, Stream};
pub use timing::{TimedFence, Timer};
pub use trace::{Trace, TraceOptions, TraceRange, Tracer};
