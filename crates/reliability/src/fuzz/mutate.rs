//! Random damage to a valid input.

use fastrand::Rng;

/// What a length or an offset is most likely to be mishandled at.
const EDGES: [u64; 10] =
    [0, 1, 0x7f, 0xff, 0xffff, 0x7fff_ffff, 0xffff_ffff, 1 << 40, u64::MAX / 2, u64::MAX];

pub fn input(random: &mut Rng, samples: &[Vec<u8>], words: &[&str]) -> Vec<u8> {
    let mut input = samples[random.usize(..samples.len())].clone();
    for _ in 0..1 << random.u32(..4) {
        // Headers are at the front.
        let reach = [32, 256, usize::MAX][random.usize(..3)];
        let at = random.usize(..=input.len().min(reach));
        let end = input.len().min(at + (1 << random.u32(..6)));
        let edge = EDGES[random.usize(..EDGES.len())].wrapping_sub(random.u64(..2));
        let (replaced, new): (_, Vec<u8>) = match random.u32(..16) {
            0 => (at..input.len(), Vec::new()),
            1..3 => (at..end, Vec::new()),
            3..5 => (at..at, input[at..end].repeat(random.usize(1..40))),
            5..7 => {
                (at..end, input[at..end].iter().map(|byte| byte ^ 1 << random.u32(..8)).collect())
            }
            7..10 => {
                let (width, at) = (1 << random.u32(..4), at & !1);
                (at..input.len().min(at + width), edge.to_le_bytes()[..width].into())
            }
            10 => (at..end, edge.to_string().into()),
            11 => (at..at, random.char(..).to_string().into()),
            _ => (at..at, random.choice(words).copied().unwrap_or("\0").into()),
        };
        input.splice(replaced, new);
    }
    input
}
