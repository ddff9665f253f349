//! Recording graphs and replaying them.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::prelude::*;

scenarios![
    a_replay_equals_the_same_calls_made_directly,
    recording_and_uploading_run_nothing,
    an_empty_graph_is_a_no_op,
    recorded_fills_repeat_values_of_any_width,
    buffers_order_branches,
    fences_order_branches,
    waiting_on_a_recording_is_a_clear_error,
    a_recording_holds_only_its_own_work,
    a_graph_keeps_its_temporaries_alive,
    replays_on_any_stream_are_ordered_by_their_buffers,
    a_dropped_graph_finishes_its_replays_and_frees_its_memory,
    a_skipped_replay_marks_what_it_writes,
    a_marked_input_fails_a_replay_and_a_marked_output_does_not,
    a_refused_native_graph_is_replayed_step_by_step,
    a_refused_step_names_the_line_that_recorded_it,
    a_graph_of_thousands_of_buffers_replays,
    streams_that_come_and_go_leave_no_native_graphs,
    a_shutdown_frees_nothing_that_a_graph_is_being_built_from,
];

fn a_replay_equals_the_same_calls_made_directly(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let work = |on: &Stream, data: &mut Buffer<u32>, spare: &mut Buffer<u32>| {
        on.fill(spare, 0x0102_0304)?;
        rig.add(on, spare, data)?;
        rig.run(on, spare, Step::new(Op::Wide, 3))?;
        on.copy(&mut data.slice(..LEN / 2)?, &spare.slice(LEN / 2..)?)?;
        rig.run(on, data, Step::new(Op::B, 4))
    };
    let start = random::<u32>(LEN);
    let (mut direct, mut replayed) = (stream.upload(&start)?, stream.upload(&start)?);
    let mut spare = stream.alloc(LEN)?;
    let graph = rig.record(|on| work(on, &mut replayed, &mut spare))?;
    for _ in 0..20 {
        work(&stream, &mut direct, &mut spare)?;
        graph.launch(&stream)?;
    }
    block_on(graph.launch(&stream)?)?;
    work(&stream, &mut direct, &mut spare)?;
    assert_holds(&stream, &replayed, &read(&stream, &direct)?);
    let native = if rig.device.info().capabilities.graphs { (1, 21) } else { (0, 0) };
    assert_eq!((rig.probe.calls(Call::CreateGraph), rig.probe.calls(Call::LaunchGraph)), native);
    Ok(())
}

fn recording_and_uploading_run_nothing(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], start) = (rig.streams(), random::<u32>(LEN));
    let mut data = stream.upload(&start)?;
    let graph = rig.record(|on| rig.step(on, &mut data, 1))?;
    block_on(graph.upload(&stream)?)?;
    assert_holds(&stream, &data, &start);
    let built = rig.probe.calls(Call::CreateGraph);
    graph.launch(&stream)?;
    assert_holds(&stream, &data, &stepped(&start, [1]));
    assert_eq!(rig.probe.calls(Call::CreateGraph), built, "the upload should have built it");
    Ok(())
}

fn an_empty_graph_is_a_no_op(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let graph = rig.record(|on| on.copy(&mut on.zeros::<u8>(0)?, &on.alloc(0)?))?;
    graph.upload(&stream)?.wait_sync()?;
    graph.launch(&stream)?.wait_sync()?;
    assert_eq!(rig.probe.calls(Call::CreateGraph) + rig.probe.calls(Call::Copy), 0);
    Ok(())
}

fn recorded_fills_repeat_values_of_any_width(cx: &Context) -> Outcome {
    fn fill<T: bytemuck::Pod + std::fmt::Debug + Send + Sync>(rig: &Rig) -> Outcome {
        let ([stream], mut expected) = (rig.streams(), random::<T>(LEN));
        let (buffer, value) = (stream.upload(&expected)?, random::<T>(1)[0]);
        rig.record(|on| on.fill(&mut buffer.slice(1..LEN - 1)?, value))?.launch(&stream)?;
        expected[1..LEN - 1].fill(value);
        assert_holds(&stream, &buffer, &expected);
        Ok(())
    }
    let rig = cx.open()?;
    let widths =
        [fill::<u8>, fill::<u16>, fill::<[u8; 3]>, fill::<u32>, fill::<[u16; 3]>, fill::<u64>];
    widths.iter().try_for_each(|fill| fill(&rig))
}

