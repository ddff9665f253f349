//! Free blocks by size class, so that finding, adding and removing one takes constant time.

/// Each power of two has 2^4 classes, so blocks in one differ by at most a sixteenth.
const FINE: u32 = 4;
const WORDS: usize = 1 << FINE;
/// How many blocks of the request's own class a search compares.
const GLANCE: usize = 8;
const END: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Link {
    len: u64,
    previous: u32,
    next: u32,
}

pub(super) struct Bins {
    /// A bit for each class that has a block, and one for each of those words that is not zero.
    classes: [u64; WORDS],
    words: u64,
    heads: Box<[u32; 64 * WORDS]>,
    /// By the blocks' numbers.
    links: Vec<Link>,
}

impl Default for Bins {
    fn default() -> Self {
        Self { classes: [0; _], words: 0, heads: Box::new([END; _]), links: Vec::new() }
    }
}

#[inline]
fn class_of(len: u64) -> usize {
    let shift = (len | 1 << FINE).ilog2() - FINE;
    ((shift as usize) << FINE) + (len >> shift) as usize
}

impl Bins {
    #[inline(always)]
    pub(super) fn insert(&mut self, block: usize, len: u64) {
        if block >= self.links.len() {
            self.links.resize(block + 1, Link::default());
        }
        let class = class_of(len);
        let next = std::mem::replace(&mut self.heads[class], block as u32);
        self.links[block] = Link { len, previous: END, next };
        if next != END {
            self.links[next as usize].previous = block as u32;
        }
        self.classes[class / 64] |= 1 << (class % 64);
        self.words |= 1 << (class / 64);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, block: usize) {
        let Link { len, previous, next } = self.links[block];
        if next != END {
            self.links[next as usize].previous = previous;
        }
        if previous != END {
            self.links[previous as usize].next = next;
            return;
        }
        let class = class_of(len);
        self.heads[class] = next;
        if next == END {
            self.classes[class / 64] &= !(1 << (class % 64));
            if self.classes[class / 64] == 0 {
                self.words &= !(1 << (class / 64));
            }
        }
    }

    /// The length and number of a tight fit. Of the request's own class, whose blocks may be too
    /// short, it looks at only a few.
    #[inline(always)]
    pub(super) fn find(&self, len: u64) -> Option<(u64, usize)> {
        let class = class_of(len);
        let (mut best, mut at) = (None, self.heads[class]);
        for _ in 0..GLANCE {
            let Some(link) = self.links.get(at as usize) else { break };
            if link.len == len {
                return Some((len, at as usize));
            }
            if link.len > len && best.is_none_or(|(tightest, _)| link.len < tightest) {
                best = Some((link.len, at as usize));
            }
            at = link.next;
        }
        best.or_else(|| {
            let block = self.heads[self.first_from(class + 1)?] as usize;
            Some((self.links[block].len, block))
        })
    }

    /// The length of a block of the highest class, or zero if there is none.
    pub(super) fn longest(&self) -> u64 {
        let Some(word) = self.words.checked_ilog2() else { return 0 };
        let class = 64 * word + self.classes[word as usize].ilog2();
        self.links[self.heads[class as usize] as usize].len
    }

    #[inline]
    fn first_from(&self, class: usize) -> Option<usize> {
        let mut word = class / 64;
        let mut bits = self.classes[word] & u64::MAX << (class % 64);
        if bits == 0 {
            word = (self.words & u64::MAX << (word + 1)).trailing_zeros() as usize;
            bits = *self.classes.get(word)?;
        }
        Some(64 * word + bits.trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_is_within_a_sixteenth_of_the_tightest() {
        let (random, mut bins) = (&mut fastrand::Rng::with_seed(1), Bins::default());
        // Too few for a search to overlook one.
        let mut model = [None::<u64>; GLANCE];
        for round in 0..100 {
            // Now of one size, and now of very many.
            let (least, spread) = (random.u32(..50), [1, 3, 12][round % 3]);
            let any_len = |random: &mut fastrand::Rng| {
                let scale = least + random.u32(..spread);
                random.u64(1 << scale..2 << scale)
            };
            for _ in 0..40 {
                let block = random.usize(..model.len());
                match model[block].take() {
                    Some(_) => bins.remove(block),
                    None => bins.insert(block, *model[block].insert(any_len(random))),
                }
                let (lens, wanted) = (model.iter().flatten().copied(), any_len(random));
                let longest = lens.clone().max().unwrap_or(0);
                assert!((longest - longest / 16..=longest).contains(&bins.longest()));
                let (tightest, found) =
                    (lens.filter(|len| *len >= wanted).min(), bins.find(wanted));
                assert_eq!(found.is_some(), tightest.is_some());
                if let Some((tightest, (len, block))) = tightest.zip(found) {
                    assert!(model[block] == Some(len) && len >= wanted);
                    assert!(len <= tightest + tightest / 16, "{len} for {wanted} of {model:?}");
                }
            }
        }
    }

    #[test]
    fn among_a_few_of_about_its_size_a_request_gets_the_tightest_and_of_those_the_latest() {
        let mut bins = Bins::default();
        for (block, len) in [1050, 1030, 1040, 1040, 1060, 1025].into_iter().enumerate() {
            bins.insert(block, len);
        }
        let found = [1024, 1030, 1031, 1041, 1061].map(|len| bins.find(len).map(|found| found.1));
        assert_eq!(found, [Some(5), Some(1), Some(3), Some(0), None]);
    }
}
