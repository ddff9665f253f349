//! One allocation, as a buffer's clones and slices share it.
//!
//! Making a record costs a `malloc` and four atomic counts, which is more than the pool's own work.
//! So the last handle leaves its record with the pool, for the next buffer.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::panic::Location;
use std::sync::atomic::{Ordering::Acquire, fence};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::adopted;
use crate::backend::{ALIGNMENT, DevicePtr};
use crate::driver::AdoptedMemory;
use crate::memory::{
    ADOPTED, BlockId, Caller, Item, LARGEST_CACHED, Points, Pool, PoolState, Record, Region,
    Spacing, StreamCache, Taken, Timeline, Uses,
};
use crate::server::Lane;
use crate::util::sync::{Mutex, MutexGuard, unique_id};
use crate::{Device, Result};

const MAX_SPARES: usize = 256;

pub(crate) struct Storage {
    pub(crate) uses: Mutex<Uses<Lane>>,
    block: BlockId,
    /// With the padding, since the next buffer at this address may reach into it. Empty in a spare.
    whole: Region,
    caller: Caller,
    /// Of the stream that allocated it, if that was open then.
    cache: Option<Arc<StreamCache<Lane>>>,
    /// Present if the memory is not the pool's, with the buffer's number.
    adopted: Option<Box<(AdoptedMemory, u64)>>,
    /// Present if other processes may have the memory too.
    pub(crate) shared: Option<Arc<dyn Any + Send + Sync>>,
    pub(crate) device: Device,
}

/// A counted reference to a [`Storage`]. The `Arc` never leaves this file, and only the record of
/// a shared block has a `Weak`.
#[derive(Clone)]
pub(crate) struct SharedStorage(ManuallyDrop<Arc<Storage>>);

crate::util::sync::thread_safe!(SharedStorage, Storage);

pub(crate) struct WeakStorage(Weak<Storage>);

