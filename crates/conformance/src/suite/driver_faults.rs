//! A driver that refuses, panics or loses its device, by injection.

use crate::kernels::CONFIGURED;
use crate::support::prelude::*;

scenarios![
    a_refusal_fails_the_stream_with_its_code_and_line,
    a_refused_launch_in_a_backlog_is_the_one_blamed,
    a_refused_chunk_fails_the_whole_transfer,
    a_refusal_on_the_callers_thread_is_returned,
    a_dead_worker_wakes_every_waiter,
    a_lost_device_resolves_every_open_fence,
    no_refusal_hangs_leaks_or_gives_a_wrong_result.slow(),
];

const CODE: i32 = 719;

fn refusal() -> Error {
    Error::new(ErrorKind::Driver, "the driver says no").with_native_code(CODE)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>) -> Error {
    let error = assert_fails(result, ErrorKind::Driver);
    assert_eq!(error.native_code(), Some(CODE), "{error:?}");
    error
}

fn a_refusal_fails_the_stream_with_its_code_and_line(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, reader] = rig.streams();
    let source = stream.zeros::<u32>(LEN)?;
    for call in [Call::Launch, Call::Fill, Call::Copy, Call::Upload, Call::Download] {
        eprintln!("{call:?}");
        let mut buffer = stream.zeros(LEN)?;
        stream.synchronize()?;
        rig.probe.fail(call, 0..1, refusal());
        let (operation, place) = match call {
            Call::Launch => ("step_a", place_of(rig.step(&stream, &mut buffer, 1))),
            Call::Fill => ("fill", place_of(stream.fill(&mut buffer, 1))),
            Call::Copy => ("copy", place_of(stream.copy(&mut buffer, &source))),
            Call::Upload => ("write", place_of(stream.write(&mut buffer, &[1; LEN]))),
            _ => ("download", place_of(stream.download(&buffer))),
        };
        assert_names(&assert_refused(stream.synchronize()), operation, place);
        if call != Call::Download {
            assert_names(&assert_refused(read(&reader, &buffer)), operation, place);
            assert_refused(reader.recover()?.wait_sync());
        }
        assert_refused(stream.recover()?.wait_sync());
        assert_holds(&stream, &source, &[0; LEN]);
    }
    Ok(rig.device.health()?)
}

fn a_refused_launch_in_a_backlog_is_the_one_blamed(cx: &Context) -> Outcome {
    for batching in [false, true] {
        eprintln!("batching: {batching}");
        cx.with(Config::default().batching(batching), |rig| {
            let [stream, reader] = rig.streams();
            let (mut before, mut after) = (stream.zeros(LEN)?, stream.zeros(LEN)?);
            // A driver that refuses a launch refuses a chain that holds it.
            rig.probe.fail(Call::CreateChain, .., refusal());
            rig.probe.fail(Call::Launch, 70..71, refusal());
            let gate = Gate::on_host(&stream)?;
            (0..70).try_for_each(|key| rig.step(&stream, &mut before, key))?;
            let place = place_of(rig.set(&stream, &after, 1));
            (0..200).try_for_each(|key| rig.step(&stream, &mut after, key))?;
            gate.open();
            assert_names(&assert_refused(stream.synchronize()), "set", place);
            assert_eq!(rig.probe.calls(Call::Launch), 71);
            assert_holds(&reader, &before, &stepped(&[0; LEN], 0..70));
            assert_refused(read(&reader, &after));
            Ok(())
        })?;
    }
    Ok(())
}

fn a_refused_chunk_fails_the_whole_transfer(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_bytes(MIB))?;
    let ([stream], data) = (rig.streams(), random::<u8>(8 * MIB));
    let mut buffer = stream.upload(&data)?;
    stream.synchronize()?;
    rig.probe.fail(Call::Download, 2..3, refusal());
    assert_refused(read(&stream, &buffer));
    assert_refused(stream.recover()?.wait_sync());

    rig.probe.fail(Call::Upload, 2..3, refusal());
    stream.write(&mut buffer, &data)?;
    // The chunks that did arrive are marked with the rest.
    for part in [0..1, 8 * MIB - 1..8 * MIB] {
        assert_refused(read(&rig.device.stream()?, &buffer.slice(part)?));
    }
    assert_refused(stream.recover()?.wait_sync());
    stream.write(&mut buffer, &data)?;
    assert_holds(&stream, &buffer, &data);
    Ok(())
}

