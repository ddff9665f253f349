//! What only CUDA has. Each test runs in its own process, and they take turns on the device.
#![cfg(target_os = "linux")]
#![expect(clippy::undocumented_unsafe_blocks, reason = "each test uses only handles that it made")]

#[path = "gpu/chains.rs"]
mod chains;
mod child;
#[path = "gpu/launches.rs"]
mod launches;
#[path = "gpu/overlap.rs"]
mod overlap;

use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUcontext};
use streamfence_backend_cuda::{CudaBackend, compile, devices};
use streamfence_core::backend::support::Library;
use streamfence_core::backend::*;
use streamfence_core::{
    Config, Device, ErrorKind, Fence, LaunchConfig, StreamFlags, StreamOptions,
};

const SOURCE: &str = r#"
extern "C" __global__ void step(unsigned* x, unsigned k) { *x = *x * 3 + k; }
extern "C" __global__ void far(unsigned* x, unsigned k) {
    extern __shared__ unsigned s[];
    ((volatile unsigned*)s)[15000] = k;
    *x ^= ((volatile unsigned*)s)[15000];
}
extern "C" __global__ void deep(unsigned* x, unsigned k) {
    volatile unsigned stack[1024];
    stack[k] = k;
    *x += stack[k];
}
extern "C" __global__ void spin(unsigned*, unsigned k) { while (k--) __nanosleep(1000000); }
"#;
const ONE: LaunchConfig = LaunchConfig::new([1; 3], [1; 3]);

struct Gpu {
    cuda: CudaBackend,
    stream: RawStream,
    word: DevicePtr,
    host: u64,
}

fn on_gpu(body: impl FnOnce(&Gpu)) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = |_: &mut _| TURN.lock().unwrap_or_else(PoisonError::into_inner);
    child::isolated(turn, || {
        let cuda = CudaBackend::new(0).unwrap();
        let stream = cuda.create_stream(&Default::default()).unwrap();
        let host = cuda.allocate_pinned(4).unwrap().as_ptr().expose_provenance() as u64;
        body(&Gpu { word: cuda.allocate(256).unwrap(), cuda, stream, host });
    });
}

fn args(word: DevicePtr, k: u32) -> PackedArgs {
    let mut args = PackedArgs::new();
    args.push(&word.0.to_ne_bytes());
    args.push(&k.to_ne_bytes());
    args
}

impl Gpu {
    fn cubin(&self) -> Vec<u8> {
        self.cuda.compile(SOURCE, &Default::default()).unwrap()
    }

    fn kernel(&self, image: &[u8], name: &str) -> RawKernel {
        unsafe {
            self.cuda.find_kernel(self.cuda.load_module(image).unwrap(), name).unwrap().handle
        }
    }

    fn launch(&self, stream: RawStream, kernel: RawKernel, word: DevicePtr, k: u32) {
        unsafe { self.cuda.launch(stream, Launch::new(kernel, ONE, &args(word, k))).unwrap() }
    }

    /// What the word holds after it is set to 1 and `work` has run.
    fn result(&self, work: impl FnOnce()) -> u32 {
        let host = std::ptr::NonNull::new(DevicePtr(self.host).as_ptr()).unwrap();
        unsafe {
            self.cuda.fill(self.stream, self.word, Pattern::U32(1), 1).unwrap();
            work();
            self.cuda.download(self.stream, host, self.word, 4).unwrap();
            self.cuda.synchronize_stream(self.stream).unwrap();
            host.cast().read()
        }
    }
}

