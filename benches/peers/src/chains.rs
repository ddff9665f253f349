//! The limit for batching: a caller who knows its launches ahead, and pours them into chain graphs
//! whose nodes it rewrites.

use std::collections::{HashMap, VecDeque};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, sys};
use streamfence_benches::contenders::driver::Driver;
use streamfence_benches::contenders::{CHAINS, Contender, Entrant, Lane, skip};
use streamfence_benches::workload::{BLOCK, Step};

pub const ENTRANT: Entrant = Entrant {
    name: CHAINS,
    backend: Some("cuda"),
    open: |info| Ok(Box::new(Chains(Driver::untracked(info)?))),
};

const LONGEST: usize = 128;
/// Chains of that length take turns, so that one is rewritten while others run.
const COPIES: usize = 4;

struct Chains(Driver);

impl Contender for Chains {
    fn lane(&self) -> Result<Box<dyn Lane>> {
        let stream = self.0.context.new_stream()?;
        let number = stream.alloc_zeros(1)?;
        stream.synchronize()?;
        let address = number.device_ptr(&stream).0;
        let target = Target { kernels: self.0.kernels.clone(), address };
        Ok(Box::new(ChainLane { rings: HashMap::new(), target, number, stream }))
    }
}

struct ChainLane {
    /// The chains of each length.
    rings: HashMap<usize, VecDeque<Chain>>,
    target: Target,
    number: CudaSlice<u32>,
    stream: Arc<CudaStream>,
}

impl Lane for ChainLane {
    fn launch(&mut self, _: Step) -> Result<()> {
        skip("a lone launch is the driver's")
    }

    fn launch_all(&mut self, steps: &[Step]) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        for run in steps.chunks(LONGEST) {
            let ring = self.rings.entry(run.len()).or_default();
            // All at once, so that none is built after the warm-up.
            while ring.len() < if run.len() == LONGEST { COPIES } else { 1 } {
                ring.push_back(Chain::build(&self.target, run)?);
            }
            ring.rotate_left(1);
            ring[0].pour(&self.target, run, &self.stream)?;
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    fn read(&mut self) -> Result<u32> {
        let number = self.stream.clone_dtoh(&self.number)?;
        self.wait().map(|()| number[0])
    }
}

/// The kernels, and the number that they work on.
struct Target {
    kernels: Vec<CudaFunction>,
    address: sys::CUdeviceptr,
}

impl Target {
    fn with_node(
        &self,
        mut step: Step,
        call: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> sys::CUresult,
    ) -> Result<()> {
        let mut address = self.address;
        let mut args = [(&raw mut address).cast(), (&raw mut step.argument).cast()];
        let node = sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.kernels[step.kernel].cu_function(),
            gridDimX: step.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: BLOCK,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            kernelParams: args.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        Ok(call(&node).result()?)
    }
}

struct Chain {
    /// It stays because its nodes name those of the executable.
    template: sys::CUgraph,
    nodes: Vec<sys::CUgraphNode>,
    executable: sys::CUgraphExec,
}

// SAFETY: a CUDA graph may be used from any thread, by one at a time.
unsafe impl Send for Chain {}

impl Chain {
    fn build(target: &Target, steps: &[Step]) -> Result<Self> {
        let mut chain = Self { template: null_mut(), nodes: Vec::new(), executable: null_mut() };
        // SAFETY: the driver writes handles, and copies each node, whose arguments match its kernel.
        unsafe {
            sys::cuGraphCreate(&mut chain.template, 0).result()?;
            for step in steps {
                let (after, count) = chain.nodes.last().map_or((null(), 0), |last| (last as _, 1));
                let mut added = null_mut();
                target.with_node(*step, |node| {
                    sys::cuGraphAddKernelNode_v2(&mut added, chain.template, after, count, node)
                })?;
                chain.nodes.push(added);
            }
            sys::cuGraphInstantiateWithFlags(&mut chain.executable, chain.template, 0).result()?;
        }
        Ok(chain)
    }

    fn pour(&mut self, target: &Target, steps: &[Step], stream: &CudaStream) -> Result<()> {
        // SAFETY: the handles are live, and a rewrite applies only to later launches.
        unsafe {
            for (place, step) in self.nodes.iter().zip(steps) {
                target.with_node(*step, |node| {
                    sys::cuGraphExecKernelNodeSetParams_v2(self.executable, *place, node)
                })?;
            }
            Ok(sys::cuGraphLaunch(self.executable, stream.cu_stream()).result()?)
        }
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the handles' last use, and the driver lets launches in flight finish.
        unsafe {
            if !self.executable.is_null() {
                sys::cuGraphExecDestroy(self.executable);
            }
            if !self.template.is_null() {
                sys::cuGraphDestroy(self.template);
            }
        }
    }
}
