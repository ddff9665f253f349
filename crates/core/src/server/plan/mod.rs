//! The planner: what goes out next, as a pure function of the queue and of what came before.
//!
//! A *run* is the commands at the front of the queue that could go out together. [`plan`] first
//! finds where the run ends, and then the cheapest way to send it:
//!
//! | The run | goes out as |
//! |---|---|
//! | has come before | a chain of its own, whose nodes keep their kernels |
//! | has come before, and can overlap or branch | the same, with that [`Wiring`] |
//! | is new | general chains, whose lengths are powers of two |
//! | has a native call, and has come before | one captured graph, which is kept if the calls have keys |
//! | has a native call, and is new | single commands, from the thread that makes the calls |
//! | is short, or the stream has not yet earned a chain | single commands |
//!
//! Rewriting a node costs a fraction of a launch, and a fifth of that again if the node keeps its
//! kernel. So the gain rests on cutting repeating work in the same places every time, which
//! [`Rhythm`] sees to. [`Shapes`] remembers the runs, and decides when one has paid for a graph.

mod branches;
mod known_branches;
mod pace;
mod period;
mod rest;
mod rhythm;
mod shapes;
mod supply;
#[cfg(all(test, not(streamfence_loom)))]
mod tests;
mod wiring;

pub(crate) use branches::{MOST_NODES, Nodes, Touch, branches, indices};
pub(super) use known_branches::KnownBranches;
pub(super) use pace::{Company, Pace, Rivals};
pub(super) use rest::Rest;
pub(super) use rhythm::{BURST, Rhythm};
pub(super) use shapes::{Purpose, Sequence, Shapes};
pub(super) use supply::Supply;
pub(super) use wiring::Wiring;

use super::stats::BatchEnd;

/// Fewer launches than this are quicker one by one, unless they are all that the host waits for.
pub(super) const SHORTEST: usize = if cfg!(streamfence_loom) { 2 } else { 4 };
pub(super) const LONGEST: usize = MOST_NODES;
/// The length of a chain with an event behind every node.
pub(super) const FENCED_LENGTH: usize = 16;
/// Large arguments fill the driver's queue too, so a batch's weight is bounded like its length.
const HEAVIEST: usize = 2 * LONGEST;

/// A queued command, as far as batching cares.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    /// The same for commands that a node can swap cheaply: launches of one kernel, say.
    pub(super) key: u64,
    pub(super) form: Form,
    /// Its share of the driver's queue.
    pub(super) weight: usize,
    /// Whether it is small, and has a form that waits for earlier work by itself.
    pub(super) can_overlap: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    /// A launch, which any node can hold.
    Node,
    /// A launch in clusters. A node keeps its cluster size, so this needs one that was built for it.
    Cluster,
    /// A download. The host waits for it, so nothing follows it in a batch.
    Last,
    /// A native call that may be captured.
    Call,
    /// It needs nothing of the driver.
    Empty,
    /// It cannot join a batch.
    Apart(BatchEnd),
}

/// The front of a stream's queue.
pub(super) struct Queue<'a> {
    /// All that is queued, or at least [`LONGEST`], or as far as a command that ends every run.
    pub(super) members: &'a [Member],
    /// The commands ahead of a fence, or of one that is going to fail.
    pub(super) stop: Option<(usize, BatchEnd)>,
    /// Whether there is a fence behind nearly every command.
    pub(super) has_dense_fences: bool,
    /// Whether the submitter is still at work, and the device has enough to do meanwhile.
    pub(super) may_grow: bool,
    pub(super) may_capture: bool,
    /// Gives the [`branches`] of so many commands, if the stream reorders.
    pub(super) branches: &'a dyn Fn(usize) -> Option<Vec<Nodes>>,
}

/// How some commands at the front of the queue go out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub(super) commands: usize,
    pub(super) route: Route,
    /// Why no more go, unless this is a single command and the rest of its run follows.
    pub(super) end: Option<BatchEnd>,
    /// The whole run, if it is cut where it would be cut again, and so is worth remembering.
    pub(super) run: Option<Sequence>,
    /// Whether a graph would have made this quicker, so that it counts towards building one.
    pub(super) earns: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    Alone,
    /// Through the kept chain at this index, which then holds these kernels.
    Chain(usize, Sequence),
    /// Build a chain for these commands, and plan again.
    Build(Purpose, Sequence),
    /// Through a chain with an event behind every node.
    Fenced,
    /// One by one, from the thread that makes native calls.
    Calls,
    /// As one graph, which that thread captures.
    Capture(Sequence),
}

impl Plan {
    pub(super) fn alone(end: Option<BatchEnd>) -> Self {
        Self { commands: 1, route: Route::Alone, end, run: None, earns: false }
    }
}

