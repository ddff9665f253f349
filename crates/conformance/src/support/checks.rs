//! Assertions, and small ways to provoke what they assert.

use std::fmt::Debug;
use std::panic::Location;
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use streamfence_core::{Buffer, Error, ErrorKind, Fence, Result, Stream};

use crate::harness::{Outcome, skip, watchdog};

/// How long something that must not happen is given to happen. More would only catch more.
pub(crate) const MOMENT: Duration = Duration::from_millis(15);

/// How long something that must happen may take.
pub(crate) fn patience() -> Duration {
    watchdog() / 2
}

#[track_caller]
pub(crate) fn assert_same<T: Pod + Debug>(actual: &[T], expected: &[T]) {
    assert_eq!(actual.len(), expected.len(), "wrong length");
    if bytemuck::cast_slice::<T, u8>(actual) != bytemuck::cast_slice::<T, u8>(expected) {
        let differs =
            |&i: &usize| bytemuck::bytes_of(&actual[i]) != bytemuck::bytes_of(&expected[i]);
        let mut wrong = (0..actual.len()).filter(differs);
        let first = wrong.next().unwrap_or_default();
        let (count, last) = wrong.fold((1, first), |(count, _), i| (count + 1, i));
        let (len, got, wanted) = (actual.len(), actual[first], expected[first]);
        panic!(
            "{count} of {len} elements are wrong, in {first}..={last}: {got:x?} is not {wanted:x?}"
        );
    }
}

/// Downloads the buffer and compares it.
#[track_caller]
pub(crate) fn assert_holds<T>(stream: &Stream, buffer: &Buffer<T>, expected: &[T])
where
    T: Pod + Debug + Send + Sync,
{
    assert_same(&read(stream, buffer).expect("the buffer should be readable"), expected);
}

#[track_caller]
pub(crate) fn read<T: Pod + Send + Sync>(stream: &Stream, buffer: &Buffer<T>) -> Result<Vec<T>> {
    stream.download(buffer)?.wait_sync()
}

#[track_caller]
pub(crate) fn assert_pending(fence: &Fence) {
    match fence.wait_timeout(MOMENT) {
        Err(error) if error.kind() == ErrorKind::Timeout => {}
        outcome => panic!("a fence resolved while its work was held, with {outcome:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind) -> Error {
    let Err(error) = result else { panic!("expected {kind:?}, but it succeeded") };
    assert_eq!(error.kind(), kind, "the wrong kind of error: {error}");
    error
}

/// The message must hold one of the spellings. Commas between digits do not count.
#[track_caller]
pub(crate) fn assert_mentions(error: &Error, spellings: &[&str]) {
    let message = error.message().replace(',', "");
    let found = spellings.iter().any(|spelling| message.contains(spelling));
    assert!(found, "the error should mention one of {spellings:?}: {error:?}");
}

/// The result must be the failure that [`fail_stream`] or a signal gave with this text.
#[track_caller]
pub(crate) fn assert_caused_by<T>(result: Result<T>, cause: &str) {
    assert_mentions(&assert_fails(result, ErrorKind::Task), &[cause]);
}

/// Submits work that will fail.
#[track_caller]
pub(crate) fn fail_stream(stream: &Stream, cause: &'static str) -> Result<()> {
    stream.host_task(move || Err(cause.into()))
}

/// The place of a submission that is written on the same line as this call.
#[track_caller]
pub(crate) fn place_of<T>(submission: Result<T>) -> &'static Location<'static> {
    submission.map(drop).expect("the call itself should succeed");
    Location::caller()
}

#[track_caller]
pub(crate) fn assert_names(error: &Error, operation: &str, place: &Location<'_>) {
    let named = error.operation().is_some_and(|name| name.contains(operation));
    assert!(named, "the error should name `{operation}`: {error:?}");
    let line = error.location().map(|location| (location.file(), location.line()));
    assert_eq!(line, Some((place.file(), place.line())), "the wrong line in {error:?}");
}

/// For a state that no event announces.
#[track_caller]
pub(crate) fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + patience();
    while !condition() {
        assert!(Instant::now() < deadline, "gave up after {:?}: expected that {what}", patience());
        thread::sleep(Duration::from_millis(1));
    }
}

/// The watchdog covers the wait, since it shows every thread's stack.
#[track_caller]
pub(crate) fn receive<T>(receiver: &mpsc::Receiver<T>) -> T {
    receiver.recv().expect("the closure was dropped without being run")
}

/// The fence's outcome, as its callback sees it.
pub(crate) fn watch(fence: &Fence) -> mpsc::Receiver<Result<()>> {
    let (sender, receiver) = mpsc::channel();
    fence.on_complete(move |outcome| drop(sender.send(outcome)));
    receiver
}

/// Runs a future on single-threaded tokio.
pub(crate) fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    runtime.expect("tokio should start").block_on(future.into_future())
}

pub(crate) fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut task::Context::from_waker(Waker::noop()))
}

struct OnWake<F>(F);

impl<F: Fn() + Send + Sync + 'static> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

pub(crate) fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(OnWake(on_wake)).into()
}

/// Polls a future that is held until it stops asking to be polled again.
pub(crate) fn stop_yielding(mut future: Pin<&mut impl Future>) {
    let (sender, woken) = mpsc::channel();
    let waker = waker(move || sender.send(()).unwrap_or_default());
    eventually("the future stops yielding", || {
        assert!(future.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
        woken.try_recv().is_err()
    });
}

/// Runs `work` with each number below `threads`, all at once.
pub(crate) fn in_parallel(threads: usize, work: impl Fn(usize) -> Outcome + Sync) {
    let start = std::sync::Barrier::new(threads);
    thread::scope(|scope| {
        for index in 0..threads {
            let (start, work) = (&start, &work);
            scope.spawn(move || {
                start.wait();
                work(index).expect("a thread met the error above");
            });
        }
    });
}

pub(crate) fn thread_count() -> Outcome<usize> {
    match std::fs::read_dir("/proc/self/task") {
        Ok(tasks) => Ok(tasks.count()),
        Err(_) => skip("counting threads needs Linux's /proc"),
    }
}
