//! Device faults.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use streamfence_backend_cpu::{Ptr, RustKernel};
use streamfence_core::ErrorKind;
use streamfence_core::backend::{ComputeBackend, DevicePtr, Pattern, RawKernel};

use crate::rig::{ONE_THREAD, Rig, assert_says, eventually, line};

fn panicking(rig: &Rig) -> RawKernel {
    rig.rust(RustKernel::new("k", |block, ()| panic!("block {}", block.index()[0])))
}

#[test]
fn each_kind_of_fault_loses_the_device_and_names_its_cause() {
    let cases = [
        ("if (here) __trap();", "__trap(), in thread [5, 0, 0] of block [70, 0, 0]"),
        (
            "__syncthreads(); assert(!here); __syncthreads();",
            "kernel.cu:3: assertion `!here` failed",
        ),
        ("*p = 7 / (here ? p[1] : 1);", "kernel.cu:3: an integer was divided by zero"),
        ("*p = [&]() -> int { if (!here) return 1; }();", "ended without returning a value"),
        ("if (here) __syncwarp(); __syncthreads();", "lanes of the mask 0xffffffff"),
    ];
    for (body, says) in cases {
        let rig = Rig::new();
        let kernel = rig.kernel(&format!(
            r#"extern "C" __global__ void k(int* p) {{
                bool here = blockIdx.x == 70 && threadIdx.x == 5;
                {body}
            }}"#
        ));
        let error = rig.run(kernel, line(100, 64), args![rig.zeros::<i32>(2)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost);
        assert_says(&error, &["kernel `k` faulted", says]);
    }
}

#[test]
fn after_a_fault_nothing_runs_and_every_waiter_is_told() {
    let rig = Rig::new();
    let (dependent, word, kernel) = (rig.new_stream(), rig.zeros::<u32>(1), panicking(&rig));
    let (earlier, gate) = (rig.record(rig.stream).unwrap(), rig.gate(rig.stream));
    rig.launch(rig.stream, kernel, ONE_THREAD, args![]).unwrap();
    let event = rig.record(rig.stream).unwrap();
    rig.wait(dependent, event);
    for stream in [rig.stream, dependent] {
        // SAFETY: the word is allocated.
        unsafe { rig.backend.fill(stream, DevicePtr(word), Pattern::U32(1), 1) }.unwrap();
    }
    thread::scope(|scope| {
        // SAFETY: the event is live.
        let on_event = scope.spawn(|| unsafe { rig.backend.synchronize_event(event) });
        // SAFETY: the stream is live.
        let on_stream = scope.spawn(|| unsafe { rig.backend.synchronize_stream(dependent) });
        gate.open();
        for waiter in [on_event, on_stream] {
            assert_says(&waiter.join().unwrap().unwrap_err(), &["panicked: block 0"]);
        }
    });
    assert_eq!(rig.query(earlier).unwrap_err().kind(), ErrorKind::DeviceLost);
    let refused = rig.launch(rig.new_stream(), kernel, ONE_THREAD, args![]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::DeviceLost);
    assert_eq!(rig.read::<u32>(word, 1), [0]);

    let other = Rig::new();
    other.gate(other.stream).open();
    other.finish(other.stream).unwrap();
}

#[test]
fn a_fault_ends_a_compiled_kernel_that_spins_on_another_stream() {
    let rig = Rig::new();
    let spin =
        r#"extern "C" __global__ void k(volatile uint64_t* turns) { while (true) ++*turns; }"#;
    let turns = rig.zeros::<u64>(1);
    rig.launch(rig.new_stream(), rig.kernel(spin), ONE_THREAD, args![turns]).unwrap();
    eventually(|| rig.read::<u64>(turns, 1) != [0]);
    rig.run(panicking(&rig), ONE_THREAD, args![]).unwrap_err();
    eventually(|| {
        let before = rig.read::<u64>(turns, 1);
        thread::sleep(std::time::Duration::from_millis(100));
        rig.read::<u64>(turns, 1) == before
    });
}

#[test]
fn a_kernel_that_cannot_be_ended_hides_no_fault_and_keeps_its_memory() {
    static GO: AtomicBool = AtomicBool::new(false);
    let rig = Rig::new();
    let (report, reports) = mpsc::channel();
    let stubborn = RustKernel::new("k", move |_, (data,): (Ptr<u32>,)| {
        report.send(0).unwrap();
        eventually(|| GO.load(Ordering::Acquire));
        // SAFETY: the buffer has one element.
        report.send(unsafe { data.slice(0..1) }[0]).unwrap();
    });
    let module = rig.backend.load_object(Box::new(stubborn)).unwrap();
    let (kernel, stream) = (rig.find(module, "k").unwrap().handle, rig.new_stream());
    let data = rig.buffer(&[77u32]);
    rig.launch(stream, kernel, ONE_THREAD, args![data]).unwrap();
    reports.recv().unwrap();

    rig.run(panicking(&rig), ONE_THREAD, args![]).unwrap_err();
    // SAFETY: the device is lost, so its objects may go.
    unsafe {
        rig.backend.free(DevicePtr(data), 4).unwrap();
        rig.backend.unload_module(module).unwrap();
        rig.backend.destroy_stream(stream).unwrap();
    }
    drop(rig);
    GO.store(true, Ordering::Release);
    assert_eq!(reports.recv(), Ok(77));
}

#[test]
fn adopted_memory_goes_back_only_after_a_kernel_that_outlasts_a_fault()
-> streamfence_core::Result<()> {
    use streamfence_core::{Config, Device, Fence};

    let device = Device::new(streamfence_backend_cpu::CpuBackend::new(), Config::default())?;
    let ((end, ended), (begun, has_begun), (release, released)) =
        (Fence::manual(), mpsc::channel(), mpsc::channel());
    let stuck = RustKernel::new("stuck", move |_, _: (Ptr<u32>,)| {
        begun.send(()).unwrap();
        ended.wait_sync().unwrap();
    });
    let faults = RustKernel::new("faults", |_, _: (u32,)| panic!("on purpose"));
    let (first, second, memory) = (device.stream()?, device.stream()?, vec![0u32]);
    let address = DevicePtr::from_ptr(memory.as_ptr());
    // SAFETY: the callback keeps the memory, and the kernels touch none.
    unsafe {
        let mut buffer =
            device.adopt_buffer::<u32>(address, 1, move || drop(release.send(memory)))?;
        first.launch(&stuck.load(&device)?, ONE_THREAD, (&mut buffer,))?;
        has_begun.recv().unwrap();
        second.launch(&faults.load(&device)?, ONE_THREAD, (0u32,))?;
    }
    assert_eq!(second.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
    assert!(released.recv_timeout(std::time::Duration::from_millis(200)).is_err());
    end.complete();
    released.recv().map(drop).expect("the memory goes back");
    Ok(())
}
