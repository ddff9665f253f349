//! How the pool's segments are divided. A plain data structure, with no lock and no driver.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Points, Timeline};

/// The holder of a free block.
const ANYONE: u64 = 0;
/// The holder of a block that several streams still use.
const NOBODY: u64 = u64::MAX;

struct Block<T> {
    len: u64,
    /// The start of the segment. Blocks never merge across segments.
    segment: u64,
    /// For a vacant block, the uses that its last buffer left unfinished.
    vacancy: Option<Points<T>>,
}

impl<T: Timeline> Block<T> {
    /// Which stream may take the block, if it is vacant.
    fn holder(&self) -> Option<u64> {
        self.vacancy.as_deref().map(|uses| match uses {
            [] => ANYONE,
            [only] => only.timeline.id(),
            _ => NOBODY,
        })
    }
}

pub(super) struct Blocks<T> {
    by_address: BTreeMap<u64, Block<T>>,
    /// The holder, length and address of each vacant block.
    vacant: BTreeSet<(u64, u64, u64)>,
}

impl<T> Default for Blocks<T> {
    fn default() -> Self {
        Self { by_address: BTreeMap::new(), vacant: BTreeSet::new() }
    }
}

impl<T: Timeline> Blocks<T> {
    pub(super) fn add_segment(&mut self, address: u64, len: u64) {
        self.put(address, Block { len, segment: address, vacancy: Some(Points::default()) });
    }

    /// Removes a segment if all of it is free.
    pub(super) fn remove_segment(&mut self, address: u64, len: u64) -> bool {
        let is_free = self.vacant.contains(&(ANYONE, len, address));
        if is_free {
            self.lift(address);
        }
        is_free
    }

    /// Takes the tightest block that `stream` may have. Gives its address and the uses to inherit.
    pub(super) fn take(&mut self, len: u64, stream: u64) -> Option<(u64, Points<T>)> {
        let tightest = |holder| {
            let fits = self.vacant.range((holder, len, 0)..=(holder, u64::MAX, u64::MAX)).next();
            fits.map(|&(_, len, address)| (len, address))
        };
        let candidates = [tightest(stream), tightest(ANYONE)].into_iter().flatten();
        let (_, address) = candidates.min_by_key(|(len, _)| *len)?;
        Some((address, self.occupy(address, len)))
    }

    /// Like [`take`](Self::take), but also joins neighbours. It looks at every block.
    pub(super) fn take_joined(&mut self, len: u64, stream: u64) -> Option<(u64, Points<T>)> {
        let mut run = None;
        let start = self.by_address.iter().find_map(|(&address, block)| {
            if !block.holder().is_some_and(|holder| holder == ANYONE || holder == stream) {
                run = None;
                return None;
            }
            let start = run.filter(|start| *start >= block.segment).unwrap_or(address);
            run = Some(start);
            (address + block.len - start >= len).then_some(start)
        })?;
        Some((start, self.occupy(start, len)))
    }

    /// Vacates a block that was taken.
    pub(super) fn release(&mut self, address: u64, unfinished: Points<T>) {
        let block = self.lift(address);
        self.put(address, Block { vacancy: Some(unfinished), ..block });
    }

    /// Frees the vacant blocks whose uses have finished, and reports their ranges.
    pub(super) fn reclaim(&mut self, mut freed: impl FnMut(Range<u64>)) {
        let held = self.vacant.range((ANYONE + 1, 0, 0)..).map(|&(_, _, address)| address);
        let moved_on = |address: &u64| {
            self.by_address[address].vacancy.iter().any(|uses| uses.iter().any(|u| u.is_done()))
        };
        for address in held.filter(moved_on).collect::<Vec<_>>() {
            let mut block = self.lift(address);
            block.vacancy.iter_mut().for_each(Points::drop_done);
            if block.holder() == Some(ANYONE) {
                freed(address..address + block.len);
            }
            self.put(address, block);
        }
    }

