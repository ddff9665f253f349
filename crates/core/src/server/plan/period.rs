//! Finding the period of a stream's commands.

use std::collections::VecDeque;

pub(super) const LONGEST_PERIOD: usize = 4096;
/// A period shows once it has come twice.
const HISTORY: usize = 2 * LONGEST_PERIOD;
const FIRST_SEARCH: usize = 32;
/// A period must hold for this many keys, since short ones turn up by chance.
const LEAST_REACH: usize = FIRST_SEARCH / 2;

#[derive(Default)]
pub(super) struct Period {
    /// The newest key comes first.
    history: VecDeque<u32>,
    length: Option<usize>,
    since_search: usize,
}

impl Period {
    pub(super) fn length(&self) -> Option<usize> {
        self.length
    }

    #[inline]
    pub(super) fn push(&mut self, key: u64) {
        let key = (key ^ key >> 32) as u32;
        self.length = self.length.filter(|length| self.history[length - 1] == key);
        self.history.truncate(HISTORY - 1);
        self.history.push_front(key);
        self.since_search += 1;
        // A search reads the whole history. This spreads it over enough commands to cost little.
        if self.length.is_none() && self.since_search >= FIRST_SEARCH.max(self.history.len() / 4) {
            self.since_search = 0;
            self.length = search(self.history.make_contiguous());
        }
    }

    pub(super) fn clear(&mut self) {
        self.history.clear();
        (self.length, self.since_search) = (None, 0);
    }
}

/// The period that reaches furthest back. So a model's step wins over its layer, once it has come twice.
fn search(keys: &[u32]) -> Option<usize> {
    let newest = keys.first_chunk::<LEAST_REACH>()?;
    // The Z algorithm: `reach[shift]` is how far the keys agree with themselves at that shift. It stays
    // zero if that is not far enough, which one comparison tells.
    let mut reach = vec![0; keys.len() / 2 + 1];
    let (mut start, mut end, mut best) = (0, 0, None::<usize>);
    for shift in (1..reach.len()).filter(|&shift| keys[shift..].first_chunk() == Some(newest)) {
        let known = if shift < end { reach[shift - start].min(end - shift) } else { 0 };
        let pairs = keys[known..].iter().zip(&keys[shift + known..]);
        reach[shift] = known + pairs.take_while(|(a, b)| a == b).count();
        if shift + reach[shift] > end {
            (start, end) = (shift, shift + reach[shift]);
        }
        if reach[shift] >= shift && best.is_none_or(|best| reach[shift] > reach[best]) {
            best = Some(shift);
        }
    }
    best
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    fn period_of(keys: impl IntoIterator<Item = u64>) -> Option<usize> {
        let mut period = Period::default();
        keys.into_iter().for_each(|key| period.push(key));
        period.length()
    }

    #[test]
    fn periods_of_one_to_thousands_are_found_behind_unrelated_work() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in [1, 2, 9, 127, 129, 1000, 4000] {
            let body: Vec<_> =
                (0..length).map(|i| if i == 0 { 99 } else { rng.u64(..5) }).collect();
            let unrelated: Vec<_> = (0..777).map(|_| rng.u64(..)).collect();
            let repeats = body.into_iter().cycle().take(3 * length + 400);
            assert_eq!(period_of(unrelated.into_iter().chain(repeats)), Some(length));
        }
    }

    #[test]
    fn a_step_wins_over_its_layers() {
        let step = || [100].into_iter().chain((0..30).flat_map(|_| 0..9)).chain([101, 102]);
        assert_eq!(period_of(step().take(200)), Some(9));
        assert_eq!(period_of((0..4).flat_map(|_| step())), Some(273));
    }

    #[test]
    fn random_work_has_no_period_and_a_change_ends_one() {
        let mut rng = fastrand::Rng::with_seed(2);
        assert_eq!(period_of((0..20_000).map(|_| rng.u64(..3))), None);
        assert_eq!(period_of((0..100).map(|i| i % 5).chain([7])), None);
    }

    #[test]
    fn both_halves_of_a_key_count() {
        assert_eq!(period_of([1, 1 | 1 << 32].repeat(50)), Some(2));
    }

    #[test]
    fn work_with_no_period_is_searched_seldom_and_remembered_only_so_far() {
        let (mut period, mut searches) = (Period::default(), 0);
        for key in 0..20_000 {
            period.push(key);
            searches += usize::from(period.since_search == 0);
        }
        assert!((10..40).contains(&searches), "{searches}");
        assert_eq!(period.history.len(), HISTORY);
    }

    #[test]
    fn the_search_agrees_with_trying_each_shift_in_full() {
        let mut rng = fastrand::Rng::with_seed(3);
        for longest_body in [1, 19].repeat(300) {
            let body: Vec<_> = (0..rng.usize(1..=longest_body)).map(|_| rng.u32(..2)).collect();
            let mut keys: Vec<_> = body.into_iter().cycle().take(200).collect();
            (0..rng.usize(1..6)).for_each(|_| keys[rng.usize(..200)] ^= 1);
            let reach = |shift| keys.iter().zip(&keys[shift..]).take_while(|(a, b)| a == b).count();
            let repeating = (1..=100).filter(|&shift| reach(shift) >= shift.max(16));
            assert_eq!(search(&keys), repeating.max_by_key(|&shift| reach(shift)), "{keys:?}");
        }
    }
}
