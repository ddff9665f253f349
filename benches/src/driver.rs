//! The baseline: the CUDA driver called directly and well, through cudarc with event tracking off.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use streamfence::{CompileOptions, DeviceInfo};

use crate::workload::{BLOCK, Contender, KERNELS, LANES, Lane, SOURCE, Step};

struct DriverLane {
    stream: Arc<CudaStream>,
    kernels: Vec<CudaFunction>,
    number: CudaSlice<u32>,
    graph: Option<CudaGraph>,
}

// SAFETY: a CUDA graph may be used from any thread, by one at a time.
unsafe impl Send for DriverLane {}

pub fn contender(info: &DeviceInfo) -> Result<Contender> {
    let context = CudaContext::new(info.index)?;
    // SAFETY: each buffer stays on the stream that made it.
    unsafe { context.disable_event_tracking() };
    let image = streamfence::cuda::compile(SOURCE, &CompileOptions::default(), &info.architecture)?;
    let module = context.load_module(Ptx::from_binary(image))?;
    let kernels =
        KERNELS.iter().map(|name| module.load_function(name)).collect::<Result<Vec<_>, _>>()?;
    let lane = |_| -> Result<Box<dyn Lane>> {
        let stream = context.new_stream()?;
        Ok(Box::new(DriverLane {
            number: stream.alloc_zeros(1)?,
            kernels: kernels.clone(),
            graph: None,
            stream,
        }))
    };
    Ok(Contender { name: "driver", lanes: (0..LANES).map(lane).collect::<Result<_>>()? })
}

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
        Ok(self.stream.synchronize()?)
    }

    fn record(&mut self, steps: &[Step]) -> Result<()> {
        self.stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)?;
        self.launch_all(steps)?;
        self.graph = self.stream.end_capture(CUgraphInstantiate_flags(0))?;
        self.graph.as_ref().context("the capture is empty")?.upload()?;
        self.wait()
    }

    fn replay(&mut self) -> Result<()> {
        Ok(self.graph.as_ref().context("nothing is recorded")?.launch()?)
    }

    fn take(&mut self) -> Result<u32> {
        let number = self.stream.clone_dtoh(&self.number)?;
        self.stream.memset_zeros(&mut self.number)?;
        self.wait()?;
        Ok(number[0])
    }
}
