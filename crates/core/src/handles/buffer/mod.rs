//! Typed device memory.

mod adopted;
mod storage;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

pub(crate) use storage::{SharedStorage, WeakStorage};

use crate::backend::ALIGNMENT;
use crate::driver::AdoptedMemory;
use crate::memory::{Mode, Region, Uses};
use crate::server::commands::cross_device::Side;
use crate::server::{Declared, Lane};
use crate::util::sync::Mutex;
use crate::{BufferArg, Device, Error, Result};

/// Elements of `T` in device memory. Clones and slices share that memory.
///
/// Any stream of its device may use it, with no manual fence: a read follows the last write, and a
/// write follows earlier reads and writes, for each byte. Dropping it never blocks, and the memory
/// is reused only when the work on it is done.
///
/// ```
/// # let device = streamfence::open("auto")?;
/// let (writer, reader) = (device.stream()?, device.stream()?);
/// let buffer = writer.zeros::<u32>(4)?;
/// writer.fill(&mut buffer.slice(2..)?, 7)?;
/// // The read follows the writes with no fence.
/// assert_eq!(reader.download(&buffer)?.wait_sync()?, [0, 0, 7, 7]);
/// # Ok::<(), streamfence::BoxError>(())
/// ```
pub struct Buffer<T> {
    storage: SharedStorage,
    region: Region,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// One command's use of a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Access<'a> {
    pub(crate) storage: &'a SharedStorage,
    pub(crate) region: Region,
    pub(crate) mode: Mode,
}

impl<'a> Declared<'a> for Access<'a> {
    #[inline]
    fn uses(self) -> &'a Mutex<Uses<Lane>> {
        &self.storage.uses
    }

    #[inline]
    fn bytes(self) -> (Region, Mode) {
        (self.region, self.mode)
    }
}

impl Access<'_> {
    /// As one end of a copy between devices.
    pub(crate) fn side(self) -> Side {
        let server = std::sync::Arc::clone(self.storage.device.server());
        Side { server, region: self.region, _memory: Box::new(self.storage.clone()) }
    }
}

/// The bytes that an allocation of `len` elements needs.
#[inline]
pub(crate) fn size_of_elements<T>(len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGNMENT {
        let message = format!("buffers are aligned to {ALIGNMENT} bytes, not {}", align_of::<T>());
        return Err(Error::invalid(message));
    }
    len.checked_mul(size_of::<T>()).ok_or_else(|| {
        let message = format!("{len} elements of {} bytes overflow a size", size_of::<T>());
        Error::new(crate::ErrorKind::OutOfMemory, message)
    })
}

/// What the address of a buffer's first element must be a multiple of.
pub(crate) fn alignment_of_elements<T>() -> u64 {
    // A fill writes the widest words, of up to four bytes, that an element divides into.
    align_of::<T>().max(1 << size_of::<T>().max(1).trailing_zeros().min(2)) as u64
}

impl<T: Pod> Buffer<T> {
    /// The same memory as elements of another type, like a clone in every other way. The bytes
    /// must divide into such elements, and be aligned for them.
    ///
    /// ```
    /// # let stream = streamfence::open("auto")?.stream()?;
    /// let bits = stream.upload(&[1.0f32])?.cast::<u32>()?;
    /// assert_eq!(stream.download(&bits)?.wait_sync()?, [1.0f32.to_bits()]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn cast<U: Pod>(&self) -> Result<Buffer<U>> {
        let (Region { address, bytes, .. }, size) = (self.region, size_of::<U>());
        let alignment = alignment_of_elements::<U>();
        if !bytes.is_multiple_of(size) || (bytes > 0 && !address.0.is_multiple_of(alignment)) {
            return Err(Error::invalid(format!(
                "cannot cast {bytes} bytes at {:#x} to `{}`, which has {size} bytes and must be \
                 aligned to {alignment}",
                address.0,
                std::any::type_name::<U>()
            )));
        }
        let (storage, len) = (self.storage.clone(), bytes / size.max(1));
        Ok(Buffer { storage, region: self.region, len, element: PhantomData })
    }

    /// `storage` allocates so many bytes. Its result fits in registers, which a buffer's would not.
    #[inline(always)]
    pub(crate) fn allocate(
        device: &Device,
        len: usize,
        storage: impl FnOnce(usize) -> Result<SharedStorage>,
    ) -> Result<Self> {
        device.server().health()?;
        let bytes = size_of_elements::<T>(len)?;
        let storage = storage(bytes)?;
        let region = storage.first(bytes);
        Ok(Self { storage, region, len, element: PhantomData })
    }

    /// The region must be within the storage, and hold `len` elements exactly.
    pub(crate) fn within(storage: SharedStorage, region: Region, len: usize) -> Self {
        Self { storage, region, len, element: PhantomData }
    }

    /// The memory must hold `len` elements exactly.
    pub(crate) fn adopt(device: &Device, memory: AdoptedMemory, len: usize) -> Self {
        let (storage, region) = SharedStorage::adopt(device, memory);
        Self { storage, region, len, element: PhantomData }
    }
}

