//! Strided copies, whose rows are shared among threads.

use std::ops::Range;

use streamfence_core::Result;
use streamfence_core::backend::{Copy2d, RawStream, StridedCopies};

use crate::CpuBackend;
use crate::stream::Operation;
use crate::work::Work;

// SAFETY: the copy is queued like any other, and touches only its rows.
unsafe impl StridedCopies for CpuBackend {
    unsafe fn copy_2d(&self, stream: RawStream, copy: Copy2d) -> Result<()> {
        // SAFETY: the stream is live, and the rows stay valid.
        unsafe { self.submit(stream, Operation::Run(Work::Copy2d(copy))) }
    }
}

/// Copies a part of the bytes, which are numbered as if the rows had no gaps.
///
/// # Safety
///
/// The rows are valid, and the part lies within them.
pub(crate) unsafe fn copy_part(copy: &Copy2d, mut part: Range<usize>) {
    let (mut row, mut column) = (part.start / copy.width, part.start % copy.width);
    while !part.is_empty() {
        let len = part.len().min(copy.width - column);
        // SAFETY: these bytes are within one row of each side, and the sides share none.
        unsafe {
            let from = copy.from.as_ptr::<u8>().add(row * copy.from_pitch + column);
            from.copy_to_nonoverlapping(
                copy.to.as_ptr::<u8>().add(row * copy.to_pitch + column),
                len,
            );
        }
        (row, column, part.start) = (row + 1, 0, part.start + len);
    }
}
