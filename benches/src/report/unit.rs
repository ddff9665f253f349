//! Units, and how figures are written.

use serde::{Deserialize, Serialize};

use super::Figure;

/// What a row's figures count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    /// Time.
    Seconds,
    /// Operations a second.
    PerSecond,
    /// Bytes a second.
    BytesPerSecond,
    /// The share of one core that is used up.
    CoreUsed,
    /// The share of its speed that something keeps.
    SpeedKept,
    /// Things that should not happen.
    Count,
    /// A multiple of what is needed.
    Ratio,
}

impl Unit {
    /// Whether a higher figure is the better one.
    pub fn more_is_better(self) -> bool {
        matches!(self, Self::PerSecond | Self::BytesPerSecond | Self::SpeedKept)
    }

    /// Whether figures are times or rates, so that one can be some times faster than another.
    pub fn is_speed(self) -> bool {
        matches!(self, Self::Seconds | Self::PerSecond | Self::BytesPerSecond)
    }

    /// How many times better one figure is than another.
    pub fn speed(self, one: &Figure, other: &Figure) -> f64 {
        if self.more_is_better() { one.median / other.median } else { other.median / one.median }
    }

    /// A figure to three digits, with its unit.
    pub fn show(self, value: f64) -> String {
        let scales: &[(f64, &str)] = match self {
            Self::Seconds => &[(1e-9, " ns"), (1e-6, " µs"), (1e-3, " ms"), (1.0, " s")],
            Self::PerSecond => &[(1.0, "/s"), (1e3, " k/s"), (1e6, " M/s")],
            Self::BytesPerSecond => &[(1e6, " MB/s"), (1e9, " GB/s")],
            Self::CoreUsed | Self::SpeedKept => &[(0.01, "%")],
            Self::Count => &[(1.0, "")],
            Self::Ratio => &[(1.0, "x")],
        };
        let fitting = scales.iter().rfind(|(scale, _)| value >= scale * 0.9995);
        let (scale, suffix) = fitting.unwrap_or(&scales[0]);
        match value / scale {
            0.0 => format!("0{suffix}"),
            value if !(1e-4..1e6).contains(&value) => format!("{value:.2e}{suffix}"),
            value => {
                let decimals = (2.0 - (value * 1.0005).log10().floor()).max(0.0) as usize;
                format!("{value:.decimals$}{suffix}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_get_three_digits_and_a_fitting_prefix() {
        assert_eq!(Unit::Seconds.show(9.14e-6), "9.14 µs");
        assert_eq!(Unit::Seconds.show(999.9e-6), "1.00 ms");
        assert_eq!(Unit::PerSecond.show(735_200.0), "735 k/s");
        assert_eq!(Unit::CoreUsed.show(0.002), "0.200%");
        assert_eq!(Unit::Count.show(0.0), "0");
        assert_eq!(Unit::Count.show(0.00025), "0.000250");
        assert_eq!(Unit::Ratio.show(1e300), "1.00e300x");
    }
}
