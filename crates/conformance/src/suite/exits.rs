//! A process may end at any moment, whatever it has queued and wherever it keeps its handles.

use std::any::Any;
use std::cell::RefCell;
use std::process::{self, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::harness::{Errand, setting};
use crate::support::prelude::*;

scenarios![
    processes_exit_with_work_queued.slow(),
    a_process_exits_with_a_kernel_running.slow(),
    an_exit_handler_may_join_a_waiting_thread.slow(),
    an_exit_spares_a_library_while_its_state_is_dropped.slow(),
];

pub(super) const ERRANDS: &[(&str, Errand)] = &[
    ("return with handles kept", return_with_handles_kept),
    ("return during teardown", return_during_teardown),
    ("exit amid submitters", exit_amid_submitters),
    ("exit from a callback", exit_from_a_callback),
    ("return with a kernel running", return_with_a_kernel_running),
    ("join a waiter at exit", join_a_waiter_at_exit),
    ("return while a state is dropped", return_while_a_state_is_dropped),
];

static IN_A_STATIC: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);

thread_local! {
    static IN_A_THREAD_LOCAL: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// Work that is still going when the caller exits.
fn busy(rig: &Rig) -> Result<(Stream, Buffer<u32>)> {
    let stream = rig.device.stream()?;
    let mut buffer = stream.upload(&[1; LEN])?;
    for key in 0..100 {
        rig.step(&stream, &mut buffer, key)?;
        rig.slow_increment(&stream, &mut buffer)?;
    }
    drop(stream.download(&buffer)?);
    stream.fence().on_complete(drop);
    Ok((stream, buffer))
}

fn return_with_handles_kept(cx: &Context) -> Outcome {
    let (one, other) = (cx.open()?, cx.open()?);
    let (stream, buffer) = busy(&one)?;
    let gate = Gate::on_host(&stream)?;
    let download = stream.download(&buffer)?;
    *IN_A_STATIC.lock().unwrap() = Some(Box::new((gate, download, stream, buffer, one)));
    IN_A_THREAD_LOCAL.set(Some(Box::new((busy(&other)?, other))));
    Ok(())
}

fn return_during_teardown(cx: &Context) -> Outcome {
    let (stream, _) = busy(&cx.open()?)?;
    Ok(stream.synchronize()?)
}

fn exit_amid_submitters(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for _ in 0..2 {
        let rig = rig.clone();
        thread::spawn(
            move || while busy(&rig).and_then(|(stream, _)| stream.synchronize()).is_ok() {},
        );
    }
    eventually("work is under way", || rig.device.stats().launches > 0);
    IN_A_THREAD_LOCAL.set(Some(Box::new(rig)));
    process::exit(0)
}

fn exit_from_a_callback(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (stream, _) = busy(&rig)?;
    let _more = busy(&rig)?;
    stream.fence().on_complete(|_| process::exit(0));
    loop {
        thread::park();
    }
}

fn return_with_a_kernel_running(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    *IN_A_STATIC.lock().unwrap() = Some(Box::new(rig.gate(&stream, Hold::Device)?));
    let fence = stream.fence();
    assert_pending(&fence);
    thread::spawn(move || fence.wait_sync());
    IN_A_THREAD_LOCAL.set(Some(Box::new((stream, rig))));
    Ok(())
}

fn join_a_waiter_at_exit(cx: &Context) -> Outcome {
    static WAITER: Mutex<Option<(Gate, thread::JoinHandle<Result<()>>)>> = Mutex::new(None);
    extern "C" fn join() {
        let (gate, waiter) = WAITER.lock().unwrap().take().expect("the waiter should have started");
        gate.open();
        assert_fails(waiter.join().unwrap(), ErrorKind::Shutdown);
    }
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    // Registered before the server's own, so it runs when the server has already stopped.
    assert_eq!(atexit(join), 0);
    let [stream] = cx.open()?.streams();
    let gate = Gate::on_host(&stream)?;
    stream.zeros::<u32>(LEN)?;
    *WAITER.lock().unwrap() = Some((gate, thread::spawn(move || stream.synchronize())));
    Ok(())
}

/// The child's own watchdog explains a hang.
fn run_to_exit(cx: &Context, errand: &str) -> Outcome {
    let output = cx.errand(errand)?.stdin(Stdio::null()).output()?;
    let (status, log) = (output.status, String::from_utf8_lossy(&output.stderr));
    let clean = status.success() && !log.contains("panicked");
    assert!(clean, "a process that was to {errand} ended with {status}:\n{log}");
    Ok(())
}

fn processes_exit_with_work_queued(cx: &Context) -> Outcome {
    // This compiles the kernels for all of them, and keeps the driver awake.
    let _rig = cx.open()?;
    let (count, next) = (setting("STREAMFENCE_CONFORMANCE_EXITS", 200), AtomicU32::new(0));
    let cores = thread::available_parallelism().map_or(1, usize::from);
    in_parallel(cores.clamp(4, 16), |_| {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&number| number < count)
            .try_for_each(|number| run_to_exit(cx, ERRANDS[number as usize % 4].0))
    });
    Ok(())
}

fn a_process_exits_with_a_kernel_running(cx: &Context) -> Outcome {
    let _rig = cx.open()?;
    run_to_exit(cx, ERRANDS[4].0)
}

fn an_exit_handler_may_join_a_waiting_thread(cx: &Context) -> Outcome {
    let _rig = cx.open()?;
    run_to_exit(cx, ERRANDS[5].0)
}

/// The state belongs to a library that starts after the device, and so is torn down before it.
fn return_while_a_state_is_dropped(cx: &Context) -> Outcome {
    static DROPPING: AtomicU32 = AtomicU32::new(0);
    struct State;
    impl Drop for State {
        fn drop(&mut self) {
            DROPPING.store(1, Ordering::SeqCst);
            thread::sleep(Duration::from_millis(100));
            DROPPING.store(0, Ordering::SeqCst);
        }
    }
    extern "C" fn tear_down() {
        if DROPPING.load(Ordering::SeqCst) == 1 {
            process::abort();
        }
    }
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    let start = || if atexit(tear_down) == 0 { Ok(State) } else { Err("no exit handler") };
    let stream = cx.open()?.device.stream()?;
    // SAFETY: the closure touches no buffer.
    unsafe { stream.native((), move |call| Ok(call.state(start).map(drop)?)) }?;
    drop(stream);
    eventually("the state is being dropped", || DROPPING.load(Ordering::SeqCst) == 1);
    Ok(())
}

fn an_exit_spares_a_library_while_its_state_is_dropped(cx: &Context) -> Outcome {
    let output = cx.errand("return while a state is dropped")?.output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(())
}
