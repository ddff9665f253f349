//! The handle to a device's server.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::cache::Cache;
use crate::backend::{ComputeBackend, clean_source};
use crate::driver::NativeModule;
use crate::server::{IdleJob, Server};
use crate::util::sync::lock;
use crate::{
    BatchEnds, CompileOptions, Config, DeviceInfo, Error, ErrorKind, MemoryHolder, MemoryStats,
    Module, Result, Stream, StreamOptions,
};

/// A device, and the server that issues its work. Clones share the server, and are equal.
///
/// Streams, buffers and kernels keep the server alive too. When the last of them goes, it finishes
/// its work in the background, frees everything and ends.
///
/// ```
/// let device = streamfence::open("auto")?;
/// let clone = device.clone();
/// let stream = std::thread::spawn(move || clone.stream()).join().unwrap()?;
/// assert_eq!(*stream.device(), device);
/// # Ok::<(), streamfence::BoxError>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Handle>);

crate::util::sync::thread_safe!(Device, Handle);

struct Handle {
    server: Arc<Server>,
    cache: Cache,
    /// What features keep with the device: at most one value of each type.
    extensions: std::sync::Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.server.driver.origin.is_here() {
            Arc::clone(&self.server).finish();
        }
    }
}

/// What a server has issued so far, and what it has yet to finish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStats {
    /// Kernels handed to the driver, except within a graph's native replay.
    pub launches: u64,
    /// Those of them that went in a batch.
    pub batched_launches: u64,
    /// Uploads, downloads, copies and fills that went in a batch.
    pub batched_transfers: u64,
    /// Native calls that were captured into a batch.
    pub batched_calls: u64,
    /// Those of them whose closure did not run, since a graph held [the same call](Stream::native_keyed).
    pub reused_calls: u64,
    /// Launches and transfers that were [overlapped](Config::overlap()), in batches and in graphs.
    pub overlapped: u64,
    /// Launches and transfers in batches that were [reordered](StreamOptions::reorder()) into branches.
    pub reordered: u64,
    /// Batches.
    pub batches: u64,
    /// Batches that the driver refused, and whose commands then went out alone.
    pub refused_batches: u64,
    /// Why batches ended.
    pub batch_ends: BatchEnds,
    /// Commands that are submitted and not yet issued, over all streams.
    pub queued: usize,
    /// Commands that are issued and not yet seen to be done, over all streams.
    pub in_flight: usize,
}

impl Device {
    /// Starts a server on a back end.
    pub fn new(backend: impl ComputeBackend, config: Config) -> Result<Self> {
        let server = Server::start(Box::new(backend), config)?;
        let cache = Cache::new(&server.config.cache);
        Ok(Self(Arc::new(Handle { server, cache, extensions: Default::default() })))
    }

    #[inline]
    pub(crate) fn server(&self) -> &Arc<Server> {
        &self.0.server
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// A feature's value of this type, which is made at first use.
    pub(crate) fn extension<E: Any + Default + Send + Sync>(&self) -> Arc<E> {
        let mut extensions = lock(&self.0.extensions);
        let known = extensions.iter().find_map(|known| Arc::clone(known).downcast().ok());
        known.unwrap_or_else(|| {
            let made = Arc::<E>::default();
            extensions.push(Arc::clone(&made) as _);
            made
        })
    }

    /// The device's name, limits and capabilities.
    #[inline]
    pub fn info(&self) -> &DeviceInfo {
        &self.server().info
    }

    /// Makes a stream with the default options.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::default())
    }

    /// Makes a stream. A device has at most 4,096.
    ///
    /// ```
    /// # use streamfence::StreamOptions;
    /// # let device = streamfence::open("auto")?;
    /// let most_urgent = *device.info().priorities.start();
    /// let stream = device.stream_with(StreamOptions::default().label("decode").priority(most_urgent))?;
    /// assert_eq!((stream.label(), stream.priority()), ("decode", most_urgent));
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn stream_with(&self, options: StreamOptions) -> Result<Stream> {
        let info = self.info();
        if !info.priorities.contains(&options.priority) {
            return Err(Error::invalid(format!(
                "priority {} is outside the range of {info}, which is {:?}",
                options.priority, info.priorities
            )));
        }
        self.server().open_lane(options).map(|lane| Stream::new(self, lane, None))
    }

