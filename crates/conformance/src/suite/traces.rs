//! Traces, read back from their JSON.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use streamfence_core::Rows;
use streamfence_core::{StreamOptions, TraceOptions};

use crate::support::prelude::*;
use crate::support::timeline::{Clocked, MS, Slice, Timeline, assert_agrees, open_timed};

scenarios![
    each_operation_shows_on_its_thread_and_its_stream,
    device_times_agree_with_the_kernels_own.slow(),
    times_stay_right_after_a_long_pause.slow(),
    waits_between_streams_are_arrows,
    memory_and_queue_depth_are_counters,
    ranges_cover_their_work_whatever_their_labels,
    a_full_trace_keeps_the_newest_and_says_so,
    tracing_can_be_switched_while_work_runs,
    skipped_and_unfinished_work_is_marked,
    a_refused_stamp_does_not_fail_traced_work,
];

fn labelled(rig: &Rig, label: &str) -> Result<Stream> {
    rig.device.stream_with(StreamOptions::default().label(label))
}

fn names<'a>(slices: &[&'a Slice]) -> Vec<&'a str> {
    slices.iter().map(|slice| slice.name.as_str()).collect()
}

fn each_operation_shows_on_its_thread_and_its_stream(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let stream = labelled(&rig, "compute")?;
    let mut buffer = stream.zeros(LEN)?;
    let recording = rig.device.record()?;
    (200..210).try_for_each(|key| rig.step(&recording.stream(), &mut buffer, key))?;
    let graph = recording.finish()?;
    stream.synchronize()?;
    let (tracer, gate) = (rig.device.trace()?, Gate::on_host(&stream)?);
    let feed = || {
        stream.write(&mut buffer, &[1; LEN])?;
        (0..200).try_for_each(|key| rig.step(&stream, &mut buffer, key))
    };
    let feeder = thread::Builder::new().name("feeder".into());
    thread::scope(|scope| feeder.spawn_scoped(scope, feed).map(|t| t.join().unwrap()))??;
    thread::sleep(MOMENT);
    gate.open();
    stream.host_task(|| Ok(()))?;
    graph.launch(&stream).map(drop)?;
    assert_holds(&stream, &buffer, &stepped(&[1; LEN], 0..210));

    let timeline = Timeline::of(&tracer.finish())?;
    let (fed, ran) =
        ([&["write"][..], &["step_a"; 200]].concat(), timeline.on("compute", "device"));
    assert_eq!(names(&timeline.on("feeder", "submit")), fed);
    assert_eq!(names(&ran), [&fed[..], &["Graph::launch", "download"]].concat());
    assert_eq!(names(&timeline.on("compute", "server")), ["wait_async", "host_task"]);
    assert!(ran[1].args["queued_us"].as_f64() >= Some(MOMENT.as_secs_f64() * 1e6), "{:?}", ran[1]);
    assert!(ran[1].args["line"].as_str().is_some_and(|line| line.contains(file!())));
    let arrows = timeline.arrows("submit");
    assert_eq!(arrows.len(), 205);
    assert!(arrows.iter().all(|(from, to)| from.args["number"] == to.args["number"]));
    Ok(())
}

fn device_times_agree_with_the_kernels_own(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let (stream, clocked) = (labelled(&rig, "compute")?, Clocked::load(cx, &rig)?);
    // Behind many others, a kernel's start is the stamp that ends the one before.
    for queued in [0, 1, 20] {
        assert_agrees(|| {
            let tracer = rig.device.trace()?;
            let _idle_after = clocked.launch(&stream, MS)?;
            thread::sleep(MOMENT);
            let _earlier: Vec<_> =
                (0..queued).map(|_| clocked.launch(&stream, MS)).collect::<Result<_>>()?;
            let run = clocked.launch(&stream, 20 * MS)?;
            stream.synchronize()?;
            let timeline = Timeline::of(&tracer.finish())?;
            Ok((timeline.on("compute", "device")[1 + queued].time(), run.until(&run, &stream)?))
        })?;
    }
    Ok(())
}

fn times_stay_right_after_a_long_pause(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let (stream, clocked) = (labelled(&rig, "compute")?, Clocked::load(cx, &rig)?);
    assert_agrees(|| {
        let tracer = rig.device.trace()?;
        let first = clocked.launch(&stream, 20 * MS)?;
        // Longer than an anchor lasts.
        thread::sleep(1200 * MS);
        let last = clocked.launch(&stream, 20 * MS)?;
        stream.synchronize()?;
        let timeline = Timeline::of(&tracer.finish())?;
        let ran = timeline.on("compute", "device");
        assert!(ran[1].time() >= 19 * MS, "{ran:?}");
        // Load can shift either end against the host's clock, so only a match counts.
        let (shown, own) = ((ran[1].end - ran[0].start) as u64, first.until(&last, &stream)?);
        Ok((own + own.abs_diff(Duration::from_nanos(shown)), own))
    })
}

