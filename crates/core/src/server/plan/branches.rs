//! Reordering: which of a batch's nodes conflict, and how the others share out into branches.

use std::ops::Range;

/// A set of one batch's nodes, with a bit for each.
pub(crate) type Nodes = u128;
pub(crate) const MOST_NODES: usize = Nodes::BITS as usize;

/// More than this gain little, and each takes one of the device's few hardware queues.
const BRANCHES: usize = 4;
const EVERYTHING: Range<u64> = 0..u64::MAX;

/// Bytes that a node declares. They are known by address, since a dropped buffer's go to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Touch {
    pub(crate) node: usize,
    pub(crate) bytes: Range<u64>,
    pub(crate) writes: bool,
}

impl Touch {
    /// For a node that has to keep its place, also among nodes that declare nothing.
    pub(crate) fn everything(node: usize) -> Self {
        Self { node, bytes: EVERYTHING, writes: true }
    }
}

/// The members of a set, in rising order.
pub(crate) fn indices(mut nodes: Nodes) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (nodes != 0).then(|| nodes.trailing_zeros() as usize)?;
        nodes &= nodes - 1;
        Some(lowest)
    })
}

/// The nodes that each one has to follow directly, or nothing if a row is about as quick.
pub(crate) fn branches(nodes: usize, touches: Vec<Touch>) -> Option<Vec<Nodes>> {
    schedule(&conflicts(nodes, touches))
}

/// The same, from their [`conflicts`].
pub(super) fn schedule(conflicts: &[Nodes]) -> Option<Vec<Nodes>> {
    let mut schedule = Schedule::default();
    for (node, fixed) in small_groups(conflicts).into_iter().enumerate() {
        let branch = fixed.unwrap_or_else(|| schedule.soonest(conflicts[node]));
        schedule.add(branch, conflicts[node]);
    }
    // A join costs about half a step, and branches must save a quarter to repay the host.
    let joins = schedule.after.iter().filter(|after| after.count_ones() > 1).count();
    (4 * schedule.steps.iter().max()? + 2 * joins <= 3 * conflicts.len()).then_some(schedule.after)
}

/// All the nodes that touch exactly these bytes.
#[derive(Clone)]
struct Users {
    bytes: Range<u64>,
    all: Nodes,
    writers: Nodes,
}

/// The earlier nodes that each one conflicts with.
pub(super) fn conflicts(nodes: usize, mut touches: Vec<Touch>) -> Vec<Nodes> {
    if touches.iter().any(|touch| touch.bytes == EVERYTHING) {
        // No buffer has these bytes.
        let bytes = u64::MAX - 1..u64::MAX;
        touches.extend((0..nodes).map(|node| Touch { node, bytes: bytes.clone(), writes: false }));
    }
    // Most touches are of whole buffers, so few different ranges overlap.
    touches.sort_unstable_by_key(|touch| (touch.bytes.start, touch.bytes.end));
    let alike = || touches.chunk_by(|a, b| a.bytes == b.bytes);
    let users: Vec<_> = alike()
        .map(|touches| Users {
            bytes: touches[0].bytes.clone(),
            all: touches.iter().fold(0, |all, touch| all | 1 << touch.node),
            writers: touches.iter().fold(0, |all, t| all | Nodes::from(t.writes) << t.node),
        })
        .collect();
    let mut nearby = users.clone();
    for (index, own) in users.iter().enumerate() {
        let later = users.iter().enumerate().skip(index + 1);
        for (at, other) in later.take_while(|(_, other)| other.bytes.start < own.bytes.end) {
            for (to, from) in [(index, other), (at, own)] {
                nearby[to].all |= from.all;
                nearby[to].writers |= from.writers;
            }
        }
    }
    let mut conflicts = vec![0; nodes];
    for (touches, Users { all, writers, .. }) in alike().zip(nearby) {
        for &Touch { node, writes, .. } in touches {
            let earlier = (1 << node) - 1;
            conflicts[node] |= earlier & if writes { all } else { writers };
        }
    }
    conflicts
}

