//! A stream's own few dropped blocks, for when threads crowd the pool's lock.
//!
//! With eight threads that allocate for every launch, that one lock would set the pace. So a stream
//! that meets it taken opens its shelf, and then reuses its small blocks without the pool. The pool
//! counts them as in use, and closes every shelf before it grows, trims, waits or gives figures.
//!
//! The pool's lock comes before a shelf's.

use std::collections::VecDeque;
use std::sync::Arc;

use super::blocks::BlockId;
use super::storage::Storage;
use super::{Points, Region};
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{Mutex, unique_id};

/// Work on larger buffers is too slow for the lock to matter.
pub(super) const LARGEST: usize = 256 << 10;
const CAPACITY: usize = 16;
/// Keeps the numbers of these buffers apart from the pool's, and from adopted ones.
const SHELVED: u64 = 1 << 58;
const NUMBERS_AT_ONCE: u64 = 1 << 16;

/// A dropped buffer, whose unfinished uses are all on the shelf's stream.
pub(super) struct Item<T> {
    pub(super) block: BlockId,
    pub(super) whole: Region,
    pub(super) uses: Points<T>,
    pub(super) record: Arc<Storage>,
}

pub(crate) struct Shelf<T> {
    pub(super) stream: u64,
    /// Changes under the lock.
    is_open: AtomicBool,
    state: Mutex<State<T>>,
}

struct State<T> {
    items: VecDeque<Item<T>>,
    /// Allocations that the pool has not counted.
    taken: u64,
    last_number: u64,
}

impl<T> Shelf<T> {
    pub(crate) fn new(stream: u64) -> Arc<Self> {
        let state = Mutex::new(State { items: VecDeque::new(), taken: 0, last_number: 0 });
        Arc::new(Self { stream, is_open: AtomicBool::new(false), state })
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Call this under the pool's lock.
    pub(super) fn open(&self) {
        let _state = self.state.lock();
        self.is_open.store(true, Relaxed);
    }

    /// Gives the items, and the count of allocations. Call this under the pool's lock.
    pub(super) fn close(&self) -> (VecDeque<Item<T>>, u64) {
        let mut state = self.state.lock();
        self.is_open.store(false, Relaxed);
        (std::mem::take(&mut state.items), std::mem::take(&mut state.taken))
    }

    /// The newest item of this size, numbered as a new buffer.
    pub(super) fn take(&self, len: usize) -> Option<Item<T>> {
        let mut state = self.state.lock();
        let index = state.items.iter().rposition(|item| item.whole.bytes == len)?;
        let mut item = state.items.remove(index)?;
        if state.last_number.is_multiple_of(NUMBERS_AT_ONCE) {
            state.last_number = unique_id() * NUMBERS_AT_ONCE;
        }
        (state.taken, state.last_number) = (state.taken + 1, state.last_number + 1);
        item.whole.owner = SHELVED | state.last_number;
        Some(item)
    }

    /// Gives what must go to the pool instead: this item, the oldest, or none.
    pub(super) fn put(&self, item: Item<T>) -> Option<Item<T>> {
        let mut state = self.state.lock();
        if !self.is_open() {
            return Some(item);
        }
        state.items.push_back(item);
        (state.items.len() > CAPACITY).then(|| state.items.pop_front()).flatten()
    }
}
