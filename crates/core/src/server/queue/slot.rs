//! Submitting: room first, and then a number, a place and the dependencies in one step.

use std::mem::{self, ManuallyDrop};
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use super::command_buffer::CommandBuffer;
use super::lane::{Inbox, Lane};
use crate::backend::{PackedArgs, RawKernel};
use crate::fence::Place;
use crate::memory::{Mode, Point, Points, Region, Stripes, Uses};
use crate::server::commands::order::{ClearFailure, Dependency, Recover};
use crate::server::commands::timing::{ReadClock, Role, TimePoint};
use crate::server::commands::{Command, Effect, Op, Operands};
use crate::server::issue::{Issuer, has_just_waited};
use crate::server::journal::Event;
use crate::util::error::Site;
use crate::util::sync::{Mutex, MutexGuard};
use crate::{Error, ErrorKind, Fence, LaunchConfig, Result};

/// A command's access to a buffer, as its submitter declares it.
pub(crate) trait Declared<'a>: Copy {
    /// The record that all slices of the buffer share.
    fn uses(self) -> &'a Mutex<Uses<Lane>>;
    fn bytes(self) -> (Region, Mode);

    /// Tells allocations apart, and orders their locks.
    #[inline]
    fn key(self) -> *const Mutex<Uses<Lane>> {
        self.uses()
    }
}

/// Room for one command. The lane is locked until it is dropped.
pub(crate) struct Slot<'a> {
    // Fields drop in order, so the deferred steps run unlocked.
    pub(super) inbox: MutexGuard<'a, Inbox>,
    deferred: Deferred<'a>,
    /// Whether the submitter may be kept for the length of a driver call.
    blocks: bool,
}

/// What a submission leaves to do once its lane is unlocked. Nearly always that is nothing, so its
/// fields are dropped only where it runs.
struct Deferred<'a> {
    lane: &'a Arc<Lane>,
    needs_thread: bool,
    /// Present if the submitter issues its command itself.
    issuer: ManuallyDrop<Option<Box<Issuer>>>,
    /// Fences that other lanes must put behind their commands, for this one to follow.
    requests: ManuallyDrop<Vec<(Point<Lane>, Fence)>>,
}

impl Drop for Deferred<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.needs_thread || self.issuer.is_some() || !self.requests.is_empty() {
            self.run();
        }
    }
}

impl Deferred<'_> {
    #[inline(never)]
    fn run(&mut self) {
        self.lane.summon_if(self.needs_thread);
        self.issuer.take().into_iter().for_each(Issuer::issue_as_submitter);
        for (point, fence) in mem::take(&mut *self.requests) {
            point.timeline.request(point.number, fence);
        }
    }
}

impl Lane {
    /// Gets room for a command. Without any, blocks or gives `QueueFull`.
    #[inline(always)]
    pub(crate) fn admit(self: &Arc<Self>, blocks: bool) -> Result<Slot<'_>> {
        self.server.driver.origin.check()?;
        loop {
            let mut inbox = self.inbox.lock();
            if inbox.refusal.is_none() && self.has_room(&mut inbox) {
                return Ok(Slot::new(self, inbox, blocks));
            }
            drop(inbox);
            self.wait_for_room(blocks)?;
        }
    }

    /// Like [`admit`](Self::admit), for a proxy. The queue of the stream that it works for bounds its own.
    pub(crate) fn admit_proxy(self: &Arc<Self>) -> Result<Slot<'_>> {
        let inbox = self.inbox.lock();
        inbox.refusal.clone().map_or(Ok(()), Err)?;
        Ok(Slot::new(self, inbox, false))
    }

    #[cold]
    fn wait_for_room(&self, blocks: bool) -> Result<()> {
        match self.obstacle()? {
            None => Ok(()),
            Some(room) if blocks => room.wait_sync(),
            Some(_) => {
                let limit = self.server.config.queue_commands;
                let message = format!(
                    "the stream's queue holds its limit of {limit} commands; await `Stream::room`, \
                     or raise `Config::queue_commands`"
                );
                Err(Error::new(ErrorKind::QueueFull, message))
            }
        }
    }
}

impl<'a> Slot<'a> {
    #[inline(always)]
    pub(super) fn new(lane: &'a Arc<Lane>, inbox: MutexGuard<'a, Inbox>, blocks: bool) -> Self {
        let (issuer, requests) = Default::default();
        let deferred = Deferred { lane, needs_thread: false, issuer, requests };
        Self { inbox, deferred, blocks }
    }

