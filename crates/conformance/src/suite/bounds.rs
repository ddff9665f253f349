//! Queues are bounded, and a full one pushes back.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::prelude::*;

scenarios![
    the_queue_is_bounded_in_commands,
    the_queue_is_bounded_in_staged_bytes,
    a_wide_fill_needs_no_staging_room,
    a_full_queue_blocks_the_submitter_and_nobody_else,
    room_can_be_awaited,
    endless_uploads_stay_within_the_bounds,
    queue_full_comes_before_the_first_byte_or_not_at_all,
    a_chunked_transfer_is_one_command,
    a_download_of_any_size_needs_one_commands_room,
    uncollected_downloads_free_their_staging,
    fences_drops_and_shutdown_need_no_room,
    a_device_has_at_most_4096_streams.alone(),
];

/// Submits until the queue is full, and says how often that took.
#[track_caller]
fn fill_queue(stream: &Stream, mut submit: impl FnMut(&Stream) -> Result<()>) -> usize {
    let stream = stream.no_wait();
    for accepted in 0..10_000 {
        if let Err(error) = submit(&stream) {
            assert_fails::<()>(Err(error), ErrorKind::QueueFull);
            return accepted;
        }
    }
    panic!("the queue has no bound: {:?}", stream.backlog());
}

/// A stream with nothing queued, and a zeroed buffer.
fn idle<T: bytemuck::Pod + Send + Sync>(rig: &Rig, len: usize) -> Result<(Stream, Buffer<T>)> {
    let stream = rig.device.stream()?;
    let buffer = stream.zeros(len)?;
    stream.synchronize()?;
    eventually("the queue is empty", || stream.backlog().commands == 0);
    Ok((stream, buffer))
}

fn the_queue_is_bounded_in_commands(cx: &Context) -> Outcome {
    for (config, bound) in [(Config::default(), 4096), (Config::default().queue_commands(5), 5)] {
        cx.with(config, |rig| {
            let (stream, log) = idle::<u32>(rig, 5000)?;
            let gate = Gate::on_host(&stream)?;
            let accepted = fill_queue(&stream, |stream| rig.append(stream, &log, 1));
            // The gate may count as one.
            assert!((bound - 1..=bound).contains(&accepted), "{accepted} of {bound} fitted");
            assert!((accepted..=bound).contains(&stream.backlog().commands));
            gate.open();
            // The refused launch left no trace.
            assert_holds(&stream, &log.slice(..1)?, &[accepted as u32]);
            Ok(())
        })?;
    }
    Ok(())
}

fn the_queue_is_bounded_in_staged_bytes(cx: &Context) -> Outcome {
    for (config, bound) in
        [(Config::default(), 64 * MIB), (Config::default().queue_bytes(MIB), MIB)]
    {
        cx.with(config, |rig| {
            let data = random::<u8>(bound / 8);
            let (stream, mut buffer) = idle(rig, data.len())?;
            let gate = Gate::on_host(&stream)?;
            assert_eq!(fill_queue(&stream, |stream| stream.write(&mut buffer, &data)), 8);
            assert_eq!(stream.backlog().staged_bytes, bound);
            // Work that stages nothing still fits.
            stream.no_wait().zeros::<u32>(1)?;
            gate.open();
            assert_holds(&stream, &buffer, &data);
            eventually("the staged bytes are let go", || stream.backlog().staged_bytes == 0);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_wide_fill_needs_no_staging_room(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_bytes(MIB))?;
    let (stream, mut wide) = idle::<f64>(&rig, MIB / 8)?;
    let gate = Gate::on_host(&stream)?;
    stream.upload(&random::<u8>(MIB))?;
    assert_fails(stream.no_wait().upload(&[0u8]), ErrorKind::QueueFull);
    // No driver fills with eight bytes, so the value has to be uploaded.
    stream.no_wait().fill(&mut wide, 0.1)?;
    gate.open();
    assert_holds(&stream, &wide, &vec![0.1; MIB / 8]);
    Ok(())
}

fn a_full_queue_blocks_the_submitter_and_nobody_else(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(8))?;
    let ((stream, mut buffer), (other, shared)) = (idle(&rig, LEN)?, idle::<u32>(&rig, LEN)?);
    let gate = Gate::on_host(&stream)?;
    thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            (0..100).try_for_each(|key| {
                rig.add(&stream, &buffer, &shared)?;
                rig.step(&stream, &mut buffer, key)
            })
        });
        eventually("the queue fills", || stream.backlog().commands >= 7);
        assert_pending(&stream.fence());
        assert!(!submitter.is_finished(), "the submitter was not held back");
        // The blocked call holds no lock on its buffers.
        assert_holds(&other, &shared, &[0; LEN]);
        gate.open();
        submitter.join().unwrap()
    })?;
    assert_holds(&stream, &buffer, &stepped(&[0; LEN], 0..100));
    Ok(())
}

