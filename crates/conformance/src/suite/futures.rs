//! Fences and results can be awaited on any executor, and cancelled at any time.

use std::pin::pin;
use std::task;

use streamfence_core::WaitPolicy;

use crate::support::prelude::*;

scenarios![
    polling_never_blocks,
    a_future_yields_only_briefly,
    only_the_latest_waker_is_needed,
    a_waker_may_call_back_into_the_library,
    awaiting_gives_values_and_errors_on_any_thread,
    ten_thousand_awaits_share_one_thread,
    aborted_tasks_give_their_memory_back,
    a_forgotten_download_harms_nothing.alone(),
];

fn polling_never_blocks(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random::<u32>(LEN));
    let buffer = stream.upload(&data)?;
    rig.warm_up(&stream)?;
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let mut download = pin!(stream.download(&buffer)?.into_future());
        let mut fence = pin!(stream.fence().into_future());
        for _ in 0..100 {
            assert!(poll_once(download.as_mut()).is_pending());
            assert!(poll_once(fence.as_mut()).is_pending());
        }
        gate.open();
        block_on(fence)?;
        assert_same(&block_on(download)?, &data);
    }
    Ok(())
}

fn a_future_yields_only_briefly(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().wait_policy(WaitPolicy::Spin))?;
    let [stream] = rig.streams();
    let gate = rig.gate(&stream, Hold::Host)?;
    let mut future = pin!(stream.fence().into_future());
    stop_yielding(future.as_mut());
    gate.open();
    Ok(block_on(future)?)
}

fn only_the_latest_waker_is_needed(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let mut future = pin!(stream.fence().into_future());
        stop_yielding(future.as_mut());
        let (sender, woken) = mpsc::channel();
        for turn in 0..1000 {
            let sender = sender.clone();
            let waker = waker(move || sender.send(turn).unwrap_or_default());
            assert!(future.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
        }
        gate.open();
        assert_eq!(receive(&woken), 999, "replaced wakers pile up");
        assert!(poll_once(future).is_ready(), "woken before it was ready");
    }
    Ok(())
}

fn a_waker_may_call_back_into_the_library(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let (fence, (sender, woken)) = (stream.fence(), mpsc::channel());
        let mut future = pin!(fence.clone().into_future());
        stop_yielding(future.as_mut());
        let stream = stream.clone();
        // An executor that polls its task on the spot does all this.
        let waker = waker(move || {
            let ready = poll_once(pin!(fence.clone().into_future())).is_ready();
            drop(sender.send(stream.zeros::<u32>(LEN).map(|_| (ready, stream.fence()))));
        });
        assert!(future.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
        gate.open();
        let (ready, later) = receive(&woken)?;
        assert!(ready, "woken before it was ready");
        later.wait_sync()?;
    }
    Ok(())
}

fn awaiting_gives_values_and_errors_on_any_thread(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(3).build()?;
    let tasks = rig.streams::<8>().map(|stream| {
        let rig = rig.clone();
        runtime.spawn(async move {
            let data = random(LEN);
            let mut buffer = stream.upload(&data)?;
            for key in 0..50 {
                rig.step(&stream, &mut buffer, key)?;
                stream.fence().await?;
            }
            assert_same(&stream.download(&buffer)?.await?, &stepped(&data, 0..50));
            fail_stream(&stream, "awaited")?;
            assert_caused_by(stream.download(&buffer)?.await, "awaited");
            assert_caused_by(stream.fence().await, "awaited");
            Outcome::Ok(())
        })
    });
    tasks.into_iter().try_for_each(|task| runtime.block_on(task).unwrap())
}

fn ten_thousand_awaits_share_one_thread(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(20_000))?;
    let [stream] = rig.streams();
    let counter = stream.zeros::<u32>(1 + 20_000)?;
    for hold in Hold::both() {
        let (gate, threads) = (rig.gate(&stream, hold)?, thread_count()?);
        block_on(async {
            let mut tasks = Vec::new();
            for entry in 0..10_000 {
                rig.append(&stream, &counter, entry)?;
                tasks.push(tokio::spawn(stream.fence().into_future()));
            }
            let timer = tokio::spawn(async move {
                tokio::time::sleep(MOMENT).await;
                let threads = thread_count();
                gate.open();
                threads
            });
            for task in tasks {
                task.await.unwrap()?;
            }
            let grown = timer.await.unwrap()?.saturating_sub(threads);
            assert!(grown < 50, "the awaits took {grown} threads");
            Outcome::Ok(())
        })?;
    }
    assert_holds(&stream, &counter.slice(..1)?, &[20_000]);
    Ok(())
}

fn aborted_tasks_give_their_memory_back(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let log = stream.zeros::<u32>(1 + 1000)?;
    let baseline = rig.device.memory().in_use;
    let gate = Gate::on_host(&stream)?;
    block_on(async {
        let (sender, started) = mpsc::channel();
        let spawn = |entry| {
            let (rig, stream, log, sender) =
                (rig.clone(), stream.clone(), log.clone(), sender.clone());
            tokio::spawn(async move {
                let buffer = stream.upload(&[entry; LEN])?;
                rig.append(&stream, &log, entry)?;
                let download = stream.download(&buffer)?;
                sender.send(()).unwrap();
                download.await
            })
        };
        let (tasks, mut waiting): (Vec<_>, _) = ((0..1000).map(spawn).collect(), 0);
        while waiting < tasks.len() {
            tokio::task::yield_now().await;
            waiting += started.try_iter().count();
        }
        for task in tasks {
            task.abort();
            assert!(task.await.is_err_and(|error| error.is_cancelled()));
        }
    });
    gate.open();
    // Cancelling a wait cancels no work.
    assert_holds(&stream, &log.slice(..1)?, &[1000]);
    eventually("memory is back at its baseline", || rig.device.memory().in_use == baseline);
    Ok(())
}

fn a_forgotten_download_harms_nothing(cx: &Context) -> Outcome {
    // Unwatched, since a forgotten handle may keep its server for ever.
    let stream = streamfence_core::Device::new(cx.backend()?, Config::default())?.stream()?;
    let gate = Gate::on_host(&stream)?;
    for _ in 0..20 {
        std::mem::forget(stream.download(&stream.upload(&random::<u32>(LEN))?)?);
    }
    // These would land on any host memory that the downloads had let go of.
    let bystanders = vec![vec![7u32; LEN]; 100];
    let data = random::<u32>(LEN);
    let buffer = stream.upload(&data)?;
    gate.open();
    assert_holds(&stream, &buffer, &data);
    assert_same(&bystanders.concat(), &[7; 100 * LEN]);
    Ok(())
}
