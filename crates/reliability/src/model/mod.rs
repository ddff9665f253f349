//! The model test: random programs must give the bytes and errors of a sequential interpreter.
//!
//! `generate` makes a short `program` and `repeat` a long one, `interpret` says what each line must
//! give, `execute` runs it on real threads and devices, and `shrink` cuts a failure down.

mod body;
mod execute;
mod generate;
mod interpret;
mod library;
mod memory;
mod program;
mod repeat;
mod shrink;
mod submit;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use fastrand::Rng;
use streamfence_conformance::Call;

use crate::rig::{Factory, PATIENCE, eventually};
use execute::{Stage, execute};
use interpret::Step;
use library::Library;
use program::{DEVICES, Op, Program, Setup, Work};

/// A candidate gets this many runs to show the failure.
const TRIES: usize = 30;
const PATIENCE_WHILE_SHRINKING: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// The short programs.
    #[arg(long, default_value_t = 1000)]
    programs: u64,
    /// The long programs that repeat [default: one for each 100 short ones]
    #[arg(long)]
    long: Option<u64>,
    /// Whether launches go out in batches. With both values, each program runs both ways.
    #[arg(long, value_delimiter = ',', default_values_t = [true, false])]
    batching: Vec<bool>,
    /// The second device of each program, if it is not another server on the first.
    #[arg(long)]
    second_device: Option<String>,
    /// How many programs run at once, each on servers of its own.
    #[arg(long, default_value_t = 2)]
    jobs: usize,
    /// The longest time to spend on shrinking a failure.
    #[arg(long, default_value_t = 30)]
    shrink_seconds: u64,
}

/// What the runs have exercised.
#[derive(Default)]
struct Tally {
    lines: AtomicU64,
    errors: AtomicU64,
    elements: AtomicU64,
    launches: AtomicU64,
    batched: AtomicU64,
    overlapped: AtomicU64,
    reordered: AtomicU64,
    /// Submitted launches that ask for clusters, and `native_batched` calls, outside graphs.
    clustered: AtomicU64,
    calls: AtomicU64,
    captures: AtomicU64,
}

/// Programs of one kind.
struct Series {
    kind: &'static str,
    write: fn(u64) -> Program,
    count: u64,
    /// So many are sure to have a batch.
    enough: u64,
    /// The options that run one alone.
    alone: &'static str,
}

pub fn run(device: &str, seed: u64, options: &Options) -> anyhow::Result<()> {
    let second = options.second_device.as_deref().unwrap_or(device);
    let factories = [Factory::new(device)?, Factory::new(second)?];
    // A keyed closure can own nothing, so these stay until the process ends. It runs one command.
    static LIBRARIES: OnceLock<[Arc<Library>; DEVICES]> = OnceLock::new();
    let made = [Library::new(&factories[0])?, Library::new(&factories[1])?];
    let libraries = LIBRARIES.get_or_init(|| made);
    let all = [
        Series {
            kind: "short",
            write: generate::program,
            count: options.programs,
            enough: 200,
            alone: "--programs 1",
        },
        Series {
            kind: "long",
            write: repeat::program,
            count: options.long.unwrap_or(options.programs / 100),
            enough: 5,
            alone: "--programs 0 --long 1",
        },
    ];
    let passes = all.iter().flat_map(|series| options.batching.iter().map(move |on| (series, *on)));
    for (&Series { kind, write, count, enough, alone }, batching) in
        passes.filter(|pass| pass.0.count > 0)
    {
        let (start, tally) = (Instant::now(), Tally::default());
        let (next, failed) = (AtomicU64::new(0), AtomicBool::new(false));
        let job = || {
            let mut theatre =
                Theatre { factories: &factories, libraries, batching, stages: Vec::new() };
            while let number = next.fetch_add(1, Relaxed)
                && number < count
                && !failed.load(Relaxed)
            {
                let seed = seed.wrapping_add(number);
                let (program, mut timing) = (write(seed), Rng::with_seed(!seed));
                let steps = interpret::interpret(&program).into();
                match theatre.play(program.setup, &steps, &mut timing, PATIENCE) {
                    Ok(()) => tally.count(&steps),
                    Err(_) if failed.swap(true, Relaxed) => return Ok(()),
                    Err(error) => {
                        eprintln!(
                            "the program of {alone} --seed {seed} --batching {batching} failed: {error:#}"
                        );
                        bail!(theatre.explain(program, &mut timing, options.shrink_seconds, error));
                    }
                }
            }
            theatre.close(&tally)
        };
        thread::scope(|scope| {
            let jobs: Vec<_> = (0..options.jobs.max(1)).map(|_| scope.spawn(job)).collect();
            jobs.into_iter().try_for_each(|job| job.join().expect("the job does not panic"))
        })?;
        println!(
            "model: {count} {kind} programs agree on {} and {} with batching {}, in {:.1?}: {}",
            factories[0].spec,
            factories[1].spec,
            if batching { "on" } else { "off" },
            start.elapsed(),
            tally.show(libraries[0].has_clusters)
        );
        let has_batched = tally.batched.into_inner() > 0;
        ensure!(count < enough || has_batched == batching, "batching was not as asked");
        eventually("adopted memory was kept", || {
            factories.iter().all(|factory| factory.lender.is_repaid())
        })?;
    }
    Ok(())
}

