//! The capability behind batched native calls.

use super::{DevicePtr, Launch, RawCapture, RawGraph, RawKernel, RawStream};
use crate::Result;

/// What the server must know of a capture, to launch its graph again without capturing anew.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rewritable {
    /// The node of each of the server's launches.
    pub nodes: Vec<usize>,
    /// Where each fill begins.
    pub fills: Vec<DevicePtr>,
}

impl Rewritable {
    /// Finds our `own` launches among the `kernels` of all nodes, which come after those that they
    /// follow. There is no telling if a library has launched one of the same kernels.
    pub fn find(
        kernels: &[Option<RawKernel>],
        own: &[RawKernel],
        fills: Vec<DevicePtr>,
    ) -> Option<Self> {
        let ours = |(node, kernel): (usize, &Option<_>)| {
            Some((node, kernel.filter(|it| own.contains(it))?))
        };
        let (nodes, found): (_, Vec<_>) = kernels.iter().enumerate().filter_map(ours).unzip();
        (found == own).then_some(Self { nodes, fills })
    }
}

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

    /// Describes a capture whose graph can be launched again with other arguments, given the kernels
    /// of the server's own launches in order. It must hold only kernels and fills.
    unsafe fn rewritable(&self, capture: RawCapture, kernels: &[RawKernel]) -> Option<Rewritable>;

    /// Gives a node from [`rewritable`](Self::rewritable) another launch, with the same kernel
    /// and cluster size. The capture that the graph was first built from is still live. Launches in
    /// flight and errors are as for [`update_from`](Self::update_from).
    unsafe fn rewrite_launch(&self, graph: RawGraph, node: usize, launch: Launch<'_>)
    -> Result<()>;

    /// Destroys a capture.
    unsafe fn destroy_capture(&self, capture: RawCapture) -> Result<()>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_launches_are_found_only_if_nobody_else_has_their_kernels() {
        let find = |all: [u64; 5]| {
            let kernels = all.map(|kernel| (kernel > 0).then_some(RawKernel(kernel)));
            Rewritable::find(&kernels, &[1, 2, 1].map(RawKernel), Vec::new()).map(|it| it.nodes)
        };
        assert_eq!(find([1, 0, 2, 1, 8]), Some(vec![0, 2, 3]));
        assert_eq!(
            [[1, 2, 2, 1, 8], [1, 9, 2, 9, 8], [2, 1, 1, 9, 9]].map(find),
            [None, None, None]
        );
    }
}