    /// Compiles and loads CUDA C with the default options.
    pub fn compile(&self, source: &str) -> Result<Module> {
        self.compile_with(source, &CompileOptions::default())
    }

    /// Compiles and loads CUDA C, of at most 16 MiB, on the calling thread. None of it runs before
    /// a launch.
    ///
    /// The compiler's output is cached in memory and [on disk](Config::cache_dir). Each call still
    /// gives a module with its own `__device__` variables.
    ///
    /// A GPU's driver waits for running kernels when it loads a module, and stalls other launches
    /// meanwhile. Compile at start-up where you can.
    ///
    /// ```
    /// # use streamfence::{CompileOptions, ErrorKind};
    /// # let device = streamfence::open("auto")?;
    /// let source = r#"extern "C" __global__ void set(int* x) { *x = VALUE; }"#;
    /// let module = device.compile_with(source, &CompileOptions::default().define("VALUE", 7))?;
    /// assert_eq!(module.kernel("set")?.name(), "set");
    ///
    /// let error = device.compile(source).unwrap_err();
    /// assert!(error.kind() == ErrorKind::Compile && error.message().contains("VALUE"));
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn compile_with(&self, source: &str, options: &CompileOptions) -> Result<Module> {
        self.health()?;
        let (source, options) = crate::backend::resolve_includes(source, options)?;
        let (source, options) = clean_source(&source, &options)?;
        let (server, info) = (self.server(), self.info());
        for (is_asked, is_offered, task) in [
            (!options.include_dirs.is_empty(), info.capabilities.include_dirs, "search folders"),
            (
                !options.instances.is_empty(),
                info.capabilities.instantiation,
                "instantiate templates",
            ),
        ] {
            if is_asked && !is_offered {
                let message = format!("the compiler of {info} cannot {task}");
                return Err(Error::new(crate::ErrorKind::Unsupported, message));
            }
        }
        // SAFETY: the back end's own compiler made the image. One from disk has passed its
        // checksum, in a file that no other user can write.
        let load = |image: &[u8]| unsafe { self.load(image) };
        self.cache().with_image(&server.driver, source, &options, load)
    }

    /// Loads compiled code: PTX, a cubin or a fatbin on CUDA, and a code object on HIP. It can stall
    /// the device, like [`compile_with`](Self::compile_with).
    ///
    /// # Safety
    ///
    /// A binary image must be a compiler's unaltered output. Drivers trust the offsets in it.
    pub unsafe fn load(&self, image: &[u8]) -> Result<Module> {
        self.health()?;
        if image.is_empty() {
            return Err(Error::invalid("the module's image is empty"));
        }
        // SAFETY: passed on to the caller.
        let native = unsafe { NativeModule::from_image(&self.server().driver, image) }?;
        Ok(Module::new(self, native, Some(image)))
    }

    /// Loads a module from a value of a type that the back end knows, such as the CPU's kernels
    /// written in Rust, or CUDA's `ForeignModule`. Any other is [`ErrorKind::Unsupported`].
    pub fn load_object(&self, object: impl Any + Send + Sync) -> Result<Module> {
        self.health()?;
        let native = NativeModule::from_object(&self.server().driver, Box::new(object))?;
        Ok(Module::new(self, native, None))
    }

    /// The use of device and pinned memory. It reads as zero in a forked child.
    pub fn memory(&self) -> MemoryStats {
        let server = self.server();
        if !server.driver.origin.is_here() {
            return MemoryStats::default();
        }
        let (pinned_in_use, pinned_reserved) = server.staging.usage();
        MemoryStats { pinned_in_use, pinned_reserved, ..server.pool.stats() }
    }

