//! The ways to do the work. What a contender leaves at its default, it sits out.

pub mod driver;
pub(crate) mod driver_memory;
pub(crate) mod server;
pub(crate) mod settings;

use std::fmt;
use std::pin::Pin;

use anyhow::Result;
use streamfence::{Device, DeviceInfo};

use crate::workload::Step;

/// The name of streamfence with its default settings, which goals are about.
pub const OURS: &str = "streamfence";
/// The name of streamfence without batching.
pub const UNBATCHED: &str = "batching off";
/// The name of streamfence where library calls have no keys, so that each is captured anew.
pub const UNKEYED: &str = "no keys";
/// The name of the baseline.
pub const DRIVER: &str = "driver";
/// The name of the driver replaying a graph that it captured.
pub const CAPTURED: &str = "captured graph";
/// The name of the peer that pours launches into chain graphs by hand.
pub const CHAINS: &str = "hand-poured chains";
/// The name of the peer cubecl.
pub const CUBECL: &str = "cubecl";

/// A contender that has not been started.
#[derive(Clone, Copy, Debug)]
pub struct Entrant {
    /// Its name in reports.
    pub name: &'static str,
    /// The only back end whose devices it runs on, if there is one.
    pub backend: Option<&'static str>,
    /// Starts it on a device.
    pub open: fn(&DeviceInfo) -> Result<Box<dyn Contender>>,
}

/// The suite's own entrants, and then these.
pub(crate) fn with_peers(peers: &[Entrant]) -> Vec<Entrant> {
    [&server::ENTRANTS[..], &[driver::ENTRANT], peers].concat()
}

/// The error of a contender that sits a scenario out, with the reason. It is no failure.
#[derive(Debug)]
pub struct Skip(pub &'static str);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for Skip {}

/// Sits a scenario out.
pub fn skip<T>(reason: &'static str) -> Result<T> {
    Err(Skip(reason).into())
}

const LACKING: &str = "it has no such operation";

/// A way to use one device.
pub trait Contender: Send + Sync {
    /// A new stream, whose number is zero.
    fn lane(&self) -> Result<Box<dyn Lane>>;

    /// Its server, if it is streamfence.
    fn server(&self) -> Option<&Device> {
        None
    }

    /// A stream to allocate on.
    fn allocator(&self) -> Result<Allocator> {
        skip(LACKING)
    }

    /// A stream, with a device buffer and host memory of this size.
    fn transfers(&self, _host: Host, _bytes: usize) -> Result<Box<dyn Transfers>> {
        skip(LACKING)
    }
}

/// The end of a lane's work so far.
pub type Finished = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// A stream, and the one number that its kernels work on.
pub trait Lane: Send {
    /// Queues one launch.
    fn launch(&mut self, step: Step) -> Result<()>;
    /// Blocks until the work so far is done.
    fn wait(&mut self) -> Result<()>;
    /// Gives the number, after the work so far.
    fn read(&mut self) -> Result<u32>;

    /// Queues launches that are all known.
    fn launch_all(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.launch(*step))
    }

    /// Like `wait`, for an executor.
    fn finished(&mut self) -> Result<Finished> {
        skip(LACKING)
    }

    /// Keeps a fence behind the work so far. Slots are first used in order, from 0.
    fn set_fence(&mut self, _slot: usize) -> Result<()> {
        skip(LACKING)
    }

    /// Waits for the fence in a slot.
    fn wait_fence(&mut self, _slot: usize) -> Result<()> {
        skip(LACKING)
    }

    /// Passes the number to the other of two streams, with no wait on the host.
    fn switch_stream(&mut self) -> Result<()> {
        skip(LACKING)
    }

    /// Makes a graph of the steps, ready for `replay`.
    fn record(&mut self, _steps: &[Step]) -> Result<()> {
        skip(LACKING)
    }

    /// Queues the graph.
    fn replay(&mut self) -> Result<()> {
        skip(LACKING)
    }
}

/// Does [`churn`] with these sizes and this many live buffers, and waits until that is done.
pub type Allocator = Box<dyn FnMut(&[usize], usize) -> Result<()>>;

/// Allocates each size in turn, and drops each buffer after `live` more allocations.
pub fn churn<B>(
    sizes: &[usize],
    live: usize,
    mut allocate: impl FnMut(usize) -> Result<B>,
) -> Result<()> {
    if live == 0 {
        return sizes
            .iter()
            .try_for_each(|size| allocate(*size).map(|b| _ = std::hint::black_box(&b)));
    }
    let mut buffers: Vec<Option<B>> = (0..live).map(|_| None).collect();
    for (size, slot) in sizes.iter().zip((0..live).cycle()) {
        buffers[slot] = Some(allocate(*size)?);
    }
    Ok(())
}

/// A kind of host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    /// Page-locked, which the device reaches directly.
    Pinned,
    /// An ordinary slice.
    Pageable,
}

/// Host memory and a device buffer of one size. Copies return when the bytes have arrived.
pub trait Transfers {
    /// The host memory.
    fn host(&mut self) -> &mut [u8];
    /// Copies it to the device.
    fn upload(&mut self) -> Result<()>;
    /// Copies it back.
    fn download(&mut self) -> Result<()>;
}
