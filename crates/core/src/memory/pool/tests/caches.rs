//! The pool's side of the streams' caches.

use super::*;
use crate::backend::DevicePtr;
use crate::memory::{Item, Region};

fn offer_in_a_crowd(pool: &Tested, cache: &Arc<StreamCache<Clock>>) {
    let mut state = pool.lock();
    state.is_crowded = true;
    state.offer(cache);
}

#[test]
fn a_crowd_opens_one_cache_and_none_while_an_allocation_waits() {
    let (pool, [first, second]) = (Pool::new(Fake::default(), MIB), [1, 2].map(StreamCache::new));
    pool.lock().offer(&first);
    assert!(!first.is_open());
    offer_in_a_crowd(&pool, &first);
    offer_in_a_crowd(&pool, &first);
    pool.lock().offer(&second);
    assert!(first.is_open() && !second.is_open() && Arc::strong_count(&first) == 2);

    give(&pool, take(&pool, MIB, 1).unwrap(), Points::of(&Clock::new(1), 1));
    pool.prospects(MIB).unwrap();
    offer_in_a_crowd(&pool, &second);
    assert!(!first.is_open() && !second.is_open());
}

#[test]
fn a_stream_closes_only_its_own_cache() {
    let (pool, caches) = (unlimited(), [1, 2].map(StreamCache::new));
    caches.iter().for_each(|cache| offer_in_a_crowd(&pool, cache));
    pool.lock().close_caches(Some(2));
    assert_eq!(caches.map(|cache| cache.is_open()), [true, false]);
}

#[test]
fn the_figures_count_what_a_cache_served_and_not_what_it_keeps() {
    let (pool, cache, caller) = (unlimited(), StreamCache::new(1), Location::caller());
    take(&pool, 256, 1).unwrap();
    let earlier = pool.lock().serial();
    let (block, bytes) = take(&pool, 512, 1).unwrap();
    let whole = Region { address: DevicePtr(256), bytes, owner: pool.lock().serial() };
    assert_ne!(whole.owner, earlier);
    offer_in_a_crowd(&pool, &cache);
    let uses = Points::of(&Clock::new(1), 1);
    cache.put(Item { block, whole, caller, uses, record: Arc::new(()) });
    for _ in 0..3 {
        cache.put(cache.take(bytes, caller).unwrap());
    }
    let MemoryStats { in_use, pending, buffers, allocations, .. } = pool.stats();
    assert_eq!((in_use, pending, buffers, allocations), (256, 512, 1, 5));
}

#[test]
fn the_quick_way_takes_a_free_block_and_never_grows_the_pool() {
    let pool = unlimited();
    let quickly = || pool.allocate_quickly(MIB, 1, Location::caller(), |taken, _| taken.id);
    assert!(quickly().is_none());
    assert_eq!(segments(&pool), []);
    leave_free(&pool, &[MIB]);
    assert!(quickly().is_some());
    assert_eq!(pool.upstream.calls.get(), 1);
}

fn offer_rest(pool: &Tested, stream: u64) -> Arc<StreamCache<Clock>> {
    let cache = StreamCache::new(stream);
    pool.offer_rest(&mut pool.lock(), &cache);
    cache
}

#[test]
fn a_cached_block_rests_like_any_other_until_the_stream_starts_afresh() {
    let (pool, clock, caller) = (unlimited(), Clock::reordering(1), Location::caller());
    leave_free(&pool, &[256]);
    let cache = offer_rest(&pool, 1);
    for number in 1..=3 {
        let (block, bytes) = take(&pool, 256, 1).unwrap();
        let whole = Region { address: DevicePtr(number), bytes, owner: 1 };
        let uses = Points::of(&clock, number);
        assert!(cache.put(Item { block, whole, caller, uses, record: Arc::new(()) }).is_empty());
    }
    let take = |last| {
        cache.take_spaced(256, spacing(&clock, last), caller).map(|item| item.whole.address.0)
    };
    assert_eq!([128, 129, 129, 500].map(take), [None, Some(1), None, Some(2)]);

    assert!(pool.allocate_spaced(256, spacing(&clock, 500), caller).is_some() && cache.is_open());
    clock.reach(500);
    assert_eq!(take(500), None);
    assert!(pool.allocate_spaced(256, spacing(&clock, 500), caller).is_some() && !cache.is_open());
}

#[test]
fn caches_take_at_most_half_the_room_for_resting_and_give_it_up_when_it_is_needed() {
    for (limit, opened) in [(127 * MIB, 0), (128 * MIB, 1), (usize::MAX, 4)] {
        let pool = Pool::new(Fake::default(), limit);
        let open = || (1..9).filter(|&stream| offer_rest(&pool, stream).is_open()).count();
        assert_eq!(open(), opened);
        pool.lock().close_caches(None);
        assert_eq!(open(), opened);
    }
    let (pool, clock, caller) = (unlimited(), Clock::reordering(9), Location::caller());
    leave_free(&pool, &[MIB; 40]);
    let (idle, plain) = (offer_rest(&pool, 1), StreamCache::new(2));
    offer_in_a_crowd(&pool, &plain);
    for number in 1..=32 {
        let taken = pool.allocate_spaced(MIB, spacing(&clock, number), caller).unwrap().0;
        give(&pool, (taken.id, MIB), Points::of(&clock, number));
        assert_eq!([idle.is_open(), plain.is_open()], [number <= 28, true]);
    }
}
