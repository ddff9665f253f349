//! `--bench`: the same decoding, launched in several ways.
//!
//! Every way runs the same kernels, downloads each token, and queues equally far ahead. They take
//! turns, so that a change in the machine's speed affects all alike.

mod driver;
pub mod plan;
mod profile;
mod server;
#[path = "../../../benches/src/settle.rs"]
mod settle;

use std::io::Write;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::files::Files;
use crate::kernels::Tiling;
use crate::model::Model;
use driver::Direct;
use plan::Plan;
use server::{Eager, Replayed};

/// Timed rounds. One more comes first, to warm up.
const ROUNDS: usize = 3;
const GRAPH: &str = "explicit graph";
/// The longest wait for one more kernel to gain its second form.
const PATIENCE: Duration = Duration::from_secs(2);
const OVERLAP: &str = "overlap on";
/// The goal for unfused kernels: the speed of [`OVERLAP`] as a multiple of that of [`GRAPH`].
const GOAL: f64 = 1.15;

/// A stream, and a way of decoding on it.
trait Lane: Send {
    /// Continues the lane's prompt, which is one token.
    fn decode(&mut self) -> Result<Vec<u32>>;
}

struct Way<'a> {
    name: &'static str,
    lanes: Vec<Box<dyn Lane + 'a>>,
    /// Tokens a second in each round, for one prompt and for all.
    rates: [Vec<f64>; 2],
}

impl<'a> Way<'a> {
    fn new<L: Lane + 'a>(
        name: &'static str,
        prompts: &[u32],
        lane: impl Fn(u32) -> Result<L>,
    ) -> Result<Self> {
        let boxed = |prompt: &u32| Ok(Box::new(lane(*prompt)?) as Box<dyn Lane>);
        let lanes = prompts.iter().map(boxed).collect::<Result<_>>()?;
        Ok(Self { name, lanes, rates: Default::default() })
    }

    /// The lowest, median and highest rate.
    fn spread(&self, column: usize) -> [f64; 3] {
        let mut rates = self.rates[column].clone();
        rates.sort_by(f64::total_cmp);
        [rates[0], rates[rates.len() / 2], rates[rates.len() - 1]]
    }
}

pub fn run(
    device: &str,
    config: &Config,
    files: &Files,
    tokens: u32,
    prompts: u32,
    out: &mut impl Write,
) -> Result<()> {
    let prompts: Vec<u32> = (0..prompts).map(|i| (464 + 997 * i) % config.vocabulary).collect();
    config.check_prompt(&prompts[..1], tokens)?;
    let checkpoint = Checkpoint::open(files)?;
    // Each way states its overlap, so that it means the same whatever the default is.
    let load = |batching, overlap| -> Result<_> {
        let settings = streamfence::Config::default().batching(batching).overlap(overlap);
        let device = streamfence::open_with(device, settings)?;
        Model::load(&device, config, &checkpoint, Tiling::best_for(device.info()))
    };
    let (unbatched, model) = (load(false, false)?, load(true, false)?);
    let device = model.device();
    let overlapping = device.info().capabilities.overlap.then(|| load(true, true)).transpose()?;
    writeln!(out, "{}: {tokens} tokens after a prompt of one", device.info())?;

    for fuse in [true, false] {
        let plan = Plan::new(&model, fuse, tokens);
        let shared = (device.info().backend == "cuda").then(|| driver::Shared::new(&model, &plan));
        let shared = shared.transpose()?;
        let mut ways = Vec::new();
        if let Some(shared) = &shared {
            ways.push(Way::new("cudarc, directly", &prompts, |p| Direct::new(shared, &plan, p))?);
        }
        ways.extend([
            Way::new("batching off", &prompts, |p| Eager::new(&unbatched, fuse, p, tokens))?,
            Way::new("batching on", &prompts, |p| Eager::new(&model, fuse, p, tokens))?,
            Way::new(GRAPH, &prompts, |p| Replayed::new(&model, fuse, p, tokens))?,
        ]);
        if let Some(model) = &overlapping {
            let mut eager = Way::new(OVERLAP, &prompts, |p| Eager::new(model, fuse, p, tokens))?;
            settle::settle(
                || model.device().stats(),
                PATIENCE,
                || eager.lanes[0].decode().map(drop),
            )?;
            // Recorded after that, when the kernels have their second forms.
            let replayed = |p| Replayed::new(model, fuse, p, tokens);
            ways.extend([eager, Way::new("graph, overlap on", &prompts, replayed)?]);
        }
        let before = device.stats();
        compete(&mut ways)?;
        let after = device.stats();

        let kind = if fuse { "Fused" } else { "Unfused" };
        writeln!(
            out,
            "\n{kind}, {} launches a token. All ways gave the same tokens.",
            plan.steps.len()
        )?;
        report(&ways, out)?;
        let (batched, batches) =
            (after.batched_launches - before.batched_launches, after.batches - before.batches);
        let launches = after.launches - before.launches;
        writeln!(
            out,
            "With batching on, {batched} of {launches} launches went in {batches} batches."
        )?;
        report_overlap(&ways, (!fuse).then_some(GOAL), out)?;
        drop(ways);
        profile::report(&model, &plan, out)?;
    }
    Ok(())
}