    /// Queues a command. The accesses order it, and become its operands.
    pub(crate) fn submit<'b>(
        &mut self,
        op: impl Into<Op>,
        site: &Site,
        accesses: &mut [impl Declared<'b>],
    ) {
        let operands = Operands::of(accesses.iter().map(|access| access.bytes()));
        self.order(accesses, site);
        self.push(op.into(), operands, site);
    }

    /// Queues a command that touches no buffer.
    pub(crate) fn submit_plain(&mut self, op: impl Into<Op>, site: &Site) {
        self.push(op.into(), Operands::default(), site);
    }

    /// The arguments include the accesses, and become the operands.
    #[inline(always)]
    pub(crate) fn launch<'b>(
        &mut self,
        kernel: RawKernel,
        config: &LaunchConfig,
        args: &PackedArgs,
        accesses: &mut [impl Declared<'b>],
        site: &Site,
    ) {
        self.order(accesses, site);
        self.take_place(Effect::Brief, site).add_launch(kernel, config, args, site);
    }

    /// Queues a command that touches only these rows of its destination and its source.
    pub(crate) fn submit_rows<'b>(
        &mut self,
        op: impl Into<Op>,
        site: &Site,
        mut sides: [(impl Declared<'b>, Stripes); 2],
    ) {
        let operands =
            Operands::of(sides.map(|side| side.0.bytes())).with_rows(sides.map(|side| side.1));
        sides.sort_unstable_by_key(|(access, _)| access.key());
        let [(first, first_rows), (second, second_rows)] = sides;
        let (command, mut follows) = (self.next_command(), Points::default());
        let mut uses = first.uses().lock();
        let mut other = (first.key() != second.key()).then(|| second.uses().lock());
        uses.record_stripes(first_rows, first.bytes().1, command, &mut follows);
        other.as_mut().unwrap_or(&mut uses).record_stripes(
            second_rows,
            second.bytes().1,
            command,
            &mut follows,
        );
        drop((other, uses));
        follows.iter().for_each(|point| self.follow(point, site));
        self.push(op.into(), operands, site);
    }

    /// Queues a command here and one on a proxy, in one step as far as their buffers can tell.
    pub(crate) fn submit_beside<'b, A: Declared<'b>>(
        mut self,
        (op, access): (Op, A),
        mut proxy: Slot<'_>,
        (other_op, other_access): (Op, A),
        site: &Site,
    ) {
        let mut sides = [(self.next_command(), access), (proxy.next_command(), other_access)]
            .map(|(command, access)| (command, access, Points::default()));
        let is_swapped = access.key() > other_access.key();
        sides.rotate_left(is_swapped.into());
        let locks = sides.each_mut().map(|(command, access, follows)| {
            record_one_buffer(&mut [*access].as_slice(), *command, follows)
        });
        drop(locks);
        sides.rotate_left(is_swapped.into());
        let [(.., follows), (.., other_follows)] = sides;
        follows.iter().for_each(|point| self.follow(point, site));
        self.push(op, Operands::of([access.bytes()]), site);
        other_follows.iter().for_each(|point| proxy.follow(point, site));
        proxy.push(other_op, Operands::of([other_access.bytes()]), site);
        // A proxy does no work of its own that a failure should stop.
        proxy.submit_plain(ClearFailure, site);
        // Neither's deferred steps may run under the other's lock.
        drop((self.inbox, proxy.inbox));
    }

    /// A fence that the next command will issue or resolve, and that an abort fails.
    pub(crate) fn open_fence(&mut self) -> Fence {
        self.deferred.lane.register_fence(&mut self.inbox)
    }

    /// A fence right behind the command just submitted, with no other thread's work between.
    pub(crate) fn fence(mut self) -> Fence {
        self.deferred.lane.append_fence(&mut self.inbox)
    }

    pub(crate) fn recover(mut self, site: &Site) -> Fence {
        let fence = self.open_fence();
        self.submit_plain(Recover(fence.clone()), site);
        fence
    }

    pub(crate) fn read_clock(mut self, role: Role, site: &Site) -> Arc<TimePoint> {
        let ((lane, number), fence) = (self.next_command(), self.open_fence());
        let place = Place { lane: lane.id, number };
        let point =
            Arc::new(TimePoint { server: lane.server.id, place, fence, reading: OnceLock::new() });
        self.submit_plain(ReadClock(Arc::clone(&point), role), site);
        point
    }

    #[inline(always)]
    fn next_command(&self) -> (&'a Arc<Lane>, u64) {
        (self.deferred.lane, self.inbox.submitted + 1)
    }

    fn push(&mut self, op: Op, operands: Operands, site: &Site) {
        self.take_place(op.effect(), site).add_command(Command {
            op,
            operands,
            site: site.clone(),
        });
    }

    /// Numbers a command, which the caller then adds to the buffer, and finds it an issuer.
    #[inline(always)]
    fn take_place(&mut self, effect: Effect, site: &Site) -> &mut CommandBuffer {
        let (lane, number) = self.next_command();
        if lane.server.journal.is_on() {
            lane.server.journal.note_submission(&lane.track, number, site);
        }
        let is_at_once =
            effect == Effect::Brief && self.blocks && self.deferred.requests.is_empty();
        if let Some(issuer) =
            lane.take_idle_issuer(&mut self.inbox, || is_at_once && has_just_waited())
        {
            *self.deferred.issuer = Some(issuer);
        }
        self.inbox.submitted = number;
        self.deferred.needs_thread |= lane.nudge_locked(&mut self.inbox);
        lane.post(&mut self.inbox)
    }

    /// Has the next command wait for `point`.
    #[cold]
    fn follow(&mut self, point: &Point<Lane>, site: &Site) {
        let (id, followed) = (point.timeline.id, &mut self.inbox.followed);
        let known = followed.iter().position(|(lane, _)| *lane == id);
        if known.is_some_and(|index| followed[index].1 >= point.number) {
            return;
        }
        let replaced = known.unwrap_or(followed.len() - 1);
        followed[..=replaced].rotate_right(1);
        followed[0] = (id, point.number);
        let lane = self.deferred.lane;
        if lane.server.journal.is_on() {
            let to = Place { lane: lane.id, number: self.inbox.submitted + 1 };
            let from = Place { lane: id, number: point.number };
            lane.server.journal.note(Event::Waited { from, to });
        }
        let fence = lane.server.new_fence();
        let command = Command {
            op: Dependency { point: point.clone(), fence: fence.clone() }.into(),
            operands: Operands::default(),
            site: site.clone(),
        };
        self.deferred.lane.post(&mut self.inbox).add_command(command);
        self.deferred.requests.push((point.clone(), fence));
    }

    /// Notes the next command's uses of its buffers, and has it follow the other streams' that conflict.
    ///
    /// It holds all the buffers' locks at once. Taken one at a time, two commands could each come
    /// first on one buffer, and their streams would wait for each other for ever.
    #[inline(always)]
    pub(crate) fn order<'b>(&mut self, accesses: &mut [impl Declared<'b>], site: &Site) {
        let (command, mut follows) = (self.next_command(), Points::default());
        match accesses {
            [] => {}
            [only] => drop(record_one_buffer(&mut [*only].as_slice(), command, &mut follows)),
            _ if record_if_all_are_free(accesses, command, &mut follows) => {}
            _ => record_in_order(accesses, command, &mut follows),
        }
        for point in follows.iter() {
            self.follow(point, site);
        }
    }
}

