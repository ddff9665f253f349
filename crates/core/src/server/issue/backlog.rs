//! The commands and fences that an issuer has collected, and not yet dealt with.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::kernels::KnownKernels;
use crate::Fence;
use crate::backend::{Launch, RawKernel};
use crate::memory::{Mode, Region};
use crate::server::Lane;
use crate::server::commands::cancel::Cancel;
use crate::server::commands::download::Output;
use crate::server::commands::{Command, Op, Part, Substitute};
use crate::server::flight::Flight;
use crate::server::plan::{Form, KnownBranches, LONGEST, Member, Nodes, Touch, Wiring};
use crate::server::queue::CommandBuffer;
use crate::server::stats::BatchEnd;
use crate::util::error::Site;

/// A library's call is often more than one kernel.
const CALL_WEIGHT: usize = 2;

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) commands: VecDeque<Command>,
    pub(super) fences: Fences,
    /// Whether the first command is partly issued, or waiting. It then stays out of batches.
    pub(super) has_begun: bool,
    /// The first few commands as the planner sees them, and as a batch would hold them.
    members: VecDeque<Member>,
    nodes: VecDeque<Node>,
    pub(super) kernels: KnownKernels,
    branches: RefCell<KnownBranches>,
    /// The types of closure that the stream has had.
    known_calls: Vec<u64>,
    /// Empty, and kept for its memory.
    spare: CommandBuffer,
}

/// What a survey has found out about a command, besides its [`Member`].
struct Node {
    /// The launch for its transfer.
    substitute: Option<Box<Substitute>>,
    /// The kernel that it would overlap with.
    overlapping: Option<RawKernel>,
    /// Whether it touches only what it declares. Only a stream that reorders finds that out.
    is_movable: bool,
}

// Here, since the planner knows nothing of buffers.
impl Touch {
    /// An unordered use counts as a write, since those keep their order within a stream.
    pub(crate) fn of(node: usize, region: Region, mode: Mode) -> Self {
        Self { node, bytes: region.range(), writes: mode != Mode::Read }
    }
}

impl Backlog {
    pub(super) fn new(lane: &Lane) -> Self {
        Self {
            fences: Fences { are_barriers: lane.reorders(), ..Fences::default() },
            ..Self::default()
        }
    }

    /// Takes in what has been submitted, and returns whether there was anything.
    #[inline]
    pub(super) fn collect(&mut self, lane: &Lane) -> bool {
        let has_entries = lane.swap_commands(&mut self.spare);
        if has_entries {
            self.spare.drain(&mut self.commands, |number, fence| self.fences.insert(number, fence));
        }
        has_entries
    }

    /// Describes the commands that the next batch could hold. Each is looked at once.
    pub(super) fn survey(&mut self, flight: &Flight, has_neighbours: bool) -> &[Member] {
        let (server, reorders) = (&*flight.lane().server, flight.lane().reorders());
        let overlaps = server.config.overlap && has_neighbours && flight.suits_overlap();
        let is_open = |last: &Member| !matches!(last.form, Form::Last | Form::Apart(_));
        while self.members.len() < LONGEST
            && self.members.back().is_none_or(is_open)
            && let Some(command) = self.commands.get_mut(self.members.len())
        {
            let (key, part) = (command.key(), command.op.part(server, &command.operands));
            let (form, weight) = match (&part, command.as_launch()) {
                (Part::Apart(cause), _) => (Form::Apart(*cause), 0),
                (_, Some(launch)) => {
                    let form =
                        if launch.config.cluster.is_some() { Form::Cluster } else { Form::Node };
                    (form, Flight::weight(&launch))
                }
                (Part::Transfer(kernel), _) => {
                    let form = if kernel.output.is_some() { Form::Last } else { Form::Node };
                    (form, Flight::weight(&kernel.launch()))
                }
                (Part::Call, _) if self.known_calls.contains(&key) => (Form::Call, CALL_WEIGHT),
                // A first call may take a second to set its library up. Alone, it keeps no earlier
                // command from its event, and so no other stream from that command's results.
                (Part::Call, _) => {
                    self.known_calls.push(key);
                    (Form::Apart(BatchEnd::NativeCall), 0)
                }
                (Part::Empty | Part::Launch, _) => (Form::Empty, 1),
            };
            let substitute = if let Part::Transfer(kernel) = part { Some(kernel) } else { None };
            let mut node = Node { substitute, overlapping: None, is_movable: false };
            if (overlaps || reorders)
                && let Some(launch) = command
                    .as_launch()
                    .or_else(|| node.substitute.as_deref().map(Substitute::launch))
            {
                let second_form = || self.kernels.second_form(server, &launch, reorders);
                let overlapping =
                    overlaps.then(|| command.self_waiting_kernel().or_else(second_form));
                let is_movable = reorders && !self.kernels.has_variables(server, launch.kernel);
                (node.overlapping, node.is_movable) = (overlapping.flatten(), is_movable);
            }
            self.members.push_back(Member {
                key,
                form,
                weight,
                can_overlap: node.overlapping.is_some(),
            });
            self.nodes.push_back(node);
        }
        self.members.make_contiguous()
    }

    /// As of the last survey.
    pub(super) fn members(&self) -> &[Member] {
        self.members.as_slices().0
    }

