//! A program and a back end as they could be written against the first release. If a change stops
//! this file from compiling, the change is wrong: add to the file, and never adapt it.
#![cfg(all(feature = "cpu", feature = "cuda", feature = "hip"))]

use std::ptr::{NonNull, null_mut};

use streamfence::backend::{
    Chains, Collective, Collectives, Copy2d, EventKind, GraphNode, Graphs, ID_BYTES, Interop,
    KernelInfo, Launch, MemoryHandle, Pattern, Peers, RawChain, RawCommunicator, RawEvent,
    RawGraph, RawKernel, RawModule, RawStamp, RawStream, SharedEventHandle, SharedEvents,
    SharedMemory, StridedCopies, Timing, Work,
};
use streamfence::cpu::{CpuBackend, Ptr, RustKernel};
use streamfence::dlpack::{self, sys};
use streamfence::{
    CompileOptions, ComputeBackend, Config, Device, DeviceInfo, DevicePtr, Error, ErrorKind,
    EventHandle, LaunchConfig, Result, StreamHandle, StreamOptions,
};
use streamfence_conformance::{Call, Instrumented};

/// The other released paths.
#[expect(unused_imports, reason = "they only have to resolve")]
mod paths {
    use streamfence::backend::support::{
        Failure, Image, Library, Nccl, PerProcess, Program, RuntimeCompiler, bad_image, c_text,
        chains_work, check_elf, elf_note, folders_from_env, kernel_name, no_such_device,
        no_such_kernel, shareable_stream, too_large, uuid_text, with_chain_nodes,
        with_flags_from_env, written,
    };
    use streamfence::backend::{
        ALIGNMENT, ComputeBackend, DevicePtr, EventHandle, Exchange, Fingerprint, PackedArgs,
        StreamHandle, clean_source,
    };
    use streamfence::cpu::{Block, Parameters, compile as _, devices as _};
    use streamfence::cuda::{CudaBackend, compile as _, devices as _};
    use streamfence::dlpack::sys::{
        CUDA, CUDA_HOST, CUDA_MANAGED, FLAG_SUBBYTE_PADDED, ROCM, ROCM_HOST,
    };
    use streamfence::dlpack::{Tensor, device, stop_deleters, stream_argument};
    use streamfence::hip::{HipBackend, compile as _, devices as _};
    use streamfence::{
        Allocation, Args, Backlog, Backtrace, BoxError, Buffer, BufferArg, CacheStats,
        Capabilities, Communicator, CommunicatorId, CommunicatorOptions, DataType, Element, Export,
        ExportHandle, Fence, FenceFuture, Graph, Group, Kernel, KernelArg, KernelArgs, Limits,
        MemoryStats, Module, NativeCall, Node, Pending, PendingFuture, Pinned, Pod, Recording,
        Reduction, Rendezvous, Rows, ServerStats, SharedEvent, Signal, Stream, StreamFlags,
        TimedFence, Timer, Trace, TraceOptions, TraceRange, Tracer, WaitPolicy, backend,
        bytemuck::Zeroable, devices, half::f16, open, open_with,
    };
    use streamfence_conformance::{Object, Probe, kernels::ALL, main, main_with_args, names};
}

/// A back end with only the required methods, which it passes to the CPU's.
struct Minimal(CpuBackend);

macro_rules! forward {
    ($($($word:ident)+ ($($arg:ident: $type:ty),*) -> $output:ty;)*) => {
        $(forward!(@one $($word)+ ($($arg: $type),*) -> $output);)*
    };
    (@one fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty) => {
        fn $name(&self, $($arg: $type),*) -> $output {
            self.0.$name($($arg),*)
        }
    };
    (@one unsafe fn $name:ident($($arg:ident: $type:ty),*) -> $output:ty) => {
        unsafe fn $name(&self, $($arg: $type),*) -> $output {
            // SAFETY: the caller's promise.
            unsafe { self.0.$name($($arg),*) }
        }
    };
}

// SAFETY: every call goes to a sound back end.
unsafe impl ComputeBackend for Minimal {
    fn info(&self) -> DeviceInfo {
        let (mut info, cpu) = (DeviceInfo::new("minimal", 0, "Minimal"), self.0.info());
        (info.total_memory, info.limits) = (cpu.total_memory, cpu.limits);
        info
    }

