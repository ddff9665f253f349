//! The interface between the server and a driver.
//!
//! A back end is thin and mechanical: each method is about one driver call. Checks, ordering,
//! pooling and batching are written once, above it.

mod boxed;
mod captures;
mod chains;
mod collectives;
pub(crate) mod element;
mod fingerprint;
mod graphs;
mod handles;
mod includes;
mod inspection;
mod interop;
mod launch;
mod overlap;
mod peers;
mod shared;
mod source;
mod strided;
pub mod support;
mod timing;
mod transfers;

use std::any::Any;
use std::ptr::NonNull;

pub use captures::{Captures, Rewritable};
pub use chains::Chains;
pub use collectives::{Collective, Collectives, Exchange, ID_BYTES};
pub use fingerprint::Fingerprint;
pub use graphs::{GraphNode, Graphs, Work};
pub use handles::{
    DevicePtr, EventHandle, KernelHandle, RawCapture, RawChain, RawCommunicator, RawEvent,
    RawGraph, RawKernel, RawModule, RawStamp, RawStream, StreamHandle,
};
pub use includes::resolve_includes;
pub use inspection::{Inspection, Occupancy};
pub use interop::Interop;
pub use launch::OwnedLaunch;
pub use launch::{KernelInfo, Launch, PackedArgs};
pub use overlap::SecondForm;
pub use peers::Peers;
pub use shared::{MemoryHandle, SharedEventHandle, SharedEvents, SharedMemory};
pub use source::clean_source;
pub use strided::{Copy2d, StridedCopies};
pub use timing::Timing;
pub use transfers::{Transfer, TransferKernels};

use crate::{CompileOptions, DeviceInfo, Error, ErrorKind, Result, StreamOptions};

/// Device and pinned allocations start at a multiple of this many bytes.
pub const ALIGNMENT: usize = 256;

/// How the server will wait for an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// Only by [`query_event`](ComputeBackend::query_event). The cheapest to record.
    Polled,
    /// Also by [`synchronize_event`](ComputeBackend::synchronize_event).
    Sleepable,
}

/// What [`fill`](ComputeBackend::fill) repeats. The wider values are in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// One byte.
    U8(u8),
    /// Two bytes.
    U16(u16),
    /// Four bytes.
    U32(u32),
}

impl Pattern {
    /// The pattern of 1, 2 or 4 bytes.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        match *bytes {
            [a] => Self::U8(a),
            [a, b] => Self::U16(u16::from_ne_bytes([a, b])),
            _ => Self::U32(bytemuck::pod_read_unaligned(bytes)),
        }
    }

    /// The pattern's bits, with zeros above them.
    pub const fn value(self) -> u32 {
        match self {
            Self::U8(value) => value as u32,
            Self::U16(value) => value as u32,
            Self::U32(value) => value,
        }
    }

    /// The pattern's size in bytes.
    pub const fn width(self) -> usize {
        match self {
            Self::U8(_) => 1,
            Self::U16(_) => 2,
            Self::U32(_) => 4,
        }
    }
}

