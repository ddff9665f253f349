//! Chain graphs.

use std::sync::Arc;

use super::{Driver, Event, NativeStream};
use crate::backend::{Chains, ComputeBackend, Launch, OwnedLaunch, RawChain};
use crate::{Error, ErrorKind, Result};

/// A chain graph. It must not be in flight when it is dropped.
pub(crate) struct Chain {
    driver: Arc<Driver>,
    raw: RawChain,
    /// What each node holds.
    nodes: Vec<OwnedLaunch>,
    /// One behind each node, or none.
    pub(crate) events: Vec<Arc<Event>>,
}

fn chains(backend: &dyn ComputeBackend) -> Result<&dyn Chains> {
    backend.chains().ok_or_else(|| Error::new(ErrorKind::Unsupported, "the back end has no chains"))
}

fn owned(launches: &[Launch<'_>]) -> Vec<OwnedLaunch> {
    launches.iter().map(|launch| OwnedLaunch::from(*launch)).collect()
}

impl Chain {
    /// Its nodes are in a row, unless `after` lists those that each one follows.
    pub(crate) fn new(
        driver: &Arc<Driver>,
        launches: &[Launch<'_>],
        after: Option<&[Vec<usize>]>,
    ) -> Result<Self> {
        // SAFETY: the launches are as for `NativeStream::launch`.
        let raw = driver.call(|backend| unsafe {
            match after {
                Some(after) => chains(backend)?.create_branched_chain(launches, after),
                None => chains(backend)?.create_chain(launches),
            }
        })?;
        Ok(Self { driver: Arc::clone(driver), raw, nodes: owned(launches), events: Vec::new() })
    }

    /// One with an event behind each node, if the back end has such.
    pub(crate) fn with_events(
        stream: &Arc<NativeStream>,
        launches: &[Launch<'_>],
    ) -> Result<Option<Self>> {
        let driver = stream.driver();
        let events =
            launches.iter().map(|_| Ok(Arc::new(Event::optional(driver)?.recorded_by(stream))));
        let events: Vec<_> = events.collect::<Result<_>>()?;
        let raw: Vec<_> = events.iter().map(|event| event.raw).collect();
        // SAFETY: as for `new`, and the chain keeps the events.
        let raw =
            driver.call(|b| unsafe { chains(b)?.create_chain_with_events(launches, &raw) })?;
        Ok(raw.map(|raw| Self { driver: Arc::clone(driver), raw, nodes: owned(launches), events }))
    }

    /// There must be a launch for each node. After an error the chain is only fit to be dropped.
    ///
    /// Nodes that stay as they are cost nothing, here or on the device.
    pub(crate) fn rewrite(&mut self, launches: &[Launch<'_>]) -> Result<()> {
        // A node that was left over would run an old launch again, with no error.
        assert_eq!(launches.len(), self.nodes.len(), "a chain gets a launch for each node");
        let changed = (0..launches.len()).filter(|&node| self.nodes[node].replace(&launches[node]));
        let mut changed = changed.map(|node| (node, launches[node]));
        self.driver.call(|backend| {
            // SAFETY: the owner is alive, and each launch is as for `NativeStream::launch`.
            unsafe { chains(backend)?.rewrite_nodes(self.raw, &mut changed) }
        })
    }

    pub(crate) fn launch(&mut self, stream: &NativeStream) -> Result<()> {
        // SAFETY: both owners are alive, and every node holds a submitted launch.
        self.driver.call(|backend| unsafe { chains(backend)?.launch_chain(stream.raw, self.raw) })
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the chain is not in flight.
        self.driver.destroy(|backend| unsafe { chains(backend)?.destroy_chain(self.raw) });
    }
}
