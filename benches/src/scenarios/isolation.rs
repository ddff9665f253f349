//! What one stream's work and waits do to another's, and how soon a cancellation takes effect.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use streamfence::{ErrorKind, Fence, Stream};

use super::waiting::cpu_share;
use crate::contenders::server::Server;
use crate::contenders::settings::Roles;
use crate::contenders::{UNBATCHED, skip};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};
use crate::seat::Seat;
use crate::workload::{Checked, Kernels, Step, steps};

const BUSY_KERNEL: Duration = Duration::from_micros(100);
const BETWEEN_TRIPS: Duration = Duration::from_millis(1);
const ALONE: &str = "no urgent stream";

pub fn all(roles: Roles, is_cpu: bool) -> Vec<Scenario> {
    // On the CPU, the kernels and the server compete for the same cores.
    let on_gpu = |goal| Some(goal).filter(|_| !is_cpu);
    let mut all = Vec::new();
    for count in [8, 200] {
        let pair = [
            urgent_trips(count).goals(on_gpu(Goal::TailAtMost(1e-3))),
            busy_rate(count).goals(on_gpu(Goal::speed(0.9, ALONE))),
        ];
        all.extend(pair.map(|each| if count == 8 { each.no_slower_tuned(roles) } else { each }));
    }
    all.extend([
        trips_beside_waiters().goals([Goal::TailAtMost(1e-3)]),
        cpu_beside_waiters().goals([Goal::AtMost(0.03)]),
        cancellation().goals([Goal::AtMost(5e-3)]),
    ]);
    all
}

/// A stream, and the checked work on it.
struct Client {
    stream: Stream,
    lane: Checked,
}

impl Client {
    fn new(server: &Server, priority: i32) -> Result<Self> {
        let stream = server.device.stream_with(server.options.clone().priority(priority))?;
        Ok(Self { lane: Checked::new(server.lane_on(stream.clone())?), stream })
    }

    /// Launches and waits, again and again, until it is over. Gives the times.
    fn trips_until(&mut self, is_over: impl Fn() -> bool) -> Result<Vec<f64>> {
        let (mut made, mut times) = (Vec::new(), Vec::new());
        while times.is_empty() || !is_over() {
            let step = steps(Kernels::Same, 1, made.len() as u64)[0];
            times.push(seconds(|| self.lane.launch(step).and_then(|()| self.lane.wait()))?);
            made.push(step);
            thread::sleep(BETWEEN_TRIPS);
        }
        self.lane.check(&made).map(|()| times)
    }
}

/// Ending hundreds of streams takes a while, which should not fall within the next scenario.
fn shut_down(client: &Client) {
    let _ = client.stream.device().shutdown(Duration::from_secs(10));
}

fn server(seat: &Seat) -> Result<Server> {
    if seat.entrant.name == UNBATCHED {
        return skip("the scenario is about a server that batches");
    }
    Server::new(seat.device()?, seat.settings()?.streams)
}

fn span(seat: &Seat) -> Duration {
    Duration::from_millis(if seat.quick { 10 } else { 200 })
}

/// Streams whose queues stay full for a round, and perhaps one beside them that makes round trips.
struct Flood {
    busy: Vec<Client>,
    visitor: Option<Client>,
    kernels_each: usize,
}

impl Flood {
    fn new(seat: &Seat, count: usize, visitor_priority: Option<i32>) -> Result<Self> {
        let server = server(seat)?;
        let side_by_side = count.min(seat.info.processors as usize);
        let kernels = span(seat).div_duration_f64(BUSY_KERNEL) as usize;
        Ok(Self {
            busy: (0..count).map(|_| Client::new(&server, 0)).collect::<Result<_>>()?,
            visitor: visitor_priority.map(|priority| Client::new(&server, priority)).transpose()?,
            kernels_each: (kernels * side_by_side).div_ceil(count),
        })
    }

    fn with_urgent_visitor(seat: &Seat, count: usize) -> Result<Self> {
        Self::new(seat, count, Some(*seat.device()?.info().priorities.start()))
    }

    /// Gives the visitor's times while all the others were busy, and their kernels a second.
    fn run(&mut self, round: Round) -> Result<(Vec<f64>, f64)> {
        let work = steps(Kernels::Lasting(BUSY_KERNEL), self.kernels_each, round.seed);
        let ((start, gate), mut ends, mut trips) = (Fence::manual(), Vec::new(), Vec::new());
        for Client { stream, lane } in &mut self.busy {
            gate.wait_async(stream)?;
            lane.launch_all(&work)?;
            ends.push(stream.fence());
        }
        let (first_end, last_end) = (Fence::any(ends.clone()), Fence::all(ends));
        let time = seconds(|| {
            start.complete();
            if let Some(visitor) = &mut self.visitor {
                trips = visitor.trips_until(|| !matches!(first_end.is_complete(), Ok(false)))?;
            }
            Ok(last_end.wait_sync()?)
        })?;
        self.busy.iter_mut().try_for_each(|client| client.lane.check(&work))?;
        Ok((trips, (work.len() * self.busy.len()) as f64 / time))
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        shut_down(&self.busy[0]);
    }
}

