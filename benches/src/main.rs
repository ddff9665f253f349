//! Measures streamfence against the driver, in one run, and prints a Markdown table.

mod cache;
mod driver;
mod memory;
mod scenarios;
mod server;
mod tracing;
mod workload;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use streamfence::Config;

use scenarios::{Goal, Round, Scenario, median};
use workload::Contender;

/// Measures launches through streamfence and, on CUDA, through the driver.
#[derive(Parser)]
struct Options {
    /// The device to measure.
    #[arg(long, default_value = "auto")]
    device: String,
    /// Do a small part of the work. That checks the results, but the figures mean little.
    #[arg(long)]
    quick: bool,
    /// Run only the scenarios whose names contain one of these.
    filters: Vec<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let wanted = |name: &str| {
        options.filters.is_empty() || options.filters.iter().any(|text| name.contains(text))
    };
    let scenarios: Vec<_> =
        scenarios::ALL.iter().filter(|scenario| wanted(scenario.name)).collect();
    let traces = tracing::NAMES.into_iter().any(wanted);
    let any = traces || !scenarios.is_empty() || wanted(cache::NAME) || memory::names().any(wanted);
    ensure!(any, "no scenario's name contains any of {:?}", options.filters);

    let device = streamfence::open(&options.device)?;
    let info = device.info();
    let unbatched = streamfence::open_with(&info.spec(), Config::default().batching(false))?;
    let mut contenders = vec![
        server::contender("streamfence", &device)?,
        server::contender("batching off", &unbatched)?,
    ];
    if info.backend == "cuda" {
        contenders.push(driver::contender(info)?);
    }

    println!("{info} {}\n", info.driver);
    let names: Vec<_> = contenders.iter().map(|contender| contender.name).collect();
    println!("| | {} | against the driver | goal |", names.join(" | "));
    println!("|---|{}---|---|", "---|".repeat(names.len()));
    for scenario in scenarios {
        let figures = measure(scenario, &mut contenders, options.quick)?;
        let cells: Vec<_> = figures.iter().map(|figure| show(scenario.goal, figure)).collect();
        let verdict = judge(scenario.goal, figures[0].median, figures.get(2).map(|f| f.median));
        println!("| {} | {} | {verdict} |", scenario.name, cells.join(" | "));
    }
    memory::run(&device, wanted, options.quick)?;
    if traces {
        tracing::run(&info.spec(), options.quick, wanted)?;
    }
    if wanted(cache::NAME) {
        cache::run(&info.spec(), options.quick)?;
    }
    Ok(())
}

struct Figure {
    median: f64,
    /// Half the range of the rounds, as a share of the median.
    spread: Option<f64>,
}

/// The contenders take turns, so that a drift in the machine's speed falls on all alike.
fn measure(scenario: &Scenario, contenders: &mut [Contender], quick: bool) -> Result<Vec<Figure>> {
    let (warm_up, rounds) = match scenario.goal {
        _ if quick => (0, 1),
        Goal::Cpu(_) => (0, 1),
        _ => (1, 9),
    };
    let mut samples = vec![Vec::new(); contenders.len()];
    for seed in 0..warm_up + rounds {
        for (contender, samples) in contenders.iter_mut().zip(&mut samples) {
            let round =
                Round { lanes: &mut contender.lanes, seed, shrink: if quick { 32 } else { 1 } };
            let sample = (scenario.run)(round)
                .with_context(|| format!("{}, {}", scenario.name, contender.name))?;
            samples.extend((seed >= warm_up).then_some(sample));
        }
    }
    let figure = |mut samples: Vec<f64>| {
        let median = median(&mut samples);
        let spread = (samples[samples.len() - 1] - samples[0]) / 2.0 / median;
        Figure { median, spread: (samples.len() > 1).then_some(spread) }
    };
    Ok(samples.into_iter().map(figure).collect())
}

fn show(goal: Goal, Figure { median, spread }: &Figure) -> String {
    let value = match goal {
        Goal::Rate(_) => format!("{:.0} k/s", median / 1e3),
        Goal::CostLower(_) => format!("{:.0} ns", median * 1e9),
        Goal::TimeWithin(_) => format!("{:.1} µs", median * 1e6),
        Goal::Cpu(_) => format!("{:.2}%", median * 100.0),
    };
    spread.map_or(value.clone(), |spread| format!("{value} ±{:.0}%", spread * 100.0))
}

/// The last two cells of a row.
fn judge(goal: Goal, ours: f64, driver: Option<f64>) -> String {
    let (ratio, goal, met) = match (goal, driver.map(|driver| ours / driver)) {
        (Goal::Cpu(most), _) => (String::new(), format!("at most {}%", most * 100.0), ours <= most),
        (_, None) => return " | ".into(),
        (Goal::Rate(least), Some(r)) => (format!("{r:.2}x"), format!("{least}x"), r >= least),
        (Goal::CostLower(least), Some(r)) => {
            (format!("{:.1}x lower", 1.0 / r), format!("{least}x lower"), 1.0 / r >= least)
        }
        (Goal::TimeWithin(most), Some(r)) => {
            (format!("{r:.2}x its time"), format!("at most {most}x"), r <= most)
        }
    };
    format!("{ratio} | {goal}: {}", if met { "met" } else { "MISSED" })
}
