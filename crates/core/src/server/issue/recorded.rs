//! A recorded graph as the server knows it, and its native form on one stream.
//!
//! A plain native call cannot be a node, so the steps are split around each into segments, and each
//! segment is one native graph. A batched call is captured once, and is a node like any other.

use std::ops::Range;
use std::sync::Arc;

use super::library::{Call, Library};
use crate::backend::{DevicePtr, GraphNode, Launch, PackedArgs, Pattern, RawKernel, Work};
use crate::driver::{Capture, Driver, NativeGraph};
use crate::server::Server;
use crate::util::error::Site;
use crate::{LaunchConfig, Result};

/// One node, and the call that recorded it.
pub(crate) struct Step {
    pub(crate) kind: StepKind,
    pub(crate) site: Site,
}

pub(crate) enum StepKind {
    Launch(RawKernel, LaunchConfig, PackedArgs),
    Copy { to: DevicePtr, from: DevicePtr, bytes: usize },
    Fill { to: DevicePtr, pattern: Pattern, bytes: usize },
    Call { call: Call, is_batched: bool },
}

impl Step {
    /// As it was recorded, so perhaps opted in to overlap.
    pub(crate) fn launch(&self) -> Option<Launch<'_>> {
        let StepKind::Launch(kernel, config, ref args) = self.kind else { return None };
        Some(Launch::new(kernel, config, args))
    }

    /// Nothing for a call. A launch overlaps if it is given a kernel for that.
    fn work(&self, overlapping: Option<RawKernel>) -> Option<Work<'_>> {
        match self.kind {
            StepKind::Launch(..) => Some(Work::Launch(self.launch()?.overlapping(overlapping))),
            StepKind::Copy { to, from, bytes } => Some(Work::Copy { to, from, bytes }),
            StepKind::Fill { to, pattern, bytes } => {
                Some(Work::Fill { to, pattern, count: bytes / pattern.width() })
            }
            StepKind::Call { .. } => None,
        }
    }

    pub(crate) fn batched_call(&self) -> Option<&Call> {
        if let StepKind::Call { call, is_batched: true } = &self.kind { Some(call) } else { None }
    }
}

/// A graph as it was at one moment. The order of its steps is a valid order to run them in.
pub(crate) struct Snapshot {
    pub(crate) steps: Vec<Arc<Step>>,
    /// The steps that each one follows.
    pub(crate) after: Arc<[Vec<usize>]>,
}

/// A graph's kernels, and what keeps their modules loaded.
pub(crate) struct Kernels {
    pub(crate) raw: Vec<RawKernel>,
    pub(crate) _owners: Box<dyn Send + Sync>,
}

/// The kernel that each step overlaps with, if any.
pub(crate) type Overlaps = Arc<[Option<RawKernel>]>;

/// The native graphs of a snapshot. Steps that none of them covers go one by one.
pub(crate) struct Segments {
    graphs: Vec<Segment>,
    /// What the nodes hold at present.
    snapshot: Arc<Snapshot>,
    overlaps: Overlaps,
    /// Dropped after the graphs, so that no module is unloaded before them.
    _kernels: Arc<Kernels>,
}

struct Segment {
    steps: Range<usize>,
    overlapped: usize,
    graph: NativeGraph,
}

impl Segments {
    /// That takes milliseconds, so it is not for a server thread. Batched calls are captured if there
    /// is a `library`. Whatever the driver refuses is left out.
    pub(crate) fn build(
        driver: &Arc<Driver>,
        snapshot: Arc<Snapshot>,
        overlaps: Overlaps,
        kernels: Arc<Kernels>,
        mut library: Option<&mut Library<'_>>,
    ) -> Self {
        let mut capture = |step: &Step| {
            let (call, library) = step.batched_call().zip(library.as_mut())?;
            library.capture(|library| library.call(call, None).map(drop)).ok()
        };
        let captures: Vec<Option<Capture>> =
            snapshot.steps.iter().map(|step| capture(step)).collect();
        let work: Vec<_> = (snapshot.steps.iter().zip(&captures).zip(&*overlaps))
            .map(|((step, capture), kernel)| {
                capture.as_ref().map(Capture::work).or_else(|| step.work(*kernel))
            })
            .collect();
        let (mut graphs, mut start) = (Vec::new(), 0);
        for segment in work.split(Option::is_none) {
            let (steps, work) = (start..start + segment.len(), segment.iter().flatten().copied());
            start = steps.end + 1;
            if !steps.is_empty()
                && let Ok(graph) = build_segment(driver, work, &snapshot.after, steps.clone())
            {
                let overlapped = overlaps[steps.clone()].iter().flatten().count();
                graphs.push(Segment { steps, overlapped, graph });
            }
        }
        drop(work);
        Self { graphs, snapshot, overlaps, _kernels: kernels }
    }

