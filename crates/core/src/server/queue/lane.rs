//! The shared half of a stream: where submitters, the server and other streams meet.

use std::any::Any;
use std::mem;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::command_buffer::CommandBuffer;
use super::fences::OpenFences;
use super::interrupts::Interrupts;
use super::seat::Seat;
use crate::driver::NativeStream;
use crate::memory::{Budget, StreamCache, Timeline};
use crate::server::Server;
use crate::server::issue::{CallThread, Errands, Issuer, Waiting};
use crate::server::journal::Track;
use crate::util::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::util::sync::atomic::{AtomicBool, AtomicU64};
use crate::util::sync::{Mutex, lock, unique_id};
use crate::{Error, ErrorKind, Fence, Result, StreamFlags, StreamHandle, StreamOptions};

/// One lock, the inbox's, orders all that enters a stream. The stream's other half, its [`Issuer`],
/// has no lock: it is either owned by one thread, or lies in the inbox. [`Seat`] has the protocol.
pub(crate) struct Lane {
    pub(crate) id: u64,
    pub(crate) server: Arc<Server>,
    pub(crate) options: StreamOptions,
    /// The driver's name for the stream, if it has one.
    pub(crate) handle: Option<StreamHandle>,
    pub(crate) track: Arc<Track>,
    pub(crate) staged: Arc<Budget>,
    pub(crate) cache: Arc<StreamCache<Lane>>,
    pub(crate) calls: CallThread,
    pub(crate) waiting: Waiting,
    pub(crate) errands: Errands,
    extension: std::sync::Mutex<Extension>,
    /// Hints that spare the issuer the lock. Each is set under it, with a nudge.
    wants_room: AtomicBool,
    aborted: AtomicBool,
    /// Whether others may queue work on the native stream at any time.
    shared: AtomicBool,
    /// Whether the last command issued left the stream failed. `completed` publishes it.
    failed: AtomicBool,
    pub(super) interrupts: Interrupts,
    pub(super) inbox: CachePadded<Mutex<Inbox>>,
    /// Copies of what the inbox says, for threads to spin on.
    has_commands: CachePadded<AtomicBool>,
    pub(super) seat: CachePadded<std::sync::atomic::AtomicU8>,
    /// The issuer's progress: the last command that it has dealt with, and that is done.
    issued: CachePadded<AtomicU64>,
    completed: CachePadded<AtomicU64>,
}

pub(super) struct Inbox {
    commands: CommandBuffer,
    /// The number of the last command. The first is 1.
    pub(super) submitted: u64,
    /// An earlier value of `issued`, so that submitters seldom read the issuer's cache line.
    issued_seen: u64,
    pub(super) issuer: Option<Box<Issuer>>,
    pub(super) seat: Seat,
    pub(super) nudged: bool,
    pub(super) is_summoned: bool,
    /// Why new commands are refused. The lane ends when it has finished the old ones.
    pub(super) refusal: Option<Error>,
    /// The outcome of every fence from now on, once the lane has ended or been aborted.
    pub(super) verdict: Option<Result<()>>,
    /// Whether every handle has gone.
    is_abandoned: bool,
    pub(super) fences: OpenFences,
    /// The fence of the last cancellation.
    pub(super) last_cancel: Option<Fence>,
    /// The latest points of a few other lanes that this one already follows.
    pub(super) followed: [(u64, u64); 4],
    /// Resolves when blocked submitters should try again.
    room: Option<Fence>,
}

impl Inbox {
    /// Sets the verdict, unless there is one. Buffers hold their lanes, and an error may own a
    /// buffer. So once nobody can ask for the verdict, it lets go of its source.
    pub(super) fn pass_verdict(&mut self, verdict: Option<Result<()>>) {
        self.verdict = self.verdict.take().or(verdict);
        if let Some(Err(cause)) = self.verdict.as_mut().filter(|_| self.is_abandoned) {
            *cause = cause.without_source();
        }
    }
}

/// Native objects that a feature keeps with a stream, until the stream ends.
pub(crate) trait LaneExtension: Any + Send {
    fn end(self: Box<Self>, server: &Arc<Server>);
}

/// Empty at first, and gone once the stream has ended.
type Extension = Option<Option<Box<dyn LaneExtension>>>;

/// The refusal of a stream or server that nobody can reach any more.
pub(crate) fn no_handles() -> Error {
    Error::untraced(ErrorKind::Shutdown, "every handle has been dropped")
}

impl Lane {
    pub(crate) fn new(
        server: &Arc<Server>,
        options: StreamOptions,
        stream: NativeStream,
        handle: Option<StreamHandle>,
    ) -> Arc<Self> {
        let lane = Self::without_issuer(server, options, handle);
        lane.leave(&mut lane.inbox.lock(), Issuer::new(Arc::clone(&lane), stream), Seat::Parked);
        lane
    }

