//! Every way to make, combine and wait for a fence, except awaiting it.

use std::error::Error as _;
use std::io;

use streamfence_core::WaitPolicy;

use crate::support::prelude::*;

scenarios![
    a_new_fence_on_a_drained_stream_is_complete,
    a_timeout_is_not_an_outcome,
    every_waiter_wakes_under_every_policy,
    polling_alone_sees_completion,
    a_manual_fence_gives_what_its_signal_was_told,
    all_waits_for_each_and_gives_the_first_error_in_order,
    any_gives_the_first_outcome_good_or_bad,
    deeply_nested_fences_resolve,
    wait_async_holds_the_stream_and_not_the_caller,
    wait_async_works_between_devices,
    wait_async_takes_own_finished_and_combined_fences,
    enqueue_gives_its_value_once_the_work_is_done,
    a_million_fences_need_few_events.slow(),
];

/// So that a loop on `stream.fence().is_complete()` ends, as one on the driver's stream query does.
fn a_new_fence_on_a_drained_stream_is_complete(cx: &Context) -> Outcome {
    let [stream] = cx.open()?.streams();
    stream.zeros::<u32>(LEN)?;
    stream.synchronize()?;
    for _ in 0..100 {
        assert!(stream.fence().is_complete()?, "all the work is done, but a new fence is open");
        thread::yield_now();
    }
    Ok(())
}

fn a_timeout_is_not_an_outcome(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let fence = stream.fence();
        for timeout in [Duration::from_millis(10), Duration::ZERO] {
            let start = std::time::Instant::now();
            assert_fails(fence.wait_timeout(timeout), ErrorKind::Timeout);
            assert!(start.elapsed() >= timeout, "it gave up after {:?}", start.elapsed());
        }
        let patient = thread::spawn(move || fence.wait_timeout(Duration::MAX));
        assert_pending(&stream.fence());
        assert!(!patient.is_finished(), "the longest wait ended early: {:?}", patient.join());
        gate.open();
        patient.join().unwrap()?;
        stream.synchronize()?;
    }
    Ok(())
}

fn every_waiter_wakes_under_every_policy(cx: &Context) -> Outcome {
    for policy in [WaitPolicy::Adaptive, WaitPolicy::Spin, WaitPolicy::Sleep] {
        eprintln!("{policy:?}");
        cx.with(Config::default().wait_policy(policy), |rig| {
            let ([stream], data) = (rig.streams(), random(LEN));
            let mut buffer = stream.upload(&data)?;
            // Short waits race with completion; the gated ones below fall asleep.
            for key in 0..100 {
                rig.step(&stream, &mut buffer, key)?;
                stream.synchronize()?;
            }
            for hold in Hold::both() {
                let gate = rig.gate(&stream, hold)?;
                let fence = stream.fence();
                let waiters =
                    [(); 4].map(|()| fence.clone()).map(|f| thread::spawn(move || f.wait_sync()));
                assert_pending(&fence);
                assert!(!waiters.iter().any(|waiter| waiter.is_finished()), "a waiter woke early");
                gate.open();
                waiters.into_iter().try_for_each(|waiter| waiter.join().unwrap())?;
            }
            assert_holds(&stream, &buffer, &stepped(&data, 0..100));
            Ok(())
        })?;
    }
    Ok(())
}

fn polling_alone_sees_completion(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let fence = stream.fence();
        assert!(!fence.is_complete()?);
        gate.open();
        eventually("the fence completes", || fence.is_complete().unwrap());
    }
    Ok(())
}

fn a_manual_fence_gives_what_its_signal_was_told(_: &Context) -> Outcome {
    let (signal, fence) = Fence::manual();
    assert_pending(&fence);
    signal.complete();
    assert!(fence.is_complete()?);

    let (signal, fence) = Fence::manual();
    signal.fail(io::Error::other("the disk is full"));
    assert_caused_by(fence.is_complete(), "the disk is full");
    let error = assert_fails(fence.wait_sync(), ErrorKind::Task);
    assert!(error.source().is_some_and(|source| source.is::<io::Error>()), "the source is lost");

    let (signal, fence) = Fence::manual();
    signal.fail(Error::new(ErrorKind::PeerLost, "rank 3 has gone").with_native_code(6));
    assert_eq!(assert_fails(fence.wait_sync(), ErrorKind::PeerLost).native_code(), Some(6));

    let (signal, fence) = Fence::manual();
    let seen = watch(&fence);
    drop(signal);
    assert_fails(fence.wait_sync(), ErrorKind::Abandoned);
    assert_fails(receive(&seen), ErrorKind::Abandoned);
    Ok(())
}

fn all_waits_for_each_and_gives_the_first_error_in_order(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    Fence::all([]).wait_sync()?;

    let gate = rig.gate(&stream, Hold::Device)?;
    let [(first, a), (second, b)] = [Fence::manual(), Fence::manual()];
    let (good, bad) =
        (Fence::all([stream.fence(), stream.fence()]), Fence::all([a, b, stream.fence()]));
    second.fail("failed sooner");
    first.fail("given first");
    assert_pending(&good);
    assert_pending(&bad);
    gate.open();
    assert_caused_by(bad.wait_sync(), "given first");
    Ok(good.wait_sync()?)
}

