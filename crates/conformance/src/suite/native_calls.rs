//! A native call takes part in ordering, failure and graphs like a kernel.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use streamfence_core::{BoxError, NativeCall, StreamOptions};

use crate::support::prelude::*;

scenarios![
    native_calls_are_ordered_with_kernels_and_other_streams,
    a_failed_native_call_fails_its_stream_and_spoils_its_output,
    a_blocked_native_call_delays_neither_other_streams_nor_earlier_fences,
    each_stream_keeps_one_state_until_it_ends,
    a_graph_repeats_its_native_calls_on_its_present_buffers,
    only_buffers_of_the_device_can_be_declared,
    a_shutdown_keeps_the_stream_until_a_native_call_returns,
    a_call_after_a_pause_reads_no_file,
];

/// Steps the call's first buffer through a second server, which stands for another library.
fn library_step(library: &Rig, call: &NativeCall<'_>, key: u32) -> Result<(), BoxError> {
    // SAFETY: the stream and the buffer stay valid until the work that is queued here is done.
    let (stream, mut data) = unsafe {
        let stream = match call.stream() {
            Some(raw) => library.device.adopt_stream(raw, StreamOptions::default(), || ())?,
            None => library.device.stream()?,
        };
        (stream, library.device.adopt_buffer(call.buffers()[0], LEN, || ())?)
    };
    library.step(&stream, &mut data, key)?;
    // The second server must have let go of the stream before the first can destroy it.
    Ok(stream.synchronize()?)
}

#[track_caller]
fn native_step(library: &Rig, stream: &Stream, data: &mut Buffer<u32>, key: u32) -> Result<()> {
    let library = library.clone();
    // SAFETY: the step stays within the buffer, on the call's stream.
    unsafe { stream.native((data,), move |call| library_step(&library, call, key)) }
}

fn native_calls_are_ordered_with_kernels_and_other_streams(cx: &Context) -> Outcome {
    let (rig, library) = (cx.open()?, cx.open()?);
    let [first, second] = rig.streams();
    rig.warm_up(&first)?;
    for hold in Hold::both() {
        let start = random(LEN);
        let mut data = first.upload(&start)?;
        let gate = rig.gate(&first, hold)?;
        rig.step(&first, &mut data, 1)?;
        native_step(&library, &second, &mut data, 2)?;
        rig.step(&second, &mut data, 3)?;
        native_step(&library, &second, &mut data, 4)?;
        rig.step(&first, &mut data, 5)?;
        assert_pending(&second.fence());
        gate.open();
        assert_holds(&first, &data, &stepped(&start, 1..=5));
    }
    Ok(())
}

fn a_failed_native_call_fails_its_stream_and_spoils_its_output(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for panics in [false, true] {
        let [stream, reader] = rig.streams();
        let (input, output) = (stream.upload(&[7u32])?, stream.zeros::<u32>(1)?);
        let fail = move |_: &mut NativeCall<'_>| match panics {
            true => panic!("refused {ON_PURPOSE}"),
            false => Err("refused".into()),
        };
        // SAFETY: neither closure touches anything.
        let place = unsafe {
            let place = place_of(stream.native((&input, output.overwrite()), fail));
            stream.native((), |_| unreachable!("the stream has failed"))?;
            place
        };
        assert_names(&assert_fails(stream.synchronize(), ErrorKind::Task), "native", place);
        assert_holds(&reader, &input, &[7]);
        assert_caused_by(read(&reader, &output), "refused");
    }
    Ok(())
}

/// Submits a native call that blocks until the signal. The receiver hears when it has begun.
fn block_in_call(stream: &Stream) -> Result<(streamfence_core::Signal, mpsc::Receiver<()>)> {
    let ((signal, fence), (begun, has_begun)) = (Fence::manual(), mpsc::channel());
    // SAFETY: the closure touches nothing.
    unsafe { stream.native((), move |_| Ok(begun.send(()).map(|()| fence.wait_sync())??)) }?;
    Ok((signal, has_begun))
}

fn a_blocked_native_call_delays_neither_other_streams_nor_earlier_fences(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().threads(1))?;
    let [stream, other] = rig.streams();
    let mut counter = stream.zeros(1)?;
    rig.increment_after(&stream, &mut counter, Duration::from_millis(20))?;
    let earlier = stream.fence();
    let (signal, has_begun) = block_in_call(&stream)?;
    receive(&has_begun);
    earlier.wait_sync()?;
    assert_holds(&other, &counter, &[1]);
    assert_pending(&stream.fence());
    signal.complete();
    Ok(stream.synchronize()?)
}

fn each_stream_keeps_one_state_until_it_ends(cx: &Context) -> Outcome {
    struct Tally(u32, mpsc::Sender<u32>);
    impl Drop for Tally {
        fn drop(&mut self) {
            self.1.send(self.0).expect("the test is listening");
        }
    }
    let rig = cx.open()?;
    let (sender, dropped) = mpsc::channel();
    let streams = rig.streams::<2>();
    for index in [0, 1, 1, 0, 1] {
        let sender = sender.clone();
        let count = move |call: &mut NativeCall<'_>| {
            assert!(call.state(|| Err::<u8, _>("not made")).is_err());
            call.state(|| Ok::<_, Error>(Tally(0, sender.clone())))?.0 += 1;
            Ok(())
        };
        // SAFETY: the closure touches nothing.
        unsafe { streams[index].native((), count) }?;
    }
    streams.iter().try_for_each(Stream::synchronize)?;
    assert!(dropped.try_recv().is_err(), "a state went before its stream");
    for (stream, calls) in streams.into_iter().zip([2, 3]) {
        drop(stream);
        assert_eq!(receive(&dropped), calls);
    }
    Ok(())
}

