//! Moving bytes from the host to buffers.

use std::sync::Arc;

use bytemuck::Pod;

use super::Stream;
use super::transfer::same_length;
use crate::handles::buffer::Access;
use crate::memory::{Budget, CHUNK, Mode, Permit};
use crate::server::commands::download::ReadPinned;
use crate::server::commands::upload::{
    Chunk, Feed, TINY, Upload, WINDOW, WritePinned, bytes_of, chunk_size,
};
use crate::util::error::Site;
use crate::util::sync::Mutex;
use crate::{Buffer, Error, ErrorKind, Pending, Pinned, Result};

impl Stream {
    /// Allocates a buffer and writes `data` to it. See [`write`](Self::write).
    #[track_caller]
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        self.operation(&"upload", |site| {
            let buffer = self.allocate(data.len(), site.location())?;
            self.write_bytes(buffer.access(Mode::Overwrite), bytes_of(data), site).map(|()| buffer)
        })
    }

    /// Queues a write of `data` to a buffer of the same length.
    ///
    /// The data is copied before the call returns, by several threads if there is much. More than
    /// the queue's bound in bytes goes in chunks, and the call lasts until the device has taken all
    /// but the last few.
    ///
    /// ```
    /// # let stream = streamfence::open("auto")?.stream()?;
    /// let buffer = stream.upload(&[1, 2, 3])?;
    /// stream.write(&mut buffer.slice(1..)?, &[8, 9])?;
    /// let mut host = [0; 3];
    /// stream.read_into(&buffer, &mut host)?;
    /// assert_eq!(host, [1, 8, 9]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    #[track_caller]
    pub fn write<T: Pod>(&self, to: &mut Buffer<T>, data: &[T]) -> Result<()> {
        self.operation(&"write", |site| {
            same_length(to.len(), data.len())?;
            self.write_bytes(to.access(Mode::Overwrite), bytes_of(data), site)
        })
    }

    /// Allocates a buffer and writes `data` to it. See [`write_vec`](Self::write_vec).
    #[track_caller]
    pub fn upload_vec<T: Pod + Send + Sync>(&self, data: Vec<T>) -> Result<Buffer<T>> {
        self.operation(&"upload_vec", |site| {
            let buffer = self.allocate(data.len(), site.location())?;
            self.write_owned(buffer.access(Mode::Overwrite), data, site).map(|()| buffer)
        })
    }

    /// Like [`write`](Self::write), but copies nothing on this thread, and needs only one command's
    /// room whatever the size. The vector is dropped once it has been staged, or on any error.
    #[track_caller]
    pub fn write_vec<T: Pod + Send + Sync>(&self, to: &mut Buffer<T>, data: Vec<T>) -> Result<()> {
        self.operation(&"write_vec", |site| {
            same_length(to.len(), data.len())?;
            self.write_owned(to.access(Mode::Overwrite), data, site)
        })
    }

    /// Queues a write straight from pinned memory to a buffer of the same length. It needs one
    /// command's room.
    ///
    /// The memory comes back unchanged through the [`Pending`]. If that is dropped, or on any error,
    /// it goes back to the pool once the device is done with it.
    #[track_caller]
    pub fn write_pinned<T: Pod>(
        &self,
        to: &mut Buffer<T>,
        data: Pinned<T>,
    ) -> Result<Pending<Pinned<T>>> {
        self.operation(&"write_pinned", |site| {
            same_length(to.len(), data.len())?;
            self.move_pinned(to.access(Mode::Overwrite), data, site)
        })
    }

    /// Queues a transfer between a buffer and pinned memory, in the direction that the access gives.
    pub(super) fn move_pinned<T>(
        &self,
        access: Access<'_>,
        pinned: Pinned<T>,
        site: &Site,
    ) -> Result<Pending<Pinned<T>>> {
        self.check_device(pinned.device(), "the pinned memory")?;
        let fence = match (self.has_bytes(access)?, pinned.memory.clone()) {
            (true, Some(host)) if access.mode.writes() => {
                self.submit_fenced(WritePinned(host), site, access)?
            }
            (true, Some(host)) => self.submit_fenced(ReadPinned(host), site, access)?,
            _ => self.fence(),
        };
        Ok(Pending::new(fence, Arc::new(Mutex::new(Some(pinned)))))
    }

    /// The room that an upload of this size takes in the queue.
    pub(super) fn window(&self, bytes: usize) -> usize {
        let limit = self.lane().server.config.queue_bytes;
        if bytes <= limit { bytes } else { limit.min(WINDOW) }
    }

    pub(super) fn stage(&self, data: &[u8], room: Option<Permit>) -> Result<Chunk> {
        Ok(Chunk::new(self.lane().server.staging.take(data.len())?, data, 0, room))
    }

    fn write_owned<T>(&self, to: Access<'_>, data: Vec<T>, site: &Site) -> Result<()>
    where
        T: Pod + Send + Sync,
    {
        if !self.has_bytes(to)? {
            return Ok(());
        }
        self.submit(Upload::owned(data), site, &mut [to])
    }

    fn write_bytes(&self, to: Access<'_>, data: &[u8], site: &Site) -> Result<()> {
        if !self.has_bytes(to)? {
            return Ok(());
        }
        let (lane, window) = (self.lane(), self.window(data.len()));
        if window < data.len() && !self.blocks && !lane.is_empty() {
            let message = format!(
                "{} bytes are more than `Config::queue_bytes`, so they must wait for the stream's \
                 earlier work; await `Stream::room`, or use `Stream::write_vec`",
                data.len()
            );
            return Err(Error::new(ErrorKind::QueueFull, message));
        }
        let room = lane.staged.acquire(window, self.blocks)?;
        if data.len() <= TINY.min(window) && lane.server.has_batched_transfers() {
            return self.submit(Upload::tiny(data, room), site, &mut [to]);
        }
        let size = if window < data.len() { chunk_size(window) } else { CHUNK };
        if data.len() <= size {
            let upload = Upload::whole(self.stage(data, Some(room))?);
            return self.submit(upload, site, &mut [to]);
        }
        let feed = Feed::new(Budget::within(room));
        self.submit(Upload::fed(&feed), site, &mut [to])?;
        // The command is queued, so a failure is the stream's, unless the server is gone.
        if feed.supply(lane, data, size) { Ok(()) } else { self.device().health() }
    }
}
