//! `Bytes` that own our pinned memory, and getting that memory back.
//!
//! `Bytes` never give their controller up. So the memory is also listed by address, and whoever holds
//! the `Bytes` can take a second reference, drop them, and be left with the only one.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::slice;
use std::sync::atomic::{Ordering::Acquire, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cubecl_common::bytes::{
    AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes, Reader,
};

use crate::{Device, Pinned};

type Listing = BTreeMap<usize, Weak<Pinned<u8>>>;

fn listing() -> MutexGuard<'static, Listing> {
    static LISTING: Mutex<Listing> = Mutex::new(BTreeMap::new());
    LISTING.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Controller {
    memory: Arc<Pinned<u8>>,
    /// Taken while the memory was exclusive, so it may be written through.
    start: *mut MaybeUninit<u8>,
}

impl Drop for Controller {
    fn drop(&mut self) {
        listing().remove(&self.start.addr());
    }
}

impl AllocationController for Controller {
    /// The most that `Bytes` can give a clone. The memory has more.
    fn alloc_align(&self) -> usize {
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Pinned
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: this is the memory's own range, which only `memory_mut` lets anyone write.
        Ok(unsafe { slice::from_raw_parts(self.start, self.memory.len()) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        if Arc::strong_count(&self.memory) > 1 {
            return Err(AccessError::WouldCopy);
        }
        fence(Acquire);
        // SAFETY: there is no second reference, and taking one needs a borrow of these bytes.
        Ok(unsafe { slice::from_raw_parts_mut(self.start, self.memory.len()) })
    }
}

pub(super) fn wrap(mut memory: Pinned<u8>) -> Bytes {
    let (start, len) = (memory.as_mut_ptr().cast::<MaybeUninit<u8>>(), memory.len());
    if len == 0 {
        return Bytes::from_elems(Vec::<u128>::new());
    }
    let memory = Arc::new(memory);
    listing().insert(start.addr(), Arc::downgrade(&memory));
    // SAFETY: pinned memory is initialised. It is also `Send` and `Sync`, as `Bytes` assume.
    unsafe { Bytes::from_controller(Box::new(Controller { memory, start }), len) }
}

pub(super) enum Source {
    Pinned(Pinned<u8>),
    /// Other `Bytes` still read it.
    Shared(Arc<Pinned<u8>>),
    Other(Bytes),
}

/// Takes the memory back if `bytes` are all of an allocation that was wrapped for `device`.
pub(super) fn unwrap(bytes: Bytes, device: &Device) -> Source {
    let ours = bytes.read(Reader::new().no_copy()).ok().and_then(|data| {
        let memory = listing().get(&data.as_ptr().addr())?.upgrade()?;
        (memory.len() == data.len() && memory.device() == device).then_some(memory)
    });
    let Some(memory) = ours else { return Source::Other(bytes) };
    drop(bytes);
    Arc::try_unwrap(memory).map_or_else(Source::Shared, Source::Pinned)
}
