//! Carrying out the planner's plans.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::call_batch::{CallBatch, Ran};
use super::captured::CapturedGraphs;
use super::fenced::FencedChains;
use super::growth::Growth;
use super::job::Job;
use crate::backend::OwnedLaunch;
use crate::driver::Chain;
use crate::server::Server;
use crate::server::commands::{Command, Outcome};
use crate::server::flight::Flight;
use crate::server::plan::{
    self, FENCED_LENGTH, Form, LONGEST, Plan, Purpose, Queue, Rest, Rhythm, Route, Sequence,
    Shapes, Supply, Wiring, indices,
};
use crate::server::stats::BatchEnd;
use crate::util::report;
use crate::{Error, Result};

/// After this long, the host has probably lost its caches, and the shortest code is the quickest.
const COLD: Duration = Duration::from_millis(1);

/// What became of the front of the backlog.
pub(super) enum Sent {
    /// Nothing. The first command should go alone.
    Alone,
    /// Nothing, since more is on its way.
    Growing,
    /// Nothing yet.
    Pending(Outcome),
    /// So many commands went out, and perhaps the next one failed.
    Batch(usize, Option<Error>),
}

/// What the driver has made of a shape.
pub(super) enum Native {
    Chain(Chain),
    Captured(CapturedGraphs),
}

/// What a helper is doing for the stream.
enum Underway {
    Chain(Job<Chain>, Purpose, Sequence, Option<Wiring>),
    FencedChain(Job<Option<Chain>>),
    Calls(CallBatch, Plan),
}

#[derive(Default)]
pub(super) struct Batcher {
    rhythm: Rhythm,
    supply: Supply,
    shapes: Shapes<Native>,
    fenced: FencedChains,
    underway: Option<Underway>,
    rest: Rest,
    growth: Growth,
    /// When it last started on an idle device.
    started: Option<Instant>,
}

impl Batcher {
    /// There is a fence behind the last command.
    pub(super) fn rest(&mut self) {
        self.rest = Rest::Yes;
    }

    pub(super) fn go_idle(&mut self) {
        // Under loom, nothing may depend on the time.
        let is_amid_step = !cfg!(streamfence_loom) && self.rhythm.left_of_step().is_some();
        self.rest.go_idle(is_amid_step, Instant::now);
    }

    /// Takes in a command that has gone out, in a batch or not.
    #[inline]
    pub(super) fn count(&mut self, command: &Command) {
        match command.call_key() {
            // Such a call only repeats if its buffers do too, and is then as cheap as a launch.
            Some(key) => self.rhythm.count(key.digest, false),
            None => self.rhythm.count(command.key(), command.is_batched_call()),
        }
    }

    pub(super) fn has_just_grown(&self) -> bool {
        self.growth.has_just_grown()
    }

    /// When the call thread was given the batch that it has.
    pub(super) fn calls_since(&self) -> Option<Instant> {
        if let Some(Underway::Calls(batch, _)) = &self.underway { Some(batch.since) } else { None }
    }

    pub(super) fn has_job(&self) -> bool {
        self.underway.is_some()
    }

    /// It has no job. The graphs must be kept while they may be in flight.
    pub(super) fn take_graphs(&mut self) -> Vec<Native> {
        let fenced = self.fenced.take_chains().into_iter().map(Native::Chain);
        self.shapes.take_all().into_iter().chain(fenced).collect()
    }

