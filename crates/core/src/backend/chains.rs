//! The capability behind automatic batching.

use super::{Launch, RawChain, RawEvent, RawStream};
use crate::Result;

/// Graphs of kernels that run one after another, and whose nodes can be rewritten.
///
/// One thread at a time uses a given chain, always with the same stream. If a method fails, the
/// server stops using the chain and sends the same launches out one by one.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). Launching a chain must have the effect of
/// launching its nodes in order, as they are at that moment, except that a branched one's may run
/// in any order that its edges allow.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait Chains: Send + Sync {
    /// Builds a chain with a node for each launch.
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain>;

    /// Builds a chain in which a launch need follow only the ones that `after` lists for it: distinct
    /// indices, each lower than its own. By default they run in order all the same.
    unsafe fn create_branched_chain(
        &self,
        launches: &[Launch<'_>],
        after: &[Vec<usize>],
    ) -> Result<RawChain> {
        let _ = after;
        // SAFETY: the caller's launches are valid.
        unsafe { self.create_chain(launches) }
    }

    /// Builds a chain that also records an event behind each launch, or gives none if the driver has
    /// no such chains. Each launch of it does to each event what `record_event` would there. The
    /// events are [`Polled`](super::EventKind::Polled), and outlive the chain.
    unsafe fn create_chain_with_events(
        &self,
        launches: &[Launch<'_>],
        events: &[RawEvent],
    ) -> Result<Option<RawChain>> {
        let _ = (launches, events);
        Ok(None)
    }

    /// Replaces one node's kernel, shape and arguments. Launches of the chain that are still in
    /// flight are neither changed nor waited for.
    ///
    /// The node must keep nothing of the launch that it held. If the driver would keep something,
    /// as CUDA does a cluster size, this fails.
    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()>;

    /// Does [`rewrite_node`](Self::rewrite_node) for each. Override it if entering the driver has a
    /// cost of its own.
    unsafe fn rewrite_nodes(
        &self,
        chain: RawChain,
        nodes: &mut dyn Iterator<Item = (usize, Launch<'_>)>,
    ) -> Result<()> {
        for (node, launch) in nodes {
            // SAFETY: the caller's chain and launches are valid.
            unsafe { self.rewrite_node(chain, node, launch) }?;
        }
        Ok(())
    }

    /// Queues the whole chain.
    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()>;

    /// Destroys a chain that is not in flight. The modules of its kernels are still loaded.
    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()>;
}
