//! The allocator and the transfers, in a table of their own.

mod driver;
mod server;
mod trace;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use streamfence::Device;

use crate::scenarios::median;

const MIB: usize = 1 << 20;
/// The buffers that are alive at once among mixed sizes.
const LIVE: usize = 64;

#[derive(Clone, Copy)]
enum Host {
    Pinned,
    Pageable,
}

#[derive(Clone, Copy)]
enum Row {
    OneSize,
    MixedSizes,
    Upload(Host),
    Download(Host),
}

/// Each with the least speed that it should have, as a multiple of the driver's.
const ROWS: [(&str, Row, f64); 6] = [
    ("memory: allocate and free 1 MiB", Row::OneSize, 10.0),
    ("memory: allocate and free mixed sizes", Row::MixedSizes, 5.0),
    ("transfer: pinned upload", Row::Upload(Host::Pinned), 0.95),
    ("transfer: pinned download", Row::Download(Host::Pinned), 0.95),
    ("transfer: upload from a slice", Row::Upload(Host::Pageable), 3.0),
    ("transfer: read into a slice", Row::Download(Host::Pageable), 2.0),
];
const TRACE: &str = "memory: reserved on a transformer's trace, 8 streams";

/// A stream, with a device buffer and host memory of both kinds, all of one size.
trait Contender {
    /// Allocates each size in turn, and frees each buffer after `live` more allocations.
    fn churn(&mut self, sizes: &[usize], live: usize) -> Result<()>;
    fn host(&mut self, host: Host) -> &mut [u8];
    /// These two return when the bytes have arrived.
    fn upload(&mut self, from: Host) -> Result<()>;
    fn download(&mut self, to: Host) -> Result<()>;
}

pub fn names() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|(name, ..)| *name).chain([TRACE])
}

pub fn run(device: &Device, wanted: impl Fn(&str) -> bool, quick: bool) -> Result<()> {
    if !names().any(&wanted) {
        return Ok(());
    }
    let bytes = if quick { 16 * MIB } else { 256 * MIB };
    let mut contenders: Vec<Box<dyn Contender>> =
        vec![Box::new(server::Server::new(device, bytes)?)];
    if device.info().backend == "cuda" {
        contenders.push(Box::new(driver::Driver::new(device.info().index, bytes)?));
    }
    println!(
        "\n| transfers of {} MiB | streamfence | driver | against the driver | goal |",
        bytes / MIB
    );
    println!("|---|---|---|---|---|");
    for (name, row, goal) in ROWS.into_iter().filter(|(name, ..)| wanted(name)) {
        let (warm_up, rounds) = if quick { (0, 1) } else { (2, 9) };
        let mut samples = vec![Vec::new(); contenders.len()];
        for seed in 0..warm_up + rounds {
            for (contender, samples) in contenders.iter_mut().zip(&mut samples) {
                let seconds = measure(row, &mut **contender, seed, quick).context(name)?;
                samples.extend((seed >= warm_up).then_some(seconds));
            }
        }
        let figures: Vec<_> = samples.iter_mut().map(|samples| show(row, bytes, samples)).collect();
        match &figures[..] {
            [(ours, our_cell), (theirs, their_cell)] => {
                let (ratio, verdict) = (theirs / ours, verdict(theirs / ours >= goal));
                println!(
                    "| {name} | {our_cell} | {their_cell} | {ratio:.2}x | {goal}x: {verdict} |"
                );
            }
            _ => println!("| {name} | {} | | | |", figures[0].1),
        }
    }
    drop(contenders);
    if wanted(TRACE) {
        let (reserved, peak) = trace::run(device.info(), if quick { 2 } else { 24 })?;
        let ratio = reserved.saturating_sub(64 * MIB) as f64 / peak as f64;
        let cell = format!("{} MiB for a peak of {}: {ratio:.2}x", reserved / MIB, peak / MIB);
        let verdict = verdict(ratio <= 1.25);
        println!("| {TRACE} | {cell} | | | at most 1.25x, beyond 64 MiB: {verdict} |");
    }
    Ok(())
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

/// The median, and its cell in the table.
fn show(row: Row, bytes: usize, samples: &mut [f64]) -> (f64, String) {
    let seconds = median(samples);
    let spread = 50.0 * (samples[samples.len() - 1] - samples[0]) / seconds;
    let value = match row {
        Row::OneSize | Row::MixedSizes => format!("{:.0} ns", seconds * 1e9),
        Row::Upload(_) | Row::Download(_) => format!("{:.1} GB/s", bytes as f64 / seconds / 1e9),
    };
    (seconds, if samples.len() > 1 { format!("{value} ±{spread:.0}%") } else { value })
}

/// The seconds for one operation.
fn measure(row: Row, contender: &mut dyn Contender, seed: u64, quick: bool) -> Result<f64> {
    let (count, random) = (if quick { 1_000 } else { 30_000 }, &mut fastrand::Rng::with_seed(seed));
    let (sizes, live) = match row {
        Row::OneSize => (vec![MIB; count], 0),
        // From 256 bytes to 16 MiB, with each power of two as likely as the next.
        Row::MixedSizes => {
            ((0..count).map(|_| (8.0 + 16.0 * random.f64()).exp2() as _).collect(), LIVE)
        }
        Row::Upload(host) => return Ok(round_trip(contender, host, random)?[0].as_secs_f64()),
        Row::Download(host) => return Ok(round_trip(contender, host, random)?[1].as_secs_f64()),
    };
    let start = Instant::now();
    contender.churn(&sizes, live)?;
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

/// Times an upload and a download, and checks a new stamp in each page of what comes back.
fn round_trip(
    contender: &mut dyn Contender,
    host: Host,
    random: &mut fastrand::Rng,
) -> Result<[Duration; 2]> {
    const PAGE: usize = 4096;
    let first = random.u64(..) ^ host as u64;
    let stamp = |page: usize| first.wrapping_add(page as u64).to_ne_bytes();
    for (index, page) in contender.host(host).chunks_mut(PAGE).enumerate() {
        page[..8].copy_from_slice(&stamp(index));
    }
    let start = Instant::now();
    contender.upload(host)?;
    let up = start.elapsed();
    contender.host(host).chunks_mut(PAGE).for_each(|page| page[..8].fill(0));
    let start = Instant::now();
    contender.download(host)?;
    let down = start.elapsed();
    let mut pages = contender.host(host).chunks(PAGE).enumerate();
    ensure!(pages.all(|(index, page)| page[..8] == stamp(index)), "wrong bytes came back");
    Ok([up, down])
}

/// The loop of [`Contender::churn`], for a buffer that frees itself when dropped.
fn churn<B>(
    sizes: &[usize],
    live: usize,
    mut allocate: impl FnMut(usize) -> Result<B>,
) -> Result<()> {
    if live == 0 {
        return sizes
            .iter()
            .try_for_each(|size| allocate(*size).map(|b| _ = std::hint::black_box(&b)));
    }
    let mut buffers: Vec<Option<B>> = (0..live).map(|_| None).collect();
    for (size, slot) in sizes.iter().zip((0..live).cycle()) {
        buffers[slot] = Some(allocate(*size)?);
    }
    Ok(())
}
