//! A thread that blocks may do the server's work for its stream. Nothing else may notice.

use std::pin::pin;
use std::sync::mpsc;
use std::time::Instant;

use streamfence_core::{StreamOptions, WaitPolicy};

use crate::support::prelude::*;

scenarios![
    a_blocking_caller_needs_no_server_thread,
    polls_timed_waits_and_no_wait_never_call_the_driver,
    a_loss_that_a_submitter_meets_runs_no_waker_in_its_call,
    work_that_a_caller_issued_or_left_behind_finishes_unwatched,
    a_wait_that_breaks_the_pattern_ends_with_its_work,
    a_short_wait_after_long_ones_does_not_sleep_for_as_long,
];

/// Keeps the device's one server thread inside a driver call until the signal.
fn occupy_the_server(rig: &Rig) -> Outcome<streamfence_core::Signal> {
    let ((signal, freed), stream) = (Fence::manual(), rig.device.stream()?.no_wait());
    let before = rig.probe.calls(Call::Fill);
    rig.probe.stall_next(Call::Fill, freed);
    stream.zeros::<u32>(1)?;
    eventually("the server is in its call", || rig.probe.calls(Call::Fill) > before);
    Ok(signal)
}

fn a_blocking_caller_needs_no_server_thread(cx: &Context) -> Outcome {
    // The device's own policy would leave everything to the server.
    let rig = cx.open_with(Config::default().threads(1).wait_policy(WaitPolicy::Sleep))?;
    let stream = rig.device.stream_with(StreamOptions::default().wait_policy(WaitPolicy::Spin))?;
    let (start, freed) = (random(LEN), occupy_the_server(&rig)?);
    let (mut data, mut late) = (stream.upload(&start)?, 0);
    for key in 0..20 {
        stream.synchronize()?;
        rig.step(&stream, &mut data, key)?;
        late += u32::from(rig.device.stats().launches == u64::from(key));
    }
    // A helper may build a chain for it, once.
    assert!(late <= 1, "{late} calls did not issue");
    stream.synchronize()?;
    freed.complete();
    assert_holds(&stream, &data, &stepped(&start, 0..20));
    Ok(())
}

fn polls_timed_waits_and_no_wait_never_call_the_driver(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().threads(1).wait_policy(WaitPolicy::Spin))?;
    let ([stream], freed) = (rig.streams(), occupy_the_server(&rig)?);
    let mut data = stream.upload(&random(LEN))?;
    stream.synchronize()?;
    rig.step(&stream.no_wait(), &mut data, 1)?;
    let mut done = pin!(stream.fence().into_future());
    stop_yielding(done.as_mut());
    let timed = stream.fence().wait_timeout(Duration::from_millis(5));
    assert_eq!(timed.map_err(|error| error.kind()), Err(ErrorKind::Timeout));
    assert_eq!(rig.probe.calls(Call::Launch), 0);
    freed.complete();
    Ok(block_on(done)?)
}

fn a_loss_that_a_submitter_meets_runs_no_waker_in_its_call(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().wait_policy(WaitPolicy::Spin))?;
    let ([stream, other], (woken, wakers)) = (rig.streams(), mpsc::channel());
    let (mut data, _gate) = (stream.upload(&random(LEN))?, Gate::on_host(&other)?);
    let mut open = pin!(other.fence().into_future());
    let waker = waker(move || woken.send(thread::current().id()).unwrap_or_default());
    stop_yielding(open.as_mut());
    assert!(open.poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    stream.synchronize()?;
    rig.probe.panic(Call::Launch, ..);
    // A submitter is the issuer only if the stream has parked.
    thread::sleep(Duration::from_millis(20));
    rig.step(&stream, &mut data, 1)?;
    assert_ne!(wakers.recv().expect("it is woken"), thread::current().id());
    assert_eq!(stream.synchronize().map_err(|error| error.kind()), Err(ErrorKind::DeviceLost));
    Ok(())
}

fn work_that_a_caller_issued_or_left_behind_finishes_unwatched(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut counter = stream.zeros(1)?;
    for _ in 0..20 {
        // The wait ends at its fence, or at its timeout, with more work queued.
        rig.slow_increment(&stream, &mut counter)?;
        let first = stream.fence();
        (0..3).try_for_each(|_| rig.slow_increment(&stream, &mut counter))?;
        let _ = first.wait_timeout(Duration::from_micros(50));
        first.wait_sync()?;
        eventually("the rest is done", || stream.backlog() == Default::default());
        // A caller that has waited for each command issues the next itself, and is expected back.
        for _ in 0..2 {
            rig.slow_increment(&stream, &mut counter)?;
            stream.synchronize()?;
        }
        thread::sleep(Duration::from_millis(1));
        rig.slow_increment(&stream, &mut counter)?;
        eventually("the launch is done", || stream.backlog() == Default::default());
    }
    assert_holds(&stream, &counter, &[140]);
    Ok(())
}

fn a_wait_that_breaks_the_pattern_ends_with_its_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let (mut counter, mut count) = (stream.zeros(1)?, 0);
    for odd in [0, 500, 10_000] {
        for micros in [2000; 6].into_iter().chain([odd]) {
            rig.increment_after(&stream, &mut counter, Duration::from_micros(micros))?;
            count += 1;
            assert_holds(&stream, &counter, &[count]);
        }
        let gate = rig.gate(&stream, Hold::Device)?;
        assert_pending(&stream.fence());
        gate.open();
    }
    Ok(())
}

fn a_short_wait_after_long_ones_does_not_sleep_for_as_long(cx: &Context) -> Outcome {
    const LONG: Duration = Duration::from_millis(200);
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut counter = stream.zeros(1)?;
    let wait_for = |kernel| {
        let start = Instant::now();
        rig.increment_after(&stream, &mut counter, kernel).and_then(|()| stream.synchronize())?;
        Ok(start.elapsed())
    };
    // A loaded machine may spoil a try, so there are several.
    let waits = [LONG; 3].into_iter().chain([LONG / 40; 3]).map(wait_for);
    let waits = waits.collect::<Result<Vec<_>>>()?;
    assert!(waits[3..].iter().any(|wait| *wait < waits[2] / 2), "{waits:?}");
    Ok(())
}
