//! Values attached to ranges of addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::{iter, mem};

use smallvec::SmallVec;

use super::Stripes;
use super::steps::step;

type Entry<V> = (Range<u64>, V);

/// The most entries that a list holds. A tree turns back into a list at a quarter of that.
const LONGEST_LIST: usize = if cfg!(test) { 8 } else { 256 };

/// Sorted ranges that do not overlap, and of which none is empty. Finding, adding or removing one
/// takes logarithmic time.
pub(crate) struct RangeMap<V>(Entries<V>);

enum Entries<V> {
    /// Nearly always there is one, which needs no heap.
    List(SmallVec<[Entry<V>; 1]>),
    /// By the ends of the ranges, so a start can change in place.
    Tree(BTreeMap<u64, Entry<V>>),
}

impl<V> Default for RangeMap<V> {
    #[inline]
    fn default() -> Self {
        Self(Entries::List(SmallVec::new()))
    }
}

impl<V: Clone> RangeMap<V> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(&self.0, Entries::List(list) if list.is_empty())
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Entry<V>> {
        let (list, tree) = match &self.0 {
            Entries::List(list) => (list.as_slice(), None),
            Entries::Tree(tree) => (&[][..], Some(tree)),
        };
        list.iter().chain(tree.into_iter().flat_map(BTreeMap::values)).inspect(|_| step())
    }

    /// The first entry that overlaps `range`.
    #[inline]
    pub(super) fn first(&self, range: &Range<u64>) -> Option<&Entry<V>> {
        step();
        let entry = match &self.0 {
            Entries::List(list) => list.get(position(list, range.start)),
            Entries::Tree(tree) => tree.range(range.start + 1..).next().map(|(_, entry)| entry),
        };
        entry.filter(|(held, _)| held.start.max(range.start) < range.end)
    }

    /// The same, to change its value.
    #[inline]
    pub(super) fn first_mut(&mut self, range: &Range<u64>) -> Option<(&Range<u64>, &mut V)> {
        self.entry_mut(range).map(|(held, value)| (&*held, value))
    }

    /// The value of exactly this range, if there is one.
    #[inline(always)]
    pub(super) fn exact(&mut self, range: &Range<u64>) -> Option<&mut V> {
        step();
        let entry = match &mut self.0 {
            Entries::List(list) => match list.as_mut_slice() {
                [only] => Some(only),
                [] => None,
                list => ending_after(list, range.start),
            },
            Entries::Tree(tree) => ending_at(tree, range.end),
        };
        entry.filter(|(held, _)| held == range).map(|(_, value)| value)
    }

    pub(crate) fn overlapping(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = &Entry<V>> + use<'_, V> {
        let mut rest = range.clone();
        iter::from_fn(move || self.first(&rest).inspect(|(held, _)| rest.start = held.end))
    }

    /// The entries that share a byte with a row. It skips the gaps, and rows with no entry.
    pub(super) fn touching(&self, stripes: Stripes) -> impl Iterator<Item = &Entry<V>> {
        let Range { mut start, end } = stripes.extent();
        let candidates = iter::from_fn(move || {
            let from = stripes.row_from(start)?.start;
            self.first(&(from..end)).inspect(|(held, _)| start = held.end)
        });
        candidates.filter(move |(held, _)| stripes.touches(held))
    }

    /// Removes all that lies within `range`, and hands it over piece by piece.
    #[inline]
    pub(crate) fn cut(&mut self, range: &Range<u64>, mut take: impl FnMut(Entry<V>)) {
        while let Some((held, value)) = self.entry_mut(range) {
            let end = held.end;
            if held.start < range.start {
                let head = (mem::replace(&mut held.start, range.start)..range.start, value.clone());
                self.put(head);
            } else if end > range.end {
                return take((mem::replace(&mut held.start, range.end)..range.end, value.clone()));
            } else {
                take(self.remove(end));
                if end == range.end {
                    return;
                }
            }
        }
    }

    /// Removes everything, and hands the values over.
    #[inline]
    pub(super) fn drain(&mut self, mut take: impl FnMut(V)) {
        match &mut self.0 {
            Entries::List(list) if !list.spilled() => {
                list.pop().into_iter().for_each(|(_, only)| take(only))
            }
            _ => match mem::take(self).0 {
                Entries::List(list) => list.into_iter().for_each(|(_, value)| take(value)),
                Entries::Tree(tree) => tree.into_values().for_each(|(_, value)| take(value)),
            },
        }
    }

    /// Changes every value in `range`, after filling its gaps with the default.
    pub(crate) fn update(&mut self, range: &Range<u64>, mut change: impl FnMut(&Range<u64>, &mut V))
    where
        V: Default,
    {
        let mut at = range.start;
        while at < range.end {
            let mut piece = match self.entry_mut(&(at..range.end)) {
                None => (at..range.end, V::default()),
                Some((held, _)) if held.start > at => (at..held.start, V::default()),
                Some((held, value)) if held.start < at => {
                    let head = (mem::replace(&mut held.start, at)..at, value.clone());
                    self.put(head);
                    continue;
                }
                Some((held, value)) if held.end > range.end => {
                    (mem::replace(&mut held.start, range.end)..range.end, value.clone())
                }
                Some((held, value)) => {
                    change(held, value);
                    at = held.end;
                    continue;
                }
            };
            change(&piece.0, &mut piece.1);
            at = piece.0.end;
            self.put(piece);
        }
    }

    /// Joins the neighbours in and next to `range` whose values are alike.
    pub(crate) fn join(&mut self, range: &Range<u64>, are_alike: impl Fn(&V, &V) -> bool) {
        let mut at = range.start.saturating_sub(1);
        while let Some((held, value)) = self.first(&(at..range.end))
            && held.end <= range.end
        {
            at = held.end;
            let next = at..at + 1;
            if self.first(&next).is_some_and(|(_, other)| are_alike(value, other)) {
                let start = self.remove(at).0.start;
                self.entry_mut(&next).expect("it was just found").0.start = start;
            }
        }
    }

    /// Drops the entries that `keep` refuses, of those that overlap `range`.
    #[inline]
    pub(super) fn retain_in(&mut self, range: &Range<u64>, mut keep: impl FnMut(&mut V) -> bool) {
        let mut at = range.start;
        while at < range.end
            && let Some((held, value)) = self.entry_mut(&(at..range.end))
        {
            at = held.end;
            if !keep(value) {
                self.remove(at);
            }
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&mut V) -> bool) {
        let mut keep = |(_, value): &mut Entry<V>| {
            step();
            keep(value)
        };
        match &mut self.0 {
            Entries::List(list) => list.retain(keep),
            Entries::Tree(tree) => tree.retain(|_, entry| keep(entry)),
        }
        self.shrink();
    }

    /// Adds an entry that overlaps no other.
    #[inline]
    pub(super) fn put(&mut self, entry: Entry<V>) {
        match &mut self.0 {
            Entries::List(list) if list.is_empty() => list.push(entry),
            Entries::List(list) if list.len() < LONGEST_LIST => {
                list.insert(position(list, entry.0.start), entry);
            }
            _ => self.put_in_tree(entry),
        }
    }

    #[inline(never)]
    fn put_in_tree(&mut self, entry: Entry<V>) {
        match &mut self.0 {
            Entries::List(list) => {
                let entries = list.drain(..).chain([entry]);
                self.0 = Entries::Tree(entries.map(|entry| (entry.0.end, entry)).collect());
            }
            Entries::Tree(tree) => drop(tree.insert(entry.0.end, entry)),
        }
    }

    #[inline]
    fn entry_mut(&mut self, range: &Range<u64>) -> Option<&mut Entry<V>> {
        step();
        let entry = match &mut self.0 {
            Entries::List(list) => {
                let index = position(list, range.start);
                list.get_mut(index)
            }
            Entries::Tree(tree) => tree.range_mut(range.start + 1..).next().map(|(_, entry)| entry),
        };
        entry.filter(|(held, _)| held.start.max(range.start) < range.end)
    }

    /// Takes out the entry that ends here.
    fn remove(&mut self, end: u64) -> Entry<V> {
        let entry = match &mut self.0 {
            Entries::List(list) => return list.remove(position(list, end - 1)),
            Entries::Tree(tree) => tree.remove(&end).expect("the caller found it"),
        };
        self.shrink();
        entry
    }

    fn shrink(&mut self) {
        if let Entries::Tree(tree) = &mut self.0
            && tree.len() <= LONGEST_LIST / 4
        {
            self.0 = Entries::List(mem::take(tree).into_values().collect());
        }
    }
}

