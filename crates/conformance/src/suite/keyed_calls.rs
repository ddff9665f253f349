//! `native_keyed` gives what `native` gives, and runs no closure for a call that a graph holds.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use streamfence_core::NativeCall;

use crate::support::library::Library;
use crate::support::prelude::*;

scenarios![
    repeated_calls_skip_their_closures_while_the_launches_change,
    another_key_or_closure_is_another_call,
    buffers_that_take_turns_get_a_graph_each,
    a_call_with_no_key_keeps_its_batch_captured,
    a_graph_that_is_refused_gives_the_same_result,
];

/// Rounds after which a graph holds the calls of a repeating backlog.
const WARM_UP: u32 = 12;
const CALLS: u32 = 8;

/// How a round's calls are made. They all step the data by `key`, or by one more if `is_twin`.
#[derive(Clone, Copy, Default)]
struct Calls {
    key: u32,
    buffer: usize,
    /// Whether the closure has another type.
    is_twin: bool,
    has_no_key: bool,
}

struct Model {
    rig: Rig,
    stream: Stream,
    buffers: [(Buffer<u32>, Vec<u32>); 3],
    library: Arc<Library>,
    runs: AtomicU64,
    /// Whether the back end can keep a graph of calls.
    reuses: bool,
}

impl Model {
    fn new(cx: &Context) -> Outcome<Self> {
        let (rig, library) = (cx.open()?, Library::new(cx)?);
        let [stream] = rig.streams();
        let buffer = || stream.upload(&random(LEN)).and_then(|it| Ok((read(&stream, &it)?, it)));
        let buffers = [buffer()?, buffer()?, buffer()?].map(|(host, device)| (device, host));
        let capabilities = &rig.device.info().capabilities;
        let reuses = capabilities.capture && capabilities.batching;
        Ok(Self { rig, stream, buffers, library, runs: AtomicU64::new(0), reuses })
    }

    fn capturing(cx: &Context) -> Outcome<Self> {
        let model = Self::new(cx)?;
        if model.reuses { Ok(model) } else { skip("the back end cannot capture") }
    }

    /// Each call is between launches. Their arguments are new, unless `launches` gives them.
    fn round_with(&mut self, calls: Calls, launches: Option<u32>) -> Result<()> {
        let Self { rig, stream, buffers, library, runs, .. } = self;
        let (Calls { key, is_twin, .. }, (data, expected)) = (calls, &mut buffers[calls.buffer]);
        let (gate, first) = (Gate::on_host(stream)?, launches.unwrap_or(expected[0] >> 8));
        // SAFETY: no closure runs after the wait below.
        let (library, runs): (&'static Library, &'static AtomicU64) =
            unsafe { (&*Arc::as_ptr(library), &*std::ptr::from_ref(runs)) };
        let step = move |call: &mut NativeCall<'_>, key| {
            runs.fetch_add(1, SeqCst);
            library.step(call, key)
        };
        for place in 0..CALLS {
            rig.step(stream, data, first + place)?;
            let buffers = (&mut *data,);
            // SAFETY: the step is only queued, stays within the buffer, and depends on the key alone.
            unsafe {
                match (is_twin, calls.has_no_key && place % 2 == 1) {
                    (_, true) => stream.native_batched(buffers, move |call| step(call, key)),
                    (false, _) => stream.native_keyed(key, buffers, move |call| step(call, key)),
                    (true, _) => stream.native_keyed(key, buffers, move |call| step(call, key + 1)),
                }
            }?;
            rig.step(stream, data, place)?;
            *expected = stepped(expected, [first + place, key + u32::from(is_twin), place]);
        }
        let result = stream.download(data)?;
        gate.open();
        result.wait_sync().map(|result| assert_same(&result, expected))
    }

    /// Gives the number of times that a closure ran.
    fn rounds(&mut self, rounds: u32, calls: impl Fn(u32) -> Calls) -> Result<u64> {
        let before = self.runs.load(SeqCst);
        (0..rounds).try_for_each(|round| self.round_with(calls(round), None))?;
        Ok(self.runs.load(SeqCst) - before)
    }

    fn same_rounds(&mut self, rounds: u32) -> Result<u64> {
        self.rounds(rounds, |_| Calls::default())
    }
}

fn repeated_calls_skip_their_closures_while_the_launches_change(cx: &Context) -> Outcome {
    let mut model = Model::new(cx)?;
    model.same_rounds(2 * WARM_UP)?;
    let before = model.rig.device.stats().reused_calls;
    let runs = model.same_rounds(WARM_UP)?;
    let reused = model.rig.device.stats().reused_calls - before;
    assert_eq!(runs + reused, u64::from(WARM_UP * CALLS));
    assert_eq!(reused > runs, model.reuses, "{reused} were reused, and {runs} ran");
    Ok(())
}

fn another_key_or_closure_is_another_call(cx: &Context) -> Outcome {
    let mut model = Model::capturing(cx)?;
    model.same_rounds(WARM_UP)?;
    for key in 1..6 {
        // An update must also undo the rewrite before it, though it is like the last capture there.
        let calls = Calls { key, ..Calls::default() };
        [Some(7), None, Some(7), None]
            .into_iter()
            .try_for_each(|it| model.round_with(calls, it))?;
    }
    model.rounds(2 * WARM_UP, |round| Calls { is_twin: round % 4 > 1, ..Calls::default() })?;
    assert!(model.rig.device.stats().reused_calls > 0);
    Ok(())
}

fn buffers_that_take_turns_get_a_graph_each(cx: &Context) -> Outcome {
    let mut model = Model::capturing(cx)?;
    let in_turn = |round| Calls { buffer: round as usize % 3, ..Calls::default() };
    model.rounds(2 * WARM_UP, in_turn)?;
    assert!(model.rounds(WARM_UP, in_turn)? < u64::from(WARM_UP * CALLS / 2));
    // Keys that never come back take over the graphs that there are.
    let built = model.rig.probe.calls(Call::Instantiate);
    model.rounds(WARM_UP, |round| Calls { key: 1 + round, ..Calls::default() })?;
    assert!(model.rig.probe.calls(Call::Instantiate) < built + u64::from(WARM_UP / 2));
    Ok(())
}

fn a_call_with_no_key_keeps_its_batch_captured(cx: &Context) -> Outcome {
    let mut model = Model::capturing(cx)?;
    let runs = model.rounds(2 * WARM_UP, |_| Calls { has_no_key: true, ..Calls::default() })?;
    assert!(runs >= u64::from(2 * WARM_UP * CALLS) && model.rig.device.stats().batched_calls > 0);
    Ok(())
}

fn a_graph_that_is_refused_gives_the_same_result(cx: &Context) -> Outcome {
    for call in [Call::RewriteLaunch, Call::LaunchGraph] {
        let mut model = Model::capturing(cx)?;
        model.same_rounds(WARM_UP)?;
        model.rig.probe.fail(call, 1..2, Error::new(ErrorKind::Driver, "refused"));
        assert!(model.same_rounds(2)? > 0 && model.rig.device.stats().refused_batches == 1);
        assert!(model.same_rounds(WARM_UP)? < u64::from(WARM_UP * CALLS / 2));
        drop(model);
        cx.settle();
    }
    Ok(())
}
