//! Loading a cached module, against compiling it.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use anyhow::{Result, ensure};
use streamfence::{CompileOptions, Config, Device, Kernel, LaunchConfig};
use tempfile::TempDir;

use crate::goal::{Goal, Other};
use crate::report::Unit;
use crate::scenario::{Pace, Scenario};
use crate::seat::Seat;

const DISK: &str = "cached module: load from disk";
const COMPILING: &str = "compiling it";
const SOURCE: &str = include_str!("layer.cu");
const SIDE: usize = 32;

pub fn all() -> Vec<Scenario> {
    let shared = Mutex::default();
    let disk = Scenario::new(DISK, Unit::Seconds, move |seat| {
        let (filled, config) = Filled::get(&shared, seat)?;
        let spec = seat.info.spec();
        Ok(move |_| {
            let device = streamfence::open_with(&spec, config.clone())?;
            let time = time(&device, filled.build)?;
            ensure!(device.cache_stats().disk_hits == 1, "the cache missed");
            Ok(vec![time])
        })
    });
    // The turns before this one have started the compiler, which is no part of the baseline.
    let disk = disk.baseline(COMPILING, |seat| {
        let folder = tempfile::tempdir()?;
        let device = streamfence::open_with(&seat.info.spec(), config(seat, &folder)?)?;
        Ok(move |_| {
            let _keep = &folder;
            Ok(vec![time(&device, new_build())?])
        })
    });
    let shared = Mutex::default();
    let memory = Scenario::new("cached module: load from memory", Unit::Seconds, move |seat| {
        let (filled, config) = Filled::get(&shared, seat)?;
        let device = streamfence::open_with(&seat.info.spec(), config)?;
        time(&device, filled.build)?;
        Ok(move |_| {
            let before = device.cache_stats().memory_hits;
            let time = time(&device, filled.build)?;
            ensure!(device.cache_stats().memory_hits == before + 1, "the cache missed");
            Ok(vec![time])
        })
    });
    vec![
        disk.pace(Pace::Cold).goals([Goal::speed(10.0, COMPILING)]),
        memory.pace(Pace::Cold).goals([Goal::speed(10.0, Other::in_row(DISK, COMPILING))]),
    ]
}

/// A cache folder that holds one build. The contenders share it, since compiling is slow.
struct Filled {
    folder: TempDir,
    build: u64,
}

impl Filled {
    fn get(shared: &Mutex<Weak<Self>>, seat: &Seat) -> Result<(Arc<Self>, Config)> {
        let mut shared = shared.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(filled) = shared.upgrade() {
            return config(seat, &filled.folder).map(|config| (filled, config));
        }
        let filled = Arc::new(Self { folder: tempfile::tempdir()?, build: new_build() });
        let config = config(seat, &filled.folder)?;
        time(&streamfence::open_with(&seat.info.spec(), config.clone())?, filled.build)?;
        *shared = Arc::downgrade(&filled);
        Ok((filled, config))
    }
}

fn config(seat: &Seat, folder: &TempDir) -> Result<Config> {
    Ok(seat.config()?.cache_dir(folder.path().join("cache")))
}

/// NVRTC, comgr and the driver have caches of their own, which outlive this process.
fn new_build() -> u64 {
    let now = std::time::SystemTime::UNIX_EPOCH.elapsed();
    now.map_or_else(|_| fastrand::u64(..), |now| now.as_micros() as u64)
}

/// The seconds from source to kernel. The kernel is then checked.
fn time(device: &Device, build: u64) -> Result<f64> {
    // Small enough that every sum is exact in an `f32`.
    let salt = (build % 1_000_003) as u32;
    let source = format!("__device__ int build_{build};\n{SOURCE}");
    let options = CompileOptions::default().name("layer.cu").define("SALT", salt);
    let start = Instant::now();
    let product = device.compile_with(&source, &options)?.kernel("product_16")?;
    let seconds = start.elapsed().as_secs_f64();
    check(&product, salt)?;
    Ok(seconds)
}

fn check(product: &Kernel, salt: u32) -> Result<()> {
    let stream = product.device().stream()?;
    let matrix: Vec<_> = (0..SIDE * SIDE).map(|i| (i % 7) as f32).collect();
    let (input, mut output) = (stream.upload(&matrix)?, stream.zeros::<f32>(matrix.len())?);
    let config = LaunchConfig::new([SIDE as u32 / 16, SIDE as u32 / 16, 1], [16, 16, 1]);
    // SAFETY: the arguments match, and the grid covers the matrices exactly.
    unsafe { stream.launch(product, config, (&input, &input, &mut output, SIDE as u32))? };
    let expected = (0..matrix.len()).map(|i| {
        let terms = (0..SIDE).map(|k| matrix[i / SIDE * SIDE + k] * matrix[k * SIDE + i % SIDE]);
        terms.sum::<f32>() + salt as f32
    });
    ensure!(expected.eq(stream.download(&output)?.wait_sync()?), "the product is wrong");
    Ok(())
}
