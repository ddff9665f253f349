//! A thin safe cover over the back-end trait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{slice, thread};

use bytemuck::Pod;
use streamfence_backend_cpu::{CpuBackend, RustKernel, compile};
use streamfence_core::backend::{
    ComputeBackend, DevicePtr, EventKind, KernelInfo, Launch, PackedArgs, RawEvent, RawKernel,
    RawModule, RawStream,
};
use streamfence_core::{CompileOptions, Error, LaunchConfig, Result, StreamOptions};

pub const ONE_THREAD: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);

pub fn line(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig::new([blocks, 1, 1], [threads, 1, 1])
}

macro_rules! args {
    ($($value:expr),*) => {{
        #[allow(unused_mut)]
        let mut args = streamfence_core::backend::PackedArgs::new();
        $(args.push(bytemuck::bytes_of(&$value));)*
        args
    }};
}

/// Waits for a condition, and fails the test if it does not come.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "still waiting after a minute");
        thread::sleep(Duration::from_micros(200));
    }
}

#[track_caller]
pub fn assert_says(error: &Error, words: &[&str]) {
    for word in words {
        assert!(error.message().contains(word), "`{word}` is not in: {error}");
    }
}

/// Holds a stream, and its thread, until opened.
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::Release);
    }
}

/// Handles are destroyed with the process. Memory is passed as its address.
pub struct Rig {
    pub backend: CpuBackend,
    pub stream: RawStream,
}

impl Rig {
    pub fn new() -> Self {
        Self::with_threads(3)
    }

    pub fn with_threads(threads: usize) -> Self {
        let backend = CpuBackend::with_threads(threads);
        Self { stream: backend.create_stream(&StreamOptions::default()).unwrap(), backend }
    }

    pub fn new_stream(&self) -> RawStream {
        self.backend.create_stream(&StreamOptions::default()).unwrap()
    }

    pub fn load(&self, image: &[u8]) -> Result<RawModule> {
        // SAFETY: loading runs nothing.
        unsafe { self.backend.load_module(image) }
    }

    pub fn module(&self, source: &str) -> RawModule {
        self.load(&compile(source, &CompileOptions::default()).unwrap()).unwrap()
    }

    pub fn find(&self, module: RawModule, name: &str) -> Result<KernelInfo> {
        // SAFETY: the module is loaded.
        unsafe { self.backend.find_kernel(module, name) }
    }

    /// The kernel `k` of the source.
    pub fn kernel(&self, source: &str) -> RawKernel {
        self.find(self.module(source), "k").unwrap().handle
    }

    /// Loads a kernel whose name is `k`.
    pub fn rust(&self, kernel: RustKernel) -> RawKernel {
        self.find(self.backend.load_object(Box::new(kernel)).unwrap(), "k").unwrap().handle
    }

    pub fn zeros<T>(&self, len: usize) -> u64 {
        self.backend.allocate(len * size_of::<T>()).unwrap().0
    }

    pub fn buffer<T: Pod>(&self, data: &[T]) -> u64 {
        let address = self.zeros::<T>(data.len());
        // SAFETY: the allocation is new, and as long as the data.
        unsafe { DevicePtr(address).as_ptr::<T>().copy_from(data.as_ptr(), data.len()) };
        address
    }

    pub fn read<T: Pod>(&self, address: u64, len: usize) -> Vec<T> {
        // SAFETY: the tests read only their own buffers, and not while those are being written.
        unsafe { slice::from_raw_parts(DevicePtr(address).as_ptr(), len) }.to_vec()
    }

    pub fn launch(
        &self,
        stream: RawStream,
        kernel: RawKernel,
        config: LaunchConfig,
        args: PackedArgs,
    ) -> Result<()> {
        // SAFETY: each test passes what its kernel takes.
        unsafe { self.backend.launch(stream, Launch::new(kernel, config, &args)) }
    }

    pub fn run(&self, kernel: RawKernel, config: LaunchConfig, args: PackedArgs) -> Result<()> {
        self.launch(self.stream, kernel, config, args)?;
        self.finish(self.stream)
    }

    /// Runs `k(T* out)`, with an element for each thread.
    pub fn output<T: Pod>(&self, source: &str, config: LaunchConfig) -> Vec<T> {
        let len = config.grid.iter().chain(&config.block).product::<u32>() as usize;
        let out = self.zeros::<T>(len);
        self.run(self.kernel(source), config, args![out]).unwrap();
        self.read(out, len)
    }

    pub fn gate(&self, stream: RawStream) -> Gate {
        let open = Arc::new(AtomicBool::new(false));
        let gate = Gate(Arc::clone(&open));
        let kernel = self.rust(RustKernel::new("k", move |block, ()| {
            eventually(|| open.load(Ordering::Acquire) || block.is_stopped());
        }));
        self.launch(stream, kernel, ONE_THREAD, args![]).unwrap();
        gate
    }

    pub fn record(&self, stream: RawStream) -> Result<RawEvent> {
        let event = self.backend.create_event(EventKind::Sleepable)?;
        // SAFETY: both handles are live.
        unsafe { self.backend.record_event(event, stream) }.map(|()| event)
    }

    pub fn query(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is live.
        unsafe { self.backend.query_event(event) }
    }

    pub fn wait(&self, stream: RawStream, event: RawEvent) {
        // SAFETY: both handles are live.
        unsafe { self.backend.wait_event(stream, event) }.unwrap();
    }

    /// Waits for a stream, with a watchdog.
    pub fn finish(&self, stream: RawStream) -> Result<()> {
        let event = self.record(stream)?;
        eventually(|| self.query(event).unwrap_or(true));
        self.query(event).map(drop)
    }
}
