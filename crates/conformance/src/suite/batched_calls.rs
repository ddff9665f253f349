//! `native_batched` gives what `native` gives, however the call goes out.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use streamfence_core::{BoxError, NativeCall, StreamFlags, StreamOptions};

use crate::support::library::Library;
use crate::support::prelude::*;

scenarios![
    calls_between_launches_give_the_same_result,
    only_batches_with_a_call_are_captured_and_only_on_streams_of_our_own,
    a_call_that_fails_in_a_batch_leaves_the_work_before_it_done,
    a_ruined_capture_gives_the_same_result,
    a_refused_capture_call_gives_the_same_result,
    a_call_that_changes_what_it_queues_gets_another_graph,
    a_state_is_made_once_and_outside_any_capture,
    a_slow_first_call_delays_no_other_stream,
    a_graph_holds_batched_calls_and_is_split_around_plain_ones,
    a_recorded_call_that_fails_does_so_in_each_replay,
];

/// Rounds after which the calls of a repeating backlog are captured.
const WARM_UP: u32 = 12;
const COMMANDS: u32 = 24;

struct Model {
    rig: Rig,
    stream: Stream,
    data: Buffer<u32>,
    expected: Vec<u32>,
    library: Arc<Library>,
}

impl Model {
    fn new(cx: &Context, config: Config, options: StreamOptions) -> Outcome<Self> {
        let (rig, library, expected) = (cx.open_with(config)?, Library::new(cx)?, random(LEN));
        let stream = rig.device.stream_with(options)?;
        Ok(Self { data: stream.upload(&expected)?, rig, stream, expected, library })
    }

    fn capturing(cx: &Context) -> Outcome<Self> {
        let model = Self::new(cx, Config::default(), StreamOptions::default())?;
        let capabilities = &model.rig.device.info().capabilities;
        if capabilities.capture && capabilities.batching {
            Ok(model)
        } else {
            skip("the back end cannot capture")
        }
    }

