//! CUDA graphs.

use std::ffi::{c_uint, c_void};
use std::{mem, ptr};

use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUcontext, CUgraph,
    CUgraphExec, CUgraphNode,
};
use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{
    DevicePtr, GraphNode, Graphs, Launch, Pattern, RawEvent, RawGraph, RawStream, Work,
};

use crate::api::Api;
use crate::attributes;
use crate::capture::{Capture, Shape};
use crate::device::Context;
use crate::node::{Fit, KernelNode, Kernels};
use crate::status::Status;

/// What a [`RawGraph`] points to. The template stays because its nodes name those of the executable.
pub(crate) struct Graph {
    /// Null if it was made from a capture, which then gave it its shape and its nodes.
    template: CUgraph,
    pub(crate) shape: Shape,
    nodes: Vec<Node>,
    kernels: Kernels,
    pub(crate) executable: CUgraphExec,
}

impl Graph {
    pub(crate) fn captured(
        executable: CUgraphExec,
        nodes: &[CUgraphNode],
        shape: Shape,
    ) -> RawGraph {
        let nodes = nodes.iter().map(|&raw| Node { raw, launch: None }).collect();
        let kernels = Kernels::default();
        let graph = Self { template: ptr::null_mut(), shape, nodes, kernels, executable };
        RawGraph::from_ptr(Box::into_raw(Box::new(graph)))
    }

    /// The launch's kernel must be live.
    pub(crate) unsafe fn rewrite(
        &mut self,
        api: &Api,
        node: usize,
        launch: &Launch<'_>,
    ) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        let fit = unsafe { self.try_rewrite(api, node, launch) }?;
        if fit == Fit::Fits { Ok(()) } else { Err(Status::OTHER_NODE) }
    }

    /// Changes nothing unless the launch fits. Its kernel must be live.
    #[inline]
    pub(crate) unsafe fn try_rewrite(
        &mut self,
        api: &Api,
        node: usize,
        launch: &Launch<'_>,
    ) -> Result<Fit, Status> {
        let Node { raw, launch: held } = &mut self.nodes[node];
        let fit = match held {
            // SAFETY: the caller's promise.
            Some(held) => unsafe { held.admit(api, &mut self.kernels, launch) }?,
            None if self.shape.kernel(node) == Some(launch.kernel) => Fit::Fits,
            None => Fit::OtherKind,
        };
        if fit == Fit::Fits {
            // SAFETY: the caller's promise, and the driver copies the arguments.
            launch.args.with_pointers(|args| unsafe {
                let launch = launch_node(launch, args);
                api.cuGraphExecKernelNodeSetParams_v2(self.executable, *raw, &launch)
            })?;
        }
        Ok(fit)
    }

    /// Moves to an executable in which every node of the launch's kind has room for it, and gives the
    /// old one. Each node must then be rewritten, and after an error the graph is only fit to be destroyed.
    /// Every kernel that it has held must be live.
    #[cold]
    pub(crate) unsafe fn enlarge(
        &mut self,
        api: &Api,
        launch: &Launch<'_>,
    ) -> Result<CUgraphExec, Status> {
        // SAFETY: the caller's promise. The driver copies the arguments, and writes a handle.
        unsafe {
            let wanted = self.kernels.node_for(api, launch)?;
            for Node { raw, launch: held } in &mut self.nodes {
                if let Some(held) = held.as_mut().filter(|it| it.fit(&wanted) == Fit::TooLarge) {
                    launch.args.with_pointers(|args| {
                        api.cuGraphKernelNodeSetParams_v2(*raw, &launch_node(launch, args))
                    })?;
                    *held = wanted;
                }
            }
            let larger = written(|at| api.cuGraphInstantiateWithFlags(at, self.template, 0))?;
            Ok(mem::replace(&mut self.executable, larger))
        }
    }

    /// It must not be in flight.
    pub(crate) unsafe fn destroy(self, api: &Api) -> Result<(), Status> {
        // SAFETY: the caller's promise, and this is the last use of both.
        unsafe {
            let destroyed = api.cuGraphExecDestroy(self.executable);
            match self.template.is_null() {
                true => destroyed,
                false => destroyed.and(api.cuGraphDestroy(self.template)),
            }
        }
    }

    /// The nodes must be as for `create_graph`, and the events outlive the graph.
    pub(crate) unsafe fn new(
        context: &Context,
        nodes: &[GraphNode<'_>],
        events: &[RawEvent],
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and nobody else has seen the template.
        context.with(|api| unsafe {
            let template = written(|graph| api.cuGraphCreate(graph, 0))?;
            build(api, context.handle, template, nodes, events)
                .inspect_err(|_| _ = api.cuGraphDestroy(template))
        })
    }
}

