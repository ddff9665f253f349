//! What a scenario is made of.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contenders::OURS;
use crate::contenders::settings::Roles;
use crate::goal::Goal;
use crate::report::Unit;
use crate::seat::Seat;

/// One turn of one contender.
#[derive(Clone, Copy)]
pub struct Round {
    /// Differs from turn to turn.
    pub seed: u64,
    /// How often to repeat the work. The loop raises it until a turn takes long enough.
    pub size: usize,
}

/// Does a round's work, checks the result, and gives at least one sample in the scenario's unit.
pub type Trial = Box<dyn FnMut(Round) -> Result<Vec<f64>>>;
/// Prepares a trial, on the thread that will run it.
pub type Setup = Arc<dyn Fn(&Seat) -> Result<Trial> + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// Rounds grow while they warm up, from the first size to at most the second.
    Growing(usize, usize),
    /// Rounds of size 1, with no warm-up.
    Cold,
    /// One such round.
    Once,
}

pub struct Scenario {
    pub name: String,
    pub unit: Unit,
    pub pace: Pace,
    /// How often each contender is set up. In each round, the best of those counts.
    pub copies: usize,
    /// Whether it gets all its rounds, however slow they are.
    pub is_unsteady: bool,
    pub goals: Vec<Goal>,
    /// Run for each contender.
    pub setup: Setup,
    /// Contenders in this scenario alone. They get streamfence's seat.
    pub baselines: Vec<(&'static str, Setup)>,
}

fn boxed<T>(setup: impl Fn(&Seat) -> Result<T> + Send + Sync + 'static) -> Setup
where
    T: FnMut(Round) -> Result<Vec<f64>> + 'static,
{
    Arc::new(move |seat| Ok(Box::new(setup(seat)?)))
}

impl Scenario {
    pub fn new<T: FnMut(Round) -> Result<Vec<f64>> + 'static>(
        name: impl Into<String>,
        unit: Unit,
        setup: impl Fn(&Seat) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        let (pace, goals, baselines) = (Pace::Growing(1, 1 << 20), Vec::new(), Vec::new());
        let (name, setup) = (name.into(), boxed(setup));
        Self { name, unit, pace, copies: 1, is_unsteady: false, goals, setup, baselines }
    }

    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    /// For tiny kernels on one stream. The device runs those at a rate that differs from stream to
    /// stream, with where its buffers and graphs happen to lie, by more than some goals' margins.
    pub fn best_of_several(self) -> Self {
        Self { copies: 4, ..self }
    }

    pub fn unsteady(self) -> Self {
        Self { is_unsteady: true, ..self }
    }

    pub fn goals(mut self, goals: impl IntoIterator<Item = Goal>) -> Self {
        self.goals.extend(goals);
        self
    }

    /// Adds the goal that overlap and `reorder` cost nothing here. The scenario's launches must
    /// declare all that they touch, and its streams must have the seat's options.
    pub fn no_slower_tuned(self, roles: Roles) -> Self {
        let by_default = (roles.overlapped == OURS).then_some(OURS);
        let tuned = by_default.into_iter().chain([roles.both]);
        self.goals(tuned.map(|tuned| Goal::NoSlower(tuned, roles.plain)))
    }

    /// Whether a goal names this contender.
    pub fn invites(&self, name: &str) -> bool {
        self.goals.iter().any(|goal| goal.names(name))
    }

    /// How long a warm-up waits for more overlap, if a goal is about such settings. Each row where
    /// none comes pays it in full, so it is long only where a goal expects a gain.
    pub fn time_to_overlap(&self) -> Option<Duration> {
        let wait = |goal: &Goal| match goal {
            Goal::Of(..) => Some(Duration::from_secs(2)),
            Goal::NoSlower(..) => Some(Duration::from_millis(700)),
            _ => None,
        };
        self.goals.iter().filter_map(wait).max()
    }

    pub fn baseline<T: FnMut(Round) -> Result<Vec<f64>> + 'static>(
        mut self,
        name: &'static str,
        setup: impl Fn(&Seat) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.baselines.push((name, boxed(setup)));
        self
    }
}

/// The seconds that `work` takes.
pub fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}