    /// A lane that gives this error for every command and fence, and that the server does not know.
    pub(crate) fn refusing(server: &Arc<Server>, reason: Error) -> Arc<Self> {
        let lane = Self::without_issuer(server, StreamOptions::default(), None);
        lane.abort(&reason);
        lane
    }

    fn without_issuer(
        server: &Arc<Server>,
        options: StreamOptions,
        handle: Option<StreamHandle>,
    ) -> Arc<Self> {
        let inbox = Inbox {
            commands: CommandBuffer::default(),
            submitted: 0,
            issued_seen: 0,
            issuer: None,
            seat: Seat::Taken,
            is_summoned: false,
            nudged: false,
            refusal: None,
            verdict: None,
            is_abandoned: false,
            fences: OpenFences::default(),
            last_cancel: None,
            followed: Default::default(),
            room: None,
        };
        let id = unique_id();
        Arc::new(Self {
            id,
            track: Track::new(id, &options.label),
            server: Arc::clone(server),
            calls: CallThread::default(),
            errands: Errands::default(),
            waiting: Waiting::new(
                options.wait_policy.unwrap_or(server.config.wait_policy),
                server.cores,
            ),
            options,
            handle,
            staged: Budget::new(server.config.queue_bytes),
            cache: StreamCache::new(id),
            extension: Some(None).into(),
            wants_room: AtomicBool::new(false),
            aborted: AtomicBool::new(false),
            shared: AtomicBool::new(false),
            failed: AtomicBool::new(false),
            interrupts: Interrupts::default(),
            inbox: Mutex::new(inbox).into(),
            has_commands: AtomicBool::new(false).into(),
            seat: std::sync::atomic::AtomicU8::new(Seat::Taken as u8).into(),
            issued: AtomicU64::new(0).into(),
            completed: AtomicU64::new(0).into(),
        })
    }

    /// Calls `visit` with the extension, which it makes at first use. Gives nothing once the stream
    /// has ended.
    pub(crate) fn with_extension<E: LaneExtension + Default, T>(
        &self,
        visit: impl FnOnce(&mut E) -> Option<T>,
    ) -> Option<T> {
        let mut slot = lock(&self.extension);
        let extension: &mut dyn Any =
            &mut **slot.as_mut()?.get_or_insert_with(|| Box::<E>::default());
        visit(extension.downcast_mut()?)
    }

    pub(crate) fn end_extension(&self) {
        let extension = lock(&self.extension).take().flatten();
        extension.into_iter().for_each(|extension| extension.end(&self.server));
    }

    /// Whether server threads see to it ahead of others.
    pub(crate) fn is_urgent(&self) -> bool {
        self.options.priority < 0
    }

    /// Whether its independent commands may run side by side.
    #[inline]
    pub(crate) fn reorders(&self) -> bool {
        self.options.reorder && self.server.config.batching
    }

    /// Notes that others use the native stream, and returns whether that was known.
    pub(crate) fn share(&self) -> bool {
        self.shared.swap(true, Relaxed)
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }

    /// Whether the native stream may be captured. That would swallow the work of others who share
    /// it, and make the legacy stream fail if it takes turns with that.
    pub(crate) fn may_capture(&self) -> bool {
        self.server.info.capabilities.capture
            && self.server.config.batching
            && !self.is_shared()
            && self.options.flags.contains(StreamFlags::NON_BLOCKING)
    }

