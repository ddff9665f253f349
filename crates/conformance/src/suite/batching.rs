//! Batching changes nothing but the speed.

use crate::support::prelude::*;

scenarios![
    one_kernel_repeated_gives_the_same_result,
    periodic_kernels_give_the_same_result,
    kernels_in_random_order_give_the_same_result,
    changing_grids_give_the_same_result,
    big_arguments_give_the_same_result,
    large_shared_memory_gives_the_same_result,
    backlogs_of_every_length_give_the_same_result,
    a_chain_in_flight_keeps_its_old_arguments,
    many_threads_and_streams_give_the_same_result,
    a_refused_chain_call_falls_back_to_plain_launches,
    a_refused_event_for_a_chain_falls_back_to_plain_launches,
    building_a_chain_delays_no_other_stream,
    a_few_launches_go_out_alone_unless_their_number_repeats,
    a_fence_inside_a_batch_is_neither_early_nor_late,
];

const SMALL: [Op; 3] = [Op::A, Op::B, Op::C];

pub(super) fn require_batching(rig: &Rig) -> Outcome {
    if rig.device.info().capabilities.batching {
        Ok(())
    } else {
        skip("the back end has no chains")
    }
}

/// Lets the steps pile up behind a gate, and checks them against the host.
fn run_backlog(rig: &Rig, stream: &Stream, steps: &[Step]) -> Outcome {
    let mut data = random(LEN);
    let mut buffer = stream.upload(&data)?;
    let gate = Gate::on_host(stream)?;
    steps.iter().try_for_each(|&step| rig.run(stream, &mut buffer, step))?;
    gate.open();
    steps.iter().for_each(|step| step.apply(&mut data));
    assert_holds(stream, &buffer, &data);
    Ok(())
}

/// Three backlogs, so that later ones rewrite the chains of earlier ones.
fn compare(cx: &Context, len: u32, step: impl Fn(u32, &mut fastrand::Rng) -> Step) -> Outcome {
    for batching in [true, false] {
        eprintln!("batching: {batching}");
        cx.with(Config::default().batching(batching), |rig| {
            require_batching(rig)?;
            let ([stream], mut rng) = (rig.streams(), fastrand::Rng::with_seed(7));
            for round in 0..3 {
                let steps: Vec<_> = (0..len).map(|i| step(round * len + i, &mut rng)).collect();
                run_backlog(rig, &stream, &steps)?;
            }
            let (stats, plain) = (rig.device.stats(), rig.probe.calls(Call::Launch));
            assert_eq!(stats.launches, u64::from(3 * len), "{stats:?}");
            assert_eq!(stats.launches - stats.batched_launches, plain, "{stats:?}");
            assert_eq!(stats.batches, rig.probe.calls(Call::LaunchChain), "{stats:?}");
            assert_eq!(stats.batches > 0, batching, "{stats:?}");
            Ok(())
        })?;
    }
    Ok(())
}

fn one_kernel_repeated_gives_the_same_result(cx: &Context) -> Outcome {
    compare(cx, 1500, |key, _| Step::new(Op::A, key))?;
    // Here a node's arguments are often, but not always, what they were.
    compare(cx, 700, |key, _| Step::new(Op::A, u32::from(key % 101 == 0)))
}

fn periodic_kernels_give_the_same_result(cx: &Context) -> Outcome {
    let period = [Op::A, Op::B, Op::B, Op::C, Op::A, Op::C, Op::B];
    compare(cx, 1000, |key, _| Step::new(period[key as usize % period.len()], key))
}

fn kernels_in_random_order_give_the_same_result(cx: &Context) -> Outcome {
    compare(cx, 1000, |key, rng| Step::new(SMALL[rng.usize(..3)], key))
}

fn changing_grids_give_the_same_result(cx: &Context) -> Outcome {
    // Only the shape changes, so a node that keeps its old one shows.
    compare(cx, 600, |_, rng| Step {
        blocks: rng.u32(1..4),
        threads: [1, 32, 33, 256, 1024][rng.usize(..5)],
        ..Step::new(Op::B, 1)
    })
}