fn any_gives_the_first_outcome_good_or_bad(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    assert_fails(Fence::any([]).wait_sync(), ErrorKind::InvalidArgument);

    let gate = rig.gate(&stream, Hold::Device)?;
    let [(sooner, a), (later, b)] = [Fence::manual(), Fence::manual()];
    let (bad, good) = (Fence::any([stream.fence(), a]), Fence::any([b, stream.fence()]));
    assert_pending(&bad);
    sooner.fail("came first");
    assert_caused_by(bad.wait_sync(), "came first");
    gate.open();
    good.wait_sync()?;
    later.fail("came second");
    // An outcome never changes.
    assert_caused_by(bad.wait_sync(), "came first");
    Ok(good.wait_sync()?)
}

fn deeply_nested_fences_resolve(_: &Context) -> Outcome {
    let (signal, mut fence) = Fence::manual();
    for depth in 0..50_000 {
        fence = if depth % 2 == 0 { Fence::all([fence]) } else { Fence::any([fence]) };
    }
    assert_pending(&fence);
    signal.fail("at the bottom");
    assert_caused_by(fence.wait_sync(), "at the bottom");
    Ok(())
}

/// `consumer` must stand still until the gate on `producer` opens. They share no buffer.
fn check_wait_async(rig: &Rig, producer: &Stream, other: &Rig, consumer: &Stream) -> Outcome {
    for hold in Hold::both() {
        let gate = rig.gate(producer, hold)?;
        producer.fence().wait_async(consumer)?;
        let witness = other.queue_gate(consumer)?;
        let done = consumer.fence();
        assert_pending(&done);
        // The server could keep the fence open even if the device had not waited.
        assert!(!witness.is_reached()?, "a kernel started before the fence that it waits for");
        witness.open();
        // The wait is for that fence, and not for the producer's later work.
        let _later = rig.queue_gate(producer)?;
        gate.open();
        done.wait_sync()?;
    }
    Ok(())
}

fn wait_async_holds_the_stream_and_not_the_caller(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [producer, consumer] = rig.streams();
    check_wait_async(&rig, &producer, &rig, &consumer)
}

fn wait_async_works_between_devices(cx: &Context) -> Outcome {
    let (one, other) = (cx.open()?, cx.open()?);
    check_wait_async(&one, &one.device.stream()?, &other, &other.device.stream()?)
}

fn wait_async_takes_own_finished_and_combined_fences(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, other] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    rig.step(&stream, &mut buffer, 1)?;
    stream.fence().wait_async(&stream)?;
    other.fence().wait_async(&stream)?;
    stream.synchronize()?;

    let gate = rig.gate(&other, Hold::Device)?;
    let [(_never, a), (signal, b)] = [Fence::manual(), Fence::manual()];
    Fence::all([Fence::any([a, other.fence()]), b]).wait_async(&stream)?;
    rig.step(&stream, &mut buffer, 2)?;
    signal.complete();
    assert_pending(&stream.fence());
    gate.open();
    assert_holds(&stream, &buffer, &stepped(&[0; LEN], [1, 2]));
    Ok(())
}

fn enqueue_gives_its_value_once_the_work_is_done(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let gate = Gate::on_host(&stream)?;
    let pending = stream.enqueue(|stream| {
        let mut buffer = stream.upload(&data)?;
        rig.step(stream, &mut buffer, 1)?;
        Ok((buffer, String::from("any value")))
    })?;
    assert_pending(&pending.fence());
    gate.open();
    let (buffer, text) = pending.wait_sync()?;
    assert_eq!(text, "any value");

    assert_fails(stream.enqueue(|_| buffer.slice(..=LEN)), ErrorKind::InvalidArgument);
    assert_holds(&stream, &buffer, &stepped(&data, [1]));
    assert_caused_by(stream.enqueue(|stream| fail_stream(stream, "later"))?.wait_sync(), "later");
    Ok(())
}

fn a_million_fences_need_few_events(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, failed] = rig.streams();
    let (mut word, mut unwritten) = (stream.zeros::<u32>(1)?, failed.zeros::<u32>(1)?);
    fail_stream(&failed, "for good")?;
    let mut kept = Vec::new();
    for round in 0..20_000 {
        stream.fill(&mut word, round)?;
        failed.fill(&mut unwritten, round)?;
        (0..48).for_each(|_| drop(stream.fence()));
        let (good, bad) = (stream.fence(), failed.fence());
        kept.push(good.clone());
        if round % 16 == 0 {
            good.wait_sync()?;
            assert_caused_by(bad.wait_sync(), "for good");
        }
    }
    kept.iter().try_for_each(Fence::wait_sync)?;
    // At most one for each operation that the driver's queue can hold, of either kind.
    let peak = rig.probe.peak(Object::Event);
    assert!(peak <= 2048, "{peak} events were live at once");
    Ok(())
}