fn a_graph_repeats_its_native_calls_on_its_present_buffers(cx: &Context) -> Outcome {
    let (rig, library) = (cx.open()?, cx.open()?);
    let [stream] = rig.streams();
    let start = random(LEN);
    let (mut old, new) = (stream.upload(&start)?, stream.upload(&start)?);
    let calls = Arc::new(AtomicUsize::new(0));
    let mut graph = rig.record(|branch| {
        rig.step(branch, &mut old, 1)?;
        native_step(&library, branch, &mut old, 2)?;
        rig.step(branch, &mut old, 3)?;
        let calls = Arc::clone(&calls);
        let fourth_fails = move |_: &mut NativeCall<'_>| match calls.fetch_add(1, SeqCst) {
            3 => Err("worn out".into()),
            _ => Ok(()),
        };
        // SAFETY: the closure touches nothing.
        unsafe { branch.native((), fourth_fails) }
    })?;
    graph.upload(&stream)?.wait_sync()?;
    assert_eq!(calls.load(SeqCst), 0);
    (0..2).try_for_each(|_| graph.launch(&stream).map(drop))?;
    // SAFETY: the new buffer is like the old.
    unsafe { graph.replace_buffer(&old, &new) }?;
    graph.launch(&stream)?;
    assert_holds(&stream, &old, &stepped(&start, [1, 2, 3, 1, 2, 3]));
    assert_holds(&stream, &new, &stepped(&start, 1..=3));
    assert_caused_by(graph.launch(&stream)?.wait_sync(), "worn out");
    assert_caused_by(read(&rig.device.stream()?, &new), "worn out");
    Ok(())
}

fn only_buffers_of_the_device_can_be_declared(cx: &Context) -> Outcome {
    let (rig, other) = (cx.open()?, cx.open()?);
    let [stream] = rig.streams();
    let foreign = other.device.stream()?.zeros::<u32>(1)?;
    // SAFETY: the closures touch nothing.
    let (value, buffer) =
        unsafe { (stream.native((1u32,), |_| Ok(())), stream.native((&foreign,), |_| Ok(()))) };
    assert_mentions(&assert_fails(value, ErrorKind::InvalidArgument), &["only buffers"]);
    assert_mentions(&assert_fails(buffer, ErrorKind::InvalidArgument), &["another device"]);
    Ok(stream.synchronize()?)
}

fn a_shutdown_keeps_the_stream_until_a_native_call_returns(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let (signal, has_begun) = block_in_call(&stream)?;
    let fence = stream.fence();
    receive(&has_begun);
    let waits = rig.probe.calls(Call::SynchronizeStream);
    assert_fails(rig.device.shutdown(MOMENT), ErrorKind::Timeout);
    assert_fails(fence.wait_sync(), ErrorKind::Shutdown);
    thread::sleep(MOMENT);
    assert_eq!(rig.probe.live(Object::Stream), 1);
    // The call may yet queue work, so the wait for the device has to come after it.
    assert_eq!(rig.probe.calls(Call::SynchronizeStream), waits);
    signal.complete();
    eventually("the stream is destroyed", || rig.probe.live(Object::Stream) == 0);
    assert!(rig.probe.calls(Call::SynchronizeStream) > waits);
    Ok(())
}

/// Counting the cores, to choose how long to spin, would read the cgroup's files.
fn a_call_after_a_pause_reads_no_file(cx: &Context) -> Outcome {
    fn reads_so_far() -> Option<u64> {
        let figures = std::fs::read_to_string("/proc/thread-self/io").ok()?;
        figures.lines().find_map(|line| line.strip_prefix("syscr: "))?.parse().ok()
    }
    let Some(own_reads) = reads_so_far().zip(reads_so_far()).map(|(first, then)| then - first)
    else {
        return skip("the system does not count a thread's reads");
    };
    let (rig, (sender, counts)) = (cx.open()?, mpsc::channel());
    let ([stream], mut earlier) = (rig.streams(), HashMap::new());
    // Other tests' jobs share the helpers, and may read between two calls.
    eventually("a thread reads nothing between two calls", || {
        let sender = sender.clone();
        let count = move |_: &mut NativeCall<'_>| {
            Ok(sender.send((thread::current().id(), reads_so_far().ok_or("no count")?))?)
        };
        // SAFETY: the closure touches nothing.
        unsafe { stream.native((), count) }.expect("a call should be accepted");
        let (thread, reads) = receive(&counts);
        thread::sleep(Duration::from_millis(2));
        earlier.insert(thread, reads).is_some_and(|before| reads - before <= own_reads)
    });
    Ok(stream.synchronize()?)
}
