//! The back end: each method makes the device current and hands over to the runtime.

use std::ptr::NonNull;

use streamfence_core::backend::*;
use streamfence_core::{CompileOptions, DeviceInfo, Result, StreamFlags, StreamOptions};

use crate::device::Context;
use crate::escort::{Escort, Escorts};
use crate::event::Event;
use crate::memory::{self, Pool};
use crate::module::Module;
use crate::{stream, trial};
use streamfence_core::backend::support::Transfers;

/// One AMD GPU.
#[derive(Debug)]
pub struct HipBackend {
    pub(crate) context: Context,
    pub(crate) pool: Option<Pool>,
    /// Only with batching.
    transfers: Option<Transfers>,
    /// Only with captures.
    escorts: Option<Escorts>,
}

impl HipBackend {
    /// Opens the device at `index` in [`devices`](crate::devices).
    ///
    /// If batching is [enabled](crate#optimisations), the first opening of a device in a process
    /// compiles and runs a short trial of chains. It stays off if they fail, or if there is no hiprtc.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](streamfence_core::ErrorKind::Unavailable) if there is no usable runtime or no
    /// such device, or in a fork of a process that had started HIP.
    /// [`InvalidArgument`](streamfence_core::ErrorKind::InvalidArgument) for an unknown word in
    /// `STREAMFENCE_HIP_ENABLE`.
    pub fn new(index: usize) -> Result<Self> {
        let context = Context::new(index)?;
        let (choices, pool) = (context.choices, Pool::new(&context));
        let mut backend = Self { context, pool, transfers: None, escorts: None };
        if choices.batching {
            backend.transfers = trial::once(&backend)?;
        }
        let batching = backend.transfers.is_some();
        backend.context.info.capabilities.batching = batching;
        backend.escorts = (batching && choices.captures).then(Escorts::default);
        Ok(backend)
    }

    fn escort(&self, stream: RawStream) -> Option<Escort> {
        self.escorts.as_ref()?.of(stream)
    }
}

impl Drop for HipBackend {
    fn drop(&mut self) {
        if let Some(pool) = &self.pool {
            // SAFETY: this is the pool's last use.
            let _ = self.context.with(|api| unsafe { pool.destroy(api) });
        }
    }
}

// SAFETY: each method is the runtime's call of the same meaning, and the runtime is thread-safe.
// A `RawEvent` is a boxed `Event`, and a `RawModule` a boxed `Module`.
unsafe impl ComputeBackend for HipBackend {
    fn info(&self) -> DeviceInfo {
        self.context.info.clone()
    }

    fn attach_thread(&self) {
        self.context.attach();
    }