    /// The command buffer, to add to. The caller nudges the issuer.
    #[inline]
    pub(super) fn post<'a>(&self, inbox: &'a mut Inbox) -> &'a mut CommandBuffer {
        if inbox.commands.is_empty() {
            self.has_commands.store(true, Relaxed);
        }
        &mut inbox.commands
    }

    /// Swaps the command buffer for `empty`, and returns whether it had anything.
    #[inline]
    pub(crate) fn swap_commands(&self, empty: &mut CommandBuffer) -> bool {
        if !self.has_commands.load(Relaxed) {
            return false;
        }
        let mut inbox = self.inbox.lock();
        self.has_commands.store(false, Relaxed);
        mem::swap(&mut inbox.commands, empty);
        true
    }

    /// The last command that has been issued or skipped.
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Relaxed)
    }

    /// Commands that are submitted and not yet issued.
    pub(crate) fn queued(&self) -> usize {
        (self.inbox.lock().submitted - self.issued.load(Relaxed)) as usize
    }

    /// Commands that are issued and not yet seen to be done.
    pub(crate) fn in_flight(&self) -> usize {
        let completed = self.completed();
        (self.issued.load(Relaxed) - completed) as usize
    }

    pub(crate) fn submitted(&self) -> u64 {
        self.inbox.lock().submitted
    }

    /// Whether all that was submitted is done.
    pub(crate) fn is_empty(&self) -> bool {
        self.inbox.lock().submitted == self.completed()
    }

    pub(crate) fn is_finished(&self) -> bool {
        let inbox = self.inbox.lock();
        inbox.refusal.is_some() && inbox.submitted == self.completed()
    }

    #[inline]
    pub(super) fn has_room(&self, inbox: &mut Inbox) -> bool {
        let limit = self.server.config.queue_commands as u64;
        if inbox.submitted - inbox.issued_seen >= limit {
            inbox.issued_seen = self.issued.load(Relaxed);
        }
        inbox.submitted - inbox.issued_seen < limit
    }

    /// Nothing if a command would fit now, or else a fence after which to ask again.
    pub(crate) fn obstacle(&self) -> Result<Option<Fence>> {
        let mut inbox = self.inbox.lock();
        if let Some(refusal) = &inbox.refusal {
            return Err(refusal.clone());
        }
        if self.has_room(&mut inbox) {
            return Ok(None);
        }
        self.wants_room.store(true, Relaxed);
        // A parked issuer has no room to offer. One that is about to park must look again.
        inbox.nudged |= inbox.seat == Seat::Taken;
        Ok(Some(inbox.room.get_or_insert_with(Fence::on_host).clone()))
    }

    /// Wakes blocked submitters, if there are any and they can go on.
    pub(crate) fn offer_room(&self) {
        if !self.wants_room.load(Relaxed) {
            return;
        }
        let mut inbox = self.inbox.lock();
        if inbox.refusal.is_some() || self.has_room(&mut inbox) {
            self.wants_room.store(false, Relaxed);
            let room = inbox.room.take();
            drop(inbox);
            room.inspect(|room| room.resolve(Ok(())));
        }
    }

    /// Refuses new commands, and ends the lane when the old ones are done.
    pub(crate) fn close(self: &Arc<Self>, reason: &Error) {
        let mut inbox = self.inbox.lock();
        inbox.refusal.get_or_insert_with(|| reason.clone());
        self.unlock_and_nudge(inbox);
        self.offer_room();
        self.staged.close(reason);
    }

    /// Closes a lane that has no handle left.
    pub(crate) fn abandon(self: &Arc<Self>) {
        let mut inbox = self.inbox.lock();
        inbox.is_abandoned = true;
        inbox.pass_verdict(None);
        drop(inbox);
        self.close(&no_handles());
    }

    /// Ends the lane without finishing. Returns the open fences, for the caller to fail.
    pub(crate) fn abort(self: &Arc<Self>, reason: &Error) -> Vec<Fence> {
        let mut inbox = self.inbox.lock();
        if inbox.verdict.is_none() {
            inbox.verdict = Some(Err(reason.clone()));
            inbox.refusal = Some(reason.clone());
            self.aborted.store(true, Release);
        }
        let fences = inbox.fences.held();
        drop(inbox);
        self.close(reason);
        fences
    }

    /// Why the lane was aborted, if it was.
    #[inline]
    pub(crate) fn check_aborted(&self) -> Result<()> {
        if self.aborted.load(Acquire) {
            self.inbox.lock().verdict.clone().unwrap_or(Ok(()))
        } else {
            Ok(())
        }
    }

    /// Calls `visit`, under the lock, unless the lane has work or a thread.
    pub(crate) fn with_idle_issuer<T>(&self, visit: impl FnOnce(&mut Issuer) -> T) -> Option<T> {
        let mut inbox = self.inbox.lock();
        let is_empty = inbox.submitted == self.completed();
        inbox.issuer.as_deref_mut().filter(|_| is_empty).map(visit)
    }

    /// Whether it gives the device nothing to do: it is empty, or held on the host.
    pub(crate) fn is_off_device(&self) -> bool {
        let inbox = self.inbox.lock();
        let parked = inbox.issuer.as_ref().filter(|_| inbox.seat == Seat::Parked);
        inbox.submitted == self.completed() || parked.is_some_and(|issuer| !issuer.has_flight())
    }

    pub(crate) fn trim_inbox(&self) {
        let mut inbox = self.inbox.lock();
        inbox.commands.trim();
        inbox.fences.trim();
    }

    #[inline]
    pub(crate) fn set_issued(&self, number: u64) {
        self.issued.store(number, Relaxed);
    }

    #[inline]
    pub(crate) fn set_failed(&self, failed: bool) {
        // Submitters read this cache line, so it is written only for a change.
        if self.failed.load(Relaxed) != failed {
            self.failed.store(failed, Relaxed);
        }
    }

    /// Whether the last command, which has this number, is done and the stream healthy.
    pub(crate) fn has_passed(&self, last: u64) -> bool {
        self.completed() == last && !self.failed.load(Relaxed)
    }

    /// Counts an aborted lane's commands as done. The whole device has stopped.
    pub(crate) fn write_off(&self) {
        let last = self.inbox.lock().submitted;
        self.set_issued(last);
        self.set_completed(last);
    }

    pub(crate) fn set_completed(&self, number: u64) {
        self.completed.store(number, Release);
    }
}

impl Timeline for Lane {
    fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    /// Keyed calls gain more from getting the same blocks in every step.
    #[inline]
    fn rests_blocks(&self) -> bool {
        self.reorders() && !self.calls.has_keys()
    }
}
