//! The measuring loop.
//!
//! The contenders take turns, so that a drift in the machine's speed falls on all alike. Each runs
//! on a thread of its own, so that one which fails, panics or hangs spoils only its own cell.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{slice, thread};

use anyhow::{Result, anyhow, ensure};
use streamfence::{Device, ServerStats};

use crate::contenders::Skip;
use crate::contenders::settings::{GUESTS, overlaps};
use crate::report::{Cell, Figure, Outcome, Unit};
use crate::scenario::{Pace, Round, Scenario, Setup, Trial};
use crate::seat::Seat;
use crate::settle::settle;

/// The time that a contender gets in each scenario.
#[derive(Clone, Copy)]
pub struct Budget {
    /// What a round should take.
    pub round: Duration,
    pub rounds: usize,
    /// After this long, a contender with slow rounds stops even if it has had fewer than three.
    pub limit: Duration,
    /// How long a peer's turn may take before it counts as stuck. Our own get six times that.
    pub patience: Duration,
}

impl Budget {
    fn allows(&self, scenario: &Scenario, rounds: usize, spent: Duration) -> bool {
        let time = if rounds < 3 { self.limit } else { self.round * 3 * self.rounds as u32 };
        let has_time = spent < time || scenario.is_unsteady;
        rounds == 0 || (scenario.pace != Pace::Once && rounds < self.rounds && has_time)
    }
}

/// The first seat is streamfence's.
pub fn measure(scenario: &Scenario, seats: &[Arc<Seat>], budget: Budget) -> Vec<Cell> {
    let usual = (seats.iter().map(|seat| (seat.entrant.name, seat, &scenario.setup)))
        .filter(|(name, ..)| !GUESTS.contains(name) || scenario.invites(name));
    let own = scenario.baselines.iter().map(|(name, setup)| (*name, &seats[0], setup));
    let mut players: Vec<_> = (usual.chain(own))
        .map(|(name, seat, setup)| Player::start(name, seat, setup, scenario, budget))
        .collect();
    for _ in 0..budget.rounds {
        for player in &mut players {
            if budget.allows(scenario, player.rounds.len(), player.spent) {
                player.take_turn();
            }
        }
    }
    players.into_iter().map(|player| player.finish(scenario)).collect()
}

/// The loop's side of a contender's thread.
struct Player {
    name: &'static str,
    seat: Arc<Seat>,
    turns: Sender<()>,
    answers: Receiver<Result<(Vec<f64>, Duration)>>,
    patience: Duration,
    rounds: Vec<Vec<f64>>,
    spent: Duration,
    error: Option<anyhow::Error>,
}

impl Player {
    fn start(
        name: &'static str,
        seat: &Arc<Seat>,
        setup: &Setup,
        scenario: &Scenario,
        budget: Budget,
    ) -> Self {
        let ((turns, turn), (answer, answers)) = (mpsc::channel(), mpsc::channel());
        let (its_seat, setup) = (Arc::clone(seat), Arc::clone(setup));
        let Scenario { pace, unit, copies, .. } = *scenario;
        let settling = scenario.time_to_overlap().filter(|_| overlaps(name, &seat.info));
        let warm_up = move || {
            let (trial, server) = its_seat.watch(&*setup);
            let overlapping = server.clone().zip(settling);
            let mut warm = Warm::up(trial?, pace, budget.round)?;
            if let Some((server, patience)) = overlapping {
                settle(|| server.stats(), patience, || warm.play().map(drop))?;
            }
            warm.counted = server.filter(|_| crate::wants_stats()).map(|it| (it.stats(), it));
            anyhow::Ok(warm)
        };
        let spawned = thread::Builder::new().name(name.into()).spawn(move || {
            let mut warm = Vec::new();
            for () in turn {
                let played = catch_unwind(AssertUnwindSafe(|| {
                    while warm.len() < copies {
                        warm.push(warm_up()?);
                    }
                    play_best(&mut warm, unit)
                }));
                let _ = answer.send(played.unwrap_or_else(|panic| {
                    let text = panic.downcast_ref::<String>().map(String::as_str);
                    let text = text.or(panic.downcast_ref::<&str>().copied());
                    Err(anyhow!("it panicked: {}", text.unwrap_or("no message")))
                }));
            }
            if let Some((before, server)) = warm.pop().and_then(|warm| warm.counted) {
                eprintln!(
                    "\n{name}, once warm: {before:?}\n{name}, at the end: {:?}",
                    server.stats()
                );
            }
            drop((warm, answer));
        });
        let stuck =
            seat.is_stuck.load(Relaxed).then(|| anyhow!("it is stuck in an earlier scenario"));
        Self {
            name,
            seat: Arc::clone(seat),
            turns,
            answers,
            patience: budget.patience * if seat.is_peer { 1 } else { 6 },
            rounds: Vec::new(),
            spent: Duration::ZERO,
            error: spawned.err().map(Into::into).or(stuck),
        }
    }

