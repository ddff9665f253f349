//! Graphs, of which only straight chains of kernels are supported.

use std::ffi::c_uint;
use std::sync::Mutex;

use cubecl_hip_sys::{hipError_t, hipKernelNodeParams};
use streamfence_core::backend::{Chains, EventKind, RawChain};

use crate::event::Event;
use crate::module::Dispatch;
use crate::runtime::*;
use crate::stream::{STREAMS, drain_all};

/// HIP never reuses the memory of a rewritten node's arguments. Here that runs out sooner.
const MOST_REWRITES: usize = 20_000;

static GRAPHS: Table<Mutex<Vec<(usize, Dispatch)>>> = Table::new();
/// Each node's graph and place in it.
static NODES: Table<(usize, usize)> = Table::new();
static EXECUTABLES: Table<Mutex<Executable>> = Table::new();

struct Executable {
    graph: usize,
    chain: RawChain,
    steps: Vec<Dispatch>,
    rewrites: usize,
    last_launch: Event,
}

fn chains(backend: Backend) -> Result<&'static dyn Chains> {
    backend.chains().filter(|_| !has_flaw("no-graphs")).ok_or(NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphCreate(out: &mut usize, flags: c_uint) -> hipError_t {
    call(|_| require(flags == 0, INVALID_VALUE).map(|()| *out = GRAPHS.insert(Mutex::default())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hipGraphAddKernelNode(
    out: &mut usize,
    graph: usize,
    after: Option<&usize>,
    count: usize,
    node: &hipKernelNodeParams,
) -> hipError_t {
    call(|_| {
        let nodes = GRAPHS.get(graph)?;
        let mut nodes = nodes.lock().unwrap();
        let last = nodes.last().map(|(handle, _)| handle);
        require(after == last && count == nodes.len().min(1), NOT_SUPPORTED)?;
        // SAFETY: the caller's arguments match the kernel.
        let step = unsafe { Dispatch::new(node) }?;
        *out = NODES.insert((graph, nodes.len()));
        nodes.push((*out, step));
        Ok(())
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
        let steps: Vec<_> =
            GRAPHS.get(graph)?.lock().unwrap().iter().map(|n| n.1.clone()).collect();
        let launches: Vec<_> = steps.iter().map(Dispatch::launch).collect::<Result<_>>()?;
        let last_launch = Event::new(backend, EventKind::Polled)?;
        // SAFETY: the kernels are live.
        let chain = unsafe { chains(backend)?.create_chain(&launches) }?;
        let executable = Executable { graph, chain, steps, rewrites: 0, last_launch };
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
        require(graph == executable.graph && index < executable.steps.len(), INVALID_VALUE)?;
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
            chains(backend)?.rewrite_node(executable.chain, index, step.launch()?)?;
            executable.steps[index] = step;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphLaunch(executable: usize, stream: usize) -> hipError_t {
    call(|backend| {
        let (executable, stream) = (EXECUTABLES.get(executable)?, STREAMS.get(stream)?);
        let executable = executable.lock().unwrap();
        executable.steps.iter().try_for_each(|step| step.launch().map(drop))?;
        // SAFETY: the chain, its kernels and the stream are live.
        unsafe { chains(backend)?.launch_chain(stream.raw, executable.chain) }?;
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
        // SAFETY: the chain is not in flight, and its handle is gone.
        Ok(unsafe { chains(backend)?.destroy_chain(executable.chain) }?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphDestroy(graph: usize) -> hipError_t {
    call(|_| {
        let nodes = GRAPHS.remove(graph)?;
        nodes.lock().unwrap().iter().try_for_each(|&(node, _)| NODES.remove(node).map(drop))
    })
}
