//! One stream: submitters and waiters against a server that is about to park.

use loom::future::block_on;

use super::mock::Pace;
use super::rig::*;
use crate::{ErrorKind, Fence};

#[test]
fn a_submission_is_not_lost_as_the_server_parks() {
    explore_device(3, Pace::Eager, as_is, |device, mock| {
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        for value in [1, 2] {
            stream.fill(&mut buffer, value)?;
            stream.synchronize()?;
            assert_eq!(peek(mock, &buffer), [value]);
        }
        finish()
    });
}

#[test]
fn each_waiter_wakes_after_its_own_work() {
    explore_device(2, Pace::Lazy, as_is, |device, mock| {
        let stream = device.stream()?;
        let (mut ours, mut theirs) = (byte(&stream)?, byte(&stream)?);
        let (shared, seen) = (stream.clone(), mock.clone());
        let other = spawn(move || {
            shared.fill(&mut theirs, 2)?;
            block_on(shared.fence().into_future()).map(|()| peek(&seen, &theirs))
        });
        stream.fill(&mut ours, 1)?;
        stream.synchronize()?;
        assert_eq!(peek(mock, &ours), [1]);
        assert_eq!(other.join().unwrap()?, [2]);
        finish()
    });
}

#[test]
fn the_watcher_wakes_a_parked_stream() {
    explore_device(2, Pace::Lazy, as_is, |device, mock| {
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        allow_helpers(2);
        stream.fill(&mut buffer, 1)?;
        let first = stream.fence();
        stream.fill(&mut buffer, 2)?;
        stream.synchronize()?;
        assert!(first.is_complete()?);
        assert_eq!(peek(mock, &buffer), [2]);
        finish()
    });
}

#[test]
fn a_signal_releases_a_stream_that_is_parking_on_it() {
    explore_device(2, Pace::Eager, as_is, |device, mock| {
        let stream = device.stream()?;
        let (mut buffer, (signal, gate)) = (byte(&stream)?, Fence::manual());
        gate.wait_async(&stream)?;
        stream.fill(&mut buffer, 1)?;
        let fence = stream.fence();
        assert_eq!(peek(mock, &buffer), [0]);
        signal.complete();
        fence.wait_sync()?;
        assert_eq!(peek(mock, &buffer), [1]);
        finish()
    });
}

#[test]
fn a_failure_is_not_missed_by_a_fence_on_a_drained_stream() {
    explore_device(3, Pace::Eager, as_is, |device, _| {
        let stream = device.stream()?;
        allow_helpers(1);
        stream.host_task(|| Err("on purpose".into()))?;
        assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Task);
        finish()
    });
}

/// The server skips a fence that nobody holds, and the stream shares its last one.
#[test]
fn a_dropped_fence_that_is_handed_out_again_resolves() {
    explore_device(3, Pace::Lazy, as_is, |device, mock| {
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        stream.fill(&mut buffer, 1)?;
        drop(stream.fence());
        stream.fence().wait_sync()?;
        assert_eq!(peek(mock, &buffer), [1]);
        finish()
    });
}
