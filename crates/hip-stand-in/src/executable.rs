//! Executable graphs. A straight chain of kernels becomes the back end's own. Any other runs node by
//! node, in the order furthest from the one it was built in, so that a missing edge shows.

use std::sync::Mutex;

use cubecl_hip_sys::*;
use streamfence_core::backend::{Chains, EventKind, RawChain};

use crate::capture;
use crate::event::Event;
use crate::graph::{self, NODES, Node, contrary_order};
use crate::memory::available;
use crate::module::Dispatch;
use crate::runtime::*;
use crate::stream::{STREAMS, drain_all};
use crate::work::Work;

/// HIP never reuses the memory of a rewritten node's arguments. Here that runs out sooner.
const MOST_REWRITES: usize = 20_000;
/// HIP gets that memory in pieces of this size.
const PIECE: usize = 128 << 10;

static EXECUTABLES: Table<Mutex<Executable>> = Table::new();

struct Executable {
    graph: usize,
    chain: Option<RawChain>,
    nodes: Vec<Node>,
    order: Vec<usize>,
    rewrites: usize,
    argument_bytes: usize,
    /// With the flaw `stale-rewrites`, those that the device has not seen yet.
    unflushed: Vec<(usize, Dispatch)>,
    last_launch: Event,
}

fn chains(backend: Backend) -> Result<&'static dyn Chains> {
    backend.chains().filter(|_| !has_flaw("no-graphs")).ok_or(NOT_SUPPORTED)
}

impl Executable {
    fn rewrite(&mut self, backend: Backend, index: usize, new: Dispatch) -> Result {
        let Some(Node { work: Work::Kernel(old), .. }) = self.nodes.get(index) else {
            return Err(INVALID_VALUE);
        };
        if rocm() >= (6, 3) {
            old.allows_block_of(&new)?;
        }
        self.rewrites += 1;
        require(self.rewrites <= MOST_REWRITES, OUT_OF_MEMORY)?;
        self.argument_bytes += new.argument_bytes();
        if self.argument_bytes > PIECE {
            self.argument_bytes = 0;
            if rocm() >= (6, 2) && available(backend)? < PIECE {
                eprintln!("the HIP stand-in: a rewrite found no memory for its arguments");
                std::process::abort();
            }
        }
        if has_flaw("blocking-rewrites") {
            drain_all()?;
        }
        if has_flaw("stale-rewrites") {
            self.unflushed.push((index, new));
        } else if !has_flaw("ignored-rewrites") {
            self.set(backend, index, new)?;
        }
        Ok(())
    }

    fn set(&mut self, backend: Backend, index: usize, new: Dispatch) -> Result {
        if let Some(chain) = self.chain {
            // SAFETY: the chain is live and has that node, and the arguments match the kernel.
            unsafe { chains(backend)?.rewrite_node(chain, index, new.launch()?) }?;
        }
        self.nodes[index].work = Work::Kernel(new);
        Ok(())
    }