    fn take_turn(&mut self) {
        if self.error.is_some() {
            return;
        }
        let _ = self.turns.send(());
        match self.answers.recv_timeout(self.patience) {
            Ok(Ok((samples, time))) => {
                self.rounds.push(samples);
                self.spent += time;
            }
            Ok(Err(error)) => self.error = Some(error),
            Err(_) => {
                self.seat.is_stuck.store(true, Relaxed);
                self.error = Some(anyhow!("a round did not end within {:?}", self.patience));
            }
        }
    }

    fn finish(self, scenario: &Scenario) -> Cell {
        drop(self.turns);
        if !self.seat.is_stuck.load(Relaxed) {
            // The thread hangs up once it has cleaned up, which should not disturb the next scenario.
            let _ = self.answers.recv_timeout(self.patience);
        }
        let outcome = match self.error {
            None => Outcome::Measured(Figure::of(scenario.unit, &self.rounds)),
            Some(error) if error.is::<Skip>() => Outcome::Skipped(error.to_string()),
            Some(error) => Outcome::Failed(format!("{error:#}").chars().take(1000).collect()),
        };
        Cell { contender: self.name.into(), outcome }
    }
}

/// Plays a round of each copy, and gives the best.
fn play_best(copies: &mut [Warm], unit: Unit) -> Result<(Vec<f64>, Duration)> {
    let rounds = copies.iter_mut().map(Warm::play_in_full).collect::<Result<Vec<_>>>()?;
    let cost = |(samples, _): &(Vec<f64>, _)| {
        let median = Figure::of(unit, slice::from_ref(samples)).median;
        if unit.more_is_better() { -median } else { median }
    };
    Ok(rounds.into_iter().min_by(|a, b| cost(a).total_cmp(&cost(b))).expect("there is a copy"))
}

/// A trial that has warmed up.
struct Warm {
    trial: Trial,
    next: Round,
    /// What a round should take, and the largest size that it may grow to.
    target: Duration,
    most: usize,
    /// Its server and that one's counters after the warm-up, if they are to be printed.
    counted: Option<(ServerStats, Device)>,
}

impl Warm {
    fn up(trial: Trial, pace: Pace, target: Duration) -> Result<Self> {
        let next = Round { seed: 0, size: 1 };
        let mut warm = Self { trial, next, target, most: 1, counted: None };
        let Pace::Growing(size, most) = pace else { return Ok(warm) };
        (warm.next.size, warm.most) = (size, most);
        // The first round pays for what is done once, so its time says little.
        if warm.play()?.1 > target * 16 {
            return Ok(warm);
        }
        // One slow round may be a chain being built, so it takes two to stop the growth.
        let mut long_rounds = 0;
        while long_rounds < 2 && warm.next.size < most {
            let (_, time) = warm.play()?;
            long_rounds += usize::from(!warm.grow(time));
        }
        Ok(warm)
    }

    /// Sizes the next round, after one that took this long. Returns whether it grew by much.
    fn grow(&mut self, time: Duration) -> bool {
        let (factor, old) = (self.target.div_duration_f64(time).clamp(1.0, 8.0), self.next.size);
        self.next.size = ((old as f64 * factor) as usize).min(self.most);
        factor >= 1.5 && self.next.size > old
    }

    /// Plays a round that counts. If a disturbance has ended the growth early, that goes on first, or
    /// the figure would be mostly a round's start and end.
    fn play_in_full(&mut self) -> Result<(Vec<f64>, Duration)> {
        loop {
            let (samples, time) = self.play()?;
            if time >= self.target / 4 || self.next.size >= self.most {
                return Ok((samples, time));
            }
            self.grow(time);
        }
    }

