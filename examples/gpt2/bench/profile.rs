//! Where a token's time goes on the device.
//!
//! A timestamp costs about as much as one of these kernels, and a kernel in a loop of its own finds
//! its weights in the cache. So each kind of step is priced by how much faster a whole token is
//! without it.

use std::io::Write;

use anyhow::Result;

use super::plan::{Bound, Plan, Step};
use crate::model::Model;

/// Tokens in one timing.
const REPEATS: u32 = 4;
/// Timings, of which the least counts.
const TRIES: u32 = 5;

pub fn report(model: &Model, plan: &Plan<'_>, out: &mut impl Write) -> Result<()> {
    let (stream, position) = (model.device().stream()?, plan.count / 2);
    let bound = Bound::new(plan, &stream, 0)?;
    let microseconds_without = |name: &str| -> Result<f64> {
        let recording = model.device().record()?;
        let branch = recording.stream();
        (0..REPEATS).try_for_each(|_| bound.launch(&branch, position, |step| step.name != name))?;
        let graph = recording.finish()?;
        graph.upload(&stream)?.wait_sync()?;
        let mut best = f64::INFINITY;
        for _ in 0..TRIES {
            let time = stream.time(|stream| graph.launch(stream).map(drop))?.wait_sync()?;
            best = best.min(time.as_secs_f64() * 1e6 / f64::from(REPEATS));
        }
        Ok(best)
    };

    let whole = microseconds_without("")?;
    let title = format!("at position {position}");
    writeln!(
        out,
        "\n{title:18}{:>10}{:>12}{:>10}{:>14}",
        "launches", "µs", "µs each", "weights, GB/s"
    )?;
    let mut row = |name: &str, steps: Vec<&Step>, time: f64| {
        let (count, bytes) =
            (steps.len(), steps.iter().map(|step| step.matrix_bytes).sum::<usize>());
        let speed = (bytes > 0 && time > 0.0).then(|| format!("{:.0}", bytes as f64 / time / 1e3));
        let (each, speed) = (time / count as f64, speed.unwrap_or_default());
        writeln!(out, "{name:18}{count:>10}{time:>12.1}{each:>10.2}{speed:>14}")
    };
    let mut done = Vec::new();
    for &Step { name, .. } in &plan.steps {
        if !done.contains(&name) {
            done.push(name);
            let steps = plan.steps.iter().filter(|step| step.name == name).collect();
            row(name, steps, whole - microseconds_without(name)?)?;
        }
    }
    Ok(row("whole token", plan.steps.iter().collect(), whole)?)
}
