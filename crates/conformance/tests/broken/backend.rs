//! The CPU back end, with one thing wrong.

use std::collections::HashSet;
use std::ptr::NonNull;
use std::sync::Mutex;

use streamfence_backend_cpu::CpuBackend;
use streamfence_core::backend::{
    Chains, ComputeBackend, DevicePtr, EventKind, KernelInfo, Launch, Pattern, RawChain, RawEvent,
    RawModule, RawStream,
};
use streamfence_core::{CompileOptions, DeviceInfo, Result, StreamOptions};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    None,
    /// An event straight behind a kernel reads as complete at once.
    EarlyEvent,
    DroppedWait,
    /// A chain's first two nodes change places.
    SwappedLaunches,
    IgnoredRewrite,
    /// A device fault reads as success.
    LostError,
    /// Long fills stop one element short.
    ShortFill,
    Hang,
    Crash,
    /// Not a flaw, but a reason to skip.
    NoChains,
}

impl Flaw {
    pub const ALL: [Self; 10] = [
        Self::None,
        Self::EarlyEvent,
        Self::DroppedWait,
        Self::SwappedLaunches,
        Self::IgnoredRewrite,
        Self::LostError,
        Self::ShortFill,
        Self::Hang,
        Self::Crash,
        Self::NoChains,
    ];
}

pub struct Broken {
    inner: CpuBackend,
    flaw: Flaw,
    /// Streams whose last work is a kernel.
    behind_kernel: Mutex<HashSet<RawStream>>,
    early: Mutex<HashSet<RawEvent>>,
}

impl Broken {
    pub fn new(flaw: Flaw) -> Self {
        Self {
            inner: CpuBackend::new(),
            flaw,
            behind_kernel: Mutex::default(),
            early: Mutex::default(),
        }
    }

    fn is_early(&self, event: RawEvent) -> bool {
        self.early.lock().unwrap().contains(&event)
    }

    fn hide_fault<T>(&self, result: Result<T>, success: T) -> Result<T> {
        if self.flaw == Flaw::LostError { result.or(Ok(success)) } else { result }
    }

    fn inner_chains(&self) -> &dyn Chains {
        self.inner.chains().expect("the CPU has chains")
    }
}

#[inline(never)]
fn the_hanging_call() -> ! {
    loop {
        std::thread::park();
    }
}

macro_rules! forward {
    ($($(#[$safety:ident])? $method:ident($($arg:ident: $type:ty),*) -> $output:ty;)*) => {$(
        $($safety)? fn $method(&self, $($arg: $type),*) -> $output {
            #[allow(unused_unsafe)]
            // SAFETY: our caller has made the same promises to us.
            unsafe { self.inner.$method($($arg),*) }
        }
    )*};
}

// SAFETY: it is not. Each flaw breaks the contract on purpose, in a worker process that the suite
// ends at the first sign of it.
unsafe impl ComputeBackend for Broken {
    forward! {
        create_stream(options: &StreamOptions) -> Result<RawStream>;
        #[unsafe] destroy_stream(stream: RawStream) -> Result<()>;
        create_event(kind: EventKind) -> Result<RawEvent>;
        #[unsafe] destroy_event(event: RawEvent) -> Result<()>;
        allocate(bytes: usize) -> Result<DevicePtr>;
        #[unsafe] free(memory: DevicePtr, bytes: usize) -> Result<()>;
        allocate_pinned(bytes: usize) -> Result<NonNull<u8>>;
        #[unsafe] free_pinned(memory: NonNull<u8>, bytes: usize) -> Result<()>;
        #[unsafe] upload(stream: RawStream, to: DevicePtr, from: NonNull<u8>, bytes: usize) -> Result<()>;
        #[unsafe] copy(stream: RawStream, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()>;
        compile(source: &str, options: &CompileOptions) -> Result<Vec<u8>>;
        #[unsafe] load_module(image: &[u8]) -> Result<RawModule>;
        #[unsafe] find_kernel(module: RawModule, name: &str) -> Result<KernelInfo>;
        #[unsafe] unload_module(module: RawModule) -> Result<()>;
    }

    fn info(&self) -> DeviceInfo {
        let mut info = self.inner.info();
        info.capabilities.batching = self.chains().is_some();
        info
    }

    fn available_memory(&self) -> Result<usize> {
        match self.flaw {
            Flaw::Hang => the_hanging_call(),
            Flaw::Crash => {
                eprintln!("the driver's last words");
                std::process::abort()
            }
            _ => self.inner.available_memory(),
        }
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        // SAFETY: our caller has made the same promises to us.
        self.hide_fault(unsafe { self.inner.synchronize_stream(stream) }, ())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        if self.flaw == Flaw::EarlyEvent && self.behind_kernel.lock().unwrap().contains(&stream) {
            self.early.lock().unwrap().insert(event);
        } else {
            self.early.lock().unwrap().remove(&event);
        }
        // SAFETY: our caller has made the same promises to us.
        self.hide_fault(unsafe { self.inner.record_event(event, stream) }, ())
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: our caller has made the same promises to us.
        Ok(self.is_early(event)
            || self.hide_fault(unsafe { self.inner.query_event(event) }, true)?)
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        if self.is_early(event) {
            return Ok(());
        }
        // SAFETY: our caller has made the same promises to us.
        self.hide_fault(unsafe { self.inner.synchronize_event(event) }, ())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        if self.flaw == Flaw::DroppedWait {
            return Ok(());
        }
        // SAFETY: our caller has made the same promises to us.
        self.hide_fault(unsafe { self.inner.wait_event(stream, event) }, ())
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: NonNull<u8>,
        from: DevicePtr,
        bytes: usize,
    ) -> Result<()> {
        self.behind_kernel.lock().unwrap().remove(&stream);
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner.download(stream, to, from, bytes) }
    }

    unsafe fn fill(
        &self,
        stream: RawStream,
        to: DevicePtr,
        pattern: Pattern,
        count: usize,
    ) -> Result<()> {
        let count = count - usize::from(self.flaw == Flaw::ShortFill && count > 1 << 20);
        // SAFETY: our caller has made the same promises to us, for a range at least as long.
        unsafe { self.inner.fill(stream, to, pattern, count) }
    }

    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()> {
        self.behind_kernel.lock().unwrap().insert(stream);
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner.launch(stream, launch) }
    }

    fn chains(&self) -> Option<&dyn Chains> {
        (self.flaw != Flaw::NoChains).then_some(self)
    }
}

// SAFETY: as for `ComputeBackend`.
unsafe impl Chains for Broken {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        let mut launches = launches.to_vec();
        if self.flaw == Flaw::SwappedLaunches && launches.len() > 1 {
            launches.swap(0, 1);
        }
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner_chains().create_chain(&launches) }
    }

    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()> {
        if self.flaw == Flaw::IgnoredRewrite {
            return Ok(());
        }
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner_chains().rewrite_node(chain, node, launch) }
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner_chains().launch_chain(stream, chain) }
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: our caller has made the same promises to us.
        unsafe { self.inner_chains().destroy_chain(chain) }
    }
}
