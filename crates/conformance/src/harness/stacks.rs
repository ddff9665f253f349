//! Call stacks for a failure's message, so that a hang can be understood from one run.

use std::backtrace::Backtrace;

/// One line for each frame, without the standard library's and our own.
pub(super) fn brief(backtrace: &Backtrace) -> String {
    const HARNESS: &str = "streamfence_conformance::harness";
    const NOISE: [&str; 5] = ["std::", "core::", "alloc::", "__rust", "unknown>"];
    let text = backtrace.to_string();
    let mut lines = text.lines().map(str::trim).peekable();
    let mut frames = Vec::new();
    while let Some(line) = lines.next() {
        let function = line.split_once(": ").map_or(line, |(_, function)| function);
        let place = lines.next_if(|line| line.starts_with("at ")).unwrap_or_default();
        let name = function.trim_start_matches('<');
        if name.starts_with(HARNESS) || place.contains("conformance/src/harness/") {
            // What lies outside a scenario is only the program's start.
            if frames.iter().any(|frame: &String| frame.contains("suite")) {
                break;
            }
        } else if !place.starts_with("at /rustc/") && !NOISE.iter().any(|n| name.starts_with(n)) {
            frames.push(format!("    {function} {place}\n"));
        }
    }
    frames.concat()
}

/// Prints every other thread's stack. Only for a process that is about to end.
#[cfg(target_os = "linux")]
pub(super) fn print_all() {
    use std::collections::BTreeMap;
    use std::sync::{OnceLock, mpsc};
    use std::time::Duration;

    static REPLIES: OnceLock<mpsc::Sender<Backtrace>> = OnceLock::new();
    extern "C" fn reply(_: libc::c_int) {
        if let Some(replies) = REPLIES.get() {
            let _ = replies.send(Backtrace::force_capture());
        }
    }

    let (sender, replies) = mpsc::channel();
    let (Ok(()), Ok(tasks)) = (REPLIES.set(sender), std::fs::read_dir("/proc/self/task")) else {
        return;
    };
    // SAFETY: the handler has the right signature. It allocates, so it may deadlock a thread that
    // it interrupts; the test has hung already, and the supervisor kills us if we hang too.
    let own_id = unsafe {
        libc::signal(libc::SIGUSR2, reply as *const () as libc::sighandler_t);
        libc::gettid()
    };
    let mut captured = Vec::new();
    for task in tasks.flatten().take(100) {
        let id = task.file_name().to_string_lossy().parse().unwrap_or(own_id);
        if id != own_id {
            let name = std::fs::read_to_string(task.path().join("comm")).unwrap_or_default();
            // SAFETY: this signals a thread of our own process, which has a handler for it.
            unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), id, libc::SIGUSR2) };
            captured.push((name, replies.recv_timeout(Duration::from_millis(500))));
        }
    }
    let mut threads = BTreeMap::<_, Vec<_>>::new();
    for (name, stack) in &captured {
        let stack = stack.as_ref().map_or_else(|_| "    (no answer)\n".into(), brief);
        threads.entry(stack).or_default().push(name.trim());
    }
    for (stack, names) in threads {
        eprint!("threads {names:?}:\n{stack}");
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn print_all() {
    eprintln!("other threads' stacks are available only on Linux");
}
