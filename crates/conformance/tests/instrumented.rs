//! The wrapper back end notices what it says it does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use streamfence_backend_cpu::CpuBackend;
use streamfence_conformance::{Call, Instrumented, Object, Probe};
use streamfence_core::backend::{
    Collective, Collectives, ComputeBackend, DevicePtr, EventKind, Exchange, Pattern,
};
use streamfence_core::{DataType, Error, ErrorKind, Result, StreamOptions};

fn setup() -> (Instrumented<CpuBackend>, Probe) {
    let backend = Instrumented::new(CpuBackend::new());
    let probe = backend.probe();
    (backend, probe)
}

#[test]
fn faults_hit_the_chosen_occurrences_counted_from_now() {
    let (backend, probe) = setup();
    backend.available_memory().unwrap();
    probe.fail(Call::AvailableMemory, 1..3, Error::new(ErrorKind::Driver, "no"));
    probe.panic(Call::AvailableMemory, 4..=4);
    let attempt = || catch_unwind(AssertUnwindSafe(|| backend.available_memory().is_ok())).ok();
    let outcomes = [(); 6].map(|()| attempt());
    assert_eq!(outcomes, [Some(true), Some(false), Some(false), Some(true), None, Some(true)]);
    assert_eq!((probe.calls(Call::AvailableMemory), probe.calls(Call::Allocate)), (7, 0));
}

#[test]
fn objects_are_counted_until_destroyed_even_by_a_failing_call() -> Result<()> {
    let (backend, probe) = setup();
    let (small, large) = (backend.allocate(256)?, backend.allocate(1024)?);
    assert_eq!((probe.live(Object::Memory), probe.live_bytes(Object::Memory)), (2, 1280));
    probe.fail(Call::Free, 0..1, Error::new(ErrorKind::Driver, "no"));
    // SAFETY: both are whole, idle allocations.
    unsafe {
        assert!(backend.free(small, 256).is_err());
        backend.free(large, 1024)?;
    }
    assert_eq!((probe.live(Object::Memory), probe.peak(Object::Memory)), (0, 2));
    assert!(!probe.wait_until_dropped(Duration::ZERO));
    drop(backend);
    assert!(probe.wait_until_dropped(Duration::ZERO) && probe.violations().is_empty());
    Ok(())
}

#[test]
fn breaches_are_recorded_and_never_reach_the_driver() -> Result<()> {
    let (backend, probe) = setup();
    let (stream, memory) =
        (backend.create_stream(&StreamOptions::default())?, backend.allocate(256)?);
    let dead = backend.create_event(EventKind::Polled)?;
    // SAFETY: the wrapper stops each call that breaks the rules, and the others keep them.
    unsafe {
        backend.destroy_event(dead)?;
        // The driver may well give this one the dead one's handle.
        let event = backend.create_event(EventKind::Polled)?;
        let breaches = [
            backend.destroy_event(dead),
            backend.record_event(dead, stream),
            backend.wait_event(stream, event),
            backend.record_event(event, stream).and_then(|()| backend.synchronize_event(event)),
            backend.fill(stream, memory, Pattern::U8(0), 257),
            backend.fill(stream, memory, Pattern::U8(0), 0),
            backend.fill(stream, DevicePtr(memory.0 + 1), Pattern::U16(0), 1),
            backend.copy(stream, memory, DevicePtr(memory.0 + 7), 8),
            backend.free(memory, 128),
            backend
                .free(memory, 256)
                .and_then(|()| backend.fill(stream, memory, Pattern::U8(0), 1)),
            backend.free(memory, 256),
        ];
        assert!(breaches.iter().all(Result::is_err), "{breaches:?}");
        assert_eq!(probe.violations().len(), breaches.len(), "{probe:?}");
        backend.synchronize_stream(stream)?;
        backend.destroy_event(event)?;
        backend.destroy_stream(stream)
    }
}

#[test]
fn an_injected_loss_lasts() -> Result<()> {
    let (backend, probe) = setup();
    let stream = backend.create_stream(&StreamOptions::default())?;
    let event = backend.create_event(EventKind::Polled)?;
    // SAFETY: the handles are live, the event is recorded, and the stream is empty.
    unsafe {
        backend.record_event(event, stream)?;
        probe.fail(Call::Allocate, 0..1, Error::new(ErrorKind::DeviceLost, "gone"));
        assert!(backend.allocate(256).is_err());
        assert_eq!(backend.query_event(event).unwrap_err().kind(), ErrorKind::DeviceLost);
        assert!(backend.destroy_event(event).is_err() && backend.destroy_stream(stream).is_err());
    }
    assert_eq!((probe.live(Object::Event), probe.live(Object::Stream)), (0, 0));
    Ok(())
}

#[test]
fn an_injected_loss_ends_a_stuck_collective_without_passing_it() -> Result<()> {
    let (backend, probe) = setup();
    // Leaked, so that a hang fails the test and does not hold it.
    let backend = &*Box::leak(Box::new(backend));
    let (stream, memory) =
        (backend.create_stream(&StreamOptions::default())?, backend.allocate(256)?);
    let id = backend.create_id()?;
    let ranks = [backend.join(&id, 0, 2)?, backend.join(&id, 1, 2)?];
    let receive = Collective::new(Exchange::Receive(1), DataType::U8, 256, memory, memory);
    // SAFETY: the handles and the memory are live.
    unsafe { backend.enqueue(ranks[0], stream, &[receive])? };

    let (waiter, outcomes) = mpsc::channel();
    let loser = waiter.clone();
    // SAFETY: the stream is never destroyed.
    thread::spawn(move || waiter.send(unsafe { backend.synchronize_stream(stream) }));
    // Lets it fall asleep first. The outcome is the same if it is late.
    thread::sleep(Duration::from_millis(100));
    probe.fail(Call::Allocate, 0..1, Error::new(ErrorKind::DeviceLost, "gone"));
    thread::spawn(move || loser.send(backend.allocate(256).map(drop)));
    for _ in 0..2 {
        let outcome = outcomes.recv_timeout(Duration::from_secs(30)).expect("the loss hangs");
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::DeviceLost);
    }
    // SAFETY: each is live, and this is its last use.
    assert!(ranks.iter().all(|rank| unsafe { backend.abort(*rank) }.is_err()));
    assert!(probe.live(Object::Communicator) == 0 && probe.violations().is_empty());
    Ok(())
}
