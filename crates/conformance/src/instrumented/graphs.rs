//! Graphs, where the wrapped back end has them.

use std::mem::discriminant;

use streamfence_core::backend::{ComputeBackend, GraphNode, Graphs, RawGraph, RawStream, Work};
use streamfence_core::{Error, ErrorKind, Result};

use super::forward::require;
use super::ledger::{Checked, Ledger};
use super::overlap::{check_rewrite, translate_node};
use super::{Call, Instrumented, Object, captures};

/// How a graph came about, which decides what may be done with it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Nodes,
    /// With the capture that it was first built from.
    Capture(u64),
    FailedUpdate,
}

/// What must be live when a node runs.
#[derive(Clone)]
pub(super) enum Needs {
    Kernel(u64),
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, bytes: usize },
    Captured(Vec<Needs>),
    Unknown,
}

impl Needs {
    pub(super) fn check(&self, ledger: &Ledger, memory_too: bool) -> Checked {
        let memory = |address, bytes| match memory_too {
            true => ledger.range(Object::Memory, address, bytes),
            false => Ok(()),
        };
        match *self {
            Self::Kernel(kernel) => ledger.kernel(kernel).map(drop),
            Self::Copy { to, from, bytes } => memory(to, bytes).and(memory(from, bytes)),
            Self::Fill { to, bytes } => memory(to, bytes),
            Self::Captured(ref all) => all.iter().try_for_each(|one| one.check(ledger, memory_too)),
            Self::Unknown => Ok(()),
        }
    }
}

/// The work with the wrapped back end's handles, and what it needs.
fn translate_work<'a>(ledger: &mut Ledger, work: Work<'a>) -> Checked<(Work<'a>, Needs)> {
    let (work, needs) = match work {
        Work::Launch(launch) => {
            (Work::Launch(translate_node(ledger, launch)?), Needs::Kernel(launch.kernel.0))
        }
        Work::Copy { to, from, bytes } => (work, Needs::Copy { to: to.0, from: from.0, bytes }),
        Work::Fill { to, pattern, count } => {
            (work, Needs::Fill { to: to.0, bytes: count * pattern.width() })
        }
        Work::Captured(capture) => {
            let (inner, needs) = captures::whole(ledger, capture)?;
            (Work::Captured(inner), Needs::Captured(needs))
        }
        _ => (work, Needs::Unknown),
    };
    needs.check(ledger, true).map(|()| (work, needs))
}

pub(super) fn check_edges(node: usize, after: &[usize]) -> Checked {
    let is_bad = |(at, edge)| edge >= &node || after[..at].contains(edge);
    match after.iter().enumerate().any(is_bad) {
        true => Err(format!("node {node} cannot follow {after:?}")),
        false => Ok(()),
    }
}

/// A graph's inner handle, if its kernels are live. To run, it needs its memory too.
fn whole(ledger: &mut Ledger, graph: RawGraph, to_run: bool) -> Checked<RawGraph> {
    let entry = ledger.get(Object::Graph, graph.0)?;
    require(!to_run || entry.origin != Origin::FailedUpdate, "the graph's update has failed")?;
    let (inner, needs) = (RawGraph(entry.inner), entry.needs.clone());
    needs.iter().try_for_each(|needs| needs.check(ledger, to_run)).map(|()| inner)
}

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_graphs(&self) -> Result<&dyn Graphs> {
        (self.inner.graphs())
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the wrapped back end has no graphs"))
    }
}

// SAFETY: each method does what the wrapped back end does, or fails with nothing queued.
unsafe impl<B: ComputeBackend> Graphs for Instrumented<B> {
    unsafe fn create_graph(&self, nodes: &[GraphNode<'_>]) -> Result<RawGraph> {
        let (translated, needs): (Vec<_>, Vec<_>) = self.enter(Call::CreateGraph, |ledger| {
            let translated = nodes.iter().enumerate().map(|(index, node)| {
                check_edges(index, node.after)?;
                let (work, needs) = translate_work(ledger, node.work)?;
                Ok((GraphNode::new(work, node.after), needs))
            });
            translated.collect()
        })?;
        // SAFETY: the kernels and memory are live, and our caller vouches for the arguments.
        let graph = unsafe { self.inner_graphs()?.create_graph(&translated)? };
        let overlaps =
            |node: &GraphNode<'_>| matches!(node.work, Work::Launch(l) if l.config.overlap);
        let described = (needs, nodes.iter().map(overlaps).collect());
        Ok(RawGraph(
            self.ledger(|l| l.add(Object::Graph, graph.0, |e| (e.needs, e.overlaps) = described)),
        ))
    }

    unsafe fn update_node(&self, graph: RawGraph, node: usize, work: Work<'_>) -> Result<()> {
        let (inner, translated) = self.enter(Call::UpdateNode, |ledger| {
            let (translated, needs) = translate_work(ledger, work)?;
            let entry = ledger.get(Object::Graph, graph.0)?;
            let captured = entry.origin != Origin::Nodes || matches!(work, Work::Captured(_));
            require(!captured, "captured work is not updated by the node")?;
            if let Work::Launch(launch) = work {
                check_rewrite(&entry.overlaps, node, launch)?;
            }
            let old =
                entry.needs.get_mut(node).filter(|old| discriminant(*old) == discriminant(&needs));
            // If the update fails, the graph is not launched again.
            *old.ok_or_else(|| format!("the graph has no node {node} of that kind"))? = needs;
            Ok((RawGraph(entry.inner), translated))
        })?;
        // SAFETY: the graph and the node exist, and our caller vouches for the arguments.
        unsafe { self.inner_graphs()?.update_node(inner, node, translated) }
    }

    unsafe fn upload_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        let (graphs, check) = (self.inner_graphs()?, |l: &mut Ledger| whole(l, graph, true));
        // SAFETY: the stream, the graph and all that it needs are live.
        self.queue(Call::UploadGraph, stream, check, |s, g| unsafe { graphs.upload_graph(s, g) })
    }

    unsafe fn launch_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        let (graphs, check) = (self.inner_graphs()?, |l: &mut Ledger| whole(l, graph, true));
        // SAFETY: the stream, the graph and all that it needs are live.
        self.queue(Call::LaunchGraph, stream, check, |s, g| unsafe { graphs.launch_graph(s, g) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let graphs = self.inner_graphs()?;
        let remove = |ledger: &mut Ledger| {
            whole(ledger, graph, false)?;
            ledger.remove(Object::Graph, graph.0).map(RawGraph)
        };
        // SAFETY: the graph and its kernels were live, and our caller promises that it is idle.
        self.destroy(Call::DestroyGraph, remove, |g| unsafe { graphs.destroy_graph(g) })
    }
}
