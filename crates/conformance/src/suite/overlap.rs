//! Overlap changes nothing but the speed. A back end that has none is given a likeness of it.

use streamfence_core::StreamOptions;

use super::batching::require_batching;
use crate::support::plain::*;
use crate::support::prelude::*;

scenarios![
    hot_kernels_overlap_and_give_the_same_result,
    nothing_overlaps_with_the_option_off,
    large_grids_and_cold_kernels_get_no_second_form,
    middling_grids_overlap_only_on_a_stream_that_keeps_its_order,
    a_second_form_is_not_loaded_while_a_kernel_may_be_waiting,
    a_second_form_that_cannot_be_loaded_is_done_without,
    a_second_form_goes_with_its_module,
    second_forms_outlast_their_chains_when_the_device_ends,
    a_launch_that_opts_in_is_an_ordinary_one_where_there_is_no_overlap,
    a_hot_graph_overlaps_and_can_still_be_changed,
];

const LAUNCHES: u32 = 32;
/// Enough to make a kernel hot twice over.
const ROUNDS: u32 = 16;

/// Two buffers that a row of launches goes back and forth between.
struct Rally {
    rig: Rig,
    plain: Plain,
    stream: Stream,
    buffers: [Buffer<u32>; 2],
    expected: Vec<u32>,
}

impl Rally {
    fn new(cx: &Context, is_on: bool, len: impl FnOnce(&Rig) -> usize) -> Outcome<Self> {
        let rig = cx.open_with(Config::default().overlap(is_on))?;
        require_batching(&rig)?;
        let (plain, [stream], expected) =
            (Plain::load(cx, &rig)?, rig.streams(), random(len(&rig)));
        let buffers = [stream.upload(&expected)?, stream.alloc(expected.len())?];
        Ok(Self { rig, plain, stream, buffers, expected })
    }

    fn small(cx: &Context) -> Outcome<Self> {
        Self::new(cx, true, |_| LEN)
    }

    fn submit(&self, stream: &Stream, keys: impl Iterator<Item = u32>) -> Result<()> {
        let [a, b] = &self.buffers;
        let sides = [(b, a), (a, b)].into_iter().cycle();
        keys.zip(sides).try_for_each(|(key, (to, from))| self.plain.mirror(stream, to, from, key))
    }

    fn check(&mut self, keys: impl Iterator<Item = u32>) {
        keys.for_each(|key| self.expected = mirrored(&self.expected, key));
        assert_holds(&self.stream, &self.buffers[0], &self.expected);
    }

    fn round(&mut self, first: u32) -> Outcome {
        in_one_round(&self.stream, || self.submit(&self.stream, first..first + LAUNCHES))?;
        self.check(first..first + LAUNCHES);
        Ok(())
    }

    fn until_overlapped(&mut self, mut round: impl FnMut(&mut Self, u32) -> Outcome) -> Outcome {
        let device = self.rig.device.clone();
        until_counted(|| device.stats().overlapped, |number| round(self, number))
    }

    /// Runs for long enough that a second form would have been loaded, and checks that none was.
    fn assert_no_load(&mut self) -> Outcome {
        let loads = self.rig.probe.calls(Call::LoadModule);
        for round in 0..2 * ROUNDS {
            self.round(round)?;
            thread::sleep(Duration::from_millis(if round < ROUNDS { 0 } else { 10 }));
        }
        assert_eq!(self.rig.probe.calls(Call::LoadModule), loads);
        assert_eq!(self.rig.device.stats().overlapped, 0);
        Ok(())
    }
}

fn hot_kernels_overlap_and_give_the_same_result(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    rally.until_overlapped(Rally::round)?;
    (0..ROUNDS).try_for_each(|round| rally.round(round))?;
    assert_eq!(rally.rig.device.stats().refused_batches, 0);
    Ok(())
}

fn nothing_overlaps_with_the_option_off(cx: &Context) -> Outcome {
    Rally::new(cx, false, |_| LEN)?.assert_no_load()
}

fn large_grids_and_cold_kernels_get_no_second_form(cx: &Context) -> Outcome {
    let mut large =
        Rally::new(cx, true, |rig| 32 * (16 * rig.device.info().processors as usize + 1))?;
    let Rally { plain, stream, .. } = &large;
    let (to, from) = (stream.alloc(LEN)?, stream.zeros(LEN)?);
    in_one_round(stream, || (0..100).try_for_each(|key| plain.mirror(stream, &to, &from, key)))?;
    large.assert_no_load()
}

fn middling_grids_overlap_only_on_a_stream_that_keeps_its_order(cx: &Context) -> Outcome {
    let mut rally =
        Rally::new(cx, true, |rig| 32 * (4 * rig.device.info().processors as usize + 1))?;
    let reordering = rally.rig.device.stream_with(StreamOptions::default().reorder(true))?;
    let in_order = std::mem::replace(&mut rally.stream, reordering);
    rally.assert_no_load()?;
    rally.stream = in_order;
    rally.until_overlapped(Rally::round)
}