/// A branch for each node whose group is small. A group is the nodes that conflicts connect, such as
/// one tensor's update. Whole in one branch, it needs no edge to another.
fn small_groups(conflicts: &[Nodes]) -> Vec<Option<usize>> {
    let mut groups = Vec::<Nodes>::new();
    for (node, &earlier) in conflicts.iter().enumerate() {
        let joined = match earlier {
            0 => 0,
            _ => groups.extract_if(.., |group| *group & earlier != 0).sum(),
        };
        groups.push(joined | 1 << node);
    }
    let (mut branches, mut loads) = (vec![None; conflicts.len()], [0; BRANCHES]);
    let share = conflicts.len().div_ceil(BRANCHES) as u32;
    for group in groups.into_iter().filter(|group| group.count_ones() <= share) {
        let lightest = (0..BRANCHES).min_by_key(|&branch| loads[branch]).unwrap_or_default();
        loads[lightest] += group.count_ones();
        indices(group).for_each(|node| branches[node] = Some(lightest));
    }
    branches
}

/// The nodes so far, as if each took one step.
#[derive(Default)]
struct Schedule {
    /// The last node of each branch, if any.
    tails: [Nodes; BRANCHES],
    after: Vec<Nodes>,
    /// Each node, with all that it follows directly or not.
    lineages: Vec<Nodes>,
    /// The step in which each runs, from 1.
    steps: Vec<usize>,
}

impl Schedule {
    /// The branch where the next node would start soonest, and of those the one with fewest edges.
    fn soonest(&self, conflicts: Nodes) -> usize {
        let cost = |&branch: &usize| {
            let after = self.direct(conflicts | self.tails[branch]);
            (self.last_step(after), (after & !self.tails[branch]).count_ones())
        };
        (0..BRANCHES).min_by_key(cost).unwrap_or_default()
    }

    fn add(&mut self, branch: usize, conflicts: Nodes) {
        let (node, after) = (1 << self.after.len(), self.direct(conflicts | self.tails[branch]));
        self.lineages.push(indices(after).fold(node, |all, earlier| all | self.lineages[earlier]));
        self.steps.push(self.last_step(after) + 1);
        self.after.push(after);
        self.tails[branch] = node;
    }

    /// Leaves out the nodes that others of the set follow.
    fn direct(&self, mut nodes: Nodes) -> Nodes {
        let mut direct = 0;
        while let Some(last) = nodes.checked_ilog2() {
            direct |= 1 << last;
            nodes &= !self.lineages[last as usize];
        }
        direct
    }

