//! Small transfers join batches, and `stats` says why batches end.

use streamfence_core::{BatchEnds, Rows};

use super::batching::require_batching;
use crate::support::prelude::*;

scenarios![
    small_transfers_join_batches_and_give_the_same_bytes,
    a_batched_transfer_passes_marks_on_and_clears_them,
    a_refused_chain_leaves_its_transfers_to_go_alone,
    a_tiny_upload_goes_alone_with_or_without_pinned_memory,
    a_repeated_step_needs_no_more_chains,
    batches_are_counted_by_what_ends_them,
];

fn open(cx: &Context) -> Outcome<Rig> {
    let rig = cx.open()?;
    require_batching(&rig)?;
    let backend = cx.backend()?;
    // SAFETY: the back end compiled this image. A back end may get its own kernels ready with it.
    unsafe { backend.unload_module(backend.load_module(&cx.image(crate::kernels::STEPS)?)?) }?;
    if backend.transfer_kernels().is_none() {
        return skip("the back end has no kernels for transfers");
    }
    Ok(rig)
}

/// Submits one random transfer within `bytes`, and does the same to the host's copy.
fn transfer(
    stream: &Stream,
    bytes: &Buffer<u8>,
    host: &mut [u8],
    rng: &mut fastrand::Rng,
) -> Result<()> {
    let (half, len) = (host.len() / 2, [1, 3, 4, 64, 65, 200, 512, 2048][rng.usize(..8)]);
    let align = [1, 4][rng.usize(..2)];
    let [to, from] = [0, half].map(|start| start + rng.usize(..half - 2048) / align * align);
    let [to, from] = if rng.bool() { [to, from] } else { [from, to] };
    let (mut target, source) = (bytes.slice(to..to + len)?, bytes.slice(from..from + len)?);
    let data = random::<u8>(len);
    match rng.usize(..7) {
        0 => stream.write(&mut target, &data)?,
        1 => stream.write_vec(&mut target, data.clone())?,
        2 => {
            host[to..to + len].fill(data[0]);
            return stream.fill(&mut target, data[0]);
        }
        3 if (to | len) % 4 == 0 => {
            host[to..to + len].chunks_mut(4).for_each(|word| word.copy_from_slice(&data[..4]));
            return stream
                .fill(&mut target.cast()?, bytemuck::pod_read_unaligned::<u32>(&data[..4]));
        }
        4 if len >= 64 => {
            (0..4).for_each(|row| {
                host.copy_within(from + 12 * row..from + 12 * row + 8, to + 16 * row)
            });
            return stream.copy_2d(
                &mut target,
                &source,
                Rows::new(4, 8).source_stride(12).destination_stride(16),
            );
        }
        5 => return stream.declare((&mut target, &source)),
        _ => {
            host.copy_within(from..from + len, to);
            return stream.copy(&mut target, &source);
        }
    }
    host[to..to + len].copy_from_slice(&data);
    Ok(())
}

/// Backlogs of transfers, each with a download at its end.
fn run_transfers(rig: &Rig, rounds: usize) -> Outcome {
    let ([stream], mut rng) = (rig.streams(), fastrand::Rng::with_seed(7));
    let mut host = random::<u8>(16 << 10);
    let bytes = stream.upload(&host)?;
    for round in 0..rounds {
        let gate = Gate::on_host(&stream)?;
        // With the download, these fill a chain.
        (0..127).try_for_each(|_| transfer(&stream, &bytes, &mut host, &mut rng))?;
        let read = match round % 2 {
            0 => stream.download(&bytes)?,
            _ => stream.read_pinned(&bytes, rig.device.pinned(host.len())?)?.map(|it| it.to_vec()),
        };
        gate.open();
        assert_same(&read.wait_sync()?, &host);
    }
    Ok(())
}

fn small_transfers_join_batches_and_give_the_same_bytes(cx: &Context) -> Outcome {
    let rig = open(cx)?;
    run_transfers(&rig, 20)?;
    let stats = rig.device.stats();
    assert!(stats.batched_transfers > 1500 && stats.launches == 0, "{stats:?}");
    Ok(())
}

fn a_refused_chain_leaves_its_transfers_to_go_alone(cx: &Context) -> Outcome {
    let rig = open(cx)?;
    rig.probe.fail(Call::LaunchChain, 12..13, Error::new(ErrorKind::Driver, "refused"));
    run_transfers(&rig, 6)?;
    assert_eq!(rig.device.stats().refused_batches, 1);
    Ok(())
}

