//! Loading a cached module, against compiling it.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use streamfence::{CompileOptions, Config, Device, Kernel, LaunchConfig};

use crate::scenarios::median;

pub const NAME: &str = "Loading a cached module";

const SOURCE: &str = include_str!("layer.cu");
const GOAL: f64 = 10.0;
const ROUNDS: usize = 9;
/// No round starts after this long.
const BUDGET: Duration = Duration::from_secs(3);
const SIDE: usize = 32;

/// Prints a table of one row.
pub fn run(spec: &str, quick: bool) -> Result<()> {
    let start = Instant::now();
    let folder = tempfile::tempdir()?;
    let open =
        || streamfence::open_with(spec, Config::default().cache_dir(folder.path().join("cache")));
    let compiling = open()?;
    // Starting the compiler is no part of the baseline.
    compiling.compile("extern \"C\" __global__ void nothing() {}")?;

    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..if quick { 1 } else { ROUNDS } {
        // NVRTC, comgr and the driver have caches of their own, which outlive this process.
        let build = SystemTime::now().duration_since(UNIX_EPOCH)?.as_micros();
        let fresh = open()?;
        for (device, samples) in [&compiling, &fresh, &fresh].into_iter().zip(&mut samples) {
            samples.push(time(device, build)?);
        }
        let stats = fresh.cache_stats();
        ensure!((stats.disk_hits, stats.memory_hits) == (1, 1), "the cache missed: {stats:?}");
        if start.elapsed() > BUDGET {
            break;
        }
    }

    let [compile, disk, memory] = samples.map(|mut samples| median(&mut samples));
    let cell = |seconds: f64| format!("{:.2} ms, {:.0}x", seconds * 1e3, compile / seconds);
    let verdict = if compile >= GOAL * disk.max(memory) { "met" } else { "MISSED" };
    println!("\n| | compiling | from disk, in a fresh device | from memory | goal |");
    println!("|---|---|---|---|---|");
    let (compile, disk, memory) = (compile * 1e3, cell(disk), cell(memory));
    println!("| {NAME} | {compile:.0} ms | {disk} | {memory} | {GOAL}x: {verdict} |");
    Ok(())
}

/// The seconds from source to kernel. The kernel is then checked.
fn time(device: &Device, build: u128) -> Result<f64> {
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