    fn last_step(&self, nodes: Nodes) -> usize {
        indices(nodes).map(|node| self.steps[node]).max().unwrap_or(0)
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    /// The buffers that it reads, and those that it writes.
    type Node<'a> = (&'a [u64], &'a [u64]);

    fn edges(nodes: &[Node<'_>]) -> Option<Vec<Vec<usize>>> {
        let touches = nodes.iter().enumerate().flat_map(|(node, &(reads, writes))| {
            let modes =
                reads.iter().map(|at| (at, false)).chain(writes.iter().map(|at| (at, true)));
            modes.map(move |(at, writes)| Touch { node, bytes: 8 * at..8 * at + 8, writes })
        });
        let after = branches(nodes.len(), touches.collect())?;
        Some(after.into_iter().map(|nodes| indices(nodes).collect()).collect())
    }

    #[test]
    fn independent_nodes_share_four_branches_though_they_read_the_same() {
        let buffers: Vec<_> = (1..=128).map(|buffer| [buffer]).collect();
        let nodes: Vec<Node<'_>> = buffers.iter().map(|own| (&[0][..], &own[..])).collect();
        let expected = (0..128usize).map(|node| Vec::from_iter(node.checked_sub(4)));
        assert_eq!(edges(&nodes), Some(expected.collect()));
    }

    #[test]
    fn work_that_is_mostly_a_row_stays_one() {
        let (step, aside): (Node<'_>, Node<'_>) = ((&[], &[0]), (&[], &[1]));
        assert_eq!(edges(&[]), None);
        assert_eq!(edges(&[step; 100]), None);
        assert_eq!(edges(&[step, step, aside, step, step]), None);
        assert!(edges(&[step, step, aside, step]).is_some());
    }

    #[test]
    fn work_stays_a_row_if_its_joins_would_take_what_the_branches_save() {
        let branches_with = |inputs: u64| {
            let buffers: Vec<_> = (1..=30 * inputs).collect();
            let step = |fresh| {
                let fresh: &[u64] = fresh;
                let fill = fresh.chunks(1).map(|input| -> Node<'_> { (&[], input) });
                fill.chain([(fresh, &[0][..])])
            };
            edges(&Vec::from_iter(buffers.chunks(inputs as usize).flat_map(step))).is_some()
        };
        assert_eq!([1, 2].map(branches_with), [false, true]);
    }

    #[test]
    fn a_small_group_stays_in_one_branch() {
        let buffers: Vec<_> = (0..8).map(|tensor| [2 * tensor, 2 * tensor + 1]).collect();
        let update = |both| -> [Node<'_>; 3] {
            let both: &[u64] = both;
            [(&[], &both[..1]), (&[], &both[1..]), (both, &[])]
        };
        let nodes: Vec<_> = buffers.iter().flat_map(|both| update(&both[..])).collect();
        let earlier = |node: usize| node.checked_sub(if node.is_multiple_of(3) { 10 } else { 1 });
        assert_eq!(
            edges(&nodes),
            Some((0..24).map(|node| Vec::from_iter(earlier(node))).collect())
        );
    }

    #[test]
    fn a_large_group_forks_and_joins() {
        let layer: [Node<'_>; 4] = [(&[0], &[1]), (&[0], &[2]), (&[0], &[3]), (&[1, 2, 3], &[0])];
        let expected: [&[usize]; 8] = [&[], &[], &[], &[0, 1, 2], &[3], &[3], &[3], &[4, 5, 6]];
        assert_eq!(edges(&layer.repeat(2)).unwrap(), expected);
    }

    #[test]
    fn a_node_continues_the_branch_of_its_input() {
        let (a, b): (Node<'_>, Node<'_>) = ((&[], &[0]), (&[], &[1]));
        let expected: [&[usize]; 8] = [&[], &[], &[1], &[0], &[2], &[3], &[4], &[5]];
        assert_eq!(edges(&[a, b, b, a, b, a, b, a]).unwrap(), expected);
    }

    #[test]
    fn long_rows_that_take_turns_get_no_edge_to_each_other() {
        let rows: [Node<'_>; 3] = [(&[], &[0]), (&[], &[1]), (&[], &[2])];
        let mut turns = [0, 1, 2].repeat(20);
        fastrand::Rng::with_seed(1).shuffle(&mut turns);
        let last_of_row = |node| (0..node).rfind(|&earlier| turns[earlier] == turns[node]);
        let expected = (0..turns.len()).map(|node| Vec::from_iter(last_of_row(node)));
        let nodes: Vec<_> = turns.iter().map(|&row| rows[row]).collect();
        assert_eq!(edges(&nodes), Some(expected.collect()));
    }

    #[test]
    fn a_node_keeps_its_place_among_those_that_declare_nothing() {
        assert_eq!(conflicts(4, vec![Touch::everything(1)]), [0, 1, 2, 2]);
    }

    #[test]
    fn every_conflict_is_found_and_ordered_with_no_edge_to_spare() {
        let (mut rng, mut branched) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..200 {
            let (nodes, span) = (rng.usize(1..=MOST_NODES), 1 << rng.u32(3..10));
            let touch = |_| {
                let (node, start) = (rng.usize(..nodes), rng.u64(..span));
                match rng.u8(..100) {
                    0 => Touch::everything(node),
                    _ => Touch { node, bytes: start..start + rng.u64(1..5), writes: rng.bool() },
                }
            };
            let touches: Vec<_> = (0..2 * nodes).map(touch).collect();
            let mut expected = vec![0; nodes];
            for (a, b) in touches.iter().flat_map(|a| touches.iter().map(move |b| (a, b))) {
                let overlap = a.bytes.start < b.bytes.end && b.bytes.start < a.bytes.end;
                expected[b.node] |=
                    Nodes::from(a.node < b.node && overlap && (a.writes || b.writes)) << a.node;
            }
            for fixed in touches.iter().filter(|touch| touch.bytes == EVERYTHING) {
                expected[fixed.node] = (1 << fixed.node) - 1;
                expected[fixed.node + 1..].iter_mut().for_each(|later| *later |= 1 << fixed.node);
            }
            assert_eq!(conflicts(nodes, touches.clone()), expected);
            let Some(after) = branches(nodes, touches) else { continue };
            branched += 1;
            let mut ancestors = Vec::<Nodes>::new();
            for (node, &direct) in after.iter().enumerate() {
                let indirect = indices(direct).fold(0, |all, earlier| all | ancestors[earlier]);
                assert_eq!((direct & indirect, expected[node] & !(direct | indirect)), (0, 0));
                ancestors.push(direct | indirect);
            }
        }
        assert!((50..200).contains(&branched), "{branched}");
    }
}
