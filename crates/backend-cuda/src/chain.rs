//! Chains of kernels: graphs whose nodes take other kernels, within the [limits](crate::node).

use cudarc::driver::sys::CUgraphExec;
use streamfence_core::Result;
use streamfence_core::backend::support::with_chain_nodes;
use streamfence_core::backend::{
    Chains, GraphNode, Launch, OwnedLaunch, RawChain, RawEvent, RawStream, Work,
};

use crate::api::Api;
use crate::device::Context;
use crate::graph::Graph;
use crate::node::Fit;
use crate::status::Status;

/// What a [`RawChain`] points to.
struct Chain {
    graph: Graph,
    /// What each node holds, for when the graph has to be enlarged.
    launches: Vec<OwnedLaunch>,
    /// Executables that may still be in flight: at most one for each size of arguments that it has met.
    outgrown: Vec<CUgraphExec>,
}

impl Chain {
    fn raw(graph: Graph, launches: &[Launch<'_>]) -> RawChain {
        let launches = launches.iter().copied().map(OwnedLaunch::from).collect();
        RawChain::from_ptr(Box::into_raw(Box::new(Self { graph, launches, outgrown: Vec::new() })))
    }

    /// The launch's kernel must be live, and so must all that the chain has held.
    #[inline]
    unsafe fn rewrite(
        &mut self,
        api: &Api,
        node: usize,
        launch: &Launch<'_>,
    ) -> Result<(), Status> {
        // SAFETY: the caller's promise.
        let fit = unsafe { self.graph.try_rewrite(api, node, launch) }?;
        if fit == Fit::OtherKind {
            return Err(Status::OTHER_NODE);
        }
        self.launches[node].set(launch);
        if fit == Fit::TooLarge {
            // SAFETY: the caller's promise.
            unsafe {
                self.outgrown.push(self.graph.enlarge(api, launch)?);
                for (node, held) in self.launches.iter().enumerate() {
                    self.graph.rewrite(api, node, &held.borrow())?;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: each node depends on the one before, or on those that the caller names. CUDA applies a
// rewrite only to later launches.
unsafe impl Chains for Context {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        // SAFETY: the caller's launches are valid.
        let graph = with_chain_nodes(launches, |nodes| unsafe { Graph::new(self, nodes, &[]) })?;
        Ok(Chain::raw(graph, launches))
    }

    unsafe fn create_branched_chain(
        &self,
        launches: &[Launch<'_>],
        after: &[Vec<usize>],
    ) -> Result<RawChain> {
        let node = |index: usize| GraphNode::new(Work::Launch(launches[index]), &after[index]);
        let nodes: Vec<_> = (0..launches.len()).map(node).collect();
        // SAFETY: the caller's launches and edges are valid.
        Ok(Chain::raw(unsafe { Graph::new(self, &nodes, &[]) }?, launches))
    }

    unsafe fn create_chain_with_events(
        &self,
        launches: &[Launch<'_>],
        events: &[RawEvent],
    ) -> Result<Option<RawChain>> {
        // SAFETY: the caller's launches are valid, and its events outlive the chain.
        let graph = with_chain_nodes(launches, |nodes| unsafe { Graph::new(self, nodes, events) })?;
        Ok(Some(Chain::raw(graph, launches)))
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
        // SAFETY: the chain and the launches are valid, and no module goes while a chain has its kernel.
        self.with(|api| unsafe {
            let chain: &mut Chain = &mut *chain.as_ptr();
            for (node, launch) in nodes {
                chain.rewrite(api, node, &launch)?;
            }
            Ok(())
        })
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: the caller's handles are live.
        self.with(|api| unsafe {
            api.cuGraphLaunch((*chain.as_ptr::<Chain>()).graph.executable, stream.as_ptr())
        })
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: the handle is the box from `Chain::raw`, and none of its executables is in flight.
        unsafe {
            let Chain { graph, outgrown, .. } = *Box::from_raw(chain.as_ptr());
            self.with(|api| {
                let earlier = outgrown.into_iter().map(|old| api.cuGraphExecDestroy(old));
                earlier.fold(graph.destroy(api), Result::and)
            })
        }
    }
}