fn room_can_be_awaited(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(8).queue_bytes(4096))?;
    let (stream, mut buffer) = idle::<u8>(&rig, 4096)?;
    let gate = Gate::on_host(&stream)?;
    stream.write(&mut buffer, &[1; 4096])?;
    assert!(poll_once(pin!(stream.room(0))).is_ready());
    assert!(poll_once(pin!(stream.room(1))).is_pending());
    fill_queue(&stream, |stream| stream.fill(&mut buffer, 2));
    assert!(poll_once(pin!(stream.room(0))).is_pending());
    block_on(async {
        let rooms = [0, 4096, MIB].map(|bytes| tokio::spawn(stream.room(bytes)));
        tokio::task::yield_now().await;
        gate.open();
        for room in rooms {
            room.await.unwrap()?;
        }
        // A lone producer that has awaited room is never refused.
        for round in 0..200 {
            stream.room(4096).await?;
            stream.no_wait().write(&mut buffer, &[round; 4096])?;
        }
        Outcome::Ok(())
    })?;
    assert_holds(&stream, &buffer, &[199; 4096]);
    Ok(())
}

fn endless_uploads_stay_within_the_bounds(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(64).queue_bytes(MIB))?;
    let [stream] = rig.streams();
    for len in [16, 100_000, 3 * MIB] {
        eprintln!("uploads of {len} bytes");
        let (gate, stop, data) =
            (Gate::on_host(&stream)?, AtomicBool::new(false), random::<u8>(len));
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    while !stop.load(Ordering::Relaxed) {
                        stream.upload(&data).unwrap();
                    }
                });
            }
            let within_bounds = || {
                let backlog = stream.backlog();
                assert!(backlog.commands <= 64 && backlog.staged_bytes <= MIB, "{backlog:?}");
                backlog.commands >= 63 || backlog.staged_bytes + len > MIB
            };
            eventually("the queue fills", within_bounds);
            for _ in 0..3 {
                thread::sleep(MOMENT);
                within_bounds();
            }
            // Nothing piles up out of the backlog's sight either.
            assert!(rig.probe.live_bytes(Object::Pinned) <= 64 * MIB);
            assert!(rig.device.memory().in_use <= 32 * MIB, "{:?}", rig.device.memory());
            stop.store(true, Ordering::Relaxed);
            gate.open();
        });
        stream.synchronize()?;
    }
    Ok(())
}

fn queue_full_comes_before_the_first_byte_or_not_at_all(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_bytes(MIB))?;
    let ((stream, mut buffer), data) = (idle::<u8>(&rig, 5 * MIB)?, random(5 * MIB));
    stream.no_wait().write(&mut buffer, &data)?;
    stream.synchronize()?;

    let gate = Gate::on_host(&stream)?;
    assert_fails(stream.no_wait().write(&mut buffer, &vec![0; 5 * MIB]), ErrorKind::QueueFull);
    assert_eq!(stream.backlog().staged_bytes, 0);
    gate.open();
    assert_holds(&stream, &buffer, &data);
    Ok(())
}