    /// Sends the front of the backlog out as a batch, if the planner says so. The stream is healthy.
    pub(super) fn send(&mut self, backlog: &mut Backlog, flight: &mut Flight) -> Result<Sent> {
        let mut is_cold = false;
        if self.rest.end(Instant::now) && flight.is_empty() {
            let now = Instant::now();
            self.supply.restart(now);
            is_cold = self.started.replace(now).is_some_and(|last| now - last > COLD);
            self.rhythm.restart(!flight.lane().server.workers.is_crowded());
        }
        let Some(plan) = self.plan(backlog, flight, is_cold) else {
            return Ok(Sent::Growing);
        };
        self.growth.end();
        self.underway = Some(match plan.route {
            Route::Alone => return Ok(self.alone(plan, backlog, flight)),
            Route::Chain(index, _) => return self.send_chain(index, plan, backlog, flight),
            Route::Fenced => {
                let run = backlog.chain(plan.commands, None);
                match self.fenced.launch(&run, flight) {
                    Ok(true) => return Ok(self.batch(plan, backlog, flight)),
                    Ok(false) => match self.fenced.build(&run, flight) {
                        Some(job) => Underway::FencedChain(job),
                        None => return Ok(self.alone(Plan::alone(plan.end), backlog, flight)),
                    },
                    Err(error) => {
                        return self.refused(plan.commands, &error, flight).map(|()| Sent::Alone);
                    }
                }
            }
            Route::Build(purpose, sequence) => {
                let wiring = (purpose == Purpose::Wired).then(|| {
                    let branches = backlog.branches(plan.commands, flight.lane());
                    Wiring::of(&backlog.members()[..plan.commands], branches)
                });
                let wiring = wiring.flatten();
                let job = build_chain(backlog, plan.commands, wiring.as_ref(), flight);
                Underway::Chain(job, purpose, sequence, wiring)
            }
            Route::Calls => {
                Underway::Calls(CallBatch::start(backlog, plan.commands, None, flight)?, plan)
            }
            Route::Capture(sequence) => {
                let graphs = self.captured_graphs(sequence, flight);
                match graphs.reuse(backlog, plan.commands, flight) {
                    Ok(true) => return Ok(self.reused(plan, backlog, flight)),
                    Ok(false) => {}
                    Err(error) => count_refused_capture(plan.commands, &error, flight),
                }
                let batch = CallBatch::start(backlog, plan.commands, Some(graphs), flight)?;
                Underway::Calls(batch, plan)
            }
        });
        Ok(Sent::Pending(Outcome::Advanced))
    }

    /// Sees to what a helper is doing, if anything.
    #[inline]
    pub(super) fn resume(
        &mut self,
        backlog: &Backlog,
        flight: &mut Flight,
    ) -> Result<Option<Sent>> {
        let polled = match &mut self.underway {
            None => return Ok(None),
            Some(Underway::Chain(job, purpose, sequence, wiring)) => {
                job.poll(flight).map(|built| {
                    let unused = self.shapes.add_wired(
                        *purpose,
                        *sequence,
                        wiring.take(),
                        Native::Chain(built?),
                    );
                    unused.into_iter().for_each(|native| flight.keep(native));
                    Ok(None)
                })
            }
            Some(Underway::FencedChain(job)) => job
                .poll(flight)
                .map(|built| built.map(|chain| self.fenced.add(chain)).map(|()| None)),
            Some(Underway::Calls(batch, plan)) => {
                batch.poll(backlog, flight).map(|ran| Ok(Some((ran, *plan))))
            }
        };
        let outcome = match polled {
            Ok(outcome) => outcome,
            Err(held) => return Ok(Some(Sent::Pending(held))),
        };
        self.underway = None;
        flight.stream().driver().check()?;
        Ok(Some(match outcome {
            Ok(Some((ran, plan))) => self.calls_ran(ran, plan, backlog, flight),
            Ok(None) => Sent::Pending(Outcome::Advanced),
            Err(error) => {
                self.refused(backlog.members().len(), &error, flight)?;
                Sent::Pending(Outcome::Advanced)
            }
        }))
    }

