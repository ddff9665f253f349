//! The branches of a stream's latest batches. Working them out costs a third as much as sending them.

use std::collections::VecDeque;

use super::branches::{Nodes, Touch, conflicts, schedule};

/// Enough for an optimiser's step over a few hundred tensors.
const MOST_TOUCHES: usize = 8192;
const MOST_BATCHES: usize = 32;

/// The newest comes first.
#[derive(Default)]
pub(crate) struct KnownBranches(VecDeque<Known>);

struct Known {
    touches: Vec<Touch>,
    /// Of each node.
    conflicts: Vec<Nodes>,
    branches: Option<Vec<Nodes>>,
}

impl KnownBranches {
    /// Gives what [`branches`](super::branches()) gives.
    pub(crate) fn of(&mut self, nodes: usize, touches: Vec<Touch>) -> Option<Vec<Nodes>> {
        let is_same = |known: &&Known| known.conflicts.len() == nodes && known.touches == touches;
        if let Some(known) = self.0.iter().find(is_same) {
            return known.branches.clone();
        }
        // Temporaries get other addresses from batch to batch, and yet conflict in the same way.
        let conflicts = conflicts(nodes, touches.clone());
        let alike = self.0.iter().find(|known| known.conflicts == conflicts);
        let found = alike.map_or_else(|| schedule(&conflicts), |known| known.branches.clone());
        self.0.push_front(Known { touches, conflicts, branches: found.clone() });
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
    use crate::server::plan::branches;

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
    fn a_batch_at_other_addresses_takes_the_branches_of_one_with_its_conflicts() {
        let (mut known, first) = (KnownBranches::default(), touches(4, 1, true));
        let mut moved = first.clone();
        moved.iter_mut().for_each(|touch| touch.bytes = 9 * touch.bytes.start..9 * touch.bytes.end);
        assert!(known.of(8, first).is_some());
        // Only the record can give this.
        known.0[0].branches = None;
        assert_eq!(known.of(8, moved), None);
    }

    #[test]
    fn only_so_many_batches_and_touches_are_kept() {
        let mut known = KnownBranches::default();
        (8..100).for_each(|nodes| _ = known.of(nodes, touches(4, 1, true)));
        assert_eq!(known.0.len(), MOST_BATCHES);
        (8..12).for_each(|nodes| _ = known.of(nodes, touches(4, MOST_TOUCHES / 16, true)));
        assert_eq!(Vec::from_iter(known.0.iter().map(|known| known.conflicts.len())), [11, 10]);
    }
}
