//! `streamfence devices`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};
use streamfence::DeviceInfo;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (mut devices, mut missing) = (Vec::new(), Vec::new());
    for (backend, found) in [
        ("cuda", streamfence::cuda::devices()),
        ("hip", streamfence::hip::devices()),
        ("cpu", streamfence::cpu::devices()),
    ] {
        match found {
            Ok(found) if found.is_empty() => missing.push((backend, NO_DEVICE.to_owned())),
            Ok(found) => devices.extend(found),
            Err(reason) => missing.push((backend, reason.to_string())),
        }
    }
    let mut out = io::stdout();
    if options.json {
        let devices: Vec<_> = devices.iter().map(as_json).collect();
        let missing: Vec<_> = missing
            .iter()
            .map(|(name, reason)| json!({ "backend": name, "reason": reason }))
            .collect();
        writeln!(out, "{:#}", json!({ "version": 1, "devices": devices, "unavailable": missing }))?;
        return Ok(());
    }
    for info in &devices {
        let gib = info.total_memory as f64 / f64::from(1 << 30);
        let driver = if info.driver.is_empty() { "" } else { ", driver " };
        writeln!(out, "{:<8}{}", info.spec(), info.name)?;
        let DeviceInfo { architecture, processors, driver: version, .. } = info;
        writeln!(
            out,
            "        {architecture}, {processors} processors, {gib:.1} GiB{driver}{version}"
        )?;
    }
    for (backend, reason) in missing {
        writeln!(out, "{backend:<8}unavailable\n        {}", reason.replace('\n', "\n        "))?;
    }
    Ok(())
}

const NO_DEVICE: &str = "the driver sees no device; check that one is installed, and that \
                         CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES does not hide it";

fn as_json(info: &DeviceInfo) -> Value {
    let DeviceInfo { limits, capabilities, .. } = info;
    json!({
        "device": info.spec(),
        "backend": info.backend,
        "index": info.index,
        "name": info.name,
        "architecture": info.architecture,
        "driver": info.driver,
        "total_memory": info.total_memory,
        "processors": info.processors,
        "warp_size": info.warp_size,
        "threads_per_block": limits.threads_per_block,
        "shared_bytes": limits.shared_bytes,
        "batching": capabilities.batching,
        "graphs": capabilities.graphs,
        "timing": capabilities.timing,
    })
}