struct Node {
    raw: CUgraphNode,
    /// Present for a launch, unless it was captured.
    launch: Option<KernelNode>,
}

#[inline]
fn launch_node(launch: &Launch<'_>, args: *mut *mut c_void) -> CUDA_KERNEL_NODE_PARAMS {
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

fn copy_node(to: DevicePtr, from: DevicePtr, bytes: usize) -> CUDA_MEMCPY3D {
    let mut node = mem::MaybeUninit::<CUDA_MEMCPY3D>::zeroed();
    // SAFETY: zero is the default of every field but the two enums, which are written first.
    let node = unsafe {
        (&raw mut (*node.as_mut_ptr()).srcMemoryType).write(CU_MEMORYTYPE_DEVICE);
        (&raw mut (*node.as_mut_ptr()).dstMemoryType).write(CU_MEMORYTYPE_DEVICE);
        node.assume_init()
    };
    CUDA_MEMCPY3D {
        srcDevice: from.0,
        dstDevice: to.0,
        WidthInBytes: bytes,
        Height: 1,
        Depth: 1,
        ..node
    }
}

fn fill_node(to: DevicePtr, pattern: Pattern, count: usize) -> CUDA_MEMSET_NODE_PARAMS {
    CUDA_MEMSET_NODE_PARAMS {
        dst: to.0,
        pitch: 0,
        value: pattern.value(),
        elementSize: pattern.width() as c_uint,
        width: count,
        height: 1,
    }
}

/// A `CUgraphEdgeData` from `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC`, to the default port, of type
/// `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`. CUDA 12.0's bindings lack it.
const PROGRAMMATIC: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];

/// Whether each node's edge from the one ahead lets it start early.
///
/// NVIDIA does not say how several such edges at one node behave, or one among ordinary ones into a
/// node. So a node that joins branches has none, and only one leaves a node that forks.
fn starts_early(nodes: &[GraphNode<'_>]) -> Vec<bool> {
    let overlaps = |node: &GraphNode<'_>| match node.work {
        Work::Launch(Launch { config, .. }) => config.overlap && !config.cooperative,
        _ => false,
    };
    let mut may_trigger: Vec<_> = nodes.iter().map(overlaps).collect();
    let is_early = |node: &GraphNode<'_>| match *node.after {
        [ahead] => overlaps(node) && mem::take(&mut may_trigger[ahead]),
        _ => false,
    };
    nodes.iter().map(is_early).collect()
}

