//! Throughput, from the first launch until the last kernel has finished.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Barrier, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::join;
use crate::contenders::settings::Roles;
use crate::contenders::{CHAINS, CUBECL, DRIVER};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Round, Scenario, seconds};
use crate::workload::{Checked, Kernels, steps};

/// Launches come in multiples of this, which is the length of a hand-poured chain.
const RUN: usize = 128;

pub fn all(roles: Roles) -> Vec<Scenario> {
    let threads = |count| rate(format!("launches, {count} threads"), Kernels::Same, count);
    let lasting = |micros| {
        let kernels = Kernels::Lasting(Duration::from_micros(micros));
        rate(format!("launches, kernels of {micros} µs"), kernels, 1)
    };
    vec![
        rate("launches, 1 thread".into(), Kernels::Same, 1).best_of_several().goals([
            Goal::speed(2.0, DRIVER),
            Goal::speed(0.9, CHAINS),
            Goal::speed(4.0, CUBECL),
            Goal::speed(1.4, roles.plain).of(roles.overlapped),
        ]),
        threads(2),
        threads(4),
        threads(8).goals([Goal::speed(4.0, DRIVER), Goal::speed(20.0, CUBECL)]),
        threads(16),
        rate("launches, random order".into(), Kernels::Random, 1).goals([Goal::speed(1.5, DRIVER)]),
        lasting(2),
        lasting(5),
        lasting(20),
        graph_replay().goals([Goal::speed(0.95, DRIVER)]),
    ]
}

/// Each thread has a stream.
fn rate(name: String, kernels: Kernels, threads: usize) -> Scenario {
    Scenario::new(name, Unit::PerSecond, move |seat| {
        let mut lanes = (0..threads).map(|_| seat.lane()).collect::<Result<Vec<_>>>()?;
        Ok(move |round: Round| {
            let (count, barrier) = (round.size * RUN, Barrier::new(threads));
            let run = |lane: &mut Checked, seed| {
                let steps = steps(kernels, count, seed);
                barrier.wait();
                let start = Instant::now();
                lane.launch_all(&steps).and_then(|()| lane.wait())?;
                Ok((start, Instant::now(), steps))
            };
            let runs = thread::scope(|scope| {
                let seeded = lanes.iter_mut().zip(round.seed * threads as u64..);
                let threads: Vec<_> =
                    seeded.map(|(lane, seed)| scope.spawn(move || run(lane, seed))).collect();
                threads.into_iter().map(join).collect::<Result<Vec<_>>>()
            })?;
            let (mut first, mut last) = (runs[0].0, runs[0].1);
            for (lane, (start, end, steps)) in lanes.iter_mut().zip(runs) {
                lane.check(&steps)?;
                (first, last) = (first.min(start), last.max(end));
            }
            Ok(vec![(count * threads) as f64 / (last - first).as_secs_f64()])
        })
    })
}

/// Two threads, each with a stream, update one number in turn. Neither waits for the device.
pub fn relay() -> Scenario {
    /// Ends the other thread's wait, also after an error or a panic.
    struct Leaving<'a>(&'a AtomicUsize);

    impl Drop for Leaving<'_> {
        fn drop(&mut self) {
            self.0.store(usize::MAX / 2, Relaxed);
        }
    }

    Scenario::new("one buffer passed between two threads", Unit::PerSecond, |seat| {
        let lane = Mutex::new(seat.lane()?);
        Ok(move |round: Round| {
            let steps = steps(Kernels::Same, round.size * 32, round.seed);
            let (turn, barrier) = (AtomicUsize::new(0), Barrier::new(2));
            let hold = || lane.lock().unwrap_or_else(PoisonError::into_inner);
            let side = |first| {
                let _leaving = Leaving(&turn);
                barrier.wait();
                (first..steps.len()).step_by(2).try_for_each(|index| {
                    let mut spins = 0;
                    while turn.load(Acquire) < index {
                        spins += 1;
                        if spins < 1_000 { std::hint::spin_loop() } else { thread::yield_now() }
                    }
                    let mut lane = hold();
                    lane.switch_stream().and_then(|()| lane.launch(steps[index]))?;
                    drop(lane);
                    turn.fetch_add(1, AcqRel);
                    anyhow::Ok(())
                })
            };
            let time = thread::scope(|scope| {
                let other = scope.spawn(|| side(1));
                seconds(|| side(0).and(join(other)).and_then(|()| hold().wait()))
            })?;
            hold().check(&steps).map(|()| vec![steps.len() as f64 / time])
        })
    })
}

/// Kernels a second, from a graph of 256. The device sets that rate, which depends on where in memory
/// the number lies, so each round takes the best of several lanes.
fn graph_replay() -> Scenario {
    Scenario::new("graph replay", Unit::PerSecond, |seat| {
        let (steps, quick) =
            (steps(Kernels::Random, 256, 0), seat.quick || seat.info.backend == "cpu");
        let recorded = |_| seat.lane().and_then(|mut lane| lane.record(&steps).map(|()| lane));
        let mut lanes = (0..8).map(recorded).collect::<Result<Vec<_>>>()?;
        Ok(move |round: Round| {
            let (replays, mut time) = (if quick { 2 } else { 128 } * round.size, f64::MAX);
            let all = steps.repeat(replays);
            for lane in &mut lanes {
                let own = seconds(|| {
                    (0..replays).try_for_each(|_| lane.replay()).and_then(|()| lane.wait())
                })?;
                lane.check(&all)?;
                time = time.min(own);
            }
            Ok(vec![all.len() as f64 / time])
        })
    })
}