fn waits_between_streams_are_arrows(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let [producer, reader, waiter] =
        ["producer", "reader", "waiter"].map(|l| labelled(&rig, l).unwrap());
    let (mut data, mut copy, own) = (producer.zeros(LEN)?, reader.zeros(LEN)?, waiter.zeros(LEN)?);
    Fence::all([&producer, &reader, &waiter].map(Stream::fence)).wait_sync()?;
    let (tracer, gate) = (rig.device.trace()?, Gate::on_host(&producer)?);
    rig.step(&producer, &mut data, 1)?;
    reader.copy(&mut copy, &data)?;
    reader.fence().wait_async(&waiter)?;
    rig.set(&waiter, &own, 1)?;
    producer.copy_2d(&mut data, &own, Rows::new(2, 1).source_stride(2))?;
    gate.open();
    producer.synchronize()?;

    let timeline = Timeline::of(&tracer.finish())?;
    let arrows = timeline.arrows("wait");
    let mut ends: Vec<_> =
        arrows.iter().map(|(a, b)| [&a.track, &a.name, &b.track, &b.name]).collect();
    ends.sort();
    assert_eq!(
        ends,
        [
            ["producer", "step_a", "reader", "copy"],
            ["reader", "copy", "producer", "copy_2d"],
            ["reader", "copy", "waiter", "set"],
            ["waiter", "set", "producer", "copy_2d"]
        ]
    );
    assert!(arrows.iter().all(|(from, to)| from.end <= to.start + 1000), "{arrows:?}");
    Ok(())
}

fn memory_and_queue_depth_are_counters(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let stream = labelled(&rig, "compute")?;
    let (tracer, gate) = (rig.device.trace()?, Gate::on_host(&stream)?);
    let buffers = [stream.zeros::<u8>(MIB)?, stream.zeros(2 * MIB)?, stream.zeros(MIB)?];
    gate.open();
    stream.synchronize()?;
    drop(buffers);
    rig.device.trim()?;

    let timeline = Timeline::of(&tracer.finish())?;
    let mut in_use = timeline.counter("memory", "in use");
    in_use.dedup();
    assert_eq!(in_use, [0, 1, 3, 4, 3, 1, 0].map(|n| n * MIB as u64));
    let reserved = timeline.counter("memory", "reserved");
    assert!(
        reserved.iter().max() >= in_use.iter().max() && reserved.ends_with(&[0]),
        "{reserved:?}"
    );
    let depth = timeline.counter("compute", "queued");
    assert!(depth.iter().max() >= Some(&3) && depth.ends_with(&[0]), "{depth:?}");
    Ok(())
}

fn ranges_cover_their_work_whatever_their_labels(cx: &Context) -> Outcome {
    const ODD: &str = "\"}],\\u0000 \0\n\t</script> é \u{2028} 🦀\\";
    let rig = open_timed(cx, Config::default())?;
    let stream = labelled(&rig, ODD)?;
    let mut buffer = stream.zeros(LEN)?;
    stream.synchronize()?;
    let before = stream.range("before the trace");
    let tracer = rig.device.trace()?;
    let (outer, first) = (stream.range(ODD), stream.range("first"));
    rig.step(&stream, &mut buffer, 0)?;
    let crossing = stream.range(&"€".repeat(MIB));
    rig.step(&stream, &mut buffer, 1)?;
    drop(first);
    rig.step(&stream, &mut buffer, 2)?;
    thread::spawn(move || drop(crossing)).join().unwrap();
    drop((outer, before, stream.range("empty")));
    stream.synchronize()?;

    let timeline = Timeline::of(&tracer.finish())?;
    let (ran, further) = (timeline.on(ODD, "device"), format!("{ODD} (ranges)"));
    let ranges = [timeline.on(ODD, "range"), timeline.on(&further, "range")].concat();
    assert_eq!(names(&ranges), [ODD, "first", &"€".repeat(85)]);
    for (range, (first, last)) in ranges.iter().zip([(0, 2), (0, 1), (1, 2)]) {
        assert_eq!((range.start, range.end), (ran[first].start, ran[last].end));
    }
    // All four are on the thread's tracks too.
    assert_eq!(timeline.slices.iter().filter(|slice| slice.category == "range").count(), 3 + 4);
    Ok(())
}