    fn create_stream(&self, options: &StreamOptions) -> Result<RawStream> {
        let may_capture = options.flags.contains(StreamFlags::NON_BLOCKING);
        self.context.with(|api| {
            let stream = stream::create(api, options)?;
            if let Some(escorts) = self.escorts.as_ref().filter(|_| may_capture) {
                let escort = Escort::new(api, *self.context.info.priorities.end());
                // SAFETY: nobody else has seen the stream.
                let undo = |_: &_| _ = unsafe { api.hipStreamDestroy(stream.as_ptr()) };
                escorts.insert(stream, escort.inspect_err(undo)?);
            }
            Ok(stream)
        })
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let mut both = [stream].into_iter().chain(self.escort(stream).map(|escort| escort.stream));
        // SAFETY: the stream is live, and so is its escort.
        self.context.with(|api| both.try_for_each(|it| unsafe { stream::synchronize(api, it) }))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let escort = self.escorts.as_ref().and_then(|escorts| escorts.remove(stream));
        // SAFETY: this is the last use of both.
        self.context.with(|api| unsafe {
            escort.map_or(Ok(()), |it| it.destroy(api)).and(api.hipStreamDestroy(stream.as_ptr()))
        })
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent> {
        self.context.with(|api| Event::new(api, kind)).map(Event::into_raw)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        // SAFETY: both are live.
        self.context.with(|api| unsafe {
            let recorder = self.escort(stream).map_or(Ok(stream), |it| it.follow(api, stream))?;
            Event::record(&*event.as_ptr(), api, recorder)
        })
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool> {
        // SAFETY: the event is live.
        self.context.with(|api| Event::query(unsafe { &*event.as_ptr() }, api))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: the event is live.
        self.context.with(|api| Event::sleep(unsafe { &*event.as_ptr() }, api))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: both are live.
        self.context.with(|api| unsafe { Event::hold(&*event.as_ptr(), api, stream) })
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<()> {
        // SAFETY: this is the box's last use.
        let event: Box<Event> = unsafe { Box::from_raw(event.as_ptr()) };
        self.context.with(|api| event.destroy(api))
    }

    fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        memory::check_room(&self.context, bytes)?;
        self.context.with(|api| match &self.pool {
            Some(pool) => pool.allocate(api, bytes),
            None => memory::allocate_plain(api, bytes),
        })
    }

    unsafe fn free(&self, memory: DevicePtr, _bytes: usize) -> Result<()> {
        // SAFETY: the memory is from `allocate`, and its last use has finished.
        self.context.with(|api| unsafe {
            match &self.pool {
                Some(pool) => pool.free(api, memory),
                None => api.hipFree(memory.as_ptr()),
            }
        })
    }

    fn available_memory(&self) -> Result<usize> {
        self.context.with(memory::available)
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.context.with(|api| memory::allocate_pinned(api, bytes))
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, _bytes: usize) -> Result<()> {
        // SAFETY: the memory is from `hipHostMalloc`, and its last use has finished.
        self.context.with(|api| unsafe { api.hipHostFree(memory.as_ptr().cast()) })
    }

    unsafe fn upload(
        &self,
        on: RawStream,
        to: DevicePtr,
        from: NonNull<u8>,
        n: usize,
    ) -> Result<()> {
        let (to, from) = (to.as_ptr(), from.as_ptr().cast());
        // SAFETY: both ranges stay valid until the copy has run.
        self.context.with(|api| unsafe { api.hipMemcpyHtoDAsync(to, from, n, on.as_ptr()) })
    }

    unsafe fn download(
        &self,
        on: RawStream,
        to: NonNull<u8>,
        from: DevicePtr,
        n: usize,
    ) -> Result<()> {
        let (to, from) = (to.as_ptr().cast(), from.as_ptr());
        // SAFETY: both ranges stay valid until the copy has run.
        self.context.with(|api| unsafe { api.hipMemcpyDtoHAsync(to, from, n, on.as_ptr()) })
    }

    unsafe fn copy(&self, on: RawStream, to: DevicePtr, from: DevicePtr, n: usize) -> Result<()> {
        let (to, from) = (to.as_ptr(), from.as_ptr());
        // SAFETY: both ranges stay valid until the copy has run.
        self.context.with(|api| unsafe { api.hipMemcpyDtoDAsync(to, from, n, on.as_ptr()) })
    }

    fn strided_copies(&self) -> Option<&dyn StridedCopies> {
        Some(&self.context)
    }

    unsafe fn fill(&self, on: RawStream, to: DevicePtr, pattern: Pattern, n: usize) -> Result<()> {
        // SAFETY: the range is aligned, and stays valid until the fill has run.
        self.context.with(|api| unsafe { stream::fill(api, on, to, pattern, n) })
    }

    fn compile(&self, source: &str, options: &CompileOptions) -> Result<Vec<u8>> {
        crate::compile(source, options, &self.context.info.architecture)
    }

    fn fingerprint(&self, options: &CompileOptions) -> Option<Fingerprint> {
        crate::compile::fingerprint(options, &self.context.info.architecture)
    }

    unsafe fn load_module(&self, image: &[u8]) -> Result<RawModule> {
        // SAFETY: the caller vouches for the image's contents.
        let module = unsafe { Module::load(&self.context, image) }?;
        Ok(RawModule::from_ptr(Box::into_raw(Box::new(module))))
    }

    unsafe fn find_kernel(&self, module: RawModule, name: &str) -> Result<KernelInfo> {
        // SAFETY: the module is live.
        Module::find_kernel(unsafe { &*module.as_ptr() }, &self.context, name)
    }

    fn inspection(&self) -> Option<&dyn streamfence_core::backend::Inspection> {
        Some(&self.context)
    }

    unsafe fn unload_module(&self, module: RawModule) -> Result<()> {
        // SAFETY: this is the last use of the box and of its kernels.
        unsafe { Module::unload(*Box::from_raw(module.as_ptr()), &self.context) }
    }

    unsafe fn launch(&self, stream: RawStream, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the handles are live, and the arguments match the kernel.
        self.context.with(|api| unsafe { stream::launch(api, stream, launch) })
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        // They are updated in flight too, which is what the trial of chains shows to work.
        self.context.info.capabilities.batching.then_some(&self.context)
    }

    fn timing(&self) -> Option<&dyn Timing> {
        Some(&self.context)
    }

    fn interop(&self) -> Option<&dyn Interop> {
        Some(&self.context)
    }

    fn peers(&self) -> Option<&dyn Peers> {
        Some(self)
    }

    fn shared_memory(&self) -> Option<&dyn SharedMemory> {
        Some(&self.context)
    }

    fn shared_events(&self) -> Option<&dyn SharedEvents> {
        Some(&self.context)
    }

    fn collectives(&self) -> Option<&dyn Collectives> {
        Some(&crate::collectives::RCCL)
    }

    fn chains(&self) -> Option<&dyn Chains> {
        self.context.info.capabilities.batching.then_some(&self.context)
    }

    fn transfer_kernels(&self) -> Option<&dyn TransferKernels> {
        self.transfers.as_ref().map(|transfers| transfers as _)
    }

    fn captures(&self) -> Option<&dyn Captures> {
        self.escorts.as_ref().map(|_| &self.context as _)
    }
}
