//! Allocating buffers, and moving bytes to, from and between them.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::Stream;
use crate::backend::Pattern;
use crate::buffer::Access;
use crate::error::Site;
use crate::memory::{Budget, CHUNK, Mode, Permit};
use crate::pending::Slot;
use crate::server::{Chunk, Download, Feed, Op, Sink, Upload};
use crate::sync::Mutex;
use crate::{Buffer, Error, ErrorKind, Fence, Pending, Result};

/// The staging that an upload cycles through if it cannot all be staged.
const WINDOW: usize = 8 * CHUNK;
/// A wide fill uploads about this much, and copies the rest on the device.
const SEED: usize = 4 << 10;

impl Stream {
    /// Allocates a buffer whose bytes are arbitrary. It may be memory that this stream's earlier
    /// work is still using, so another stream's first use of it may wait for that work.
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.operation(&"alloc", |_| Buffer::allocate(self.device(), self.lane(), len))
    }

    /// Allocates a buffer of zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.operation(&"zeros", |site| {
            let buffer = Buffer::allocate(self.device(), self.lane(), len)?;
            self.fill_bytes(buffer.access(Mode::Overwrite), &[0], site).map(|()| buffer)
        })
    }

    /// Allocates a buffer and writes `data` to it. See [`write`](Self::write).
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.operation(&"upload", |site| {
            let buffer = Buffer::allocate(self.device(), self.lane(), data.len())?;
            self.write_bytes(buffer.access(Mode::Overwrite), bytes_of(data), site).map(|()| buffer)
        })
    }

    /// Queues a write of `data` to a buffer of the same length.
    ///
    /// The data is copied before the call returns. More than the queue's bound in bytes goes in
    /// chunks, and the call lasts until the device has taken all but the last few.
    #[track_caller]
    pub fn write<T: Pod>(&self, to: &mut Buffer<T>, data: &[T]) -> Result<()> {
        self.operation(&"write", |site| {
            same_length(to.len(), data.len())?;
            self.write_bytes(to.access(Mode::Overwrite), bytes_of(data), site)
        })
    }

    /// Queues setting every element to `value`, which has at most 2 MiB.
    #[track_caller]
    pub fn fill<T: Pod>(&self, to: &mut Buffer<T>, value: T) -> Result<()> {
        self.operation(&"fill", |site| {
            self.fill_bytes(to.access(Mode::Overwrite), bytemuck::bytes_of(&value), site)
        })
    }

    /// Queues a copy between buffers of the same length, which must not overlap.
    #[track_caller]
    pub fn copy<T: Pod>(&self, to: &mut Buffer<T>, from: &Buffer<T>) -> Result<()> {
        self.operation(&"copy", |site| {
            same_length(to.len(), from.len())?;
            if to.device() != from.device() {
                let message =
                    "the buffers are on different devices; download one and write the other";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            let mut accesses = [to.access(Mode::Overwrite), from.access(Mode::Read)];
            let [to, from] = accesses.map(|access| access.region);
            if !self.has_bytes(accesses[0])? {
                return Ok(());
            }
            if to.address.0.abs_diff(from.address.0) < to.bytes as u64 {
                return Err(Error::invalid("the two slices overlap; copy through another buffer"));
            }
            if let Some(branch) = &self.handle.branch {
                return branch.copy(accesses, site);
            }
            self.submit(Op::Copy { to, from }, site, &mut accesses)
        })
    }

    /// Queues a read of the whole buffer.
    #[track_caller]
    pub fn download<T: Pod + Send>(&self, from: &Buffer<T>) -> Result<Pending<Vec<T>>> {
        self.operation(&"download", |site| {
            let elements = bytemuck::try_zeroed_vec(from.len()).map_err(|()| {
                let message = format!("the host has no memory for {} elements", from.len());
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
            let slot = Arc::new(Mutex::new(Some(elements)));
            let fence = self.read_bytes(from.access(Mode::Read), &slot, site)?;
            Ok(Pending::new(fence, slot))
        })
    }

    /// Reads a buffer into a slice of the same length, and blocks until that is done. After an
    /// error, the slice may be partly written.
    #[track_caller]
    pub fn read_into<T: Pod>(&self, from: &Buffer<T>, to: &mut [T]) -> Result<()> {
        let mut loan = None;
        let fence = self.operation(&"read_into", |site| {
            same_length(to.len(), from.len())?;
            let Loan(sink) = loan.insert(Loan::new(bytes_of_mut(to)));
            self.read_bytes(from.access(Mode::Read), sink, site)
        })?;
        fence.wait_sync()
    }

    /// Checks a buffer, and returns whether there is anything to do for it.
    fn has_bytes(&self, access: Access<'_>) -> Result<bool> {
        self.check_buffers(&[access])?;
        self.device().health()?;
        Ok(access.region.bytes > 0)
    }

    fn read_bytes(
        &self,
        from: Access<'_>,
        sink: &Arc<impl Sink + 'static>,
        site: &Site,
    ) -> Result<Fence> {
        if !self.has_bytes(from)? {
            return Ok(self.fence());
        }
        let op = Op::Download(Download::new(from.region, Arc::downgrade(sink) as _));
        let mut slot = self.lane().admit(self.blocks)?;
        slot.submit(op, site.clone(), &mut [from]);
        Ok(slot.fence())
    }

    /// The room that an upload of this size takes in the queue.
    pub(super) fn window(&self, bytes: usize) -> usize {
        let limit = self.lane().server.config.queue_bytes;
        if bytes <= limit { bytes } else { limit.min(WINDOW) }
    }

    fn write_bytes(&self, to: Access<'_>, data: &[u8], site: &Site) -> Result<()> {
        if !self.has_bytes(to)? {
            return Ok(());
        }
        let (lane, window) = (self.lane(), self.window(data.len()));
        if window < data.len() && !self.blocks && !lane.is_empty() {
            let message = format!(
                "{} bytes are more than `Config::queue_bytes`, so they must wait for the stream's \
                 earlier work; await `Stream::room`",
                data.len()
            );
            return Err(Error::new(ErrorKind::QueueFull, message));
        }
        let room = lane.staged.acquire(window, self.blocks)?;
        let size = if window < data.len() { window.div_ceil(4).min(CHUNK) } else { CHUNK };
        if data.len() <= size {
            let upload = Upload::new(to.region, self.stage(data, Some(room))?, None);
            return self.submit(Op::Upload(upload), site, &mut [to]);
        }
        let feed = Arc::new(Feed { window: Budget::within(room), chunks: Mutex::default() });
        let stage = |piece: &[u8]| self.stage(piece, Some(feed.window.acquire(piece.len(), true)?));
        let (first, rest) = data.split_at(size);
        let upload = Upload::new(to.region, stage(first)?, Some(Arc::clone(&feed)));
        self.submit(Op::Upload(upload), site, &mut [to])?;
        for piece in rest.chunks(size) {
            let chunk = stage(piece);
            let failed = chunk.is_err();
            feed.chunks.lock().push_back(chunk);
            lane.nudge();
            if failed {
                // The command is queued, so the failure is the stream's, unless the server is gone.
                return self.device().health();
            }
        }
        Ok(())
    }

    fn stage(&self, data: &[u8], room: Option<Permit>) -> Result<Chunk> {
        let mut staged = self.lane().server.staging.take(data.len())?;
        staged.bytes().copy_from_slice(data);
        Ok(Chunk { staged, _room: room })
    }

    fn fill_bytes(&self, to: Access<'_>, element: &[u8], site: &Site) -> Result<()> {
        if !self.has_bytes(to)? {
            return Ok(());
        }
        if let Some(branch) = &self.handle.branch {
            return branch.fill(to, pattern_of(element), element, site);
        }
        let op = match pattern_of(element) {
            Some(pattern) => Op::Fill { to: to.region, pattern },
            None if element.len() > CHUNK => {
                let message =
                    format!("the element has {} bytes, and the limit is 2 MiB", element.len());
                return Err(Error::invalid(message));
            }
            None => {
                let seed = element.repeat((to.region.bytes.min(SEED) / element.len()).max(1));
                // A small seed is like a launch's arguments: the bound on commands covers it.
                let room = (seed.len() > SEED)
                    .then(|| self.lane().staged.acquire(self.window(seed.len()), self.blocks));
                Op::Repeat { to: to.region, seed: Some(self.stage(&seed, room.transpose()?)?) }
            }
        };
        self.submit(op, site, &mut [to])
    }
}

/// The narrowest pattern whose repeats make up `element`.
fn pattern_of(element: &[u8]) -> Option<Pattern> {
    let repeats =
        |width: &usize| element.chunks(*width).all(|part| Some(part) == element.get(..*width));
    Some(Pattern::of(&element[..[1, 2, 4].into_iter().find(repeats)?]))
}

fn same_length(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the destination has {to} elements and the source has {from}; slice the longer one"
    )))
}

/// Unlike a plain cast, these take elements of no size.
fn bytes_of<T: Pod>(elements: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(elements).unwrap_or_default()
}

fn bytes_of_mut<T: Pod>(elements: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(elements).unwrap_or_default()
}

impl<T: Pod + Send> Sink for Slot<Vec<T>> {
    fn put(&self, offset: usize, bytes: &[u8]) {
        if let Some(elements) = &mut *self.lock() {
            bytes_of_mut(elements)[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

/// A caller's slice, lent to the server until this is dropped. A fence can fail while a chunk is
/// still landing, so the end of the wait alone would not end the server's access.
struct Loan(Arc<Slot<Lent>>);

struct Lent(NonNull<[u8]>);

// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for Lent {}

impl Loan {
    /// The caller drops the loan before it touches `bytes` again.
    fn new(bytes: &mut [u8]) -> Self {
        Self(Arc::new(Mutex::new(Some(Lent(bytes.into())))))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}

impl Sink for Slot<Lent> {
    fn put(&self, offset: usize, bytes: &[u8]) {
        if let Some(Lent(slice)) = &mut *self.lock() {
            // SAFETY: the loan has not ended, and cannot while the lock is held.
            let slice = unsafe { slice.as_mut() };
            slice[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}
