//! The capability of exchanging data with other ranks.

use super::{DevicePtr, RawCommunicator, RawStream};
use crate::{DataType, Reduction, Result};

/// The size of the name under which a communicator's ranks meet.
pub const ID_BYTES: usize = 128;

/// A library in the manner of NCCL, with communicators that never block.
///
/// The server calls it from helper threads, inside [`Interop::enter`](super::Interop::enter) if there
/// is one, and never twice at once for one communicator. Order, deadlines and aborting are its job.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). Besides, work that cannot finish correctly must
/// stay on its stream until [`abort`](Self::abort), since the server takes its end for success.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait Collectives: Send + Sync {
    /// Loads the library, if that has not been done. The other methods do so too.
    fn load(&self) -> Result<()> {
        Ok(())
    }

    /// Makes a name for one communicator.
    fn create_id(&self) -> Result<[u8; ID_BYTES]>;

    /// Starts joining as `rank`, which is below `size`. That fits an `i32`.
    fn join(&self, id: &[u8; ID_BYTES], rank: usize, size: usize) -> Result<RawCommunicator>;

    /// Whether the last `join` or `enqueue` has taken effect. An error, which may come at any time,
    /// leaves only `abort`. Never blocks.
    unsafe fn is_ready(&self, communicator: RawCommunicator) -> Result<bool>;

    /// Starts queueing operations that proceed side by side, on a communicator that is ready. They
    /// are on the stream once it is ready again, and until then nothing else is queued there.
    ///
    /// No count is zero. What one operation writes, no other touches.
    unsafe fn enqueue(
        &self,
        communicator: RawCommunicator,
        stream: RawStream,
        group: &[Collective],
    ) -> Result<()>;

    /// Makes its queued work end without waiting for peers, and destroys it. May stall the device.
    unsafe fn abort(&self, communicator: RawCommunicator) -> Result<()>;

    /// Delivers what peers have yet to get, and destroys it. It is ready, and its work is done. May
    /// stall the device.
    unsafe fn destroy(&self, communicator: RawCommunicator) -> Result<()>;
}

/// What a [`Collective`] does. The numbers are ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exchange {
    /// Each rank gets the reduction of all ranks' elements.
    AllReduce(Reduction),
    /// Each rank gets all ranks' elements, in the order of the ranks.
    AllGather,
    /// Each rank gets its own part of the reduction.
    ReduceScatter(Reduction),
    /// Each rank gets this one's elements.
    Broadcast(usize),
    /// This rank gets the elements.
    Send(usize),
    /// The elements come from this rank.
    Receive(usize),
}

/// One operation of one rank.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Collective {
    /// What it does.
    pub exchange: Exchange,
    /// The type of the elements.
    pub data_type: DataType,
    /// The number of elements; for all-gather and reduce-scatter, in one rank's part.
    pub count: usize,
    /// The output. It is apart from the input, or in place as NCCL defines that.
    pub to: DevicePtr,
    /// The input.
    pub from: DevicePtr,
}

impl Collective {
    /// Puts the fields together.
    pub fn new(
        exchange: Exchange,
        data_type: DataType,
        count: usize,
        to: DevicePtr,
        from: DevicePtr,
    ) -> Self {
        Self { exchange, data_type, count, to, from }
    }

    /// The bytes that `rank` of `size` reads at `from`.
    pub fn bytes_read(&self, rank: usize, size: usize) -> usize {
        let parts = match self.exchange {
            Exchange::ReduceScatter(_) => size,
            Exchange::Broadcast(root) => usize::from(rank == root),
            Exchange::Receive(_) => 0,
            Exchange::AllReduce(_) | Exchange::AllGather | Exchange::Send(_) => 1,
        };
        parts * self.count * self.data_type.size()
    }

    /// The bytes that `rank` of `size` writes at `to`. A broadcast is always in place.
    pub fn bytes_written(&self, rank: usize, size: usize) -> usize {
        let parts = match self.exchange {
            Exchange::AllGather => size,
            Exchange::Broadcast(root) => usize::from(rank != root),
            Exchange::Send(_) => 0,
            Exchange::AllReduce(_) | Exchange::ReduceScatter(_) | Exchange::Receive(_) => 1,
        };
        parts * self.count * self.data_type.size()
    }
}
