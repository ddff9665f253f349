//! Stream capture, and graphs that follow one capture after another.

use std::ffi::{c_int, c_uint};
use std::{mem, ptr};

use cudarc::driver::sys::CUlaunchAttributeID::{
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
};
use cudarc::driver::sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as ON_DEVICE;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExecUpdateResultInfo, CUgraphNode,
};
use streamfence_core::Result;
use streamfence_core::backend::support::written;
use streamfence_core::backend::{
    Captures, DevicePtr, Launch, RawCapture, RawGraph, RawKernel, RawStream, Rewritable,
};

use crate::api::Api;
use crate::device::Context;
use crate::graph::Graph;
use crate::status::Status;

// Values of `CUgraphNodeType`, which a newer driver may have more of.
const KERNEL: c_int = 0;
const COPY: c_int = 1;
const FILL: c_int = 2;
const EMPTY: c_int = 5;

/// What a [`RawCapture`] points to.
pub(crate) struct Capture {
    pub(crate) graph: CUgraph,
    nodes: Vec<CUgraphNode>,
    shape: Shape,
}

/// All that an update must find unchanged.
///
/// The driver's own check is not enough: it accepts another kernel or cluster size for a node, and
/// then runs that with the old cluster size. So a node never changes its kernel here.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Shape {
    nodes: Vec<Node>,
    /// The indices of each edge's ends, and what kind of edge it is.
    edges: Vec<(usize, usize, u64)>,
}

#[derive(Clone, PartialEq, Eq)]
enum Node {
    Kernel { function: [usize; 2], cluster: [c_uint; 3], cooperative: c_uint },
    Other(c_int),
}

/// The node must be live.
unsafe fn describe(api: &Api, node: CUgraphNode) -> Result<Node, Status> {
    // SAFETY: the caller's promise. Zero is valid for each structure, and both attributes' values
    // begin with their integers.
    unsafe {
        match written(|kind: *mut c_int| api.cuGraphNodeGetType(node, kind.cast()))? {
            KERNEL => {
                let mut launch: CUDA_KERNEL_NODE_PARAMS = mem::zeroed();
                api.cuGraphKernelNodeGetParams_v2(node, &mut launch)?;
                let attribute = |which| {
                    let mut value = mem::zeroed();
                    api.cuGraphKernelNodeGetAttribute(node, which, &mut value)?;
                    Ok((&raw const value).cast::<[c_uint; 3]>().read())
                };
                Ok(Node::Kernel {
                    function: [launch.func.addr(), launch.kern.addr()],
                    cluster: attribute(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)?,
                    cooperative: attribute(CU_LAUNCH_ATTRIBUTE_COOPERATIVE)?[0],
                })
            }
            // A plain copy reads pageable memory within the call, and a captured one much later.
            COPY => {
                let copy = written(|copy| api.cuGraphMemcpyNodeGetParams(node, copy))?;
                let is_on_device = [copy.srcMemoryType, copy.dstMemoryType] == [ON_DEVICE; 2];
                if is_on_device { Ok(Node::Other(COPY)) } else { Err(Status::ODD_CAPTURE) }
            }
            kind @ (FILL | EMPTY) => Ok(Node::Other(kind)),
            // Allocations above all, which a library makes if it has no workspace.
            _ => Err(Status::ODD_CAPTURE),
        }
    }
}

impl Capture {
    /// The graph must be live.
    unsafe fn of(api: &Api, graph: CUgraph) -> Result<Self, Status> {
        // SAFETY: the caller's promise, and each list has the length that the driver gave.
        unsafe {
            let mut count = written(|count| api.cuGraphGetNodes(graph, ptr::null_mut(), count))?;
            let mut nodes = vec![ptr::null_mut(); count];
            if count > 0 {
                api.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
            }
            let mut sorted: Vec<_> = nodes.iter().copied().zip(0..).collect();
            sorted.sort_unstable();
            let index = |node| sorted[sorted.partition_point(|(other, _)| *other < node)].1;
            let edges = edges(api, graph)?.map(|(from, to, kind)| (index(from), index(to), kind));
            let described = nodes.iter().map(|node| describe(api, *node));
            let shape =
                Shape { nodes: described.collect::<Result<_, _>>()?, edges: edges.collect() };
            Ok(Self { graph, nodes, shape })
        }
    }
}

impl Shape {
    pub(crate) fn kernel(&self, node: usize) -> Option<RawKernel> {
        match self.nodes.get(node)? {
            Node::Kernel { function: [function, _], .. } => Some(RawKernel(*function as u64)),
            Node::Other(_) => None,
        }
    }

