//! Chains of kernels, as HIP graphs.
//!
//! Each rewrite takes fresh memory for the node's arguments, which HIP frees only with the
//! executable graph. So a chain remembers its launches, and now and then moves to a new graph.

use std::ptr;

use cubecl_hip_sys::{dim3, hipGraph_t, hipGraphExec_t, hipGraphNode_t, hipKernelNodeParams};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{
    Chains, EventKind, Launch, PackedArgs, RawChain, RawKernel, RawStream,
};
use streamfence_core::{LaunchConfig, Result};

use crate::api::Api;
use crate::device::Context;
use crate::event::Event;
use crate::status::Status;

/// With the usual few hundred bytes of arguments, a graph then holds a few MiB.
const REWRITES_PER_GRAPH: usize = 8192;

/// What a [`RawChain`] points to.
struct Chain {
    steps: Vec<Step>,
    graph: Graph,
    rewrites: usize,
    /// Earlier graphs, each with an event behind its last launch.
    retired: Vec<(Graph, Event)>,
}

struct Step {
    kernel: RawKernel,
    config: LaunchConfig,
    args: PackedArgs,
}

impl Step {
    fn new(launch: &Launch<'_>) -> Self {
        Self { kernel: launch.kernel, config: launch.config, args: launch.args.clone() }
    }

    /// HIP takes a module's kernel where its documentation has a host function.
    fn with_node<R>(&self, call: impl FnOnce(&hipKernelNodeParams) -> R) -> R {
        let dim = |[x, y, z]: [u32; 3]| dim3 { x, y, z };
        self.args.with_pointers(|args| {
            call(&hipKernelNodeParams {
                func: self.kernel.as_ptr(),
                gridDim: dim(self.config.grid),
                blockDim: dim(self.config.block),
                sharedMemBytes: self.config.shared_bytes as u32,
                kernelParams: args,
                extra: ptr::null_mut(),
            })
        })
    }
}

struct Graph {
    template: hipGraph_t,
    nodes: Vec<hipGraphNode_t>,
    executable: hipGraphExec_t,
}

impl Graph {
    /// The steps' kernels must be live.
    unsafe fn new(api: &Api, steps: &[Step]) -> Result<Self, Status> {
        // SAFETY: the caller's promise. The runtime writes handles, and copies the arguments.
        unsafe {
            let template = written(|graph| api.hipGraphCreate(graph, 0))?;
            let build = || {
                let mut nodes = Vec::with_capacity(steps.len());
                for step in steps {
                    let after = nodes.last().map_or(ptr::null(), ptr::from_ref);
                    let count = nodes.len().min(1);
                    nodes.push(step.with_node(|launch| {
                        written(|at| api.hipGraphAddKernelNode(at, template, after, count, launch))
                    })?);
                }
                let executable = written(|at| api.hipGraphInstantiateWithFlags(at, template, 0))?;
                Ok(Self { template, nodes, executable })
            };
            build().inspect_err(|_| _ = api.hipGraphDestroy(template))
        }
    }

    /// The graph must not be in flight.
    unsafe fn destroy(self, api: &Api) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { api.hipGraphExecDestroy(self.executable).and(api.hipGraphDestroy(self.template)) }
    }
}

impl Chain {
    /// Moves to a new graph, and frees those that `stream`, the chain's own, has finished with.
    #[cold]
    unsafe fn renew(&mut self, api: &Api, stream: RawStream) -> Result<(), Status> {
        // SAFETY: the steps are about to be launched, so their kernels are live. A graph is
        // destroyed only once the event behind it is complete.
        unsafe {
            while self.retired.first().map_or(Ok(false), |(_, end)| end.query(api))? {
                let (graph, end) = self.retired.remove(0);
                graph.destroy(api).and(end.destroy(api))?;
            }
            let end = Event::new(api, EventKind::Polled)?;
            match end.record(api, stream).and_then(|()| Graph::new(api, &self.steps)) {
                Ok(graph) => self.retired.push((std::mem::replace(&mut self.graph, graph), end)),
                Err(status) => return Err(status).inspect_err(|_| _ = end.destroy(api)),
            }
        }
        self.rewrites = 0;
        Ok(())
    }
}

// SAFETY: each node depends on the one before. That a rewrite spares launches in flight is tried
// on the device before the server is given these methods.
unsafe impl Chains for Context {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        let steps: Vec<_> = launches.iter().map(Step::new).collect();
        // SAFETY: the caller's kernels are live.
        let graph = self.with(|api| unsafe { Graph::new(api, &steps) })?;
        let chain = Chain { steps, graph, rewrites: 0, retired: Vec::new() };
        Ok(RawChain::from_ptr(Box::into_raw(Box::new(chain))))
    }

    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the chain is live, and only this thread is using it.
        let Chain { steps, graph, rewrites, .. } = unsafe { &mut *chain.as_ptr() };
        steps[node] = Step::new(&launch);
        *rewrites += 1;
        self.with(|api| {
            // SAFETY: the caller's kernel is live, and the runtime copies the arguments.
            steps[node].with_node(|launch| unsafe {
                api.hipGraphExecKernelNodeSetParams(graph.executable, graph.nodes[node], launch)
            })
        })
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: the handles are live, and only this thread is using the chain.
        self.with(|api| unsafe {
            let chain: &mut Chain = &mut *chain.as_ptr();
            if chain.rewrites >= REWRITES_PER_GRAPH {
                chain.renew(api, stream)?;
            }
            api.hipGraphLaunch(chain.graph.executable, stream.as_ptr())
        })
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: the handle is the box from `create_chain`, and none of its graphs is in flight.
        unsafe {
            let Chain { graph, retired, .. } = *Box::from_raw(chain.as_ptr());
            self.with(|api| {
                let earlier =
                    retired.into_iter().map(|(old, end)| old.destroy(api).and(end.destroy(api)));
                earlier.fold(graph.destroy(api), Result::and)
            })
        }
    }
}
