//! Chains of kernels. A chain remembers its launches, so that it can move to a new graph when the
//! old one is worn out.

use std::ffi::c_int;
use std::thread::{self, JoinHandle};
use std::{io, mem};

use streamfence_core::Result;
use streamfence_core::backend::support::with_chain_nodes;
use streamfence_core::backend::{Chains, EventKind, Launch, OwnedLaunch, RawChain, RawStream};

use crate::api::Api;
use crate::device::Context;
use crate::event::Event;
use crate::graph::{Graph, Handles};
use crate::status::Status;

/// What a [`RawChain`] points to.
struct Chain {
    steps: Vec<OwnedLaunch>,
    graph: Graph,
    /// Earlier graphs, each with an event behind its last launch.
    retired: Vec<(Handles, Event)>,
    scrapping: Vec<JoinHandle<()>>,
}

/// The steps' kernels must be live.
unsafe fn build(api: &Api, steps: &[OwnedLaunch]) -> Result<Graph, Status> {
    // SAFETY: the caller's promise.
    with_chain_nodes(&OwnedLaunch::borrow_all(steps), |nodes| unsafe { Graph::new(api, nodes) })
}

/// Destroying a graph frees device memory, which can wait for the device. So a thread does it.
///
/// The graph must not be in flight. If the thread starts, nothing else may use the graph.
unsafe fn scrap(graph: Handles, device: c_int) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("hip-graph".into()).spawn(move || {
        if let Ok(api) = crate::api::api() {
            // SAFETY: the caller's promise. A lost device is reported by every other call.
            let _ = unsafe { api.hipSetDevice(device).and_then(|()| graph.destroy(api)) };
        }
    })
}

impl Chain {
    /// Moves to a new graph, and frees those that `stream`, the chain's own, has finished with.
    #[cold]
    unsafe fn renew(&mut self, api: &Api, device: c_int, stream: RawStream) -> Result<(), Status> {
        self.scrapping.retain(|thread| !thread.is_finished());
        // SAFETY: the steps are about to be launched, so their kernels are live. A graph is
        // destroyed only once the event behind it is complete.
        unsafe {
            while self.retired.first().map_or(Ok(false), |(_, end)| end.query(api))? {
                let Ok(thread) = scrap(self.retired[0].0, device) else { break };
                self.scrapping.push(thread);
                self.retired.remove(0).1.destroy(api)?;
            }
            let end = Event::new(api, EventKind::Polled)?;
            match end.record(api, stream).and_then(|()| build(api, &self.steps)) {
                Ok(graph) => {
                    self.retired.push((mem::replace(&mut self.graph, graph).handles(), end))
                }
                Err(status) => return Err(status).inspect_err(|_| _ = end.destroy(api)),
            }
        }
        Ok(())
    }
}

// SAFETY: each node depends on the one before. That a rewrite spares launches in flight is tried
// on the device before the server is given these methods.
unsafe impl Chains for Context {
    unsafe fn create_chain(&self, launches: &[Launch<'_>]) -> Result<RawChain> {
        let steps: Vec<_> = launches.iter().copied().map(OwnedLaunch::from).collect();
        // SAFETY: the caller's kernels are live.
        let graph = self.with(|api| unsafe { build(api, &steps) })?;
        let chain = Chain { steps, graph, retired: Vec::new(), scrapping: Vec::new() };
        Ok(RawChain::from_ptr(Box::into_raw(Box::new(chain))))
    }

    unsafe fn rewrite_node(&self, chain: RawChain, node: usize, launch: Launch<'_>) -> Result<()> {
        // SAFETY: the chain is live, and only this thread is using it.
        let Chain { steps, graph, .. } = unsafe { &mut *chain.as_ptr() };
        steps[node].set(&launch);
        // SAFETY: the caller's kernel is live.
        self.with(|api| unsafe { graph.update(api, node, launch) })
    }

    unsafe fn launch_chain(&self, stream: RawStream, chain: RawChain) -> Result<()> {
        // SAFETY: the handles are live, and only this thread is using the chain.
        self.with(|api| unsafe {
            let chain: &mut Chain = &mut *chain.as_ptr();
            if chain.graph.is_worn_out() {
                chain.renew(api, self.device, stream)?;
            }
            chain.graph.launch(api, stream)
        })
    }

    unsafe fn destroy_chain(&self, chain: RawChain) -> Result<()> {
        // SAFETY: the handle is the box from `create_chain`, and none of its graphs is in flight.
        unsafe {
            let Chain { graph, retired, scrapping, .. } = *Box::from_raw(chain.as_ptr());
            scrapping.into_iter().for_each(|thread| _ = thread.join());
            self.with(|api| {
                let earlier =
                    retired.into_iter().map(|(old, end)| old.destroy(api).and(end.destroy(api)));
                earlier.fold(graph.handles().destroy(api), Result::and)
            })
        }
    }
}
