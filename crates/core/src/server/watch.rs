//! Noticing that an event has completed while its stream's thread sleeps.
//!
//! A helper thread asleep on the event costs nothing and wakes at once. Where the event is not of
//! that kind, one helper polls, less and less often.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::backend::EventKind;
use crate::helpers::Crew;
use crate::native::Event;
use crate::process::Visit;
use crate::sync::{Condvar, Mutex};

/// CUDA blocks the caller once 56 sleepable events are queued on one of its hardware channels, and
/// any streams may share a channel.
const MAX_ALARMS: usize = 40;
/// Polling adds at most this share to a wait, within the bounds below.
const POLL_SHARE: u32 = 16;
const SHORTEST_POLL: Duration = Duration::from_micros(50);
const LONGEST_POLL: Duration = Duration::from_millis(4);

#[derive(Default)]
pub(crate) struct Watch {
    alarms: AtomicUsize,
    state: Mutex<State>,
    added: Condvar,
}

/// The right to have one sleepable event in flight.
pub(super) struct Alarm(Arc<Watch>);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.alarms.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
struct State {
    is_polling: bool,
    /// Not yet seen by the poller.
    added: Vec<Watched>,
}

struct Watched {
    event: Arc<Event>,
    waker: Waker,
}

impl Watched {
    /// Wakes its waker if the event is complete or the device lost, or else gives itself back.
    fn check(self) -> Option<Self> {
        if Visit::begin().is_some_and(|_visit| matches!(self.event.is_complete(), Ok(false))) {
            return Some(self);
        }
        // The stream reuses an event only if nobody else has it.
        drop(self.event);
        self.waker.wake();
        None
    }
}

impl Watch {
    pub(super) fn alarm(self: &Arc<Self>) -> Option<Alarm> {
        let taken =
            self.alarms.fetch_update(Relaxed, Relaxed, |n| (n < MAX_ALARMS).then_some(n + 1));
        taken.ok().map(|_| Alarm(Arc::clone(self)))
    }

    pub(crate) fn wake_after(self: &Arc<Self>, event: Arc<Event>, waker: Waker) {
        let (watch, watched) = (Arc::clone(self), Watched { event, waker });
        if watched.event.kind != EventKind::Sleepable {
            return watch.poll(watched);
        }
        Crew::Server.spawn(move || {
            // The query has the last word, also if this fails.
            let _ = watched.event.sleep();
            if let Some(unfinished) = watched.check() {
                watch.poll(unfinished);
            }
        });
    }

    fn poll(self: Arc<Self>, watched: Watched) {
        let mut state = self.state.lock();
        state.added.push(watched);
        let is_polling = std::mem::replace(&mut state.is_polling, true);
        drop(state);
        if is_polling {
            self.added.notify_all();
        } else {
            Crew::Server.spawn(move || self.poll_until_none_is_left());
        }
    }

    fn poll_until_none_is_left(&self) {
        let mut open = Vec::new();
        let mut last_added = Instant::now();
        loop {
            let mut state = self.state.lock();
            if state.added.is_empty() {
                if open.is_empty() {
                    state.is_polling = false;
                    return;
                }
                let pause = (last_added.elapsed() / POLL_SHARE).clamp(SHORTEST_POLL, LONGEST_POLL);
                state = self.added.wait(state, Some(pause));
            }
            if !state.added.is_empty() {
                open.append(&mut state.added);
                last_added = Instant::now();
            }
            drop(state);
            open = open.into_iter().filter_map(Watched::check).collect();
        }
    }
}
