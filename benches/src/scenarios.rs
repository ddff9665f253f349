//! What is measured. Each scenario checks its result.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ProcessTime;

use crate::workload::{LANES, Lane, Order, Step, steps};

/// One round of one scenario on one contender.
pub struct Round<'a> {
    pub lanes: &'a mut [Box<dyn Lane>],
    pub seed: u64,
    /// The work is divided by this.
    pub shrink: usize,
}

/// What a figure means, and the goal for it.
#[derive(Clone, Copy)]
pub enum Goal {
    /// Launches a second, at least this multiple of the driver's.
    Rate(f64),
    /// Seconds, at least this many times lower than the driver's.
    CostLower(f64),
    /// Seconds, at most this multiple of the driver's.
    TimeWithin(f64),
    /// A share of one core, at most this.
    Cpu(f64),
}

pub struct Scenario {
    pub name: &'static str,
    pub goal: Goal,
    pub run: fn(Round<'_>) -> Result<f64>,
}

pub const ALL: &[Scenario] = &[
    Scenario {
        name: "launches, 1 thread",
        goal: Goal::Rate(2.0),
        run: |round| rate(round, Order::Same, 1),
    },
    Scenario {
        name: "launches, random order",
        goal: Goal::Rate(1.5),
        run: |round| rate(round, Order::Random, 1),
    },
    Scenario {
        name: "launches, 8 threads",
        goal: Goal::Rate(2.5),
        run: |round| rate(round, Order::Same, LANES),
    },
    Scenario { name: "caller's cost per launch", goal: Goal::CostLower(20.0), run: callers_cost },
    Scenario { name: "launch and wait", goal: Goal::TimeWithin(1.3), run: launch_and_wait },
    Scenario { name: "graph replay", goal: Goal::Rate(0.95), run: graph_replay },
    Scenario { name: "CPU while idle", goal: Goal::Cpu(0.002), run: idle },
    Scenario { name: "CPU during a long wait", goal: Goal::Cpu(0.03), run: long_wait },
];

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// From the first thread's first launch until the last thread's last kernel has finished.
fn rate(round: Round<'_>, order: Order, threads: usize) -> Result<f64> {
    let count = 32_768 / round.shrink;
    let barrier = Barrier::new(threads);
    let run = |lane: &mut Box<dyn Lane>, seed| {
        let steps = steps(order, count, seed);
        barrier.wait();
        let start = Instant::now();
        let done = lane.launch_all(&steps).and_then(|()| lane.wait());
        let end = Instant::now();
        barrier.wait();
        done.and_then(|()| lane.check(&steps)).map(|()| (start, end))
    };
    let spans = thread::scope(|scope| {
        let seeded = round.lanes.iter_mut().take(threads).zip(round.seed * LANES as u64..);
        let threads: Vec<_> =
            seeded.map(|(lane, seed)| scope.spawn(move || run(lane, seed))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("no panic"))
            .collect::<Result<Vec<_>>>()
    })?;
    let (start, end) =
        spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).expect("a thread");
    Ok((count * threads) as f64 / (end - start).as_secs_f64())
}

/// The median time of the launch calls in a burst. The wait after each burst is not counted.
fn callers_cost(round: Round<'_>) -> Result<f64> {
    const BURST: usize = 256;
    let steps = steps(Order::Same, BURST * (64 / round.shrink).max(1), round.seed);
    let lane = &mut round.lanes[0];
    let mut costs = Vec::new();
    for burst in steps.chunks(BURST) {
        let start = Instant::now();
        lane.launch_all(burst)?;
        costs.push(start.elapsed().as_secs_f64() / BURST as f64);
        lane.wait()?;
    }
    lane.check(&steps).map(|()| median(&mut costs))
}

fn launch_and_wait(round: Round<'_>) -> Result<f64> {
    let steps = steps(Order::Same, 2_048 / round.shrink, round.seed);
    let lane = &mut round.lanes[0];
    let mut times = Vec::with_capacity(steps.len());
    for step in &steps {
        let start = Instant::now();
        lane.launch(*step)?;
        lane.wait()?;
        times.push(start.elapsed().as_secs_f64());
    }
    lane.check(&steps).map(|()| median(&mut times))
}

/// Kernels a second, from a graph of 256.
fn graph_replay(round: Round<'_>) -> Result<f64> {
    let (steps, replays) = (steps(Order::Random, 256, round.seed), 128 / round.shrink);
    let lane = &mut round.lanes[0];
    lane.record(&steps)?;
    let start = Instant::now();
    (0..replays).try_for_each(|_| lane.replay())?;
    lane.wait()?;
    let rate = (steps.len() * replays) as f64 / start.elapsed().as_secs_f64();
    lane.check(&steps.repeat(replays)).map(|()| rate)
}

/// The whole process's CPU time, as a share of one core.
fn cpu_share(during: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (start, cpu) = (Instant::now(), ProcessTime::try_now()?);
    during()?;
    Ok(cpu.try_elapsed()?.as_secs_f64() / start.elapsed().as_secs_f64())
}

/// The two seconds that follow a burst of work.
fn idle(round: Round<'_>) -> Result<f64> {
    let steps = steps(Order::Same, 256, round.seed);
    round.lanes[0].launch_all(&steps)?;
    round.lanes[0].check(&steps)?;
    cpu_share(|| {
        thread::sleep(Duration::from_secs(2) / round.shrink as u32);
        Ok(())
    })
}

fn long_wait(round: Round<'_>) -> Result<f64> {
    let (lane, step) = (&mut round.lanes[0], Step::linger(2_000 / round.shrink as u32));
    let share = cpu_share(|| lane.launch(step).and_then(|()| lane.wait()))?;
    lane.check(&[step]).map(|()| share)
}
