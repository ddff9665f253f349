//! Freeing that stalls the device, and so waits until that is idle, or until too much has gathered.
//!
//! A device is idle when it has nothing to run. A stream that is held on the host does not count,
//! whatever is queued on it. One helper looks for such a moment, so streams pay nothing meanwhile.

mod jobs;
mod leaving;
mod sweep;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use jobs::IdleJobs;
pub(super) use leaving::Leavers;
pub(crate) use leaving::Leaving;

use super::Server;
use super::modules::Loaded;
use crate::driver::Mapping;
use crate::util::helpers::HelperPool;

/// A device keeps this many sets of unused shared events, and then makes no more.
const MOST_UNUSED_EVENTS: usize = 16;
/// Freeing begins on a busy device once this much shared memory waits, or this share of the limit.
const MOST_BYTES: usize = 256 << 20;
const MOST_SHARE: usize = 8;
/// The helper looks at a busy device after this share of its wait so far, within the bounds below.
const LOOK_SHARE: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(crate) enum IdleJob {
    /// Commands and graphs name kernels without owning them, so a [`sweep`] comes first.
    Unload(Loaded),
    /// Unloads the second forms that are left when the device has stopped. As a job, it comes after
    /// any sweep that is still destroying graphs which name them.
    UnloadSecondForms,
    /// Unpins the free segments of pinned memory.
    Unpin,
    /// Frees or closes memory that processes share. No work uses it any more.
    Unmap(Mapping, Option<Leaving>),
    /// Destroys events that processes share.
    DestroyEvents(Box<dyn Send>),
}

pub(super) fn jobs_for(memory_limit: usize) -> IdleJobs<IdleJob> {
    IdleJobs::new(MOST_BYTES.min(memory_limit.div_ceil(MOST_SHARE)))
}

impl Server {
    /// Has a helper do `job` when the device is next idle.
    pub(crate) fn when_idle(self: &Arc<Self>, job: IdleJob) {
        let bytes = if let IdleJob::Unmap(mapping, _) = &job { mapping.bytes } else { 0 };
        if self.idle_jobs.add(job, bytes) {
            let server = Arc::clone(self);
            HelperPool::Background.spawn_for(self.id, move || server.run_idle_jobs());
        }
    }

    /// Unpins free memory on this thread if the device is idle, and else when it next is.
    pub(crate) fn unpin(self: &Arc<Self>) {
        if self.is_idle() {
            self.staging.trim();
        } else if self.idle_jobs.count(|job| matches!(job, IdleJob::Unpin)) == 0 {
            self.when_idle(IdleJob::Unpin);
        }
    }

    pub(crate) fn may_share_events(&self) -> bool {
        self.idle_jobs.count(|job| matches!(job, IdleJob::DestroyEvents(_))) < MOST_UNUSED_EVENTS
    }

    /// A hint. Nothing is safe or unsafe for its sake.
    fn is_idle(&self) -> bool {
        self.is_idle_but_for(None)
    }

    /// Looks at each stream but the one with this id, under that stream's lock.
    pub(super) fn is_idle_but_for(&self, stream: Option<u64>) -> bool {
        self.registry.lanes().iter().all(|lane| Some(lane.id) == stream || lane.is_off_device())
    }

    /// Returns when no job is left.
    fn run_idle_jobs(self: &Arc<Self>) {
        let mut since = Instant::now();
        while let Some(due) = self.idle_jobs.look() {
            let is_urgent = due.is_urgent;
            if is_urgent || self.is_idle() {
                let ready = self.sweep(self.idle_jobs.take(due), is_urgent);
                ready.into_iter().for_each(|job| self.run_idle_job(job));
                since = Instant::now();
            } else {
                let pause = since.elapsed() / LOOK_SHARE;
                self.idle_jobs.rest(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            }
        }
    }

    fn run_idle_job(&self, job: IdleJob) {
        match job {
            IdleJob::Unload(module) => self.modules.unload(module),
            IdleJob::UnloadSecondForms => self.modules.unload_second_forms(),
            IdleJob::Unpin => self.staging.trim(),
            IdleJob::DestroyEvents(events) => drop(events),
            IdleJob::Unmap(mapping, _leaving) => {
                let counted = mapping.is_ours().then_some(mapping.bytes);
                drop(mapping);
                if let Some(bytes) = counted {
                    self.pool.release_apart(bytes);
                    self.trace_memory(&self.pool.stats());
                }
            }
        }
    }
}
