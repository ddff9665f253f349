//! The `streamfence` command. `docs/command.md` is its manual.

mod check;
mod compare;
mod compile;
mod devices;
mod render;
mod report;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use streamfence_benches::CountingAllocator;
use streamfence_benches::report::replace_file;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Lists, checks and measures the devices that streamfence can use, and compiles kernels for them
#[derive(Parser)]
#[command(name = "streamfence", version)]
enum Command {
    /// List the devices, and say why a back end has none
    Devices(devices::Options),
    /// Run the conformance suite on a device
    Check(check::Options),
    /// Compile CUDA C for a GPU or the CPU; no GPU is needed
    Compile(compile::Options),
    /// Measure streamfence, with and without batching, and on CUDA the driver too
    #[command(after_help = "Examples:
  streamfence bench --quick --html report.html
  streamfence bench --device cuda --json new.json launches burst")]
    Bench {
        #[command(flatten)]
        options: streamfence_benches::Options,
        /// Write a page with charts, after each scenario
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Show what changed, beyond the noise, between two runs of `bench --json`
    Compare(compare::Options),
    /// Show a run of `bench --json` as text, a page, a table or a chart
    Report(report::Options),
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Devices(options) => devices::run(&options)?,
        Command::Check(options) => return check::run(&options),
        Command::Compile(options) => compile::run(&options)?,
        Command::Bench { options, html } => streamfence_benches::run(&options, &[], |report| {
            html.iter().try_for_each(|path| replace_file(path, render::html(report).as_bytes()))
        })?,
        Command::Compare(options) => compare::run(&options)?,
        Command::Report(options) => report::run(&options)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    streamfence_benches::answer_if_child(&[]);
    run(Command::parse()).unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::from(141);
        }
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Fails if writing `output` would destroy `input`.
fn ensure_distinct(input: &std::path::Path, output: &std::path::Path) -> Result<()> {
    let is_same =
        output.canonicalize().is_ok_and(|output| input.canonicalize().ok() == Some(output));
    anyhow::ensure!(!is_same, "{} is an input; choose another output", output.display());
    Ok(())
}
