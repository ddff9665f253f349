//! Pinned memory through which uploads and downloads pass.
//!
//! Pinning and unpinning stall the device, so it is kept for reuse until the server ends.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::Result;
use crate::backend::ALIGNMENT;
use crate::native::{Driver, PinnedMemory, PinnedRange};
use crate::sync::Mutex;

/// The largest piece in which a transfer moves.
pub(crate) const CHUNK: usize = 2 << 20;
/// Small pieces are pinned this many bytes at a time.
const SLAB: usize = 256 << 10;
/// There is a shelf for each power of two.
const SHELVES: usize = CHUNK.ilog2() as usize + 1;

type Shelf = Mutex<Vec<PinnedRange>>;

pub(crate) struct Staging {
    driver: Arc<Driver>,
    shelves: [Arc<Shelf>; SHELVES],
}

impl Staging {
    pub(crate) fn new(driver: &Arc<Driver>) -> Self {
        Self { driver: Arc::clone(driver), shelves: Default::default() }
    }

    /// A piece of `bytes` bytes, which is at most [`CHUNK`].
    pub(crate) fn take(&self, bytes: usize) -> Result<Staged> {
        let capacity = bytes.max(ALIGNMENT).next_power_of_two();
        let shelf = &self.shelves[capacity.ilog2() as usize];
        let mut range = shelf.lock().pop();
        if range.is_none() {
            let mut fresh = PinnedMemory::ranges(&self.driver, SLAB.div_ceil(capacity), capacity)?;
            range = fresh.pop();
            shelf.lock().append(&mut fresh);
        }
        let mut staged = Staged { range, shelf: Arc::clone(shelf) };
        staged.set_len(bytes);
        Ok(staged)
    }

    pub(crate) fn clear(&self) {
        for shelf in &self.shelves {
            let ranges = std::mem::take(&mut *shelf.lock());
            drop(ranges);
        }
    }
}

/// A piece of pinned memory that goes back to its shelf when dropped.
pub(crate) struct Staged {
    /// Empty only while being dropped.
    range: Option<PinnedRange>,
    shelf: Arc<Shelf>,
}

impl Deref for Staged {
    type Target = PinnedRange;

    fn deref(&self) -> &PinnedRange {
        self.range.as_ref().expect("present until the drop")
    }
}

impl DerefMut for Staged {
    fn deref_mut(&mut self) -> &mut PinnedRange {
        self.range.as_mut().expect("present until the drop")
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.shelf.lock().extend(self.range.take());
    }
}
