//! A stream behaves like a function with `?` after each step.

use std::error::Error as _;
use std::{hint, io};

use crate::support::prelude::*;

scenarios![
    what_a_call_can_know_it_returns_and_the_stream_goes_on,
    handles_of_another_device_are_refused,
    a_failed_task_skips_later_work_and_stays_the_cause,
    a_panicking_task_fails_its_stream,
    an_awaited_failure_fails_the_waiting_stream,
    skipped_work_is_done_only_after_earlier_work,
    skipped_work_is_done_only_after_its_dependencies,
    recover_is_queued_like_any_work,
    a_later_failure_names_its_operation_and_line,
    debug_mode_adds_the_submitters_backtrace,
];

fn what_a_call_can_know_it_returns_and_the_stream_goes_on(cx: &Context) -> Outcome {
    let ([stream], data) = (cx.open()?.streams(), random::<u32>(LEN));
    let mut buffer = stream.upload(&data)?;
    let short = stream.zeros(LEN - 1)?;
    for (case, result) in [
        ("a short write", stream.write(&mut buffer, &data[1..])),
        ("a long write", stream.write(&mut buffer, &[0; LEN + 1])),
        ("a short copy", stream.copy(&mut buffer, &short)),
        ("a long copy", stream.copy(&mut short.clone(), &buffer)),
        ("a short read", stream.read_into(&buffer, &mut [0; LEN - 1])),
        ("a long read", stream.read_into(&buffer, &mut [0; LEN + 1])),
        ("a copy onto itself", stream.copy(&mut buffer.clone(), &buffer)),
        ("a copy forwards", stream.copy(&mut buffer.slice(9..19)?, &buffer.slice(..10)?)),
        ("a copy backwards", stream.copy(&mut buffer.slice(..10)?, &buffer.slice(9..19)?)),
    ] {
        eprintln!("{case}");
        assert_fails(result, ErrorKind::InvalidArgument);
    }
    // The size in bytes overflows, at once or when it is rounded up.
    for result in
        [stream.alloc::<u64>(usize::MAX / 4).map(drop), stream.zeros::<u8>(usize::MAX).map(drop)]
    {
        let kind = result.expect_err("no device has so much memory").kind();
        assert!(matches!(kind, ErrorKind::InvalidArgument | ErrorKind::OutOfMemory), "{kind:?}");
    }
    assert_holds(&stream, &buffer, &data);
    Ok(())
}

fn handles_of_another_device_are_refused(cx: &Context) -> Outcome {
    let (rig, other) = (cx.open()?, cx.open()?);
    let ([stream], [elsewhere]) = (rig.streams(), other.streams());
    let (mut own, mut foreign) = (stream.zeros(LEN)?, elsewhere.zeros(LEN)?);
    for (case, result) in [
        ("a foreign kernel", other.step(&stream, &mut own, 1)),
        ("a foreign argument", rig.add(&stream, &own, &foreign)),
        ("a write", stream.write(&mut foreign, &[1; LEN])),
        ("a fill", stream.fill(&mut foreign, 1)),
        ("a download", stream.download(&foreign).map(drop)),
        ("a read", stream.read_into(&foreign, &mut [0; LEN])),
    ] {
        eprintln!("{case}");
        assert_fails(result, ErrorKind::InvalidArgument);
    }
    assert_holds(&stream, &own, &[0; LEN]);
    assert_holds(&elsewhere, &foreign, &[0; LEN]);
    Ok(())
}

fn a_failed_task_skips_later_work_and_stays_the_cause(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, bystander] = rig.streams();
    let (mut buffer, untouched) = (stream.zeros(LEN)?, stream.zeros::<u32>(LEN)?);
    let before = stream.fence();
    stream.host_task(|| Err(io::Error::other("the first cause").into()))?;
    let error = assert_fails(stream.synchronize(), ErrorKind::Task);
    assert!(error.source().is_some_and(|source| source.is::<io::Error>()), "the source is lost");

    let work =
        [Call::Launch, Call::LaunchChain, Call::Fill, Call::Copy, Call::Upload, Call::Download];
    let issued = work.map(|call| rig.probe.calls(call));
    (0..100).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    stream.fill(&mut buffer, 1)?;
    stream.copy(&mut buffer, &untouched)?;
    stream.write(&mut buffer, &[1; LEN])?;
    stream.host_task(|| panic!("a task ran on a failed stream"))?;
    Fence::manual().1.wait_async(&stream)?;
    assert_caused_by(read(&stream, &untouched), "the first cause");
    assert_caused_by(stream.read_into(&untouched, &mut [0; LEN]), "the first cause");
    assert_caused_by(receive(&watch(&stream.fence())), "the first cause");
    assert_eq!(work.map(|call| rig.probe.calls(call)), issued, "skipped work reached the driver");

    before.wait_sync()?;
    assert_holds(&bystander, &untouched, &[0; LEN]);
    Ok(rig.device.health()?)
}