    /// A backlog in which every third command is a call. Each call first runs `hook` with its place.
    fn round(
        &mut self,
        hook: impl Fn(u32, &Library, &mut NativeCall<'_>) -> Result<(), BoxError>
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> Result<()> {
        let (gate, first) = (Gate::on_host(&self.stream)?, self.expected[0] >> 8);
        for (place, key) in (0..COMMANDS).zip(first..) {
            let hook = hook.clone();
            match place % 3 {
                1 => self.library.submit_with(&self.stream, &mut self.data, key, move |l, c| {
                    hook(place, l, c)
                })?,
                _ => self.rig.step(&self.stream, &mut self.data, key)?,
            }
        }
        self.expected = stepped(&self.expected, first..first + COMMANDS);
        let result = self.stream.download(&self.data)?;
        gate.open();
        result.wait_sync().map(|result| assert_same(&result, &self.expected))
    }

    fn plain_rounds(&mut self, rounds: u32) -> Result<()> {
        (0..rounds).try_for_each(|_| self.round(|_, _, _| Ok(())))
    }

    fn captured_calls(&self) -> u64 {
        self.rig.device.stats().batched_calls
    }
}

fn calls_between_launches_give_the_same_result(cx: &Context) -> Outcome {
    for batching in [true, false] {
        let mut model =
            Model::new(cx, Config::default().batching(batching), StreamOptions::default())?;
        model.plain_rounds(3 * WARM_UP)?;
        let (stats, capabilities) =
            (model.rig.device.stats(), &model.rig.device.info().capabilities);
        assert_eq!(stats.launches, u64::from(2 * WARM_UP * COMMANDS), "{stats:?}");
        let is_captured = batching && capabilities.capture && capabilities.batching;
        assert_eq!(
            stats.batched_calls > u64::from(WARM_UP * COMMANDS / 3),
            is_captured,
            "{stats:?}"
        );
        // A batch is handed over as a whole.
        let hand_overs = model.rig.probe.calls(Call::Enter);
        assert!(!is_captured || hand_overs < u64::from(WARM_UP * COMMANDS * 2 / 3), "{hand_overs}");
    }
    Ok(())
}

fn only_batches_with_a_call_are_captured_and_only_on_streams_of_our_own(cx: &Context) -> Outcome {
    let mut model = Model::capturing(cx)?;
    model.plain_rounds(WARM_UP)?;
    let captures = model.rig.probe.calls(Call::BeginCapture);
    let gate = Gate::on_host(&model.stream)?;
    (0..1000).try_for_each(|key| model.rig.step(&model.stream, &mut model.data, key))?;
    model.expected = stepped(&model.expected, 0..1000);
    gate.open();
    model.stream.handle()?;
    model.plain_rounds(WARM_UP)?;
    assert!(captures > 0 && model.rig.probe.calls(Call::BeginCapture) == captures);

    let mut model =
        Model::new(cx, Config::default(), StreamOptions::default().flags(StreamFlags::NONE))?;
    model.plain_rounds(WARM_UP)?;
    assert_eq!(model.rig.probe.calls(Call::BeginCapture), 0);
    Ok(())
}

fn a_call_that_fails_in_a_batch_leaves_the_work_before_it_done(cx: &Context) -> Outcome {
    let (rig, library) = (cx.open()?, Library::new(cx)?);
    let ([stream, reader], start) = (rig.streams(), random(LEN));
    let round = |fails: Option<bool>| -> Outcome {
        let [mut before, mut after] = [stream.upload(&start)?, stream.upload(&start)?];
        stream.synchronize()?;
        let (gate, mut place) = (Gate::on_host(&stream)?, None);
        for key in 0..6 {
            let data = if key < 3 { &mut before } else { &mut after };
            rig.step(&stream, data, key)?;
            let first = move |_: &Library, _: &mut NativeCall<'_>| match fails.filter(|_| key == 3)
            {
                Some(true) => panic!("refused {ON_PURPOSE}"),
                Some(false) => Err("refused".into()),
                None => Ok(()),
            };
            place = Some(place_of(library.submit_with(&stream, data, key, first)));
        }
        let done = stream.fence();
        gate.open();
        if let (Some(_), Some(place)) = (fails, place) {
            assert_names(&assert_fails(done.wait_sync(), ErrorKind::Task), "native_batched", place);
            assert_caused_by(stream.recover()?.wait_sync(), "refused");
            assert_caused_by(read(&reader, &after), "refused");
            assert_caused_by(reader.recover()?.wait_sync(), "refused");
        }
        assert_holds(&reader, &before, &stepped(&start, [0, 0, 1, 1, 2, 2]));
        Ok(stream.synchronize()?)
    };
    for fails in [Some(false), Some(true)] {
        round(fails)?;
        (0..WARM_UP).try_for_each(|_| round(None))?;
    }
    round(Some(false))?;
    assert_eq!(rig.device.stats().refused_batches, 0);
    Ok(())
}

fn a_ruined_capture_gives_the_same_result(cx: &Context) -> Outcome {
    let mut model = Model::capturing(cx)?;
    // The closure either reports the failed wait, or takes no notice of it.
    let ruin = |ruins: bool, reports: bool| {
        move |place, library: &Library, call: &mut NativeCall<'_>| match ruins && place == 13 {
            true => Ok(library
                .synchronize(call)
                .or_else(|error| if reports { Err(error) } else { Ok(()) })?),
            false => Ok(()),
        }
    };
    for reports in [true, false] {
        (0..WARM_UP).try_for_each(|_| model.round(ruin(false, reports)))?;
        let refused = model.rig.device.stats().refused_batches;
        (0..3).try_for_each(|_| model.round(ruin(true, reports)))?;
        // Before ROCm 6.2 the wait only fails, and leaves the capture whole.
        let is_lenient = ["HIP 6.0", "HIP 6.1"].contains(&&*model.rig.device.info().driver);
        assert_eq!(model.rig.device.stats().refused_batches > refused, reports || !is_lenient);
    }
    let before = model.captured_calls();
    (0..WARM_UP).try_for_each(|_| model.round(ruin(false, true)))?;
    assert!(model.captured_calls() > before + u64::from(WARM_UP * COMMANDS / 6));
    Ok(())
}

fn a_refused_capture_call_gives_the_same_result(cx: &Context) -> Outcome {
    for call in [
        Call::BeginCapture,
        Call::EndCapture,
        Call::Instantiate,
        Call::UpdateFrom,
        Call::LaunchGraph,
    ] {
        for end in [1, u64::MAX] {
            eprintln!("{call:?} fails on occurrences 0..{end}");
            let mut model = Model::capturing(cx)?;
            model.rig.probe.fail(call, 0..end, Error::new(ErrorKind::Driver, "refused"));
            model.plain_rounds(WARM_UP)?;
            assert!(model.rig.probe.calls(call) > 0, "the fault was never reached");
            drop(model);
            cx.settle();
        }
    }
    Ok(())
}

fn a_call_that_changes_what_it_queues_gets_another_graph(cx: &Context) -> Outcome {
    let model = Model::capturing(cx)?;
    let Model { rig, stream, mut data, mut expected, library } = model;
    for round in 0..4 * WARM_UP {
        let (gate, extra) = (Gate::on_host(&stream)?, round % 3);
        for key in 0..3 {
            rig.step(&stream, &mut data, key)?;
            library.submit_with(&stream, &mut data, round, move |library, call| {
                (0..extra).try_for_each(|key| library.step(call, key))
            })?;
            expected = stepped(&expected, [key].into_iter().chain(0..extra).chain([round]));
        }
        let done = stream.fence();
        gate.open();
        done.wait_sync()?;
    }
    assert_holds(&stream, &data, &expected);
    assert!(rig.device.stats().batched_calls > u64::from(6 * WARM_UP), "{:?}", rig.device.stats());
    assert!(rig.probe.calls(Call::Instantiate) <= 6, "{:?}", rig.probe);
    Ok(())
}

fn a_state_is_made_once_and_outside_any_capture(cx: &Context) -> Outcome {
    let (mut model, made) = (Model::capturing(cx)?, Arc::new(AtomicUsize::new(0)));
    let probe = model.rig.probe.clone();
    let hook = |wants_state: bool| {
        let (made, probe) = (Arc::clone(&made), probe.clone());
        move |place, _: &Library, call: &mut NativeCall<'_>| {
            let make = || {
                assert_eq!(probe.calls(Call::BeginCapture), probe.calls(Call::EndCapture));
                Ok::<_, BoxError>(made.fetch_add(1, SeqCst))
            };
            if wants_state && place == 13 { call.state(make).map(drop) } else { Ok(()) }
        }
    };
    (0..WARM_UP).try_for_each(|_| model.round(hook(false)))?;
    let before = model.captured_calls();
    (0..2).try_for_each(|_| model.round(hook(true)))?;
    assert_eq!((made.load(SeqCst), model.rig.device.stats().refused_batches), (1, 0));
    assert!(model.captured_calls() > before);
    Ok(())
}

