//! Chains of kernels, as CUDA graphs.

use std::ffi::{c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode};
use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{Chains, Launch, RawChain, RawStream};

use crate::api::Api;
use crate::device::Context;
use crate::status::Status;

/// What a [`RawChain`] points to. The graph stays because its nodes name those of the executable.
struct Chain {
    graph: CUgraph,
    nodes: Vec<CUgraphNode>,
    executable: CUgraphExec,
}

#[inline]
fn node_for(launch: Launch<'_>, args: *mut *mut c_void) -> CUDA_KERNEL_NODE_PARAMS {
    let (grid, block) = (launch.config.grid, launch.config.block);
    CUDA_KERNEL_NODE_PARAMS {
        func: launch.kernel.as_ptr(),
        gridDimX: grid[0],
        gridDimY: grid[1],
        gridDimZ: grid[2],
        blockDimX: block[0],
        blockDimY: block[1],
        blockDimZ: block[2],
        sharedMemBytes: launch.config.shared_bytes as c_uint,
        kernelParams: args,
        extra: ptr::null_mut(),
        kern: ptr::null_mut(),
        ctx: ptr::null_mut(),
    }
}

/// Fills an empty graph and instantiates it.
unsafe fn build(api: &Api, graph: CUgraph, launches: &[Launch<'_>]) -> Result<Chain, Status> {
    let mut nodes = Vec::with_capacity(launches.len());
    for &launch in launches {
        let (after, count) = nodes.last().map_or((ptr::null(), 0), |last| (ptr::from_ref(last), 1));
        // SAFETY: the caller's graph and kernels are live, and the driver copies the arguments.
        let node = launch.args.with_pointers(|args| unsafe {
            let launch = node_for(launch, args);
            written(|node| api.cuGraphAddKernelNode_v2(node, graph, after, count, &launch))
        })?;
        nodes.push(node);
    }
    // SAFETY: the driver writes a handle.
    let executable = unsafe { written(|at| api.cuGraphInstantiateWithFlags(at, graph, 0)) }?;
    Ok(Chain { graph, nodes, executable })
}

// SAFETY: each node depends on the one before, and CUDA applies a rewrite only to later launches.
unsafe impl Chains for Context {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        // SAFETY: the caller's launches are valid, and nobody else has seen the graph.
        let chain = self.with(|api| unsafe {
            let graph = written(|graph| api.cuGraphCreate(graph, 0))?;
            build(api, graph, launches).inspect_err(|_| _ = api.cuGraphDestroy(graph))
        })?;
        Ok(RawChain::from_ptr(Box::into_raw(Box::new(chain))))
    }

    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the caller's chain and kernel are live, and the driver copies the arguments.
        self.with(|api| unsafe {
            let Chain { executable, nodes, .. } = &*chain.as_ptr();
            launch.args.with_pointers(|args| {
                let launch = node_for(launch, args);
                api.cuGraphExecKernelNodeSetParams_v2(*executable, nodes[node], &launch)
            })
        })
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: the caller's handles are live.
        self.with(|api| unsafe {
            api.cuGraphLaunch((*chain.as_ptr::<Chain>()).executable, stream.as_ptr())
        })
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: the handle is the box from `create_chain`, and this is its last use.
        unsafe {
            let Chain { graph, executable, .. } = *Box::from_raw(chain.as_ptr());
            self.with(|api| api.cuGraphExecDestroy(executable).and(api.cuGraphDestroy(graph)))
        }
    }
}