fn current() -> CUcontext {
    let mut context = null_mut();
    unsafe { sys::cuCtxGetCurrent(&mut context).result().unwrap() };
    context
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn images_load_as_people_save_them() {
    on_gpu(|gpu| {
        let ptx = compile(SOURCE, &Default::default(), "compute_75").unwrap();
        let ptx = String::from_utf8(ptx).unwrap();
        let messy = format!("\u{feff}// café\r\n{}", ptx.trim_end().replace('\n', "\r\n"));
        let unaligned = [&[0], &*gpu.cubin()].concat();
        for image in
            [ptx.as_bytes(), format!("{ptx}\0").as_bytes(), messy.as_bytes(), &unaligned[1..]]
        {
            let step = gpu.kernel(image, "step");
            assert_eq!(gpu.result(|| gpu.launch(gpu.stream, step, gpu.word, 4)), 7);
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn bad_images_and_names_give_the_drivers_code_and_log() {
    on_gpu(|gpu| unsafe {
        let ptx = b".version 7.0\n.target sm_75\n.address_size 64\n.entry k() { oops.u32; }";
        let error = gpu.cuda.load_module(ptx).unwrap_err();
        assert_eq!((error.kind(), error.native_code()), (ErrorKind::InvalidArgument, Some(218)));
        assert!(error.message().contains("line 4"), "{error}");

        let other = if gpu.cuda.info().architecture == "sm_75" { "sm_90" } else { "sm_75" };
        let foreign = compile(SOURCE, &Default::default(), other).unwrap();
        assert_eq!(gpu.cuda.load_module(&foreign).unwrap_err().native_code(), Some(209));

        let module = gpu.cuda.load_module(&gpu.cubin()).unwrap();
        let error = gpu.cuda.find_kernel(module, "stop").unwrap_err();
        assert!(error.native_code() == Some(500) && error.message().contains("extern \"C\""));
        let told = gpu.cuda.info().capabilities.checks_arguments;
        assert_eq!(error.message().contains("`step`"), told, "{error}");
        let step = gpu.cuda.find_kernel(module, "step").unwrap();
        assert_eq!(step.parameters, told.then(|| vec![8, 4]));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_thread_keeps_its_context_or_its_lack_of_one() {
    on_gpu(|gpu| unsafe {
        let work = || {
            let before = current();
            let step = gpu.kernel(&gpu.cubin(), "step");
            assert_eq!(gpu.result(|| gpu.launch(gpu.stream, step, gpu.word, 1)), 4);
            let event = gpu.cuda.create_event(EventKind::Sleepable).unwrap();
            gpu.cuda.record_event(event, gpu.stream).unwrap();
            gpu.cuda.synchronize_event(event).unwrap();
            assert!(gpu.cuda.query_event(event).unwrap());
            gpu.cuda.destroy_event(event).unwrap();
            gpu.cuda.free(gpu.cuda.allocate(1 << 20).unwrap(), 1 << 20).unwrap();
            drop(CudaBackend::new(0).unwrap());
            assert_eq!(current(), before);
        };
        assert!(current().is_null());
        work();
        // The bindings have no one function that makes a context in both CUDA 12 and 13.
        let driver = Library::open("CUDA", ["libcuda.so.1".into()], "").unwrap();
        let create: extern "C" fn(&mut CUcontext, u32, i32) -> i32 =
            driver.function("cuCtxCreate_v2").unwrap();
        assert!(create(&mut null_mut(), 0, 0) == 0 && !current().is_null());
        work();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn listing_makes_no_context_and_a_fork_is_named() {
    let body = || {
        assert!(devices().unwrap()[0].architecture.starts_with("sm_"));
        let mut active = 1;
        unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut 0, &mut active).result().unwrap() };
        assert_eq!(active, 0);
        let refused = || CudaBackend::new(0).unwrap_err().message().contains("fork");
        assert!(child::holds_after_fork(refused));
    };
    child::isolated(|_| (), body);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_driver_reads_back_each_priority_and_flag() {
    on_gpu(|gpu| unsafe {
        gpu.cuda.attach_thread();
        assert!(gpu.cuda.info().priorities.count() > 1);
        for priority in gpu.cuda.info().priorities {
            for (flags, bits) in [(StreamFlags::NONE, 0), (StreamFlags::NON_BLOCKING, 1)] {
                let options = StreamOptions::default().priority(priority).flags(flags);
                let stream = gpu.cuda.create_stream(&options).unwrap().as_ptr();
                let mut read = (9, 9);
                sys::cuStreamGetPriority(stream, &mut read.0).result().unwrap();
                sys::cuStreamGetFlags(stream, &mut read.1).result().unwrap();
                assert_eq!(read, (priority, bits));
            }
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn memory_and_first_uses_wait_for_no_running_kernel() {
    on_gpu(|gpu| unsafe {
        let (cuda, cubin) = (&gpu.cuda, gpu.cubin());
        let [spin, step, deep] = ["spin", "step", "deep"].map(|name| gpu.kernel(&cubin, name));
        let busy = cuda.create_stream(&Default::default()).unwrap();
        let running = cuda.create_event(EventKind::Polled).unwrap();
        gpu.launch(busy, spin, gpu.word, 4000);
        cuda.record_event(running, busy).unwrap();
        let still_running = |what| {
            cuda.synchronize_stream(gpu.stream).unwrap();
            assert!(!cuda.query_event(running).unwrap(), "{what} waited for the kernel");
        };

        let memory = cuda.allocate(1 << 30).unwrap();
        still_running("allocating");
        for pattern in [Pattern::U8(1), Pattern::U16(0x102), Pattern::U32(0x0102_0304)] {
            cuda.fill(gpu.stream, memory, pattern, 1_000_001).unwrap();
        }
        still_running("the first fill");
        cuda.copy(gpu.stream, gpu.word, memory, 101).unwrap();
        still_running("the first copy");
        gpu.launch(gpu.stream, step, gpu.word, 1);
        still_running("the first launch");
        gpu.launch(gpu.stream, deep, gpu.word, 1);
        still_running("a launch with a large stack");
        let before = cuda.available_memory().unwrap();
        cuda.free(memory, 1 << 30).unwrap();
        assert!(cuda.available_memory().unwrap() > before + (900 << 20));
        still_running("freeing");
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn running_out_of_memory_is_quick_and_keeps_nothing() {
    on_gpu(|gpu| {
        let (before, start) = (gpu.cuda.available_memory().unwrap(), Instant::now());
        for bytes in [1 << 40, gpu.cuda.info().total_memory] {
            let error = gpu.cuda.allocate(bytes).unwrap_err();
            assert_eq!((error.kind(), error.native_code()), (ErrorKind::OutOfMemory, Some(2)));
        }
        assert!(start.elapsed() < Duration::from_secs(2), "{:?}", start.elapsed());
        assert!(gpu.cuda.available_memory().unwrap() > before / 10 * 9);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_chain_in_flight_is_not_changed_by_a_rewrite() {
    on_gpu(|gpu| unsafe {
        let (chains, cubin) = (gpu.cuda.chains().unwrap(), gpu.cubin());
        let [spin, step, far] = ["spin", "step", "far"].map(|name| gpu.kernel(&cubin, name));
        let [one, two] = [1, 2].map(|k| args(gpu.word, k));
        let chain = chains.create_chain(&[Launch::new(step, ONE, &one); 2]).unwrap();
        let large = ONE.shared_bytes(gpu.cuda.info().limits.shared_bytes);
        let result = gpu.result(|| {
            gpu.launch(gpu.stream, spin, gpu.word, 100);
            chains.launch_chain(gpu.stream, chain).unwrap();
            chains.rewrite_node(chain, 1, Launch::new(far, large, &two)).unwrap();
            chains.launch_chain(gpu.stream, chain).unwrap();
        });
        assert_eq!(result, (13 * 3 + 1) ^ 2);
        chains.destroy_chain(chain).unwrap();
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_fault_is_a_lost_device_with_its_native_code() {
    on_gpu(|gpu| unsafe {
        let event = gpu.cuda.create_event(EventKind::Sleepable).unwrap();
        let [spin, step] = ["spin", "step"].map(|name| gpu.kernel(&gpu.cubin(), name));
        gpu.launch(gpu.stream, spin, gpu.word, 100);
        gpu.launch(gpu.stream, step, DevicePtr(256), 0);
        gpu.cuda.record_event(event, gpu.stream).unwrap();
        let waited = gpu.cuda.synchronize_event(event).unwrap_err();
        for error in [waited, gpu.cuda.query_event(event).unwrap_err()] {
            assert_eq!((error.kind(), error.native_code()), (ErrorKind::DeviceLost, Some(700)));
            assert!(error.message().contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{error}");
        }
        assert!(current().is_null());
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU with clusters (sm_90)"]
fn no_block_is_lost_behind_a_kernel_with_clusters() {
    const SOURCE: &str = r#"
extern "C" __global__ void __cluster_dims__(4, 1, 1) clustered(unsigned*) {}
extern "C" __global__ void count(unsigned* blocks) { atomicAdd(blocks, 1); }
"#;
    on_gpu(|_| {
        let device = Device::new(CudaBackend::new(0).unwrap(), Config::default()).unwrap();
        let module = device.compile(SOURCE).unwrap();
        for grid in [7, 1] {
            let stream = device.stream().unwrap();
            let mut blocks = stream.zeros::<u32>(1).unwrap();
            for (name, grid) in [("clustered", 8), ("count", grid)] {
                let (kernel, (signal, gate)) = (module.kernel(name).unwrap(), Fence::manual());
                gate.wait_async(&stream).unwrap();
                for _ in 0..4000 {
                    let config = LaunchConfig::new([grid, 1, 1], [1; 3]);
                    unsafe { stream.launch(&kernel, config, (&mut blocks,)) }.unwrap();
                }
                signal.complete();
                stream.synchronize().unwrap();
            }
            assert_eq!(stream.download(&blocks).unwrap().wait_sync().unwrap(), [4000 * grid]);
        }
        assert!(device.stats().batches > 0, "nothing was batched");
    });
}
