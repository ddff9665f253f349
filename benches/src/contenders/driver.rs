//! The baseline: the CUDA driver called directly and well, through cudarc with event tracking off.
//! Events are pooled and have no timing, and results are read into pinned memory.

use std::mem;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaSlice, CudaStream, LaunchConfig,
    PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use streamfence::{CompileOptions, DeviceInfo};

use super::driver_memory::{self, Inbox};
use super::{Allocator, Contender, DRIVER, Entrant, Host, Lane, Transfers};
use crate::workload::{BLOCK, KERNELS, SOURCE, SPACING, Step};

pub(crate) const ENTRANT: Entrant = Entrant {
    name: DRIVER,
    backend: Some("cuda"),
    open: |info| Ok(Box::new(Driver::untracked(info)?)),
};

/// A device's primary context, with the workload's kernels.
#[derive(Debug)]
pub struct Driver {
    /// The context.
    pub context: Arc<CudaContext>,
    /// One for each of [`KERNELS`].
    pub kernels: Vec<CudaFunction>,
    inbox: Arc<Inbox>,
    sleeps: bool,
}

impl Driver {
    /// With cudarc's default, an event for each use of a buffer.
    pub fn tracked(info: &DeviceInfo) -> Result<Self> {
        let context = CudaContext::new(info.index)?;
        let options = CompileOptions::default();
        let image = streamfence::cuda::compile(SOURCE, &options, &info.architecture)?;
        let module = context.load_module(Ptx::from_binary(image))?;
        let kernels =
            KERNELS.iter().map(|name| module.load_function(name)).collect::<Result<_, _>>()?;
        Ok(Self { inbox: Arc::new(Inbox::new(&context)?), context, kernels, sleeps: false })
    }

    /// Without those events.
    pub fn untracked(info: &DeviceInfo) -> Result<Self> {
        let driver = Self::tracked(info)?;
        // SAFETY: a buffer changes streams only in `switch_stream`, which orders them.
        unsafe { driver.context.disable_event_tracking() };
        Ok(driver)
    }

    /// The same, but a wait sleeps on an event instead of spinning.
    pub(crate) fn sleeping(info: &DeviceInfo) -> Result<Self> {
        Ok(Self { sleeps: true, ..Self::untracked(info)? })
    }
}

impl Contender for Driver {
    fn lane(&self) -> Result<Box<dyn Lane>> {
        let stream = self.context.new_stream()?;
        let (number, _spacer) = (stream.alloc_zeros(1)?, stream.alloc_zeros(SPACING)?);
        stream.synchronize()?;
        Ok(Box::new(DriverLane {
            stream,
            other: None,
            kernels: self.kernels.clone(),
            number,
            _spacer,
            inbox: Arc::clone(&self.inbox),
            events: Vec::new(),
            graph: None,
            alarm: self
                .sleeps
                .then(|| self.context.new_event(Some(CU_EVENT_BLOCKING_SYNC)))
                .transpose()?,
        }))
    }

    fn allocator(&self) -> Result<Allocator> {
        driver_memory::allocator(&self.context)
    }

    fn transfers(&self, host: Host, bytes: usize) -> Result<Box<dyn Transfers>> {
        driver_memory::transfers(&self.context, host, bytes)
    }
}

struct DriverLane {
    stream: Arc<CudaStream>,
    other: Option<(Arc<CudaStream>, CudaEvent)>,
    kernels: Vec<CudaFunction>,
    number: CudaSlice<u32>,
    _spacer: CudaSlice<u32>,
    inbox: Arc<Inbox>,
    events: Vec<CudaEvent>,
    graph: Option<CudaGraph>,
    alarm: Option<CudaEvent>,
}

// SAFETY: a CUDA graph may be used from any thread, by one at a time.
unsafe impl Send for DriverLane {}

impl Lane for DriverLane {
    fn launch(&mut self, step: Step) -> Result<()> {
        let config = LaunchConfig {
            grid_dim: (step.blocks, 1, 1),
            block_dim: (BLOCK, 1, 1),
            shared_mem_bytes: 0,
        };
        let mut launch = self.stream.launch_builder(&self.kernels[step.kernel]);
        // SAFETY: every kernel takes a pointer to one number, and a number.
        unsafe { launch.arg(&mut self.number).arg(&step.argument).launch(config) }?;
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let Some(alarm) = &self.alarm else { return Ok(self.stream.synchronize()?) };
        Ok(alarm.record(&self.stream).and_then(|()| alarm.synchronize())?)
    }

    fn read(&mut self) -> Result<u32> {
        self.inbox.read(&self.stream, &self.number)
    }

    fn set_fence(&mut self, slot: usize) -> Result<()> {
        if slot == self.events.len() {
            self.events.push(self.stream.context().new_event(None)?);
        }
        Ok(self.events[slot].record(&self.stream)?)
    }

    fn wait_fence(&mut self, slot: usize) -> Result<()> {
        Ok(self.events[slot].synchronize()?)
    }

    fn switch_stream(&mut self) -> Result<()> {
        let context = self.stream.context();
        let (other, event) = match &mut self.other {
            Some(other) => other,
            none => none.insert((context.new_stream()?, context.new_event(None)?)),
        };
        if !context.is_event_tracking() {
            event.record(&self.stream)?;
            other.wait(event)?;
        }
        mem::swap(&mut self.stream, other);
        Ok(())
    }

    fn record(&mut self, steps: &[Step]) -> Result<()> {
        if self.stream.context().is_event_tracking() {
            return super::skip("a capture cannot wait for the events that track a buffer");
        }
        self.stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let launched = self.launch_all(steps);
        self.graph = self.stream.end_capture(CUgraphInstantiate_flags(0))?;
        launched?;
        self.graph.as_ref().context("the capture is empty")?.upload()?;
        self.wait()
    }

    fn replay(&mut self) -> Result<()> {
        Ok(self.graph.as_ref().context("nothing is recorded")?.launch()?)
    }
}