    /// Rewrites the nodes that differ from `new`, and returns whether that was enough.
    pub(crate) fn follow(&mut self, new: &Arc<Snapshot>, server: &Server) -> bool {
        if Arc::ptr_eq(&self.snapshot, new) {
            return true;
        }
        let old = std::mem::replace(&mut self.snapshot, Arc::clone(new));
        let has_same_edges = Arc::ptr_eq(&old.after, &new.after) || old.after == new.after;
        has_same_edges
            && self.graphs.iter_mut().all(|Segment { steps, graph, .. }| {
                let mut pairs =
                    old.steps[steps.clone()].iter().zip(&new.steps[steps.clone()]).enumerate();
                pairs.all(|(node, (old, new))| {
                    let kernel = self.overlaps[steps.start + node];
                    Arc::ptr_eq(old, new)
                        || keeps_overlap(old, new, kernel, server)
                            && new.work(kernel).is_some_and(|work| graph.update(node, work).is_ok())
                })
            })
    }

    pub(crate) fn overlaps(&self) -> &Overlaps {
        &self.overlaps
    }

    /// The graph that begins with this step, its number of steps, and how many of those overlap.
    pub(crate) fn starting_at(&mut self, step: usize) -> Option<(&mut NativeGraph, usize, usize)> {
        let index = self.graphs.binary_search_by_key(&step, |segment| segment.steps.start).ok()?;
        let Segment { steps, overlapped, graph } = &mut self.graphs[index];
        Some((graph, steps.len(), *overlapped))
    }
}

/// Whether a node may go on overlapping with `kernel`, or not at all, now that its step has changed.
fn keeps_overlap(old: &Step, new: &Step, kernel: Option<RawKernel>, server: &Server) -> bool {
    let Some((old, new)) = old.launch().zip(new.launch()) else { return true };
    let still_suits = || server.suits_overlap(&new.config);
    !server.config.overlap
        || old.config.overlap == new.config.overlap && (kernel.is_none() || still_suits())
}

fn build_segment<'a>(
    driver: &Arc<Driver>,
    work: impl Iterator<Item = Work<'a>> + Clone,
    after: &[Vec<usize>],
    steps: Range<usize>,
) -> Result<NativeGraph> {
    let is_call = work.clone().map(|work| matches!(work, Work::Captured(_)));
    let edges = edges_within(&after[steps.clone()], steps.start, is_call);
    let nodes: Vec<_> = work.zip(&edges).map(|(work, after)| GraphNode::new(work, after)).collect();
    NativeGraph::new(driver, &nodes)
}

/// The edges of the segment that begins at step `start`. The stream sees to those from earlier ones.
fn edges_within(
    after: &[Vec<usize>],
    start: usize,
    is_call: impl Iterator<Item = bool>,
) -> Vec<Vec<usize>> {
    let mut last_call = None;
    let edges = after.iter().zip(is_call).enumerate().map(|(node, (after, is_call))| {
        let mut edges: Vec<_> = after.iter().filter_map(|step| step.checked_sub(start)).collect();
        // Calls may share a workspace through their state, so they never run side by side.
        if is_call && let Some(call) = last_call.replace(node).filter(|call| !edges.contains(call))
        {
            edges.push(call);
        }
        edges
    });
    edges.collect()
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_segment_drops_earlier_edges_and_puts_its_calls_in_a_row() {
        let after = [vec![3], vec![], vec![2, 6], vec![5, 7], vec![]];
        let edges = edges_within(&after, 5, [true, false, true, true, false].into_iter());
        assert_eq!(edges, [vec![], vec![], vec![1, 0], vec![0, 2], vec![]]);
    }
}
