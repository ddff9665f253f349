//! CUDA graphs.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::{mem, ptr};

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE;
use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUDA_MEMSET_NODE_PARAMS, CUcontext, CUgraph,
    CUgraphExec, CUgraphNode,
};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{
    DevicePtr, GraphNode, Graphs, Launch, Pattern, RawEvent, RawGraph, RawKernel, RawStream, Work,
};
use streamfence_core::{LaunchConfig, Result};

use crate::api::Api;
use crate::attributes;
use crate::capture::{Capture, Shape};
use crate::device::Context;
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
    #[inline]
    pub(crate) unsafe fn rewrite(
        &mut self,
        api: &Api,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<(), Status> {
        let Self { template, shape, nodes, kernels, executable } = self;
        // SAFETY: the caller's promise, and the driver copies the arguments.
        unsafe {
            if !template.is_null() {
                nodes[node].admit(api, kernels, launch)?;
            } else if shape.kernel(node) != Some(launch.kernel) {
                return Err(Status::OTHER_NODE);
            }
            launch.args.with_pointers(|args| {
                let launch = launch_node(launch, args);
                api.cuGraphExecKernelNodeSetParams_v2(*executable, nodes[node].raw, &launch)
            })
        }
    }
}

struct Node {
    raw: CUgraphNode,
    /// The kernel that it holds, and what it keeps of the first one that it held.
    launch: Option<(RawKernel, Sticky)>,
}

/// What a kernel node takes from the launch that it is built with, and keeps through every rewrite.
///
/// The driver accepts a plain kernel in a node that was built for clusters, and then rounds its grid
/// down to whole clusters. So a node only ever gets a launch that agrees with it in all of these.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sticky {
    kernel: [c_int; 5],
    cluster: Option<[u32; 3]>,
    cooperative: bool,
    /// It decides the kinds of the node's edges.
    overlap: bool,
}

/// The attributes of each kernel that a graph has held. Asking again would slow a rewrite by a quarter.
#[derive(Default)]
struct Kernels(HashMap<RawKernel, [c_int; 5]>);

impl Kernels {
    /// The kernel must be live.
    unsafe fn sticky(&mut self, api: &Api, launch: Launch<'_>) -> Result<Sticky, Status> {
        let Launch { kernel, config, .. } = launch;
        let LaunchConfig { cluster, cooperative, overlap, .. } = config;
        let sticky = |kernel| Sticky { kernel, cluster, cooperative, overlap };
        if let Some(values) = self.0.get(&kernel) {
            return Ok(sticky(*values));
        }
        let attributes = [
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
            CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
            CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
            CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
        ];
        let mut values = [0; 5];
        for (value, which) in values.iter_mut().zip(attributes) {
            // SAFETY: the caller's promise, and the driver writes an integer.
            unsafe { api.cuFuncGetAttribute(value, which, kernel.as_ptr()) }?;
        }
        self.0.insert(kernel, values);
        Ok(sticky(values))
    }
}

impl Node {
    /// Refuses a launch that the node would not run as a plain one does. The kernel must be live.
    #[inline]
    unsafe fn admit(
        &mut self,
        api: &Api,
        kernels: &mut Kernels,
        launch: Launch<'_>,
    ) -> Result<(), Status> {
        let Some((held, sticky)) = &mut self.launch else { return Err(Status::OTHER_NODE) };
        let Launch { kernel, config, .. } = launch;
        let LaunchConfig { cluster, cooperative, overlap, .. } = config;
        if (cluster, cooperative, overlap) != (sticky.cluster, sticky.cooperative, sticky.overlap) {
            return Err(Status::OTHER_NODE);
        }
        // SAFETY: the caller's promise.
        if *held != kernel && unsafe { kernels.sticky(api, launch) }? != *sticky {
            return Err(Status::OTHER_NODE);
        }
        *held = kernel;
        Ok(())
    }
}

#[inline]
fn launch_node(launch: Launch<'_>, args: *mut *mut c_void) -> CUDA_KERNEL_NODE_PARAMS {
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
                        &launch_node(launch, args),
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
                Some((launch.kernel, kernels.sticky(api, launch)?))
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

impl Context {
    /// # Safety
    ///
    /// As for `create_graph`, and the events outlive the graph.
    pub(crate) unsafe fn create_graph_with_events(
        &self,
        nodes: &[GraphNode<'_>],
        events: &[RawEvent],
    ) -> Result<RawGraph> {
        // SAFETY: the caller's nodes are valid, and nobody else has seen the template.
        let graph = self.with(|api| unsafe {
            let template = written(|graph| api.cuGraphCreate(graph, 0))?;
            build(api, self.handle, template, nodes, events)
                .inspect_err(|_| _ = api.cuGraphDestroy(template))
        })?;
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(graph))))
    }
}

// SAFETY: the nodes get the caller's edges, and CUDA applies an update only to later launches. A
// launch with `overlap` waits for the node ahead by itself.
unsafe impl Graphs for Context {
    unsafe fn create_graph(&self, nodes: &[GraphNode<'_>]) -> Result<RawGraph> {
        // SAFETY: the caller's nodes are valid.
        unsafe { self.create_graph_with_events(nodes, &[]) }
    }

    #[inline]
    unsafe fn update_node(&self, graph: RawGraph, node: usize, work: Work<'_>) -> Result<()> {
        // SAFETY: the caller's graph and work are valid, and the driver copies the parameters.
        self.with(|api| unsafe {
            let whole: &mut Graph = &mut *graph.as_ptr();
            let (index, graph, node) = (node, whole.executable, whole.nodes[node].raw);
            match work {
                Work::Launch(launch) => whole.rewrite(api, index, launch),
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
            let Graph { template, executable, .. } = *Box::from_raw(graph.as_ptr());
            self.with(|api| {
                let destroyed = api.cuGraphExecDestroy(executable);
                if template.is_null() {
                    destroyed
                } else {
                    destroyed.and(api.cuGraphDestroy(template))
                }
            })
        }
    }
}
