//! Stream capture.
//!
//! Only a straight line of nodes is accepted. HIP pairs the nodes of an update by their order, and
//! lets what follows a child graph wait for just one of its branches.
//!
//! No copy is accepted. A plain copy reads pageable memory within the call and a captured one much
//! later, and HIP does not tell the two ends of a captured copy.

use std::ptr;

use cubecl_hip_sys::{
    hipGraph_t, hipGraphNode_t, hipGraphNodeType_hipGraphNodeTypeEmpty as EMPTY,
    hipGraphNodeType_hipGraphNodeTypeKernel as KERNEL,
    hipGraphNodeType_hipGraphNodeTypeMemset as FILL, hipStream_t,
    hipStreamCaptureMode_hipStreamCaptureModeRelaxed as RELAXED,
    hipStreamCaptureStatus_hipStreamCaptureStatusNone as NOT_CAPTURING,
    hipStreamUpdateCaptureDependenciesFlags_hipStreamAddCaptureDependencies as ADD,
};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{
    Captures, Graphs, Launch, RawCapture, RawGraph, RawKernel, RawStream, Rewritable, Work,
};
use streamfence_core::{Error, ErrorKind, Result};

use crate::api::Api;
use crate::device::Context;
use crate::graph::Graph;
use crate::status::{CAPTURE_RUINED, Status};

/// What a [`RawCapture`] points to.
pub(crate) struct Capture {
    pub(crate) graph: hipGraph_t,
    pub(crate) nodes: Vec<hipGraphNode_t>,
    /// Each node's kernel, or nothing for a node of another kind.
    pub(crate) kernels: Vec<Option<RawKernel>>,
}

/// Whether a live stream is in a capture, even a ruined one.
pub(crate) unsafe fn is_capturing(api: &Api, stream: hipStream_t) -> Result<bool, Status> {
    let (mut graph, mut last) = (ptr::null_mut(), ptr::null());
    // SAFETY: the caller's promise. The runtime writes only to these variables.
    let status = unsafe {
        written(|at| {
            api.hipStreamGetCaptureInfo_v2(stream, at, &mut 0, &mut graph, &mut last, &mut 0)
        })
    };
    Ok(status? != NOT_CAPTURING)
}

/// The graph must be live.
unsafe fn nodes_of(api: &Api, graph: hipGraph_t) -> Result<Vec<hipGraphNode_t>, Status> {
    // SAFETY: the runtime writes a count, and then that many handles.
    unsafe {
        let mut count = written(|count| api.hipGraphGetNodes(graph, ptr::null_mut(), count))?;
        let mut nodes = vec![ptr::null_mut(); count];
        if count > 0 {
            api.hipGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)?;
        }
        Ok(nodes)
    }
}

/// The nodes' kernels, if they are kernels and fills that each follow the one before.
unsafe fn line_of(
    api: &Api,
    nodes: &[hipGraphNode_t],
) -> Result<Option<Vec<Option<RawKernel>>>, Status> {
    let mut kernels = Vec::with_capacity(nodes.len());
    for (index, &node) in nodes.iter().enumerate() {
        // SAFETY: the caller's nodes are live. The runtime writes no more handles than it counted.
        unsafe {
            let mut count = written(|n| api.hipGraphNodeGetDependencies(node, ptr::null_mut(), n))?;
            let follows = |count| written(|at| api.hipGraphNodeGetDependencies(node, at, count));
            if count != index.min(1) || (index > 0 && follows(&raw mut count)? != nodes[index - 1])
            {
                return Ok(None);
            }
            kernels.push(match written(|kind| api.hipGraphNodeGetType(node, kind))? {
                KERNEL => {
                    let launch = written(|launch| api.hipGraphKernelNodeGetParams(node, launch))?;
                    Some(RawKernel::from_ptr(launch.func))
                }
                FILL | EMPTY => None,
                _ => return Ok(None),
            });
        }
    }
    Ok(Some(kernels))
}

type Line = (Vec<hipGraphNode_t>, Vec<Option<RawKernel>>);