fn buffers_order_branches(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let (mut counter, mut seen) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let recording = rig.device.record()?;
    let [left, right, third] = [(); 3].map(|()| recording.stream());
    // A write after a write, a read after that, and a write after the read.
    rig.slow_increment(&left, &mut counter)?;
    rig.slow_increment(&right, &mut counter)?;
    third.copy(&mut seen, &counter)?;
    left.fill(&mut counter, 10)?;
    let graph = recording.finish()?;
    for expected in [2, 12] {
        graph.launch(&stream)?;
        assert_holds(&stream, &seen, &[expected]);
        assert_holds(&stream, &counter, &[10]);
    }
    Ok(())
}

fn fences_order_branches(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let counter = stream.zeros::<u32>(1)?;
    let recording = rig.device.record()?;
    let branches = [(); 3].map(|()| recording.stream());
    for (hop, branch) in branches.iter().enumerate() {
        // SAFETY: the fences order the launches, and the download waits for the whole replay.
        unsafe { rig.undeclared_slow_increment(branch, &counter)? };
        branch.fence().wait_async(&branches[(hop + 1) % 3])?;
    }
    let graph = recording.finish()?;
    (0..10).try_for_each(|_| graph.launch(&stream).map(drop))?;
    assert_holds(&stream, &counter, &[30]);
    Ok(())
}

fn waiting_on_a_recording_is_a_clear_error(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], start) = (rig.streams(), random::<u32>(LEN));
    let mut data = stream.upload(&start)?;
    let recording = rig.device.record()?;
    let branch = recording.stream();
    rig.step(&branch, &mut data, 1)?;
    let (_signal, outside) = Fence::manual();
    for result in [
        branch.synchronize(),
        branch.fence().is_complete().map(drop),
        block_on(branch.fence()),
        branch.download(&data).map(drop),
        branch.read_into(&data, &mut [0; LEN]),
        branch.write(&mut data, &start),
        branch.host_task(|| Ok(())),
        branch.recover().map(drop),
        outside.wait_async(&branch),
    ] {
        assert_mentions(&assert_fails(result, ErrorKind::InvalidArgument), &["recording"]);
    }
    // None of that has harmed it.
    rig.step(&branch, &mut data, 2)?;
    recording.finish()?.launch(&stream)?;
    assert_mentions(
        &assert_fails(rig.step(&branch, &mut data, 3), ErrorKind::InvalidArgument),
        &["over"],
    );
    assert_holds(&stream, &data, &stepped(&start, [1, 2]));
    Ok(())
}

fn a_recording_holds_only_its_own_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], start) = (rig.streams(), random::<u32>(LEN));
    let (data, log) = (stream.upload(&start)?, stream.zeros::<u32>(MIB)?);
    let (recording, is_over) = (rig.device.record()?, AtomicBool::new(false));
    let (rounds, round_is_done) = mpsc::channel();
    let round_is_done = std::sync::Mutex::new(round_is_done);
    in_parallel(3, |thread| {
        if thread == 0 {
            let branch = recording.stream();
            for key in 0..20 {
                receive(&round_is_done.lock().expect("one user"));
                rig.step(&branch, &mut data.clone(), key)?;
            }
            is_over.store(true, Ordering::Relaxed);
        }
        let [own] = rig.streams();
        while !is_over.load(Ordering::Relaxed) {
            rig.append(&own, &log, 1)?;
            assert_holds(&own, &own.upload(&start)?, &start);
            rounds.send(()).expect("the receiver outlives the threads");
        }
        Ok(())
    });
    let logged = read(&stream, &log.slice(..1)?)?;
    recording.finish()?.launch(&stream)?;
    assert_holds(&stream, &data, &stepped(&start, 0..20));
    assert_holds(&stream, &log.slice(..1)?, &logged);
    Ok(())
}

