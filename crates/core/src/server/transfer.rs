//! Uploads and downloads on their way through the server, a chunk at a time.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::memory::{Budget, Permit, Region, Staged};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// Staged bytes, and the room that they take in their stream's queue.
pub(crate) struct Chunk {
    pub(crate) staged: Staged,
    pub(crate) _room: Option<Permit>,
}

/// The later chunks of a large upload, which its submitter stages while the first are on their way.
///
/// They share a window that the upload reserved before it was queued. If they competed for the
/// stream's room, commands behind the upload could take it all, and neither would ever finish.
pub(crate) struct Feed {
    pub(crate) window: Arc<Budget>,
    pub(crate) chunks: Mutex<VecDeque<Result<Chunk>>>,
}

pub(crate) struct Upload {
    pub(super) to: Region,
    pub(super) sent: usize,
    first: Option<Chunk>,
    rest: Option<Arc<Feed>>,
}

impl Upload {
    pub(crate) fn new(to: Region, first: Chunk, rest: Option<Arc<Feed>>) -> Self {
        Self { to, sent: 0, first: Some(first), rest }
    }

    pub(super) fn next_chunk(&mut self) -> Option<Result<Chunk>> {
        self.first.take().map(Ok).or_else(|| self.rest.as_ref()?.chunks.lock().pop_front())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // After an abort, the submitter may be waiting for room in the window.
        if let Some(feed) = &self.rest {
            feed.window.close(&Error::untraced(ErrorKind::Shutdown, "the upload was dropped"));
        }
    }
}

/// Where downloaded bytes end up.
pub(crate) trait Sink: Send + Sync {
    fn put(&self, offset: usize, bytes: &[u8]);
}

pub(crate) struct Download {
    pub(super) from: Region,
    pub(super) received: usize,
    /// Weak, so that a result that nobody wants is neither kept nor copied.
    pub(super) sink: Weak<dyn Sink>,
}

impl Download {
    pub(crate) fn new(from: Region, sink: Weak<dyn Sink>) -> Self {
        Self { from, received: 0, sink }
    }
}

/// A downloaded chunk that has yet to be copied out of pinned memory.
pub(super) struct Landing {
    pub(super) staged: Staged,
    pub(super) offset: usize,
    /// None if the driver refused the copy.
    pub(super) sink: Option<Weak<dyn Sink>>,
}

impl Landing {
    /// The device's copy must have finished.
    pub(super) fn deliver(mut self) {
        if let Some(sink) = self.sink.and_then(|sink| sink.upgrade()) {
            sink.put(self.offset, self.staged.bytes());
        }
    }
}