    /// The launch that does a surveyed command's work, if one does.
    #[inline]
    pub(super) fn node(&self, index: usize) -> Option<Launch<'_>> {
        let substitute = || self.nodes[index].substitute.as_deref().map(Substitute::launch);
        self.commands[index].as_launch().or_else(substitute)
    }

    /// The weight of the first few surveyed commands.
    #[inline]
    pub(super) fn load(&self, commands: usize) -> usize {
        self.members()[..commands].iter().map(|member| member.weight).sum()
    }

    /// The launches for a chain of the first few commands.
    pub(super) fn chain(&self, commands: usize, wiring: Option<&Wiring>) -> Vec<Launch<'_>> {
        let mut launches = Vec::with_capacity(commands);
        for (command, node) in self.commands.iter().zip(&self.nodes).take(commands) {
            let overlaps = wiring.is_some_and(|wiring| wiring.overlaps(launches.len()));
            // Each is built in place. Passing it through an `Option` costs a tenth of a rewrite.
            match (&command.op, &node.substitute) {
                (Op::KernelLaunch(launch), _) => launches.push(launch.with(&command.operands)),
                (_, Some(substitute)) => launches.push(substitute.launch()),
                _ => continue,
            }
            if overlaps && let Some(launch) = launches.last_mut() {
                *launch = launch.overlapping(node.overlapping);
            }
        }
        launches
    }

    /// The branches of that chain, if it has any.
    pub(super) fn branches(&self, commands: usize, lane: &Lane) -> Option<Vec<Nodes>> {
        let mut touches = lane.reorders().then(|| Vec::with_capacity(2 * commands))?;
        let with_nodes = (0..commands).filter(|&index| self.members[index].form != Form::Empty);
        for (node, index) in with_nodes.clone().enumerate() {
            let declared = self.commands[index].operands.accesses();
            // A `declare` stands for uses that its neighbours may not have declared.
            let follows_declaration = index > 0 && self.members[index - 1].form == Form::Empty;
            match self.nodes[index].is_movable && !follows_declaration {
                true => {
                    touches.extend(declared.map(|(region, mode)| Touch::of(node, region, mode)))
                }
                false => touches.push(Touch::everything(node)),
            }
        }
        self.branches.borrow_mut().of(with_nodes.count(), touches)
    }

    /// The pinned memory that a batch of this many commands writes.
    pub(super) fn take_output(&mut self, commands: usize) -> Option<Output> {
        self.nodes[commands - 1].substitute.as_mut()?.output.take()
    }

    pub(super) fn cancels(&mut self) -> impl Iterator<Item = (&mut Cancel, &Site)> {
        self.commands.iter_mut().filter_map(|Command { op, site, .. }| match op {
            Op::Cancel(cancel) => Some((cancel, &*site)),
            _ => None,
        })
    }

    pub(super) fn trim(&mut self) {
        self.commands.shrink_to_fit();
        self.fences.all.shrink_to_fit();
        self.members.shrink_to_fit();
        self.nodes.shrink_to_fit();
        self.spare.trim();
    }

    /// Drops commands that have been issued or skipped.
    #[inline]
    pub(super) fn remove(&mut self, count: usize) {
        self.commands.drain(..count);
        if let surveyed @ 1.. = count.min(self.members.len()) {
            self.members.drain(..surveyed);
            self.nodes.drain(..surveyed);
        }
        self.has_begun = false;
    }
}

/// Fences, in the order of the commands that they stand behind.
#[derive(Default)]
pub(super) struct Fences {
    all: VecDeque<(u64, Fence)>,
    /// Whether one that was dropped still ends a batch. Nothing is reordered across a fence.
    are_barriers: bool,
}

impl Fences {
    fn insert(&mut self, number: u64, fence: Fence) {
        let place = self.all.partition_point(|(earlier, _)| *earlier <= number);
        self.all.insert(place, (number, fence));
    }

    /// Takes the first fence at or before command `last`. Those that nobody holds are dropped.
    #[inline]
    pub(super) fn take_next(&mut self, last: u64) -> Option<(u64, Fence)> {
        std::iter::from_fn(|| self.all.pop_front_if(|(number, _)| *number <= last))
            .find_map(|(number, fence)| Some((number, fence.if_held_elsewhere()?)))
    }

    /// The command that the first fence stands behind, of those that end a batch.
    pub(super) fn next(&mut self, last: u64) -> Option<u64> {
        if self.are_barriers {
            return self.all.front().map(|(number, _)| *number).filter(|number| *number <= last);
        }
        let (number, fence) = self.take_next(last)?;
        self.all.push_front((number, fence));
        Some(number)
    }

    /// Whether there are this many at or before command `last`.
    pub(super) fn has_at_least(&self, count: usize, last: u64) -> bool {
        self.all.get(count - 1).is_some_and(|(number, _)| *number <= last)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    #[test]
    fn fences_come_in_the_order_of_their_commands_and_only_if_held() {
        let (mut fences, held) = (Fences::default(), Fence::on_host());
        for (number, fence) in [(9, held.clone()), (2, Fence::on_host()), (5, held.clone())] {
            fences.insert(number, fence);
        }
        assert_eq!((fences.next(4), fences.next(5), fences.next(99)), (None, Some(5), Some(5)));
        let taken = std::iter::from_fn(|| fences.take_next(8)).map(|(number, _)| number);
        assert_eq!(taken.collect::<Vec<_>>(), [5]);
        assert!(fences.has_at_least(1, 9) && !fences.has_at_least(2, 9));
    }
}
