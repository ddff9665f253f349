//! What idleness and long waits cost.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use cpu_time::ProcessTime;

use crate::contenders::driver::Driver;
use crate::contenders::{CUBECL, Contender, DRIVER, skip};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};
use crate::seat::Seat;
use crate::workload::{Checked, Kernels, Step, steps};

/// The lengths of the waits that repeat.
const LENGTHS: [Duration; 3] =
    [Duration::from_micros(500), Duration::from_millis(3), Duration::from_millis(20)];
const NAPPING: &str = "driver, napping";
/// How long before the end that contender asks to be woken. The system adds 50 µs or more.
const EARLY: Duration = Duration::from_micros(200);

pub fn all(is_cpu: bool, quick: bool) -> Vec<Scenario> {
    let mut all = vec![long_wait().pace(Pace::Once).goals([Goal::AtMost(0.03)])];
    // On the CPU, the kernel's own time counts too.
    let cheap = (!is_cpu).then_some(Goal::AtMost(400e-6));
    all.extend(LENGTHS.map(|length| cpu_per_wait(length).goals(cheap.clone())));
    all.extend([
        idle().pace(Pace::Once).goals([Goal::AtMost(0.002)]),
        wake_up("wake-up after a long wait", 0),
        // The server may choose its way of waiting by what the stream did before.
        wake_up("wake-up after a long wait that follows short ones", 64),
    ]);
    all.extend(LENGTHS.map(|length| lateness(length, if quick { 2 } else { 8 })));
    all
}

/// The whole process's CPU time, as a share of one core.
pub(super) fn cpu_share(during: impl FnOnce() -> Result<()>) -> Result<Vec<f64>> {
    let cpu = ProcessTime::try_now()?;
    let time = seconds(during)?;
    Ok(vec![cpu.try_elapsed()?.as_secs_f64() / time])
}

/// Only streamfence's share is small enough to need a long look.
fn span(seat: &Seat) -> Duration {
    Duration::from_millis(if seat.config().is_ok() && !seat.quick { 1_000 } else { 200 })
}

fn lane_with_clock(seat: &Seat) -> Result<Checked> {
    if seat.entrant.name == CUBECL {
        // It has no kernel that lasts, and once started it would spoil the next scenario.
        return skip("its kernels cannot read a clock");
    }
    seat.lane()
}

fn long_wait() -> Scenario {
    Scenario::new("CPU during a long wait", Unit::CoreUsed, |seat| {
        let (mut lane, step) = (lane_with_clock(seat)?, Step::linger(span(seat)));
        let first = Step::linger(Duration::ZERO);
        lane.launch(first).and_then(|()| lane.check(&[first]))?;
        Ok(move |_| {
            let share = cpu_share(|| lane.launch(step).and_then(|()| lane.wait()))?;
            lane.check(&[step]).map(|()| share)
        })
    })
}

/// The time that follows a burst of work.
fn idle() -> Scenario {
    Scenario::new("CPU while idle", Unit::CoreUsed, |seat| {
        let (mut lane, span) = (seat.lane()?, span(seat));
        Ok(move |round: Round| {
            let steps = steps(Kernels::Same, 256, round.seed);
            steps.iter().try_for_each(|step| lane.launch(*step))?;
            lane.check(&steps)?;
            cpu_share(|| {
                thread::sleep(span);
                Ok(())
            })
        })
    })
}

