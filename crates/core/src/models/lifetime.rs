//! The ways in which a server ends, against each other and against its users.

use std::time::Duration;

use super::mock::Pace;
use super::rig::*;
use crate::{Config, ErrorKind, Fence, Result};

fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

#[test]
fn the_last_drop_finishes_the_work() {
    explore_device(2, Pace::Lazy, as_is, |device, mock| {
        allow_helpers(2);
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        stream.fill(&mut buffer, 1)?;
        let fence = stream.fence();
        drop((buffer, stream, device));
        fence.wait_sync()?;
        assert_eq!(mock.state().issued, ["fill"]);
        Ok(())
    });
}

#[test]
fn a_shutdown_drains_a_stream_that_is_being_dropped() {
    explore_device(2, Pace::Lazy, as_is, |device, mock| {
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        allow_helpers(1);
        stream.fill(&mut buffer, 1)?;
        spawn(move || drop(stream));
        device.shutdown(Duration::MAX)?;
        assert_eq!(peek(mock, &buffer), [1]);
        Ok(())
    });
}

#[test]
fn work_is_refused_or_done_at_a_shutdown() {
    explore_device(2, Pace::Eager, as_is, |device, mock| {
        let stream = device.stream()?;
        let buffer = byte(&stream)?;
        let mut written = buffer.clone();
        let submitter = spawn(move || kind(stream.fill(&mut written, 1)));
        device.shutdown(Duration::MAX)?;
        let at_the_end = peek(mock, &buffer)[0];
        let outcome = (submitter.join().unwrap(), at_the_end);
        assert!(matches!(outcome, (None, 1) | (Some(ErrorKind::Shutdown), 0)), "{outcome:?}");
        finish()
    });
}

#[test]
fn a_fence_made_during_an_abort_fails() {
    explore_device(2, Pace::Lazy, as_is, |device, _| {
        let stream = device.stream()?;
        let (mut buffer, (_signal, never)) = (byte(&stream)?, Fence::manual());
        stream.fill(&mut buffer, 1)?;
        never.wait_async(&stream)?;
        let waiter = spawn(move || stream.synchronize());
        assert_eq!(kind(device.shutdown(Duration::ZERO)), Some(ErrorKind::Timeout));
        assert_eq!(kind(waiter.join().unwrap()), Some(ErrorKind::Shutdown));
        finish()
    });
}

#[test]
fn an_abort_turns_a_blocked_submitter_away() {
    let one_command = |config: Config| config.queue_commands(1);
    explore_device(2, Pace::Eager, one_command, |device, _| {
        let stream = device.stream()?;
        let (mut buffer, (_signal, never)) = (byte(&stream)?, Fence::manual());
        never.wait_async(&stream)?;
        let submitter = spawn(move || stream.fill(&mut buffer, 1));
        assert_eq!(kind(device.shutdown(Duration::ZERO)), Some(ErrorKind::Timeout));
        assert_eq!(kind(submitter.join().unwrap()), Some(ErrorKind::Shutdown));
        finish()
    });
}