fn a_batched_transfer_passes_marks_on_and_clears_them(cx: &Context) -> Outcome {
    let rig = open(cx)?;
    let [stream, failed] = rig.streams();
    fail_stream(&failed, "spoiled")?;
    let [mut cleared, bad] = [failed.zeros::<u32>(LEN)?, failed.zeros(LEN)?];
    assert_caused_by(failed.synchronize(), "spoiled");
    let [mut before, mut after] = [stream.alloc(LEN)?, stream.alloc(LEN)?];
    let gate = Gate::on_host(&stream)?;
    (0..400).try_for_each(|value| stream.fill(&mut before, value))?;
    stream.write(&mut cleared, &[7; LEN])?;
    (0..50).try_for_each(|value| stream.fill(&mut before, value))?;
    stream.copy_2d(&mut after, &bad, Rows::new(2, 2).source_stride(4))?;
    (0..50).try_for_each(|value| stream.fill(&mut after, value))?;
    gate.open();
    assert_caused_by(stream.recover()?.wait_sync(), "spoiled");
    assert_holds(&stream, &before, &[49; LEN]);
    assert_holds(&stream, &cleared, &[7; LEN]);
    assert_caused_by(read(&stream, &after), "spoiled");
    assert!(rig.device.stats().batched_transfers > 300, "{:?}", rig.device.stats());
    Ok(())
}

fn a_tiny_upload_goes_alone_with_or_without_pinned_memory(cx: &Context) -> Outcome {
    let rig = open(cx)?;
    let [stream] = rig.streams();
    let (mut words, gate) = (stream.alloc::<u32>(2)?, Gate::on_host(&stream)?);
    (0..200).try_for_each(|value| stream.fill(&mut words, value))?;
    gate.open();
    stream.synchronize()?;
    assert!(rig.device.stats().batched_transfers > 0 && rig.probe.calls(Call::AllocatePinned) == 0);
    for (place, uploads) in [(0, 1), (1, 2)] {
        stream.write(&mut words.slice(place..=place)?, &[7 + place as u32])?;
        stream.synchronize()?;
        assert_eq!((rig.probe.calls(Call::Upload), stream.backlog().staged_bytes), (uploads, 0));
    }
    assert_holds(&stream, &words, &[7, 8]);
    Ok(())
}

fn a_repeated_step_needs_no_more_chains(cx: &Context) -> Outcome {
    let rig = open(cx)?;
    let [stream] = rig.streams();
    let step = |key: u32| -> Outcome {
        let (gate, mut host) = (Gate::on_host(&stream)?, random(LEN));
        let mut data = stream.upload(&host)?;
        for (index, op) in [Op::A, Op::B, Op::B, Op::C].into_iter().cycle().take(17).enumerate() {
            let step = Step::new(op, key + index as u32);
            step.apply(&mut host);
            rig.run(&stream, &mut data, step)?;
        }
        let result = stream.download(&data)?;
        gate.open();
        assert_same(&result.wait_sync()?, &host);
        Ok(())
    };
    // How long kernels take decides the cuts too, so a loaded machine may need several tries.
    let mut keys = 0..;
    eventually("a step needs no chain built, and no launch alone", || {
        let look = || (rig.probe.calls(Call::CreateChain), rig.probe.calls(Call::Launch));
        let before = look();
        keys.by_ref().take(3).for_each(|key| step(key).expect("a step should pass"));
        look() == before
    });
    Ok(())
}

fn batches_are_counted_by_what_ends_them(cx: &Context) -> Outcome {
    type Ender = fn(&Stream, &mut Buffer<u8>) -> Result<Option<Fence>>;
    type Count = fn(BatchEnds) -> u64;
    let cases: [(Ender, Count); 7] = [
        (|stream, _| Ok(Some(stream.fence())), |ends| ends.fence),
        (|stream, large| stream.fill(large, 0).map(|()| None), |ends| ends.transfer),
        (|stream, _| stream.host_task(|| Ok(())).map(|()| None), |ends| ends.wait),
        (|stream, _| stream.recover().map(|_| None), |ends| ends.failure),
        (
            // SAFETY: the closure touches nothing.
            |stream, _| unsafe { stream.native((), |_| Ok(())) }.map(|()| None),
            |ends| ends.native_call,
        ),
        (
            |stream, large| {
                let recording = stream.device().record()?;
                recording.stream().fill(large, 0)?;
                recording.finish()?.launch(stream).map(|_| None)
            },
            |ends| ends.graph,
        ),
        (|stream, _| stream.timed_fence().map(|_| None), |ends| ends.timer),
    ];
    let rig = open(cx)?;
    let [stream] = rig.streams();
    let (mut data, mut large) = (stream.zeros(LEN)?, stream.alloc(4 * MIB)?);
    let possible = cases.len() - usize::from(!rig.device.info().capabilities.timing);
    for (index, (end, count)) in cases.into_iter().take(possible).enumerate() {
        stream.synchronize()?;
        let (before, gate) = (count(rig.device.stats().batch_ends), Gate::on_host(&stream)?);
        (0..2).try_for_each(|key| rig.step(&stream, &mut data, key))?;
        let _held = end(&stream, &mut large)?;
        rig.step(&stream, &mut data, 2)?;
        let done = stream.fence();
        gate.open();
        done.wait_sync()?;
        // The last launch has a fence behind it too.
        let expected = if index == 0 { 2 } else { 1 };
        assert_eq!(count(rig.device.stats().batch_ends) - before, expected, "case {index}");
    }
    Ok(())
}
