//! The longer warm-up of a server with overlap.
//!
//! It makes a kernel's second form on a helper thread once the kernel is hot, and loads it when the
//! device is idle. Kernels gain theirs one by one, and some never do.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use streamfence::ServerStats;

/// Leaves the device idle between rounds.
const PAUSE: Duration = Duration::from_millis(5);

/// Plays rounds until nearly all of one is overlapped, or overlap has not risen for `patience`, and
/// for at most four times that.
pub fn settle(
    stats: impl Fn() -> ServerStats,
    patience: Duration,
    mut round: impl FnMut() -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    let (mut most, mut risen) = (0, start);
    loop {
        let before = stats();
        round()?;
        let after = stats();
        let overlapped = after.overlapped - before.overlapped;
        let launches = after.launches - before.launches;
        // Batches are not cut alike in every round, so a small rise means nothing.
        if overlapped > most + most / 32 {
            (most, risen) = (overlapped, Instant::now());
        }
        // A replay counts no launches.
        let is_full = launches > 0 && overlapped > launches - launches / 32;
        if is_full || risen.elapsed() >= patience || start.elapsed() >= patience * 4 {
            return Ok(());
        }
        thread::sleep(PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Each round has 100 launches, of which these many are overlapped. Gives the rounds played.
    fn settled(patience: Duration, overlapped: &[u64]) -> u64 {
        let (stats, mut rounds) = (Cell::new(ServerStats::default()), overlapped.iter());
        let round = || {
            let mut now = stats.get();
            now.launches += 100;
            now.overlapped += rounds.next().unwrap();
            stats.set(now);
            Ok(())
        };
        settle(|| stats.get(), patience, round).unwrap();
        stats.get().launches / 100
    }

    #[test]
    fn the_first_overlapped_kernel_does_not_end_the_warm_up() {
        assert_eq!(settled(Duration::from_secs(3600), &[0, 0, 40, 40, 99, 99]), 5);
    }

    #[test]
    fn work_that_never_overlaps_ends_it_too() {
        assert_eq!(settled(Duration::ZERO, &[0, 0]), 1);
    }
}
