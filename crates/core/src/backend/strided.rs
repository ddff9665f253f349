//! The capability of copying many rows in one call.

use super::{DevicePtr, RawStream};
use crate::Result;

/// Rows to copy within device memory, measured in bytes.
///
/// Each number is from 1 to `i32::MAX`, and each pitch is at least the width. No byte is both read
/// and written, but one side's rows may lie in the other's gaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copy2d {
    /// The start of the first row that is written.
    pub to: DevicePtr,
    /// The distance between the starts of the rows that are written.
    pub to_pitch: usize,
    /// The start of the first row that is read.
    pub from: DevicePtr,
    /// The distance between the starts of the rows that are read.
    pub from_pitch: usize,
    /// The length of a row.
    pub width: usize,
    /// The number of rows.
    pub rows: usize,
}

impl Copy2d {
    /// Describes a copy. Each side is its start and its pitch.
    pub const fn new(
        to: (DevicePtr, usize),
        from: (DevicePtr, usize),
        width: usize,
        rows: usize,
    ) -> Self {
        Self { to: to.0, to_pitch: to.1, from: from.0, from_pitch: from.1, width, rows }
    }

    /// The bytes from the start of the first row to the end of the last, at this pitch.
    pub const fn extent(&self, pitch: usize) -> usize {
        (self.rows - 1) * pitch + self.width
    }
}

/// Strided copies. If one is refused, the server copies its rows one by one.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). The gaps between rows must not be touched,
/// since other streams may be using them.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait StridedCopies: Send + Sync {
    /// Queues the copy.
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()>;
}
