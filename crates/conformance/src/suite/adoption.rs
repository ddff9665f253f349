//! Streams, events and memory pass between the server and other users of the driver.
//!
//! A second server stands for the other user. Each sees the same memory as a buffer of its own, so
//! only the handles order the two.

use streamfence_core::{DevicePtr, EventHandle, StreamHandle, StreamOptions};

use crate::support::prelude::*;

scenarios![
    adopted_memory_is_a_buffer_and_goes_back_after_its_work,
    adopted_memory_outlasts_work_that_a_shutdown_gave_up,
    giving_memory_back_leaves_the_marks_of_its_next_adoption,
    refused_adoptions_name_the_cause_and_release_at_once,
    an_adopted_stream_runs_our_work_among_its_owners,
    our_streams_wait_natively_for_foreign_work,
    a_foreign_stream_waits_for_our_fence,
    a_failed_fence_gives_a_foreign_stream_its_error,
    handles_wait_for_the_issue_and_not_for_the_work,
    a_shared_event_is_not_recorded_again,
    a_stream_outlasts_the_events_that_it_recorded,
    a_fence_on_a_shared_stream_does_not_wait_for_later_foreign_work,
    declared_foreign_work_orders_its_buffers_and_fences,
    giving_memory_back_leaves_the_marks_of_other_buffers_on_it,
    a_cast_shares_the_memory_and_the_order_of_its_buffer,
];

fn pair(cx: &Context) -> Outcome<(Rig, Rig)> {
    let (ours, theirs) = (cx.open()?, cx.open()?);
    if !ours.device.info().capabilities.interop {
        return skip("the back end has no streams or events of a driver's");
    }
    for rig in [&ours, &theirs] {
        rig.warm_up(&rig.device.stream()?)?;
    }
    Ok((ours, theirs))
}

/// A callback that holds `owner`, and the receiver that hears of its call.
fn release<T: Send>(owner: T) -> (impl FnOnce() + Send + use<T>, mpsc::Receiver<()>) {
    let (sender, receiver) = mpsc::channel();
    (move || drop((sender.send(()), owner)), receiver)
}

fn view(rig: &Rig, of: &Buffer<u32>) -> Result<(Buffer<u32>, mpsc::Receiver<()>)> {
    let (callback, released) = release(of.clone());
    // SAFETY: the callback keeps the memory, and each test orders the two servers' uses.
    Ok((unsafe { rig.device.adopt_buffer(of.address(), of.len(), callback) }?, released))
}

/// Data that is on the device already, and its start.
fn settled(stream: &Stream) -> Result<(Buffer<u32>, Vec<u32>)> {
    let start = random(LEN);
    let data = stream.upload(&start)?;
    stream.synchronize().map(|()| (data, start))
}

fn adopted_memory_is_a_buffer_and_goes_back_after_its_work(cx: &Context) -> Outcome {
    let (ours, theirs) = (cx.open()?, cx.open()?);
    let ([first, second], [owner]) = (ours.streams(), theirs.streams());
    for hold in Hold::both() {
        let (data, start) = settled(&owner)?;
        let (mut adopted, released) = view(&ours, &data)?;
        assert_eq!(ours.device.memory().in_use, 0);
        let gate = ours.gate(&first, hold)?;
        ours.step(&first, &mut adopted, 1)?;
        ours.step(&second, &mut adopted.slice(..)?, 2)?;
        drop(adopted);
        assert!(released.recv_timeout(MOMENT).is_err(), "released with work in flight");
        gate.open();
        receive(&released);
        assert_holds(&owner, &data, &stepped(&start, [1, 2]));
    }
    Ok(())
}

fn adopted_memory_outlasts_work_that_a_shutdown_gave_up(cx: &Context) -> Outcome {
    let (ours, theirs) = (cx.open()?, cx.open()?);
    let ([stream], [owner]) = (ours.streams(), theirs.streams());
    let (mut adopted, released) = view(&ours, &settled(&owner)?.0)?;
    let gate = ours.gate(&stream, Hold::Device)?;
    ours.step(&stream, &mut adopted, 1)?;
    stream.fence().issued().wait_sync()?;
    drop(adopted);
    assert_fails(ours.device.shutdown(MOMENT), ErrorKind::Timeout);
    assert!(released.recv_timeout(MOMENT).is_err(), "released with work in flight");
    gate.open();
    receive(&released);
    Ok(())
}