/// One device, as its driver offers it.
///
/// **Threads.** Any thread may call any method, and must find its own current context or device
/// unchanged afterwards. One thread at a time queues work on a given stream.
///
/// **Blocking.** Methods that take a stream queue their work and return. They must not wait for
/// the device while the stream has at most 128 calls queued with an event behind each, and the
/// device at most 40 sleepable events. Work on one stream runs in order, and does not keep other
/// streams from running.
///
/// **Failure.** A method that fails has queued nothing. [`ErrorKind::DeviceLost`] means that the
/// device has stopped for good and touches no memory any more; event queries and waits must then
/// report it too. A panic is caught, and the server gives the device up.
///
/// **Ownership.** The server destroys each object once, after its last use has finished, and before
/// it drops the back end. It does so on a lost device too.
///
/// # Safety
///
/// The server's memory safety rests on the above, and on each method doing what it says. Above
/// all, an event must not read as complete before the work ahead of it is.
///
/// Callers of the unsafe methods pass only live handles of this back end, and memory that stays
/// valid until the queued work has run. Sizes and grids are never zero, and launches are within the
/// limits of the device and the kernel.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait ComputeBackend: Send + Sync + 'static {
    /// Describes the device.
    fn info(&self) -> DeviceInfo;

    /// Tells the back end that the calling thread serves this device alone until it ends, so the
    /// context may stay current on it.
    fn attach_thread(&self) {}

    /// Makes a stream. The priority is within the device's range.
    fn create_stream(&self, options: &StreamOptions) -> Result<RawStream>;

    /// Blocks until the stream is empty.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()>;

    /// Destroys an empty stream.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()>;

    /// Makes an event.
    fn create_event(&self, kind: EventKind) -> Result<RawEvent>;

    /// Points the event at the stream's present end. Earlier waits keep their meaning.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    /// Whether the work ahead of a recorded event has finished. Never blocks.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool>;

    /// Sleeps until a recorded [`EventKind::Sleepable`] event is complete. Meanwhile, other threads
    /// may query the event and make streams wait for it, and those calls must not block.
    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()>;

    /// Makes the stream's later work wait for a recorded event. The event may be recorded again or
    /// destroyed as soon as it is complete.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()>;

    /// Destroys an event.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()>;

    /// Allocates initialised device memory that any stream may use at once. Should not wait for
    /// running kernels. Too little memory is [`ErrorKind::OutOfMemory`].
    fn allocate(&self, bytes: usize) -> Result<DevicePtr>;

    /// Hands a whole allocation back to the system. Should not wait for running kernels.
    unsafe fn free(&self, memory: DevicePtr, bytes: usize) -> Result<()>;

    /// Announces that the server will use memory that someone else allocated. It may overlap memory
    /// that is known already.
    unsafe fn adopt_memory(&self, memory: DevicePtr, bytes: usize) -> Result<()> {
        let _ = (memory, bytes);
        Ok(())
    }

    /// Undoes one [`adopt_memory`](Self::adopt_memory), after the last use has finished.
    unsafe fn disown_memory(&self, memory: DevicePtr, bytes: usize) -> Result<()> {
        let _ = (memory, bytes);
        Ok(())
    }

    /// The driver's figure for the device's free memory, in bytes.
    fn available_memory(&self) -> Result<usize>;

    /// Allocates initialised host memory that the device can copy to and from asynchronously.
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>>;

    /// Frees a whole pinned allocation. May stall the device.
    unsafe fn free_pinned(&self, memory: NonNull<u8>, bytes: usize) -> Result<()>;

    /// Queues a copy from pinned memory to the device.
    unsafe fn upload(
        &self,
        stream: RawStream,
        to: DevicePtr,
        from: NonNull<u8>,
        bytes: usize,
    ) -> Result<()>;

    /// Queues a copy from the device to pinned memory.
    unsafe fn download(
        &self,
        stream: RawStream,
        to: NonNull<u8>,
        from: DevicePtr,
        bytes: usize,
    ) -> Result<()>;

    /// Queues a copy between two ranges of device memory that do not overlap.
    unsafe fn copy(
        &self,
        stream: RawStream,
        to: DevicePtr,
        from: DevicePtr,
        bytes: usize,
    ) -> Result<()>;

    /// Copies of many rows in one call, if the driver has them. Without, each row is a copy.
    fn strided_copies(&self) -> Option<&dyn StridedCopies> {
        None
    }

    /// Direct copies to and from the driver's other devices. Without, they pass through the host.
    fn peers(&self) -> Option<&dyn Peers> {
        None
    }

    /// Queues `count` repeats of a pattern, at an address that is a multiple of its width.
    unsafe fn fill(
        &self,
        stream: RawStream,
        to: DevicePtr,
        pattern: Pattern,
        count: usize,
    ) -> Result<()>;

    /// Compiles CUDA C into an image for [`load_module`](Self::load_module). A rejected source is
    /// [`ErrorKind::Compile`], with the compiler's log.
    ///
    /// No text holds a NUL or a byte-order mark, macro names are identifiers, and header names are
    /// distinct relative paths without `..`. There are include folders, which are absolute, and
    /// instances only if the device's [`Capabilities`](crate::Capabilities) say so. The instances'
    /// symbols go into the image with [`support::append_instances`].
    fn compile(&self, source: &str, options: &CompileOptions) -> Result<Vec<u8>>;

    /// Identifies all that decides the output of [`compile`](Self::compile) besides its arguments:
    /// the compiler's build, the target, the prelude, the back end's flags and the environment. If
    /// one of `options` may read a file, the result must be [untracked](Fingerprint::untracked).
    ///
    /// It is called for every compile, cached or not. Without it, images are cached only in memory,
    /// and only if they have no [`option`](CompileOptions::option).
    fn fingerprint(&self, options: &CompileOptions) -> Option<Fingerprint> {
        let _ = options;
        None
    }

    /// Loads an image and runs none of its code. May stall the device, so that no launch has to.
    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule>;

    /// Loads a module from a value of a type that the back end knows, such as a Rust kernel.
    fn load_object(&self, object: Box<dyn Any + Send + Sync>) -> Result<RawModule> {
        drop(object);
        let message = format!("{} cannot run host code as a kernel", self.info());
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// Finds a kernel and readies it for any launch within its limits. The handle lives as long as
    /// the module. An unknown name is [`ErrorKind::InvalidArgument`].
    unsafe fn find_kernel(&self, module: RawModule, name: &str) -> Result<KernelInfo>;

    /// A module's kernels and variables, and a kernel's occupancy, if the driver tells them.
    fn inspection(&self) -> Option<&dyn Inspection> {
        None
    }

    /// Unloads a module. May stall the device.
    unsafe fn unload_module(&self, module: RawModule) -> Result<()>;

    /// Queues a kernel. The arguments are copied before the call returns.
    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()>;

    /// Native graphs, if the driver has them. Without, a replay issues its steps one by one.
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// The device's clock, if it can be read. Without, there are no timers, and a trace has only the
    /// host's times.
    fn timing(&self) -> Option<&dyn Timing> {
        None
    }

    /// The driver's own streams and events, if other libraries can share them.
    fn interop(&self) -> Option<&dyn Interop> {
        None
    }

    /// Memory that other processes can map, if the driver has it.
    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        None
    }

    /// Events that other processes can query, if the driver has them.
    fn shared_events(&self) -> Option<&dyn SharedEvents> {
        None
    }

    /// Exchanging data with other ranks, if there is a library for that.
    fn collectives(&self) -> Option<&dyn Collectives> {
        None
    }

    /// Rewritable chain graphs, if the driver has them. Without, every launch goes out alone.
    fn chains(&self) -> Option<&dyn Chains> {
        None
    }

    /// Kernels that do small transfers within a batch. Without, a transfer ends the batch.
    fn transfer_kernels(&self) -> Option<&dyn TransferKernels> {
        None
    }

    /// Stream capture, if the driver has it. Without, a batched native call is a plain one.
    fn captures(&self) -> Option<&dyn Captures> {
        None
    }
}
