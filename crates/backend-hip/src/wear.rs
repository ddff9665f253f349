//! What updates cost a graph.
//!
//! Each update of a kernel node takes fresh memory for its arguments, which HIP frees only with the
//! executable graph. So a graph wears out, and its user moves to a new one. HIP gets that memory from
//! the device in pieces of 128 KiB, and writes through a null pointer if there is none.

use crate::api::Api;
use crate::memory;
use crate::status::{OUT_OF_MEMORY, Status};

/// With the usual few hundred bytes of arguments, a graph then holds a few MiB.
const UPDATES_PER_GRAPH: usize = 8192;
/// The arguments that HIP adds to a kernel's own, and its padding.
const HIDDEN_BYTES: usize = 320;
const BYTES_PER_CHECK: usize = 32 << 10;
/// With less free device memory, updates are refused.
const FLOOR: usize = 16 << 20;
/// What allocations leave free while batching is on.
pub(crate) const HEADROOM: usize = 2 * FLOOR;

#[derive(Default)]
pub(crate) struct Wear {
    updates: usize,
    unchecked_bytes: usize,
}

impl Wear {
    pub(crate) fn is_worn_out(&self) -> bool {
        self.updates >= UPDATES_PER_GRAPH
    }

    /// Counts updates that are about to be made, each with this many bytes of arguments.
    pub(crate) fn add(&mut self, api: &Api, updates: usize, bytes: usize) -> Result<(), Status> {
        self.updates += updates;
        self.unchecked_bytes += updates * (bytes + HIDDEN_BYTES);
        if self.unchecked_bytes >= BYTES_PER_CHECK {
            if memory::available(api)? < FLOOR + self.unchecked_bytes {
                return Err(Status { call: "the check before an update", code: OUT_OF_MEMORY });
            }
            self.unchecked_bytes = 0;
        }
        Ok(())
    }
}
