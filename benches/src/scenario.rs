//! What a scenario is made of.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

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
        Self { name: name.into(), unit, pace, goals, setup: boxed(setup), baselines }
    }

    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    pub fn goals(mut self, goals: impl IntoIterator<Item = Goal>) -> Self {
        self.goals.extend(goals);
        self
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