    /// What holds the device's memory, by the line that allocated it, largest first. It is empty in a
    /// forked child.
    ///
    /// This looks at every buffer, and holds up allocations meanwhile. Call it when memory has run
    /// out, and [`memory`](Self::memory) to keep watch.
    ///
    /// ```
    /// # let device = streamfence::open("auto")?;
    /// # let stream = device.stream()?;
    /// let (_cache, line) = (stream.alloc::<u8>(1 << 20)?, line!());
    /// let holders = device.memory_holders();
    /// assert_eq!((holders[0].in_use, holders[0].location.unwrap().line()), (1 << 20, line));
    /// holders.iter().for_each(|holder| eprintln!("{holder}"));
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn memory_holders(&self) -> Vec<MemoryHolder> {
        let server = self.server();
        if !server.driver.origin.is_here() {
            return Vec::new();
        }
        server.pool.holders(|lane| lane.options.label.to_string())
    }

    /// The driver's figure for the device's free memory, in bytes.
    pub fn available_memory(&self) -> Result<usize> {
        self.server().driver.call(|backend| backend.available_memory())
    }

    /// Hands unused memory back to the driver, and what the streams' queues have grown to back to the
    /// host. It does not wait for work in flight.
    ///
    /// Unpinning stalls a GPU, so pinned memory is freed the next time that the device is idle.
    ///
    /// ```
    /// # let device = streamfence::open("auto")?;
    /// # let stream = device.stream()?;
    /// let buffer = stream.alloc::<u8>(1 << 20)?;
    /// assert_eq!(device.memory().in_use, 1 << 20);
    /// drop(buffer);
    /// device.trim()?;
    /// assert_eq!(device.memory().reserved, 0);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn trim(&self) -> Result<()> {
        let server = self.server();
        server.driver.check()?;
        server.pool.trim();
        server.unpin();
        server.trim_queues();
        server.trace_memory(&self.memory());
        server.driver.check()
    }

    /// What the server has issued so far, and how deep its queues are now.
    pub fn stats(&self) -> ServerStats {
        let counters = &self.server().counters;
        let batched_launches = counters.batched_launches.load(Relaxed);
        let (queued, in_flight) = self.server().depth();
        ServerStats {
            queued,
            in_flight,
            refused_batches: counters.refused_batches.load(Relaxed),
            launches: counters.lone_launches.load(Relaxed) + batched_launches,
            batched_launches,
            batched_transfers: counters.batched_transfers.load(Relaxed),
            batched_calls: counters.batched_calls.load(Relaxed),
            reused_calls: counters.reused_calls.load(Relaxed),
            overlapped: counters.overlapped.load(Relaxed),
            reordered: counters.reordered.load(Relaxed),
            batch_ends: counters.batch_ends(),
            batches: counters.batches.load(Relaxed),
        }
    }

    /// Whether the device takes work: [`ErrorKind::DeviceLost`] after a fault, and
    /// [`ErrorKind::Shutdown`] after a shutdown. One stream's failure does not show here.
    pub fn health(&self) -> Result<()> {
        self.server().health()
    }

    /// Refuses new work, waits for what has been submitted, and ends the server's threads.
    ///
    /// If that takes longer than `timeout`, unissued work is skipped, open fences fail with
    /// [`ErrorKind::Shutdown`], and this gives [`ErrorKind::Timeout`].
    ///
    /// ```
    /// # use streamfence::ErrorKind;
    /// # use std::time::Duration;
    /// # let device = streamfence::open("auto")?;
    /// # let stream = device.stream()?;
    /// let read = stream.download(&stream.upload(&[1, 2])?)?;
    /// device.shutdown(Duration::from_secs(30))?;
    /// assert_eq!(read.wait_sync()?, [1, 2]);
    /// assert_eq!(device.stream().unwrap_err().kind(), ErrorKind::Shutdown);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn shutdown(&self, timeout: Duration) -> Result<()> {
        let server = self.server();
        server.driver.origin.check()?;
        server.close(&Error::new(ErrorKind::Shutdown, "the device has been shut down"));
        if !server.wait_for_work(timeout) {
            let message =
                format!("the device's work did not finish within {timeout:?} of its shutdown");
            server.abort(&Error::new(ErrorKind::Shutdown, message.clone()));
            server.driver.check()?;
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        server.pool.trim();
        // Unpinning waits for the kernels of the context's other users, which the timeout cannot bound.
        server.when_idle(IdleJob::Unpin);
        server.driver.check()
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.server().id.hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.info())
    }
}
