//! The time from a program's start to its first result.
//!
//! That includes starting the driver, so each round is a new process: this program again, with a
//! variable that says what to do. Kernel caches are as warm as in any second run of a program.

use std::process::{self, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use streamfence::DeviceInfo;

use crate::contenders::{self, CUBECL, DRIVER, Entrant, OURS, UNBATCHED, skip};
use crate::report::Unit;
use crate::scenario::{Pace, Scenario};
use crate::workload::{Checked, Kernels, steps};

const VARIABLE: &str = "STREAMFENCE_BENCH_FIRST_RESULT";

pub(crate) fn all() -> Vec<Scenario> {
    let scenario = Scenario::new("time to first result, in a new process", Unit::Seconds, |seat| {
        let name = seat.entrant.name;
        if ![OURS, UNBATCHED, DRIVER, CUBECL].contains(&name) {
            return skip("it starts as the driver does");
        }
        seat.contender()?;
        let DeviceInfo { backend, index, architecture, .. } = &seat.info;
        let mut child = Command::new(std::env::current_exe()?);
        child
            .env(VARIABLE, format!("{name},{backend},{index},{architecture}"))
            .stdin(Stdio::null());
        Ok(move |_| {
            let output = child.output().context("cannot start this program again")?;
            let log = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "the process ended with {}: {log}", output.status);
            Ok(vec![String::from_utf8(output.stdout)?.trim().parse()?])
        })
    });
    vec![scenario.pace(Pace::Cold)]
}

/// A program that runs the suite calls this first. In a process that the suite has started, it does
/// what was asked and exits.
pub fn answer_if_child(peers: &[Entrant]) {
    let Ok(request) = std::env::var(VARIABLE) else { return };
    match first_result(&request, peers) {
        Ok(seconds) => println!("{seconds}"),
        Err(error) => {
            eprintln!("{error:#}");
            process::exit(1);
        }
    }
    process::exit(0);
}

fn first_result(request: &str, peers: &[Entrant]) -> Result<f64> {
    let unknown = || format!("{VARIABLE} is for the suite's own use; unset it");
    let fields: Vec<_> = request.splitn(4, ',').collect();
    let [name, backend, index, architecture] = fields.try_into().ok().with_context(unknown)?;
    let entrant = contenders::with_peers(peers).into_iter().find(|entrant| entrant.name == name);
    // Asking for the device's description would start the driver.
    let mut info = DeviceInfo::new(backend, index.parse().with_context(unknown)?, "");
    info.architecture = architecture.into();

    let (start, steps) = (Instant::now(), steps(Kernels::Same, 1, 1));
    let contender = (entrant.with_context(unknown)?.open)(&info)?;
    let mut lane = Checked::new(contender.lane()?);
    lane.launch(steps[0]).and_then(|()| lane.check(&steps))?;
    Ok(start.elapsed().as_secs_f64())
}