fn giving_memory_back_leaves_the_marks_of_its_next_adoption(cx: &Context) -> Outcome {
    let (ours, theirs) = (cx.open()?, cx.open()?);
    let ([writer, reader], [owner]) = (ours.streams(), theirs.streams());
    let data = settled(&owner)?.0;
    let ((earlier, released), (mut later, _)) = (view(&ours, &data)?, view(&ours, &data)?);
    fail_stream(&writer, "no input")?;
    // A launch carries its buffers in another form than a transfer does.
    ours.step(&writer, &mut later, 1)?;
    assert_caused_by(writer.synchronize(), "no input");
    drop(earlier);
    receive(&released);
    assert_caused_by(read(&reader, &later), "no input");
    Ok(())
}

fn refused_adoptions_name_the_cause_and_release_at_once(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for address in [0, 0x1002, u64::MAX - 3] {
        let (callback, released) = release(());
        // SAFETY: the call is refused before it uses the address.
        let refused =
            unsafe { rig.device.adopt_buffer::<[u8; 4]>(DevicePtr(address), 2, callback) };
        assert_mentions(&assert_fails(refused, ErrorKind::InvalidArgument), &["aligned to 4"]);
        receive(&released);
    }
    if !rig.device.info().capabilities.interop {
        let (callback, released) = release(());
        // SAFETY: the call is refused before it uses the handle.
        let refused = unsafe { rig.device.adopt_event(EventHandle(0), callback) };
        assert_fails(refused, ErrorKind::Unsupported);
        assert_fails(rig.device.stream()?.handle(), ErrorKind::Unsupported);
        receive(&released);
    }
    Ok(())
}

fn an_adopted_stream_runs_our_work_among_its_owners(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let [owner] = theirs.streams();
    let (mut data, start) = settled(&owner)?;
    let (mut adopted, _) = view(&ours, &data)?;
    let gate = theirs.gate(&owner, Hold::Device)?;
    theirs.step(&owner, &mut data, 1)?;
    let ((callback, released), raw) = (release(owner.clone()), owner.handle()?);
    // SAFETY: the callback keeps the stream.
    let guest = unsafe { ours.device.adopt_stream(raw, StreamOptions::default(), callback) }?;
    (2..50).try_for_each(|key| ours.step(&guest, &mut adopted, key))?;
    assert_eq!(guest.handle()?, raw);
    theirs.step(&owner, &mut data, 50)?;
    drop(guest);
    assert!(released.recv_timeout(MOMENT).is_err(), "released with work in flight");
    gate.open();
    receive(&released);
    assert_holds(&owner, &data, &stepped(&start, 1..=50));
    Ok(())
}

fn our_streams_wait_natively_for_foreign_work(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let ([stream], [owner]) = (ours.streams(), theirs.streams());
    for by_event in [true, false] {
        let (mut data, start) = settled(&owner)?;
        let (mut adopted, _) = view(&ours, &data)?;
        let gate = theirs.gate(&owner, Hold::Device)?;
        theirs.step(&owner, &mut data, 1)?;
        let event = owner.fence().event(&theirs.device)?.expect("the work is held");
        let (raw, (callback, released)) = (event.handle(), release(event));
        // SAFETY: the callback keeps the event, and the stream outlives the call.
        let fence = unsafe {
            match by_event {
                true => ours.device.adopt_event(raw, callback)?,
                false => ours.device.fence_behind(owner.handle()?).inspect(|_| callback())?,
            }
        };
        fence.wait_async(&stream)?;
        ours.step(&stream, &mut adopted, 2)?;
        stream.fence().issued().wait_sync()?;
        assert_pending(&Fence::any([fence.clone(), stream.fence()]));
        gate.open();
        assert_holds(&stream, &adopted, &stepped(&start, [1, 2]));
        assert!(fence.is_complete()?);
        receive(&released);
    }
    Ok(())
}