    fn plan(&mut self, backlog: &mut Backlog, flight: &Flight, is_cold: bool) -> Option<Plan> {
        let (lane, issued) = (flight.lane(), flight.issued());
        let fence = backlog.fences.next(issued + LONGEST as u64);
        let fence = fence.map(|number| (number.saturating_sub(issued) as usize, BatchEnd::Fence));
        let may_grow = self.growth.may_go_on(backlog, &self.rhythm, flight);
        // The quickest way through for one command, unless it is a burst that may have a chain.
        let is_lone = self.rhythm.burst() == Some(1);
        let is_alone =
            if is_lone { is_cold || backlog.commands[0].as_launch().is_none() } else { !may_grow };
        if backlog.commands.len() == 1 && is_alone {
            let is_work = backlog.commands[0].op.effect().is_work();
            let end = fence.map_or(BatchEnd::QueueEmpty, |(_, cause)| cause);
            return Some(Plan::alone(is_work.then_some(end)));
        }
        backlog.survey(flight, !is_lone);
        self.limit_time(backlog.commands.len(), flight);
        let has_dense_fences = fence.is_some_and(|(commands, _)| commands <= 2)
            && flight.pace().longest() >= FENCED_LENGTH
            && backlog.fences.has_at_least(FENCED_LENGTH / 2, issued + FENCED_LENGTH as u64);
        let failure =
            first_to_fail(backlog, flight, &lane.server).map(|index| (index, BatchEnd::Failure));
        let queue = Queue {
            members: backlog.members(),
            stop: fence.into_iter().chain(failure).min_by_key(|(commands, _)| *commands),
            has_dense_fences: has_dense_fences && failure.is_none(),
            may_grow,
            may_capture: lane.may_capture(),
            branches: &|commands| backlog.branches(commands, lane),
        };
        plan::plan(&queue, &self.rhythm, &self.shapes)
    }

    fn limit_time(&mut self, queued: usize, flight: &Flight) {
        // A crowded server has no time for more batches, and its device has other work meanwhile.
        if !flight.lane().server.workers.is_crowded() {
            self.supply.note(self.rhythm.sent(), queued, Instant::now);
        }
        let pace = flight.pace();
        let in_step = match self.supply.is_slow() {
            true => self.rhythm.longest_in_slow_step().min(pace.longest()),
            false => pace.longest_in_step(),
        };
        self.rhythm.limit_time_to(pace.longest(), in_step);
    }

    fn send_chain(
        &mut self,
        index: usize,
        plan: Plan,
        backlog: &mut Backlog,
        flight: &mut Flight,
    ) -> Result<Sent> {
        let (Native::Chain(chain), wiring) = self.shapes.wired(index) else {
            return Ok(self.alone(Plan::alone(None), backlog, flight));
        };
        let load = backlog.load(plan.commands);
        let sent = chain
            .rewrite(&backlog.chain(plan.commands, wiring))
            .and_then(|()| flight.enqueue(load, |stream| chain.launch(stream)));
        let output = backlog.take_output(plan.commands);
        if let Err(error) = sent {
            // Its nodes are in an unknown state, and an earlier launch of it may be in flight.
            flight.keep((self.shapes.remove(index), output));
            return self.refused(plan.commands, &error, flight).map(|()| Sent::Alone);
        }
        if let Some(Wiring { branches, overlapping }) = wiring {
            let counters = &flight.lane().server.counters;
            counters.overlapped.fetch_add(overlapping.count_ones().into(), Relaxed);
            counters.reordered.fetch_add(branches.as_ref().map_or(0, Vec::len) as u64, Relaxed);
        }
        output.into_iter().for_each(|output| output.hand_to(flight));
        Ok(self.batch(plan, backlog, flight))
    }

    fn captured_graphs(&mut self, sequence: Sequence, flight: &mut Flight) -> CapturedGraphs {
        if let Some(index) = self.shapes.find(sequence)
            && let Native::Captured(graphs) = self.shapes.native(index)
        {
            return graphs.clone();
        }
        let graphs = CapturedGraphs::default();
        let unused = self.shapes.add(Purpose::Captured, sequence, Native::Captured(graphs.clone()));
        unused.into_iter().for_each(|native| flight.keep(native));
        graphs
    }

    fn note_capture(&mut self, plan: &Plan, has_fitted: bool) {
        if let Route::Capture(sequence) = plan.route
            && let Some(index) = self.shapes.find(sequence)
        {
            self.shapes.note_capture(index, has_fitted);
        }
    }

    /// A graph that held the batch's calls has been launched.
    fn reused(&mut self, plan: Plan, backlog: &mut Backlog, flight: &mut Flight) -> Sent {
        self.note_capture(&plan, true);
        backlog.take_output(plan.commands).into_iter().for_each(|output| output.hand_to(flight));
        let calls = backlog.commands.range(..plan.commands).filter_map(Command::call_key).count();
        flight.lane().server.counters.reused_calls.fetch_add(calls as u64, Relaxed);
        self.batch(plan, backlog, flight)
    }