/// Out of line, so that the code of a launch stays short.
#[inline(never)]
fn ending_at<V>(tree: &mut BTreeMap<u64, Entry<V>>, end: u64) -> Option<&mut Entry<V>> {
    tree.get_mut(&end)
}

/// Out of line for the same reason.
#[inline(never)]
fn ending_after<V>(list: &mut [Entry<V>], at: u64) -> Option<&mut Entry<V>> {
    list.get_mut(position(list, at))
}

/// Of the first entry that ends after `at`.
#[inline]
fn position<V>(list: &[Entry<V>], at: u64) -> usize {
    list.partition_point(|(held, _)| held.end <= at)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::stripes::tests::any_stripes;

    #[test]
    fn random_edits_match_a_value_for_each_address() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut map = RangeMap::<u8>::default();
        let (mut model, mut trees) = ([None::<u8>; 64], 0);
        for _ in 0..5_000 {
            let start = random.usize(..63);
            let end = random.usize(start + 1..=64.min(start + 4));
            let (start, end) =
                if random.u8(..10) == 0 { (start / 8, 64 - end / 8) } else { (start, end) };
            let (range, cells) = (start as u64..end as u64, &mut model[start..end]);
            match random.u8(..12) {
                0..3 => {
                    map.cut(&range, drop);
                    map.put((range, 1));
                    cells.fill(Some(1));
                }
                3..5 => {
                    map.cut(&range, |(piece, value)| {
                        for at in piece {
                            assert_eq!(cells[at as usize - start].take(), Some(value));
                        }
                    });
                    assert!(cells.iter().all(Option::is_none));
                }
                5..9 => {
                    map.update(&range, |_, value| *value = (*value + 1) % 3);
                    cells.iter_mut().for_each(|cell| *cell = Some((cell.unwrap_or(0) + 1) % 3));
                }
                9 => {
                    map.join(&range, u8::eq);
                    let around = range.start.saturating_sub(1)..range.end + 1;
                    let entries: Vec<_> = map.overlapping(&around).collect();
                    assert!(entries.is_sorted_by(|a, b| a.0.end < b.0.start || a.1 != b.1));
                }
                10 => {
                    let gone = map.overlapping(&range).filter(|(_, value)| *value == 2);
                    gone.flat_map(|(held, _)| held.clone())
                        .for_each(|at| model[at as usize] = None);
                    map.retain_in(&range, |value| *value != 2);
                }
                _ => {
                    map.retain(|value| *value != 0);
                    model.iter_mut().for_each(|cell| *cell = cell.filter(|value| *value != 0));
                }
            }
            for (at, cell) in (0..).zip(&model) {
                assert_eq!(map.first(&(at..at + 1)).map(|(_, value)| *value), *cell);
            }
            let stripes = any_stripes(&mut random);
            assert!(map.touching(stripes).eq(map.iter().filter(|(held, _)| stripes.touches(held))));
            assert_eq!(map.is_empty(), model == [None; 64]);
            trees += usize::from(matches!(map.0, Entries::Tree(_)));
        }
        assert!((500..4_500).contains(&trees), "one form is hardly tested: {trees}");
    }

    #[test]
    fn a_map_of_any_size_finds_an_entry_and_drains() {
        for len in 1..2 * LONGEST_LIST as u64 {
            let mut map = RangeMap::default();
            (0..len).for_each(|index| map.put((4 * index..4 * index + 3, index)));
            for (mut index, at) in (0..len).map(|index| (index, 4 * index)) {
                assert_eq!(map.exact(&(at..at + 3)), Some(&mut index));
                assert!(
                    map.exact(&(at..at + 2)).is_none() && map.exact(&(at + 1..at + 3)).is_none()
                );
                assert_eq!(map.first_mut(&(at + 2..at + 9)), Some((&(at..at + 3), &mut index)));
            }
            let mut values = Vec::new();
            map.drain(|value| values.push(value));
            assert!(map.is_empty() && values.into_iter().eq(0..len));
        }
    }

    #[test]
    fn a_tree_stays_one_until_few_entries_are_left() {
        let mut map = RangeMap::default();
        let is_tree = |map: &RangeMap<()>| matches!(map.0, Entries::Tree(_));
        for len in 1..=LONGEST_LIST as u64 + 1 {
            assert!(!is_tree(&map));
            map.put((len - 1..len, ()));
        }
        for len in (0..=LONGEST_LIST as u64).rev() {
            map.cut(&(len..len + 1), drop);
            assert_eq!(is_tree(&map), len > 2);
        }
    }
}
