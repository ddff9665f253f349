//! A back end with no server above it, for the contracts of its capabilities.

use std::ptr::NonNull;

use streamfence_core::backend::{
    ComputeBackend, DevicePtr, Launch, PackedArgs, RawKernel, RawModule, RawStream,
};
use streamfence_core::{LaunchConfig, Result, StreamOptions};

use super::context::Context;
use crate::harness::Outcome;
use crate::{Instrumented, Object, kernels};

/// The size of its memory, on the device and pinned.
pub(crate) const BYTES: usize = 64 << 10;

pub(crate) struct Bare {
    pub(crate) backend: Instrumented<Box<dyn ComputeBackend>>,
    pub(crate) stream: RawStream,
    pub(crate) memory: DevicePtr,
    pub(crate) pinned: NonNull<u8>,
    module: RawModule,
}

impl Bare {
    pub(crate) fn new(cx: &Context) -> Outcome<Self> {
        let backend = Instrumented::new(cx.backend()?);
        // SAFETY: the back end compiled this image, from one of our sources.
        let module = unsafe { backend.load_module(&cx.image(kernels::STEPS)?) }?;
        let stream = backend.create_stream(&StreamOptions::default())?;
        let (memory, pinned) = (backend.allocate(BYTES)?, backend.allocate_pinned(BYTES)?);
        Ok(Self { backend, stream, memory, pinned, module })
    }

    pub(crate) fn at(&self, offset: usize) -> DevicePtr {
        DevicePtr(self.memory.0 + offset as u64)
    }

    pub(crate) fn kernel(&self, name: &str) -> Result<RawKernel> {
        // SAFETY: the module is live.
        unsafe { self.backend.find_kernel(self.module, name) }.map(|info| info.handle)
    }

    /// Launches one thread of `step_a` on the first word.
    pub(crate) fn step(&self, key: u32) -> Result<()> {
        // SAFETY: the arguments match the kernel.
        self.with_step(key, |launch| unsafe { self.backend.launch(self.stream, launch) })
    }

    pub(crate) fn with_step(
        &self,
        key: u32,
        take: impl FnOnce(Launch<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut args = PackedArgs::new();
        args.push(&self.memory.0.to_ne_bytes());
        [1, key].iter().for_each(|word| args.push(&word.to_ne_bytes()));
        take(Launch::new(self.kernel("step_a")?, LaunchConfig::new([1; 3], [1; 3]), &args))
    }

    /// Replaces the start of both memories, on an empty stream.
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<()> {
        assert!(bytes.len() <= BYTES);
        // SAFETY: both memories are that long, and nothing else is using them.
        unsafe {
            self.pinned.as_ptr().copy_from(bytes.as_ptr(), bytes.len());
            self.backend.upload(self.stream, self.memory, self.pinned, bytes.len())?;
            self.backend.synchronize_stream(self.stream)
        }
    }

    /// The pinned memory, once the stream is empty.
    pub(crate) fn read_pinned(&self) -> Result<Vec<u8>> {
        // SAFETY: the memory is initialised, and idle once the stream is.
        unsafe {
            self.backend.synchronize_stream(self.stream)?;
            Ok(std::slice::from_raw_parts(self.pinned.as_ptr(), BYTES).to_vec())
        }
    }

    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        // SAFETY: both memories are that long.
        unsafe { self.backend.download(self.stream, self.pinned, self.memory, BYTES) }?;
        self.read_pinned()
    }

    /// Checks that the scenario has left nothing behind, and has broken this many rules.
    pub(crate) fn finish(self, violations: usize) -> Outcome {
        let Self { backend, stream, memory, pinned, module } = self;
        // SAFETY: this is the last use of each, and the stream is empty by then.
        unsafe {
            backend.synchronize_stream(stream)?;
            backend.destroy_stream(stream)?;
            backend.free(memory, BYTES)?;
            backend.free_pinned(pinned, BYTES)?;
            backend.unload_module(module)?;
        }
        let probe = backend.probe();
        assert_eq!(probe.violations().len(), violations, "{probe:?}");
        assert!(Object::ALL.iter().all(|&kind| probe.live(kind) == 0), "{probe:?}");
        Ok(())
    }
}
