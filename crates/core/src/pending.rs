//! A value that becomes available with a fence.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::sync::Mutex;
use crate::{Error, Fence, FenceFuture, Result};

/// Where the value waits. The server may still be filling it in.
pub(crate) type Slot<T> = Mutex<Option<T>>;

/// A value that is handed over once its work is done, by [`wait_sync`](Self::wait_sync) or
/// `.await`. Dropping it discards the value and cancels nothing.
#[must_use = "the value, or the failure, comes from waiting"]
pub struct Pending<T> {
    fence: Fence,
    slot: Arc<Slot<T>>,
}

impl<T> Pending<T> {
    pub(crate) fn new(fence: Fence, slot: Arc<Slot<T>>) -> Self {
        Self { fence, slot }
    }

    /// Blocks this thread until the work is done.
    pub fn wait_sync(self) -> Result<T> {
        self.fence.wait_sync()?;
        take(&self.slot)
    }

    /// The fence that the value waits for.
    pub fn fence(&self) -> Fence {
        self.fence.clone()
    }
}

fn take<T>(slot: &Slot<T>) -> Result<T> {
    let value = slot.lock().take();
    value.ok_or_else(|| Error::invalid("this future has already given its value"))
}

impl<T> IntoFuture for Pending<T> {
    type Output = Result<T>;
    type IntoFuture = PendingFuture<T>;

    fn into_future(self) -> PendingFuture<T> {
        PendingFuture { done: self.fence.into_future(), slot: self.slot }
    }
}

/// The future of a [`Pending`]. Polling never blocks. Dropping it discards the value and cancels
/// nothing.
#[must_use = "futures do nothing unless awaited"]
pub struct PendingFuture<T> {
    done: FenceFuture,
    slot: Arc<Slot<T>>,
}

impl<T> Future for PendingFuture<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let outcome = ready!(Pin::new(&mut self.done).poll(context));
        Poll::Ready(outcome.and_then(|()| take(&self.slot)))
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.fence).finish()
    }
}

impl<T> fmt::Debug for PendingFuture<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PendingFuture").field(&self.done).finish()
    }
}