fn a_second_form_is_not_loaded_while_a_kernel_may_be_waiting(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    let [other] = rally.rig.streams();
    rally.rig.warm_up(&rally.stream)?;
    let gate = rally.rig.gate(&other, Hold::Device)?;
    rally.assert_no_load()?;
    gate.open();
    other.synchronize()?;

    // And nothing reaches the device during the load.
    let ((end_load, load_ends), loads) = (Fence::manual(), rally.rig.probe.calls(Call::LoadModule));
    rally.rig.probe.stall_next(Call::LoadModule, load_ends);
    let mut data = other.zeros(LEN)?;
    let mut done = rally.stream.fence();
    eventually("the load begins", || {
        // Only a stream that is at rest begins one.
        if done.is_complete().expect("the work succeeds") {
            rally.rig.step(&rally.stream, &mut data, 1).expect("the stream takes work");
            done = rally.stream.fence();
        }
        rally.rig.probe.calls(Call::LoadModule) > loads
    });
    rally.rig.set(&other, &other.alloc(LEN)?, 1)?;
    let held = other.fence();
    assert_pending(&held);
    end_load.complete();
    held.wait_sync()?;
    rally.until_overlapped(Rally::round)
}

fn a_second_form_that_cannot_be_loaded_is_done_without(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    let (probe, refusal) = (rally.rig.probe.clone(), Error::new(ErrorKind::Driver, "refused"));
    let loads = probe.calls(Call::LoadModule);
    probe.fail(Call::LoadModule, .., refusal);
    eventually("a load is tried", || {
        rally.round(0).is_ok() && probe.calls(Call::LoadModule) > loads
    });
    (0..ROUNDS).try_for_each(|round| rally.round(round))?;
    assert_eq!(rally.rig.device.stats().overlapped, 0);
    Ok(())
}

fn a_second_form_goes_with_its_module(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    let probe = rally.rig.probe.clone();
    for unloads in [2, 4] {
        rally.until_overlapped(Rally::round)?;
        rally.plain = Plain::load(cx, &rally.rig)?;
        eventually("both forms are unloaded", || probe.calls(Call::UnloadModule) == unloads);
    }
    Ok(())
}

fn second_forms_outlast_their_chains_when_the_device_ends(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    rally.until_overlapped(Rally::round)?;
    let (probe, (resume, resumed)) = (rally.rig.probe.clone(), Fence::manual());
    let destroyed = probe.calls(Call::DestroyChain);
    probe.stall_next(Call::DestroyChain, resumed);
    rally.plain = Plain::load(cx, &rally.rig)?;
    eventually("the chains are being destroyed", || probe.calls(Call::DestroyChain) > destroyed);
    drop(rally);
    thread::sleep(Duration::from_millis(200));
    let unloads = probe.calls(Call::UnloadModule);
    resume.complete();
    assert_eq!(unloads, 0);
    Ok(())
}

fn a_launch_that_opts_in_is_an_ordinary_one_where_there_is_no_overlap(cx: &Context) -> Outcome {
    let mut rally = Rally::new(cx, false, |_| LEN)?;
    let ([a, b], config) =
        (rally.buffers.clone(), LaunchConfig::new([1; 3], [LEN as u32, 1, 1]).overlap());
    let kernel = rally.plain.mirror.clone();
    let submit = |stream: &Stream| {
        (0..LAUNCHES).zip([(&b, &a), (&a, &b)].into_iter().cycle()).try_for_each(
            |(key, (to, from))| {
                // SAFETY: the arguments match, and with overlap off the kernel need not wait by itself.
                unsafe { stream.launch(&kernel, config, (to.overwrite(), from, LEN as u32, key)) }
            },
        )
    };
    let graph = rally.rig.record(submit)?;
    for _ in 0..ROUNDS {
        in_one_round(&rally.stream, || submit(&rally.stream))?;
        graph.launch(&rally.stream)?;
        rally.check((0..LAUNCHES).chain(0..LAUNCHES));
    }
    assert_eq!(rally.rig.device.stats().overlapped, 0);
    Ok(())
}

fn a_hot_graph_overlaps_and_can_still_be_changed(cx: &Context) -> Outcome {
    let mut rally = Rally::small(cx)?;
    if !rally.rig.device.info().capabilities.graphs {
        return skip("the back end has no graphs");
    }
    let mut graph = rally.rig.record(|stream| rally.submit(stream, 0..LAUNCHES))?;
    let first = graph.launches_of(&rally.plain.mirror)[0];
    rally.until_overlapped(|rally, key| {
        // SAFETY: the kernel takes any key.
        unsafe { graph.set_arg(first, 3, key) }?;
        graph.launch(&rally.stream)?;
        rally.check([key].into_iter().chain(1..LAUNCHES));
        Ok(())
    })?;
    assert_eq!(rally.rig.probe.calls(Call::CreateGraph), 2);

    let (device, before) = (rally.rig.device.clone(), rally.rig.device.stats().overlapped);
    let large = LaunchConfig::new([4 * device.info().processors + 1, 1, 1], [32, 1, 1]);
    // SAFETY: the kernel takes any key, and ignores the extra threads.
    unsafe { graph.set_arg(first, 3, 0u32).and_then(|()| graph.set_config(first, large)) }?;
    graph.launch(&rally.stream)?;
    rally.check(0..LAUNCHES);
    assert_eq!(device.stats().overlapped - before, u64::from(LAUNCHES) - 1);
    Ok(())
}