fn a_full_trace_keeps_the_newest_and_says_so(cx: &Context) -> Outcome {
    let rig = open_timed(cx, Config::default())?;
    let stream = labelled(&rig, "compute")?;
    let mut buffer = stream.zeros(LEN)?;
    stream.synchronize()?;
    let with_capacity = |events| rig.device.trace_with(TraceOptions::default().capacity(events));
    assert_fails(with_capacity(0), ErrorKind::InvalidArgument);
    let tracer = with_capacity(100)?;
    (0..1999).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    rig.set(&stream, &buffer, 0)?;
    stream.synchronize()?;

    let trace = tracer.finish();
    let timeline = Timeline::of(&trace)?;
    // Each launch makes two events, and the memory in use at the start makes one.
    assert_eq!(trace.dropped(), 2 * 2000 + 1 - 100);
    assert_eq!(timeline.json["otherData"]["dropped_events"], trace.dropped());
    assert!(timeline.events("i").any(|e| e["name"] == "the 3901 oldest events were dropped"));
    assert_eq!(timeline.slices.len(), 100);
    assert_eq!(names(&timeline.on("compute", "device")).last(), Some(&"set"));
    assert!(rig.probe.peak(Object::Stamp) <= 130, "{:?}", rig.probe);
    Ok(())
}

fn tracing_can_be_switched_while_work_runs(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(64))?;
    let [one, other] = rig.streams();
    let (mut buffer, stops, mut steps) = (one.zeros(LEN)?, AtomicBool::new(false), 0);
    thread::scope(|scope| {
        let switcher = scope.spawn(|| {
            let switched = (0..20).try_for_each(|_| {
                let tracer = rig.device.trace_with(TraceOptions::default().capacity(300))?;
                assert_fails(rig.device.trace(), ErrorKind::InvalidArgument);
                thread::sleep(MS);
                Timeline::of(&tracer.finish())?;
                drop(rig.device.trace()?);
                Outcome::Ok(())
            });
            stops.store(true, Relaxed);
            switched
        });
        while !stops.load(Relaxed) && !switcher.is_finished() {
            rig.step([&one, &other][steps as usize / 50 % 2], &mut buffer, steps)?;
            steps += 1;
        }
        switcher.join().unwrap()
    })?;
    assert_holds(&one, &buffer, &stepped(&[0; LEN], 0..steps));
    other.synchronize()?;

    let stamps = rig.probe.calls(Call::RecordStamp);
    rig.step(&one, &mut buffer, 0)?;
    one.synchronize()?;
    assert_eq!(rig.probe.calls(Call::RecordStamp), stamps, "work is stamped with no trace running");
    Ok(())
}

fn skipped_and_unfinished_work_is_marked(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (failed, held) = (labelled(&rig, "failed")?, labelled(&rig, "held")?);
    let (tracer, _gate) = (rig.device.trace()?, Gate::on_host(&held)?);
    fail_stream(&failed, "broken")?;
    let _buffers = (held.zeros::<u32>(LEN)?, failed.zeros::<u32>(LEN)?);
    assert_caused_by(failed.synchronize(), "broken");

    let timeline = Timeline::of(&tracer.finish())?;
    let skipped = timeline.on("failed", "server");
    assert_eq!(names(&skipped), ["host_task", "zeros"]);
    assert!(skipped.iter().all(|slice| slice.args["failed"] == true));
    assert_eq!(timeline.json["otherData"]["unfinished_operations"], 2);
    Ok(())
}

fn a_refused_stamp_does_not_fail_traced_work(cx: &Context) -> Outcome {
    for call in [Call::CreateStamp, Call::RecordStamp, Call::NanosBetween] {
        let rig = open_timed(cx, Config::default())?;
        let (stream, tracer) = (labelled(&rig, "compute")?, rig.device.trace()?);
        rig.probe.fail(call, 1..2, Error::new(ErrorKind::Driver, "no stamp"));
        let mut buffer = stream.zeros(LEN)?;
        (0..10).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
        assert_holds(&stream, &buffer, &stepped(&[0; LEN], 0..10));
        let timeline = Timeline::of(&tracer.finish())?;
        let count = |category| timeline.on("compute", category).len();
        assert_eq!((count("device"), count("server")), (11, 1), "{call:?}");
    }
    Ok(())
}
