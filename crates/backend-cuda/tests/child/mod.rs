//! A driver starts once in a process, so a test of how it starts or dies needs a process to itself.

use std::process::Command;

const MARK: &str = "STREAMFENCE_TEST_CHILD";
/// Seconds after which a child counts as hung.
const WATCHDOG: u32 = 120;

/// Runs the calling test again in a process that `prepare` sets up, and `body` only there.
/// What `prepare` returns lives until the child has ended.
pub fn isolated<T>(prepare: impl FnOnce(&mut Command) -> T, body: impl FnOnce()) {
    if std::env::var_os(MARK).is_some() {
        // SAFETY: this only sets a timer.
        unsafe { libc::alarm(WATCHDOG) };
        return body();
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(std::thread::current().name().unwrap()).env(MARK, "1");
    let _kept = prepare(command.args(["--exact", "--include-ignored", "--nocapture"]));
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
}

/// Whether `check` holds in a fork of this process.
#[allow(dead_code, reason = "not every test file forks")]
pub fn holds_after_fork(check: impl FnOnce() -> bool) -> bool {
    let mut status = -1;
    // SAFETY: the child runs only `check`, under a timer, and leaves without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(10);
            let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check));
            libc::_exit(i32::from(!held.unwrap_or(false)));
        }
        libc::waitpid(child, &mut status, 0);
    }
    status == 0
}
