//! What the ranks of one communicator share, and how they find it.

use std::collections::{HashMap, VecDeque};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use streamfence_core::backend::{Exchange, ID_BYTES};
use streamfence_core::{DataType, Error, ErrorKind, Result};

use crate::lock;

static WORLDS: Mutex<Vec<([u8; ID_BYTES], Weak<World>)>> = Mutex::new(Vec::new());

pub(super) struct World {
    pub size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

pub(super) struct State {
    pub seats: Vec<Seat>,
    pub mail: HashMap<Route, VecDeque<Message>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Seat {
    Empty,
    Taken,
    Left,
}

/// Sends are matched apart from the operations in which all ranks take part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Route {
    pub from: usize,
    pub to: usize,
    pub is_send: bool,
}

#[derive(Clone)]
pub(super) struct Message {
    /// What its sender is doing.
    pub label: (Exchange, DataType, usize),
    pub bytes: Arc<Vec<u8>>,
}

/// The process, and a number within it.
pub(super) fn new_id() -> [u8; ID_BYTES] {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mut id = [0; ID_BYTES];
    id[..4].copy_from_slice(&process::id().to_le_bytes());
    id[4..12].copy_from_slice(&NEXT.fetch_add(1, Ordering::Relaxed).to_le_bytes());
    id
}

impl World {
    /// The first rank to ask makes it, with its own size.
    pub fn find(id: &[u8; ID_BYTES], size: usize) -> Result<Arc<Self>> {
        if id[..4] != process::id().to_le_bytes() {
            let message = "the id is from another process, and CPU ranks must share one; run them \
                           as threads, with a device each";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut worlds = lock(&WORLDS);
        worlds.retain(|(_, world)| world.strong_count() > 0);
        let known = worlds.iter().find_map(|(name, world)| world.upgrade().filter(|_| name == id));
        Ok(known.unwrap_or_else(|| {
            let state = State { seats: vec![Seat::Empty; size], mail: HashMap::new() };
            let world = Arc::new(Self { size, state: Mutex::new(state), changed: Condvar::new() });
            worlds.push((*id, Arc::downgrade(&world)));
            world
        }))
    }

    pub fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&lock(&self.state))
    }

    /// Blocks until `step` gives something. Only then may it have changed the state.
    pub fn when<T>(&self, mut step: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut state = lock(&self.state);
        loop {
            if let Some(value) = step(&mut state) {
                self.changed.notify_all();
                return value;
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}