fn a_chunked_transfer_is_one_command(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_bytes(64 << 10))?;
    let ((stream, buffer), [other]) = (idle::<u8>(&rig, MIB)?, rig.streams());
    in_parallel(4, |index| {
        let (stream, mut buffer) = ([&stream, &other][index / 3], buffer.clone());
        for round in 0..10 {
            stream.write(&mut buffer, &vec![10 * index as u8 + round; MIB])?;
            // Whoever wrote last, it is all theirs.
            let seen = read(stream, &buffer)?;
            assert_same(&seen, &vec![seen[0]; MIB]);
        }
        Ok(())
    });
    Ok(())
}

fn a_download_of_any_size_needs_one_commands_room(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(3).queue_bytes(64 << 10))?;
    let ((stream, mut buffer), data) = (idle::<u8>(&rig, 8 * MIB)?, random(8 * MIB));
    stream.write(&mut buffer, &data)?;
    stream.synchronize()?;
    eventually("the queue is empty", || stream.backlog().commands == 0);
    let gate = Gate::on_host(&stream)?;
    let downloads = [stream.no_wait().download(&buffer)?, stream.no_wait().download(&buffer)?];
    gate.open();
    // The second is not stuck behind the first, which nobody has collected yet.
    for download in downloads.into_iter().rev() {
        assert_same(&download.wait_sync()?, &data);
    }
    Ok(())
}

fn uncollected_downloads_free_their_staging(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_bytes(4 * MIB))?;
    let (stream, buffer) = idle::<u8>(&rig, 2 * MIB)?;
    read(&stream, &buffer)?;
    let (before, mut kept) = (rig.probe.live_bytes(Object::Pinned), Vec::new());
    for _ in 0..32 {
        kept.push(stream.download(&buffer)?);
        drop(stream.download(&buffer)?);
    }
    stream.synchronize()?;
    let grown = rig.probe.live_bytes(Object::Pinned).saturating_sub(before);
    assert!(grown <= 32 * MIB, "128 MiB of downloads pinned {grown} more bytes");
    eventually("the staged bytes are let go", || stream.backlog().staged_bytes == 0);
    Ok(())
}

fn fences_drops_and_shutdown_need_no_room(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(4))?;
    let ((stream, mut buffer), (full, _)) = (idle(&rig, LEN)?, idle::<u8>(&rig, 1)?);
    let _gates = [Gate::on_host(&stream)?, Gate::on_host(&full)?];
    fill_queue(&stream, |stream| rig.step(stream, &mut buffer, 1));
    fill_queue(&full, |stream| stream.host_task(|| Ok(())));
    let fences: Vec<_> = (0..100).map(|_| stream.fence()).collect();
    drop((buffer, stream));

    let room = full.room(0);
    let blocked = thread::spawn(move || full.host_task(|| Ok(())));
    assert_fails(rig.device.shutdown(MOMENT), ErrorKind::Timeout);
    assert_fails(Fence::all(fences).wait_sync(), ErrorKind::Shutdown);
    // Those who were waiting for room are told too.
    assert_fails(blocked.join().unwrap(), ErrorKind::Shutdown);
    assert_fails(block_on(room), ErrorKind::Shutdown);
    Ok(())
}

fn a_device_has_at_most_4096_streams(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let mut streams = (0..4096).map(|_| device.stream()).collect::<Result<Vec<_>>>()?;
    let error = device.stream().map(drop).expect_err("a stream past the limit was made");
    assert_mentions(&error, &["4096"]);
    assert_holds(&streams[4095], &streams[0].upload(&[7u32])?, &[7]);
    streams.pop();
    eventually("a dropped stream makes room for another", || device.stream().is_ok());
    Ok(())
}
