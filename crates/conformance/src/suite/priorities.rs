//! Streams keep work and waits on the host, where they are in no other stream's way.

use streamfence_core::StreamOptions;

use crate::support::prelude::*;

scenarios![
    many_streams_wait_on_the_host,
    few_streams_wait_on_the_device,
    asking_for_issue_puts_a_chain_of_waits_on_the_device,
    an_outranked_stream_keeps_little_in_flight,
    asking_for_issue_lifts_the_bound_on_work_in_flight,
    slow_kernels_bound_the_flight_of_any_stream,
    an_urgent_stream_is_served_ahead_of_busy_ones,
    busy_urgent_streams_starve_no_other,
    a_throng_of_outranked_streams_gets_through_its_work,
];

/// More streams than a GPU has hardware queues.
const MANY: usize = 20;

fn urgent_stream(rig: &Rig) -> Outcome<Stream> {
    let priority = *rig.device.info().priorities.start();
    if priority == 0 {
        return skip("the device has no priority above the default");
    }
    Ok(rig.device.stream_with(StreamOptions::default().priority(priority))?)
}

fn many_streams_wait_on_the_host(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([slow], waiters) = (rig.streams(), rig.streams::<MANY>());
    let (input, sums) = (slow.zeros(LEN)?, slow.zeros::<u32>(MANY * LEN)?);
    slow.synchronize()?;
    let sum = |index: usize| sums.slice(index * LEN..(index + 1) * LEN);
    // It ends by itself, since the stream that opens a gate could share its hardware queue.
    rig.increment_after(&slow, &mut input.slice(..1)?, Duration::from_millis(30))?;
    let end = slow.fence();
    end.issued().wait_sync()?;
    for (index, waiter) in waiters.iter().enumerate() {
        if index % 2 == 0 {
            end.wait_async(waiter)?;
        }
        rig.add(waiter, &sum(index)?, &input)?;
    }
    waiters.iter().try_for_each(Stream::synchronize)?;
    assert_eq!(rig.probe.calls(Call::WaitEvent), 0);
    let firsts: Vec<_> = read(&slow, &sums)?.into_iter().step_by(LEN).collect();
    assert_same(&firsts, &[1; MANY]);
    Ok(())
}

fn few_streams_wait_on_the_device(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [slow, waiter] = rig.streams();
    let gate = rig.gate(&slow, Hold::Device)?;
    slow.fence().wait_async(&waiter)?;
    eventually("the wait is issued", || rig.probe.calls(Call::WaitEvent) == 1);
    gate.open();
    Ok(waiter.synchronize()?)
}

fn asking_for_issue_puts_a_chain_of_waits_on_the_device(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([slow, by_buffer, by_fence], _idle) = (rig.streams(), rig.streams::<MANY>());
    let (mut counter, sum) = (slow.zeros(1)?, slow.zeros(1)?);
    slow.synchronize()?;
    // A loaded machine may be too slow for the first lengths.
    for (round, millis) in (1..).zip([50, 500, 2000]) {
        rig.increment_after(&slow, &mut counter, Duration::from_millis(millis))?;
        let end = slow.fence();
        rig.add(&by_buffer, &sum, &counter)?;
        by_buffer.fence().wait_async(&by_fence)?;
        by_fence.fence().issued().wait_sync()?;
        let is_early = !end.is_complete()?;
        assert_holds(&by_fence, &sum, &[round * (round + 1) / 2]);
        if is_early {
            assert!(rig.probe.calls(Call::WaitEvent) >= 2);
            return Ok(());
        }
    }
    panic!("the waits were issued only once the kernel had ended")
}

/// Launches behind a gate kernel, and gives the gate and how many of the launches are issued.
fn launch_behind_gate(rig: &Rig, stream: &Stream, mut data: Buffer<u32>) -> Outcome<(Gate, usize)> {
    let gate = rig.gate(stream, Hold::Device)?;
    (0..100).try_for_each(|key| rig.step(stream, &mut data, key))?;
    eventually("something is issued", || stream.backlog().commands < 100);
    assert_pending(&stream.fence());
    Ok((gate, 100 - stream.backlog().commands))
}

fn an_outranked_stream_keeps_little_in_flight(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (urgent, [stream]) = (urgent_stream(&rig)?, rig.streams());
    let data = urgent.zeros(LEN)?;
    urgent.synchronize()?;
    let (gate, issued) = launch_behind_gate(&rig, &stream, data.clone())?;
    assert!(issued <= 12, "{issued} launches are in flight");
    gate.open();
    assert_holds(&stream, &data, &stepped(&[0; LEN], 0..100));

    let (gate, _) = launch_behind_gate(&rig, &urgent, data)?;
    eventually("the urgent stream issues all", || urgent.backlog().commands == 0);
    gate.open();
    Ok(urgent.synchronize()?)
}