    fn play(&mut self) -> Result<(Vec<f64>, Duration)> {
        self.next.seed += 1;
        let start = Instant::now();
        let samples = (self.trial)(self.next)?;
        let is_sound = !samples.is_empty() && samples.iter().all(|x| x.is_finite() && *x >= 0.0);
        ensure!(is_sound, "the round gave no usable sample");
        Ok((samples, start.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::contenders::{Entrant, skip};
    use crate::goal::Goal;

    const LONG: Duration = Duration::from_secs(3600);
    const BUDGET: Budget = Budget { round: LONG, rounds: 3, limit: LONG, patience: LONG };

    fn seats(names: &[&'static str]) -> Vec<Arc<Seat>> {
        let info = streamfence::DeviceInfo::new("none", 0, "none");
        let entrant = |name| Entrant { name, backend: None, open: |_| skip("unused") };
        names.iter().map(|name| Arc::new(Seat::new(&info, entrant(name), true, true))).collect()
    }

    #[test]
    fn contenders_take_turns_and_their_warm_up_is_not_counted() {
        static TURNS: Mutex<String> = Mutex::new(String::new());
        let scenario = Scenario::new("", Unit::Count, |seat| {
            let name = seat.entrant.name;
            Ok(move |round: Round| {
                TURNS.lock().unwrap().push_str(if round.size == 64 { name } else { "." });
                Ok(vec![round.size as f64])
            })
        });
        let cells = measure(&scenario.pace(Pace::Growing(1, 64)), &seats(&["a", "b"]), BUDGET);
        assert_eq!(*TURNS.lock().unwrap(), "...a...babab");
        let expected = Figure { median: 64.0, p99: 64.0, spread: Some(0.0), samples: 3 };
        assert!(cells.iter().all(|cell| cell.outcome == Outcome::Measured(expected)));
    }

    #[test]
    fn a_round_that_was_left_too_small_grows_before_it_counts() {
        let trial = Box::new(|round: Round| Ok(vec![round.size as f64]));
        let next = Round { seed: 0, size: 1 };
        let mut warm = Warm { trial, next, target: LONG, most: 100, counted: None };
        assert_eq!(warm.play_in_full().unwrap().0, [100.0]);
        (warm.next, warm.target) = (next, Duration::ZERO);
        assert_eq!(warm.play_in_full().unwrap().0, [1.0]);
    }

    #[test]
    fn the_best_copy_counts() {
        for (unit, best) in [(Unit::Seconds, 1.0), (Unit::PerSecond, 3.0)] {
            let figures = Mutex::new(vec![2.0, 1.0, 3.0, 2.0]);
            let scenario = Scenario::new("", unit, move |_| {
                let figure = figures.lock().unwrap().pop().unwrap();
                Ok(move |_| Ok(vec![figure]))
            });
            let scenario = Scenario { copies: 4, ..scenario.pace(Pace::Cold) };
            let outcome = &measure(&scenario, &seats(&["a"]), BUDGET)[0].outcome;
            assert!(matches!(outcome, Outcome::Measured(figure) if figure.median == best));
        }
    }

    #[test]
    fn an_unsteady_scenario_gets_every_round_however_slow() {
        let budget = Budget { round: Duration::ZERO, limit: Duration::ZERO, ..BUDGET };
        let rounds =
            |scenario: Scenario| match measure(&scenario, &seats(&["a"]), budget)[0].outcome {
                Outcome::Measured(figure) => figure.samples,
                _ => 0,
            };
        let slow = || Scenario::new("", Unit::Count, |_| Ok(|_| Ok(vec![1.0]))).pace(Pace::Cold);
        assert_eq!([slow(), slow().unsteady()].map(rounds), [1, 3]);
    }

    #[test]
    fn a_guest_takes_part_only_where_a_goal_names_it() {
        let scenario = Scenario::new("", Unit::Count, |_| Ok(|_| Ok(vec![1.0]))).pace(Pace::Once);
        let scenario = scenario.goals([Goal::NoSlower(GUESTS[1], "a")]);
        let cells = measure(&scenario, &seats(&["a", GUESTS[0], GUESTS[1]]), BUDGET);
        assert!(cells.iter().map(|cell| &cell.contender).eq(["a", GUESTS[1]]));
    }

    #[test]
    fn an_error_a_panic_or_a_skip_stays_in_its_cell() {
        let scenario = Scenario::new("", Unit::Count, |seat| {
            let name = seat.entrant.name;
            Ok(move |round: Round| match (name, round.seed) {
                ("errs", 2) => Err(anyhow!("wrong result")),
                ("panics", 2) => panic!("broken"),
                ("skips", _) => skip("cannot"),
                _ => Ok(vec![1.0]),
            })
        });
        let seats = seats(&["errs", "panics", "skips", "works"]);
        let cells = measure(&scenario.pace(Pace::Cold), &seats, BUDGET);
        assert_eq!(cells[0].outcome, Outcome::Failed("wrong result".into()));
        assert_eq!(cells[1].outcome, Outcome::Failed("it panicked: broken".into()));
        assert_eq!(cells[2].outcome, Outcome::Skipped("cannot".into()));
        assert!(matches!(cells[3].outcome, Outcome::Measured(Figure { samples: 3, .. })));
    }

    #[test]
    fn a_contender_that_hangs_is_left_out_from_then_on() {
        let scenario = Scenario::new("", Unit::Count, |_| {
            Ok(|_| {
                loop {
                    thread::park();
                }
            })
        });
        let (seats, budget) = (seats(&["hangs"]), Budget { patience: Duration::ZERO, ..BUDGET });
        for cause in ["a round did not end within 0ns", "it is stuck in an earlier scenario"] {
            assert_eq!(
                measure(&scenario, &seats, budget)[0].outcome,
                Outcome::Failed(cause.into())
            );
        }
    }
}
