//! The whole pool, against a model that knows the state of every unit of memory.

use std::ops::Range;

use super::*;
use crate::memory::pool::spacing::SPACING;

/// With the first, all requests are in one tier. With the second, they are in three.
const UNITS: [usize; 2] = [ALIGNMENT, MIB / 4];

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Taken,
    /// With the last use that each stream made of it.
    Vacant([u64; 3]),
}

/// A driver whose segments lie end to end, so that a block that crossed one's edge would show.
#[derive(Default)]
struct Model {
    unit: usize,
    capacity: usize,
    next: Cell<usize>,
    segments: RefCell<BTreeMap<usize, Vec<Unit>>>,
    clocks: Vec<Arc<Clock>>,
}

struct Lease(Rc<Model>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        let units = self.0.segments.borrow_mut().remove(&self.1).unwrap();
        let idle = units.iter().all(|unit| self.0.is_usable(unit, None));
        assert!(idle || std::thread::panicking(), "a segment in use was handed back");
    }
}

impl Upstream for Rc<Model> {
    type Memory = Lease;

    fn obtain(&self, bytes: usize) -> Result<(Lease, u64)> {
        if bytes > self.available() {
            return Err(Error::untraced(ErrorKind::OutOfMemory, "full"));
        }
        let start = self.next.replace(self.next.get() + bytes / self.unit);
        self.segments.borrow_mut().insert(start, vec![Unit::Vacant([0; 3]); bytes / self.unit]);
        Ok((Lease(Rc::clone(self), start), (start * self.unit) as u64))
    }

    fn available(&self) -> usize {
        self.capacity - self.reserved()
    }
}

impl Model {
    fn is_usable(&self, unit: &Unit, by: Option<usize>) -> bool {
        let Unit::Vacant(uses) = unit else { return false };
        (0..3).all(|on| Some(on) == by || uses[on] <= self.clocks[on].completed())
    }

    fn reserved(&self) -> usize {
        self.unit * self.segments.borrow().values().map(Vec::len).sum::<usize>()
    }

    fn bytes(&self, counts: impl Fn(&Unit) -> bool) -> usize {
        self.unit * self.segments.borrow().values().flatten().filter(|unit| counts(unit)).count()
    }

    /// Whether there is a run of such units, or room once the segments made of them are gone.
    fn fits(&self, len: usize, limit: usize, usable: impl Fn(&Unit) -> bool) -> (bool, bool) {
        let segments = self.segments.borrow();
        let run = segments.values().any(|s| s.split(|u| !usable(u)).any(|run| run.len() >= len));
        let kept = segments.values().filter(|units| !units.iter().all(&usable));
        (run, (kept.map(Vec::len).sum::<usize>() + len) * self.unit <= limit.min(self.capacity))
    }

    fn replace(&self, range: &Range<usize>, with: Unit) -> Vec<Unit> {
        let mut segments = self.segments.borrow_mut();
        let (start, units) = segments.range_mut(..=range.start).next_back().unwrap();
        let units = &mut units[range.start - start..range.end - start];
        units.iter_mut().map(|unit| mem::replace(unit, with)).collect()
    }
}

#[test]
fn random_traffic_matches_the_model() {
    let outcomes = (0..32).map(run).reduce(|a, b| [0, 1, 2].map(|i| a[i] + b[i])).unwrap();
    assert!(outcomes.iter().all(|count| *count > 100), "a case is hardly tested: {outcomes:?}");
}