fn a_graph_keeps_its_temporaries_alive(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], start) = (rig.streams(), random::<u32>(LEN));
    let mut data = stream.upload(&start)?;
    let graph = rig.record(|on| {
        // Large enough for a segment of its own, which a trim would free.
        let mut temporary = on.alloc::<u32>(16 * MIB)?.slice(..LEN)?;
        on.copy(&mut temporary, &data)?;
        rig.step(on, &mut temporary, 7)?;
        on.copy(&mut data, &temporary)
    })?;
    let mut bystanders = Vec::new();
    for replay in 0..1000 {
        if replay % 250 == 0 {
            stream.synchronize()?;
            rig.device.trim()?;
            let mut bystander = stream.alloc::<u32>(16 * MIB)?.slice(..LEN)?;
            stream.fill(&mut bystander, 0xfeed)?;
            bystanders.push(bystander);
        }
        graph.launch(&stream)?;
        drop(stream.zeros::<u32>(LEN + replay)?);
    }
    assert_holds(&stream, &data, &stepped(&start, [7; 1000]));
    bystanders.iter().for_each(|bystander| assert_holds(&stream, bystander, &[0xfeed; LEN]));
    Ok(())
}

fn replays_on_any_stream_are_ordered_by_their_buffers(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let streams = rig.streams::<3>();
    let mut counter = streams[0].zeros::<u32>(1)?;
    let graph = rig.record(|on| rig.slow_increment(on, &mut counter))?;
    in_parallel(3, |thread| {
        for _ in 0..10 {
            graph.launch(&streams[thread])?;
            rig.slow_increment(&streams[(thread + 1) % 3], &mut counter.clone())?;
        }
        Ok(())
    });
    assert_holds(&streams[0], &counter, &[60]);
    Ok(())
}

fn a_dropped_graph_finishes_its_replays_and_frees_its_memory(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, other] = rig.streams();
    rig.warm_up(&stream)?;
    for hold in Hold::both() {
        let start = random::<u32>(LEN);
        let mut result = stream.zeros::<u32>(LEN)?;
        let (in_use, source) = (rig.device.memory().in_use, stream.upload(&start)?);
        let graph = rig.record(|on| on.copy(&mut result, &source))?;
        let gate = rig.gate(&stream, hold)?;
        let replayed = graph.launch(&stream)?;
        drop((graph, source));
        assert_eq!(rig.device.memory().in_use, in_use);
        rig.set(&other, &other.alloc(LEN)?, 0)?;
        other.synchronize()?;
        assert_pending(&replayed);
        gate.open();
        assert_holds(&stream, &result, &start);
        eventually("the native graph is destroyed", || rig.probe.live(Object::Graph) == 0);
    }
    Ok(())
}

fn a_skipped_replay_marks_what_it_writes(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [failed, reader, healthy] = rig.streams();
    let (source, target) = (reader.upload(&[1; LEN])?, reader.upload(&[2; LEN + 1])?);
    let graph = rig.record(|on| on.copy(&mut target.slice(..LEN)?, &source))?;
    fail_stream(&failed, "the root cause")?;
    assert_caused_by(graph.launch(&failed)?.wait_sync(), "the root cause");
    assert_holds(&reader, &source, &[1; LEN]);
    assert_holds(&reader, &target.slice(LEN..)?, &[2]);
    graph.upload(&healthy)?.wait_sync()?;
    assert_caused_by(read(&reader, &target), "the root cause");
    Ok(())
}