fn asking_for_issue_lifts_the_bound_on_work_in_flight(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (urgent, [stream]) = (urgent_stream(&rig)?, rig.streams());
    let data = urgent.zeros(LEN)?;
    urgent.synchronize()?;
    let (gate, _) = launch_behind_gate(&rig, &stream, data.clone())?;
    stream.fence().issued().wait_sync()?;
    assert_eq!(stream.backlog().commands, 0);
    gate.open();
    assert_holds(&stream, &data, &stepped(&[0; LEN], 0..100));
    Ok(())
}

/// That is what lets a cancellation take effect soon.
fn slow_kernels_bound_the_flight_of_any_stream(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().batching(false))?;
    let [stream] = rig.streams();
    let mut counter = stream.zeros(1)?;
    let mut is_bounded = || -> Outcome<bool> {
        for _ in 0..5 {
            let (slow, gate) = (Duration::from_millis(2), Gate::on_host(&stream)?);
            (0..4).try_for_each(|_| rig.increment_after(&stream, &mut counter, slow))?;
            gate.open();
            stream.synchronize()?;
        }
        let (_gate, issued) = launch_behind_gate(&rig, &stream, stream.zeros(LEN)?)?;
        Ok(issued < 100)
    };
    // A loaded machine may spoil a measurement.
    eventually("some launches are held back", || is_bounded().unwrap());
    Ok(stream.synchronize()?)
}

/// The one server thread is kept in a call while streams line up for it.
fn an_urgent_stream_is_served_ahead_of_busy_ones(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().threads(1))?;
    let (urgent, [first], others) = (urgent_stream(&rig)?, rig.streams(), rig.streams::<MANY>());
    let (mut data, (signal, until)) = (first.alloc::<u32>(LEN)?, Fence::manual());
    rig.probe.stall_next(Call::Fill, until);
    first.no_wait().fill(&mut data, 1)?;
    eventually("the thread is in the call", || rig.probe.calls(Call::Fill) == 1);
    // A waker runs as its fence is resolved, which for an empty stream is when that is served.
    let (sender, served) = mpsc::channel();
    let mut waiting = Vec::new();
    for (stream, is_urgent) in others.iter().map(|other| (other, false)).chain([(&urgent, true)]) {
        let (sender, gate) = (sender.clone(), Gate::on_host(stream)?);
        let mut future = Box::pin(stream.fence().into_future());
        stop_yielding(future.as_mut());
        let waker = waker(move || sender.send(is_urgent).unwrap());
        assert!(future.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        gate.open();
        waiting.push(future);
    }
    signal.complete();
    assert!(receive(&served), "an ordinary stream was served first");
    waiting.into_iter().try_for_each(block_on)?;
    Ok(())
}

fn busy_urgent_streams_starve_no_other(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().threads(1))?;
    let urgent = (0..4).map(|_| urgent_stream(&rig)).collect::<Outcome<Vec<_>>>()?;
    let [stream] = rig.streams();
    let mut data = stream.zeros(LEN)?;
    let (gate, mut counters) = (Gate::on_host(&stream)?, Vec::new());
    (0..100).try_for_each(|key| rig.step(&stream, &mut data, key))?;
    let (end, mut gate) = (stream.fence(), Some(gate));
    urgent.iter().try_for_each(|stream| stream.zeros(1).map(|counter| counters.push(counter)))?;
    eventually("the ordinary stream gets through", || {
        for (stream, counter) in urgent.iter().zip(&mut counters) {
            let wanted = 64usize.saturating_sub(stream.backlog().commands);
            (0..wanted).for_each(|_| rig.slow_increment(stream, counter).unwrap());
        }
        drop(gate.take());
        end.is_complete().unwrap()
    });
    Fence::all(urgent.iter().map(Stream::cancel)).wait_sync()?;
    assert_holds(&stream, &data, &stepped(&[0; LEN], 0..100));
    Ok(())
}

/// So many take turns: each lets its work run out before it sends more.
fn a_throng_of_outranked_streams_gets_through_its_work(cx: &Context) -> Outcome {
    const LAUNCHES: u32 = 300;
    let rig = cx.open()?;
    let (urgent, streams) = (urgent_stream(&rig)?, rig.streams::<{ 2 * MANY }>());
    let ((start, gate), mut counters) = (Fence::manual(), Vec::new());
    for stream in &streams {
        let mut counter = stream.zeros(1)?;
        gate.wait_async(stream)?;
        let pause = Duration::from_micros(20);
        (0..LAUNCHES).try_for_each(|_| rig.increment_after(stream, &mut counter, pause))?;
        counters.push(counter);
    }
    start.complete();
    counters.iter().for_each(|counter| assert_holds(&urgent, counter, &[LAUNCHES]));
    Ok(())
}
