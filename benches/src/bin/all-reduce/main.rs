//! All-reduce through streamfence, against NCCL or RCCL called directly.
//!
//! It needs several ranks, so it stands apart from the suite. Under `torchrun`, or with its
//! variables, each process is one rank. Otherwise each GPU gets a thread.

mod direct;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use streamfence::{Communicator, CommunicatorId, CommunicatorOptions, Reduction, Rendezvous};

use direct::Direct;

/// The most that streamfence should take, as a multiple of a blocking communicator's time.
const GOAL: f64 = 1.1;
const CONTENDERS: [&str; 3] = ["streamfence", "direct", "direct, non-blocking"];

/// Measures all-reduce against NCCL or RCCL called directly.
#[derive(Parser)]
struct Options {
    /// Use one short round and smaller buffers; the figures are rough
    #[arg(long)]
    quick: bool,
}

struct Case {
    name: &'static str,
    bytes: usize,
    /// All-reduces before each wait.
    burst: usize,
    /// Waits in each turn.
    samples: usize,
}

impl Options {
    fn cases(&self) -> [Case; 3] {
        let (name, bytes) = if self.quick { ("1 MiB", 1 << 20) } else { ("64 MiB", 64 << 20) };
        [
            Case { name: "4 KiB and a wait", bytes: 4 << 10, burst: 1, samples: 12 },
            Case { name: "4 KiB, each of 16 before a wait", bytes: 4 << 10, burst: 16, samples: 1 },
            Case { name, bytes, burst: 1, samples: 1 },
        ]
    }
}

/// Each contender's times for one all-reduce. They take turns, and the first round only warms up.
fn measure(
    ours: &Communicator,
    direct: &[Direct; 2],
    case: &Case,
    rounds: usize,
) -> Result<[Vec<Duration>; 3]> {
    let (stream, len, size) = (ours.device().stream()?, case.bytes / 4, ours.size());
    let (mut from, mut to) = (stream.alloc::<f32>(len)?, stream.alloc(len)?);
    let (mut barrier, mut result) = (stream.zeros::<u32>(1)?, vec![0.0; len]);
    let mut times = [const { Vec::new() }; 3];
    for turn in 0..3 * (rounds + 1) {
        let (round, contender) = (turn / 3, (turn + turn / 3) % 3);
        stream.fill(&mut from, (turn + 1 + ours.rank()) as f32)?;
        ours.all_reduce_in_place(&stream, &mut barrier, Reduction::Sum)?;
        stream.synchronize()?;
        for _ in 0..case.samples {
            let start = Instant::now();
            if let Some(index) = contender.checked_sub(1) {
                direct[index].run(&mut to, &from, case.burst)?;
            } else {
                for _ in 0..case.burst {
                    ours.all_reduce(&stream, &mut to, &from, Reduction::Sum)?;
                }
                stream.synchronize()?;
            }
            times[contender].extend((round > 0).then(|| start.elapsed() / case.burst as u32));
        }
        stream.read_into(&to, &mut result)?;
        let expected = ((turn + 1) * size + size * (size - 1) / 2) as f32;
        let is_right = result.iter().all(|sum| *sum == expected);
        ensure!(is_right, "{} gave a wrong sum in {:?}", CONTENDERS[contender], case.name);
    }
    Ok(times)
}

fn report(case: &Case, mut times: [Vec<Duration>; 3]) {
    println!("all-reduce of {}", case.name);
    let mut medians = [0.0; 3];
    for ((name, times), median) in CONTENDERS.iter().zip(&mut times).zip(&mut medians) {
        times.sort();
        let [low, middle, high] = [1, 2, 3].map(|quarter| times[times.len() * quarter / 4]);
        println!("  {name:<22}{middle:>10.2?}   (quartiles {low:.2?} and {high:.2?})");
        *median = middle.as_secs_f64();
    }
    let ratio = medians[0] / medians[1];
    let verdict = if ratio <= GOAL { "met" } else { "missed" };
    println!("  goal of at most {GOAL}x the time of direct: {verdict}, {ratio:.2}x");
}

fn run(ours: Communicator, options: &Options) -> Result<()> {
    let direct = [Direct::new(&ours, true)?, Direct::new(&ours, false)?];
    if ours.rank() == 0 {
        println!("rank 0 of {} on {}", ours.size(), ours.device().info());
    }
    for case in options.cases() {
        let times = measure(&ours, &direct, &case, if options.quick { 1 } else { 7 })?;
        if ours.rank() == 0 {
            report(&case, times);
        }
    }
    direct.into_iter().try_for_each(Direct::close)?;
    Ok(ours.close().wait_sync()?)
}

fn main() -> Result<()> {
    let (options, limits) = (&Options::parse(), CommunicatorOptions::default());
    let backend = streamfence::backend("auto")?.info().backend;
    ensure!(backend != "cpu", "this compares with NCCL or RCCL, so it needs a GPU");
    let open = |index: usize| streamfence::open(&format!("{backend}:{index}"));
    if let Some(rendezvous) = Rendezvous::from_env()? {
        let device = open(rendezvous.local_rank())?;
        return run(Communicator::meet(&device, &rendezvous, limits)?.wait_sync()?, options);
    }
    let size = streamfence::devices().iter().filter(|info| info.backend == backend).count();
    ensure!(size > 1, "there is one GPU; start two processes on it, as docs/collectives.md shows");
    let devices = (0..size).map(open).collect::<Result<Vec<_>, _>>()?;
    let id = CommunicatorId::new(&devices[0])?;
    thread::scope(|scope| {
        let start = |(rank, device)| {
            let joining = Communicator::join(device, &id, rank, size, limits.clone());
            scope.spawn(move || run(joining?.wait_sync()?, options))
        };
        let ranks: Vec<_> = devices.iter().enumerate().map(start).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("no panic"))
    })
}
