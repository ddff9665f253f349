//! Changing a graph between replays.

use crate::support::prelude::*;

scenarios![
    each_replay_has_the_scalars_of_its_moment,
    endless_changes_stay_right,
    a_launch_takes_another_buffer_and_shape,
    replacing_a_buffer_moves_its_slices_and_lets_it_go,
    a_new_buffer_reorders_branches,
    a_bad_change_is_refused_and_changes_nothing,
];

/// The position of the key among the arguments of `Rig::step`.
const KEY: usize = 2;

fn each_replay_has_the_scalars_of_its_moment(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    rig.warm_up(&stream)?;
    for hold in Hold::both() {
        let start = random::<u32>(LEN);
        let mut data = stream.upload(&start)?;
        let mut graph = rig.record(|on| (0..3).try_for_each(|_| rig.step(on, &mut data, 9)))?;
        let middle = graph.launches_of(rig.step_kernel())[1];
        graph.upload(&stream)?.wait_sync()?;
        let built = rig.probe.calls(Call::CreateGraph);
        let gate = rig.gate(&stream, hold)?;
        for key in 0..30u32 {
            // SAFETY: the kernel takes any key.
            unsafe { graph.set_arg(middle, KEY, key)? };
            graph.launch(&stream)?;
        }
        assert_pending(&stream.fence());
        gate.open();
        assert_holds(&stream, &data, &stepped(&start, (0..30).flat_map(|key| [9, key, 9])));
        assert_eq!(rig.probe.calls(Call::CreateGraph), built, "a scalar needs no new graph");
    }
    Ok(())
}

/// More updates than one HIP graph takes, and one that the driver refuses.
fn endless_changes_stay_right(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], start) = (rig.streams(), random::<u32>(4));
    let mut data = stream.upload(&start)?;
    let mut graph = rig.record(|on| (0..50).try_for_each(|_| rig.step(on, &mut data, 0)))?;
    let nodes = graph.launches_of(rig.step_kernel());
    rig.probe.fail(Call::UpdateNode, 75..76, Error::new(ErrorKind::Driver, "refused"));
    for first in (0..25_000u32).step_by(50) {
        for (node, key) in nodes.iter().zip(first..) {
            // SAFETY: the kernel takes any key.
            unsafe { graph.set_arg(*node, KEY, key)? };
        }
        graph.launch(&stream)?;
    }
    assert_holds(&stream, &data, &stepped(&start, 0..25_000));
    eventually("replaced graphs are destroyed", || rig.probe.live(Object::Graph) <= 1);
    Ok(())
}

fn a_launch_takes_another_buffer_and_shape(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream, other], start) = (rig.streams(), random::<u32>(LEN));
    let mut first = stream.upload(&start)?;
    let mut graph = rig.record(|on| rig.step(on, &mut first, 1))?;
    let node = graph.launches_of(rig.step_kernel())[0];
    graph.launch(&stream)?.wait_sync()?;

    let gate = Gate::on_host(&other)?;
    let second = other.upload(&start)?;
    // SAFETY: the buffer has the same length, and the kernel takes any shape along x.
    unsafe {
        graph.set_arg(node, 0, second.read_write())?;
        graph.set_config(node, LaunchConfig::new([3, 1, 1], [64, 1, 1]))?;
    }
    assert_pending(&graph.launch(&stream)?);
    gate.open();
    let mut expected = start.clone();
    Step { blocks: 3, threads: 64, ..Step::new(Op::A, 1) }.apply(&mut expected);
    assert_holds(&stream, &second, &expected);
    assert_holds(&stream, &first, &stepped(&start, [1]));
    Ok(())
}

fn replacing_a_buffer_moves_its_slices_and_lets_it_go(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut old = stream.zeros::<u32>(2 * LEN)?;
    let mut graph = rig.record(|on| {
        let (mut low, mut high) = (old.slice(..LEN)?, old.slice(LEN..)?);
        on.fill(&mut low, 4)?;
        on.copy(&mut high, &low)?;
        rig.step(on, &mut high, 1)
    })?;
    let expected = [vec![4; LEN], stepped(&[4; LEN], [1])].concat();
    for _ in 0..3 {
        graph.launch(&stream)?;
        let in_use = rig.device.memory().in_use;
        let new = stream.upload(&random::<u32>(2 * LEN + 1))?.slice(1..)?;
        // SAFETY: the new buffer is as long, and overlaps no other.
        unsafe { graph.replace_buffer(&old, &new)? };
        graph.launch(&stream)?;
        assert_holds(&stream, &old, &expected);
        assert_holds(&stream, &new, &expected);
        old = new;
        assert_eq!(rig.device.memory().in_use, in_use);
        rig.device.trim()?;
    }
    Ok(())
}

fn a_new_buffer_reorders_branches(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let (mut left, mut right) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let recording = rig.device.record()?;
    rig.slow_increment(&recording.stream(), &mut left)?;
    recording.stream().fill(&mut right, 10)?;
    let mut graph = recording.finish()?;
    graph.launch(&stream)?;
    // SAFETY: the launch is unchanged.
    unsafe { graph.replace_buffer(&right, &left)? };
    graph.launch(&stream)?;
    assert_holds(&stream, &left, &[10]);
    Ok(())
}

fn a_bad_change_is_refused_and_changes_nothing(cx: &Context) -> Outcome {
    let (rig, stranger) = (cx.open()?, cx.open()?);
    let ([stream], start) = (rig.streams(), random::<u32>(LEN));
    let (mut data, mut copy) = (stream.upload(&start)?, stream.zeros::<u32>(LEN)?);
    let mut work = |on: &Stream| rig.step(on, &mut data, 1).and(on.copy(&mut copy, &data));
    let (mut graph, twin) = (rig.record(&mut work)?, rig.record(&mut work)?);
    let [node, foreign_node] = [&graph, &twin].map(|graph| graph.launches_of(rig.step_kernel())[0]);
    let [foreign_stream] = stranger.streams();
    let (foreign, unused) = (foreign_stream.zeros::<u32>(LEN)?, stream.zeros::<u32>(LEN)?);
    // SAFETY: none of these changes is made.
    let refusals = unsafe {
        [
            (graph.set_arg(foreign_node, KEY, 1u32), "another graph"),
            (graph.set_arg(node, 3, 1u32), "no argument 3"),
            (graph.set_arg(node, KEY, 1u64), "8 bytes"),
            (graph.set_arg(node, 0, &foreign), "another device"),
            (graph.set_config(node, LaunchConfig::new([1; 3], [4096, 1, 1])), "4096"),
            (graph.set_config(node, LaunchConfig::linear(0)), "grid"),
            (graph.replace_buffer(&data, &foreign), "another device"),
            (graph.replace_buffer(&data, &unused.slice(1..)?), "elements"),
            (graph.replace_buffer(&unused, &data), "does not use"),
            (graph.replace_buffer(&data.slice(1..)?, &unused.slice(1..)?), "larger slice"),
            (graph.replace_buffer(&data, &copy), "overlap"),
            (graph.launch(&foreign_stream).map(drop), "another device"),
        ]
    };
    for (result, cause) in refusals {
        assert_mentions(&assert_fails(result, ErrorKind::InvalidArgument), &[cause]);
    }
    graph.launch(&stream)?;
    assert_holds(&stream, &data, &stepped(&start, [1]));
    assert_holds(&stream, &copy, &stepped(&start, [1]));
    Ok(())
}
