//! Randomised, exhaustive and long-running checks of streamfence. `docs/reliability.md` says what
//! each one shows, and `.ci/long` runs their long forms.

mod faults;
// It builds in files of other crates, whose own tests belong to those.
#[cfg(not(test))]
mod fuzz;
mod heap;
mod model;
mod rig;
mod soak;
mod tour;

use std::process::ExitCode;

use clap::Parser;
// Where the fuzzer's borrowed files look for them.
#[cfg(not(test))]
use streamfence::{Error, ErrorKind, backend};

#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    check: Check,
    #[arg(long, global = true, default_value = "auto")]
    device: String,
    /// Decides all that is random, except the system's own timing.
    #[arg(long, global = true, default_value_t = 1)]
    seed: u64,
}

#[derive(clap::Subcommand)]
enum Check {
    /// Compares random programs with a sequential interpreter.
    Model(model::Options),
    /// Works from many threads for a long time, and watches for growth.
    Soak(soak::Options),
    /// Uses every feature once, and checks the results.
    Tour,
    /// Makes each back-end call of the tour fail or panic in turn.
    Faults(faults::Options),
    /// Gives damaged and oversized input to every parser.
    #[cfg(not(test))]
    Fuzz(fuzz::Options),
}

fn main() -> ExitCode {
    let Arguments { check, device, seed } = Arguments::parse();
    let outcome = match check {
        Check::Model(options) => model::run(&device, seed, &options),
        Check::Soak(options) => soak::run(&device, seed, &options),
        Check::Tour => tour::run(&device),
        Check::Faults(options) => faults::run(&device, seed, &options),
        #[cfg(not(test))]
        Check::Fuzz(options) => fuzz::run(seed, &options),
    };
    outcome
        .inspect_err(|error| eprintln!("FAILED: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
