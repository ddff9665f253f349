//! Buffers order the streams that use them, by byte range, with no fence from the user.

use crate::support::prelude::*;

scenarios![
    a_read_follows_a_write_on_another_stream,
    a_write_follows_a_read_on_another_stream,
    a_write_follows_a_write_on_another_stream,
    a_write_follows_every_reader,
    readers_do_not_wait_for_each_other,
    disjoint_slices_are_independent,
    slices_that_share_one_byte_are_ordered,
    a_dependency_ignores_held_work_behind_it,
    work_on_one_stream_pays_no_events,
    a_buffer_passed_between_threads_loses_no_update,
    opposite_buffer_orders_do_not_deadlock,
    random_work_on_slices_matches_a_sequential_model,
];

const OLD: u32 = 0x01d;
const NEW: u32 = 0xbeef;

/// Each way to set a buffer to [`NEW`], given one that holds it already.
type Writer = fn(&Rig, &Stream, &mut Buffer<u32>, &Buffer<u32>) -> Result<()>;
const WRITERS: [(&str, Writer); 4] = [
    ("kernel", |rig, stream, to, _| rig.set(stream, to, NEW)),
    ("fill", |_, stream, to, _| stream.fill(to, NEW)),
    ("copy", |_, stream, to, new| stream.copy(to, new)),
    ("write", |_, stream, to, _| stream.write(to, &[NEW; LEN])),
];

/// Each way to read a buffer, given a zeroed one to read it into.
type Reader = fn(&Rig, &Stream, &Buffer<u32>, &mut Buffer<u32>) -> Result<Download>;
type Download = streamfence_core::Pending<Vec<u32>>;
const READERS: [(&str, Reader); 3] = [
    ("kernel", |rig, stream, from, to| {
        rig.add(stream, to, from).and_then(|()| stream.download(to))
    }),
    ("copy", |_, stream, from, to| stream.copy(to, from).and_then(|()| stream.download(to))),
    ("download", |_, stream, from, _| stream.download(from)),
];

/// Buffers that are ready, so that using them depends on nothing.
fn filled<const N: usize>(stream: &Stream, values: [u32; N]) -> Result<[Buffer<u32>; N]> {
    let buffers = values.map(|value| stream.upload(&[value; LEN]).expect("a small upload"));
    stream.synchronize().map(|()| buffers)
}

/// Holds one access behind a gate, and makes the other on a free stream.
fn check_pairs(cx: &Context, write_first: bool) -> Outcome {
    let rig = cx.open()?;
    let [held, free] = rig.streams();
    rig.warm_up(&held)?;
    rig.warm_up(&free)?;
    for hold in Hold::both() {
        for ((writer, write), (reader, read)) in
            WRITERS.iter().flat_map(|w| READERS.iter().map(move |r| (w, r)))
        {
            eprintln!("written by {writer}, read by {reader}");
            let [mut shared, new, mut scratch] = filled(&held, [OLD, NEW, 0])?;
            let gate = rig.gate(&held, hold)?;
            let seen = if write_first {
                write(&rig, &held, &mut shared, &new)?;
                read(&rig, &free, &shared, &mut scratch)?
            } else {
                let seen = read(&rig, &held, &shared, &mut scratch)?;
                write(&rig, &free, &mut shared, &new)?;
                seen
            };
            assert_pending(&free.fence());
            gate.open();
            assert_same(&seen.wait_sync()?, &[if write_first { NEW } else { OLD }; LEN]);
            assert_holds(&free, &shared, &[NEW; LEN]);
        }
    }
    Ok(())
}

fn a_read_follows_a_write_on_another_stream(cx: &Context) -> Outcome {
    check_pairs(cx, true)
}

fn a_write_follows_a_read_on_another_stream(cx: &Context) -> Outcome {
    check_pairs(cx, false)
}

fn a_write_follows_a_write_on_another_stream(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, free] = rig.streams();
    rig.warm_up(&free)?;
    for hold in Hold::both() {
        for (writer, write) in WRITERS {
            eprintln!("written by {writer}");
            let [mut shared, new] = filled(&held, [0, NEW])?;
            let gate = rig.gate(&held, hold)?;
            rig.set(&held, &shared, OLD)?;
            write(&rig, &free, &mut shared, &new)?;
            assert_pending(&free.fence());
            gate.open();
            assert_holds(&held, &shared, &[NEW; LEN]);
        }
    }
    Ok(())
}

fn a_write_follows_every_reader(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [first, second, writer] = rig.streams();
    for hold in Hold::both() {
        for last_to_open in 0..2 {
            let [shared, a, b] = filled(&writer, [OLD, 0, 0])?;
            let mut gates = vec![rig.gate(&first, hold)?, rig.gate(&second, hold)?];
            rig.add(&first, &a, &shared)?;
            rig.add(&second, &b, &shared)?;
            rig.set(&writer, &shared, NEW)?;
            gates.remove(1 - last_to_open).open();
            assert_pending(&writer.fence());
            drop(gates);
            assert_holds(&writer, &a, &[OLD; LEN]);
            assert_holds(&writer, &b, &[OLD; LEN]);
        }
    }
    Ok(())
}

fn readers_do_not_wait_for_each_other(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, free] = rig.streams();
    for hold in Hold::both() {
        let [shared, a, b] = filled(&held, [OLD, 0, 0])?;
        let gate = rig.gate(&held, hold)?;
        rig.add(&held, &a, &shared)?;
        rig.add(&free, &b, &shared)?;
        free.synchronize()?;
        gate.open();
        assert_holds(&free, &b, &[OLD; LEN]);
    }
    Ok(())
}

