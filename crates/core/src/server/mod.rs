//! The server of one device.
//!
//! A command passes through these folders in order:
//!
//! 1. [`queue`] gives it room and a number, and orders it behind other streams' uses of its buffers.
//! 2. [`issue`] collects it, on a server thread or on one that waits. [`plan`] says whether it goes
//!    in a batch. If not, its own file in [`commands`] hands it to the driver.
//! 3. [`flight`] records an event behind it and, once that is complete, resolves its fences.

pub(crate) mod commands;
mod flight;
mod idle;
mod issue;
pub(crate) mod journal;
mod modules;
mod overlap;
mod plan;
mod queue;
mod registry;
mod stats;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use idle::{IdleJob, Leaving};
pub use issue::NativeCall;
pub(crate) use issue::{Call, CallKey, Closure, Kernels, Queue, Snapshot, Step, StepKind};
pub(crate) use modules::Loaded;
pub(crate) use plan::{MOST_NODES, Touch, branches, indices};
pub(crate) use queue::{Declared, Lane, LaneExtension, Slot, no_handles};
pub use stats::BatchEnds;

use crate::backend::ComputeBackend;
use crate::driver::{Driver, NativeStream, Timestamps};
use crate::fence::{FenceSource, Kin};
use crate::memory::{Pool, Staging};
use crate::util::helpers::{self, Retainer};
use crate::util::spin::Spin;
use crate::util::sync::unique_id;
use crate::util::{config, exit, report};
use crate::{Config, DeviceInfo, Error, ErrorKind, Fence, MemoryStats, Result, StreamOptions};
use flight::{Traffic, Watch};
use idle::{IdleJobs, Leavers};
use issue::{Serializer, Workers};
use journal::Journal;
use modules::Modules;
use overlap::SecondForms;
use registry::{Registered, Registry};
use stats::Counters;

/// The parts that a device's streams share. Each has its own state and locks.
pub(crate) struct Server {
    // What never changes.
    pub(crate) id: u64,
    pub(crate) kin: Kin,
    pub(crate) info: DeviceInfo,
    pub(crate) config: Config,
    /// Asking the system reads files, so it is done once.
    cores: usize,
    pub(crate) driver: Arc<Driver>,

    // What the device holds.
    pub(crate) pool: Pool<Lane>,
    pub(crate) staging: Arc<Staging>,
    pub(crate) modules: Modules,
    second_forms: Arc<SecondForms>,
    idle_jobs: IdleJobs<IdleJob>,
    leavers: Leavers,

    // Streams and threads.
    registry: Registry<Lane>,
    workers: Arc<Workers>,
    traffic: Arc<Traffic>,
    pub(crate) watch: Arc<Watch>,
    /// Resolves when the server has closed and the device is done with every stream.
    pub(crate) drained: Fence,

    // Looking on.
    pub(crate) counters: Counters,
    pub(crate) journal: Journal,
    timestamps: Arc<Timestamps>,
    serializer: Serializer,

    /// Last, since dropping the rest makes jobs for helpers.
    _standby: Option<Retainer>,
}

/// The back end's own description, with the capabilities that its methods show.
fn describe(backend: &dyn ComputeBackend) -> DeviceInfo {
    let mut info = backend.info();
    info.capabilities.batching = backend.chains().is_some();
    info.capabilities.graphs = backend.graphs().is_some();
    info.capabilities.timing = backend.timing().is_some();
    info.capabilities.interop = backend.interop().is_some();
    info.capabilities.shared_memory = backend.shared_memory().is_some();
    info.capabilities.shared_events = backend.shared_events().is_some();
    info.capabilities.capture =
        backend.captures().is_some() && info.capabilities.graphs && info.capabilities.interop;
    info
}