fn a_marked_input_fails_a_replay_and_a_marked_output_does_not(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [failed, first, second] = rig.streams();
    fail_stream(&failed, "the root cause")?;
    let mut marked = failed.upload(&[1u32; LEN])?;
    let reads = rig.record(|on| rig.step(on, &mut marked, 1))?;
    assert_caused_by(reads.launch(&first)?.wait_sync(), "the root cause");
    let writes_first =
        rig.record(|on| on.fill(&mut marked, 5).and(rig.step(on, &mut marked, 1)))?;
    writes_first.launch(&second)?;
    assert_holds(&second, &marked, &stepped(&[5; LEN], [1]));
    Ok(())
}

fn a_refused_native_graph_is_replayed_step_by_step(cx: &Context) -> Outcome {
    for call in [Call::CreateGraph, Call::UploadGraph, Call::LaunchGraph] {
        cx.with(Config::default(), |rig| {
            if !rig.device.info().capabilities.graphs {
                return skip("the back end has no native graphs");
            }
            let ([stream], start) = (rig.streams(), random::<u32>(LEN));
            let mut data = stream.upload(&start)?;
            let graph = rig.record(|on| (0..3).try_for_each(|key| rig.step(on, &mut data, key)))?;
            rig.probe.fail(call, 0..1, Error::new(ErrorKind::Driver, "refused"));
            graph.upload(&stream)?;
            (0..2).try_for_each(|_| graph.launch(&stream).map(drop))?;
            assert_holds(&stream, &data, &stepped(&start, [0, 1, 2, 0, 1, 2]));
            assert_ne!(rig.probe.calls(call), 0);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_refused_step_names_the_line_that_recorded_it(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let (mut data, recording) = (stream.alloc::<u32>(LEN)?, rig.device.record()?);
    let place = place_of(recording.stream().fill(&mut data, 1));
    let refusal = Error::new(ErrorKind::Driver, "refused");
    [Call::CreateGraph, Call::Fill]
        .into_iter()
        .for_each(|call| rig.probe.fail(call, 0..1, refusal.clone()));
    let error = assert_fails(recording.finish()?.launch(&stream)?.wait_sync(), ErrorKind::Driver);
    assert_names(&error, "fill", place);
    Ok(())
}

fn a_graph_of_thousands_of_buffers_replays(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let total = stream.zeros::<u32>(1)?;
    let graph = rig.record(|on| {
        (0..2500).try_for_each(|value| {
            let term = on.alloc(1)?;
            rig.set(on, &term, value).and(rig.add(on, &total, &term))
        })
    })?;
    graph.launch(&stream)?;
    assert_holds(&stream, &total, &[(0..2500).sum()]);
    Ok(())
}

fn streams_that_come_and_go_leave_no_native_graphs(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    if !rig.device.info().capabilities.graphs {
        return skip("the back end has no native graphs");
    }
    let mut data = rig.device.stream()?.zeros::<u32>(LEN)?;
    let graph = rig.record(|on| rig.step(on, &mut data, 1))?;
    (0..50).try_for_each(|_| graph.launch(&rig.device.stream()?)?.wait_sync())?;
    eventually("only the last stream's graph is left", || rig.probe.live(Object::Graph) == 1);
    Ok(())
}

fn a_shutdown_frees_nothing_that_a_graph_is_being_built_from(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    if !rig.device.info().capabilities.graphs {
        return skip("the back end has no native graphs");
    }
    let ([stream], probe, (resume, stalled)) = (rig.streams(), rig.probe.clone(), Fence::manual());
    probe.stall_next(Call::CreateGraph, stalled);
    let replay = rig.record(|branch| branch.zeros::<u32>(LEN).map(drop))?.launch(&stream)?;
    eventually("the build has begun", || probe.calls(Call::CreateGraph) > 0);
    assert_fails(rig.device.shutdown(Duration::ZERO), ErrorKind::Timeout);
    assert_fails(replay.wait_sync(), ErrorKind::Shutdown);
    thread::sleep(MOMENT);
    rig.device.trim()?;
    assert_eq!(probe.calls(Call::Free), 0, "memory went while the driver was looking at it");
    resume.complete();
    Ok(())
}