fn disjoint_slices_are_independent(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, free] = rig.streams();
    for hold in Hold::both() {
        let bytes = held.zeros::<u8>(9)?;
        held.synchronize()?;
        let gate = rig.gate(&held, hold)?;
        held.fill(&mut bytes.slice(3..5)?, 1)?;
        free.fill(&mut bytes.slice(..3)?, 2)?;
        free.copy(&mut bytes.slice(5..8)?, &bytes.slice(..3)?)?;
        free.synchronize()?;
        gate.open();
        assert_holds(&free, &bytes, &[2, 2, 2, 1, 1, 2, 2, 2, 0]);
    }
    Ok(())
}

fn slices_that_share_one_byte_are_ordered(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, free] = rig.streams();
    for hold in Hold::both() {
        for (range, expected) in
            [(0..3, [2, 2, 2, 1, 1, 0]), (4..6, [0, 0, 1, 1, 2, 2]), (3..4, [0, 0, 1, 2, 1, 0])]
        {
            let bytes = held.zeros::<u8>(6)?;
            held.synchronize()?;
            let gate = rig.gate(&held, hold)?;
            held.fill(&mut bytes.slice(2..5)?, 1)?;
            free.fill(&mut bytes.slice(range)?, 2)?;
            assert_pending(&free.fence());
            gate.open();
            assert_holds(&free, &bytes, &expected);
        }
    }
    Ok(())
}

fn a_dependency_ignores_held_work_behind_it(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [producer, consumer] = rig.streams();
    for hold in Hold::both() {
        let [shared, other] = filled(&producer, [OLD, 0])?;
        let before = rig.gate(&producer, hold)?;
        rig.set(&producer, &shared, NEW)?;
        let _behind = Gate::on_host(&producer)?;
        rig.set(&producer, &other, NEW)?;
        before.open();
        assert_holds(&consumer, &shared, &[NEW; LEN]);
    }
    Ok(())
}

fn work_on_one_stream_pays_no_events(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().batching(false))?;
    let [stream] = rig.streams();
    let [a, b] = filled(&stream, [1, 1])?;
    let gate = Gate::on_host(&stream)?;
    for _ in 0..500 {
        rig.add(&stream, &a, &b)?;
        rig.add(&stream, &b, &b)?;
    }
    gate.open();
    stream.synchronize()?;
    assert_eq!(rig.probe.calls(Call::WaitEvent), 0);
    // A few keep track of how much is in flight.
    assert!(rig.probe.calls(Call::RecordEvent) < 100, "too many events for 1,000 launches");
    Ok(())
}

fn a_buffer_passed_between_threads_loses_no_update(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [here, there] = rig.streams();
    let mut counter = here.zeros::<u32>(1)?;
    let ((serve, served), (reply, replied)) = (mpsc::channel(), mpsc::channel());
    let partner = rig.clone();
    let partner = thread::spawn(move || {
        served.into_iter().try_for_each(|mut counter| {
            partner.slow_increment(&there, &mut counter).map(|()| reply.send(counter).unwrap())
        })
    });
    for _ in 0..100 {
        rig.slow_increment(&here, &mut counter)?;
        serve.send(counter).unwrap();
        counter = receive(&replied);
    }
    assert_holds(&here, &counter, &[200]);
    drop(serve);
    Ok(partner.join().unwrap()?)
}

fn opposite_buffer_orders_do_not_deadlock(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(16))?;
    let streams = rig.streams::<4>();
    // Each launch takes both buffers, and adds a zero word of one to the other.
    let pair = [streams[0].upload(&[0u32, 1])?, streams[0].upload(&[0u32, 1])?];
    let log = streams[0].zeros::<u32>(1 + 4 * 200)?;
    in_parallel(4, |index| {
        for entry in 0..200 {
            rig.add(&streams[index], &pair[index % 2], &pair[1 - index % 2].slice(..1)?)?;
            rig.append(&streams[index], &log, entry)?;
        }
        Ok(streams[index].synchronize()?)
    });
    assert_holds(&streams[0], &log.slice(..1)?, &[4 * 200]);
    Ok(())
}

fn random_work_on_slices_matches_a_sequential_model(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let streams = rig.streams::<4>();
    for seed in 0..8 {
        eprintln!("seed {seed}");
        let (mut rng, mut model) = (fastrand::Rng::with_seed(seed), random::<u32>(256));
        let (buffer, mut gate, mut reads) = (streams[0].upload(&model)?, None, Vec::new());
        for key in 0..300 {
            let stream = &streams[rng.usize(..4)];
            let len = rng.usize(1..64);
            let [to, from] = [(); 2].map(|()| rng.usize(..=256 - len)).map(|at| at..at + len);
            let mut part = buffer.slice(to.clone())?;
            match rng.u8(..12) {
                0 => drop(gate.replace(Gate::on_host(stream)?)),
                1 => reads.push((stream.download(&part)?, model[to].to_vec())),
                2 => {
                    stream.fill(&mut part, key)?;
                    model[to].fill(key);
                }
                3..=6 if to.start.abs_diff(from.start) >= len => {
                    stream.copy(&mut part, &buffer.slice(from.clone())?)?;
                    model.copy_within(from, to.start);
                }
                _ => {
                    rig.step(stream, &mut part, key)?;
                    Step::new(Op::A, key).apply(&mut model[to]);
                }
            }
        }
        drop(gate);
        assert_holds(&streams[3], &buffer, &model);
        for (download, expected) in reads {
            assert_same(&download.wait_sync()?, &expected);
        }
    }
    Ok(())
}