/// Counts the requests that were granted, that could have waited, and that were hopeless.
fn run(seed: u64) -> [usize; 3] {
    let mut random = fastrand::Rng::with_seed(seed);
    let unit = UNITS[seed as usize / 2 % 2];
    // The limit is in the way for even seeds, and the driver for odd ones.
    let (limit, capacity) =
        [(512 * unit, 4096 * unit), (2048 * unit, 400 * unit)][seed as usize % 2];
    let first = if seed / 4 % 2 == 1 { Clock::reordering(1) } else { Clock::new(1) };
    let clocks = vec![first, Clock::new(2), Clock::new(3)];
    let model = Rc::new(Model { unit, capacity, clocks: clocks.clone(), ..Model::default() });
    let pool = Pool::<Clock, _>::new(Rc::clone(&model), limit);
    let (mut live, mut peak, mut outcomes) = (Vec::<(BlockId, Range<usize>)>::new(), 0, [0; 3]);
    for now in 1..600 {
        let stream = random.usize(..3);
        match random.u8(..20) {
            0 => {
                pool.trim();
                let is_idle = |units: &Vec<Unit>| units.iter().all(|u| model.is_usable(u, None));
                assert!(!model.segments.borrow().values().any(is_idle), "seed {seed}");
            }
            1..3 => clocks[stream].reach(clocks[stream].completed().max(now - random.u64(1..=now))),
            3..11 if !live.is_empty() => {
                let (id, range) = live.swap_remove(random.usize(..live.len()));
                let uses = [(); 3].map(|()| if random.u8(..3) == 0 { now } else { 0 });
                let mut points = Points::default();
                (0..3).filter(|on| uses[*on] > 0).for_each(|on| points.add(&clocks[on], now));
                drop(pool.lock().release(id, range.len() * unit, points));
                model.replace(&range, Unit::Vacant(uses));
            }
            _ => {
                let most = [4, 40, 150][random.usize(..3)];
                let len = random.usize(1..most);
                let bytes = len * unit - random.usize(..ALIGNMENT);
                let (own, _) = model.fits(len, limit, |cell| model.is_usable(cell, Some(stream)));
                let (_, room) = model.fits(len, limit, |cell| model.is_usable(cell, None));
                let obtained = model.next.get();
                let (id, caller) = (clocks[stream].id(), Location::caller());
                let spaced = clocks[stream]
                    .rests_blocks()
                    .then(|| pool.allocate_spaced(bytes, spacing(&clocks[stream], now), caller));
                let spaced = spaced.flatten().map(|(taken, _)| taken);
                let is_spaced = spaced.is_some();
                let plain = || pool.allocate(bytes, id, caller).map(|(taken, _)| taken);
                let taken = spaced.map_or_else(plain, Ok);
                assert_eq!(taken.is_ok(), own || room, "seed {seed}");
                let has_grown = model.next.get() > obtained && !is_spaced;
                assert!(!(own && has_grown && unit == ALIGNMENT), "needless growth, seed {seed}");
                let Ok(Taken { id, address, inherited }) = taken else {
                    let (run, room) = model.fits(len, limit, |cell| *cell != Unit::Taken);
                    assert_eq!(pool.prospects(bytes).is_some(), run || room, "seed {seed}");
                    outcomes[if run || room { 1 } else { 2 }] += 1;
                    continue;
                };
                let range = address as usize / unit..address as usize / unit + len;
                assert!(inherited.iter().all(|point| point.timeline.id() == clocks[stream].id()));
                let covered = inherited.first().map_or(0, |point| point.number);
                assert!(!is_spaced || covered <= now.saturating_sub(SPACING), "seed {seed}");
                for cell in model.replace(&range, Unit::Taken) {
                    assert!(model.is_usable(&cell, Some(stream)), "seed {seed}");
                    let is_covered = matches!(cell, Unit::Vacant(uses) if uses[stream] <= covered);
                    assert!(is_covered || model.is_usable(&cell, None), "seed {seed}");
                }
                live.push((id, range));
                outcomes[0] += 1;
            }
        }
        let in_use = unit * live.iter().map(|(_, range)| range.len()).sum::<usize>();
        peak = peak.max(in_use);
        // Reading the figures reclaims, which must not be what keeps the pool right.
        if now % 8 == 0 {
            let expected = MemoryStats {
                in_use,
                pending: model.bytes(|cell| !model.is_usable(cell, None)) - in_use,
                reserved: model.reserved(),
                peak,
                limit,
                buffers: live.len(),
                segments: model.segments.borrow().len(),
                allocations: outcomes[0] as u64,
                ..MemoryStats::default()
            };
            assert_eq!(pool.stats(), expected, "seed {seed}");
            assert!(expected.reserved <= limit);
            let holders = pool.holders(|_| String::new());
            let listed =
                holders.iter().fold((0, 0), |sum, of| (sum.0 + of.in_use, sum.1 + of.pending));
            assert_eq!(listed, (in_use, expected.pending), "seed {seed}");
        }
    }
    for (id, range) in live {
        drop(pool.lock().release(id, range.len() * unit, Points::default()));
        model.replace(&range, Unit::Vacant([0; 3]));
    }
    clocks.iter().for_each(|clock| clock.reach(u64::MAX));
    pool.trim();
    assert_eq!(model.reserved(), 0, "seed {seed}");
    outcomes
}
