//! The resolving end of a manual fence.

use super::Fence;
use crate::{BoxError, Error, ErrorKind};

/// Resolves the fence that [`Fence::manual`] gave with it. Dropping it unused fails the fence with
/// [`ErrorKind::Abandoned`].
#[derive(Debug)]
#[must_use = "dropping a signal fails its fence"]
pub struct Signal(Fence);

impl Signal {
    pub(super) fn new(fence: Fence) -> Self {
        Self(fence)
    }

    /// Completes the fence.
    pub fn complete(self) {
        self.0.resolve(Ok(()));
    }

    /// Fails the fence. An [`Error`] is passed on as it is; anything else becomes the source of an
    /// [`ErrorKind::Task`].
    pub fn fail(self, error: impl Into<BoxError>) {
        let error = error.into().downcast().map_or_else(Error::task, |ours| *ours);
        self.0.resolve(Err(error));
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        if !self.0.is_resolved() {
            let message = "the signal of a manual fence was dropped without `complete` or `fail`";
            self.0.resolve(Err(Error::new(ErrorKind::Abandoned, message)));
        }
    }
}
