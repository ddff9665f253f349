//! The settings of a device's server.

use std::num::NonZero;

use crate::{Error, Result};

/// How a device's server behaves. The defaults suit most programs.
///
/// ```
/// # use streamfence_core::Config;
/// let config = Config::default().memory_limit(8 << 30).queue_commands(1024);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) memory_limit: usize,
    pub(crate) batching: bool,
    pub(crate) overlap: bool,
    pub(crate) cache: super::cache_settings::Settings,
    pub(crate) queue_commands: usize,
    pub(crate) queue_bytes: usize,
    pub(crate) threads: usize,
    pub(crate) copy_threads: usize,
    pub(crate) wait_policy: WaitPolicy,
    pub(crate) debug: bool,
}

/// How threads spend a wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitPolicy {
    /// Spin briefly, then sleep. If a stream's waits repeat a length, wake shortly before it and
    /// spin again.
    #[default]
    Adaptive,
    /// Never sleep while work is in flight. A waiter and a server thread may use a core each.
    Spin,
    /// Sleep at once. Every wait pays for waking threads, and no waiter calls the driver.
    Sleep,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            memory_limit: usize::MAX,
            batching: true,
            overlap: is_set("STREAMFENCE_OVERLAP"),
            cache: Default::default(),
            queue_commands: 4096,
            queue_bytes: 64 << 20,
            threads: (cores() / 2).clamp(1, 16),
            copy_threads: (cores() / 2).clamp(1, 8),
            wait_policy: WaitPolicy::default(),
            debug: is_set("STREAMFENCE_DEBUG"),
        }
    }
}

impl Config {
    /// The most device memory that the pool may reserve, in bytes. By default there is no limit.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = bytes;
        self
    }

    /// Whether queued launches, small transfers and batched native calls go out together. On by
    /// default; the results are the same.
    pub fn batching(mut self, on: bool) -> Self {
        self.batching = on;
        self
    }

    /// Whether a small kernel's blocks are scheduled while the one ahead still runs, in batches and
    /// graphs, on a device with [`overlap`](crate::Capabilities::overlap). They wait there, so the
    /// results are the same.
    ///
    /// It is off by default, unless the environment has `STREAMFENCE_OVERLAP=1`.
    pub fn overlap(mut self, on: bool) -> Self {
        self.overlap = on;
        self
    }

    /// The most commands that a stream holds before it has issued them. 4,096 by default.
    pub fn queue_commands(mut self, commands: usize) -> Self {
        self.queue_commands = commands;
        self
    }

    /// The most bytes that a stream keeps staged for unfinished uploads. 64 MiB by default.
    pub fn queue_bytes(mut self, bytes: usize) -> Self {
        self.queue_bytes = bytes;
        self
    }

    /// The most server threads. They start as needed, one for each busy stream. The default is
    /// half of the cores, and at most 16.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// The most threads that stage one large upload. A large download has this many chunks on their
    /// way, and three more. The default is half of the cores, and at most 8.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.copy_threads = threads;
        self
    }

    /// How the server, and threads that wait for its fences, spend a wait. A stream's
    /// [options](crate::StreamOptions) can override it.
    pub fn wait_policy(mut self, policy: WaitPolicy) -> Self {
        self.wait_policy = policy;
        self
    }

    /// Debug mode, which is slow. The device runs one operation at a time, so a fault names its
    /// kernel, and every failure carries the backtrace of the call that submitted the work. Kernels
    /// that wait for each other never finish.
    ///
    /// It is off by default, unless the environment has `STREAMFENCE_DEBUG=1`.
    pub fn debug(mut self, on: bool) -> Self {
        self.debug = on;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("queue_commands", self.queue_commands),
            ("queue_bytes", self.queue_bytes),
            ("threads", self.threads),
            ("copy_threads", self.copy_threads),
        ];
        match counts.iter().find(|(_, count)| *count == 0) {
            Some((name, _)) => Err(Error::invalid(format!("`Config::{name}` must be at least 1"))),
            None => Ok(()),
        }
    }
}

fn is_set(variable: &str) -> bool {
    let value = std::env::var(variable).unwrap_or_default();
    !["", "0", "false", "no", "off"].iter().any(|no| value.trim().eq_ignore_ascii_case(no))
}

pub(crate) fn cores() -> usize {
    if cfg!(streamfence_loom) {
        // Asking the system takes longer than a run of a model.
        return 1;
    }
    std::thread::available_parallelism().map_or(1, NonZero::get)
}
