//! Two processes take turns on one buffer, ordered by each other's fences, and time the hand-over.
//!
//! The program starts itself again as the second process. Handles cross as lines of text.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use streamfence::{BoxError, Buffer, Export, ExportHandle, Fence, Kernel, LaunchConfig, Stream};

type Result<T = ()> = std::result::Result<T, BoxError>;

const SOURCE: &str = r#"
extern "C" __global__ void step(unsigned* x, unsigned k) { *x = *x * 31 + k; }
"#;

const SECOND: &str = "STREAMFENCE_EXAMPLE_SECOND";
const ROUNDS: u32 = 500;
const TIMEOUT: Duration = Duration::from_secs(10);

/// One process's side.
struct Player<R, W> {
    stream: Stream,
    step: Kernel,
    input: R,
    output: W,
    /// A handle goes stale when its export is dropped, so keep them until the other has imported.
    exports: Vec<Export>,
}

impl<R: BufRead, W: Write> Player<R, W> {
    fn new(input: R, output: W) -> Result<Self> {
        let device = streamfence::open("auto")?;
        let step = device.compile(SOURCE)?.kernel("step")?;
        Ok(Self { stream: device.stream()?, step, input, output, exports: Vec::new() })
    }

    fn send(&mut self, export: Export) -> Result {
        self.output.write_all(format!("\n{}\n", export.handle()).as_bytes())?;
        self.exports.push(export);
        Ok(self.output.flush()?)
    }

    /// Skips whatever else the other process prints.
    fn receive(&mut self) -> Result<ExportHandle> {
        let mut lines = (&mut self.input).lines().map_while(io::Result::ok);
        Ok(lines.find_map(|line| line.parse().ok()).ok_or("the other process has ended")?)
    }

    fn wait_for_turn(&mut self) -> Result {
        Ok(Fence::import(&self.receive()?, TIMEOUT)?.wait_async(&self.stream)?)
    }

    /// Queues a turn, which has a kernel if it has a key.
    fn take_turn(&mut self, x: &mut Buffer<u32>, key: Option<u32>) -> Result {
        if let Some(key) = key {
            // SAFETY: one thread updates the one element of `x`.
            unsafe { self.stream.launch(&self.step, LaunchConfig::new([1; 3], [1; 3]), (x, key))? };
        }
        self.send(self.stream.fence().export()?)
    }
}

fn first() -> Result {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(SECOND, "1");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (input, output) = child.stdout.take().zip(child.stdin.take()).ok_or("no pipes")?;
    let mut player = Player::new(BufReader::new(input), output)?;
    let stream = player.stream.clone();

    let handle = player.receive()?;
    let start = Instant::now();
    let mut x = stream.device().import_buffer::<u32>(&handle, TIMEOUT)?;
    println!("on {}, importing a buffer took {:.1?}", stream.device().info(), start.elapsed());
    stream.fill(&mut x, 1)?;

    for with_kernels in [false, true] {
        // All the turns are queued before the first one runs.
        let (signal, gate) = Fence::manual();
        gate.wait_async(&stream)?;
        let start = Instant::now();
        for round in 0..ROUNDS {
            player.take_turn(&mut x, with_kernels.then_some(2 * round))?;
            player.wait_for_turn()?;
        }
        let (queued, start) = (start.elapsed() / (2 * ROUNDS), Instant::now());
        signal.complete();
        stream.synchronize()?;
        println!(
            "{}: {:.1?} for each hand-over, after {queued:.1?} to export, send and import its fence",
            if with_kernels { "with a kernel in each turn" } else { "with fences alone" },
            start.elapsed() / (2 * ROUNDS),
        );
    }

    let expected = (0..2 * ROUNDS).fold(1, |x: u32, key| x.wrapping_mul(31).wrapping_add(key));
    assert_eq!(stream.download(&x)?.wait_sync()?, [expected]);
    drop(player.output);
    io::copy(&mut player.input, &mut io::sink())?;
    assert!(child.wait()?.success());
    println!("{} turns in two processes gave the right result", 2 * ROUNDS);
    Ok(())
}

fn second() -> Result {
    let mut player = Player::new(io::stdin().lock(), io::stdout())?;
    let mut x = player.stream.alloc_shared::<u32>(1)?;
    player.send(x.export()?)?;
    for with_kernels in [false, true] {
        for round in 0..ROUNDS {
            player.wait_for_turn()?;
            player.take_turn(&mut x, with_kernels.then_some(2 * round + 1))?;
        }
    }
    // An exporter should outlive the use of its memory. The first process closes the pipe then.
    io::copy(&mut player.input, &mut io::sink())?;
    Ok(())
}

fn main() -> Result {
    if std::env::var_os(SECOND).is_some() { second() } else { first() }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "sharing between processes needs Linux")]
fn runs() -> Result {
    main()
}
