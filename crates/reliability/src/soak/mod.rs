//! The soak: many threads work on one device for a long time, with right results and no growth.
//! Then another device serves requests in the same way.

mod gauge;
mod serving;
mod worker;

use std::thread;
use std::time::Instant;

use anyhow::ensure;
use fastrand::Rng;
use streamfence::{Buffer, Config, Stream};

use crate::rig::{Factory, PATIENCE, Rig};
use gauge::Readings;
use worker::Worker;

/// The gauges are read after each, while the device is idle.
const PHASES: u64 = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Commands, allocations and fences, over all threads.
    #[arg(long, default_value_t = 1_000_000)]
    operations: u64,
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u64).range(1..))]
    threads: u64,
    /// Requests to serve afterwards. One for each thousand operations by default.
    #[arg(long)]
    requests: Option<u32>,
    /// Whether launches go out in batches.
    #[arg(long, action = clap::ArgAction::Set, default_value_t = true)]
    batching: bool,
}

/// What every thread uses, besides its own stream and buffers.
struct Shared {
    rig: Rig,
    stream: Stream,
    counters: Buffer<u64>,
}

pub fn run(device: &str, seed: u64, options: &Options) -> anyhow::Result<()> {
    let factory = Factory::new(device)?;
    let rig = factory.open(Config::default().batching(options.batching))?;
    soak(&rig, &mut Rng::with_seed(seed), options)?;
    rig.close()?;
    let rig = factory.open(Config::default().batching(options.batching))?;
    serving::run(&rig, options.requests.unwrap_or((options.operations / 1000).try_into()?))?;
    rig.close()
}

fn soak(rig: &Rig, random: &mut Rng, options: &Options) -> anyhow::Result<()> {
    let stream = rig.device.stream()?;
    let shared = Shared { rig: rig.clone(), counters: stream.zeros(8)?, stream };
    let workers = (0..options.threads).map(|_| Worker::new(&shared, random.fork()));
    let mut workers: Vec<_> = workers.collect::<Result<_, _>>()?;
    let (start, mut readings) = (Instant::now(), Readings::default());
    for phase in 1..=PHASES {
        let share = (options.operations * phase).div_ceil(PHASES * options.threads);
        let failures: Vec<_> = thread::scope(|scope| {
            let threads: Vec<_> = workers
                .iter_mut()
                .map(|worker| scope.spawn(move || worker.work_until(share)))
                .collect();
            let outcomes =
                threads.into_iter().map(|it| it.join().expect("a worker does not panic"));
            (outcomes.enumerate())
                .filter_map(|(thread, it)| Some(format!("thread {thread}: {:#}", it.err()?)))
                .collect()
        });
        // Whether a second thread failed too tells a fault between streams from one within a stream.
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        let counters = shared.stream.download(&shared.counters)?;
        counters.fence().wait_timeout(PATIENCE)?;
        let counted: u64 = counters.wait_sync()?.iter().sum();
        let added: u64 = workers.iter().map(|worker| worker.added).sum();
        ensure!(counted == added, "the shared counters hold {counted}, and not {added}");
        readings.take(rig);
    }
    let stats = rig.device.stats();
    println!(
        "soak: {} operations from {} threads on {} gave right results in {:.1?}: {} launches, {} \
         of them batched. After each tenth:",
        workers.iter().map(|worker| worker.operations).sum::<u64>(),
        options.threads,
        rig.device.info().spec(),
        start.elapsed(),
        stats.launches,
        stats.batched_launches
    );
    readings.check()
}