/// Whoever waits for no lock needs no order among them, which saves sorting. It fails if two
/// accesses are to one buffer.
#[inline(never)]
fn record_if_all_are_free<'a>(
    accesses: &[impl Declared<'a>],
    command: (&Arc<Lane>, u64),
    follows: &mut Points<Lane>,
) -> bool {
    let mut locks = SmallVec::<[_; 16]>::new();
    for access in accesses {
        let Some(lock) = access.uses().try_lock() else { return false };
        locks.push(lock);
    }
    for (access, uses) in accesses.iter().zip(&mut locks) {
        record(uses, *access, command, follows);
    }
    true
}

/// Keeps each lock until the last is taken.
#[inline(never)]
fn record_in_order<'a>(
    accesses: &mut [impl Declared<'a>],
    command: (&Arc<Lane>, u64),
    follows: &mut Points<Lane>,
) {
    accesses.sort_unstable_by_key(|access| access.key());
    let (mut rest, mut locks) = (&*accesses, SmallVec::<[_; 16]>::new());
    while let Some(lock) = record_one_buffer(&mut rest, command, follows) {
        locks.push(lock);
    }
}

#[inline(always)]
fn record<'a>(
    uses: &mut Uses<Lane>,
    access: impl Declared<'a>,
    command: (&Arc<Lane>, u64),
    follows: &mut Points<Lane>,
) {
    let (region, mode) = access.bytes();
    if region.bytes > 0 {
        uses.record(region.range(), mode, command, follows);
    }
}

#[inline(always)]
fn record_one_buffer<'a>(
    rest: &mut &[impl Declared<'a>],
    command: (&Arc<Lane>, u64),
    follows: &mut Points<Lane>,
) -> Option<MutexGuard<'a, Uses<Lane>>> {
    let first = *rest.first()?;
    let mut uses = first.uses().lock();
    while let [access, later @ ..] = rest
        && access.key() == first.key()
    {
        record(&mut uses, *access, command, follows);
        *rest = later;
    }
    Some(uses)
}