    fn calls_ran(&mut self, ran: Ran, plan: Plan, backlog: &Backlog, flight: &Flight) -> Sent {
        let counters = &flight.lane().server.counters;
        self.note_capture(&plan, ran.has_fitted);
        if ran.was_captured {
            self.batch(plan, backlog, flight);
        } else {
            let launches = backlog.commands.range(..ran.commands).filter_map(Command::as_launch);
            counters.lone_launches.fetch_add(launches.count() as u64, Relaxed);
            self.follow(&plan, flight);
        }
        // A closure's own error is no fault of the driver's.
        if let (Some(error), None) = (&ran.refusal, &ran.failure) {
            count_refused_capture(plan.commands, error, flight);
        }
        Sent::Batch(ran.commands, ran.failure)
    }

    fn alone(&mut self, plan: Plan, backlog: &Backlog, flight: &Flight) -> Sent {
        self.follow(&plan, flight);
        if backlog.members().first().is_some_and(|first| matches!(first.form, Form::Apart(_))) {
            self.rhythm.follow_command_apart();
        }
        Sent::Alone
    }

    fn batch(&mut self, plan: Plan, backlog: &Backlog, flight: &Flight) -> Sent {
        let [mut launches, mut calls, mut transfers] = [0; 3];
        for (command, member) in backlog.commands.iter().zip(backlog.members()).take(plan.commands)
        {
            match member.form {
                _ if command.as_launch().is_some() => launches += 1,
                Form::Call => calls += 1,
                Form::Empty => {}
                _ => transfers += 1,
            }
        }
        let counters = &flight.lane().server.counters;
        counters.batches.fetch_add(1, Relaxed);
        counters.batched_launches.fetch_add(launches, Relaxed);
        counters.batched_calls.fetch_add(calls, Relaxed);
        counters.batched_transfers.fetch_add(transfers, Relaxed);
        self.follow(&plan, flight);
        Sent::Batch(plan.commands, None)
    }

    fn follow(&mut self, plan: &Plan, flight: &Flight) {
        self.shapes.follow(plan);
        self.rhythm.follow(plan);
        plan.end.inspect(|cause| flight.lane().server.counters.count_end(*cause));
    }

    /// The commands then go out alone, which also finds the one to blame, if any is.
    fn refused(&mut self, commands: usize, error: &Error, flight: &Flight) -> Result<()> {
        flight.stream().driver().check()?;
        flight.lane().server.counters.refused_batches.fetch_add(1, Relaxed);
        report::chain_refused(commands, error);
        self.shapes.pause();
        Ok(())
    }
}

fn count_refused_capture(commands: usize, error: &Error, flight: &Flight) {
    flight.lane().server.counters.refused_batches.fetch_add(1, Relaxed);
    report::capture_refused(commands, error);
}

/// Has a helper build a chain for the first few commands.
fn build_chain(
    backlog: &Backlog,
    commands: usize,
    wiring: Option<&Wiring>,
    flight: &mut Flight,
) -> Job<Chain> {
    let launches: Vec<_> =
        backlog.chain(commands, wiring).into_iter().map(OwnedLaunch::from).collect();
    let branches = wiring.and_then(|wiring| wiring.branches.as_ref());
    let after: Option<Vec<Vec<_>>> =
        branches.map(|all| all.iter().map(|nodes| indices(*nodes).collect()).collect());
    let driver = Arc::clone(flight.stream().driver());
    Job::beside(flight, move || {
        Chain::new(&driver, &OwnedLaunch::borrow_all(&launches), after.as_deref())
    })
}

/// The first surveyed command that reads poison, or that must wait to hear of a late failure.
fn first_to_fail(backlog: &Backlog, flight: &Flight, server: &Server) -> Option<usize> {
    let (poison, is_unconfirmed) = (&server.pool.poison, flight.is_unconfirmed());
    if !poison.is_any() && !is_unconfirmed {
        return None;
    }
    backlog.commands.range(..backlog.members().len()).position(|Command { operands, .. }| {
        operands.find_poison(poison).is_some() || (is_unconfirmed && operands.rows().is_some())
    })
}
