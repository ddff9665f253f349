//! Fuzzing of all that streamfence parses itself, under a cap on the heap.
//!
//! Each target gets valid samples, damaged at random. It must not panic, stall or pass the cap, and
//! must keep whatever else it promises. There is no coverage feedback: the formats are shallow.

mod limits;
mod mutate;
mod private;
mod targets;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use fastrand::Rng;

use crate::heap;

/// What one input may add to the heap, beyond a few copies of itself.
const HEAP: usize = 4 << 20;
const COPIES: usize = 4;
/// Far above what any input takes, so that a busy machine cannot fail it.
const STALL: Duration = Duration::from_secs(10);
/// A run of one byte this long shows a cost that grows faster than the input.
const FLOOD: usize = 2 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// For each target.
    #[arg(long, default_value_t = 10_000)]
    inputs: u64,
}

/// Takes an input, and returns whether it was accepted.
type Parse = Box<dyn Fn(&[u8]) -> anyhow::Result<bool>>;

struct Target {
    name: &'static str,
    samples: Vec<Vec<u8>>,
    /// Pieces of the format, to insert.
    words: &'static [&'static str],
    /// Whether its memory must stay within a few copies of any input, however large.
    takes_floods: bool,
    parse: Parse,
}

pub fn run(seed: u64, options: &Options) -> anyhow::Result<()> {
    for target in targets::all()? {
        let (start, mut accepted) = (Instant::now(), 0);
        for sample in &target.samples {
            ensure!(
                target.take(sample).context(target.name)?,
                "{}: a sample was refused",
                target.name
            );
        }
        for seed in (0..options.inputs).map(|number| seed.wrapping_add(number)) {
            let input = mutate::input(&mut Rng::with_seed(seed), &target.samples, target.words);
            let shown = || input[..input.len().min(300)].escape_ascii();
            let taken = target
                .take(&input)
                .with_context(|| format!("{}, --seed {seed}: {}", target.name, shown()));
            accepted += u64::from(taken?);
        }
        for (input, byte) in target.floods() {
            target
                .take(&input)
                .with_context(|| format!("{}, with a flood of {byte:#x}", target.name))?;
        }
        println!(
            "fuzz: {}: {} inputs, {accepted} accepted, in {:.1?}",
            target.name,
            options.inputs,
            start.elapsed()
        );
    }
    limits::check()
}

impl Target {
    fn take(&self, input: &[u8]) -> anyhow::Result<bool> {
        bounded(HEAP + COPIES * input.len(), || (self.parse)(input))
    }

    /// The start of a sample, a long run of one byte, and the rest.
    fn floods(&self) -> impl Iterator<Item = (Vec<u8>, u8)> {
        let samples = self.samples.iter().take(if self.takes_floods { 2 } else { 0 });
        let cuts =
            samples.flat_map(|sample| [0, 4, 24].map(|at| sample.split_at(at.min(sample.len()))));
        cuts.flat_map(|(head, tail)| {
            b" \n\x00\x7f".map(|byte| ([head, &vec![byte; FLOOD], tail].concat(), byte))
        })
    }
}

/// Runs `body`, which must not panic, stall, or add more than `bytes` to the heap.
fn bounded<T>(bytes: usize, body: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let start = Instant::now();
    let (outcome, taken) = heap::measure(|| catch_unwind(AssertUnwindSafe(body)));
    ensure!(taken <= bytes, "it asked for {taken} bytes of the heap, and the cap is {bytes}");
    ensure!(start.elapsed() < STALL, "it took {:?}", start.elapsed());
    outcome.map_err(|_| anyhow!("it panicked"))?
}
