//! What must stay flat during a soak.

use std::fs;

use anyhow::ensure;
use streamfence_conformance::Object;

use crate::heap;
use crate::rig::Rig;

const MIB: usize = 1 << 20;

struct Gauge {
    name: &'static str,
    /// Gives nothing where the system does not say.
    read: fn(&Rig) -> Option<usize>,
    /// Pools and caches fill towards their bounds at their own pace, which is no leak.
    slack: usize,
}

const GAUGES: [Gauge; 7] = [
    Gauge { name: "heap KiB", read: |_| Some(heap::live_bytes() >> 10), slack: 2 << 10 },
    Gauge { name: "resident KiB", read: |_| status("VmRSS:"), slack: 32 << 10 },
    Gauge { name: "threads", read: |_| status("Threads:"), slack: 24 },
    Gauge {
        name: "open files",
        read: |_| Some(fs::read_dir("/proc/self/fd").ok()?.count()),
        slack: 2,
    },
    Gauge {
        name: "native objects",
        read: |rig| Some(Object::ALL.iter().map(|kind| rig.probe.live(*kind)).sum()),
        slack: 200,
    },
    Gauge { name: "device MiB", read: |rig| Some(rig.device.memory().reserved / MIB), slack: 4 },
    Gauge {
        name: "pinned MiB",
        read: |rig| Some(rig.device.memory().pinned_reserved / MIB),
        slack: 4,
    },
];

fn status(field: &str) -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
}

/// Each gauge's readings so far.
#[derive(Default)]
pub struct Readings([Vec<usize>; GAUGES.len()]);

impl Readings {
    pub fn take(&mut self, rig: &Rig) {
        for (gauge, readings) in GAUGES.iter().zip(&mut self.0) {
            readings.extend((gauge.read)(rig));
        }
    }

    /// Prints them, and fails if one has risen.
    pub fn check(&self) -> anyhow::Result<()> {
        let mut risen = Vec::new();
        for (gauge, readings) in GAUGES.iter().zip(&self.0) {
            println!("  {:>14}: {readings:?}", gauge.name);
            risen.extend(has_risen(readings, gauge.slack).then_some(gauge.name));
        }
        ensure!(risen.is_empty(), "these did not stay flat: {risen:?}");
        Ok(())
    }
}

/// Whether the last three readings are all well above the highest of the first half. A leak never
/// comes back down, as helper threads do.
fn has_risen(readings: &[usize], slack: usize) -> bool {
    let (early, late) =
        (readings[..readings.len() / 2].iter().max(), readings.iter().rev().take(3).min());
    early.zip(late).is_some_and(|(early, late)| *late > early + slack)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rise_counts_and_a_warm_up_or_a_spike_does_not() {
        assert!(has_risen(&[10, 20, 30, 40, 50, 60, 70, 80, 90, 100], 20));
        assert!(!has_risen(&[10, 50, 90, 99, 100, 100, 100, 100, 100, 100], 20));
        assert!(!has_risen(&[10, 10, 10, 10, 10, 10, 10, 10, 90, 10], 20));
    }
}
