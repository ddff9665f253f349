//! One allocation, as a buffer's clones and slices share it.
//!
//! Making a record costs a `malloc` and four atomic counts, which is more than the pool's own work.
//! So the last handle leaves its record with the pool, for the next buffer.

use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::sync::atomic::{Ordering::Acquire, fence};
use std::sync::{Arc, Weak};

use super::blocks::{BlockId, Taken};
use super::shelf::{Item, LARGEST};
use super::{Points, Pool, Region, Shelf, Uses, adopted};
use crate::backend::{ALIGNMENT, DevicePtr};
use crate::ipc::Block;
use crate::native::AdoptedMemory;
use crate::server::Lane;
use crate::sync::{Mutex, unique_id};
use crate::{Device, Result};

/// None under loom, whose objects must not outlive their run.
const MAX_SPARES: usize = if cfg!(streamfence_loom) { 0 } else { 256 };

/// Keeps the numbers of adopted buffers apart from the pool's. A launch packs them into 60 bits.
const ADOPTED: u64 = 1 << 59;

pub(crate) struct Storage {
    pub(crate) uses: Mutex<Uses<Lane>>,
    block: BlockId,
    /// With the padding, since the next buffer at this address may reach into it. Empty in a spare.
    whole: Region,
    /// Of the stream that allocated it, if that was open then.
    shelf: Option<Arc<Shelf<Lane>>>,
    /// Present if the memory is not the pool's, with the buffer's number.
    adopted: Option<Box<(AdoptedMemory, u64)>>,
    /// Present if other processes may have the memory too.
    pub(crate) shared: Option<Arc<Block>>,
    pub(crate) device: Device,
}

/// A counted reference to a [`Storage`]. The `Arc` never leaves this file, and only the record of
/// a shared block has a `Weak`.
#[derive(Clone)]
pub(crate) struct SharedStorage(ManuallyDrop<Arc<Storage>>);

crate::sync::thread_safe!(SharedStorage, Storage);

pub(crate) struct WeakStorage(Weak<Storage>);

