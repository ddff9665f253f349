//! The capability behind batched native calls.

use super::{Launch, RawCapture, RawGraph, RawKernel, RawStream};
use crate::Result;

/// Capturing what is queued on a stream, by us or by other libraries, in place of running it.
///
/// The back end must have [`Graphs`](super::Graphs) too. Their methods launch and destroy the graphs
/// that are made here, and take a capture as a [node](super::Work::Captured).
///
/// Only streams that the back end made with [`NON_BLOCKING`](crate::StreamFlags::NON_BLOCKING) are
/// captured. One thread begins a capture, queues launches and other libraries' calls, and ends it.
/// Meanwhile other threads may query, and wait for, events that were recorded on the stream before.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). Nothing runs that is queued during a capture.
/// Launching a graph of a capture must have the effect that this work would have had.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait Captures: Send + Sync {
    /// Starts a capture that restricts no thread's other calls more than the driver insists.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()>;

    /// Ends the capture, and leaves the stream fit for use whatever the result. It fails if the
    /// capture was ruined, or holds anything but kernels, fills and copies within the device. A
    /// back end that cannot tell where a copy's ends are refuses every copy.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawCapture>;

    /// Builds a graph of a capture, which may be empty. It needs the capture only to be rewritten.
    unsafe fn instantiate(&self, capture: RawCapture) -> Result<RawGraph>;

    /// Makes a graph from [`instantiate`](Self::instantiate) do the work of another capture.
    /// Launches of it that are still in flight are neither changed nor waited for.
    ///
    /// It gives false, and leaves the graph as it was, if the two differ in shape or a node would
    /// keep anything of its earlier work. After an error the graph is only fit to be destroyed.
    unsafe fn update_from(&self, graph: RawGraph, capture: RawCapture) -> Result<bool>;

    /// The nodes that the server's own launches have made, given their kernels in order.
    ///
    /// It gives nothing if it cannot tell, or if the capture holds anything but kernels. Otherwise a
    /// graph of the capture may be launched again after its memory has been freed and allocated anew.
    unsafe fn find_launches(
        &self,
        capture: RawCapture,
        kernels: &[RawKernel],
    ) -> Option<Vec<usize>>;

    /// Gives a node from [`find_launches`](Self::find_launches) another launch, with the same kernel
    /// and cluster size. The capture that the graph was first built from is still live. Launches in
    /// flight and errors are as for [`update_from`](Self::update_from).
    unsafe fn rewrite_launch(&self, graph: RawGraph, node: usize, launch: Launch<'_>)
    -> Result<()>;

    /// Destroys a capture.
    unsafe fn destroy_capture(&self, capture: RawCapture) -> Result<()>;
}
