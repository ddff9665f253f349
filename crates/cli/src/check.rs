//! `streamfence check`.

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use streamfence::ComputeBackend;

/// Set in the suite's worker processes, which start with this same command line.
const CHECKING: &str = "STREAMFENCE_CHECKING";

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this, such as `fences::`
    filter: Option<String>,
    /// A device such as cuda:0 or cpu; `auto` is STREAMFENCE_DEVICE, else the first GPU, else the CPU
    #[arg(long, default_value = "auto")]
    device: String,
    /// Print the names of the tests, and run none
    #[arg(long)]
    list: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let filter = options.filter.as_deref().unwrap_or_default();
    if env::var_os(CHECKING).is_none() {
        // SAFETY: no other thread has been started yet.
        unsafe { env::set_var(CHECKING, "1") };
        let names: Vec<_> =
            streamfence_conformance::names().filter(|n| n.contains(filter)).collect();
        ensure!(!names.is_empty(), "no test's name contains {filter:?}; --list prints the names");
        if options.list {
            writeln!(io::stdout(), "{}", names.join("\n"))?;
            return Ok(ExitCode::SUCCESS);
        }
        // A missing device is one error, and not one for each test.
        writeln!(io::stdout(), "Checking {}", streamfence::backend(&options.device)?.info())?;
    }
    let spec = options.device.clone();
    Ok(streamfence_conformance::main_with_args(["--", filter], move || streamfence::backend(&spec)))
}