fn big_arguments_give_the_same_result(cx: &Context) -> Outcome {
    compare(cx, 400, |key, rng| {
        Step::new(if key >= 400 && rng.bool() { Op::Wide } else { Op::A }, key)
    })
}

fn large_shared_memory_gives_the_same_result(cx: &Context) -> Outcome {
    let most = cx.with(Config::default(), |rig| Ok(rig.device.info().limits.shared_bytes))?;
    let sizes = [1, 256, most.min(96 << 10) as u32 / 4];
    compare(cx, 300, |key, rng| match rng.usize(..6) {
        size @ 0..3 if key >= 300 => Step::new(Op::Shared { words: sizes[size] }, key),
        _ => Step::new(Op::A, key),
    })
}

fn backlogs_of_every_length_give_the_same_result(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_batching(&rig)?;
    let [stream] = rig.streams();
    for len in (1..=40).chain([63, 64, 65, 127, 128, 129, 255, 256, 257, 4000, 3, 2, 1]) {
        eprint!("{len} ");
        let steps: Vec<_> = (0..len).map(|i| Step::new(SMALL[i as usize % 2], len + i)).collect();
        run_backlog(&rig, &stream, &steps)?;
    }
    assert!(rig.device.stats().batches > 0, "nothing was batched");
    Ok(())
}

fn a_chain_in_flight_keeps_its_old_arguments(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_batching(&rig)?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&data)?;
    // The first round builds the chains. The second rewrites them while none can have started.
    for (hold, round) in Hold::both().zip(0..) {
        let before = rig.device.stats();
        let gate = rig.gate(&stream, hold)?;
        let backlog = Gate::on_host(&stream)?;
        (0..2000).try_for_each(|i| rig.step(&stream, &mut buffer, 2000 * round + i))?;
        backlog.open();
        if matches!(hold, Hold::Device) {
            eventually("batches go out behind the gate", || {
                rig.device.stats().batches > before.batches
            });
            assert_pending(&stream.fence());
        }
        gate.open();
        stream.synchronize()?;
    }
    assert_holds(&stream, &buffer, &stepped(&data, 0..4000));
    Ok(())
}

fn many_threads_and_streams_give_the_same_result(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_batching(&rig)?;
    in_parallel(8, |index| {
        let ([stream], mut rng) = (rig.streams(), fastrand::Rng::with_seed(index as u64));
        let steps: Vec<_> = (0..1500).map(|key| Step::new(SMALL[rng.usize(..3)], key)).collect();
        run_backlog(&rig, &stream, &steps[..500])?;

        // With no gate, the server cuts batches wherever it catches up.
        let mut data = random(LEN);
        let mut buffer = stream.upload(&data)?;
        steps.iter().try_for_each(|&step| rig.run(&stream, &mut buffer, step))?;
        steps.iter().for_each(|step| step.apply(&mut data));
        assert_holds(&stream, &buffer, &data);
        Ok(())
    });
    assert!(rig.device.stats().batches > 0, "nothing was batched");
    Ok(())
}

fn a_refused_chain_call_falls_back_to_plain_launches(cx: &Context) -> Outcome {
    let calls = [(Call::CreateChain, 0), (Call::RewriteNode, 5), (Call::LaunchChain, 1)];
    for (call, first) in calls {
        for end in [first + 1, u64::MAX] {
            eprintln!("{call:?} fails on occurrences {first}..{end}");
            cx.with(Config::default(), |rig| {
                require_batching(rig)?;
                let [stream] = rig.streams();
                rig.probe.fail(call, first..end, Error::new(ErrorKind::Driver, "refused"));
                for round in 1..=3 {
                    let steps: Vec<_> = (0..700).map(|i| Step::new(Op::A, round * i)).collect();
                    run_backlog(rig, &stream, &steps)?;
                }
                assert!(rig.probe.calls(call) > first, "the fault was never reached");
                Ok(rig.device.health()?)
            })?;
        }
    }
    Ok(())
}

