//! Timers and timed fences, against kernels' own readings of the clock.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Instant;

use streamfence_core::Timer;

use crate::support::prelude::*;
use crate::support::timeline::{Clocked, MS, assert_agrees, open_timed};

scenarios![
    a_kernel_reads_the_same_cold_warm_and_queued.slow(),
    a_timer_starts_with_its_work_and_not_with_what_that_waits_for.slow(),
    pauses_between_submissions_are_left_out.slow(),
    timed_work_can_be_waited_for_while_it_is_submitted,
    time_is_measured_across_streams.slow(),
    a_first_replay_is_timed_without_the_building_of_its_graph.slow(),
    a_timer_with_no_work_resolves,
    a_timed_fence_resolves_after_the_fence_before_it,
    a_failed_stream_gives_its_failure_and_no_time,
    a_refused_stamp_fails_only_the_measurement,
    a_shutdown_resolves_open_timers,
    two_devices_share_no_clock,
    stamps_are_reused,
];

const KERNEL: Duration = Duration::from_millis(20);

fn a_kernel_reads_the_same_cold_warm_and_queued(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    for case in ["cold", "warm", "queued"] {
        eprintln!("{case}");
        assert_agrees(|| {
            let ([stream], clocked) = (rig.streams(), Clocked::load(cx, &rig)?);
            let _earlier = (case != "cold").then(|| clocked.launch(&stream, KERNEL)).transpose()?;
            if case == "warm" {
                stream.synchronize()?;
            }
            let timer = Timer::start(&stream)?;
            let run = clocked.launch(&stream, KERNEL)?;
            let time = timer.stop(&stream)?;
            let time = if case == "warm" { block_on(time)? } else { time.wait_sync()? };
            Ok((time, run.until(&run, &stream)?))
        })?;
    }
    Ok(())
}

fn a_timer_starts_with_its_work_and_not_with_what_that_waits_for(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let ([stream, other], clocked) = (rig.streams(), Clocked::load(cx, &rig)?);
    assert_agrees(|| {
        let timer = Timer::start(&stream)?;
        thread::sleep(MOMENT);
        let _earlier = clocked.launch(&other, KERNEL)?;
        other.fence().wait_async(&stream)?;
        let run = clocked.launch(&stream, KERNEL)?;
        Ok((timer.stop(&stream)?.wait_sync()?, run.until(&run, &stream)?))
    })
}

fn pauses_between_submissions_are_left_out(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let ([stream], clocked) = (rig.streams(), Clocked::load(cx, &rig)?);
    assert_agrees(|| {
        let mut runs = Vec::new();
        let time = stream.time(|stream| {
            runs.push(clocked.launch(stream, MS)?);
            thread::sleep(MOMENT);
            clocked.launch(stream, KERNEL).map(|run| runs.push(run))
        })?;
        let own = runs.iter().map(|run| run.until(run, &stream)).sum::<Result<_>>()?;
        Ok((time.wait_sync()?, own))
    })
}

fn timed_work_can_be_waited_for_while_it_is_submitted(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default().queue_commands(4))?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    let by_fence = stream.time(|s| rig.step(s, &mut buffer, 0).and_then(|()| s.synchronize()))?;
    let for_room = stream.time(|s| (1..50).try_for_each(|key| rig.step(s, &mut buffer, key)))?;
    let unseen = stream.time(|stream| {
        let (sender, ran) = mpsc::channel();
        stream.host_task(move || Ok(sender.send(())?)).map(|()| receive(&ran))
    })?;
    assert_fails(stream.time(|s| s.alloc::<u8>(usize::MAX).map(drop)), ErrorKind::OutOfMemory);
    for time in [by_fence, for_room, unseen] {
        assert!(time.wait_sync()? > Duration::ZERO);
    }
    assert_holds(&stream, &buffer, &stepped(&[0; LEN], 0..50));
    Ok(())
}

fn time_is_measured_across_streams(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let ([one, other], clocked) = (rig.streams(), Clocked::load(cx, &rig)?);
    for by_timer in [false, true] {
        assert_agrees(|| {
            let gate = Gate::on_host(&one)?;
            let (start, timer) = (one.timed_fence()?, Timer::start(&one)?);
            let first = clocked.launch(&one, KERNEL)?;
            one.timed_fence()?.fence().wait_async(&other)?;
            let last = clocked.launch(&other, KERNEL)?;
            let end = other.timed_fence()?;
            let time = if by_timer { timer.stop(&other)? } else { end.since(&start)? };
            assert_pending(&time.fence());
            gate.open();
            assert_eq!(start.since(&end)?.wait_sync()?, Duration::ZERO);
            Ok((time.wait_sync()?, first.until(&last, &other)?))
        })?;
    }
    Ok(())
}

fn a_first_replay_is_timed_without_the_building_of_its_graph(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let [stream] = rig.streams();
    assert_agrees(|| {
        let (clocked, recording) = (Clocked::load(cx, &rig)?, rig.device.record()?);
        let branch = recording.stream();
        assert_fails(Timer::start(&branch), ErrorKind::InvalidArgument);
        let (first, last) = (clocked.launch(&branch, KERNEL)?, clocked.launch(&branch, MS)?);
        let graph = recording.finish()?;
        let time = stream.time(|stream| graph.launch(stream).map(drop))?;
        Ok((time.wait_sync()?, first.until(&last, &stream)?))
    })
}

