//! What the suite asks of the operating system.

pub mod allocations;
#[cfg(target_os = "linux")]
mod linux;

use std::env::consts::{ARCH, OS};

#[cfg(target_os = "linux")]
pub use self::linux::{SystemCalls, confine_to_two_cores, sleeps};
#[cfg(not(target_os = "linux"))]
pub use self::other::{SystemCalls, confine_to_two_cores, sleeps};
use crate::report::Machine;

pub fn machine() -> Machine {
    let cpu = streamfence::cpu::devices().ok().and_then(|devices| devices.into_iter().next());
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    Machine {
        processor: cpu.map_or(ARCH.into(), |cpu| cpu.name),
        cores: std::thread::available_parallelism().map_or(1, Into::into),
        system: format!("{OS} {release}").trim().into(),
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use anyhow::Result;

    use crate::contenders::skip;

    const REASON: &str = "it needs Linux";

    pub enum SystemCalls {}

    impl SystemCalls {
        pub fn watch() -> Result<Self> {
            skip(REASON)
        }

        pub fn count(&self) -> u64 {
            match *self {}
        }
    }

    pub fn confine_to_two_cores() -> Result<()> {
        skip(REASON)
    }

    pub fn sleeps() -> Result<u64> {
        skip(REASON)
    }
}
