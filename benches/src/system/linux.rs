//! A thread's cores, sleeps and system calls, on Linux.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;
use std::{fs, io, mem, thread};

use anyhow::{Result, ensure};

use crate::contenders::skip;

fn checked(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Keeps this thread, and those that it starts from now on, to two of its cores.
pub fn confine_to_two_cores() -> Result<()> {
    // SAFETY: zeros are an empty set, and the calls and the indices stay within a set's size.
    unsafe {
        let (mut all, mut two) = mem::zeroed::<(libc::cpu_set_t, libc::cpu_set_t)>();
        checked(libc::sched_getaffinity(0, size_of_val(&all), &mut all))?;
        let cores: Vec<_> =
            (0..8 * size_of_val(&all)).filter(|&core| libc::CPU_ISSET(core, &all)).collect();
        let Some((&first, others)) = cores.split_first().filter(|_| cores.len() > 1) else {
            return skip("it needs two cores");
        };
        // Two threads of one physical core would slow each other whatever they ran.
        let siblings = |core| {
            fs::read(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings")).ok()
        };
        let apart = others.iter().find(|&&core| siblings(core) != siblings(first));
        libc::CPU_SET(first, &mut two);
        libc::CPU_SET(*apart.unwrap_or(&others[0]), &mut two);
        Ok(checked(libc::sched_setaffinity(0, size_of_val(&two), &two))?)
    }
}

/// How often this thread has given up its core to wait: its voluntary context switches.
pub fn sleeps() -> Result<u64> {
    // SAFETY: zeros are a `rusage`, which the call fills.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        checked(libc::getrusage(libc::RUSAGE_THREAD, &mut usage))?;
        Ok(usage.ru_nvcsw as u64)
    }
}

/// An exact count of one thread's system calls.
///
/// A seccomp filter shows each call to a second thread, which counts it and lets it go on. That
/// makes the calls slow, for the rest of the thread's life and in any thread that it starts.
pub struct SystemCalls(Arc<Watch>);

struct Watch {
    /// The filter's descriptor. Announcing it may take no system call, since nobody would answer.
    listener: AtomicI32,
    count: AtomicU64,
}

const NOT_YET: i32 = -2;

impl SystemCalls {
    /// Starts to count the calls of this thread.
    pub fn watch() -> Result<Self> {
        // Before 5.5, a call that has been shown cannot go on.
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let version = release.split('.').take(2).map(|part| part.parse().unwrap_or(0));
        if version.lt([5, 5]) {
            return skip("counting system calls needs Linux 5.5");
        }
        let watch = Arc::new(Watch { listener: NOT_YET.into(), count: 0.into() });
        // SAFETY: it takes no arguments.
        let (shared, watched) = (Arc::clone(&watch), unsafe { libc::syscall(libc::SYS_gettid) });
        // Running before the filter is, since starting takes locks that a watched call may hold.
        let (started, has_started) = std::sync::mpsc::channel();
        thread::Builder::new().spawn(move || {
            let _ = started.send(());
            shared.answer(watched as u32);
        })?;
        has_started.recv()?;

        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let mut show = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
        let program = libc::sock_fprog { len: 1, filter: &mut show };
        // SAFETY: the program is valid during the call, and both calls affect only this thread.
        let listener = unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
            let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
        };
        watch.listener.store(listener as i32, SeqCst);
        if listener < 0 {
            return skip("this system does not let a process watch its own system calls");
        }
        let calls = Self(watch);
        let before = calls.count();
        thread::yield_now();
        ensure!(calls.count() > before, "a system call went uncounted");
        Ok(calls)
    }

    pub fn count(&self) -> u64 {
        self.0.count.load(SeqCst)
    }
}

impl Watch {
    /// Returns when the last thread under the filter has ended.
    fn answer(&self, watched: u32) {
        let listener = loop {
            match self.listener.load(SeqCst) {
                NOT_YET => thread::sleep(Duration::from_micros(100)),
                ..0 => return,
                // SAFETY: the descriptor is new, and nothing else closes it.
                listener => break unsafe { OwnedFd::from_raw_fd(listener) },
            }
        };
        let fd = listener.as_raw_fd();
        loop {
            let mut ready = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            // SAFETY: each call gets the structure that it expects, and zeros are a valid request.
            unsafe {
                libc::poll(&mut ready, 1, -1);
                if ready.revents & libc::POLLHUP != 0 {
                    return;
                }
                let mut call: libc::seccomp_notif = mem::zeroed();
                if ready.revents & libc::POLLIN != 0
                    && libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) == 0
                {
                    self.count.fetch_add(u64::from(call.pid == watched), SeqCst);
                    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                    let go_on = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                    libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &go_on);
                }
            }
        }
    }
}
