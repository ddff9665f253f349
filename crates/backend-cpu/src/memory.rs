//! Device and pinned memory. Both are anonymous mappings, which the system zeroes on first touch.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Mutex;

use memmap2::{MmapOptions, MmapRaw};
use streamfence_core::backend::Pattern;
use streamfence_core::{Error, ErrorKind, Result};
use sysinfo::{MemoryRefreshKind, System};

use crate::lock;

/// The memory that this process may use: the machine's, or its container's if that is less.
pub(crate) struct Host {
    pub total: usize,
    pub available: usize,
}

impl Host {
    pub fn now() -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let (mut total, mut available) = (system.total_memory(), system.available_memory());
        if total == 0 {
            // The system does not tell, so only a failed mapping can say no.
            (total, available) = (u64::MAX, u64::MAX);
        } else if let Some(container) = system.cgroup_limits() {
            total = total.min(container.total_memory);
            available = available.min(total.saturating_sub(container.rss));
        }
        let size = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        Self { total: size(total), available: size(available) }
    }
}

/// Owns every allocation of one device.
pub(crate) struct Memory {
    total: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    mappings: HashMap<usize, MmapRaw>,
    allocated: usize,
}

impl Memory {
    pub fn new(total: usize) -> Self {
        Self { total, state: Mutex::default() }
    }

    pub fn allocate(&self, bytes: usize) -> Result<NonNull<u8>> {
        let map = || MmapOptions::new().len(bytes).map_anon().map_err(|error| error.to_string());
        let mapping = MmapRaw::from(self.count(bytes, map)?);
        let start = NonNull::new(mapping.as_mut_ptr()).expect("no mapping starts at zero");
        lock(&self.state).mappings.insert(start.addr().get(), mapping);
        Ok(start)
    }

    /// Calls `obtain` if there is room for its bytes, and counts them as allocated.
    pub fn count<T>(&self, bytes: usize, obtain: impl FnOnce() -> Result<T, String>) -> Result<T> {
        let refuse = |cause: String| {
            let message = format!(
                "cannot allocate {bytes} bytes on the CPU: {cause}; ask for less, or drop buffers"
            );
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let mut state = lock(&self.state);
        // The system promises more than it has, and kills the process that takes it at its word.
        if bytes > self.total - state.allocated {
            let (total, allocated) = (self.total, state.allocated);
            return Err(refuse(format!(
                "it has {total} bytes, of which {allocated} are allocated"
            )));
        }
        let memory = obtain().map_err(refuse)?;
        state.allocated += bytes;
        Ok(memory)
    }

    pub fn discount(&self, bytes: usize) {
        lock(&self.state).allocated -= bytes;
    }

    pub fn free(&self, start: *mut u8) {
        let mapping = lock(&self.state).mappings.remove(&start.addr());
        self.discount(mapping.as_ref().map_or(0, MmapRaw::len));
        // With no lock held, since unmapping gigabytes takes a while.
        drop(mapping);
    }

    /// The system's own figure leaves out what is allocated but not yet touched.
    pub fn available(&self) -> usize {
        Host::now().available.min(self.total - lock(&self.state).allocated)
    }
}

/// Repeats a pattern over `bytes` bytes.
///
/// # Safety
///
/// The range is writable, and its start and length are multiples of the pattern's width.
pub(crate) unsafe fn fill(to: *mut u8, pattern: Pattern, bytes: usize) {
    // Multiplying by 0x0101_0101, 0x0001_0001 or 1 repeats the pattern.
    let word = pattern.value() * (u32::MAX / (u32::MAX >> (32 - 8 * pattern.width())));
    // Doubling what is already there is as fast as a vector loop, also in a debug build.
    let mut filled = bytes.min(size_of_val(&word));
    // SAFETY: every write ends within `bytes`, and each copy's source ends where its target starts.
    unsafe {
        to.copy_from_nonoverlapping(word.to_ne_bytes().as_ptr(), filled);
        while filled < bytes {
            let more = filled.min(bytes - filled).min(16 << 10);
            to.add(filled).copy_from_nonoverlapping(to, more);
            filled += more;
        }
    }
}