/// How much longer than its kernel a launch and wait takes. That includes the launch.
fn wake_up(name: &str, short_waits: usize) -> Scenario {
    let trial = move |mut lane: Checked| {
        move |round: Round| {
            // The last of these leaves the server awake, so that the launch itself is quick.
            let mut steps = match short_waits {
                0 => vec![Step::linger(Duration::from_millis(2))],
                _ => steps(Kernels::Same, short_waits, round.seed),
            };
            steps.iter().try_for_each(|step| lane.launch(*step).and_then(|()| lane.wait()))?;
            // Of varying length, so that it does not keep step with anything that polls.
            let length = Duration::from_micros(20_000 + round.seed * 1_237 % 4_000);
            let long = Step::linger(length);
            let time = seconds(|| lane.launch(long).and_then(|()| lane.wait()))?;
            steps.push(long);
            lane.check(&steps).map(|()| vec![(time - length.as_secs_f64()).max(0.0)])
        }
    };
    // What one sleeping thread pays on this machine, which is the least that we could.
    let floor = move |seat: &Seat| match seat.info.backend.as_str() {
        "cuda" => Ok(trial(Checked::new(Driver::sleeping(&seat.info)?.lane()?))),
        _ => skip("it needs CUDA"),
    };
    Scenario::new(name, Unit::Seconds, move |seat| seat.lane().map(trial))
        .baseline("driver, asleep", floor)
        .pace(Pace::Growing(1, 1))
        .goals([Goal::AtMost(200e-6)])
}

fn repeated(length: Duration, what: &str) -> String {
    format!("repeated wait of {} ms: {what}", length.as_micros() as f64 / 1e3)
}

/// Launches kernels of one length, and waits for each.
struct Repeater {
    lane: Checked,
    length: Duration,
    /// How long it sleeps before it begins to wait.
    nap: Duration,
}

impl Repeater {
    /// It has seen the length repeat.
    fn new(seat: &Seat, length: Duration) -> Result<Self> {
        let mut repeater = Self { lane: lane_with_clock(seat)?, length, nap: Duration::ZERO };
        repeater.play(Round { seed: 0, size: if seat.quick { 1 } else { 4 } })?;
        Ok(repeater)
    }

    /// What one thread pays on this machine if it knows the length, which is the least that we could.
    fn napping(seat: &Seat, length: Duration) -> Result<Self> {
        if seat.info.backend != "cuda" {
            return skip("it needs CUDA");
        }
        let lane = Checked::new(Driver::untracked(&seat.info)?.lane()?);
        Ok(Self { lane, length, nap: length - EARLY })
    }

    /// Gives how much longer than its kernel each launch and wait took.
    fn play(&mut self, round: Round) -> Result<Vec<f64>> {
        let Self { lane, length, nap } = self;
        let steps = steps(Kernels::Lasting(*length), round.size, round.seed);
        let late = |step: &Step| {
            let time = seconds(|| {
                lane.launch(*step)?;
                thread::sleep(*nap);
                lane.wait()
            })?;
            Ok((time - length.as_secs_f64()).max(0.0))
        };
        let times = steps.iter().map(late).collect::<Result<_>>()?;
        lane.check(&steps).map(|()| times)
    }
}

fn lateness(length: Duration, waits: usize) -> Scenario {
    let trial = |mut repeater: Repeater| move |round| repeater.play(round);
    let name = repeated(length, "lateness");
    Scenario::new(name, Unit::Seconds, move |seat| Repeater::new(seat, length).map(trial))
        .baseline(NAPPING, move |seat| Repeater::napping(seat, length).map(trial))
        .pace(Pace::Growing(waits, 1 << 10))
        .goals([Goal::Within(40e-6, DRIVER)])
}

/// The whole process's CPU time for each wait. One long round, since that clock can be coarse.
fn cpu_per_wait(length: Duration) -> Scenario {
    let trial = move |seat: &Seat, mut repeater: Repeater| {
        let size = (span(seat) / if seat.quick { 4 } else { 1 }).div_duration_f64(length) as usize;
        move |round| {
            let cpu = ProcessTime::try_now()?;
            repeater.play(Round { size, ..round })?;
            Ok(vec![cpu.try_elapsed()?.as_secs_f64() / size as f64])
        }
    };
    let name = repeated(length, "CPU time");
    Scenario::new(name, Unit::Seconds, move |seat| Ok(trial(seat, Repeater::new(seat, length)?)))
        .baseline(NAPPING, move |seat| Ok(trial(seat, Repeater::napping(seat, length)?)))
        .pace(Pace::Once)
}