/// Gives nothing if the run should be left to grow. The queue is not empty.
pub(super) fn plan<T>(queue: &Queue<'_>, rhythm: &Rhythm, shapes: &Shapes<T>) -> Option<Plan> {
    if shapes.is_paused() {
        return Some(Plan::alone(None));
    }
    if queue.has_dense_fences && fits_fenced_chain(queue.members) {
        let alone = Plan::alone(Some(BatchEnd::Fence));
        return Some(Plan { commands: FENCED_LENGTH, route: Route::Fenced, ..alone });
    }
    let (len, end) = cut(queue, rhythm);
    if end == BatchEnd::QueueEmpty && queue.may_grow {
        return None;
    }
    let members = &queue.members[..len];
    let is_burst = rhythm.burst() == Some(len);
    if len == 0 || (len == 1 && !(is_burst && members[0].form == Form::Node)) {
        return Some(Plan::alone((len == 1).then_some(end)));
    }
    let sequence = Sequence::of(members, rhythm.place());
    let may_repeat = rhythm.is_aligned() && end != BatchEnd::QueueEmpty;
    let has_call = members.iter().any(|member| member.form == Form::Call);
    let earns = sequence.nodes >= SHORTEST || (is_burst && sequence.nodes > 0 && !has_call);
    let run = may_repeat.then_some(sequence);
    let whole = |route, earns| Plan { commands: len, route, end: Some(end), run, earns };
    let is_worth_a_graph = earns && may_repeat;

    if has_call {
        let is_worth_it = match shapes.find(sequence) {
            Some(index) => !shapes.is_resting(index),
            None => {
                is_worth_a_graph
                    && shapes.has_seen(sequence)
                    && shapes.can_pay(Purpose::Captured, sequence.nodes)
            }
        };
        return Some(match queue.may_capture && is_worth_it {
            true => whole(Route::Capture(sequence), false),
            false => whole(Route::Calls, earns),
        });
    }
    let row = shapes.find(sequence);
    if is_worth_a_graph && let Some(wiring) = Wiring::of(members, (queue.branches)(len)) {
        let wired = sequence.with(&wiring);
        let plan = |route, earns| Some(Plan { run: Some(wired), ..whole(route, earns) });
        match (shapes.find_wired(wired, Some(&wiring)), row) {
            (Some(index), _) => return plan(Route::Chain(index, wired), false),
            _ if shapes.is_habit(wired) && shapes.can_pay(Purpose::Wired, wired.nodes) => {
                return plan(Route::Build(Purpose::Wired, wired), false);
            }
            (None, Some(index)) => return plan(Route::Chain(index, sequence), true),
            // A plain row comes first, since the wiring may never repeat.
            (None, None) => {}
        }
    }
    if let Some(index) = row {
        // A general chain that happens to fit has yet to be joined by longer ones.
        return Some(whole(Route::Chain(index, sequence), shapes.is_general(index)));
    }
    if is_worth_a_graph
        && shapes.is_habit(sequence)
        && shapes.can_pay(Purpose::Repeated, sequence.nodes)
    {
        return Some(whole(Route::Build(Purpose::Repeated, sequence), false));
    }
    Some(match general_chain(members, shapes) {
        Some((commands, route)) if commands == len => whole(route, earns),
        Some((commands, route)) => {
            Plan { commands, end: Some(BatchEnd::NotRepeated), ..whole(route, earns) }
        }
        None => Plan { run, earns, ..Plan::alone((len == 1).then_some(end)) },
    })
}

fn fits_fenced_chain(members: &[Member]) -> bool {
    let is_light = |member: &Member| member.form == Form::Node && member.weight <= 2;
    members.get(..FENCED_LENGTH).is_some_and(|members| members.iter().all(is_light))
}

/// The length of the run, and why it ends.
fn cut(queue: &Queue<'_>, rhythm: &Rhythm) -> (usize, BatchEnd) {
    let room = rhythm.room();
    // A fence never waits for work after it, so nothing overrides that.
    let (most, limit) = queue.stop.filter(|(commands, _)| *commands <= room.0).unwrap_or(room);
    let mut weight = 0;
    for (index, member) in queue.members.iter().take(most).enumerate() {
        weight += member.weight;
        match member.form {
            Form::Apart(cause) => return (index, cause),
            _ if weight > HEAVIEST => return (index, BatchEnd::Length),
            Form::Last => return (index + 1, BatchEnd::Download),
            Form::Node | Form::Cluster | Form::Call | Form::Empty => {}
        }
    }
    if queue.members.len() >= most {
        (most, limit)
    } else {
        (queue.members.len(), BatchEnd::QueueEmpty)
    }
}

/// The longest general chain for the start of a run that exists or can be paid for, and how many
/// commands it takes.
fn general_chain<T>(members: &[Member], shapes: &Shapes<T>) -> Option<(usize, Route)> {
    let plain = members.iter().take_while(|member| member.form != Form::Cluster);
    let ends = || (1..).zip(plain.clone()).filter(|(_, member)| member.form != Form::Empty);
    let most = ends().count().checked_ilog2()?;
    let nodes = (SHORTEST.ilog2()..=most).rev().map(|power| 1 << power).find(|nodes| {
        shapes.general(*nodes).is_some() || shapes.can_pay(Purpose::General, *nodes)
    })?;
    let (commands, _) = ends().nth(nodes - 1)?;
    let sequence = Sequence::of(&members[..commands], 0);
    Some(match shapes.general(nodes) {
        Some(index) => (commands, Route::Chain(index, sequence)),
        None => (commands, Route::Build(Purpose::General, sequence)),
    })
}