fn a_foreign_stream_waits_for_our_fence(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let ([stream], [foreign]) = (ours.streams(), theirs.streams());
    let (mut data, start) = settled(&stream)?;
    let (mut exposed, _) = view(&theirs, &data)?;
    let gate = ours.gate(&stream, Hold::Device)?;
    ours.step(&stream, &mut data, 1)?;
    // SAFETY: the stream outlives the call.
    unsafe { stream.fence().wait_foreign(&ours.device, foreign.handle()?) }?;
    theirs.step(&foreign, &mut exposed, 2)?;
    assert_pending(&foreign.fence());
    gate.open();
    assert_holds(&foreign, &exposed, &stepped(&start, [1, 2]));
    stream.synchronize()?;
    assert!(stream.fence().event(&ours.device)?.is_none());
    Ok(())
}

fn a_failed_fence_gives_a_foreign_stream_its_error(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let ([stream], [foreign]) = (ours.streams(), theirs.streams());
    fail_stream(&stream, "no result")?;
    // SAFETY: the stream outlives the call.
    let waited = unsafe { stream.fence().wait_foreign(&ours.device, foreign.handle()?) };
    assert_caused_by(waited, "no result");
    assert_caused_by(stream.handle(), "no result");
    assert_caused_by(stream.fence().event(&ours.device), "no result");
    Ok(())
}

fn handles_wait_for_the_issue_and_not_for_the_work(cx: &Context) -> Outcome {
    // Closing the other device would wait for the gate kernel, and keep its opener out.
    let (rig, _other) = pair(cx)?;
    let [stream] = rig.streams();
    let on_host = rig.gate(&stream, Hold::Host)?;
    let on_device = rig.queue_gate(&stream)?;
    assert_pending(&stream.fence().issued());
    thread::scope(|scope| {
        let asking = scope.spawn(|| stream.handle());
        thread::sleep(MOMENT);
        assert!(!asking.is_finished(), "a handle was given before the work was issued");
        on_host.open();
        asking.join().expect("no panic").map(|raw| assert_ne!(raw, StreamHandle(0)))
    })?;
    assert_pending(&stream.fence());
    on_device.open();
    Ok(stream.synchronize()?)
}

/// Their stream on our stream's handle.
fn guest_on(theirs: &Rig, stream: &Stream) -> Result<Stream> {
    let (raw, (callback, _)) = (stream.handle()?, release(stream.clone()));
    // SAFETY: the callback keeps the stream.
    unsafe { theirs.device.adopt_stream(raw, StreamOptions::default(), callback) }
}

fn a_fence_on_a_shared_stream_does_not_wait_for_later_foreign_work(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let [owner] = ours.streams();
    let guest = guest_on(&theirs, &owner)?;
    for (rig, stream, other, others) in
        [(&ours, &owner, &theirs, &guest), (&theirs, &guest, &ours, &owner)]
    {
        // With many fences in flight, the last gets an event that cannot be slept on. Once it is
        // alone, the server would like to record a better one.
        let (mut data, _) = settled(stream)?;
        let burst = rig.gate(stream, Hold::Device)?;
        let fences: Result<Vec<_>> =
            (0..10).map(|key| rig.step(stream, &mut data, key).map(|()| stream.fence())).collect();
        let early = rig.queue_gate(stream)?;
        let fence = stream.fence();
        stream.handle()?;
        let late = other.queue_gate(others)?;
        others.handle()?;
        burst.open();
        Fence::all(fences?).wait_sync()?;
        assert_pending(&fence);
        early.open();
        fence.wait_sync()?;
        late.open();
        others.synchronize()?;
    }
    Ok(())
}

