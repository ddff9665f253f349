//! Graphs. A straight chain of kernels becomes the back end's own. Any other runs node by node, in
//! the order furthest from the one it was built in, so that a missing edge shows.

use std::ffi::c_uint;
use std::sync::Mutex;

use cubecl_hip_sys::{hipError_t, hipKernelNodeParams, hipMemcpyKind, hipMemsetParams};
use streamfence_core::backend::{Chains, EventKind, Pattern, RawChain, RawStream};

use crate::event::Event;
use crate::memory::on_device;
use crate::module::Dispatch;
use crate::runtime::*;
use crate::stream::{STREAMS, drain_all};

/// HIP never reuses the memory of a rewritten node's arguments. Here that runs out sooner.
const MOST_REWRITES: usize = 20_000;

static GRAPHS: Table<Mutex<Vec<Node>>> = Table::new();
/// Each node's graph and place in it.
static NODES: Table<(usize, usize)> = Table::new();
static EXECUTABLES: Table<Mutex<Executable>> = Table::new();

#[derive(Clone)]
struct Node {
    handle: usize,
    after: Vec<usize>,
    work: Work,
}

#[derive(Clone)]
enum Work {
    Kernel(Dispatch),
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, pattern: Pattern, count: usize },
}

impl Work {
    /// Fails if its kernel or memory is gone.
    fn run(&self, backend: Backend, stream: RawStream) -> Result {
        // SAFETY: the stream is live, and so is what was just looked up.
        Ok(unsafe {
            match *self {
                Self::Kernel(ref dispatch) => backend.launch(stream, dispatch.launch()?),
                Self::Copy { to, from, bytes } => {
                    backend.copy(stream, on_device(to, bytes)?, on_device(from, bytes)?, bytes)
                }
                Self::Fill { to, pattern, count } => {
                    backend.fill(stream, on_device(to, count * pattern.width())?, pattern, count)
                }
            }
        }?)
    }
}

struct Executable {
    graph: usize,
    chain: Option<RawChain>,
    nodes: Vec<Node>,
    order: Vec<usize>,
    rewrites: usize,
    last_launch: Event,
}

/// Of the nodes that are ready, the last one added always goes first.
fn contrary_order(nodes: &[Node]) -> Vec<usize> {
    let mut done = vec![false; nodes.len()];
    let next = || {
        let is_ready = |&index: &usize| !done[index] && nodes[index].after.iter().all(|&n| done[n]);
        (0..nodes.len()).rev().find(is_ready).inspect(|&index| done[index] = true)
    };
    std::iter::from_fn(next).collect()
}

