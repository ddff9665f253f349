//! The branches of a stream's latest batches. Working them out costs a third as much as sending them.

use std::collections::VecDeque;

use super::branches::{Nodes, Touch, branches};

/// Enough for an optimiser's step over a few hundred tensors.
const MOST_TOUCHES: usize = 8192;
const MOST_BATCHES: usize = 32;

/// The newest comes first.
#[derive(Default)]
pub(crate) struct KnownBranches(VecDeque<Known>);

struct Known {
    nodes: usize,
    touches: Vec<Touch>,
    branches: Option<Vec<Nodes>>,
}

impl KnownBranches {
    /// Gives what [`branches`] gives.
    pub(crate) fn of(&mut self, nodes: usize, touches: Vec<Touch>) -> Option<Vec<Nodes>> {
        if let Some(known) = self.0.iter().find(|it| it.nodes == nodes && it.touches == touches) {
            return known.branches.clone();
        }
        let found = branches(nodes, touches.clone());
        self.0.push_front(Known { nodes, touches, branches: found.clone() });
        let mut total = 0;
        let kept = self.0.iter().take(MOST_BATCHES).take_while(|known| {
            total += known.touches.len();
            total <= MOST_TOUCHES
        });
        self.0.truncate(kept.count());
        found
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    /// Each of eight nodes has `each` touches of one of so many buffers.
    fn touches(buffers: u64, each: usize, writes: bool) -> Vec<Touch> {
        let touch = |node| {
            let at = node as u64 % buffers;
            vec![Touch { node, bytes: at..at + 1, writes }; each]
        };
        (0..8).flat_map(touch).collect()
    }

    #[test]
    fn a_batch_gets_its_own_branches_whatever_came_before() {
        let mut known = KnownBranches::default();
        let batches = [(8, 4, true), (8, 2, true), (8, 2, false), (9, 2, true), (8, 1, true)];
        for (nodes, buffers, writes) in batches.repeat(2) {
            let touches = touches(buffers, 1, writes);
            assert_eq!(known.of(nodes, touches.clone()), branches(nodes, touches));
        }
        assert_eq!(known.0.len(), batches.len());
    }

    #[test]
    fn only_so_many_batches_and_touches_are_kept() {
        let mut known = KnownBranches::default();
        (8..100).for_each(|nodes| _ = known.of(nodes, touches(4, 1, true)));
        assert_eq!(known.0.len(), MOST_BATCHES);
        (8..12).for_each(|nodes| _ = known.of(nodes, touches(4, MOST_TOUCHES / 16, true)));
        assert_eq!(Vec::from_iter(known.0.iter().map(|known| known.nodes)), [11, 10]);
    }
}