fn compete(ways: &mut [Way<'_>]) -> Result<()> {
    let (reference, prompts) = (ways[0].name, ways[0].lanes.len());
    let mut expected: Vec<Vec<u32>> = Vec::new();
    for (column, lanes) in [1, prompts].into_iter().enumerate() {
        for round in 0..=ROUNDS {
            for way in &mut *ways {
                let (texts, rate) = race(&mut way.lanes[..lanes])?;
                expected.extend_from_slice(&texts[expected.len().min(lanes)..]);
                for (prompt, (text, expected)) in texts.iter().zip(&expected).enumerate() {
                    ensure!(
                        text == expected,
                        "in round {round}, prompt {prompt} of {lanes} gave {text:?} with `{}`, and \
                         at first {expected:?} with `{reference}`",
                        way.name
                    );
                }
                way.rates[column].extend((round > 0).then_some(rate));
            }
        }
    }
    Ok(())
}

/// Decodes on a thread for each lane. Gives their tokens, and how many came in a second.
fn race(lanes: &mut [Box<dyn Lane + '_>]) -> Result<(Vec<Vec<u32>>, f64)> {
    let ready = Barrier::new(lanes.len());
    let run = |lane: &mut dyn Lane| {
        ready.wait();
        (Instant::now(), lane.decode(), Instant::now())
    };
    let runs: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            lanes.iter_mut().map(|lane| scope.spawn(|| run(&mut **lane))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let start = runs.iter().map(|(start, ..)| *start).min().unwrap();
    let end = runs.iter().map(|(.., end)| *end).max().unwrap();
    let texts = runs.into_iter().map(|(_, text, _)| text).collect::<Result<Vec<_>>>()?;
    let rate = texts.iter().map(Vec::len).sum::<usize>() as f64 / (end - start).as_secs_f64();
    Ok((texts, rate))
}

fn report(ways: &[Way<'_>], out: &mut impl Write) -> Result<()> {
    let many = format!("{} prompts", ways[0].lanes.len());
    let title = "tokens a second";
    writeln!(
        out,
        "{title:18}{:>22}{:>9}{many:>22}{:>9}{:>9}",
        "1 prompt", "vs top", "vs top", "vs 1"
    )?;
    for way in ways {
        write!(out, "{:18}", way.name)?;
        for column in 0..2 {
            let [low, median, high] = way.spread(column);
            let rate = format!("{median:.0} ({low:.0}-{high:.0})");
            write!(out, "{rate:>22}{:>8.2}x", median / ways[0].spread(column)[1])?;
        }
        writeln!(out, "{:>8.2}x", way.spread(1)[1] / way.spread(0)[1])?;
    }
    Ok(())
}

fn report_overlap(ways: &[Way<'_>], goal: Option<f64>, out: &mut impl Write) -> Result<()> {
    let rate = |name| Some(ways.iter().find(|way| way.name == name)?.spread(0)[1]);
    let Some(speed) = rate(OVERLAP).zip(rate(GRAPH)).map(|(eager, graph)| eager / graph) else {
        return Ok(writeln!(out, "The device has no overlap.")?);
    };
    write!(out, "With overlap on, one prompt has {speed:.2}x the speed of the {GRAPH}.")?;
    if let Some(goal) = goal {
        write!(out, " The goal of {goal}x is {}.", if speed >= goal { "met" } else { "MISSED" })?;
    }
    Ok(writeln!(out)?)
}