impl WeakStorage {
    pub(crate) fn upgrade(&self) -> Option<SharedStorage> {
        self.0.upgrade().map(|record| SharedStorage(ManuallyDrop::new(record)))
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

/// Records with no memory. They hold their device, so they are kept only while a stream does too.
#[derive(Default)]
pub(super) struct Spares {
    records: Vec<Arc<Storage>>,
    streams: usize,
}

impl Pool {
    pub(crate) fn add_stream(&self) {
        self.lock().spares.streams += 1;
    }

    /// For a handle that goes while its lane stays. The shelf's records would hold the device.
    pub(crate) fn close_shelf(&self, lane: &Lane) {
        if lane.shelf.is_open() {
            self.lock().close_shelves(Some(lane.id));
        }
    }

    pub(crate) fn remove_stream(&self, stream: u64) {
        let mut state = self.lock();
        // Its records hold the device.
        state.close_shelves(Some(stream));
        state.spares.streams -= 1;
        let records = (state.spares.streams == 0).then(|| mem::take(&mut state.spares.records));
        drop(state);
        drop(records);
    }
}

impl SharedStorage {
    /// Tells allocations apart, and orders their locks.
    #[inline]
    pub(crate) fn as_ptr(&self) -> *const Storage {
        Arc::as_ptr(&self.0)
    }

    #[inline]
    pub(crate) fn allocate(device: &Device, lane: &Lane, bytes: usize) -> Result<(Self, Region)> {
        let mut region = Region { address: DevicePtr(0), bytes, owner: 0 };
        if bytes == 0 {
            return Ok((Self(ManuallyDrop::new(Storage::empty(device))), region));
        }
        let is_shelved = bytes <= LARGEST && lane.shelf.is_open();
        if is_shelved && let Some(item) = lane.shelf.take(bytes.next_multiple_of(ALIGNMENT)) {
            let region = Region { bytes, ..item.whole };
            return Ok((Self::occupy(item, |_| ()), region));
        }
        let (taken, mut state) = device.server().pool.allocate(bytes, lane.id)?;
        // A trace follows the pool's own figures.
        if !device.server().journal.is_on() {
            state.offer(&lane.shelf);
        }
        let Taken { id, address, inherited } = taken;
        (region.address, region.owner) = (DevicePtr(address), state.serial());
        let spare = state.spares.records.pop();
        device.server().trace_memory(&state.stats);
        drop(state);
        let record = spare.unwrap_or_else(|| Storage::empty(device));
        let whole = Region { bytes: bytes.next_multiple_of(ALIGNMENT), ..region };
        let item = Item { block: id, whole, uses: inherited, record };
        Ok((
            Self::occupy(item, |shelf| *shelf = is_shelved.then(|| Arc::clone(&lane.shelf))),
            region,
        ))
    }

    #[inline]
    fn occupy(item: Item<Lane>, set_shelf: impl FnOnce(&mut Option<Arc<Shelf<Lane>>>)) -> Self {
        // SAFETY: a new, spare or shelved record has no other reference.
        let storage = unsafe { &mut *Arc::as_ptr(&item.record).cast_mut() };
        (storage.block, storage.whole) = (item.block, item.whole);
        set_shelf(&mut storage.shelf);
        if !item.uses.is_empty() {
            *storage.uses.get_mut() = Uses::inheriting(item.whole.range(), item.uses);
        }
        Self(ManuallyDrop::new(item.record))
    }

    pub(crate) fn adopt(device: &Device, memory: AdoptedMemory) -> (Self, Region) {
        let owner = ADOPTED | unique_id();
        let region = Region { address: memory.address, bytes: memory.bytes, owner };
        let mut record = Storage::empty(device);
        Arc::get_mut(&mut record).expect("just made").adopted = Some(Box::new((memory, owner)));
        (Self(ManuallyDrop::new(record)), region)
    }

    pub(crate) fn over_block(
        device: &Device,
        memory: AdoptedMemory,
        block: Arc<Block>,
    ) -> (Self, WeakStorage, Region) {
        let (mut storage, region) = Self::adopt(device, memory);
        Arc::get_mut(&mut storage.0).expect("just made").shared = Some(block);
        let weak = WeakStorage(Arc::downgrade(&storage.0));
        (storage, weak, region)
    }
}

impl Deref for SharedStorage {
    type Target = Storage;

    #[inline]
    fn deref(&self) -> &Storage {
        &self.0
    }
}

impl Drop for SharedStorage {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let record = unsafe { ManuallyDrop::take(&mut self.0) };
        if Arc::strong_count(&record) == 1 && record.shared.is_none() {
            recycle(record);
        }
    }
}

/// Takes the only reference to a record.
fn recycle(mut record: Arc<Storage>) {
    // As in `Arc`'s own drop: whatever the other handles did comes first.
    fence(Acquire);
    // ThreadSanitizer does not understand fences, and learns the same from this check.
    debug_assert!(Arc::get_mut(&mut record).is_some());
    // SAFETY: no other reference exists, and none can be made.
    let storage = unsafe { &mut *Arc::as_ptr(&record).cast_mut() };
    let whole = storage.whole;
    let Some((block, _, uses)) = storage.vacate() else { return };
    let is_own =
        |shelf: &&Arc<Shelf<_>>| uses.iter().all(|point| point.timeline.id == shelf.stream);
    let shelf = storage.shelf.as_ref().filter(is_own).cloned();
    let mut left = Some(Item { block, whole, uses, record });
    if let Some(shelf) = shelf {
        left = left.and_then(|item| shelf.put(item));
    }
    let Some(Item { block, whole, uses, record }) = left else { return };
    // SAFETY: the record keeps the server alive. Once it is a spare, a stream does, and that stream
    // cannot go before the lock is released.
    let server = unsafe { &*Arc::as_ptr(record.device.server()) };
    let mut state = server.pool.lock();
    let awaited = state.release(block, whole.bytes, uses);
    server.trace_memory(&state.stats);
    if state.spares.streams > 0 && (0..MAX_SPARES).contains(&state.spares.records.len()) {
        state.spares.records.push(record);
    }
    drop(state);
    awaited.inspect(|released| released.resolve(Ok(())));
}

impl Storage {
    fn empty(device: &Device) -> Arc<Self> {
        Arc::new(Self {
            uses: Mutex::new(Uses::inheriting(0..0, Points::default())),
            block: BlockId::default(),
            whole: Region { address: DevicePtr(0), bytes: 0, owner: 0 },
            shelf: None,
            adopted: None,
            shared: None,
            device: device.clone(),
        })
    }

    /// Empties the record. Gives the block to release, its size, and its unfinished uses.
    #[inline]
    fn vacate(&mut self) -> Option<(BlockId, usize, Points<Lane>)> {
        let server = self.device.server();
        if self.whole.bytes == 0 || !server.driver.origin.is_here() {
            return None;
        }
        let unfinished = self.uses.get_mut().take_unfinished();
        if unfinished.is_empty() {
            server.pool.marks.clear(self.whole.range());
        }
        Some((self.block, mem::take(&mut self.whole.bytes), unfinished))
    }
}

impl Drop for Storage {
    /// Finds the pool's memory only if the last two handles went at once, and each saw the other.
    fn drop(&mut self) {
        let server = self.device.server();
        if let Some(memory) = self.adopted.take().filter(|_| server.driver.origin.is_here()) {
            adopted::give_back(Arc::clone(server), *memory, self.uses.get_mut().take_unfinished());
        }
        if let Some((block, len, unfinished)) = self.vacate() {
            let mut state = self.device.server().pool.lock();
            let awaited = state.release(block, len, unfinished);
            self.device.server().trace_memory(&state.stats);
            drop(state);
            awaited.inspect(|released| released.resolve(Ok(())));
        }
    }
}