fn a_refused_event_for_a_chain_falls_back_to_plain_launches(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_batching(&rig)?;
    let ([stream], start) = (rig.streams(), random(LEN));
    let mut data = stream.upload(&start)?;
    let (held, backlog) = (rig.gate(&stream, Hold::Device)?, Gate::on_host(&stream)?);
    let mut step = |key| rig.step(&stream, &mut data, key).map(|()| stream.fence());
    let fences = (0..90).map(&mut step).collect::<Result<Vec<_>>>()?;
    // Behind the gate each lone launch makes an event, until 63 have earned a chain and its 16.
    rig.probe.fail(Call::CreateEvent, 70..71, Error::new(ErrorKind::Driver, "refused"));
    backlog.open();
    fences[89].issued().wait_sync()?;
    held.open();
    Fence::all(fences).wait_sync()?;
    assert_eq!(rig.device.stats().refused_batches, 1);
    assert_holds(&stream, &data, &stepped(&start, 0..90));
    Ok(())
}

fn building_a_chain_delays_no_other_stream(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().threads(1))?;
    require_batching(&rig)?;
    let ([stream, other], start) = (rig.streams(), random(LEN));
    let (mut data, mut others) = (stream.upload(&start)?, other.upload(&start)?);
    let ((signal, built), backlog) = (Fence::manual(), Gate::on_host(&stream)?);
    rig.probe.stall_next(Call::CreateChain, built);
    (0..200).try_for_each(|key| rig.step(&stream, &mut data, key))?;
    backlog.open();
    eventually("a chain is being built", || rig.probe.calls(Call::CreateChain) == 1);
    rig.step(&other, &mut others, 1)?;
    // A future is resolved by the server's one thread.
    assert_same(&block_on(other.download(&others)?)?, &stepped(&start, [1]));
    signal.complete();
    assert_holds(&stream, &data, &stepped(&start, 0..200));
    Ok(())
}

fn a_few_launches_go_out_alone_unless_their_number_repeats(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    stream.synchronize()?;
    for key in 0..50 {
        (0..=key % 2).try_for_each(|_| rig.step(&stream, &mut buffer, key))?;
        stream.synchronize()?;
    }
    let stats = rig.device.stats();
    assert_eq!((stats.launches, stats.batched_launches, stats.batches), (75, 0, 0));
    Ok(())
}

fn a_fence_inside_a_batch_is_neither_early_nor_late(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, follower] = rig.streams();
    rig.warm_up(&follower)?;
    let start = random(LEN);
    let mut data = stream.upload(&start)?;
    // Later rounds reuse chains whose events have completed before.
    for round in 0..6 {
        let (backlog, mut fences) = (Gate::on_host(&stream)?, Vec::new());
        // In some rounds, several chains are in flight when the first starts.
        let first = (round % 2 == 1).then(|| rig.queue_gate(&stream)).transpose()?;
        let mut step = |key| rig.step(&stream, &mut data, key).map(|()| stream.fence());
        let keys = 200 * round..200 * (round + 1);
        keys.clone()
            .take(if first.is_some() { 40 } else { 165 } + round as usize)
            .try_for_each(|key| step(key).map(|f| fences.push(f)))?;
        let (held, before) = (rig.queue_gate(&stream)?, fences.len());
        keys.skip(before).try_for_each(|key| step(key).map(|fence| fences.push(fence)))?;
        fences[before].wait_async(&follower)?;
        backlog.open();
        if let Some(first) = first {
            // Otherwise a stream whose last round was slow would keep little in flight.
            let _issued = stream.fence().issued();
            eventually("the gate is issued", || rig.device.stats().in_flight > before + 32);
            first.open();
        }
        fences[before - 1].wait_sync()?;
        assert_pending(&Fence::any(fences[before..].iter().cloned().chain([follower.fence()])));
        held.open();
        Fence::all(fences).wait_sync()?;
    }
    assert_holds(&follower, &data, &stepped(&start, 0..1200));
    if rig.device.stats().batches == 0 {
        return skip("the back end's chains record no events");
    }
    Ok(())
}