/// Fills an empty graph and instantiates it. A node that has an event is followed by its record.
unsafe fn build(
    api: &Api,
    context: CUcontext,
    template: CUgraph,
    described: &[GraphNode<'_>],
    events: &[RawEvent],
) -> Result<Graph, Status> {
    let (mut nodes, mut ends) = (Vec::with_capacity(described.len()), Vec::new());
    let mut kernels = Kernels::default();
    // Such an edge joins two kernels, so no event may come between them.
    let may_overlap = events.is_empty() && api.has_programmatic_edges();
    for (node, is_early) in described.iter().zip(starts_early(described)) {
        let mut after: Vec<CUgraphNode> = node.after.iter().map(|&index| ends[index]).collect();
        let trigger = after.pop_if(|_| is_early && may_overlap);
        let (count, after) = (after.len(), after.first().map_or(ptr::null(), |_| after.as_ptr()));
        // SAFETY: the caller's graph, kernels and memory are live, and the driver copies the rest.
        let last = unsafe {
            written(|at| match node.work {
                Work::Launch(launch) => launch.args.with_pointers(|args| {
                    api.cuGraphAddKernelNode_v2(
                        at,
                        template,
                        after,
                        count,
                        &launch_node(&launch, args),
                    )
                }),
                Work::Copy { to, from, bytes } => api.cuGraphAddMemcpyNode(
                    at,
                    template,
                    after,
                    count,
                    &copy_node(to, from, bytes),
                    context,
                ),
                Work::Fill { to, pattern, count: n } => api.cuGraphAddMemsetNode(
                    at,
                    template,
                    after,
                    count,
                    &fill_node(to, pattern, n),
                    context,
                ),
                Work::Captured(capture) => {
                    let child = (*capture.as_ptr::<Capture>()).graph;
                    api.cuGraphAddChildGraphNode(at, template, after, count, child)
                }
                _ => Err(Status::UNKNOWN_WORK),
            })
        }?;
        if let Some(trigger) = trigger {
            // SAFETY: both are kernel nodes of this graph, and the driver copies the edge's data.
            unsafe { api.cuGraphAddDependencies_v2(template, &trigger, &last, &PROGRAMMATIC, 1) }
                .unwrap_or(Err(Status::UNKNOWN_WORK))?;
        }
        let launch = match node.work {
            // SAFETY: the caller's kernel is live, and the driver copies each attribute.
            Work::Launch(launch) => unsafe {
                for attribute in attributes::of(launch.config) {
                    api.cuGraphKernelNodeSetAttribute(last, attribute.id, &attribute.value)?;
                }
                Some(kernels.node_for(api, &launch)?)
            },
            _ => None,
        };
        nodes.push(Node { raw: last, launch });
        ends.push(match events.get(ends.len()) {
            // SAFETY: the caller's event is live.
            Some(event) => unsafe {
                written(|at| api.cuGraphAddEventRecordNode(at, template, &last, 1, event.as_ptr()))
            }?,
            None => last,
        });
    }
    // SAFETY: the driver writes a handle.
    let executable = unsafe { written(|at| api.cuGraphInstantiateWithFlags(at, template, 0)) }?;
    Ok(Graph { template, shape: Shape::default(), nodes, kernels, executable })
}

// SAFETY: the nodes get the caller's edges, and CUDA applies an update only to later launches. A
// launch with `overlap` waits for the node ahead by itself.
unsafe impl Graphs for Context {
    unsafe fn create_graph(&self, nodes: &[GraphNode<'_>]) -> Result<RawGraph> {
        // SAFETY: the caller's nodes are valid.
        let graph = unsafe { Graph::new(self, nodes, &[]) }?;
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(graph))))
    }

    #[inline]
    unsafe fn update_node(&self, graph: RawGraph, node: usize, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's graph and work are valid, and the driver copies the parameters.
        self.with(|api| unsafe {
            let whole: &mut Graph = &mut *graph.as_ptr();
            let (index, graph, node) = (node, whole.executable, whole.nodes[node].raw);
            match work {
                Work::Launch(launch) => whole.rewrite(api, index, &launch),
                Work::Copy { to, from, bytes } => api.cuGraphExecMemcpyNodeSetParams(
                    graph,
                    node,
                    &copy_node(to, from, bytes),
                    self.handle,
                ),
                Work::Fill { to, pattern, count } => api.cuGraphExecMemsetNodeSetParams(
                    graph,
                    node,
                    &fill_node(to, pattern, count),
                    self.handle,
                ),
                _ => Err(Status::UNKNOWN_WORK),
            }
        })
    }

    unsafe fn upload_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's handles are live.
        self.with(|api| unsafe {
            api.cuGraphUpload((*graph.as_ptr::<Graph>()).executable, stream.as_ptr())
        })
    }

    unsafe fn launch_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        // SAFETY: the caller's handles are live.
        self.with(|api| unsafe {
            api.cuGraphLaunch((*graph.as_ptr::<Graph>()).executable, stream.as_ptr())
        })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        // SAFETY: the handle is the box from `create_graph`, and this is its last use.
        unsafe {
            let graph = Box::from_raw(graph.as_ptr::<Graph>());
            self.with(|api| graph.destroy(api))
        }
    }
}
