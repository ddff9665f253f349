//! The allocations of a transformer that serves prompts of many lengths on eight streams.
//!
//! The weights are left out, since they would flatter the ratio of reserved to used memory.

use anyhow::{Result, ensure};
use streamfence::{Buffer, Device};

const STREAMS: usize = 8;
const LAYERS: usize = 12;
const WIDTH: usize = 1024;
const HEADS: usize = 16;
const VOCABULARY: usize = 50_257;
const DECODED: usize = 2;

/// A tensor's place among a stream's variables. Each layer's cache has one from `CACHE` on.
const STATE: usize = 0;
const A: usize = 1;
const B: usize = 2;
const C: usize = 3;
const CACHE: usize = 4;

enum Step {
    /// Computes a tensor of this many 16-bit elements, and then drops the one that it replaces.
    Make(usize, usize),
    Drop(usize),
    /// Reads the token.
    Wait,
}

/// One pass over `new` tokens, of `all` so far.
fn pass(new: usize, all: usize, steps: &mut Vec<Step>) {
    use Step::{Drop, Make, Wait};
    let (row, scores) = (new * WIDTH, HEADS * new * all);
    steps.push(Make(STATE, row));
    for layer in 0..LAYERS {
        steps.extend([Make(A, row), Make(A, 3 * row), Make(CACHE + layer, 2 * all * WIDTH)]);
        steps.extend([Make(B, scores), Make(C, scores), Drop(B), Make(A, row), Drop(C)]);
        steps.extend([Make(STATE, row), Make(A, row), Make(A, 4 * row), Make(A, 4 * row)]);
        steps.extend([Make(A, row), Make(STATE, row), Drop(A)]);
    }
    steps.extend([Make(STATE, VOCABULARY), Wait]);
}

fn requests(count: usize, seed: u64) -> Vec<Step> {
    let (mut random, mut steps) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..count {
        let prompt = random.usize(32..=1024);
        pass(prompt, prompt, &mut steps);
        (1..=DECODED).for_each(|token| pass(1, prompt + token, &mut steps));
        steps.extend((0..CACHE + LAYERS).map(Step::Drop));
    }
    steps
}

/// Gives the most that was reserved, and the most that was in use.
pub fn run(device: &Device, requests_per_stream: usize) -> Result<(usize, usize)> {
    let mut lanes = Vec::new();
    for seed in 0..STREAMS as u64 {
        let tensors: Vec<Option<Buffer<u16>>> = vec![None; CACHE + LAYERS];
        lanes.push((device.stream()?, tensors, requests(requests_per_stream, seed).into_iter()));
    }
    let (mut random, mut reserved) = (fastrand::Rng::with_seed(0), 0);
    while !lanes.is_empty() {
        let turn = random.usize(..lanes.len());
        let (stream, tensors, steps) = &mut lanes[turn];
        match steps.next() {
            Some(Step::Make(slot, len)) => {
                let tensor = stream.alloc(len)?;
                // Work in flight is what keeps dropped memory from other streams.
                stream.fill(&mut tensor.slice(..1)?, len as u16)?;
                reserved = reserved.max(device.memory().reserved);
                tensors[slot] = Some(tensor);
            }
            Some(Step::Drop(slot)) => tensors[slot] = None,
            Some(Step::Wait) => {
                for tensor in tensors[..=CACHE].iter().flatten() {
                    let seen = stream.download(&tensor.slice(..1)?)?.wait_sync()?;
                    ensure!(seen == [tensor.len() as u16], "a live tensor was overwritten");
                }
            }
            None => drop(lanes.swap_remove(turn)),
        }
    }
    Ok((reserved, device.memory().peak))
}
