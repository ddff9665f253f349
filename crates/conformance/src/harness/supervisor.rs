//! The process that the user started. It never opens a device.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{iter, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::worker::Verdict;
use super::{Scenario, WORKER, child};
use crate::suite;

/// The time that a worker gets to explain a hang, after its own watchdog has fired.
const GRACE: Duration = Duration::from_secs(20);

pub(super) fn run(args: Vec<OsString>) -> ExitCode {
    // libtest has both spellings, and libtest-mimic only the older.
    let args =
        args.into_iter().map(|arg| if arg == "--no-capture" { "--nocapture".into() } else { arg });
    let mut args = Arguments::from_iter(iter::once("conformance".into()).chain(args));
    // One test's gate kernel would hold up another's module load.
    args.test_threads = Some(1);

    let scratch = match tempfile::Builder::new().prefix("streamfence-conformance-").tempdir() {
        Ok(scratch) => scratch,
        Err(error) => {
            eprintln!("error: the suite needs a temporary folder: {error}");
            return ExitCode::FAILURE;
        }
    };
    let supervisor =
        Supervisor { scratch: scratch.path().into(), worker: None, shows_output: args.nocapture };
    let supervisor = Arc::new(Mutex::new(supervisor));
    let trials = suite::all().map(|scenario| {
        let supervisor = Arc::clone(&supervisor);
        Trial::ignorable_test(scenario.name(), move || supervisor.lock()?.run(scenario))
    });
    libtest_mimic::run(&args, trials.collect()).exit_code()
}

struct Supervisor {
    scratch: PathBuf,
    /// Kept between tests, since starting a GPU's driver takes up to a second.
    worker: Option<Worker>,
    shows_output: bool,
}

impl Supervisor {
    fn run(&mut self, scenario: &Scenario) -> Result<Completion, Failed> {
        let kept = if scenario.alone { None } else { self.worker.take() };
        let mut worker = kept.map_or_else(|| Worker::start(&self.scratch), Ok)?;
        let completion = worker.run(scenario, self.shows_output)?;
        if !scenario.alone {
            self.worker = Some(worker);
        }
        Ok(completion)
    }
}

struct Worker {
    process: Child,
    /// Its standard output and error, by the line.
    output: Receiver<String>,
}

impl Worker {
    fn start(scratch: &Path) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let mut command = child(WORKER, scratch)?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer);
        let process = command.spawn()?;
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            (BufReader::new(reader).split(b'\n').map_while(Result::ok))
                .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self { process, output })
    }

    fn run(&mut self, scenario: &Scenario, shows_output: bool) -> Result<Completion, Failed> {
        if let Some(input) = &mut self.process.stdin {
            // If the worker has died, its output below says more than this error would.
            let _ = writeln!(input, "{}", scenario.name());
        }
        let deadline = Instant::now() + scenario.time_limit() + GRACE;
        let mut log = Vec::new();
        loop {
            match self.output.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match Verdict::parse(&line) {
                    Some(Verdict::Passed) => return Ok(Completion::Completed),
                    Some(Verdict::Skipped(why)) => return Ok(Completion::ignored_with(why)),
                    Some(Verdict::Failed) => break,
                    None if shows_output => eprintln!("{line}"),
                    None => log.push(line),
                },
                Err(RecvTimeoutError::Timeout) => {
                    log.push("the worker process stopped answering, and was killed".into());
                    break;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    log.push(format!("the worker process died: {}", self.process.wait()?));
                    break;
                }
            }
        }
        Err(log.join("\n").trim().into())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // These fail only if it has already gone.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
