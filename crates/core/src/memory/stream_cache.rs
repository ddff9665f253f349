//! A stream's own few dropped blocks, which it reuses without the pool.
//!
//! With eight threads that allocate for every launch, that one lock would set the pace. So a stream
//! that meets it taken opens its cache. So does a stream whose blocks rest, since filing each of
//! those in the pool would take as long as the stream's launches.
//!
//! The pool counts the blocks as in use, and closes every cache before it grows, trims, waits or
//! gives figures.
//!
//! The pool's lock comes before a cache's.

use std::any::Any;
use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::blocks::{BlockId, Caller};
use super::{Points, Region};
use crate::util::sync::atomic::AtomicBool;
use crate::util::sync::atomic::Ordering::Relaxed;
use crate::util::sync::{Mutex, unique_id};

/// Work on larger buffers is too slow for the lock to matter.
pub(crate) const LARGEST_CACHED: usize = 256 << 10;
const CAPACITY: usize = 16;
/// The same where blocks rest: one for each command of a batch.
const RESTING_CAPACITY: usize = 128;
pub(super) const CACHE_BYTES: usize = CAPACITY * LARGEST_CACHED;
/// Keeps the numbers of these buffers apart from the pool's, and from adopted ones.
const CACHED: u64 = 1 << 58;
const NUMBERS_AT_ONCE: u64 = 1 << 16;

/// What a buffer's handles share. The pool keeps it for the next buffer, and never looks inside.
pub(crate) type Record = Arc<dyn Any + Send + Sync>;

/// A dropped buffer, whose unfinished uses are all on the cache's stream.
pub(crate) struct Item<T> {
    pub(crate) block: BlockId,
    pub(crate) whole: Region,
    pub(crate) caller: Caller,
    pub(crate) uses: Points<T>,
    pub(crate) record: Record,
}

pub(crate) struct StreamCache<T> {
    pub(crate) stream: u64,
    /// Both change under the lock.
    is_open: AtomicBool,
    rests: AtomicBool,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// The oldest comes first.
    items: VecDeque<Item<T>>,
    bytes: usize,
    /// Allocations that the pool has not counted.
    taken: u64,
    last_number: u64,
}

impl<T> Item<T> {
    /// The pool will go on naming the line that allocated it first, so that must be the same.
    fn suits(&self, len: usize, caller: Caller) -> bool {
        self.whole.bytes == len && ptr::eq(self.caller, caller)
    }
}

impl<T> State<T> {
    fn remove(&mut self, index: usize) -> Option<Item<T>> {
        self.items.remove(index).inspect(|item| self.bytes -= item.whole.bytes)
    }

    /// Gives an item, numbered as a new buffer.
    fn take(&mut self, index: usize) -> Option<Item<T>> {
        let mut item = self.remove(index)?;
        if self.last_number.is_multiple_of(NUMBERS_AT_ONCE) {
            self.last_number = unique_id() * NUMBERS_AT_ONCE;
        }
        (self.taken, self.last_number) = (self.taken + 1, self.last_number + 1);
        item.whole.owner = CACHED | self.last_number;
        Some(item)
    }
}

