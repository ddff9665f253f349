//! Noticing that an event has completed while its stream's thread sleeps.
//!
//! A helper thread asleep on the event costs nothing and wakes at once. Where the event is not of
//! that kind, or too many sleep already, one helper polls, less and less often.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Lane;
use crate::backend::EventKind;
use crate::helpers;
use crate::native::Event;
use crate::process::Visit;
use crate::sync::{Condvar, Mutex};

const MAX_SLEEPERS: usize = 64;
/// Polling adds at most this share to a wait, within the bounds below.
const POLL_SHARE: u32 = 16;
const SHORTEST_POLL: Duration = Duration::from_micros(50);
const LONGEST_POLL: Duration = Duration::from_millis(4);

#[derive(Default)]
pub(super) struct Watch {
    state: Mutex<State>,
    added: Condvar,
}

#[derive(Default)]
struct State {
    sleepers: usize,
    is_polling: bool,
    /// Not yet seen by the poller.
    added: Vec<Watched>,
}

struct Watched {
    event: Arc<Event>,
    lane: Arc<Lane>,
}

impl Watched {
    /// Nudges the lane if the event is complete or the device lost, or else gives itself back.
    fn check(self) -> Option<Self> {
        let _visit = Visit::begin()?;
        if matches!(self.event.is_complete(), Ok(false)) {
            return Some(self);
        }
        // The stream reuses an event only if nobody else has it.
        drop(self.event);
        self.lane.nudge();
        None
    }
}

impl Watch {
    pub(super) fn nudge_after(self: &Arc<Self>, event: Arc<Event>, lane: Arc<Lane>) {
        let (watch, watched) = (Arc::clone(self), Watched { event, lane });
        let mut state = self.state.lock();
        if watched.event.kind != EventKind::Sleepable || state.sleepers == MAX_SLEEPERS {
            drop(state);
            return watch.poll(watched);
        }
        state.sleepers += 1;
        drop(state);
        helpers::spawn(move || {
            // The query below has the last word, also if this fails.
            let _ = watched.event.sleep();
            let unfinished = watched.check();
            watch.state.lock().sleepers -= 1;
            if let Some(watched) = unfinished {
                watch.poll(watched);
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
            helpers::spawn(move || self.poll_until_none_is_left());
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