fn a_slow_first_call_delays_no_other_stream(cx: &Context) -> Outcome {
    let mut model = Model::new(cx, Config::default().threads(1), StreamOptions::default())?;
    model.plain_rounds(WARM_UP)?;
    let Model { rig, stream, mut data, expected, library } = model;
    let ([other], (signal, set_up), (begun, has_begun)) =
        (rig.streams(), Fence::manual(), mpsc::channel());
    let (gate, mut earlier) = (Gate::on_host(&stream)?, stream.upload(&expected)?);
    (0..4).try_for_each(|key| rig.step(&stream, &mut earlier, key))?;
    library.submit_with(&stream, &mut data, 1, move |_, _| {
        Ok(begun.send(()).map(|()| set_up.wait_sync())??)
    })?;
    gate.open();
    receive(&has_begun);
    assert_same(&block_on(other.download(&earlier)?)?, &stepped(&expected, 0..4));
    signal.complete();
    assert_holds(&other, &data, &stepped(&expected, [1]));
    Ok(())
}

fn a_graph_holds_batched_calls_and_is_split_around_plain_ones(cx: &Context) -> Outcome {
    let (rig, library) = (cx.open()?, Library::new(cx)?);
    let ([stream], start) = (rig.streams(), random(LEN));
    let (mut old, new) = (stream.upload(&start)?, stream.upload(&start)?);
    let [batched, plain] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let mut graph = rig.record(|branch| {
        let (batched, plain, theirs) =
            (Arc::clone(&batched), Arc::clone(&plain), Arc::clone(&library));
        rig.step(branch, &mut old, 1)?;
        library.submit_with(branch, &mut old, 2, move |_, call| {
            call.state(|| Ok::<_, BoxError>(0u8))?;
            batched.fetch_add(1, SeqCst);
            Ok(())
        })?;
        let call = move |call: &mut NativeCall<'_>| {
            plain.fetch_add(1, SeqCst);
            theirs.step(call, 3)
        };
        // SAFETY: the step stays within the buffer.
        unsafe { branch.native((&mut old,), call) }?;
        library.submit(branch, &mut old, 4)?;
        rig.step(branch, &mut old, 5)
    })?;
    graph.launch(&stream)?.wait_sync()?;
    let at_first = batched.load(SeqCst);
    (0..3).try_for_each(|_| graph.launch(&stream).map(drop))?;
    assert_holds(&stream, &old, &stepped(&start, (1..=5).cycle().take(20)));
    let capabilities = &rig.device.info().capabilities;
    assert_eq!(batched.load(SeqCst) - at_first, if capabilities.capture { 0 } else { 3 });
    assert_eq!(plain.load(SeqCst), 4);
    if capabilities.graphs {
        assert_eq!([Call::LaunchGraph, Call::Launch].map(|call| rig.probe.calls(call)), [8, 0]);
    }
    // SAFETY: the new buffer is like the old.
    unsafe { graph.replace_buffer(&old, &new) }?;
    graph.launch(&stream)?;
    assert_holds(&stream, &new, &stepped(&start, 1..=5));
    assert_holds(&stream, &old, &stepped(&start, (1..=5).cycle().take(20)));
    Ok(())
}

fn a_recorded_call_that_fails_does_so_in_each_replay(cx: &Context) -> Outcome {
    let (rig, library) = (cx.open()?, Library::new(cx)?);
    let [stream] = rig.streams();
    let (mut data, mut place) = (stream.zeros(LEN)?, None);
    let graph = rig.record(|branch| {
        branch.fill(&mut data, 1)?;
        place =
            Some(place_of(library.submit_with(branch, &mut data, 1, |_, _| Err("refused".into()))));
        rig.step(branch, &mut data, 2)
    })?;
    graph.upload(&stream)?.wait_sync()?;
    for _ in 0..2 {
        let error = assert_fails(graph.launch(&stream)?.wait_sync(), ErrorKind::Task);
        assert_names(&error, "native_batched", place.expect("it was recorded"));
        assert_caused_by(stream.recover()?.wait_sync(), "refused");
    }
    Ok(())
}