/// Looks at a capture that has not ended, and joins its branches if it has any. Ending one with a
/// loose branch would leave the stream capturing for good, into a graph that has been freed.
unsafe fn inspect(api: &Api, stream: hipStream_t) -> Result<Option<Line>, Status> {
    let (mut graph, mut last, mut count) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: the stream is live. So are its graph and its list of last nodes, until this thread
    // changes the capture.
    unsafe {
        api.hipStreamGetCaptureInfo_v2(stream, &mut 0, &mut 0, &mut graph, &mut last, &mut count)?;
        if graph.is_null() {
            return Ok(None);
        }
        let mut nodes = nodes_of(api, graph)?;
        // A line may have been continued on another stream.
        let is_joined = nodes.last().is_none_or(|&end| (0..count).any(|at| *last.add(at) == end));
        let line = if is_joined { line_of(api, &nodes) } else { Ok(None) };
        if !matches!(line, Ok(Some(_))) {
            api.hipStreamUpdateCaptureDependencies(stream, nodes.as_mut_ptr(), nodes.len(), ADD)?;
        }
        Ok(line?.map(|kernels| (nodes, kernels)))
    }
}

/// A ruined stream refuses all work even after its capture has ended, until another one ends well.
unsafe fn revive(api: &Api, stream: hipStream_t) -> Result<(), Status> {
    // SAFETY: the caller's stream is live, and nobody else sees the empty graph.
    unsafe {
        loop {
            api.hipStreamBeginCapture(stream, RELAXED)?;
            match written(|graph| api.hipStreamEndCapture(stream, graph)) {
                // Another thread has waited for the device between these two calls.
                Err(status) if status.code == CAPTURE_RUINED => std::thread::yield_now(),
                ended => return api.hipGraphDestroy(ended?),
            }
        }
    }
}

/// This thread must be capturing the stream.
unsafe fn end(api: &Api, stream: hipStream_t) -> Result<Option<Capture>, Status> {
    // SAFETY: the caller's promise. A graph that is not returned is seen by nobody else.
    unsafe {
        let line = inspect(api, stream);
        match (written(|graph| api.hipStreamEndCapture(stream, graph)), line) {
            (Ok(graph), Ok(Some((nodes, kernels)))) => Ok(Some(Capture { graph, nodes, kernels })),
            (Ok(graph), line) => api.hipGraphDestroy(graph).and(line).map(|_| None),
            (Err(status), _) if status.code == CAPTURE_RUINED => {
                revive(api, stream).and(Err(status))
            }
            (Err(status), _) => Err(status),
        }
    }
}

// SAFETY: a capture is a line of kernels and fills, which a graph runs in order. Events are
// recorded by escorts, so no use of one meets a capture.
unsafe impl Captures for Context {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live.
        self.with(|api| unsafe { api.hipStreamBeginCapture(stream.as_ptr(), RELAXED) })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawCapture> {
        // SAFETY: this thread began the capture.
        let capture = self.with(|api| unsafe { end(api, stream.as_ptr()) })?.ok_or_else(|| {
            let message = "the captured work is not one line of kernels and fills";
            Error::new(ErrorKind::Unsupported, message)
        })?;
        Ok(RawCapture::from_ptr(Box::into_raw(Box::new(capture))))
    }

    unsafe fn instantiate(&self, capture: RawCapture) -> Result<RawGraph> {
        // SAFETY: the capture is live, and so are its kernels and memory.
        self.with(|api| unsafe { Graph::of_capture(api, &*capture.as_ptr()) }).map(Graph::into_raw)
    }

    unsafe fn update_from(&self, graph: RawGraph, capture: RawCapture) -> Result<bool> {
        // SAFETY: both are live, and only this thread is using the graph.
        self.with(|api| unsafe { (*graph.as_ptr::<Graph>()).update_from(api, &*capture.as_ptr()) })
    }

    unsafe fn rewritable(&self, capture: RawCapture, own: &[RawKernel]) -> Option<Rewritable> {
        // SAFETY: the capture is live.
        let Capture { kernels, .. } = unsafe { &*capture.as_ptr() };
        // Nothing has shown that a graph with a fill can be changed in flight.
        Rewritable::find(kernels, own, Vec::new()).filter(|_| !kernels.contains(&None))
    }

    unsafe fn rewrite_launch(
        &self,
        graph: RawGraph,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<()> {
        // SAFETY: the node is a kernel's, and the capture that it is of is live.
        unsafe { self.update_node(graph, node, Work::Launch(launch)) }
    }

    unsafe fn destroy_capture(&self, capture: RawCapture) -> Result<()> {
        // SAFETY: the handle is the box from `end_capture`, and this is its last use.
        unsafe {
            let capture = Box::from_raw(capture.as_ptr::<Capture>());
            self.with(|api| api.hipGraphDestroy(capture.graph))
        }
    }
}
