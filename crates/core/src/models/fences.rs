//! Each way to listen to a fence, against its resolution.

use std::sync::{Arc, Mutex};

use loom::future::block_on;

use super::rig::{explore, spawn};
use crate::{ErrorKind, Fence, Result};

fn cause(outcome: Result<()>) -> String {
    outcome.unwrap_err().to_string()
}

#[test]
fn every_sleeper_wakes_with_the_outcome() {
    explore(4, || {
        let (signal, fence) = Fence::manual();
        let waiters = [fence.clone(), fence].map(|fence| spawn(move || fence.wait_sync()));
        drop(signal);
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Abandoned);
        }
        Ok(())
    });
}

#[test]
fn a_waker_is_woken_while_another_withdraws() {
    explore(4, || {
        let (signal, fence) = Fence::manual();
        let mut cancelled = Box::pin(fence.clone().into_future());
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(cancelled.as_mut().poll(&mut context).is_pending());
        spawn(move || drop(cancelled));
        spawn(move || signal.complete());
        block_on(fence.into_future())
    });
}

#[test]
fn a_callback_runs_once_with_the_outcome() {
    explore(4, || {
        let (signal, fence) = Fence::manual();
        let resolver = spawn(move || signal.fail("on purpose"));
        let calls = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&calls);
        fence.on_complete(move |outcome| log.lock().unwrap().push(cause(outcome)));
        drop(fence);
        resolver.join().unwrap();
        assert!(matches!(&calls.lock().unwrap()[..], [only] if only.contains("on purpose")));
        Ok(())
    });
}

#[test]
fn all_waits_for_each_and_gives_the_first_error_in_order() {
    explore(3, || {
        let [(first, a), (second, b)] = [(); 2].map(|()| Fence::manual());
        spawn(move || first.fail("first"));
        spawn(move || second.fail("second"));
        assert!(cause(Fence::all([a.clone(), b.clone()]).wait_sync()).contains("first"));
        assert!(a.is_resolved() && b.is_resolved());
        Ok(())
    });
}

#[test]
fn any_keeps_the_outcome_of_one_resolved_member() {
    explore(3, || {
        let [(good, a), (bad, b)] = [(); 2].map(|()| Fence::manual());
        let resolvers = [spawn(move || good.complete()), spawn(move || bad.fail("on purpose"))];
        let any = Fence::any([a.clone(), b.clone()]);
        let passed = any.wait_sync().is_ok();
        assert!(if passed { a } else { b }.is_resolved());
        resolvers.into_iter().for_each(|resolver| resolver.join().unwrap());
        assert_eq!(any.wait_sync().is_ok(), passed);
        Ok(())
    });
}

#[test]
fn dropping_a_group_spares_the_others_on_its_member() {
    explore(4, || {
        let (signal, member) = Fence::manual();
        let dropped = Fence::all([Fence::any([member.clone()])]);
        spawn(move || drop(dropped));
        spawn(move || signal.complete());
        Fence::all([member]).wait_sync()
    });
}
