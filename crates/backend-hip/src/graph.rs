//! HIP graphs.
//!
//! Each update of a kernel node takes fresh memory for its arguments, which HIP frees only with the
//! executable graph. So a graph wears out, and its user moves to a new one.

use std::ptr;

use cubecl_hip_sys::hipMemcpyKind_hipMemcpyDeviceToDevice as DEVICE_TO_DEVICE;
use cubecl_hip_sys::{
    dim3, hipGraph_t, hipGraphExec_t, hipGraphNode_t, hipKernelNodeParams, hipMemsetParams,
};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{GraphNode, Graphs, Launch, RawGraph, RawStream, Work};
use streamfence_core::{Error, ErrorKind, Result};

use crate::api::Api;
use crate::device::Context;
use crate::status::Status;

/// With the usual few hundred bytes of arguments, a graph then holds a few MiB.
const UPDATES_PER_GRAPH: usize = 8192;

/// What a [`RawGraph`] points to.
pub(crate) struct Graph {
    template: hipGraph_t,
    nodes: Vec<hipGraphNode_t>,
    executable: hipGraphExec_t,
    updates: usize,
}

/// HIP takes a module's kernel where its documentation has a host function.
fn with_launch_node<R>(launch: Launch<'_>, call: impl FnOnce(&hipKernelNodeParams) -> R) -> R {
    let dim = |[x, y, z]: [u32; 3]| dim3 { x, y, z };
    launch.args.with_pointers(|args| {
        call(&hipKernelNodeParams {
            func: launch.kernel.as_ptr(),
            gridDim: dim(launch.config.grid),
            blockDim: dim(launch.config.block),
            sharedMemBytes: launch.config.shared_bytes as u32,
            kernelParams: args,
            extra: ptr::null_mut(),
        })
    })
}

/// The work's kernel and memory must be live.
unsafe fn add_node(
    api: &Api,
    graph: hipGraph_t,
    after: &[hipGraphNode_t],
    work: Work<'_>,
) -> Result<hipGraphNode_t, Status> {
    let (count, after) = (after.len(), after.first().map_or(ptr::null(), |_| after.as_ptr()));
    // SAFETY: the caller's promise. The runtime writes a handle, and copies the parameters.
    unsafe {
        written(|at| match work {
            Work::Launch(launch) => with_launch_node(launch, |launch| {
                api.hipGraphAddKernelNode(at, graph, after, count, launch)
            }),
            Work::Copy { to, from, bytes } => {
                let (to, from) = (to.as_ptr(), from.as_ptr());
                api.hipGraphAddMemcpyNode1D(
                    at,
                    graph,
                    after,
                    count,
                    to,
                    from,
                    bytes,
                    DEVICE_TO_DEVICE,
                )
            }
            Work::Fill { to, pattern, count: width } => {
                let fill = hipMemsetParams {
                    dst: to.as_ptr(),
                    elementSize: pattern.width() as u32,
                    value: pattern.value(),
                    width,
                    height: 1,
                    pitch: width * pattern.width(),
                };
                api.hipGraphAddMemsetNode(at, graph, after, count, &fill)
            }
            _ => Err(Status::UNKNOWN_WORK),
        })
    }
}

impl Graph {
    /// The nodes' kernels and memory must be live.
    pub(crate) unsafe fn new(api: &Api, described: &[GraphNode<'_>]) -> Result<Self, Status> {
        // SAFETY: the caller's promise. The runtime writes handles.
        unsafe {
            let template = written(|graph| api.hipGraphCreate(graph, 0))?;
            let build = || {
                let mut nodes = Vec::with_capacity(described.len());
                for node in described {
                    let after: Vec<_> = node.after.iter().map(|&index| nodes[index]).collect();
                    nodes.push(add_node(api, template, &after, node.work)?);
                }
                let executable = written(|at| api.hipGraphInstantiateWithFlags(at, template, 0))?;
                Ok(Self { template, nodes, executable, updates: 0 })
            };
            build().inspect_err(|_| _ = api.hipGraphDestroy(template))
        }
    }

    pub(crate) fn is_worn_out(&self) -> bool {
        self.updates >= UPDATES_PER_GRAPH
    }

    /// The node must be a kernel's, and the new kernel live.
    pub(crate) unsafe fn update(
        &mut self,
        api: &Api,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<(), Status> {
        self.updates += 1;
        // SAFETY: the caller's promise. The runtime copies the arguments.
        with_launch_node(launch, |launch| unsafe {
            api.hipGraphExecKernelNodeSetParams(self.executable, self.nodes[node], launch)
        })
    }

    /// The stream, and every node's kernel and memory, must be live.
    pub(crate) unsafe fn launch(&self, api: &Api, stream: RawStream) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { api.hipGraphLaunch(self.executable, stream.as_ptr()) }
    }

    /// The graph must not be in flight.
    pub(crate) unsafe fn destroy(self, api: &Api) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        unsafe { api.hipGraphExecDestroy(self.executable).and(api.hipGraphDestroy(self.template)) }
    }
}

// SAFETY: the nodes get the caller's edges. That an update of a kernel spares launches in flight is
// tried on the device before the server is given these methods.
unsafe impl Graphs for Context {
    unsafe fn create_graph(&self, nodes: &[GraphNode<'_>]) -> Result<RawGraph> {
        // SAFETY: the caller's nodes are valid.
        let graph = self.with(|api| unsafe { Graph::new(api, nodes) })?;
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(graph))))
    }

    unsafe fn update_node(&self, graph: RawGraph, node: usize, work: Work<'_>) -> Result<()> {
        // SAFETY: the graph is live, and only this thread is using it.
        let graph: &mut Graph = unsafe { &mut *graph.as_ptr() };
        match work {
            Work::Launch(launch) if !graph.is_worn_out() => {
                // SAFETY: the node is of the same kind, and the caller's kernel is live.
                self.with(|api| unsafe { graph.update(api, node, launch) })
            }
            // Nothing has shown that updating a copy or a fill in flight is safe.
            _ => Err(Error::new(ErrorKind::Unsupported, "this change needs a new HIP graph")),
        }
    }

    unsafe fn upload_graph(&self, _: RawStream, _: RawGraph) -> Result<()> {
        // HIP does the set-up when it instantiates a graph, and some versions refuse `hipGraphUpload`.
        Ok(())
    }

    unsafe fn launch_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's handles are live.
        self.with(|api| unsafe { (*graph.as_ptr::<Graph>()).launch(api, stream) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the handle is the box from `create_graph`, and the graph is not in flight.
        unsafe {
            let graph = Box::from_raw(graph.as_ptr::<Graph>());
            self.with(|api| graph.destroy(api))
        }
    }
}
