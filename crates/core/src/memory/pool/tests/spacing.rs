//! The blocks that a reordering stream gets.

use super::*;

/// Allocates as a reordering stream does for this command, and drops the buffer with the command
/// unfinished. Gives the command that the buffer follows, if any.
fn temporary(pool: &Tested, len: usize, clock: &Arc<Clock>, number: u64) -> Option<u64> {
    let (stream, caller) = (clock.id(), Location::caller());
    let spaced = pool.allocate_spaced(len, spacing(clock, number - 1), caller);
    let (taken, state) = spaced.unwrap_or_else(|| pool.allocate(len, stream, caller).unwrap());
    drop(state);
    give(pool, (taken.id, len), Points::of(clock, number));
    taken.inherited.first().map(|point| point.number)
}

fn is_spaced(pool: &Tested, len: usize) -> bool {
    pool.allocate_spaced(len, spacing(&Clock::reordering(1), 0), Location::caller()).is_some()
}

#[test]
fn a_block_rests_for_128_commands_and_no_longer() {
    let (pool, clock) = (unlimited(), Clock::reordering(1));
    for number in 1..400 {
        let follows = temporary(&pool, 64 << 10, &clock, number);
        assert_eq!(follows, (number > 129).then(|| number - 129));
    }
    let MemoryStats { in_use, pending, allocations, .. } = pool.stats();
    assert_eq!((in_use, pending, allocations), (0, 129 << 16, 399));
}

#[test]
fn a_step_that_is_waited_for_gets_the_same_addresses_each_time() {
    let (pool, clock, mut last) = (unlimited(), Clock::reordering(1), 0);
    let mut step = |commands: usize| {
        let allocate = |len, last| {
            let taken =
                pool.allocate_spaced(len, spacing(&clock, last), Location::caller()).unwrap().0;
            (taken.address, (taken.id, len))
        };
        let mut addresses = Vec::new();
        for len in [256, 1024, 512].into_iter().cycle().take(commands) {
            let (address, block) = allocate(len, last);
            last += 1;
            give(&pool, block, Points::of(&clock, last));
            addresses.push(address);
        }
        // The result is dropped after the wait.
        let (_, result) = allocate(256, last);
        clock.reach(last);
        give(&pool, result, Points::default());
        addresses
    };
    for commands in [30, 500] {
        let first = step(commands);
        assert_eq!([step(commands), step(commands)], [first.clone(), first]);
    }
}

#[test]
fn at_most_32_mib_or_a_sixteenth_of_the_limit_rests_and_then_the_oldest_block_goes() {
    for (limit, blocks) in [(usize::MAX, 32), (160 * MIB, 10)] {
        let (pool, clock) = (Pool::new(Fake::default(), limit), Clock::reordering(1));
        for number in 1..100 {
            let follows = temporary(&pool, MIB, &clock, number);
            assert_eq!(follows, (number > blocks).then(|| number - blocks));
        }
        assert_eq!(pool.stats().reserved, blocks as usize * MIB);
    }
}

#[test]
fn streams_share_that_bound_and_finished_work_makes_room() {
    let (pool, other) = (unlimited(), Clock::reordering(2));
    (1..=32).for_each(|number| _ = temporary(&pool, MIB, &other, number));
    assert!(!is_spaced(&pool, 256));
    other.reach(1);
    assert!(is_spaced(&pool, 256));
}

#[test]
fn finished_blocks_are_used_before_the_pool_grows() {
    let (pool, clock) = (unlimited(), Clock::reordering(1));
    for number in 1..20 {
        assert_eq!(temporary(&pool, MIB, &clock, number), None);
        clock.reach(number - 1);
    }
    assert_eq!(segments(&pool), [2 * MIB]);
}

#[test]
fn buffers_over_1_mib_or_the_limit_are_not_spaced() {
    assert!(is_spaced(&unlimited(), MIB) && !is_spaced(&unlimited(), MIB + 1));
    assert!(!is_spaced(&Pool::new(Fake::default(), 4096), 4097));
}

#[test]
fn spacing_does_not_grow_the_pool_within_an_eighth_of_its_limit() {
    for (taken, may_grow) in [(140 * MIB, true), (140 * MIB + 1, false)] {
        let pool = Pool::new(Fake::default(), 160 * MIB);
        take(&pool, taken, 1).unwrap();
        assert_eq!(is_spaced(&pool, 256), may_grow);
    }
}

#[test]
fn a_driver_that_has_no_more_is_not_asked_again_for_spacing() {
    let (pool, clock) = (unlimited(), Clock::reordering(1));
    pool.upstream.capacity.set(Some(2 * MIB));
    let follows = [1, 2, 3].map(|number| temporary(&pool, MIB, &clock, number));
    assert_eq!(follows, [None, None, Some(1)]);
    pool.upstream.calls.take();
    assert_eq!((temporary(&pool, MIB, &clock, 4), pool.upstream.calls.get()), (Some(2), 0));
}