    forward! {
        fn create_stream(options: &StreamOptions) -> Result<RawStream>;
        unsafe fn synchronize_stream(stream: RawStream) -> Result<()>;
        unsafe fn destroy_stream(stream: RawStream) -> Result<()>;
        fn create_event(kind: EventKind) -> Result<RawEvent>;
        unsafe fn record_event(event: RawEvent, stream: RawStream) -> Result<()>;
        unsafe fn query_event(event: RawEvent) -> Result<bool>;
        unsafe fn synchronize_event(event: RawEvent) -> Result<()>;
        unsafe fn wait_event(stream: RawStream, event: RawEvent) -> Result<()>;
        unsafe fn destroy_event(event: RawEvent) -> Result<()>;
        fn allocate(bytes: usize) -> Result<DevicePtr>;
        unsafe fn free(memory: DevicePtr, bytes: usize) -> Result<()>;
        fn available_memory() -> Result<usize>;
        fn allocate_pinned(bytes: usize) -> Result<NonNull<u8>>;
        unsafe fn free_pinned(memory: NonNull<u8>, bytes: usize) -> Result<()>;
        unsafe fn upload(on: RawStream, to: DevicePtr, from: NonNull<u8>, n: usize) -> Result<()>;
        unsafe fn download(on: RawStream, to: NonNull<u8>, from: DevicePtr, n: usize) -> Result<()>;
        unsafe fn copy(on: RawStream, to: DevicePtr, from: DevicePtr, n: usize) -> Result<()>;
        unsafe fn fill(on: RawStream, to: DevicePtr, pattern: Pattern, n: usize) -> Result<()>;
        fn compile(source: &str, options: &CompileOptions) -> Result<Vec<u8>>;
        unsafe fn load_module(image: &[u8]) -> Result<RawModule>;
        unsafe fn find_kernel(module: RawModule, name: &str) -> Result<KernelInfo>;
        unsafe fn unload_module(module: RawModule) -> Result<()>;
        unsafe fn launch(stream: RawStream, launch: Launch<'_>) -> Result<()>;
    }
}

/// Implements optional traits with only their required methods, and uses each as an object.
macro_rules! optional {
    ($($trait:ident { $($($word:ident)+ ($($type:ty),*) -> $output:ty;)* })*) => {$(
        // SAFETY: the type has no values, so nothing is ever called.
        unsafe impl $trait for Absent {
            $($($word)+ (&self, $(_: $type),*) -> $output { match *self {} })*
        }
        const _: fn(&Absent) -> &dyn $trait = |absent| absent;
    )*};
}

enum Absent {}

optional! {
    Chains {
        unsafe fn create_chain(&[Launch<'_>]) -> Result<RawChain>;
        unsafe fn rewrite_node(RawChain, usize, Launch<'_>) -> Result<()>;
        unsafe fn launch_chain(RawStream, RawChain) -> Result<()>;
        unsafe fn destroy_chain(RawChain) -> Result<()>;
    }
    Collectives {
        fn create_id() -> Result<[u8; ID_BYTES]>;
        fn join(&[u8; 128], usize, usize) -> Result<RawCommunicator>;
        unsafe fn is_ready(RawCommunicator) -> Result<bool>;
        unsafe fn enqueue(RawCommunicator, RawStream, &[Collective]) -> Result<()>;
        unsafe fn abort(RawCommunicator) -> Result<()>;
        unsafe fn destroy(RawCommunicator) -> Result<()>;
    }
    Graphs {
        unsafe fn create_graph(&[GraphNode<'_>]) -> Result<RawGraph>;
        unsafe fn update_node(RawGraph, usize, Work<'_>) -> Result<()>;
        unsafe fn upload_graph(RawStream, RawGraph) -> Result<()>;
        unsafe fn launch_graph(RawStream, RawGraph) -> Result<()>;
        unsafe fn destroy_graph(RawGraph) -> Result<()>;
    }
    Interop {
        fn enter(&mut dyn FnMut()) -> Result<()>;
        unsafe fn stream_handle(RawStream) -> Result<StreamHandle>;
        unsafe fn event_handle(RawEvent) -> Result<EventHandle>;
        unsafe fn adopt_stream(StreamHandle) -> Result<RawStream>;
        unsafe fn disown_stream(RawStream) -> Result<()>;
        unsafe fn adopt_event(EventHandle) -> Result<RawEvent>;
        unsafe fn disown_event(RawEvent) -> Result<()>;
    }
    Peers {
        fn admit_peer(usize) -> Result<bool>;
        unsafe fn copy_peer(RawStream, (usize, DevicePtr), (usize, DevicePtr), usize) -> Result<()>;
    }
    SharedEvents {
        fn create_shared_event() -> Result<(RawEvent, SharedEventHandle)>;
        unsafe fn open_shared_event(&SharedEventHandle) -> Result<RawEvent>;
    }
    SharedMemory {
        fn device_id() -> Result<String>;
        fn granularity() -> usize;
        fn allocate_shared(usize) -> Result<(DevicePtr, MemoryHandle)>;
        unsafe fn free_shared(DevicePtr, usize) -> Result<()>;
        unsafe fn open_shared(&MemoryHandle, usize) -> Result<DevicePtr>;
        unsafe fn close_shared(DevicePtr, usize) -> Result<()>;
    }
    StridedCopies {
        unsafe fn copy_2d(RawStream, Copy2d) -> Result<()>;
    }
    Timing {
        fn create_stamp() -> Result<RawStamp>;
        unsafe fn record_stamp(RawStamp, RawStream) -> Result<()>;
        unsafe fn nanos_between(RawStamp, RawStamp) -> Result<i64>;
        unsafe fn destroy_stamp(RawStamp) -> Result<()>;
    }
}

/// What 0.2.0 added.
mod second_release {
    use streamfence::backend::{
        Captures, Inspection, KernelHandle, Occupancy, PackedArgs, RawCapture, Rewritable,
        Transfer, TransferKernels,
    };

    use super::*;

    optional! {
        Captures {
            unsafe fn begin_capture(RawStream) -> Result<()>;
            unsafe fn end_capture(RawStream) -> Result<RawCapture>;
            unsafe fn instantiate(RawCapture) -> Result<RawGraph>;
            unsafe fn update_from(RawGraph, RawCapture) -> Result<bool>;
            unsafe fn rewritable(RawCapture, &[RawKernel]) -> Option<Rewritable>;
            unsafe fn rewrite_launch(RawGraph, usize, Launch<'_>) -> Result<()>;
            unsafe fn destroy_capture(RawCapture) -> Result<()>;
        }
        Inspection {
            unsafe fn kernel_symbols(RawModule) -> Result<Vec<String>>;
            unsafe fn find_global(RawModule, &str) -> Result<Option<(DevicePtr, usize)>>;
            unsafe fn occupancy(RawKernel, LaunchConfig) -> Result<Occupancy>;
        }
        TransferKernels {
            fn as_launch(Transfer<'_>, &mut PackedArgs) -> Option<(RawKernel, LaunchConfig)>;
        }
    }

    #[expect(dead_code, reason = "it only has to compile")]
    fn literals(to: DevicePtr, from: DevicePtr, pattern: Pattern, host: NonNull<u8>) {
        let _ = (KernelHandle(0), Work::Captured(RawCapture(0)));
        let _ = [
            Transfer::Write { to, bytes: &[] },
            Transfer::Fill { to, pattern, count: 0 },
            Transfer::Copy(Copy2d::new((to, 0), (from, 0), 0, 0)),
            Transfer::Read { to: host, from, bytes: 0 },
        ];
    }
}

/// Literals and patterns that name every field. Each released enum is `non_exhaustive`, but its
/// variants are not.
#[expect(dead_code, reason = "it only has to compile")]
fn literals_and_patterns(work: Work<'_>, deleter: unsafe extern "C" fn(*mut sys::DLManagedTensor)) {
    let _ = (RawChain(0), RawCommunicator(0), RawEvent(0), RawGraph(0), RawKernel(0));
    let _ = (RawModule(0), RawStamp(0), RawStream(0), EventHandle(0), StreamHandle(0));
    let _ = (MemoryHandle([0; 64]), SharedEventHandle([0; 64]));
    let _ = match work {
        Work::Launch(launch) => {
            Work::Launch(Launch::new(launch.kernel, launch.config, launch.args))
        }
        Work::Copy { to, from, bytes } => Work::Copy { to: from, from: to, bytes },
        Work::Fill { to, pattern, count } => Work::Fill { to, pattern, count: count / 2 },
        _ => Work::Fill { to: DevicePtr(0), pattern: Pattern::U8(0), count: 1 },
    };
    let dl_tensor = sys::DLTensor {
        data: null_mut(),
        device: sys::DLDevice { device_type: sys::CPU, device_id: 0 },
        ndim: 0,
        dtype: dlpack::DataType { code: 2, bits: 32, lanes: 1 },
        shape: null_mut(),
        strides: null_mut(),
        byte_offset: 0,
    };
    let _ = sys::DLManagedTensor { dl_tensor, manager_ctx: null_mut(), deleter: Some(deleter) };
    let _ = sys::DLManagedTensorVersioned {
        version: sys::DLPackVersion { major: 1, minor: 0 },
        manager_ctx: null_mut(),
        deleter: None,
        flags: sys::FLAG_READ_ONLY,
        dl_tensor,
    };
}

/// A listing does not hold a macro's grammar.
#[expect(dead_code, reason = "it only has to compile")]
mod driver {
    struct Status {
        call: &'static str,
        code: i32,
    }

    mod bindings {
        pub unsafe fn start(_flags: u32) {}
    }

    streamfence::backend::support::entry_points! {
        struct Api like bindings -> Status;
        required { fn start(flags: u32); }
        optional { fn stop(); }
    }
}

#[test]
fn a_back_end_with_only_the_required_methods_runs_a_program() -> Result<()> {
    let backend = Instrumented::new(Minimal(CpuBackend::new()));
    let probe = backend.probe();
    let device = Device::new(backend, Config::default())?;
    let source = r#"extern "C" __global__ void add(int* x, int by) { x[threadIdx.x] += by; }"#;
    let add = device.compile(source)?.kernel("add")?;
    let stream = device.stream()?;
    let (mut data, mut copy) = (stream.upload(&[1, 2, 3])?, stream.zeros::<i32>(4)?);
    // SAFETY: the arguments match the kernel, and each thread has an element.
    unsafe { stream.launch(&add, LaunchConfig::new([1; 3], [3, 1, 1]), (&mut data, 10))? };
    stream.copy(&mut copy.slice(1..)?, &data)?;
    stream.fill(&mut data, 0)?;
    let recording = device.record()?;
    // SAFETY: as above.
    unsafe {
        recording.stream().launch(&add, LaunchConfig::new([1; 3], [4, 1, 1]), (&mut copy, 100))?;
    }
    recording.finish()?.launch(&stream)?.wait_sync()?;
    assert_eq!(stream.download(&copy)?.wait_sync()?, [100, 111, 112, 113]);
    assert_eq!(stream.download(&data)?.wait_sync()?, [0; 3]);
    assert_eq!(probe.calls(Call::Launch), 2);
    assert_eq!(probe.violations(), [""; 0]);
    Ok(())
}

#[test]
fn a_rust_kernel_runs_on_the_cpu_and_is_refused_elsewhere() -> Result<(), Error> {
    let double = || {
        RustKernel::new("double", |block, (data, n): (Ptr<f32>, u32)| {
            // SAFETY: the buffer has n elements, and each block takes different ones.
            unsafe { data.slice_mut(block.linear(n as usize)) }.iter_mut().for_each(|x| *x *= 2.0);
        })
    };
    let device = Device::new(CpuBackend::new(), Config::default())?;
    let (kernel, stream) = (double().load(&device)?, device.stream()?);
    let mut data = stream.upload(&[1.0f32, 2.0])?;
    // SAFETY: the arguments match the kernel.
    unsafe { stream.launch(&kernel, LaunchConfig::linear(2), (&mut data, 2u32))? };
    assert_eq!(stream.download(&data)?.wait_sync()?, [2.0, 4.0]);

    let minimal = Device::new(Minimal(CpuBackend::new()), Config::default())?;
    assert_eq!(double().load(&minimal).unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}
