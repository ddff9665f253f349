//! Chains of kernels. On CUDA, a graph's node can take another kernel, so they are plain graphs.

use streamfence_core::Result;
use streamfence_core::backend::support::with_chain_nodes;
use streamfence_core::backend::{
    Chains, GraphNode, Graphs, Launch, RawChain, RawEvent, RawGraph, RawStream, Work,
};

use crate::device::Context;
use crate::graph::Graph;

// SAFETY: each node depends on the one before, or on those that the caller names.
unsafe impl Chains for Context {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        // SAFETY: the caller's launches are valid.
        let graph = with_chain_nodes(launches, |nodes| unsafe { self.create_graph(nodes) })?;
        Ok(RawChain(graph.0))
    }

    unsafe fn create_branched_chain(
        &self,
        launches: &[Launch<'_>],
        after: &[Vec<usize>],
    ) -> Result<RawChain> {
        let node = |index: usize| GraphNode::new(Work::Launch(launches[index]), &after[index]);
        let nodes: Vec<_> = (0..launches.len()).map(node).collect();
        // SAFETY: the caller's launches and edges are valid.
        Ok(RawChain(unsafe { self.create_graph(&nodes) }?.0))
    }

    unsafe fn create_chain_with_events(
        &self,
        launches: &[Launch<'_>],
        events: &[RawEvent],
    ) -> Result<Option<RawChain>> {
        // SAFETY: the caller's launches are valid, and its events outlive the chain.
        let graph = with_chain_nodes(launches, |nodes| unsafe {
            self.create_graph_with_events(nodes, events)
        })?;
        Ok(Some(RawChain(graph.0)))
    }

    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.rewrite_nodes(chain, &mut [(node, launch)].into_iter()) }
    }

    /// A thread of the application's makes four more calls each time that it enters the context.
    unsafe fn rewrite_nodes(
        &self,
        chain: RawChain,
        nodes: &mut dyn Iterator<Item = (usize, Launch<'_>)>,
    ) -> Result<()> {
        // SAFETY: the chain is a live graph of kernels, and the caller's launches are valid.
        self.with(|api| unsafe {
            let graph: &mut Graph = &mut *chain.as_ptr();
            for (node, launch) in nodes {
                graph.rewrite(api, node, launch)?;
            }
            Ok(())
        })
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: the chain is a live graph.
        unsafe { self.launch_graph(stream, RawGraph(chain.0)) }
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: the chain is a graph that is not in flight.
        unsafe { self.destroy_graph(RawGraph(chain.0)) }
    }
}
