//! Making a stream's fences.

use std::collections::VecDeque;
use std::sync::Arc;

use super::lane::{Inbox, Lane};
use crate::Fence;
use crate::fence::{FenceSource, Place, WeakFence};

/// The users' fences that may be open, for an abort to fail.
#[derive(Default)]
pub(super) struct OpenFences {
    all: VecDeque<WeakFence>,
    /// The command that the last of them stands behind, if it can be handed out again.
    last_behind: Option<u64>,
}

impl OpenFences {
    pub(super) fn held(&self) -> Vec<Fence> {
        self.all.iter().filter_map(WeakFence::upgrade).collect()
    }

    pub(super) fn trim(&mut self) {
        self.forget_resolved();
        self.all.shrink_to_fit();
    }

    fn forget_resolved(&mut self) {
        let is_over = |fence: &mut WeakFence| fence.upgrade().is_none_or(|f| f.is_resolved());
        while self.all.pop_front_if(is_over).is_some() {}
    }
}

impl Lane {
    /// A fence behind all that has been submitted.
    pub(crate) fn fence(self: &Arc<Self>) -> Fence {
        if let Err(error) = self.server.driver.origin.check() {
            return Fence::resolved(Err(error));
        }
        let mut inbox = self.inbox.lock();
        if let Some(verdict) = &inbox.verdict {
            return Fence::resolved(self.server.driver.check().and(verdict.clone()));
        }
        inbox.fences.forget_resolved();
        if inbox.fences.all.is_empty() && self.has_passed(inbox.submitted) {
            return Fence::resolved(Ok(()));
        }
        // Sharing the last fence bounds how many a held stream can collect.
        if inbox.fences.last_behind == Some(inbox.submitted)
            && let Some(fence) = inbox.fences.all.back().and_then(|fence| fence.upgrade())
        {
            return fence;
        }
        let fence = self.append_fence(&mut inbox);
        self.unlock_and_nudge(inbox);
        fence
    }

    /// A fence that resolves, well or badly, when command `number` is done or the lane is aborted.
    pub(crate) fn fence_at(self: &Arc<Self>, number: u64) -> Fence {
        let mut inbox = self.inbox.lock();
        if let Some(verdict) = &inbox.verdict {
            return Fence::resolved(verdict.clone());
        }
        let fence = self.register_fence(&mut inbox);
        self.post(&mut inbox).add_fence(number, fence.clone());
        self.unlock_and_nudge(inbox);
        fence
    }

    pub(super) fn append_fence(self: &Arc<Self>, inbox: &mut Inbox) -> Fence {
        let fence = self.register_fence(inbox);
        let last = inbox.submitted;
        inbox.fences.last_behind = Some(last);
        self.post(inbox).add_fence(last, fence.clone());
        fence
    }

    pub(super) fn register_fence(self: &Arc<Self>, inbox: &mut Inbox) -> Fence {
        inbox.fences.forget_resolved();
        let place = Place { lane: self.id, number: inbox.submitted };
        let fence = Fence::new(
            FenceSource::Stream(Arc::downgrade(self) as _, place),
            Some(self.server.kin),
            self.waiting.waiter_spin,
        );
        inbox.fences.all.push_back(fence.downgrade());
        inbox.fences.last_behind = None;
        fence
    }

    /// Has `fence` resolve when command `number` is done, however long ago that was submitted.
    pub(super) fn request(self: &Arc<Self>, number: u64, fence: Fence) {
        let mut inbox = self.inbox.lock();
        if inbox.verdict.is_none() {
            self.post(&mut inbox).add_fence(number, fence);
            return self.unlock_and_nudge(inbox);
        }
        drop(inbox);
        // After an abort the command may still be running, and the follower is aborted as well.
        if self.check_aborted().is_ok() {
            fence.resolve(Ok(()));
        }
    }
}