impl Tally {
    fn count(&self, steps: &[Step]) {
        let (failing, passing): (Vec<_>, Vec<_>) =
            steps.iter().map(|step| &step.expected).partition(|expected| expected.causes != 0);
        let elements = passing.iter().flat_map(|expected| expected.values.iter().flatten()).count();
        self.lines.fetch_add(steps.len() as u64, Relaxed);
        self.errors.fetch_add(failing.len() as u64, Relaxed);
        self.elements.fetch_add(elements as u64, Relaxed);
        for step in steps {
            let Op::Run { work, times, .. } = &step.line.op else { continue };
            let counter = match work {
                Work::Spread { grid, .. } if grid.cluster > 1 => &self.clustered,
                Work::Call { is_batched: true, .. } => &self.calls,
                _ => continue,
            };
            counter.fetch_add(*times as u64, Relaxed);
        }
    }

    fn show(&self, has_clusters: bool) -> String {
        let Self { lines, errors, elements, launches, batched, clustered, calls, captures, .. } =
            self;
        let mut text = format!(
            "{lines:?} lines, {errors:?} errors, {elements:?} elements, {launches:?} launches, \
             {batched:?} of them batched"
        );
        for (count, how) in [(&self.overlapped, "overlapped"), (&self.reordered, "reordered")] {
            if count.load(Relaxed) > 0 {
                text += &format!(", {count:?} commands {how}");
            }
        }
        if has_clusters && clustered.load(Relaxed) > 0 {
            text += &format!(", {clustered:?} launches of clusters");
        }
        if calls.load(Relaxed) > 0 {
            text += &format!(", {calls:?} native_batched calls, {captures:?} captures");
        }
        text
    }
}

/// One job's stages. They last from one program to the next, with their pools, chains and events.
struct Theatre<'a> {
    factories: &'a [Factory; DEVICES],
    libraries: &'static [Arc<Library>; DEVICES],
    batching: bool,
    stages: Vec<(Setup, Arc<Stage>)>,
}

impl Theatre<'_> {
    fn play(
        &mut self,
        setup: Setup,
        steps: &Arc<[Step]>,
        timing: &mut Rng,
        patience: Duration,
    ) -> anyhow::Result<()> {
        let stage = match self.stages.iter().position(|(known, _)| *known == setup) {
            Some(index) => self.stages.swap_remove(index).1,
            None => Arc::new(Stage::new(self.factories, self.libraries, setup, self.batching)?),
        };
        // After a failure the stage is in doubt, so it does not go back.
        execute(&stage, steps, timing, patience)?;
        self.stages.push((setup, stage));
        Ok(())
    }

    fn explain(
        &mut self,
        program: Program,
        timing: &mut Rng,
        seconds: u64,
        mut error: anyhow::Error,
    ) -> String {
        let start = Instant::now();
        let small = shrink::shrink(program, Duration::from_secs(seconds), |candidate| {
            let steps = interpret::interpret(candidate).into();
            let mut tries = (0..TRIES).take_while(|_| start.elapsed().as_secs() < seconds);
            let failure = tries.find_map(|_| {
                self.play(candidate.setup, &steps, timing, PATIENCE_WHILE_SHRINKING).err()
            });
            failure.map(|failure| error = failure).is_some()
        });
        format!("{error:#}\nin a program of {small}")
    }

    fn close(self, tally: &Tally) -> anyhow::Result<()> {
        let rigs: Vec<_> =
            self.stages.into_iter().flat_map(|(_, stage)| stage.rigs.clone()).collect();
        rigs.into_iter().try_for_each(|rig| {
            let stats = rig.device.stats();
            tally.launches.fetch_add(stats.launches, Relaxed);
            tally.batched.fetch_add(stats.batched_launches, Relaxed);
            tally.overlapped.fetch_add(stats.overlapped, Relaxed);
            tally.reordered.fetch_add(stats.reordered, Relaxed);
            tally.captures.fetch_add(rig.probe.calls(Call::BeginCapture), Relaxed);
            rig.close()
        })
    }
}
