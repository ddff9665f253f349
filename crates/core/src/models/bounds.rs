//! Submitters that wait for room, against the room coming back.

use loom::future::block_on;

use super::mock::Pace;
use super::rig::*;
use crate::memory::Budget;
use crate::{Config, ErrorKind, Fence};

fn one_command(config: Config) -> Config {
    config.queue_commands(1)
}

#[test]
fn a_blocked_submitter_gets_the_room() {
    explore_device(3, Pace::Eager, one_command, |device, mock| {
        let stream = device.stream()?;
        let mut buffer = byte(&stream)?;
        for value in 1..=3 {
            stream.fill(&mut buffer, value)?;
            assert!(mock.state().issued.len() + 1 >= value.into(), "the bound was passed");
        }
        finish()?;
        stream.synchronize()?;
        assert_eq!(peek(mock, &buffer), [3]);
        Ok(())
    });
}

/// Nothing reaches the device, so no event wakes the server for a second look.
#[test]
fn a_blocked_submitter_gets_the_room_of_skipped_work() {
    explore_device(3, Pace::Eager, one_command, |device, _| {
        let stream = device.stream()?;
        let (mut buffer, (_, abandoned)) = (byte(&stream)?, Fence::manual());
        abandoned.wait_async(&stream)?;
        stream.fill(&mut buffer, 1)?;
        finish()?;
        assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::Abandoned);
        Ok(())
    });
}

#[test]
fn awaited_room_is_there() {
    explore_device(3, Pace::Eager, one_command, |device, _| {
        let stream = device.stream()?.no_wait();
        let mut buffer = byte(&stream)?;
        stream.fill(&mut buffer, 1)?;
        block_on(stream.room(0))?;
        stream.fill(&mut buffer, 2)?;
        finish()
    });
}

#[test]
fn a_budget_serves_everyone_within_its_limit() {
    explore(3, || {
        let budget = Budget::new(3);
        let held = budget.acquire(2, true)?;
        let takers = [3, 1].map(|bytes| {
            let budget = budget.clone();
            spawn(move || budget.acquire(bytes, true).map(|_permit| budget.used()))
        });
        drop(held);
        for taker in takers {
            assert!(taker.join().unwrap()? <= 3);
        }
        assert_eq!(budget.used(), 0);
        Ok(())
    });
}

#[test]
fn one_release_serves_all_who_fit() {
    explore(3, || {
        let budget = Budget::new(2);
        let held = budget.acquire(2, true)?;
        let takers = [budget.clone(), budget.clone()].map(|b| spawn(move || b.acquire(1, true)));
        drop(held);
        let _permits = takers.map(|taker| taker.join().unwrap());
        assert_eq!(budget.used(), 2);
        Ok(())
    });
}

#[test]
fn closing_a_budget_turns_a_waiter_away() {
    explore(4, || {
        let budget = Budget::new(1);
        let (_held, closer) = (budget.acquire(1, true)?, budget.clone());
        spawn(move || closer.close(&crate::server::no_handles()));
        assert_eq!(budget.acquire(1, true).err().map(|e| e.kind()), Some(ErrorKind::Shutdown));
        Ok(())
    });
}

#[test]
fn an_upload_over_the_bound_arrives_in_chunks() {
    let one_byte = |config: Config| config.queue_bytes(1);
    explore_device(2, Pace::Lazy, one_byte, |device, mock| {
        let stream = device.stream()?;
        let buffer = stream.upload(&[1u8, 2])?;
        stream.synchronize()?;
        assert_eq!(peek(mock, &buffer), [1, 2]);
        assert_eq!(stream.backlog().staged_bytes, 0);
        finish()
    });
}