impl WeakStorage {
    pub(crate) fn upgrade(&self) -> Option<SharedStorage> {
        self.0.upgrade().map(|record| SharedStorage(ManuallyDrop::new(record)))
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Pool<Lane> {
    pub(crate) fn add_stream(&self) {
        self.lock().spares.streams += 1;
    }

    /// For a handle that goes while its lane stays. The cache's records would hold the device.
    pub(crate) fn close_cache(&self, lane: &Lane) {
        if lane.cache.is_open() {
            self.lock().close_caches(Some(lane.id));
        }
    }

    pub(crate) fn remove_stream(&self, stream: u64) {
        let mut state = self.lock();
        // Its records hold the device.
        state.close_caches(Some(stream));
        state.spares.streams -= 1;
        let records = (state.spares.streams == 0).then(|| mem::take(&mut state.spares.records));
        drop(state);
        drop(records);
    }
}

impl SharedStorage {
    pub(crate) fn allocate(
        device: &Device,
        lane: &Lane,
        bytes: usize,
        caller: Caller,
    ) -> Result<Self> {
        if bytes > 0 && !lane.cache.is_open() && !lane.rests_blocks() {
            let quick = device.server().pool.allocate_quickly(
                bytes,
                lane.id,
                caller,
                #[inline(always)]
                |taken, state| Self::of_block(device, lane, (bytes, caller), None, taken, state),
            );
            if let Some(storage) = quick {
                return Ok(storage);
            }
        }
        Self::allocate_somehow(device, lane, bytes, caller)
    }

    /// The start of a storage that the pool gave.
    #[inline]
    pub(super) fn first(&self, bytes: usize) -> Region {
        Region { bytes, ..self.whole }
    }

    #[inline(never)]
    fn allocate_somehow(
        device: &Device,
        lane: &Lane,
        bytes: usize,
        caller: Caller,
    ) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self(ManuallyDrop::new(Storage::empty(device))));
        }
        let pool = &device.server().pool;
        let spacing = lane.rests_blocks().then(|| Spacing::of(lane, lane.submitted()));
        if spacing.is_none() && lane.cache.rests() {
            pool.close_cache(lane);
        }
        let is_cached = bytes <= LARGEST_CACHED && lane.cache.is_open();
        let cached = is_cached.then(|| {
            let len = bytes.next_multiple_of(ALIGNMENT);
            match spacing {
                Some(spacing) => lane.cache.take_spaced(len, spacing, caller),
                None => lane.cache.take(len, caller),
            }
        });
        let storage = if let Some(Item { block, whole, mut uses, record, .. }) = cached.flatten() {
            Self::occupy(own(record), (block, whole, caller), &mut uses)
        } else {
            let spaced = spacing.and_then(|spacing| pool.allocate_spaced(bytes, spacing, caller));
            let (mut taken, state) = match spaced {
                Some(grant) => grant,
                None => pool.allocate(bytes, lane.id, caller)?,
            };
            Self::of_block(device, lane, (bytes, caller), spacing, &mut taken, state)
        };
        // SAFETY: nobody else has seen it yet.
        let record = unsafe { &mut *Arc::as_ptr(&storage.0).cast_mut() };
        record.cache = is_cached.then(|| Arc::clone(&lane.cache));
        Ok(storage)
    }

    /// Finishes an allocation, and lets go of the pool's lock.
    #[inline(always)]
    fn of_block(
        device: &Device,
        lane: &Lane,
        (bytes, caller): (usize, Caller),
        spacing: Option<Spacing>,
        taken: &mut Taken<Lane>,
        mut state: MutexGuard<'_, PoolState<Lane>>,
    ) -> Self {
        // A trace follows the pool's own figures.
        if !device.server().journal.is_on() {
            match spacing {
                Some(_) if bytes > LARGEST_CACHED => {}
                Some(_) => device.server().pool.offer_rest(&mut state, &lane.cache),
                None => state.offer(&lane.cache),
            }
        }
        let (owner, spare) = (state.serial(), state.spares.records.pop());
        device.server().trace_memory(&state.stats);
        drop(state);
        let record = spare.map_or_else(|| Storage::empty(device), own);
        let (address, bytes) = (DevicePtr(taken.address), bytes.next_multiple_of(ALIGNMENT));
        let whole = Region { address, bytes, owner };
        Self::occupy(record, (taken.id, whole, caller), &mut taken.inherited)
    }

    #[inline(always)]
    fn occupy(
        record: Arc<Storage>,
        (block, whole, caller): (BlockId, Region, Caller),
        inherited: &mut Points<Lane>,
    ) -> Self {
        // SAFETY: a new, spare or cached record has no other reference.
        let storage = unsafe { &mut *Arc::as_ptr(&record).cast_mut() };
        (storage.block, storage.whole, storage.caller) = (block, whole, caller);
        if !inherited.is_empty() {
            storage.uses.get_mut().inherit(whole.range(), mem::take(inherited));
        }
        Self(ManuallyDrop::new(record))
    }

    pub(crate) fn adopt(device: &Device, memory: AdoptedMemory) -> (Self, Region) {
        let owner = ADOPTED | unique_id();
        let region = Region { address: memory.address, bytes: memory.bytes, owner };
        let mut record = Storage::empty(device);
        Arc::get_mut(&mut record).expect("just made").adopted = Some(Box::new((memory, owner)));
        (Self(ManuallyDrop::new(record)), region)
    }

    pub(crate) fn shared(
        device: &Device,
        memory: AdoptedMemory,
        block: Arc<dyn Any + Send + Sync>,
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

#[inline]
fn own(record: Record) -> Arc<Storage> {
    debug_assert!(record.is::<Storage>());
    // SAFETY: only this file gives the pool records. Checking would cost each buffer two virtual calls.
    unsafe { Arc::from_raw(Arc::into_raw(record).cast()) }
}

/// Takes the only reference to a record.
fn recycle(mut record: Arc<Storage>) {
    // As in `Arc`'s own drop: whatever the other handles did comes first.
    fence(Acquire);
    // ThreadSanitizer does not understand fences, and learns the same from this check.
    debug_assert!(Arc::get_mut(&mut record).is_some());
    // SAFETY: no other reference exists, and none can be made.
    let storage = unsafe { &mut *Arc::as_ptr(&record).cast_mut() };
    let (whole, caller) = (storage.whole, storage.caller);
    let Some((block, len, uses)) = storage.vacate() else { return };
    match storage.cache.take() {
        Some(cache) => recycle_through(&cache, Item { block, whole, caller, uses, record }),
        None => release(record, block, len, uses),
    }
}

/// Leaves a block in its stream's cache if it can.
#[inline(never)]
fn recycle_through(cache: &Arc<StreamCache<Lane>>, item: Item<Lane>) {
    let is_own = item.uses.iter().all(|point| point.timeline.id == cache.stream);
    let left = if is_own { cache.put(item) } else { SmallVec::from_buf([item]) };
    for Item { block, whole, uses, record, .. } in left {
        release(own(record), block, whole.bytes, uses);
    }
}

/// Gives the pool a block, and the empty record that it had.
#[inline(always)]
fn release(record: Arc<Storage>, block: BlockId, len: usize, uses: Points<Lane>) {
    // SAFETY: the record keeps the server alive. Once it is a spare, a stream does, and that stream
    // cannot go before the lock is released.
    let server = unsafe { &*Arc::as_ptr(record.device.server()) };
    let mut state = server.pool.lock();
    let awaited = state.release(block, len, uses);
    server.trace_memory(&state.stats);
    if state.spares.streams > 0 && state.spares.records.len() < MAX_SPARES {
        state.spares.records.push(record);
    }
    drop(state);
    awaited.inspect(|released| released.resolve(Ok(())));
}

impl Storage {
    fn empty(device: &Device) -> Arc<Self> {
        Arc::new(Self {
            uses: Mutex::default(),
            block: BlockId::default(),
            whole: Region { address: DevicePtr(0), bytes: 0, owner: 0 },
            caller: Location::caller(),
            cache: None,
            adopted: None,
            shared: None,
            device: device.clone(),
        })
    }

    /// Empties the record. Gives the block to release, its size, and its unfinished uses.
    #[inline(always)]
    fn vacate(&mut self) -> Option<(BlockId, usize, Points<Lane>)> {
        let server = self.device.server();
        if self.whole.bytes == 0 || !server.driver.origin.is_here() {
            return None;
        }
        let unfinished = self.uses.get_mut().take_unfinished();
        if unfinished.is_empty() {
            server.pool.poison.clear(self.whole.range());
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
