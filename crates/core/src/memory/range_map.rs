//! Values attached to ranges of addresses.

use std::ops::Range;

use smallvec::SmallVec;

/// Sorted ranges that do not overlap. Nearly always there is one, which needs no heap.
pub(crate) struct RangeMap<V>(SmallVec<[(Range<u64>, V); 1]>);

impl<V> Default for RangeMap<V> {
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<V: Clone> RangeMap<V> {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(Range<u64>, V)> {
        self.0.iter()
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &V> {
        self.0.iter().map(|(_, value)| value)
    }

    /// The value of exactly this range, if there is one.
    #[inline]
    pub(crate) fn exact(&mut self, range: &Range<u64>) -> Option<&mut V> {
        let first = self.0.partition_point(|(held, _)| held.end <= range.start);
        self.0.get_mut(first).filter(|(held, _)| held == range).map(|(_, value)| value)
    }

    pub(crate) fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &V> {
        self.0[self.indices(range)].iter().map(|(_, value)| value)
    }

    /// The entries that overlap `range`.
    pub(super) fn entries(&self, range: &Range<u64>) -> &[(Range<u64>, V)] {
        &self.0[self.indices(range)]
    }

    /// Sets or removes many ranges, which are sorted and do not overlap, in one pass.
    pub(super) fn assign(&mut self, ranges: impl Iterator<Item = Range<u64>>, value: Option<V>) {
        let mut old = std::mem::take(&mut self.0).into_iter().peekable();
        for range in ranges {
            while let Some((held, earlier)) =
                old.peek_mut().filter(|(held, _)| held.start < range.end)
            {
                if held.start < range.start {
                    self.0.push((held.start..held.end.min(range.start), earlier.clone()));
                }
                if held.end > range.end {
                    held.start = range.end;
                } else {
                    old.next();
                }
            }
            self.0.extend(value.clone().map(|value| (range, value)));
        }
        self.0.extend(old);
    }

    pub(crate) fn insert(&mut self, range: Range<u64>, value: V) {
        self.remove(&range);
        self.0.insert(self.indices(&range).start, (range, value));
    }

    pub(crate) fn remove(&mut self, range: &Range<u64>) {
        let inside = self.isolate(range);
        self.0.drain(inside);
    }

    /// Changes every value in `range`, after filling its gaps with the default.
    pub(crate) fn update(&mut self, range: &Range<u64>, mut change: impl FnMut(&mut V))
    where
        V: Default,
    {
        let (mut index, mut at) = (self.isolate(range).start, range.start);
        while at < range.end {
            let next = self.0.get(index).map_or(range.end, |(held, _)| held.start.min(range.end));
            if at < next {
                self.0.insert(index, (at..next, V::default()));
            }
            change(&mut self.0[index].1);
            at = self.0[index].0.end;
            index += 1;
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&V) -> bool) {
        self.0.retain(|(_, value)| keep(value));
    }

    /// Drops the values that `keep` refuses, and joins equal neighbours.
    pub(crate) fn compact(&mut self, mut keep: impl FnMut(&mut V) -> bool)
    where
        V: PartialEq,
    {
        self.0.retain(|(_, value)| keep(value));
        self.0.dedup_by(|next, last| {
            let joins = last.0.end == next.0.start && last.1 == next.1;
            if joins {
                last.0.end = next.0.end;
            }
            joins
        });
    }

    fn indices(&self, range: &Range<u64>) -> Range<usize> {
        self.0.partition_point(|(held, _)| held.end <= range.start)
            ..self.0.partition_point(|(held, _)| held.start < range.end)
    }

    /// Splits the entries that cross either end of `range`, and returns those inside.
    fn isolate(&mut self, range: &Range<u64>) -> Range<usize> {
        for at in [range.start, range.end] {
            let index = self.0.partition_point(|(held, _)| held.end <= at);
            if let Some((held, value)) = self.0.get_mut(index).filter(|(held, _)| held.start < at) {
                let tail = (at..std::mem::replace(&mut held.end, at), value.clone());
                self.0.insert(index + 1, tail);
            }
        }
        self.indices(range)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_edits_match_a_value_for_each_address() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut map = RangeMap::<u8>::default();
        let mut model = [None::<u8>; 64];
        for _ in 0..20_000 {
            let start = random.usize(..63);
            let end = random.usize(start + 1..=64);
            let (range, cells) = (start as u64..end as u64, &mut model[start..end]);
            match random.u8(..5) {
                0 => (map.insert(range, 1), cells.fill(Some(1))).0,
                1 => (map.remove(&range), cells.fill(None)).0,
                2 => {
                    map.update(&range, |value| *value = (*value + 1) % 3);
                    cells.iter_mut().for_each(|cell| *cell = Some((cell.unwrap_or(0) + 1) % 3));
                }
                3 => {
                    let value = random.bool().then_some(2);
                    map.assign(range.clone().step_by(5).map(|at| at..range.end.min(at + 2)), value);
                    cells
                        .chunks_mut(5)
                        .flat_map(|row| row.iter_mut().take(2))
                        .for_each(|c| *c = value);
                }
                _ => {
                    map.compact(|value| *value != 0);
                    model.iter_mut().for_each(|cell| *cell = cell.filter(|value| *value != 0));
                }
            }
            for (at, cell) in (0..).zip(&model) {
                assert!(map.overlapping(&(at..at + 1)).eq(cell));
            }
        }
    }
}
