//! The figures that the pools report.

/// A device's memory use. Sizes are in bytes, and each buffer counts as a multiple of 256.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by buffers that have not been dropped, and by shared ones until they are freed.
    pub in_use: usize,
    /// Held by unfinished work on buffers that have been dropped.
    pub pending: usize,
    /// Taken from the driver: what is in use, what is pending, and what is cached.
    pub reserved: usize,
    /// The most that has been in use at once.
    pub peak: usize,
    /// The most that may be reserved: the configured limit, or the device's size if that is less.
    pub limit: usize,
    /// The number of buffers that make up `in_use`. Clones and slices count once.
    pub buffers: usize,
    /// The number of driver allocations that make up `reserved`.
    pub segments: usize,
    /// The number of buffers allocated so far, other than empty ones.
    pub allocations: u64,
    /// Pinned host memory that transfers and [`Pinned`](crate::Pinned) values are using.
    pub pinned_in_use: usize,
    /// Pinned host memory taken from the driver.
    pub pinned_reserved: usize,
}