    /// Whether each node comes after those that it follows. An old driver does not give the edges.
    fn is_in_order(&self) -> bool {
        (self.nodes.len() < 2 || !self.edges.is_empty())
            && self.edges.iter().all(|(from, to, _)| from < to)
    }
}

/// The graph must be live. Before CUDA 12.3 the driver does not tell kinds of edge apart, and checks
/// them itself.
unsafe fn edges(
    api: &Api,
    graph: CUgraph,
) -> Result<impl Iterator<Item = (CUgraphNode, CUgraphNode, u64)>, Status> {
    // SAFETY: the caller's promise. Each list has the length that the driver gave, and an edge's data
    // has eight bytes.
    unsafe {
        let list = |from, to, kinds, count| {
            api.cuGraphGetEdges_v2(graph, from, to, kinds, count).unwrap_or(Ok(()))
        };
        let mut count = 0;
        list(ptr::null_mut(), ptr::null_mut(), ptr::null_mut(), &raw mut count)?;
        let (mut from, mut to, mut kinds) =
            (vec![ptr::null_mut(); count], vec![ptr::null_mut(); count], vec![0; count]);
        if count > 0 {
            list(from.as_mut_ptr(), to.as_mut_ptr(), kinds.as_mut_ptr(), &raw mut count)?;
        }
        Ok(from.into_iter().zip(to).zip(kinds).map(|((from, to), kind)| (from, to, kind)))
    }
}

// SAFETY: each method is the driver call of the same meaning, and `Shape` makes up for what the
// driver's update lets pass.
unsafe impl Captures for Context {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        self.with(|api| unsafe { api.cuStreamBeginCapture_v2(stream.as_ptr(), mode) })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawCapture> {
        // SAFETY: the stream is live, and nobody else has seen the graph.
        let capture = self.with(|api| unsafe {
            let graph = written(|graph| api.cuStreamEndCapture(stream.as_ptr(), graph))?;
            Capture::of(api, graph).inspect_err(|_| _ = api.cuGraphDestroy(graph))
        })?;
        Ok(RawCapture::from_ptr(Box::into_raw(Box::new(capture))))
    }

    unsafe fn instantiate(&self, capture: RawCapture) -> Result<RawGraph> {
        // SAFETY: the capture is live, and the driver writes a handle.
        self.with(|api| unsafe {
            let Capture { graph, nodes, shape } = &*capture.as_ptr();
            let executable = written(|at| api.cuGraphInstantiateWithFlags(at, *graph, 0))?;
            Ok(Graph::captured(executable, nodes, shape.clone()))
        })
    }

    unsafe fn update_from(&self, graph: RawGraph, capture: RawCapture) -> Result<bool> {
        // SAFETY: both are live, and the driver writes its findings.
        self.with(|api| unsafe {
            let (graph, capture): (&Graph, &Capture) = (&*graph.as_ptr(), &*capture.as_ptr());
            if graph.shape != capture.shape {
                return Ok(false);
            }
            let mut findings = mem::MaybeUninit::<CUgraphExecUpdateResultInfo>::zeroed();
            api.cuGraphExecUpdate_v2(graph.executable, capture.graph, findings.as_mut_ptr())
                .map(|()| true)
        })
    }

    unsafe fn rewritable(&self, capture: RawCapture, own: &[RawKernel]) -> Option<Rewritable> {
        // SAFETY: the capture is live.
        let Capture { nodes, shape, .. } = unsafe { &*capture.as_ptr() };
        if !shape.is_in_order() || shape.nodes.contains(&Node::Other(COPY)) {
            return None;
        }
        let fills = nodes.iter().zip(&shape.nodes).filter(|(_, it)| **it == Node::Other(FILL));
        // SAFETY: each is a fill's node, and the driver writes its parameters.
        let fills = self.with(|api| unsafe {
            let fill = |node| written(|fill| api.cuGraphMemsetNodeGetParams(node, fill));
            fills.map(|(&node, _)| Ok(DevicePtr(fill(node)?.dst))).collect()
        });
        let kernels: Vec<_> = (0..nodes.len()).map(|node| shape.kernel(node)).collect();
        Rewritable::find(&kernels, own, fills.ok()?)
    }

    unsafe fn rewrite_launch(
        &self,
        graph: RawGraph,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<()> {
        // SAFETY: the graph is live, and so is the capture that its nodes are of.
        self.with(|api| unsafe { (*graph.as_ptr::<Graph>()).rewrite(api, node, &launch) })
    }

    unsafe fn destroy_capture(&self, capture: RawCapture) -> Result<()> {
        // SAFETY: the handle is the box from `end_capture`, and this is its last use.
        unsafe {
            let capture = Box::from_raw(capture.as_ptr::<Capture>());
            self.with(|api| api.cuGraphDestroy(capture.graph))
        }
    }
}
