//! Stacks for fibers.

use std::io;

use corosensei::stack::StackPointer;
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::compile::LOCAL_BYTES;
use crate::health::Halt;

/// Room for a thread's locals and for the C library. The odd cache lines keep the tops of the
/// stacks, which are all that most kernels touch, from falling into the same cache sets.
const STACK_BYTES: usize = LOCAL_BYTES + (64 << 10) + 5 * 64;

/// Stacks share a mapping and its guard. With a guard each, 1,024 threads on each of 32 cores would
/// exceed the number of mappings that Linux allows a process.
const STACKS_PER_MAPPING: usize = 32;

/// A multiple of every page size in use.
const GUARD_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Stacks(Vec<MmapRaw>);

pub(super) struct Stack {
    limit: StackPointer,
}

impl Stacks {
    /// The stack with this number, valid for as long as `self`.
    #[inline]
    pub fn get(&mut self, number: usize) -> Result<Stack, Halt> {
        while self.0.len() <= number / STACKS_PER_MAPPING {
            let mapping = map().map_err(|e| Halt::Fault(format!("no stacks for its threads: {e}")));
            self.0.push(mapping?);
        }
        let start = self.0[number / STACKS_PER_MAPPING].as_mut_ptr().expose_provenance();
        // The first is the highest, so a kernel that never pauses has the whole mapping below it.
        let below = STACKS_PER_MAPPING - 1 - number % STACKS_PER_MAPPING;
        let limit = StackPointer::new(start + GUARD_BYTES + below * STACK_BYTES);
        Ok(Stack { limit: limit.expect("no mapping starts at zero") })
    }
}

fn map() -> io::Result<MmapRaw> {
    let bytes = GUARD_BYTES + STACKS_PER_MAPPING * STACK_BYTES;
    let mapping = MmapRaw::from(MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?);
    // Huge pages would make every stack resident. This fails only where there are none.
    let _ = mapping.advise(Advice::NoHugePage);
    // SAFETY: the range is the start of a mapping that nothing uses yet.
    match unsafe { libc::mprotect(mapping.as_mut_ptr().cast(), GUARD_BYTES, libc::PROT_NONE) } {
        0 => Ok(mapping),
        _ => Err(io::Error::last_os_error()),
    }
}

// SAFETY: the range is writable and aligned. In place of a guard for each stack, the compiler
// refuses larger frames, and whoever launches a kernel answers for its depth of calls.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline]
    fn base(&self) -> StackPointer {
        self.limit.saturating_add(STACK_BYTES)
    }

    #[inline]
    fn limit(&self) -> StackPointer {
        self.limit
    }
}
