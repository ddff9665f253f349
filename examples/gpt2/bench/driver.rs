//! The baseline: the CUDA driver called directly and well, through cudarc with event tracking off.
//! Nothing is allocated while it decodes, and tokens come down into pinned memory.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PinnedHostSlice,
    PushKernelArg,
};
use cudarc::nvrtc::Ptx;

use super::Lane;
use super::plan::{Arg, Plan};
use crate::decode::{AHEAD, pipeline};
use crate::kernels::{Kernels, NAMES, SOURCE};
use crate::model::Model;

/// The kernels and weights, which all lanes use.
pub struct Shared {
    context: Arc<CudaContext>,
    kernels: Vec<CudaFunction>,
    weights: Vec<CudaSlice<f32>>,
}

impl Shared {
    pub fn new(model: &Model, plan: &Plan<'_>) -> Result<Self> {
        let (info, Kernels { config, tiling, .. }) = (model.device().info(), &model.kernels);
        let context = CudaContext::new(info.index)?;
        // SAFETY: the weights are complete before any lane starts, and all else stays on one stream.
        unsafe { context.disable_event_tracking() };
        let options = tiling.compile_options(config);
        let image = streamfence::cuda::compile(SOURCE, &options, &info.architecture)?;
        let module = context.load_module(Ptx::from_binary(image))?;
        let kernels =
            NAMES.iter().map(|name| module.load_function(name)).collect::<Result<_, _>>()?;

        let (from, to) = (model.device().stream()?, context.new_stream()?);
        let mut weights = Vec::new();
        for weight in &plan.weights {
            let numbers = from.download(weight)?.wait_sync()?;
            weights.push(to.clone_htod(&numbers)?);
            to.synchronize()?;
        }
        Ok(Self { context, kernels, weights })
    }
}

pub struct Direct<'a> {
    shared: &'a Shared,
    plan: &'a Plan<'a>,
    stream: Arc<CudaStream>,
    scratch: Vec<CudaSlice<f32>>,
    tokens: CudaSlice<u32>,
    landed: PinnedHostSlice<u32>,
    /// One for each token in the queue.
    events: Vec<CudaEvent>,
}

impl<'a> Direct<'a> {
    pub fn new(shared: &'a Shared, plan: &'a Plan<'a>, prompt: u32) -> Result<Self> {
        let (context, count) = (&shared.context, plan.count as usize);
        let stream = context.new_stream()?;
        let scratch = plan.scratch.iter().map(|len| stream.alloc_zeros(*len));
        let scratch = scratch.collect::<Result<_, _>>()?;
        let start = vec![prompt; count + 1];
        let tokens = stream.clone_htod(&start)?;
        stream.synchronize()?;
        // SAFETY: the next statement initialises it.
        let mut landed = unsafe { context.alloc_pinned_with_flags::<u32>(count, 0) }?;
        // SAFETY: it has that many elements.
        unsafe { landed.as_mut_ptr()?.write_bytes(0, count) };
        let events = (0..AHEAD).map(|_| context.new_event(None)).collect::<Result<_, _>>()?;
        Ok(Self { shared, plan, stream, scratch, tokens, landed, events })
    }

    fn launch(&self, position: u32) -> Result<()> {
        for step in &self.plan.steps {
            let mut launch = self.stream.launch_builder(&self.shared.kernels[step.op as usize]);
            for arg in &step.args {
                match arg {
                    Arg::Weight(index) => launch.arg(&self.shared.weights[*index]),
                    Arg::Scratch(index) => launch.arg(&self.scratch[*index]),
                    Arg::Tokens => launch.arg(&self.tokens),
                    Arg::Position => launch.arg(&position),
                    Arg::Word(bits) => launch.arg(bits),
                };
            }
            let (grid_dim, block_dim) = (step.config.grid.into(), step.config.block.into());
            // SAFETY: a plan gives each kernel what the tensor layer does.
            unsafe { launch.launch(LaunchConfig { grid_dim, block_dim, shared_mem_bytes: 0 }) }?;
        }
        Ok(())
    }
}

impl Lane for Direct<'_> {
    fn decode(&mut self) -> Result<Vec<u32>> {
        self.shared.context.bind_to_thread()?;
        let landed = self.landed.as_mut_ptr()?;
        let queue = |position| {
            self.launch(position)?;
            let step = position as usize;
            // SAFETY: each step has its own element, which is read only after the step's event.
            let slot = unsafe { std::slice::from_raw_parts_mut(landed.add(step), 1) };
            self.stream.memcpy_dtoh(&self.tokens.slice(step + 1..step + 2), slot)?;
            self.events[step % AHEAD].record(&self.stream)?;
            Ok(step)
        };
        let mut tokens = Vec::new();
        pipeline(self.plan.count, queue, |step| {
            self.events[step % AHEAD].synchronize()?;
            // SAFETY: the copy to this element is done.
            tokens.push(unsafe { landed.add(step).read_volatile() });
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(tokens)
    }
}