fn a_refusal_on_the_callers_thread_is_returned(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    rig.probe.fail(Call::Allocate, 0..1, refusal());
    assert_refused(stream.alloc::<u8>(100 * MIB));
    rig.probe.fail(Call::Compile, 0..1, refusal());
    assert_refused(rig.device.compile(CONFIGURED.1));
    rig.probe.fail(Call::AvailableMemory, 0..1, refusal());
    assert_refused(rig.device.available_memory());
    assert_eq!(rig.device.memory().in_use, 0);
    assert_holds(&stream, &stream.upload(&[7u32])?, &[7]);
    Ok(())
}

/// Opens 100 fences behind a launch that is about to go wrong, and gives each one's error.
fn errors_of_open_fences(rig: &Rig, arm: impl FnOnce()) -> Outcome<Vec<Error>> {
    let [stream, held] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    let (gate, _never_opened) = (Gate::on_host(&stream)?, Gate::on_host(&held)?);
    let (sender, outcomes) = mpsc::channel();
    for key in 0..100 {
        rig.step(&stream, &mut buffer, key)?;
        let (fence, sender) = ([&stream, &held][key as usize % 2].fence(), sender.clone());
        match key % 5 {
            0 => drop(thread::spawn(move || sender.send(fence.wait_sync()))),
            1 => drop(thread::spawn(move || sender.send(block_on(fence)))),
            _ => fence.on_complete(move |outcome| sender.send(outcome).unwrap()),
        }
    }
    arm();
    gate.open();
    let errors =
        (0..100).map(|_| receive(&outcomes).expect_err("a fence reported success")).collect();
    assert!(rig.device.health().is_err(), "the device still reads as healthy");
    assert!(rig.step(&stream, &mut buffer, 0).and_then(|()| stream.synchronize()).is_err());
    assert!(stream.recover().and_then(|_| read(&stream, &buffer)).is_err());
    Ok(errors)
}

fn a_dead_worker_wakes_every_waiter(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().batching(false))?;
    for error in errors_of_open_fences(&rig, || rig.probe.panic(Call::Launch, 0..1))? {
        assert_mentions(&error, &["Launch panics"]);
    }
    Ok(())
}

fn a_lost_device_resolves_every_open_fence(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().batching(false))?;
    let lost = Error::new(ErrorKind::DeviceLost, "fell off the bus").with_native_code(CODE);
    for error in errors_of_open_fences(&rig, || rig.probe.fail(Call::Launch, 0..1, lost))? {
        assert_eq!((error.kind(), error.native_code()), (ErrorKind::DeviceLost, Some(CODE)));
    }
    Ok(())
}

fn no_refusal_hangs_leaks_or_gives_a_wrong_result(cx: &Context) -> Outcome {
    fn workload(rig: &Rig, data: &[u32]) -> Result<Vec<u32>> {
        let (one, other) = (rig.device.stream()?, rig.device.stream()?);
        let (mut buffer, mut copy) = (one.upload(data)?, other.zeros(LEN)?);
        let gate = Gate::on_host(&one)?;
        (0..300).try_for_each(|key| rig.step(&one, &mut buffer, key))?;
        other.copy(&mut copy, &buffer)?;
        rig.step(&other, &mut copy, 300)?;
        other.host_task(|| Ok(()))?;
        gate.open();
        let result = read(&one, &copy)?;
        drop((buffer, copy));
        rig.device.trim().map(|()| result)
    }
    for &call in Call::ALL {
        for panics in [false, true] {
            eprintln!("the next {call:?} {}", if panics { "panics" } else { "fails" });
            cx.with(Config::default(), |rig| {
                if panics {
                    rig.probe.panic(call, 0..1);
                } else {
                    rig.probe.fail(call, 0..1, refusal());
                }
                let data = random(LEN);
                match workload(rig, &data) {
                    Ok(result) => assert_same(&result, &stepped(&data, 0..=300)),
                    Err(error) => assert_mentions(&error, &["says no", ON_PURPOSE]),
                }
                Ok(())
            })?;
        }
    }
    Ok(())
}
