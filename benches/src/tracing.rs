//! What a trace costs while it runs, and after it has ended.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use streamfence::{Buffer, Device, Kernel, LaunchConfig, Stream};

use crate::scenarios::median;

const OFF: &str = "Tracing off, caller's cost per launch";
const ON: &str = "Tracing on, time per 20 µs kernel";
pub const NAMES: [&str; 2] = [OFF, ON];

const KERNEL: Duration = Duration::from_micros(20);
const ON_GOAL: f64 = 1.2;
/// Two runs of the same code differ by about this much.
const OFF_GOAL: f64 = 1.05;
const ROUNDS: usize = 9;
const BURST: u32 = 256;

const SOURCE: &str = r#"
extern "C" __global__ void spin(unsigned* count, long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
    *count += 1;
}"#;

struct Spinner {
    stream: Stream,
    kernel: Kernel,
    count: Buffer<u32>,
    launched: u32,
}

impl Spinner {
    fn open(spec: &str) -> Result<Self> {
        let device = streamfence::open(spec)?;
        let (stream, kernel) = (device.stream()?, device.compile(SOURCE)?.kernel("spin")?);
        Ok(Self { count: stream.zeros(1)?, stream, kernel, launched: 0 })
    }

    fn device(&self) -> &Device {
        self.stream.device()
    }

    fn launch(&mut self, launches: u32, cycles: i64) -> streamfence::Result<()> {
        let config = LaunchConfig::new([1; 3], [1; 3]);
        self.launched += launches;
        // SAFETY: the arguments match, and the kernel touches one number.
        (0..launches).try_for_each(|_| unsafe {
            self.stream.launch(&self.kernel, config, (&mut self.count, cycles))
        })
    }

    fn check(&self) -> Result<()> {
        let ran = self.stream.download(&self.count)?.wait_sync()?[0];
        ensure!(ran == self.launched, "{ran} of {} kernels ran", self.launched);
        Ok(())
    }

    /// The cycles for which the kernel runs as long as [`KERNEL`].
    fn calibrate(&mut self) -> Result<i64> {
        const CYCLES: i64 = 10_000_000;
        let (stream, mut best) = (self.stream.clone(), Duration::MAX);
        for _ in 0..5 {
            best = best.min(stream.time(|_| self.launch(1, CYCLES))?.wait_sync()?);
        }
        Ok((CYCLES as f64 * KERNEL.div_duration_f64(best)) as i64)
    }

    /// The caller's seconds for a launch, in the median burst.
    fn submit_cost(&mut self, bursts: u32) -> Result<f64> {
        let mut costs = Vec::new();
        for _ in 0..bursts {
            let start = Instant::now();
            self.launch(BURST, 0)?;
            costs.push(start.elapsed().as_secs_f64() / f64::from(BURST));
            self.stream.synchronize()?;
        }
        self.check().map(|()| median(&mut costs))
    }

    /// The seconds for a kernel, from the first launch until the last has finished.
    fn kernel_time(&mut self, launches: u32, cycles: i64) -> Result<f64> {
        let start = Instant::now();
        self.launch(launches, cycles)?;
        self.stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / f64::from(launches))
    }

    /// Also checks that the trace has a device time for each kernel.
    fn traced_kernel_time(&mut self, launches: u32, cycles: i64) -> Result<f64> {
        let (tracer, mut json) = (self.device().trace()?, Vec::new());
        let time = self.kernel_time(launches, cycles)?;
        tracer.finish().write_json(&mut json)?;
        let timed = String::from_utf8(json)?.matches(r#""name":"spin","cat":"device""#).count();
        ensure!(timed == launches as usize, "the trace has {timed} of {launches} kernels");
        self.check().map(|()| time)
    }
}

/// Prints a table of the wanted rows.
pub fn run(spec: &str, quick: bool, wanted: impl Fn(&str) -> bool) -> Result<()> {
    let (mut plain, mut traced) = (Spinner::open(spec)?, Spinner::open(spec)?);
    let (bursts, launches) = if quick { (2, 128) } else { (40, 4000) };
    println!("\n| | never traced | traced | ratio | goal |\n|---|---|---|---|---|");
    if wanted(OFF) {
        let times = compare(quick, || {
            traced.traced_kernel_time(BURST, 0)?;
            // Both have just been idle, and the second's trace has ended.
            Ok([plain.submit_cost(bursts)?, traced.submit_cost(bursts)?])
        })?;
        print_row(OFF, times, (1e9, "ns"), OFF_GOAL);
    }
    if wanted(ON) {
        let cycles = plain.calibrate()?;
        let times = compare(quick, || {
            let untraced = plain.kernel_time(launches, cycles)?;
            plain.check()?;
            Ok([untraced, traced.traced_kernel_time(launches, cycles)?])
        })?;
        print_row(ON, times, (1e6, "µs"), ON_GOAL);
    }
    Ok(())
}

/// The medians of rounds in which the two take turns, after one to warm up.
fn compare(quick: bool, mut round: impl FnMut() -> Result<[f64; 2]>) -> Result<[f64; 2]> {
    round()?;
    let rounds =
        (0..if quick { 1 } else { ROUNDS }).map(|_| round()).collect::<Result<Vec<_>>>()?;
    Ok([0, 1].map(|side| median(&mut rounds.iter().map(|round| round[side]).collect::<Vec<_>>())))
}

fn print_row(name: &str, times: [f64; 2], (scale, unit): (f64, &str), goal: f64) {
    let [plain, traced] = times.map(|time| format!("{:.1} {unit}", time * scale));
    let ratio = times[1] / times[0];
    let verdict = if ratio <= goal { "met" } else { "MISSED" };
    println!("| {name} | {plain} | {traced} | {ratio:.2}x | at most {goal}x: {verdict} |");
}
