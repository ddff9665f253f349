//! A native graph.

use std::sync::Arc;

use super::capture::captures;
use super::{Capture, Driver, NativeStream};
use crate::backend::{ComputeBackend, GraphNode, Graphs, Launch, RawGraph, Work};
use crate::{Error, ErrorKind, Result};

/// Its work is as for [`NativeStream`]. It must not be in flight when it is dropped, and its
/// kernels must outlive it.
pub(crate) struct NativeGraph {
    driver: Arc<Driver>,
    raw: RawGraph,
}

fn graphs(backend: &dyn ComputeBackend) -> Result<&dyn Graphs> {
    backend.graphs().ok_or_else(|| Error::new(ErrorKind::Unsupported, "the back end has no graphs"))
}

impl NativeGraph {
    pub(crate) fn new(driver: &Arc<Driver>, nodes: &[GraphNode<'_>]) -> Result<Self> {
        // SAFETY: see the type.
        let raw = driver.call(|backend| unsafe { graphs(backend)?.create_graph(nodes) })?;
        Ok(Self { driver: Arc::clone(driver), raw })
    }

    pub(crate) fn instantiate(capture: &Capture) -> Result<Self> {
        // SAFETY: the capture's owner is alive.
        let raw = capture
            .driver
            .call(|backend| unsafe { captures(backend)?.instantiate(capture.raw) })?;
        Ok(Self { driver: Arc::clone(&capture.driver), raw })
    }

    /// For a graph that was made from a capture. Returns whether this one fits it.
    pub(crate) fn update_from(&mut self, capture: &Capture) -> Result<bool> {
        // SAFETY: both owners are alive.
        self.driver.call(|backend| unsafe { captures(backend)?.update_from(self.raw, capture.raw) })
    }

    /// For a graph whose first capture is alive.
    pub(crate) fn rewrite_launch(&mut self, node: usize, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the owner is alive, and see the type.
        self.driver.call(|b| unsafe { captures(b)?.rewrite_launch(self.raw, node, launch) })
    }

    pub(crate) fn update(&mut self, node: usize, work: Work<'_>) -> Result<()> {
        // SAFETY: the owner is alive, and see the type.
        self.driver.call(|backend| unsafe { graphs(backend)?.update_node(self.raw, node, work) })
    }

    pub(crate) fn upload(&mut self, stream: &NativeStream) -> Result<()> {
        // SAFETY: both owners are alive.
        self.driver.call(|backend| unsafe { graphs(backend)?.upload_graph(stream.raw, self.raw) })
    }

    pub(crate) fn launch(&mut self, stream: &NativeStream) -> Result<()> {
        // SAFETY: both owners are alive, and every node is that of a submitted replay.
        self.driver.call(|backend| unsafe { graphs(backend)?.launch_graph(stream.raw, self.raw) })
    }
}

impl Drop for NativeGraph {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the graph is not in flight.
        self.driver.destroy(|backend| unsafe { graphs(backend)?.destroy_graph(self.raw) });
    }
}