fn a_panicking_task_fails_its_stream(cx: &Context) -> Outcome {
    let [stream] = cx.open()?.streams();
    stream.host_task(|| panic!("a task panics {ON_PURPOSE}"))?;
    assert_caused_by(stream.synchronize(), "a task panics");
    assert_caused_by(stream.recover()?.wait_sync(), "a task panics");
    stream.host_task(|| Ok(()))?;
    Ok(stream.synchronize()?)
}

fn an_awaited_failure_fails_the_waiting_stream(cx: &Context) -> Outcome {
    let (rig, other) = (cx.open()?, cx.open()?);
    let ([source, early, late, abandoned], [remote]) = (rig.streams(), other.streams());
    let gate = Gate::on_host(&source)?;
    fail_stream(&source, "upstream")?;
    source.fence().wait_async(&early)?;
    early.fence().wait_async(&remote)?;
    gate.open();
    assert_caused_by(remote.synchronize(), "upstream");
    // The call succeeds even though the fence has already failed.
    source.fence().wait_async(&late)?;
    assert_caused_by(late.synchronize(), "upstream");

    Fence::manual().1.wait_async(&abandoned)?;
    assert_fails(abandoned.synchronize(), ErrorKind::Abandoned);
    Ok(())
}

fn skipped_work_is_done_only_after_earlier_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for hold in Hold::both() {
        let [stream] = rig.streams();
        let mut buffer = stream.zeros(LEN)?;
        let gate = rig.gate(&stream, hold)?;
        Fence::manual().1.wait_async(&stream)?;
        rig.step(&stream, &mut buffer, 1)?;
        assert_pending(&stream.fence());
        gate.open();
        assert_fails(stream.synchronize(), ErrorKind::Abandoned);
    }
    Ok(())
}

fn skipped_work_is_done_only_after_its_dependencies(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [reader, failed, writer] = rig.streams();
    fail_stream(&failed, "skip the rest")?;
    for hold in Hold::both() {
        let data = random::<u32>(LEN);
        let (shared, seen) = (reader.upload(&data)?, reader.zeros(LEN)?);
        let gate = rig.gate(&reader, hold)?;
        rig.add(&reader, &seen, &shared)?;
        // The last write knows only of the skipped one, which must stand in for the read.
        rig.set(&failed, &shared, 1)?;
        rig.set(&writer, &shared, 2)?;
        assert_pending(&failed.fence());
        assert_pending(&writer.fence());
        gate.open();
        assert_holds(&writer, &seen, &data);
        assert_holds(&writer, &shared, &[2; LEN]);
    }
    Ok(())
}

fn recover_is_queued_like_any_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&data)?;
    stream.recover()?.wait_sync()?;

    let gate = Gate::on_host(&stream)?;
    let mut fences = Vec::new();
    for (key, cause) in [(1, "the first"), (2, "the second")] {
        fail_stream(&stream, cause)?;
        fail_stream(&stream, "skipped")?;
        let (failed, recovered) = (stream.fence(), stream.recover()?);
        let at_once = stream.fence();
        rig.step(&stream, &mut buffer, key)?;
        fences.push((cause, [failed, recovered], [at_once, stream.fence()]));
    }
    assert_pending(&fences[0].1[1]);
    gate.open();
    assert_holds(&stream, &buffer, &stepped(&data, [1, 2]));
    // Each keeps the outcome of its own place, whatever came later.
    for (cause, bad, good) in fences {
        bad.iter().for_each(|fence| assert_caused_by(fence.wait_sync(), cause));
        good.iter().try_for_each(Fence::wait_sync)?;
    }
    Ok(())
}

fn a_later_failure_names_its_operation_and_line(cx: &Context) -> Outcome {
    let [stream, waiting] = cx.open()?.streams();
    let place = place_of(stream.host_task(|| Err("here".into())));
    stream.zeros::<u32>(1)?;
    stream.fence().wait_async(&waiting)?;
    for fence in [stream.fence(), waiting.fence()] {
        let error = assert_fails(fence.wait_sync(), ErrorKind::Task);
        assert_names(&error, "task", place);
        assert!(error.to_string().contains(&format!("failure.rs:{}", place.line())), "{error}");
    }
    Ok(())
}

fn debug_mode_adds_the_submitters_backtrace(cx: &Context) -> Outcome {
    /// Gives a trace that is known to pass through this function.
    #[inline(never)]
    fn the_submitter(stream: &Stream) -> Result<Error> {
        fail_stream(stream, "traced")?;
        hint::black_box(Ok(Error::new(ErrorKind::Task, "made here")))
    }
    let [stream] = cx.open_with(Config::default().debug(true))?.streams();
    if !the_submitter(&stream)?.backtrace().to_string().contains("the_submitter") {
        return skip("the binary has no symbols");
    }
    let trace = assert_fails(stream.synchronize(), ErrorKind::Task).backtrace().to_string();
    assert!(trace.contains("the_submitter"), "the wrong stack:\n{trace}");
    Ok(())
}
