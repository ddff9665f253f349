//! Graphs, where the wrapped back end has them.

use std::mem::discriminant;

use streamfence_core::backend::{ComputeBackend, GraphNode, Graphs, RawGraph, RawStream, Work};
use streamfence_core::{Error, ErrorKind, Result};

use super::forward::translate;
use super::ledger::{Checked, Ledger};
use super::{Call, Instrumented, Object};

/// What must be live when a node runs.
#[derive(Clone, Copy)]
pub(super) enum Needs {
    Kernel(u64),
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, bytes: usize },
    Unknown,
}

impl Needs {
    fn of(work: Work<'_>) -> Self {
        match work {
            Work::Launch(launch) => Self::Kernel(launch.kernel.0),
            Work::Copy { to, from, bytes } => Self::Copy { to: to.0, from: from.0, bytes },
            Work::Fill { to, pattern, count } => {
                Self::Fill { to: to.0, bytes: count * pattern.width() }
            }
            _ => Self::Unknown,
        }
    }

    fn check(self, ledger: &Ledger) -> Checked {
        let memory = |address, bytes| ledger.range(Object::Memory, address, bytes);
        match self {
            Self::Kernel(kernel) => ledger.kernel(kernel).map(drop),
            Self::Copy { to, from, bytes } => memory(to, bytes).and(memory(from, bytes)),
            Self::Fill { to, bytes } => memory(to, bytes),
            Self::Unknown => Ok(()),
        }
    }
}

fn translate_work<'a>(ledger: &Ledger, work: Work<'a>) -> Checked<Work<'a>> {
    match work {
        Work::Launch(launch) => translate(ledger, launch).map(Work::Launch),
        _ => Needs::of(work).check(ledger).map(|()| work),
    }
}

/// A graph's inner handle, if those of its needs that `matters` are live.
fn whole(ledger: &mut Ledger, graph: RawGraph, matters: fn(&Needs) -> bool) -> Checked<RawGraph> {
    let entry = ledger.get(Object::Graph, graph.0)?;
    let (inner, needs) = (RawGraph(entry.inner), entry.needs.clone());
    needs.into_iter().filter(matters).try_for_each(|needs| needs.check(ledger)).map(|()| inner)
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
        let translated: Vec<_> = self.enter(Call::CreateGraph, |ledger| {
            let translated = nodes.iter().enumerate().map(|(index, node)| {
                let is_bad = |(at, edge)| edge >= &index || node.after[..at].contains(edge);
                if node.after.iter().enumerate().any(is_bad) {
                    return Err(format!("node {index} cannot follow {:?}", node.after));
                }
                Ok(GraphNode::new(translate_work(ledger, node.work)?, node.after))
            });
            translated.collect()
        })?;
        // SAFETY: the kernels and memory are live, and our caller vouches for the arguments.
        let graph = unsafe { self.inner_graphs()?.create_graph(&translated)? };
        let needs = nodes.iter().map(|node| Needs::of(node.work)).collect();
        Ok(RawGraph(self.ledger(|l| l.add(Object::Graph, graph.0, |entry| entry.needs = needs))))
    }

    unsafe fn update_node(&self, graph: RawGraph, node: usize, work: Work<'_>) -> Result<()> {
        let needs = Needs::of(work);
        let (inner, translated) = self.enter(Call::UpdateNode, |ledger| {
            let translated = translate_work(ledger, work)?;
            let entry = ledger.get(Object::Graph, graph.0)?;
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
        let (graphs, check) = (self.inner_graphs()?, |l: &mut Ledger| whole(l, graph, |_| true));
        // SAFETY: the stream, the graph and all that it needs are live.
        self.queue(Call::UploadGraph, stream, check, |s, g| unsafe { graphs.upload_graph(s, g) })
    }

    unsafe fn launch_graph(&self, stream: RawStream, graph: RawGraph) -> Result<()> {
        let (graphs, check) = (self.inner_graphs()?, |l: &mut Ledger| whole(l, graph, |_| true));
        // SAFETY: the stream, the graph and all that it needs are live.
        self.queue(Call::LaunchGraph, stream, check, |s, g| unsafe { graphs.launch_graph(s, g) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let graphs = self.inner_graphs()?;
        let remove = |ledger: &mut Ledger| {
            whole(ledger, graph, |needs| matches!(needs, Needs::Kernel(_)))?;
            ledger.remove(Object::Graph, graph.0).map(RawGraph)
        };
        // SAFETY: the graph and its kernels were live, and our caller promises that it is idle.
        self.destroy(Call::DestroyGraph, remove, |g| unsafe { graphs.destroy_graph(g) })
    }
}
