//! Each calling thread has a stream of its own, which ends with the thread or with the device.

use std::cell::RefCell;

use crate::support::prelude::*;

scenarios![
    threads_that_crowd_the_pool_let_the_device_end,
    a_thread_has_one_stream_on_each_device,
    threads_that_come_and_go_finish_their_work_and_leak_nothing,
    a_handle_keeps_the_stream_of_a_thread_that_has_ended,
    an_idle_thread_does_not_keep_a_dropped_device,
    destructors_of_thread_locals_find_their_threads_stream,
    copies_between_devices_leave_no_streams_behind,
    a_thread_gets_no_stream_after_a_shutdown,
];

fn on_new_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join().expect("no panic"))
}

fn a_thread_has_one_stream_on_each_device(cx: &Context) -> Outcome {
    let (rig, other) = (cx.open()?, cx.open()?);
    let gate = Gate::on_host(&rig.device.thread_stream()?)?;
    let behind_the_gate = rig.device.thread_stream()?.fence();
    for stream in [other.device.thread_stream()?, on_new_thread(|| rig.device.thread_stream())?] {
        assert_holds(&stream, &stream.upload(&[7u32])?, &[7]);
    }
    assert_pending(&behind_the_gate);
    gate.open();
    fail_stream(&rig.device.thread_stream()?, "stays failed")?;
    assert_caused_by(rig.device.thread_stream()?.synchronize(), "stays failed");
    Ok(())
}

fn threads_that_come_and_go_finish_their_work_and_leak_nothing(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let stream = rig.device.thread_stream()?;
    let start = random(LEN);
    let mut data = stream.upload(&start)?;
    for key in 0..200 {
        on_new_thread(|| rig.step(&rig.device.thread_stream()?, &mut data, key))?;
    }
    assert_holds(&stream, &data, &stepped(&start, 0..200));
    eventually("only this thread's stream is left", || rig.probe.live(Object::Stream) == 1);
    Ok(())
}

fn a_handle_keeps_the_stream_of_a_thread_that_has_ended(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let stream = on_new_thread(|| rig.device.thread_stream())?;
    assert_holds(&stream, &stream.upload(&[7u32])?, &[7]);
    drop(stream);
    eventually("the stream is destroyed", || rig.probe.live(Object::Stream) == 0);
    Ok(())
}

fn an_idle_thread_does_not_keep_a_dropped_device(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (probe, stream) = (rig.probe.clone(), rig.device.thread_stream()?);
    let gate = Gate::on_host(&stream)?;
    drop(rig);
    let result = stream.download(&stream.upload(&[7u32])?)?;
    drop(stream);
    gate.open();
    assert_eq!(result.wait_sync()?, [7]);
    assert!(probe.wait_until_dropped(patience()), "this thread keeps the server alive");
    Ok(())
}

fn destructors_of_thread_locals_find_their_threads_stream(cx: &Context) -> Outcome {
    struct Late(Rig, mpsc::Sender<Result<Fence>>);
    impl Drop for Late {
        fn drop(&mut self) {
            let fence = self.0.device.thread_stream().map(|stream| stream.fence());
            self.1.send(fence).expect("the test is listening");
        }
    }
    thread_local! {
        static BEFORE: RefCell<Option<Late>> = const { RefCell::new(None) };
        static AFTER: RefCell<Option<Late>> = const { RefCell::new(None) };
    }
    let rig = cx.open()?;
    let (sender, fences) = mpsc::channel();
    let late = || Some(Late(rig.clone(), sender.clone()));
    let gate = on_new_thread(|| {
        BEFORE.set(late());
        let gate = Gate::on_host(&rig.device.thread_stream()?);
        AFTER.set(late());
        gate
    })?;
    let both = [receive(&fences)?, receive(&fences)?];
    both.iter().for_each(assert_pending);
    gate.open();
    Fence::all(both).wait_sync()?;

    // The destructor's call is the thread's first.
    on_new_thread(|| {
        BEFORE.set(late());
        Ok(())
    })?;
    receive(&fences)?.wait_sync()?;
    eventually("the streams are destroyed", || rig.probe.live(Object::Stream) == 0);
    Ok(())
}

fn a_thread_gets_no_stream_after_a_shutdown(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    rig.device.thread_stream()?;
    rig.device.shutdown(patience())?;
    assert_fails(rig.device.thread_stream(), ErrorKind::Shutdown);
    assert_fails(on_new_thread(|| rig.device.thread_stream()), ErrorKind::Shutdown);
    Ok(())
}

fn copies_between_devices_leave_no_streams_behind(cx: &Context) -> Outcome {
    let (rig, other) = (cx.open()?, cx.open()?);
    let [source] = other.streams();
    let from = source.upload(&[7u32])?;
    let mut to = rig.device.thread_stream()?.zeros(1)?;
    on_new_thread(|| (0..10).try_for_each(|_| rig.device.thread_stream()?.copy(&mut to, &from)))?;
    assert_holds(&rig.device.thread_stream()?, &to, &[7]);
    eventually("only the source's stream is left", || other.probe.live(Object::Stream) == 1);
    Ok(())
}

/// The check is the one that ends every scenario. Asking for the pool's figures would hide a leak.
fn threads_that_crowd_the_pool_let_the_device_end(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    in_parallel(4, |_| {
        let stream = rig.device.thread_stream()?;
        Ok((0..50_000).try_for_each(|_| stream.alloc::<u32>(LEN).map(drop))?)
    });
    drop(rig);
    cx.settle();
    Ok(())
}
