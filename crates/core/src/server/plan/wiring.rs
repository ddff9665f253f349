//! How a chain's nodes are joined, where that is not a plain row.

use super::branches::{self, Nodes};
use super::{Form, Member};

/// A chain's edges cannot be rewritten. So it holds only runs that have the very same wiring.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wiring {
    /// The nodes that each one follows, unless they are in a row.
    pub(crate) branches: Option<Vec<Nodes>>,
    /// The nodes that hold their kernels' second forms. Each has an edge to another such.
    pub(crate) overlapping: Nodes,
}

impl Wiring {
    /// Gives nothing for a plain row.
    pub(crate) fn of(members: &[Member], branches: Option<Vec<Nodes>>) -> Option<Self> {
        let nodes = members.iter().filter(|member| member.form != Form::Empty).enumerate();
        let able =
            nodes.fold(0, |able, (node, member)| able | Nodes::from(member.can_overlap) << node);
        let overlapping = match &branches {
            None => able & (able << 1 | able >> 1),
            Some(after) => (branches::indices(able).map(|node| (node, after[node] & able)))
                .filter(|(_, earlier)| *earlier != 0)
                .fold(0, |all, (node, earlier)| all | earlier | 1 << node),
        };
        let wiring = Self { branches, overlapping };
        (wiring != Self::default()).then_some(wiring)
    }

    pub(crate) fn overlaps(&self, node: usize) -> bool {
        self.overlapping >> node & 1 == 1
    }

    /// All of it, for a hash.
    pub(super) fn words(&self) -> impl Iterator<Item = u64> {
        let sets = self.branches.iter().flatten().chain([&self.overlapping]);
        sets.flat_map(|nodes| [*nodes as u64, (nodes >> 64) as u64])
    }
}