fn chains(backend: Backend) -> Result<&'static dyn Chains> {
    backend.chains().filter(|_| !has_flaw("no-graphs")).ok_or(NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphCreate(out: &mut usize, flags: c_uint) -> hipError_t {
    call(|_| require(flags == 0, INVALID_VALUE).map(|()| *out = GRAPHS.insert(Mutex::default())))
}

/// # Safety
///
/// `after` must point to `count` handles.
unsafe fn add(
    out: &mut usize,
    graph: usize,
    after: *const usize,
    count: usize,
    work: Work,
) -> Result {
    let place = |index| {
        // SAFETY: the caller's promise.
        let (owner, place) = *NODES.get(unsafe { after.add(index).read() })?;
        require(owner == graph, INVALID_VALUE).map(|()| place)
    };
    let after: Vec<_> = (0..count).map(place).collect::<Result<_>>()?;
    require((0..count).all(|index| !after[..index].contains(&after[index])), INVALID_VALUE)?;
    let nodes = GRAPHS.get(graph)?;
    let mut nodes = nodes.lock().unwrap();
    *out = NODES.insert((graph, nodes.len()));
    nodes.push(Node { handle: *out, after, work });
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphAddKernelNode(
    out: &mut usize,
    graph: usize,
    after: *const usize,
    count: usize,
    node: &hipKernelNodeParams,
) -> hipError_t {
    // SAFETY: the caller's list is whole, and its arguments match the kernel.
    call(|_| unsafe { add(out, graph, after, count, Work::Kernel(Dispatch::new(node)?)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphAddMemcpyNode1D(
    out: &mut usize,
    graph: usize,
    after: *const usize,
    count: usize,
    to: u64,
    from: u64,
    bytes: usize,
    kind: hipMemcpyKind,
) -> hipError_t {
    call(|_| {
        require(kind == cubecl_hip_sys::hipMemcpyKind_hipMemcpyDeviceToDevice, NOT_SUPPORTED)?;
        on_device(to, bytes).and(on_device(from, bytes))?;
        // SAFETY: the caller's list is whole.
        unsafe { add(out, graph, after, count, Work::Copy { to, from, bytes }) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphAddMemsetNode(
    out: &mut usize,
    graph: usize,
    after: *const usize,
    count: usize,
    fill: &hipMemsetParams,
) -> hipError_t {
    call(|_| {
        let pattern = match fill.elementSize {
            1 => Pattern::U8(fill.value as u8),
            2 => Pattern::U16(fill.value as u16),
            4 => Pattern::U32(fill.value),
            _ => return Err(INVALID_VALUE),
        };
        require(fill.height == 1, NOT_SUPPORTED)?;
        let to = on_device(fill.dst.addr() as u64, fill.width * pattern.width())?.0;
        // SAFETY: the caller's list is whole.
        unsafe { add(out, graph, after, count, Work::Fill { to, pattern, count: fill.width }) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphInstantiateWithFlags(
    out: &mut usize,
    graph: usize,
    flags: u64,
) -> hipError_t {
    call(|backend| {
        require(flags == 0, INVALID_VALUE)?;
        let (chains, nodes) = (chains(backend)?, GRAPHS.get(graph)?.lock().unwrap().clone());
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
        let executable = Executable { graph, chain, nodes, order, rewrites: 0, last_launch };
        *out = EXECUTABLES.insert(Mutex::new(executable));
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
        let is_kernel =
            executable.nodes.get(index).is_some_and(|n| matches!(n.work, Work::Kernel(_)));
        require(graph == executable.graph && is_kernel, INVALID_VALUE)?;
        executable.rewrites += 1;
        require(executable.rewrites <= MOST_REWRITES, OUT_OF_MEMORY)?;
        if has_flaw("ignored-rewrites") {
            return Ok(());
        }
        if has_flaw("blocking-rewrites") {
            drain_all()?;
        }
        // SAFETY: the chain is live and has that node, and the caller's arguments match the kernel.
        unsafe {
            let step = Dispatch::new(params)?;
            if let Some(chain) = executable.chain {
                chains(backend)?.rewrite_node(chain, index, step.launch()?)?;
            }
            executable.nodes[index].work = Work::Kernel(step);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphLaunch(executable: usize, stream: usize) -> hipError_t {
    call(|backend| {
        let (executable, stream) = (EXECUTABLES.get(executable)?, STREAMS.get(stream)?);
        let executable = executable.lock().unwrap();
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
        executable.last_launch.record(&stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphExecDestroy(handle: usize) -> hipError_t {
    call(|backend| {
        let executable = EXECUTABLES.get(handle)?;
        let executable = executable.lock().unwrap();
        require(executable.last_launch.is_complete() != Ok(false), INVALID_VALUE)?;
        EXECUTABLES.remove(handle)?;
        let Some(chain) = executable.chain else { return Ok(()) };
        // SAFETY: the chain is not in flight, and its handle is gone.
        Ok(unsafe { chains(backend)?.destroy_chain(chain) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphDestroy(graph: usize) -> hipError_t {
    call(|_| {
        let nodes = GRAPHS.remove(graph)?;
        nodes.lock().unwrap().iter().try_for_each(|node| NODES.remove(node.handle).map(drop))
    })
}
