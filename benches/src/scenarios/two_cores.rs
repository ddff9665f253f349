//! Two cores, shared by a thread that computes and one that launches 20 µs kernels and waits for each.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::join;
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};
use crate::seat::Seat;
use crate::system;
use crate::workload::{Checked, Step};

/// Several of the scheduler's time slices.
const SPAN: Duration = Duration::from_millis(20);

pub fn all(is_cpu: bool) -> Vec<Scenario> {
    let kept = Scenario::new("two cores: speed left to a busy thread", Unit::SpeedKept, |seat| {
        let mut lane = confined(seat)?;
        Ok(move |_: Round| {
            let alone = compute();
            Ok(vec![share_cores(&mut lane)?.0 / alone])
        })
    });
    let wait = Scenario::new("two cores: launch and wait beside it", Unit::Seconds, |seat| {
        let mut lane = confined(seat)?;
        Ok(move |_: Round| Ok(share_cores(&mut lane)?.1))
    });
    // Three threads that never yield would each get 67%. On the CPU, the kernels need a core too.
    let goal = (!is_cpu).then_some(Goal::AtLeast(0.8));
    [kept.goals(goal), wait].map(|scenario| scenario.pace(Pace::Growing(1, 1))).into()
}

/// A lane of a contender that has known only two cores.
fn confined(seat: &Seat) -> Result<Checked> {
    system::confine_to_two_cores()?;
    seat.fresh()?.lane().map(Checked::new)
}

/// Steps a second.
fn compute() -> f64 {
    let (start, mut steps, mut x) = (Instant::now(), 0.0, 1u64);
    while start.elapsed() < SPAN {
        // Each division waits for the last, so a neighbour on the same core hardly slows it.
        x = (0..256).fold(x, |x, _| black_box(u64::MAX) / (x | 1));
        steps += 1.0;
    }
    black_box(x);
    steps / start.elapsed().as_secs_f64()
}

/// The computing thread's speed, and the time of each launch and wait meanwhile.
fn share_cores(lane: &mut Checked) -> Result<(f64, Vec<f64>)> {
    let (step, mut times) = (Step::linger(Duration::from_micros(20)), Vec::new());
    let speed = thread::scope(|scope| {
        let computing = scope.spawn(compute);
        while times.is_empty() || !computing.is_finished() {
            times.push(seconds(|| lane.launch(step).and_then(|()| lane.wait()))?);
        }
        anyhow::Ok(join(computing))
    })?;
    lane.check(&vec![step; times.len()]).map(|()| (speed, times))
}
