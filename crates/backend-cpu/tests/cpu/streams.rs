//! Order within a stream, independence between streams, events and chains.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use streamfence_backend_cpu::{Ptr, RustKernel};
use streamfence_core::StreamOptions;
use streamfence_core::backend::{ComputeBackend, DevicePtr, Launch, Pattern, RawKernel};

use crate::rig::{ONE_THREAD, Rig, eventually, line};

/// `k(state, step)`, whose launches do not commute.
fn mixer(rig: &Rig) -> RawKernel {
    rig.rust(RustKernel::new("k", |_, (state, step): (Ptr<u64>, u64)| {
        // SAFETY: the state is one element, and launches on it are ordered.
        let state = unsafe { &mut state.slice_mut(0..1)[0] };
        *state = mix(*state, step);
    }))
}

fn mix(state: u64, step: u64) -> u64 {
    state.wrapping_mul(31).wrapping_add(step)
}

#[test]
fn spinning_kernels_never_keep_another_stream_from_running() {
    for threads in [1, 2] {
        let rig = Rig::with_threads(threads);
        let spin = rig.kernel(
            r#"extern "C" __global__ void k(volatile int* go, int* started) {
                atomicAdd(started, 1);
                while (!*go) {}
            }"#,
        );
        let (go, started) = (rig.zeros::<u32>(1), rig.zeros::<u32>(1));
        let spinners: Vec<_> = (0..12).map(|_| rig.new_stream()).collect();
        for &stream in &spinners {
            rig.launch(stream, spin, line(4, 2), args![go, started]).unwrap();
        }
        let event = rig.record(spinners[0]).unwrap();
        rig.run(mixer(&rig), ONE_THREAD, args![rig.zeros::<u64>(1), 1u64]).unwrap();
        assert!(!rig.query(event).unwrap());

        // SAFETY: the word is allocated.
        unsafe { rig.backend.fill(rig.stream, DevicePtr(go), Pattern::U32(1), 1) }.unwrap();
        spinners.iter().for_each(|&stream| rig.finish(stream).unwrap());
        assert_eq!(rig.read::<u32>(started, 1), [12 * 8]);
    }
}

#[test]
fn an_urgent_stream_waits_for_a_few_kernels_however_many_streams_are_busy() {
    const STREAMS: usize = 50;
    let rig = Rig::with_threads(1);
    let (begun, (sender, seen)) = (Arc::new(AtomicUsize::new(0)), mpsc::channel());
    let (counted, read) = (Arc::clone(&begun), Arc::clone(&begun));
    let busy = rig.rust(RustKernel::new("k", move |_, ()| {
        counted.fetch_add(1, Ordering::Relaxed);
        thread::sleep(Duration::from_micros(300));
    }));
    let look = rig.rust(RustKernel::new("k", move |_, ()| {
        sender.send(read.load(Ordering::Relaxed)).unwrap();
    }));
    let urgent = rig.backend.create_stream(&StreamOptions::default().priority(-1)).unwrap();
    let others: Vec<_> = (0..STREAMS).map(|_| rig.new_stream()).collect();
    // This thread may be preempted before its launch, so there are several tries.
    let waits = [(); 5].map(|()| {
        for &stream in others.iter().chain(&others) {
            rig.launch(stream, busy, ONE_THREAD, args![]).unwrap();
        }
        let before = begun.load(Ordering::Relaxed);
        rig.launch(urgent, look, ONE_THREAD, args![]).unwrap();
        let waited = seen.recv().unwrap() - before;
        others.iter().for_each(|&stream| rig.finish(stream).unwrap());
        waited
    });
    assert!(waits.iter().any(|kernels| *kernels <= 2), "{waits:?}");
}

#[test]
fn the_blocks_of_a_launch_run_on_all_the_threads_and_no_more() {
    let rig = Rig::with_threads(4);
    let seen = Arc::new(Mutex::new(HashSet::new()));
    let (threads, blocks) = (Arc::clone(&seen), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&blocks);
    let kernel = rig.rust(RustKernel::new("k", move |_, ()| {
        threads.lock().unwrap().insert(thread::current().id());
        eventually(|| threads.lock().unwrap().len() >= 4);
        counted.fetch_add(1, Ordering::Relaxed);
    }));
    rig.run(kernel, line(1000, 1), args![]).unwrap();
    assert_eq!((seen.lock().unwrap().len(), blocks.load(Ordering::Relaxed)), (4, 1000));
}

#[test]
fn work_passed_between_streams_by_events_keeps_its_order() {
    let rig = Rig::with_threads(2);
    let (kernel, state) = (mixer(&rig), rig.zeros::<u64>(1));
    let streams: Vec<_> = (0..5).map(|_| rig.new_stream()).collect();
    let mut last = rig.stream;
    for step in 0..20_000u64 {
        let stream = streams[(step * step / 7 % 5) as usize];
        let event = rig.record(last).unwrap();
        rig.wait(stream, event);
        rig.launch(stream, kernel, ONE_THREAD, args![state, step]).unwrap();
        if step % 64 == 0 {
            // SAFETY: the event is live.
            unsafe { rig.backend.synchronize_event(event) }.unwrap();
        }
        last = stream;
    }
    // SAFETY: the stream is live.
    unsafe { rig.backend.synchronize_stream(last) }.unwrap();
    assert_eq!(rig.read::<u64>(state, 1), [(0..20_000).fold(0, mix)]);
}

#[test]
fn a_wait_keeps_its_meaning_when_the_event_is_recorded_again() {
    let rig = Rig::new();
    let (held, idle) = (rig.new_stream(), rig.new_stream());
    let gate = rig.gate(held);
    let event = rig.record(held).unwrap();
    rig.wait(rig.stream, event);
    let after_wait = rig.record(rig.stream).unwrap();

    // SAFETY: both handles are live.
    unsafe { rig.backend.record_event(event, idle) }.unwrap();
    assert!(rig.query(event).unwrap());
    rig.launch(idle, mixer(&rig), ONE_THREAD, args![rig.zeros::<u64>(1), 1u64]).unwrap();
    rig.finish(idle).unwrap();
    assert!(!rig.query(after_wait).unwrap());

    gate.open();
    eventually(|| rig.query(after_wait).unwrap());
}

#[test]
fn a_queued_chain_runs_its_nodes_as_they_were() {
    let rig = Rig::new();
    let (kernel, state) = (mixer(&rig), rig.zeros::<u64>(1));
    let args = [1u64, 2, 3, 9].map(|step| args![state, step]);
    let launches = args.each_ref().map(|args| Launch::new(kernel, ONE_THREAD, args));
    let (chains, gate) = (rig.backend.chains().unwrap(), rig.gate(rig.stream));
    // SAFETY: the launches are right for the kernel, and the chain goes once it has run.
    unsafe {
        let chain = chains.create_chain(&launches[..3]).unwrap();
        chains.launch_chain(rig.stream, chain).unwrap();
        chains.rewrite_node(chain, 1, launches[3]).unwrap();
        chains.launch_chain(rig.stream, chain).unwrap();
        gate.open();
        rig.finish(rig.stream).unwrap();
        chains.destroy_chain(chain).unwrap();
    }
    assert_eq!(rig.read::<u64>(state, 1), [[1, 2, 3, 1, 9, 3].into_iter().fold(0, mix)]);
}
