//! The process that runs scenarios: a name comes in on each line, and a verdict goes out.

use std::backtrace::Backtrace;
use std::process::{self, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, panic, thread};

use super::{Errand, Stop, stacks, watchdog};
use crate::instrumented::ON_PURPOSE;
use crate::suite;
use crate::support::Context;

/// Sets a verdict apart from whatever the test and the driver print.
const MARK: &str = "streamfence-conformance verdict: ";

pub(super) enum Verdict<'a> {
    Passed,
    Skipped(&'a str),
    Failed,
}

impl<'a> Verdict<'a> {
    pub(super) fn parse(line: &'a str) -> Option<Self> {
        Some(match line.strip_prefix(MARK)? {
            "passed" => Self::Passed,
            other => other.strip_prefix("skipped ").map_or(Self::Failed, Self::Skipped),
        })
    }

    fn send(self) {
        match self {
            Self::Passed => println!("\n{MARK}passed"),
            Self::Skipped(reason) => println!("\n{MARK}skipped {}", reason.replace('\n', " ")),
            Self::Failed => println!("\n{MARK}failed"),
        }
    }
}

pub(super) fn run(context: &'static Context) -> ExitCode {
    // A panic on any thread fails the test at once, also one that the server would have caught.
    panic::set_hook(Box::new(|panic| {
        if !panic.payload_as_str().is_some_and(|text| text.contains(ON_PURPOSE)) {
            eprintln!("thread `{}` {panic}", thread::current().name().unwrap_or("unnamed"));
            eprint!("{}", stacks::brief(&Backtrace::force_capture()));
            fail(context);
        }
    }));
    for name in io::stdin().lines().map_while(Result::ok) {
        let scenario = suite::all().find(|scenario| scenario.name() == name);
        let scenario = scenario.unwrap_or_else(|| panic!("no test is named {name}"));
        let _watchdog = start_watchdog(context, scenario.time_limit());
        let outcome = (scenario.run)(context);
        if matches!(outcome, Err(Stop::Failed)) {
            fail(context);
        }
        context.settle();
        match outcome {
            Err(Stop::Skipped(reason)) => Verdict::Skipped(&reason).send(),
            _ => Verdict::Passed.send(),
        }
    }
    ExitCode::SUCCESS
}

pub(super) fn run_errand(context: &'static Context, errand: Errand) -> ExitCode {
    // Left running, because the exit itself is under test.
    std::mem::forget(start_watchdog(context, watchdog()));
    errand(context).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Fails the test unless the result is dropped in time.
fn start_watchdog(context: &'static Context, limit: Duration) -> mpsc::Sender<()> {
    let (alive, ended) = mpsc::channel();
    thread::spawn(move || {
        if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            eprintln!("the test hung: it was still running after {limit:?}");
            stacks::print_all();
            fail(context);
        }
    });
    alive
}

fn fail(context: &Context) -> ! {
    context.print_devices();
    Verdict::Failed.send();
    // SAFETY: ending the process is always sound. Exit handlers could wait for a gate kernel.
    #[cfg(unix)]
    unsafe {
        libc::_exit(1);
    }
    #[cfg_attr(unix, expect(unreachable_code))]
    process::exit(1)
}
