//! Runs scenarios in worker processes, so that none can spoil the next.

mod stacks;
mod supervisor;
mod worker;

use std::ffi::OsString;
use std::panic::Location;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, io};

use streamfence_core::Error;

use crate::suite;
use crate::support::{Context, Factory};

/// Tells a child process what it is for: [`WORKER`], or the name of an [`Errand`].
const ROLE: &str = "STREAMFENCE_CONFORMANCE_ROLE";
const WORKER: &str = "worker";
/// A folder that lasts for one run, where its processes share compiled images.
const SCRATCH: &str = "STREAMFENCE_CONFORMANCE_SCRATCH";

/// How a scenario ends. A failed assertion ends it too.
pub(crate) type Outcome<T = ()> = Result<T, Stop>;

/// The whole life of a process that a scenario starts.
pub(crate) type Errand = fn(&'static Context) -> Outcome;

#[derive(Debug)]
pub(crate) enum Stop {
    /// The cause has been printed.
    Failed,
    Skipped(String),
}

// The cause is printed at the `?`, in case dropping the test's handles then hangs.
impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        eprintln!("unexpected error at {}: {error:?}", Location::caller());
        Self::Failed
    }
}

impl From<io::Error> for Stop {
    #[track_caller]
    fn from(error: io::Error) -> Self {
        eprintln!("unexpected error at {}: {error}", Location::caller());
        Self::Failed
    }
}

pub(crate) fn skip<T>(reason: impl Into<String>) -> Outcome<T> {
    Err(Stop::Skipped(reason.into()))
}

#[derive(Clone, Copy)]
pub(crate) struct Scenario {
    module: &'static str,
    function: &'static str,
    run: fn(&Context) -> Outcome,
    alone: bool,
    patience: u32,
}

impl Scenario {
    pub(crate) const fn new(
        module: &'static str,
        function: &'static str,
        run: fn(&Context) -> Outcome,
    ) -> Self {
        Self { module, function, run, alone: false, patience: 1 }
    }

    /// Gives it a process to itself.
    pub(crate) const fn alone(self) -> Self {
        Self { alone: true, ..self }
    }

    /// Gives it a longer watchdog.
    pub(crate) const fn slow(self) -> Self {
        Self { patience: 5, ..self }
    }

    pub(crate) fn name(&self) -> String {
        let group = self.module.rsplit("::").next().unwrap_or_default();
        format!("{group}::{}", self.function)
    }

    fn time_limit(&self) -> Duration {
        watchdog().saturating_mul(self.patience)
    }
}

/// Lists a module's scenarios, as `function` or `function.alone().slow()`.
macro_rules! scenarios {
    ($($function:ident $(.$option:ident())*),* $(,)?) => {
        pub(super) const SCENARIOS: &[$crate::harness::Scenario] = &[$(
            $crate::harness::Scenario::new(module_path!(), stringify!($function), $function)
                $(.$option())*
        ),*];
    };
}
pub(crate) use scenarios;

/// How long an ordinary scenario may take.
pub(crate) fn watchdog() -> Duration {
    Duration::from_secs(setting("STREAMFENCE_CONFORMANCE_WATCHDOG", 30).into())
}

pub(crate) fn setting(variable: &str, default: u32) -> u32 {
    let Ok(text) = env::var(variable) else { return default };
    let number = text.trim().parse().ok().filter(|&number| number > 0);
    number.unwrap_or_else(|| panic!("{variable} must be a positive whole number, not {text:?}"))
}

/// This program again, in another role.
pub(crate) fn child(role: &str, scratch: &Path) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(ROLE, role).env(SCRATCH, scratch);
    // A killed process cannot remove its temporary files.
    command.env("TMPDIR", scratch);
    // No scenario may see what an earlier one compiled. Those about the cache name a folder.
    command.env("STREAMFENCE_CACHE_DIR", "off");
    Ok(command)
}

pub(crate) fn run(args: Vec<OsString>, factory: Factory) -> ExitCode {
    let (Ok(role), Some(scratch)) = (env::var(ROLE), env::var_os(SCRATCH)) else {
        return supervisor::run(args);
    };
    let context = Box::leak(Box::new(Context::new(factory, scratch.into())));
    if role == WORKER {
        return worker::run(context);
    }
    let errand = suite::errand(&role).unwrap_or_else(|| panic!("{ROLE} is unknown: {role}"));
    worker::run_errand(context, errand)
}