fn declared_foreign_work_orders_its_buffers_and_fences(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let [stream, other] = ours.streams();
    let guest = guest_on(&theirs, &stream)?;
    let (mut data, start) = settled(&stream)?;
    let (mut exposed, _) = view(&theirs, &data)?;

    let gate = ours.gate(&other, Hold::Device)?;
    ours.step(&other, &mut data, 1)?;
    stream.declare((&mut data,))?;
    stream.handle()?;
    theirs.step(&guest, &mut exposed, 2)?;
    assert_pending(&guest.fence());
    gate.open();

    let gate = theirs.gate(&guest, Hold::Device)?;
    theirs.step(&guest, &mut exposed, 3)?;
    guest.handle()?;
    stream.declare((&mut data,))?;
    ours.step(&other, &mut data, 4)?;
    assert_pending(&Fence::any([stream.fence(), other.fence()]));
    gate.open();
    assert_holds(&other, &data, &stepped(&start, 1..=4));

    fail_stream(&stream, "no matter")?;
    assert_caused_by(stream.synchronize(), "no matter");
    let gate = theirs.gate(&guest, Hold::Device)?;
    stream.declare((&data,))?;
    assert_pending(&stream.fence());
    gate.open();
    Ok(())
}

fn giving_memory_back_leaves_the_marks_of_other_buffers_on_it(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, reader] = rig.streams();
    let (mut data, _) = settled(&stream)?;
    let (alias, released) = view(&rig, &data)?;
    fail_stream(&stream, "never written")?;
    rig.step(&stream, &mut data, 1)?;
    assert_caused_by(stream.synchronize(), "never written");
    drop(alias);
    receive(&released);
    assert_caused_by(read(&reader, &data), "never written");
    Ok(())
}

fn a_cast_shares_the_memory_and_the_order_of_its_buffer(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [writer, reader] = rig.streams();
    let (mut data, start) = settled(&writer)?;
    let bytes = data.cast::<u8>()?;
    let gate = rig.gate(&writer, Hold::Host)?;
    rig.step(&writer, &mut data, 1)?;
    let tail = reader.download(&bytes.slice(8..)?.cast::<u32>()?)?.map(|words| words[0]);
    assert_pending(&tail.fence());
    gate.open();
    assert_eq!(tail.wait_sync()?, stepped(&start, [1])[2]);
    for ragged in [0..6, 2..10] {
        let refused = bytes.slice(ragged)?.cast::<[u8; 4]>();
        assert_mentions(&assert_fails(refused, ErrorKind::InvalidArgument), &["aligned to 4"]);
    }
    assert_fails(bytes.cast::<()>(), ErrorKind::InvalidArgument);
    Ok(())
}

fn a_stream_outlasts_the_events_that_it_recorded(cx: &Context) -> Outcome {
    // Closing the other device would wait for the gate kernel, and keep its opener out.
    let (rig, _other) = pair(cx)?;
    eventually("the warm-up's stream is gone", || rig.probe.live(Object::Stream) == 0);
    let [stream] = rig.streams();
    let (gate, done) = (rig.gate(&stream, Hold::Device)?, stream.fence());
    let event = done.event(&rig.device)?.expect("the work is held");
    gate.open();
    done.wait_sync()?;
    drop((stream, done));
    thread::sleep(MOMENT);
    assert_eq!(rig.probe.live(Object::Stream), 1);
    drop(event);
    eventually("the stream is destroyed", || rig.probe.live(Object::Stream) == 0);
    Ok(())
}

fn a_shared_event_is_not_recorded_again(cx: &Context) -> Outcome {
    let (ours, theirs) = pair(cx)?;
    let [stream] = ours.streams();
    let gate = ours.gate(&stream, Hold::Device)?;
    let event = stream.fence().event(&ours.device)?.expect("the work is not done");
    gate.open();
    stream.synchronize()?;
    let _later = ours.gate(&stream, Hold::Device)?;
    stream.fence().issued().wait_sync()?;
    // SAFETY: the callback keeps the event.
    let adopted = unsafe { theirs.device.adopt_event(event.handle(), move || drop(event))? };
    Ok(adopted.wait_timeout(patience())?)
}
