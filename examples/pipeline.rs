//! Copies overlap compute: while one piece of an array is processed, the next goes up and the last
//! comes down. There is no fence between the three streams, since slices order their own uses.

use std::time::{Duration, Instant};

use streamfence::{Kernel, LaunchConfig, Result, Stream, StreamOptions};

const SOURCE: &str = r#"
extern "C" __global__ void scramble(unsigned* data, unsigned n, unsigned rounds) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned x = data[i];
    for (unsigned round = 0; round < rounds; round++) x = x * 1664525 + 1013904223;
    data[i] = x;
}"#;

const PIECE: usize = 1 << 18;
const PIECES: usize = 32;

/// Runs the three stages on these streams, which may all be the same one.
fn run([up, compute, down]: [&Stream; 3], scramble: &Kernel, rounds: u32) -> Result<Duration> {
    let input: Vec<u32> = (0..(PIECE * PIECES) as u32).collect();
    let data = up.alloc::<u32>(input.len())?;

    let start = Instant::now();
    let mut downloads = Vec::new();
    for (index, host) in input.chunks(PIECE).enumerate() {
        let mut piece = data.slice(index * PIECE..(index + 1) * PIECE)?;
        up.write(&mut piece, host)?;
        let args = (&mut piece, PIECE as u32, rounds);
        // SAFETY: the arguments match the kernel, which stays within the piece.
        unsafe { compute.launch(scramble, LaunchConfig::linear(PIECE), args)? };
        downloads.push(down.download(&piece)?);
    }
    let output: Vec<_> =
        downloads.into_iter().map(|piece| piece.wait_sync()).collect::<Result<_>>()?;
    let elapsed = start.elapsed();

    // Any number of rounds is one multiplication and one addition.
    let round = |x: u32| x.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
    let [at_0, at_1] = [0, 1].map(|x| (0..rounds).fold(x, |x, _| round(x)));
    let expected = input.iter().map(|x| x.wrapping_mul(at_1.wrapping_sub(at_0)).wrapping_add(at_0));
    assert!(output.into_iter().flatten().eq(expected));
    Ok(elapsed)
}

fn main() -> Result<()> {
    let device = streamfence::open("auto")?;
    let scramble = device.compile(SOURCE)?.kernel("scramble")?;
    let stream = |label| device.stream_with(StreamOptions::default().label(label));
    let (up, compute, down) = (&stream("up")?, &stream("compute")?, &stream("down")?);
    // Enough that a piece's kernel takes about as long as its copies.
    let rounds = if device.info().backend == "cpu" { 4 } else { 50_000 };

    // The first run allocates and pins memory, which the others reuse.
    run([up, compute, down], &scramble, rounds)?;
    let serial = run([compute; 3], &scramble, rounds)?;
    let overlapped = run([up, compute, down], &scramble, rounds)?;
    println!("right on {}: {serial:.1?} on one stream, {overlapped:.1?} on three", device.info());
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
