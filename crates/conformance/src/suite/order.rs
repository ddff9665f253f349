//! A stream runs its work in submission order, and a fence covers exactly the work before it.

use std::sync::Mutex;

use crate::support::prelude::*;

scenarios![
    launches_run_in_submission_order,
    every_kind_of_work_keeps_its_place,
    threads_that_take_turns_on_a_stream_keep_their_turns,
    threads_that_race_on_a_stream_each_keep_their_order,
    a_fence_waits_for_a_running_kernel,
    a_fence_never_waits_for_later_work,
    a_fence_inside_a_backlog_never_waits_for_later_work,
    work_starts_without_a_flush,
    a_fence_resolves_with_nobody_waiting,
];

fn launches_run_in_submission_order(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().batching(false))?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&data)?;
    (0..2000).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    assert_holds(&stream, &buffer, &stepped(&data, 0..2000));
    Ok(())
}

fn every_kind_of_work_keeps_its_place(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], mut model) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&model)?;
    let (mut rng, mut snapshots) = (fastrand::Rng::with_seed(1), Vec::new());
    for key in 0..2000 {
        let (low, high) = (rng.usize(..40), rng.usize(50..90));
        let mut part = buffer.slice(low..low + 10)?;
        match rng.u8(..10) {
            0 => {
                stream.fill(&mut part, key)?;
                model[low..low + 10].fill(key);
            }
            1 => {
                model[low..low + 10].copy_from_slice(&random(10));
                stream.write(&mut part, &model[low..low + 10])?;
            }
            2 => {
                stream.copy(&mut buffer.slice(high..high + 10)?, &part)?;
                model.copy_within(low..low + 10, high);
            }
            3 => snapshots.push((stream.download(&buffer)?, model.clone())),
            4 => stream.host_task(|| Ok(()))?,
            _ => {
                rig.step(&stream, &mut buffer, key)?;
                model = stepped(&model, [key]);
            }
        }
    }
    for (download, expected) in snapshots {
        assert_same(&download.wait_sync()?, &expected);
    }
    Ok(())
}

fn threads_that_take_turns_on_a_stream_keep_their_turns(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let (buffer, turn) = (stream.upload(&data)?, Mutex::new(0));
    in_parallel(4, |_| {
        let (stream, mut buffer) = (stream.clone(), buffer.clone());
        for _ in 0..500 {
            let mut key = turn.lock().unwrap();
            rig.step(&stream, &mut buffer, *key)?;
            *key += 1;
            drop(key);
            thread::yield_now();
        }
        Ok(())
    });
    assert_holds(&stream, &buffer, &stepped(&data, 0..2000));
    Ok(())
}

fn threads_that_race_on_a_stream_each_keep_their_order(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(64))?;
    let [stream] = rig.streams();
    let log = stream.zeros::<u32>(1 + 8 * 500)?;
    in_parallel(8, |thread| {
        Ok((0..500).try_for_each(|i| rig.append(&stream, &log, (thread as u32) << 16 | i))?)
    });
    let log = read(&stream, &log)?;
    assert_eq!(log[0], 8 * 500, "launches were lost");
    for thread in 0..8 {
        let own =
            log[1..].iter().filter(|&entry| entry >> 16 == thread).map(|entry| entry & 0xffff);
        assert_same(&own.collect::<Vec<_>>(), &(0..500).collect::<Vec<_>>());
    }
    Ok(())
}

fn a_fence_waits_for_a_running_kernel(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    // Later rounds get reused events, which must not show their last outcome.
    for _ in 0..4 {
        let gate = rig.gate(&stream, Hold::Device)?;
        let fence = stream.fence();
        assert_pending(&fence);
        assert!(!fence.is_complete()?, "a fence resolved while its work was held");
        gate.open();
        fence.wait_sync()?;
    }
    Ok(())
}

fn a_fence_never_waits_for_later_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    for hold in Hold::both() {
        rig.step(&stream, &mut buffer, 1)?;
        let fence = stream.fence();
        let _gate = rig.gate(&stream, hold)?;
        fence.wait_sync()?;
        assert_pending(&stream.fence());
    }
    Ok(())
}

fn a_fence_inside_a_backlog_never_waits_for_later_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    for before in [1, 5, 64, 200] {
        let backlog = Gate::on_host(&stream)?;
        (0..before).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
        let fence = stream.fence();
        let gate = rig.queue_gate(&stream)?;
        (0..100).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
        backlog.open();
        fence.wait_sync()?;
        gate.open();
        stream.synchronize()?;
    }
    Ok(())
}

fn work_starts_without_a_flush(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    for before in [0, 1, 2, 7, 129] {
        // Long enough for the server to park.
        thread::sleep(MOMENT);
        (0..before).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
        rig.queue_gate(&stream)?.wait_until_reached()?;
    }
    Ok(())
}

fn a_fence_resolves_with_nobody_waiting(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let gate = rig.gate(&stream, Hold::Device)?;
    let fence = stream.fence();
    let (sender, ran) = mpsc::channel();
    stream.host_task(move || Ok(sender.send(())?))?;
    gate.open();
    receive(&ran);
    assert!(fence.is_complete()?, "later work has run, so the first look must find it complete");
    Ok(())
}
