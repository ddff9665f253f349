//! The statistics of a contender's samples.

use serde::{Deserialize, Serialize};

use super::Unit;

/// What a contender's rounds gave.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figure {
    /// The median of all samples.
    pub median: f64,
    /// The sample that 99% are at least as good as. Of fewer than 100, that is the worst.
    pub p99: f64,
    /// Half the range of the rounds' medians, as a share of the median. From five rounds on, the
    /// best and the worst are left out. One round has no spread.
    pub spread: Option<f64>,
    /// The number of samples.
    pub samples: usize,
}

impl Figure {
    /// There is a round, and each has a sample.
    pub(crate) fn of(unit: Unit, rounds: &[Vec<f64>]) -> Self {
        let all = sorted(rounds.concat());
        let (median, tail) = (median(&all), all.len() / 100);
        let p99 = all[if unit.more_is_better() { tail } else { all.len() - 1 - tail }];
        let each =
            sorted(rounds.iter().map(|round| self::median(&sorted(round.clone()))).collect());
        let trim = usize::from(each.len() >= 5);
        let half_range = (each[each.len() - 1 - trim] - each[trim]) / 2.0;
        let spread = if median > 0.0 { half_range / median } else { 0.0 };
        Self { median, p99, spread: (each.len() > 1).then_some(spread), samples: all.len() }
    }

    /// The spread in words, or nothing.
    pub fn show_spread(&self) -> String {
        self.spread.map_or_else(String::new, |spread| format!("±{:.0}%", spread * 100.0))
    }
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}

fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_p99_is_on_the_bad_side() {
        let rounds = [(1..=200).map(f64::from).collect()];
        let time = Figure { median: 100.5, p99: 198.0, spread: None, samples: 200 };
        assert_eq!(Figure::of(Unit::Seconds, &rounds), time);
        assert_eq!(Figure::of(Unit::PerSecond, &rounds), Figure { p99: 3.0, ..time });
    }

    #[test]
    fn one_disturbed_round_does_not_widen_the_spread() {
        let rounds = [9.0, 10.0, 1000.0, 11.0, 8.0].map(|sample| vec![sample]);
        assert_eq!(Figure::of(Unit::Seconds, &rounds).spread, Some(0.1));
    }
}
