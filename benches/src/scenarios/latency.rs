//! The time from a launch until its thread knows that it is done.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::join;
use crate::contenders::driver::Driver;
use crate::contenders::settings::Roles;
use crate::contenders::{CUBECL, Contender, DRIVER, OURS, skip};
use crate::goal::{Goal, Other};
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};
use crate::seat::Seat;
use crate::workload::{Checked, Kernels, Step, steps};

const ALONE: &str = "launch and wait";

pub fn all(roles: Roles, quick: bool) -> Vec<Scenario> {
    let beside_size = if quick { 64 } else { 1024 };
    let singles = [
        after(ALONE, Duration::ZERO)
            .baseline("driver, handed over", handed_over)
            .goals([Goal::time(1.1, DRIVER), Goal::speed(2.0, CUBECL)])
            .no_slower_tuned(roles),
        on_tokio().goals([Goal::time(1.5, Other::in_row(ALONE, DRIVER))]),
        read().goals([Goal::time(1.3, DRIVER), Goal::speed(2.0, CUBECL)]).no_slower_tuned(roles),
        beside_long_kernels()
            .pace(Pace::Growing(beside_size, beside_size))
            .goals([Goal::time(1.2, Other::in_row(ALONE, OURS))]),
        after("launch and wait after 5 ms of idleness", Duration::from_millis(5))
            .pace(Pace::Growing(3, 1 << 10))
            .goals([Goal::time(1.3, DRIVER)]),
    ];
    let short = [(2, 1.0), (4, 1.3), (8, 1.7)]
        .map(|(length, least)| burst(length).best_of_several().goals([Goal::speed(least, DRIVER)]));
    let bursts = short.into_iter().chain([16, 32, 64].map(burst));
    singles.into_iter().chain(bursts.map(|burst| burst.no_slower_tuned(roles))).collect()
}

fn launch_and_wait(lane: &mut Checked, round: Round, pause: Duration) -> Result<Vec<f64>> {
    let steps = steps(Kernels::Same, round.size, round.seed);
    let time = |step: &Step| {
        thread::sleep(pause);
        seconds(|| lane.launch(*step).and_then(|()| lane.wait()))
    };
    let times = steps.iter().map(time).collect::<Result<_>>()?;
    lane.check(&steps).map(|()| times)
}

fn after(name: &str, pause: Duration) -> Scenario {
    Scenario::new(name, Unit::Seconds, move |seat| {
        let mut lane = seat.lane()?;
        Ok(move |round| launch_and_wait(&mut lane, round, pause))
    })
}

/// The least that a server can take: another thread spins for the order, launches, and waits for an
/// event, while this one spins for the answer.
fn handed_over(seat: &Seat) -> Result<impl FnMut(Round) -> Result<Vec<f64>> + use<>> {
    #[derive(Default)]
    #[repr(align(128))]
    struct Count(AtomicUsize);

    impl Count {
        fn wait_past(&self, index: usize) {
            while self.0.load(Acquire) <= index {
                std::hint::spin_loop();
            }
        }
    }

    if seat.info.backend != "cuda" || thread::available_parallelism()?.get() < 4 {
        return skip("it needs CUDA, and four cores");
    }
    let mut lane = Checked::new(Driver::untracked(&seat.info)?.lane()?);
    Ok(move |round: Round| {
        let steps = steps(Kernels::Same, round.size, round.seed);
        let [ordered, done] = <[Count; 2]>::default();
        let serve = || {
            let outcome = steps.iter().enumerate().try_for_each(|(index, step)| {
                ordered.wait_past(index);
                lane.launch(*step).and_then(|()| lane.set_fence(0))?;
                lane.wait_fence(0).map(|()| done.0.store(index + 1, Release))
            });
            done.0.store(usize::MAX, Release);
            outcome
        };
        let time = |index| {
            let start = Instant::now();
            ordered.0.store(index + 1, Release);
            done.wait_past(index);
            start.elapsed().as_secs_f64()
        };
        let times = thread::scope(|scope| {
            let server = scope.spawn(serve);
            let times = (0..steps.len()).map(time).collect();
            join(server).map(|()| times)
        })?;
        lane.check(&steps).map(|()| times)
    })
}

/// In a task of the multi-threaded runtime.
fn on_tokio() -> Scenario {
    Scenario::new("launch and await, on tokio", Unit::Seconds, |seat| {
        let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
        // A contender that sits this out must do so here, to be dropped on the thread that made it.
        let (mut lane, first) = (seat.lane()?, steps(Kernels::Same, 1, 0));
        lane.launch(first[0])?;
        runtime.block_on(lane.finished()?).and_then(|()| lane.check(&first))?;
        let mut kept = Some(lane);
        Ok(move |round: Round| {
            let mut lane = kept.take().context("an earlier round failed")?;
            let task = runtime.spawn(async move {
                let steps = steps(Kernels::Same, round.size, round.seed);
                let mut times = Vec::with_capacity(steps.len());
                for step in &steps {
                    let start = Instant::now();
                    lane.launch(*step)?;
                    lane.finished()?.await?;
                    times.push(start.elapsed().as_secs_f64());
                }
                anyhow::Ok((lane, steps, times))
            });
            let (lane, steps, times) = runtime.block_on(task)??;
            kept.insert(lane).check(&steps).map(|()| times)
        })
    })
}

fn read() -> Scenario {
    Scenario::new("launch and read 4 bytes", Unit::Seconds, |seat| {
        let mut lane = seat.lane()?;
        Ok(move |round: Round| {
            let time = |step| {
                let start = Instant::now();
                let found = lane.launch(step).and_then(|()| lane.read())?;
                let time = start.elapsed().as_secs_f64();
                lane.compare(found, &[step]).map(|()| time)
            };
            steps(Kernels::Same, round.size, round.seed).into_iter().map(time).collect()
        })
    })
}

/// Another thread launches those kernels, and waits for each.
fn beside_long_kernels() -> Scenario {
    Scenario::new("launch and wait beside 20 ms kernels", Unit::Seconds, |seat| {
        let (mut lane, mut neighbour) = (seat.lane()?, seat.lane()?);
        let long = Step::linger(Duration::from_millis(20));
        Ok(move |round| {
            neighbour.launch(long)?;
            thread::scope(|scope| {
                let timing = scope.spawn(|| launch_and_wait(&mut lane, round, Duration::ZERO));
                let mut launched = vec![long];
                neighbour.wait()?;
                while !timing.is_finished() {
                    neighbour.launch(long).and_then(|()| neighbour.wait())?;
                    launched.push(long);
                }
                neighbour.check(&launched)?;
                join(timing)
            })
        })
    })
}

fn burst(length: usize) -> Scenario {
    Scenario::new(format!("burst of {length} and wait"), Unit::Seconds, move |seat| {
        let mut lane = seat.lane()?;
        Ok(move |round: Round| {
            let steps = steps(Kernels::Same, length * round.size, round.seed);
            let time = |burst| seconds(|| lane.launch_all(burst).and_then(|()| lane.wait()));
            let times = steps.chunks(length).map(time).collect::<Result<_>>()?;
            lane.check(&steps).map(|()| times)
        })
    })
}
