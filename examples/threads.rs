//! Eight threads launch small kernels on a stream each, and add their results to one shared buffer.

use std::thread;
use std::time::Instant;

use streamfence::{Buffer, Kernel, LaunchConfig, Result};

const SOURCE: &str = r#"
extern "C" __global__ void step(unsigned* x, unsigned k) { *x = *x * 31 + k; }
extern "C" __global__ void accumulate(unsigned* total, const unsigned* x) { *total += *x; }
"#;

const THREADS: u32 = 8;
const STEPS: u32 = 10_000;
const ONE_THREAD: LaunchConfig = LaunchConfig::new([1, 1, 1], [1, 1, 1]);

fn work(seed: u32, step: &Kernel, accumulate: &Kernel, total: &Buffer<u32>) -> Result<()> {
    let stream = step.device().stream()?;
    let mut x = stream.upload(&[seed])?;
    for k in 0..STEPS {
        // SAFETY: one thread updates the one element of `x`.
        unsafe { stream.launch(step, ONE_THREAD, (&mut x, k))? };
    }
    // All the streams write `total`, so the server makes them take turns.
    // SAFETY: one thread reads the one element of `x`, and updates that of `total`.
    unsafe { stream.launch(accumulate, ONE_THREAD, (total.read_write(), &x)) }
    // The stream and `x` are dropped here, and their work goes on.
}

fn main() -> Result<()> {
    let device = streamfence::open("auto")?;
    let module = device.compile(SOURCE)?;
    let (step, accumulate) = (&module.kernel("step")?, &module.kernel("accumulate")?);
    let stream = device.stream()?;
    let total = &stream.zeros::<u32>(1)?;

    let start = Instant::now();
    thread::scope(|scope| {
        let spawn = |seed| scope.spawn(move || work(seed, step, accumulate, total));
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))
    })?;
    let result = stream.download(total)?.wait_sync()?;
    let elapsed = start.elapsed();

    let on_host = |seed| (0..STEPS).fold(seed, |x: u32, k| x.wrapping_mul(31).wrapping_add(k));
    assert_eq!(result, [(0..THREADS).map(on_host).fold(0, u32::wrapping_add)]);
    let stats = device.stats();
    println!(
        "{} launches are right after {elapsed:.1?} on {}; {} of them went in {} batches",
        stats.launches,
        device.info(),
        stats.batched_launches,
        stats.batches
    );
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