impl Server {
    pub(crate) fn start(backend: Box<dyn ComputeBackend>, mut config: Config) -> Result<Arc<Self>> {
        config.check()?;
        let standby = helpers::retain_standby().map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot start a thread: {error}"))
        })?;
        let driver = Arc::new(Driver::new(backend));
        let info = driver.call(|backend| Ok(describe(backend)))?;
        config.batching &= info.capabilities.batching && !config.debug;
        config.overlap &= info.capabilities.overlap && !config.debug;
        exit::watch_driver(&info.backend);
        let size = if info.total_memory == 0 { usize::MAX } else { info.total_memory };
        let (id, limit) = (unique_id(), config.memory_limit.min(size));
        let kin = match info.capabilities.interop {
            true => Kin::Driver(BuildHasherDefault::<DefaultHasher>::new().hash_one(&info.backend)),
            false => Kin::Server(id),
        };
        let server = Arc::new(Self {
            id,
            kin,
            cores: config::cores(),
            pool: Pool::new(Arc::clone(&driver), limit),
            staging: Staging::new(&driver),
            modules: Modules::default(),
            second_forms: Arc::default(),
            idle_jobs: idle::jobs_for(limit),
            leavers: Leavers::default(),
            registry: Registry::new(),
            workers: Workers::start(&driver, &config)?,
            traffic: Traffic::new(),
            watch: Arc::default(),
            drained: Fence::on_host(),
            counters: Counters::default(),
            journal: Journal::new(),
            timestamps: Timestamps::new(&driver),
            serializer: Serializer::default(),
            info,
            config,
            driver,
            _standby: standby,
        });
        let weak = Arc::downgrade(&server);
        server.driver.on_loss(move |error| {
            if let Some(server) = weak.upgrade() {
                report::device_lost(&server.info, &error);
                server.abort(&error);
            }
        });
        report::device_opened(&server.info, server.config.debug);
        Ok(server)
    }

    /// Whether the server takes new work.
    #[inline]
    pub(crate) fn health(&self) -> Result<()> {
        self.driver.check()?;
        self.registry.check()
    }

    #[inline]
    pub(crate) fn has_batched_transfers(&self) -> bool {
        self.counters.batched_transfers.load(std::sync::atomic::Ordering::Relaxed) > 0
    }

    pub(crate) fn open_lane(self: &Arc<Self>, options: StreamOptions) -> Result<Arc<Lane>> {
        self.health()?;
        let stream = NativeStream::new(&self.driver, &options)?;
        self.add_lane(options, stream)
    }

    pub(crate) fn add_lane(
        self: &Arc<Self>,
        options: StreamOptions,
        stream: NativeStream,
    ) -> Result<Arc<Lane>> {
        let handle = stream.handle()?;
        self.registry.add(|| {
            let lane = Lane::new(self, options, stream, handle);
            (lane.id, lane)
        })
    }

    /// An open fence that this server will issue, and that stands at no place of the application's.
    pub(crate) fn new_fence(&self) -> Fence {
        Fence::new(
            FenceSource::Other,
            Some(self.kin),
            Spin::for_waiter(self.config.wait_policy, self.cores),
        )
    }

    /// Refuses new work, and ends each stream when it has finished.
    pub(crate) fn close(&self, reason: &Error) {
        self.refuse(reason).iter().for_each(|lane| lane.close(reason));
    }

    /// Returns whether a closed server's work finished in time. Tidying up is not work, so a
    /// timeout of zero succeeds on an idle device.
    pub(crate) fn wait_for_work(&self, timeout: Duration) -> bool {
        self.drained.wait_timeout(timeout).is_ok() || self.registry.is_idle()
    }

    /// Refuses new work, drops what has not been issued, and fails every open fence.
    pub(crate) fn abort(&self, reason: &Error) {
        let lanes = self.refuse(reason);
        // Every stream first, so that whoever hears of it from one finds the others the same.
        let fences: Vec<Fence> = lanes.iter().flat_map(|lane| lane.abort(reason)).collect();
        fences.iter().for_each(|fence| fence.resolve(Err(reason.clone())));
    }

    /// Frees everything once the work is done. No handle is left.
    pub(crate) fn finish(self: Arc<Self>) {
        self.close(&no_handles());
        self.drained.clone().on_complete(move |_| {
            if self.config.overlap {
                self.when_idle(IdleJob::UnloadSecondForms);
            }
            self.idle_jobs.hurry();
            self.staging.trim();
            self.pool.clear();
        });
    }

    /// Hands back the memory that the streams' queues have grown to.
    pub(crate) fn trim_queues(&self) {
        self.registry.lanes().iter().for_each(Lane::trim);
    }

    /// The commands that are queued, and those in flight. A forked child has none.
    pub(crate) fn depth(&self) -> (usize, usize) {
        let lanes = if self.driver.origin.is_here() { self.registry.lanes() } else { Vec::new() };
        lanes.iter().fold((0, 0), |sum, lane| (sum.0 + lane.queued(), sum.1 + lane.in_flight()))
    }

    /// Call this, with no lock held, when the pool's figures have changed.
    #[inline]
    pub(crate) fn trace_memory(&self, &MemoryStats { in_use, reserved, .. }: &MemoryStats) {
        if self.journal.is_on() {
            self.journal.note(journal::Event::Memory { at: self.journal.now(), in_use, reserved });
        }
    }

    fn refuse(&self, reason: &Error) -> Vec<Arc<Lane>> {
        let report = || {
            if self.driver.check().is_ok() {
                report::device_shut_down(&self.info);
            }
        };
        self.end_if(self.registry.refuse(reason, report));
        self.registry.lanes()
    }

    /// Forgets a stream whose native objects are gone.
    fn forget(&self, lane: &Lane) {
        lane.errands.close();
        self.pool.note_end_of_stream();
        self.end_if(self.registry.remove(lane.id));
        if !self.registry.has_lanes() {
            self.pool.poison.lender.call_in_all();
        }
    }

    fn end_if(&self, has_drained: bool) {
        if has_drained {
            self.workers.stop();
            self.drained.resolve(Ok(()));
        }
    }
}

impl Registered for Lane {
    fn is_empty(&self) -> bool {
        self.is_empty()
    }

    fn is_finished(&self) -> bool {
        self.is_finished()
    }

    fn write_off(&self) {
        self.write_off();
    }
}