fn urgent_trips(count: usize) -> Scenario {
    let trial = |mut flood: Flood| move |round| Ok(flood.run(round)?.0);
    let name = format!("urgent round trip beside {count} busy streams");
    Scenario::new(name, Unit::Seconds, move |seat| {
        Flood::with_urgent_visitor(seat, count).map(trial)
    })
    .baseline("at their priority", move |seat| Flood::new(seat, count, Some(0)).map(trial))
    .pace(Pace::Growing(1, 1))
    .unsteady()
}

fn busy_rate(count: usize) -> Scenario {
    let trial = |mut flood: Flood| move |round| Ok(vec![flood.run(round)?.1]);
    let name = format!("kernels of {count} busy streams beside an urgent one");
    Scenario::new(name, Unit::PerSecond, move |seat| {
        Flood::with_urgent_visitor(seat, count).map(trial)
    })
    .baseline(ALONE, move |seat| Flood::new(seat, count, None).map(trial))
    .pace(Pace::Growing(1, 1))
    .unsteady()
}

/// A thousand streams that wait for one long kernel.
struct Crowd {
    slow: Client,
    waiters: Vec<Client>,
}

impl Crowd {
    fn new(server: &Server, quick: bool) -> Result<Self> {
        let waiters = (0..if quick { 20 } else { 1_000 }).map(|_| Client::new(server, 0));
        Ok(Self { slow: Client::new(server, 0)?, waiters: waiters.collect::<Result<_>>()? })
    }

    /// Calls `meanwhile` once they all wait, with a time shortly before they stop.
    fn run<T>(
        &mut self,
        span: Duration,
        meanwhile: impl FnOnce(Instant) -> Result<T>,
    ) -> Result<T> {
        let (long, work) = (Step::linger(span), steps(Kernels::Same, 1, 0));
        self.slow.lane.launch(long)?;
        let (end, start) = (self.slow.stream.fence(), Instant::now());
        for Client { stream, lane } in &mut self.waiters {
            end.wait_async(stream)?;
            lane.launch_all(&work)?;
        }
        thread::sleep(span / 4);
        let found = meanwhile(start + span * 7 / 8)?;
        self.waiters.iter_mut().try_for_each(|client| client.lane.check(&work))?;
        self.slow.lane.check(&[long]).map(|()| found)
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        shut_down(&self.slow);
    }
}

fn trips_beside_waiters() -> Scenario {
    Scenario::new("round trip beside 1000 waiting streams", Unit::Seconds, |seat| {
        let (server, span) = (server(seat)?, span(seat));
        let (mut crowd, mut visitor) = (Crowd::new(&server, seat.quick)?, Client::new(&server, 0)?);
        Ok(move |_| crowd.run(span, |end| visitor.trips_until(|| Instant::now() >= end)))
    })
    .pace(Pace::Cold)
}

fn cpu_beside_waiters() -> Scenario {
    Scenario::new("CPU with 1000 waiting streams", Unit::CoreUsed, |seat| {
        let (mut crowd, span) = (Crowd::new(&server(seat)?, seat.quick)?, 4 * span(seat));
        // The helpers that set the streams up end meanwhile, which costs more than the wait.
        thread::sleep(span);
        let sleep_until = |end: Instant| {
            thread::sleep(end - Instant::now());
            Ok(())
        };
        Ok(move |_| crowd.run(span, |end| cpu_share(|| sleep_until(end))))
    })
    .pace(Pace::Once)
}

/// The stream has run such kernels before, so the server knows their length.
fn cancellation() -> Scenario {
    const KERNELS: usize = 4_000;
    Scenario::new("cancel with 200 ms of kernels queued", Unit::Seconds, |seat| {
        let server = server(seat)?;
        let stream = server.device.stream()?;
        Ok(move |round: Round| {
            let mut lane = server.lane_on(stream.clone())?;
            let work = steps(Kernels::Lasting(Duration::from_micros(50)), KERNELS, round.seed);
            lane.launch_all(&work)?;
            // Of varying length, so that it falls anywhere within a batch.
            thread::sleep(Duration::from_micros(20_000 + round.seed * 1_237 % 4_000));
            let time = seconds(|| Ok(stream.cancel().wait_sync()?))?;
            let cause = stream.recover()?.wait_sync().map_err(|error| error.kind());
            ensure!(cause == Err(ErrorKind::Cancelled), "the stream gave {cause:?}");
            ensure!(lane.read().is_err(), "all of the work ran");
            drop(stream.recover()?);
            Ok(vec![time])
        })
    })
    .pace(Pace::Growing(1, 1))
}
