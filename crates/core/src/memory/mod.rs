//! Device memory: who uses it, when it is free again, and how bytes get to and from it.

mod bins;
mod blocks;
mod budget;
mod holders;
mod points;
mod poison;
mod pool;
mod range_map;
mod staging;
mod stats;
mod steps;
mod stream_cache;
mod stripes;
mod uses;

use std::ops::Range;

pub(crate) use blocks::{BlockId, Caller, Taken};
pub(crate) use budget::{Budget, Permit};
pub use holders::MemoryHolder;
pub(crate) use points::{Point, Points, Timeline};
pub(crate) use poison::Poison;
pub(crate) use pool::{Pool, Spacing, State as PoolState};
pub(crate) use range_map::RangeMap;
pub(crate) use staging::{CHUNK, Staged, Staging};
pub use stats::MemoryStats;
pub(crate) use stream_cache::{Item, LARGEST_CACHED, Record, StreamCache};
pub(crate) use stripes::Stripes;
pub(crate) use uses::Uses;

use crate::backend::DevicePtr;

/// Keeps the numbers of adopted buffers apart from the pool's. A launch packs them into 60 bits.
pub(crate) const ADOPTED: u64 = 1 << 59;

/// A range of one buffer's device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub(crate) address: DevicePtr,
    pub(crate) bytes: usize,
    /// Tells the buffer from earlier and later ones at the same address.
    pub(crate) owner: u64,
}

impl Region {
    #[inline]
    pub(crate) fn range(self) -> Range<u64> {
        self.address.0..self.at(self.bytes).0
    }

    #[inline]
    pub(crate) fn at(self, offset: usize) -> DevicePtr {
        DevicePtr(self.address.0 + offset as u64)
    }
}

/// What a command does to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    ReadWrite,
    Overwrite,
    /// It may read and write, but only bytes that no other stream's unordered use touches.
    Unordered,
}

impl Mode {
    /// Whether it fails on poison.
    pub(crate) fn reads(self) -> bool {
        self != Self::Overwrite
    }

    /// Whether it has the bytes to itself, and so sets or clears their poison. An unordered use
    /// does neither, though it may change bytes.
    #[inline]
    pub(crate) fn writes(self) -> bool {
        matches!(self, Self::ReadWrite | Self::Overwrite)
    }

    /// Whether two streams that use the same bytes in these modes take turns.
    #[inline]
    pub(crate) fn conflicts_with(self, other: Self) -> bool {
        self != other || self.writes()
    }
}

#[cfg(test)]
mod tests {
    use super::Mode::{Overwrite, Read, ReadWrite, Unordered};

    #[test]
    fn only_two_reads_or_two_unordered_uses_share_bytes() {
        let modes = [Read, ReadWrite, Overwrite, Unordered];
        for pair in modes.into_iter().flat_map(|a| modes.map(|b| (a, b))) {
            let share = matches!(pair, (Read, Read) | (Unordered, Unordered));
            assert_eq!(pair.0.conflicts_with(pair.1), !share, "{pair:?}");
        }
    }
}