impl<T> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.storage.device
    }

    /// A buffer of some of these elements, in the same memory. Work on disjoint slices is
    /// independent.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&start) => start as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            let message =
                format!("cannot slice {start}..{end} of a buffer of {} elements", self.len);
            return Err(Error::invalid(message));
        }
        let len = (end - start) as usize;
        let address = self.region.at(start as usize * size_of::<T>());
        let region = Region { address, bytes: len * size_of::<T>(), ..self.region };
        Ok(Self { region, len, ..self.clone() })
    }

    /// As a kernel argument that is read and written, like `&mut buffer` but for shared storage.
    #[inline]
    pub fn read_write(&self) -> BufferArg<'_> {
        BufferArg(self.access(Mode::ReadWrite))
    }

    /// As a kernel argument of which every byte is written and none is read. That clears the mark
    /// that failed work leaves on the bytes that it was to write.
    #[inline]
    pub fn overwrite(&self) -> BufferArg<'_> {
        BufferArg(self.access(Mode::Overwrite))
    }

    /// As a kernel argument in a pool that many streams share, such as a paged key-value cache. The
    /// kernel may read and write it, and takes no turns with other streams' unordered uses.
    ///
    /// | An unordered use | |
    /// |---|---|
    /// | follows | its stream's earlier work, and the earlier ordered reads and writes of any stream |
    /// | is followed by | later ordered reads and writes, and the reuse of the memory |
    /// | on marked bytes | fails its stream, like a read |
    /// | if it fails or is skipped | marks nothing, so the pool's other users go on |
    ///
    /// Whoever launches the kernel promises that unordered uses on other streams do not race with
    /// it: they touch other pages, say, or a fence lies between.
    ///
    /// ```
    /// # use streamfence::{Fence, LaunchConfig};
    /// # let device = streamfence::open("auto")?;
    /// let source = r#"extern "C" __global__ void set(int* pool, int page) { pool[page] = 7; }"#;
    /// let set = device.compile(source)?.kernel("set")?;
    /// let (held, free, one) = (device.stream()?, device.stream()?, LaunchConfig::new([1; 3], [1; 3]));
    /// let (pool, (signal, gate)) = (free.zeros::<i32>(2)?, Fence::manual());
    /// gate.wait_async(&held)?;
    /// // SAFETY: the arguments match, and each stream has a page of its own.
    /// unsafe {
    ///     held.launch(&set, one, (pool.unordered(), 0))?;
    ///     free.launch(&set, one, (pool.unordered(), 1))?;
    /// }
    /// free.synchronize()?; // It does not wait for the held stream.
    /// signal.complete();
    /// assert_eq!(free.download(&pool)?.wait_sync()?, [7, 7]); // This does.
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    #[inline]
    pub fn unordered(&self) -> BufferArg<'_> {
        BufferArg(self.access(Mode::Unordered))
    }

    #[inline]
    pub(crate) fn access(&self, mode: Mode) -> Access<'_> {
        Access { storage: &self.storage, region: self.region, mode }
    }
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { storage: self.storage.clone(), ..*self }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (element, address) = (std::any::type_name::<T>(), self.region.address.0);
        write!(
            f,
            "Buffer([{element}; {}] at {address:#x} on {})",
            self.len,
            self.device().info().spec()
        )
    }
}