    fn flush(&mut self, backend: Backend) -> Result {
        let rewrites = std::mem::take(&mut self.unflushed);
        rewrites.into_iter().try_for_each(|(index, new)| self.set(backend, index, new))
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphInstantiateWithFlags(
    out: &mut usize,
    graph: usize,
    flags: u64,
) -> hipError_t {
    call(|backend| {
        let (chains, nodes) = (chains(backend)?, graph::nodes(graph)?);
        // HIP looks for the first list of nodes in a graph, and for the last node of a child.
        let is_hollow = |node: &Node| matches!(&node.work, Work::Child(child) if child.is_empty());
        require(flags == 0 && !nodes.is_empty() && !nodes.iter().any(is_hollow), INVALID_VALUE)?;
        let links = nodes.iter().enumerate().map(|(index, node)| match &node.work {
            Work::Kernel(dispatch) if node.after == index.checked_sub(1).as_slice() => {
                dispatch.launch().ok()
            }
            _ => None,
        });
        let launches: Option<Vec<_>> = links.collect();
        let last_launch = Event::new(backend, EventKind::Polled)?;
        // SAFETY: the kernels are live.
        let chain =
            launches.map(|launches| unsafe { chains.create_chain(&launches) }).transpose()?;
        let order = if chain.is_some() { Vec::new() } else { contrary_order(&nodes) };
        *out = EXECUTABLES.insert(Mutex::new(Executable {
            graph,
            chain,
            nodes,
            order,
            rewrites: 0,
            argument_bytes: 0,
            unflushed: Vec::new(),
            last_launch,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphExecKernelNodeSetParams(
    executable: usize,
    node: usize,
    params: &hipKernelNodeParams,
) -> hipError_t {
    call(|backend| {
        let (executable, (graph, index)) = (EXECUTABLES.get(executable)?, *NODES.get(node)?);
        let mut executable = executable.lock().unwrap();
        require(graph == executable.graph, INVALID_VALUE)?;
        // SAFETY: the caller's arguments match the kernel.
        executable.rewrite(backend, index, unsafe { Dispatch::new(params) }?)
    })
}

/// As in HIP, the nodes ahead of one that is refused stay changed.
#[unsafe(no_mangle)]
extern "C" fn hipGraphExecUpdate(
    executable: usize,
    graph: usize,
    culprit: &mut usize,
    outcome: &mut hipGraphExecUpdateResult,
) -> hipError_t {
    call(|backend| {
        let (executable, nodes) = (EXECUTABLES.get(executable)?, graph::nodes(graph)?);
        let mut executable = executable.lock().unwrap();
        let refused = Code(hipError_t_hipErrorGraphExecUpdateFailure);
        *outcome = hipGraphExecUpdateResult_hipGraphExecUpdateError;
        require(nodes.len() == executable.nodes.len(), refused)?;
        for (index, new) in nodes.into_iter().enumerate() {
            *culprit = new.handle;
            let old = &mut executable.nodes[index];
            require(
                old.work.kind() == new.work.kind() && old.after.len() == new.after.len(),
                refused,
            )?;
            match new.work {
                Work::Kernel(new) => executable.rewrite(backend, index, new).or(Err(refused))?,
                other => old.work = other,
            }
        }
        (*culprit, *outcome) = (0, hipGraphExecUpdateResult_hipGraphExecUpdateSuccess);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphLaunch(executable: usize, handle: usize) -> hipError_t {
    call(|backend| {
        let (executable, stream) = (EXECUTABLES.get(executable)?, STREAMS.get(handle)?);
        capture::forbid(handle)?;
        let mut executable = executable.lock().unwrap();
        if !executable.unflushed.is_empty() {
            // Behind other work, the arguments arrive in time.
            executable.last_launch.record(&stream)?;
            if !executable.last_launch.is_complete()? {
                executable.flush(backend)?;
            }
        }
        executable.nodes.iter().try_for_each(|node| match &node.work {
            Work::Kernel(dispatch) => dispatch.launch().map(drop),
            _ => Ok(()),
        })?;
        if let Some(chain) = executable.chain {
            // SAFETY: the chain, its kernels and the stream are live.
            unsafe { chains(backend)?.launch_chain(stream.raw, chain) }?;
        }
        for &index in &executable.order {
            executable.nodes[index].work.run(backend, stream.raw)?;
        }
        executable.flush(backend)?;
        executable.last_launch.record(&stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphExecDestroy(handle: usize) -> hipError_t {
    call(|backend| {
        let executable = EXECUTABLES.get(handle)?;
        let executable = executable.lock().unwrap();
        require(executable.last_launch.is_complete() != Ok(false), INVALID_VALUE)?;
        if has_flaw("blocking-destroys") {
            drain_all()?;
        }
        EXECUTABLES.remove(handle)?;
        let Some(chain) = executable.chain else { return Ok(()) };
        // SAFETY: the chain is not in flight, and its handle is gone.
        Ok(unsafe { chains(backend)?.destroy_chain(chain) }?)
    })
}
