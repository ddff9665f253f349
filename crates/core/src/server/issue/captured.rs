//! The graphs that one sequence of commands has been captured into.
//!
//! A graph is used again in one of two ways. If a batch's calls are keyed, and are those that the
//! graph holds, the issuer rewrites the launches between them and no closure runs. Otherwise the call
//! thread captures the batch anew, and updates a graph of the same shape from that.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::backlog::Backlog;
use super::call_key::CallKey;
use crate::Result;
use crate::backend::{OwnedLaunch, Rewritable};
use crate::driver::{Capture, NativeGraph, NativeStream};
use crate::server::flight::Flight;
use crate::util::sync::lock;

/// A library picks its kernels by size, and steps may take turns with their buffers. So one sequence
/// may need several graphs.
const MOST_GRAPHS: usize = 8;

/// The issuer and the call thread take turns with these, so neither waits for the lock.
#[derive(Clone, Default)]
pub(crate) struct CapturedGraphs(Arc<Mutex<Kept>>);

#[derive(Default)]
struct Kept {
    /// The one used last is at the end.
    graphs: Vec<CapturedGraph>,
    /// The digests of the latest contents that an update has replaced.
    replaced: VecDeque<u64>,
}

pub(super) struct CapturedGraph {
    graph: NativeGraph,
    /// What it was built from, whose nodes name its own.
    _origin: Capture,
    contents: Option<Contents>,
}

/// What one command of a batch has put into a graph.
pub(super) enum Held {
    Launch(OwnedLaunch),
    Call(Arc<CallKey>),
    Nothing,
}

/// All that a graph does, where that is known.
pub(super) struct Contents {
    commands: Vec<Held>,
    /// The node of each launch.
    nodes: Vec<usize>,
}

impl Contents {
    /// Gives nothing unless the back end could launch this capture's graph again, with changes.
    pub(super) fn of(capture: &Capture, commands: Vec<Held>) -> Option<Self> {
        let kernels = commands.iter().filter_map(|held| match held {
            Held::Launch(launch) => Some(launch.borrow().kernel),
            Held::Call(_) | Held::Nothing => None,
        });
        let Rewritable { nodes, fills } = capture.rewritable(&Vec::from_iter(kernels))?;
        // A buffer's memory may go back to the driver and return, and a fill's node may keep more of
        // it than the address. Any other memory lasts as long as the stream.
        let declares = |held: &Held, to| matches!(held, Held::Call(key) if key.declares(to));
        let fills_buffer = fills.iter().any(|&to| commands.iter().any(|held| declares(held, to)));
        (!fills_buffer).then_some(Self { commands, nodes })
    }

    fn digest(&self) -> u64 {
        self.commands.iter().fold(0, |digest: u64, held| match held {
            Held::Call(key) => digest.rotate_left(7) ^ key.digest,
            Held::Launch(_) | Held::Nothing => digest,
        })
    }

    /// Whether the first `commands` differ from these only in what a node can be given.
    fn serve(&self, backlog: &Backlog, commands: usize) -> bool {
        let is_alike = |(index, held): (usize, &Held)| {
            let command = &backlog.commands[index];
            match (held, backlog.node(index)) {
                (Held::Launch(held), Some(launch)) => {
                    let held = held.borrow();
                    (held.kernel, held.config.cluster) == (launch.kernel, launch.config.cluster)
                }
                (Held::Call(key), None) => command.call_key() == Some(key),
                (Held::Nothing, None) => !command.is_batched_call(),
                _ => false,
            }
        };
        self.commands.len() == commands && self.commands.iter().enumerate().all(is_alike)
    }

    /// Gives the graph the backlog's launches. Those that stay as they are cost nothing.
    fn rewrite(&mut self, graph: &mut NativeGraph, backlog: &Backlog) -> Result<()> {
        let mut nodes = self.nodes.iter();
        for (index, held) in self.commands.iter_mut().enumerate() {
            if let (Held::Launch(held), Some(launch)) = (held, backlog.node(index))
                && let Some(&node) = nodes.next()
                && held.replace(&launch)
            {
                graph.rewrite_launch(node, launch)?;
            }
        }
        Ok(())
    }
}

impl CapturedGraphs {
    /// Launches a graph that already holds the calls of the first `commands`, and returns whether
    /// there was one. After an error, nothing has been queued.
    pub(super) fn reuse(
        &self,
        backlog: &Backlog,
        commands: usize,
        flight: &mut Flight,
    ) -> Result<bool> {
        let graphs = &mut lock(&self.0).graphs;
        let serves = |kept: &CapturedGraph| {
            kept.contents.as_ref().is_some_and(|contents| contents.serve(backlog, commands))
        };
        let Some(index) = graphs.iter().rposition(serves) else { return Ok(false) };
        let mut kept = graphs.remove(index);
        let CapturedGraph { graph, contents, .. } = &mut kept;
        let sent = (contents.iter_mut().try_for_each(|it| it.rewrite(graph, backlog)))
            .and_then(|()| flight.enqueue(backlog.load(commands), |stream| graph.launch(stream)));
        match sent {
            Ok(()) => graphs.push(kept),
            // Its nodes are in an unknown state, and an earlier launch of it may be in flight.
            Err(_) => flight.keep(kept),
        }
        sent.map(|()| true)
    }

    /// Launches a graph of the capture, and returns whether its shape was known. Graphs that it has
    /// no more use for go to `unused`, since they may be in flight.
    pub(super) fn launch(
        &self,
        capture: Capture,
        contents: Option<Contents>,
        stream: &NativeStream,
        unused: &mut Vec<CapturedGraph>,
    ) -> Result<bool> {
        let kept = &mut *lock(&self.0);
        // Work that has come back gets a graph of its own, or updates would replace it again and again.
        let digest =
            contents.as_ref().filter(|_| kept.graphs.len() < MOST_GRAPHS).map(Contents::digest);
        let replaced = kept.replaced.iter().position(|replaced| Some(*replaced) == digest);
        let has_come_back = replaced.and_then(|index| kept.replaced.remove(index)).is_some();
        let updated = if has_come_back { None } else { kept.update(&capture, unused) };
        let has_fitted = has_come_back || updated.is_some();
        let mut next = match updated {
            Some(updated) => CapturedGraph { contents, ..updated },
            None => CapturedGraph {
                graph: NativeGraph::instantiate(&capture)?,
                _origin: capture,
                contents,
            },
        };
        if let Err(error) = next.graph.launch(stream) {
            unused.push(next);
            return Err(error);
        }
        kept.graphs.push(next);
        unused.extend(kept.graphs.drain(..kept.graphs.len().saturating_sub(MOST_GRAPHS)));
        Ok(has_fitted)
    }
}

impl Kept {
    /// Takes out the graph of the capture's shape that has gone unused for longest, and updates it.
    fn update(
        &mut self,
        capture: &Capture,
        unused: &mut Vec<CapturedGraph>,
    ) -> Option<CapturedGraph> {
        let mut tried = self.graphs.iter_mut().map(|it| it.graph.update_from(capture)).enumerate();
        let (index, outcome) = tried.find(|(_, outcome)| !matches!(outcome, Ok(false)))?;
        let updated = self.graphs.remove(index);
        if outcome.is_err() {
            unused.push(updated);
            return None;
        }
        if let Some(contents) = &updated.contents {
            self.replaced.truncate(MOST_GRAPHS - 1);
            self.replaced.push_front(contents.digest());
        }
        Some(updated)
    }
}