    /// Makes one block of the `len` vacant bytes at `start`.
    fn occupy(&mut self, start: u64, len: u64) -> Points<T> {
        let end = start + len;
        let mut inherited = Points::default();
        let mut address = start;
        loop {
            let block = self.lift(address);
            for point in block.vacancy.iter().flat_map(|uses| uses.iter()) {
                inherited.add(&point.timeline, point.number);
            }
            address += block.len;
            if address >= end {
                self.put(start, Block { len, segment: block.segment, vacancy: None });
                if address > end {
                    self.put(end, Block { len: address - end, ..block });
                }
                return inherited;
            }
        }
    }

    fn lift(&mut self, address: u64) -> Block<T> {
        let block = self.by_address.remove(&address).expect("a block starts here");
        if let Some(holder) = block.holder() {
            self.vacant.remove(&(holder, block.len, address));
        }
        block
    }

    /// Files a block. A free one merges with its free neighbours.
    fn put(&mut self, mut address: u64, mut block: Block<T>) {
        if block.holder() == Some(ANYONE) {
            let segment = block.segment;
            let merges =
                |other: &Block<T>| other.segment == segment && other.holder() == Some(ANYONE);
            let end = address + block.len;
            if self.by_address.get(&end).is_some_and(merges) {
                block.len += self.lift(end).len;
            }
            if let Some((&start, before)) = self.by_address.range(..address).next_back()
                && merges(before)
            {
                block.len += self.lift(start).len;
                address = start;
            }
        }
        if let Some(holder) = block.holder() {
            self.vacant.insert((holder, block.len, address));
        }
        self.by_address.insert(address, block);
    }
}

#[cfg(test)]
mod tests {
    use super::super::uses::tests::Clock;
    use super::*;

    /// Each unit of memory is taken, or vacant with the last use that each stream made of it.
    type Cell = Option<[u64; 3]>;

    #[test]
    fn random_traffic_matches_a_model_of_each_unit() {
        for seed in 0..50 {
            run(fastrand::Rng::with_seed(seed));
        }
    }

    fn run(mut random: fastrand::Rng) {
        let clocks = [1, 2, 3].map(Clock::new);
        let mut blocks = Blocks::<Clock>::default();
        let mut cells: [Cell; 128] = [Some([0; 3]); 128];
        let mut live: Vec<Range<usize>> = Vec::new();
        blocks.add_segment(0, 64);
        blocks.add_segment(64, 64);
        for now in 1..1_000 {
            let stream = random.usize(..3);
            let open = |uses: [u64; 3], on: usize| uses[on] > clocks[on].completed();
            let usable =
                |cell: &Cell| cell.is_some_and(|u| (0..3).all(|on| on == stream || !open(u, on)));
            if random.u8(..4) == 0 {
                clocks[stream].reach(now - 1);
            } else if live.is_empty() || random.bool() {
                let (len, id) = (random.usize(1..24), clocks[stream].id());
                let taken = blocks.take(len as u64, id).or_else(|| {
                    blocks.reclaim(drop);
                    blocks.take_joined(len as u64, id)
                });
                let fits =
                    |segment: &[Cell]| segment.windows(len).any(|run| run.iter().all(usable));
                assert_eq!(taken.is_some(), cells.chunks(64).any(fits));
                let Some((address, inherited)) = taken else { continue };
                let range = address as usize..address as usize + len;
                assert_eq!(range.start / 64, (range.end - 1) / 64);
                for cell in &mut cells[range.clone()] {
                    assert!(usable(cell));
                    let uses = cell.take().unwrap();
                    assert!(!open(uses, stream) || inherited[0].number >= uses[stream]);
                }
                live.push(range);
            } else {
                let range = live.swap_remove(random.usize(..live.len()));
                let uses = [(); 3].map(|()| if random.u8(..3) == 0 { now } else { 0 });
                let mut points = Points::default();
                (0..3).filter(|on| uses[*on] > 0).for_each(|on| points.add(&clocks[on], now));
                blocks.release(range.start as u64, points);
                cells[range].fill(Some(uses));
            }
        }
        live.iter().for_each(|range| blocks.release(range.start as u64, Points::default()));
        clocks.iter().for_each(|clock| clock.reach(u64::MAX));
        blocks.reclaim(drop);
        assert!(blocks.remove_segment(0, 64) && blocks.remove_segment(64, 64));
    }
}
