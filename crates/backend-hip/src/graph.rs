//! HIP graphs.

use std::ptr;

use cubecl_hip_sys::hipMemcpyKind_hipMemcpyDeviceToDevice as DEVICE_TO_DEVICE;
use cubecl_hip_sys::{
    dim3, hipGraph_t, hipGraphExec_t, hipGraphNode_t, hipKernelNodeParams, hipMemsetParams,
};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{GraphNode, Graphs, Launch, RawGraph, RawKernel, RawStream, Work};
use streamfence_core::{Error, ErrorKind, Result};

use crate::api::Api;
use crate::capture::Capture;
use crate::device::Context;
use crate::status::Status;
use crate::wear::Wear;

/// A capture does not tell the size of a kernel's arguments, so this much is assumed.
const CAPTURED_ARGUMENT_BYTES: usize = 4096;

/// What a [`RawGraph`] points to.
#[derive(Default)]
pub(crate) struct Graph {
    handles: Handles,
    nodes: Vec<hipGraphNode_t>,
    /// Each node's kernel, or nothing for a node of another kind.
    kernels: Vec<Option<RawKernel>>,
    /// The threads in each node's block, which its kernel is thus known to allow.
    threads: Vec<u32>,
    wear: Wear,
}

/// What a graph owns. One of a capture has no template, and an empty one has neither.
#[derive(Clone, Copy, Default)]
pub(crate) struct Handles {
    template: hipGraph_t,
    executable: hipGraphExec_t,
}

// SAFETY: any thread may use the runtime's graphs.
unsafe impl Send for Handles {}

impl Handles {
    /// The graph must not be in flight, nor used again.
    pub(crate) unsafe fn destroy(self, api: &Api) -> Result<(), Status> {
        let Self { template, executable } = self;
        // SAFETY: the caller's promise.
        unsafe {
            let first =
                if executable.is_null() { Ok(()) } else { api.hipGraphExecDestroy(executable) };
            first.and(if template.is_null() { Ok(()) } else { api.hipGraphDestroy(template) })
        }
    }
}

/// HIP takes a module's kernel where its documentation has a host function.
fn with_launch_node(
    launch: Launch<'_>,
    call: impl FnOnce(&hipKernelNodeParams) -> Result<(), Status>,
) -> Result<(), Status> {
    // Nothing has shown that a node stays cooperative, so such a launch goes out alone.
    if launch.config.cooperative {
        return Err(Status::UNKNOWN_WORK);
    }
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
            Work::Captured(capture) => match &*capture.as_ptr::<Capture>() {
                // HIP would look for the child's last node.
                empty if empty.kernels.is_empty() => {
                    api.hipGraphAddEmptyNode(at, graph, after, count)
                }
                child => api.hipGraphAddChildGraphNode(at, graph, after, count, child.graph),
            },
            _ => Err(Status::UNKNOWN_WORK),
        })
        .map_err(Status::describing)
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
                let (kernels, threads) = (described.iter())
                    .map(|node| match node.work {
                        Work::Launch(launch) => (Some(launch.kernel), threads_of(launch)),
                        _ => (None, 0),
                    })
                    .unzip();
                let (handles, wear) = (Handles { template, executable }, Wear::default());
                Ok(Self { handles, nodes, kernels, threads, wear })
            };
            build().inspect_err(|_| _ = api.hipGraphDestroy(template))
        }
    }

    /// The capture's kernels and memory must be live.
    pub(crate) unsafe fn of_capture(api: &Api, capture: &Capture) -> Result<Self, Status> {
        let (nodes, kernels) = (capture.nodes.clone(), capture.kernels.clone());
        let mut graph = Self { threads: vec![0; nodes.len()], nodes, kernels, ..Self::default() };
        if !graph.kernels.is_empty() {
            // SAFETY: the caller's promise. The runtime copies the nodes, and writes a handle.
            graph.handles.executable =
                unsafe { written(|at| api.hipGraphInstantiateWithFlags(at, capture.graph, 0)) }?;
        }
        Ok(graph)
    }

    pub(crate) fn into_raw(self) -> RawGraph {
        RawGraph::from_ptr(Box::into_raw(Box::new(self)))
    }

    pub(crate) fn handles(&self) -> Handles {
        self.handles
    }

    pub(crate) fn is_worn_out(&self) -> bool {
        self.wear.is_worn_out()
    }

    /// The node must be a kernel's, and the new kernel live.
    pub(crate) unsafe fn update(
        &mut self,
        api: &Api,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<(), Status> {
        // From ROCm 6.3, the new block is checked against the launch bounds of the old kernel. So
        // where those may be too tight, the kernel changes first and the block after it.
        let is_risky =
            self.kernels[node] != Some(launch.kernel) && threads_of(launch) > self.threads[node];
        let mut narrow = launch;
        narrow.config.block = [1; 3];
        for step in is_risky.then_some(narrow).into_iter().chain([launch]) {
            self.wear.add(api, 1, step.args.iter().map(<[u8]>::len).sum())?;
            // SAFETY: the caller's promise. The runtime copies the arguments.
            with_launch_node(step, |step| unsafe {
                api.hipGraphExecKernelNodeSetParams(self.handles.executable, self.nodes[node], step)
            })
            .map_err(Status::describing)?;
            (self.kernels[node], self.threads[node]) = (Some(step.kernel), threads_of(step));
        }
        Ok(())
    }

    /// The graph must be of a capture, and the new one's kernels and memory live.
    pub(crate) unsafe fn update_from(&mut self, api: &Api, new: &Capture) -> Result<bool, Status> {
        // HIP changes nodes until it meets one that it cannot, and a node keeps its attributes. So
        // it is asked only where each node keeps its kernel.
        if self.kernels != new.kernels || self.kernels.contains(&None) || self.is_worn_out() {
            return Ok(false);
        }
        if !self.kernels.is_empty() {
            self.wear.add(api, self.kernels.len(), CAPTURED_ARGUMENT_BYTES)?;
            let (executable, mut culprit) = (self.handles.executable, ptr::null_mut());
            // SAFETY: the caller's promise. The runtime copies the arguments.
            unsafe { api.hipGraphExecUpdate(executable, new.graph, &mut culprit, &mut 0) }?;
        }
        Ok(true)
    }

    /// The stream, and every node's kernel and memory, must be live.
    pub(crate) unsafe fn launch(&self, api: &Api, stream: RawStream) -> Result<(), Status> {
        if self.handles.executable.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { api.hipGraphLaunch(self.handles.executable, stream.as_ptr()) }
    }
}

fn threads_of(launch: Launch<'_>) -> u32 {
    launch.config.block.into_iter().fold(1, u32::saturating_mul)
}

// SAFETY: the nodes get the caller's edges. That an update of a kernel spares launches in flight is
// tried on the device before the server is given these methods.
unsafe impl Graphs for Context {
    unsafe fn create_graph(&self, nodes: &[GraphNode<'_>]) -> Result<RawGraph> {
        // SAFETY: the caller's nodes are valid.
        self.with(|api| unsafe { Graph::new(api, nodes) }).map(Graph::into_raw)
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
        // SAFETY: the handle is the box from `into_raw`, and the graph is not in flight.
        unsafe {
            let graph = Box::from_raw(graph.as_ptr::<Graph>());
            self.with(|api| graph.handles.destroy(api))
        }
    }
}
