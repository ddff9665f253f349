//! The host's copy of the arithmetic in `steps.cu`.

use std::sync::atomic::{AtomicU64, Ordering};

const WIDE_WORDS: usize = 1021;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    A,
    B,
    C,
    /// Takes exactly 4 KiB of arguments.
    Wide,
    /// Takes this much dynamic shared memory.
    Shared {
        words: u32,
    },
}

/// One launch. No two commute, and each one's result depends on all its fields.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) op: Op,
    pub(crate) key: u32,
    pub(crate) blocks: u32,
    pub(crate) threads: u32,
}

impl Step {
    pub(crate) fn new(op: Op, key: u32) -> Self {
        Self { op, key, blocks: 1, threads: 32 }
    }

    pub(crate) fn apply(self, data: &mut [u32]) {
        for (i, x) in (0u32..).zip(data) {
            let (key, factor) = match self.op {
                Op::A => (self.key, 0x9e37_79b1),
                Op::B => (self.key, 0x85eb_ca6b),
                Op::C => (self.key, 0xc2b2_ae35),
                Op::Wide => {
                    let own = self.table(i % WIDE_WORDS as u32);
                    (own.wrapping_add(self.table(WIDE_WORDS as u32 - 1)), 0x27d4_eb2f)
                }
                Op::Shared { words } => (self.table(words - 1 - i * 97 % words), 0x1656_67b1),
            };
            let sum = x.wrapping_add(key).wrapping_add(self.blocks * 1024 + self.threads);
            let product = sum.wrapping_mul(factor);
            *x = product ^ (product >> 15);
        }
    }

    pub(super) fn wide_argument(self) -> [u32; WIDE_WORDS] {
        std::array::from_fn(|i| self.table(i as u32))
    }

    fn table(self, index: u32) -> u32 {
        self.key.wrapping_mul(index + 1)
    }
}

/// What `Rig::step` makes of `data` with each key in turn.
pub(crate) fn stepped(data: &[u32], keys: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut data = data.to_vec();
    keys.into_iter().for_each(|key| Step::new(Op::A, key).apply(&mut data));
    data
}

/// Values that differ on every call, so that bytes left in reused memory never pass for a result.
pub(crate) fn random<T: bytemuck::Pod>(len: usize) -> Vec<T> {
    static SEED: AtomicU64 = AtomicU64::new(1);
    // A prime, so that no misplaced chunk lines up. Repeating it keeps debug builds quick.
    const PERIOD: usize = 65_521;
    let mut values = vec![T::zeroed(); len];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
    let mut period = vec![0; bytes.len().min(PERIOD)];
    fastrand::Rng::with_seed(SEED.fetch_add(1, Ordering::Relaxed)).fill(&mut period);
    bytes.chunks_mut(PERIOD).for_each(|part| part.copy_from_slice(&period[..part.len()]));
    values
}