fn a_timed_fence_resolves_after_the_fence_before_it(cx: &Context) -> Outcome {
    /// A waker runs within the resolution, so it sees their order.
    struct Witness(Fence, mpsc::Sender<Result<bool>>);
    impl Wake for Witness {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.is_complete()).unwrap();
        }
    }
    let rig = open_timed(cx, Config::default())?;
    let ([stream], (sender, seen)) = (rig.streams(), mpsc::channel());
    let gate = Gate::on_host(&stream)?;
    stream.zeros::<u32>(LEN)?;
    let waker = Waker::from(Arc::new(Witness(stream.fence(), sender)));
    let mut later = std::pin::pin!(stream.timed_fence()?.fence().into_future());
    stop_yielding(later.as_mut());
    assert!(later.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
    gate.open();
    assert!(receive(&seen)?, "the earlier fence was still open");
    Ok(())
}

fn a_timer_with_no_work_resolves(cx: &Context) -> Outcome {
    let [stream, other] = open_timed(cx, Config::default())?.streams();
    let began = Instant::now();
    assert_eq!(Timer::start(&stream)?.stop(&stream)?.wait_sync()?, Duration::ZERO);
    assert!(Timer::start(&stream)?.stop(&other)?.wait_sync()? <= began.elapsed());
    // A timer that never stops holds up neither fences nor the stream's end.
    let _timer = Timer::start(&stream)?;
    Ok(stream.synchronize()?)
}

fn a_failed_stream_gives_its_failure_and_no_time(cx: &Context) -> Outcome {
    let [stream, other] = open_timed(cx, Config::default())?.streams();
    let (before, timer) = (stream.timed_fence()?, Timer::start(&stream)?);
    fail_stream(&stream, "broken")?;
    let (after, late) = (stream.timed_fence()?, Timer::start(&stream)?);
    assert_caused_by(timer.stop(&stream)?.wait_sync(), "broken");
    assert_caused_by(after.since(&before)?.wait_sync(), "broken");
    assert_caused_by(other.timed_fence()?.since(&after)?.wait_sync(), "broken");
    assert_caused_by(late.stop(&other)?.wait_sync(), "broken");
    assert_caused_by(stream.recover()?.wait_sync(), "broken");
    // Work since the start was skipped, although the stream is healthy again.
    assert_caused_by(timer.stop(&stream)?.wait_sync(), "broken");
    stream.time(|stream| stream.zeros::<u32>(LEN).map(drop))?.wait_sync()?;
    Ok(())
}

fn a_refused_stamp_fails_only_the_measurement(cx: &Context) -> Outcome {
    for call in [Call::CreateStamp, Call::RecordStamp, Call::NanosBetween] {
        let rig = open_timed(cx, Config::default())?;
        let [stream] = rig.streams();
        let mut buffer = stream.zeros(LEN)?;
        rig.probe.fail(call, 0..1, Error::new(ErrorKind::Driver, "no stamp"));
        let time = stream.time(|stream| rig.step(stream, &mut buffer, 0))?;
        assert_mentions(&assert_fails(time.wait_sync(), ErrorKind::Driver), &["no stamp"]);
        stream.time(|stream| rig.step(stream, &mut buffer, 1))?.wait_sync()?;
        assert_holds(&stream, &buffer, &stepped(&[0; LEN], 0..2));
    }
    Ok(())
}

fn a_shutdown_resolves_open_timers(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let [stream] = rig.streams();
    let timer = Timer::start(&stream)?;
    let _never_opened = Gate::on_host(&stream)?;
    let time = timer.stop(&stream)?;
    assert_fails(rig.device.shutdown(MOMENT), ErrorKind::Timeout);
    assert_fails(time.wait_sync(), ErrorKind::Shutdown);
    assert_fails(stream.timed_fence(), ErrorKind::Shutdown);
    Ok(())
}

fn two_devices_share_no_clock(cx: &Context) -> Outcome {
    let ([one], [other]) = (open_timed(cx, Config::default())?.streams(), cx.open()?.streams());
    assert_fails(Timer::start(&one)?.stop(&other), ErrorKind::InvalidArgument);
    assert_fails(one.timed_fence()?.since(&other.timed_fence()?), ErrorKind::InvalidArgument);
    Ok(())
}

fn stamps_are_reused(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    let gate = Gate::on_host(&stream)?;
    for key in 0..1000 {
        let timer = Timer::start(&stream)?;
        rig.step(&stream, &mut buffer, key)?;
        drop((timer, stream.timed_fence()?));
    }
    gate.open();
    assert_holds(&stream, &buffer, &stepped(&[0; LEN], 0..1000));
    // Stamps count as calls in flight, of which a stream has about 128.
    let made = rig.probe.calls(Call::CreateStamp);
    assert!((1..=130).contains(&made), "{made} stamps were made");
    Ok(())
}