impl<T> StreamCache<T> {
    pub(crate) fn new(stream: u64) -> Arc<Self> {
        let state =
            Mutex::new(State { items: VecDeque::new(), bytes: 0, taken: 0, last_number: 0 });
        Arc::new(Self { stream, is_open: false.into(), rests: false.into(), state })
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Whether it was last opened for resting blocks.
    pub(crate) fn rests(&self) -> bool {
        self.rests.load(Relaxed)
    }

    /// Call this under the pool's lock.
    pub(crate) fn open(&self, rests: bool) {
        let _state = self.state.lock();
        self.rests.store(rests, Relaxed);
        self.is_open.store(true, Relaxed);
    }

    /// Gives the items, and the count of allocations. Call this under the pool's lock.
    pub(crate) fn close(&self) -> (VecDeque<Item<T>>, u64) {
        let mut state = self.state.lock();
        self.is_open.store(false, Relaxed);
        state.bytes = 0;
        (std::mem::take(&mut state.items), std::mem::take(&mut state.taken))
    }

    /// The newest item that suits.
    pub(crate) fn take(&self, len: usize, caller: Caller) -> Option<Item<T>> {
        let mut state = self.state.lock();
        let index = state.items.iter().rposition(|item| item.suits(len, caller))?;
        state.take(index)
    }

    /// The oldest item that suits, unless a command after `latest` has used it.
    pub(super) fn take_rested(&self, len: usize, caller: Caller, latest: u64) -> Option<Item<T>> {
        let mut state = self.state.lock();
        let index = state.items.iter().position(|item| item.suits(len, caller))?;
        let has_rested = state.items[index].uses.iter().all(|point| point.number <= latest);
        has_rested.then(|| state.take(index))?
    }

    /// Gives what must go to the pool: this item if the cache is closed, or the oldest if it is full.
    pub(crate) fn put(&self, item: Item<T>) -> SmallVec<[Item<T>; 1]> {
        let (mut state, mut left) = (self.state.lock(), SmallVec::new());
        if !self.is_open() {
            return SmallVec::from_buf([item]);
        }
        state.bytes += item.whole.bytes;
        state.items.push_back(item);
        let capacity = if self.rests() { RESTING_CAPACITY } else { CAPACITY };
        while state.items.len() > capacity || state.bytes > CACHE_BYTES {
            left.extend(state.remove(0));
        }
        left
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use std::collections::BTreeSet;
    use std::panic::Location;

    use super::*;
    use crate::backend::DevicePtr;
    use crate::memory::ADOPTED;
    use crate::memory::uses::tests::Clock;

    fn item(address: u64, bytes: usize, caller: Caller) -> Item<Clock> {
        let whole = Region { address: DevicePtr(address), bytes, owner: 1 };
        let (block, uses) = Default::default();
        Item { block, whole, caller, uses, record: Arc::new(()) }
    }

    fn address(item: Option<Item<Clock>>) -> Option<u64> {
        item.map(|item| item.whole.address.0)
    }

    #[test]
    fn only_an_open_cache_keeps_items_and_only_the_latest_sixteen() {
        let cache = StreamCache::new(1);
        let put = |at| address(cache.put(item(at, 256, Location::caller())).pop());
        assert_eq!(put(7), Some(7));
        cache.open(false);
        (0..20).for_each(|at| assert_eq!(put(at), at.checked_sub(16)));
        assert!(cache.close().0.iter().map(|item| item.whole.address.0).eq(4..20));
        assert_eq!(put(7), Some(7));
    }

    #[test]
    fn a_request_gets_the_newest_item_of_its_size_and_line() {
        let (cache, here, there) = (StreamCache::new(1), Location::caller(), Location::caller());
        cache.open(false);
        for (at, bytes, caller) in [(1, 256, here), (2, 256, here), (3, 512, here), (4, 256, there)]
        {
            cache.put(item(at, bytes, caller));
        }
        assert_eq!([(); 3].map(|()| address(cache.take(256, here))), [Some(2), Some(1), None]);
        assert_eq!([cache.close().1, cache.close().1], [2, 0]);
    }

    #[test]
    fn where_blocks_rest_a_request_gets_the_oldest_item_once_that_has_rested() {
        let (cache, clock, caller) =
            (StreamCache::new(1), Clock::reordering(1), Location::caller());
        cache.open(true);
        for (at, bytes) in [(1, 512), (2, 256), (3, 256)] {
            cache.put(Item { uses: Points::of(&clock, at), ..item(at, bytes, caller) });
        }
        let taken = [1, 9, 3, 9].map(|latest| address(cache.take_rested(256, caller, latest)));
        assert_eq!(taken, [None, Some(2), Some(3), None]);
    }

    #[test]
    fn where_blocks_rest_it_keeps_the_latest_128_and_at_most_4_mib() {
        let cache = StreamCache::new(1);
        let put = |at, bytes| address(cache.put(item(at, bytes, Location::caller())).pop());
        for (bytes, kept) in [(256, 128), (128 << 10, 32), (128 << 10, 32)] {
            cache.close();
            cache.open(true);
            (0..200).for_each(|at| assert_eq!(put(at, bytes), at.checked_sub(kept)));
        }
        let left = cache.put(item(7, 256 << 10, Location::caller()));
        assert!(left.iter().map(|item| item.whole.address.0).eq([168, 169]));
    }

    #[test]
    fn no_buffer_has_the_number_of_another() {
        let (caches, caller) = ([1, 2].map(StreamCache::new), Location::caller());
        caches.iter().for_each(|cache| cache.open(false));
        let mut seen = BTreeSet::new();
        for round in 0..10 {
            for cache in &caches {
                cache.put(item(0, 256, caller));
                let owner = cache.take(256, caller).unwrap().whole.owner;
                // The pool counts its own from 1.
                assert!(seen.insert(owner) && (1 << 50..ADOPTED).contains(&owner));
                if round == 3 {
                    // On to the end of the numbers that it drew.
                    cache.state.lock().last_number |= NUMBERS_AT_ONCE - 2;
                }
            }
        }
    }
}
