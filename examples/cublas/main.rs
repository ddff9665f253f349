//! Calls cuBLAS in stream order: between kernels, across streams and in a graph. Then it compares
//! `native_keyed`, `native_batched`, `native` and direct calls. Without CUDA, the same calls run a host
//! function on the CPU.

mod blas;

use std::slice;
use std::time::{Duration, Instant};

use streamfence::{BoxError, Buffer, Kernel, LaunchConfig, NativeCall, Result, Stream};

const SOURCE: &str = r#"
extern "C" __global__ void wrap(float* x, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] = (float)((int)x[i] % 7);
}"#;
const N: usize = 32;
const MEASURED_CALLS: u32 = 2000;

type Matrix = Buffer<f32>;

fn multiply_on_host(a: &[f32], b: &[f32], c: &mut [f32]) {
    for (index, c) in c.iter_mut().enumerate() {
        *c = (0..N).map(|k| a[index / N * N + k] * b[k * N + index % N]).sum();
    }
}

/// # Safety
///
/// The call declares two matrices to read, and a third, apart from them, to write.
unsafe fn multiply_within(call: &mut NativeCall<'_>) -> Result<(), BoxError> {
    let [a, b, c] = [0, 1, 2].map(|index| call.buffers()[index].as_ptr::<f32>());
    // SAFETY: the caller's promise. A stream's state is used and dropped with its context current,
    // and before the stream is destroyed. With no stream, the addresses are the host's.
    unsafe {
        match call.stream() {
            Some(stream) => call.state(|| blas::Handle::new(stream))?.multiply(N, [a, b, c])?,
            None => {
                let [a, b] = [a, b].map(|matrix| slice::from_raw_parts(matrix, N * N));
                multiply_on_host(a, b, slice::from_raw_parts_mut(c, N * N));
            }
        }
    }
    Ok(())
}

/// Queues `a b`, in the batch of the work around it.
fn multiply(stream: &Stream, a: &Matrix, b: &Matrix) -> Result<Matrix> {
    assert_eq!([a.len(), b.len()], [N * N; 2]);
    let c = stream.alloc(N * N)?;
    // SAFETY: the matrices have the size that the product uses, and it does what is declared. The
    // closure only queues it, and making the handle touches no matrix.
    unsafe { stream.native_batched((a, b, c.overwrite()), |call| multiply_within(call))? };
    Ok(c)
}

/// The same, but cuBLAS is not called again for a batch that it has seen. The size is the key.
fn multiply_with_key(stream: &Stream, a: &Matrix, b: &Matrix) -> Result<Matrix> {
    assert_eq!([a.len(), b.len()], [N * N; 2]);
    let c = stream.alloc(N * N)?;
    // SAFETY: as above, and the product depends only on the size and the matrices.
    unsafe { stream.native_keyed(N, (a, b, c.overwrite()), |call| multiply_within(call))? };
    Ok(c)
}

/// The same with one plain native call, which computes it `times` over.
fn multiply_plainly(stream: &Stream, a: &Matrix, b: &Matrix, times: u32) -> Result<Matrix> {
    assert_eq!([a.len(), b.len()], [N * N; 2]);
    let c = stream.alloc(N * N)?;
    // SAFETY: the matrices have the size that the product uses, and it does what is declared.
    unsafe {
        stream.native((a, b, c.overwrite()), move |call| {
            (0..times).try_for_each(|_| multiply_within(call))
        })?;
    }
    Ok(c)
}

/// `x = x w mod 7`, which keeps the values small enough for exact sums.
fn layer(stream: &Stream, wrap: &Kernel, x: &mut Matrix, w: &Matrix) -> Result<()> {
    let mut y = multiply(stream, x, w)?;
    // SAFETY: the arguments match the kernel, which stays within the matrix.
    unsafe { stream.launch(wrap, LaunchConfig::linear(N * N), (&mut y, (N * N) as u32))? };
    stream.copy(x, &y)
}

/// Microseconds for each product, until `work` returns and until the stream is done, with the last
/// product. It is the best of several runs, since work is batched once it is seen to repeat.
fn measure(
    stream: &Stream,
    calls: u32,
    work: impl Fn() -> Result<Matrix>,
) -> Result<([f64; 2], Vec<f32>)> {
    let (mut best, mut last) = ([Duration::MAX; 2], Vec::new());
    for _ in 0..6 {
        let start = Instant::now();
        let mut product = work()?;
        best[0] = best[0].min(start.elapsed());
        stream.synchronize()?;
        best[1] = best[1].min(start.elapsed());
        last = stream.download(&product)?.wait_sync()?;
        // The next product may get this memory.
        stream.fill(&mut product, -1.0)?;
    }
    Ok((best.map(|time| time.as_secs_f64() * 1e6 / f64::from(calls)), last))
}

fn main() -> Result<()> {
    let mut device = streamfence::open("auto")?;
    if !["cuda", "cpu"].contains(&device.info().backend.as_str()) {
        device = streamfence::open("cpu")?;
    }
    let is_cuda = device.info().backend == "cuda";
    let wrap = device.compile(SOURCE)?.kernel("wrap")?;
    let streams = [device.stream()?, device.stream()?];

    let digits = |seed: usize| (0..N * N).map(|i| (i * i * seed % 1009 % 7) as f32).collect();
    let (mut expected, host_w): (Vec<f32>, Vec<f32>) = (digits(31), digits(57));
    let (mut x, w) = (streams[0].upload(&expected)?, streams[0].upload(&host_w)?);

    // Each stream gets its own cuBLAS handle, and the buffers order the two.
    for stream in streams.iter().cycle().take(6) {
        layer(stream, &wrap, &mut x, &w)?;
    }
    let recording = device.record()?;
    layer(&recording.stream(), &wrap, &mut x, &w)?;
    let graph = recording.finish()?;
    for stream in streams.iter().cycle().take(4) {
        graph.launch(stream)?;
    }

    for _ in 0..10 {
        multiply_on_host(&expected.clone(), &host_w, &mut expected);
        expected.iter_mut().for_each(|value| *value %= 7.0);
    }
    assert!(expected.iter().any(|&value| value != 0.0));
    assert_eq!(streams[0].download(&x)?.wait_sync()?, expected);
    let library = if is_cuda { "cuBLAS" } else { "a host function" };
    println!("10 products through {library}, 4 in a graph, are right on {}", device.info());

    let (stream, calls) = (&streams[0], if is_cuda { MEASURED_CALLS } else { 10 });
    let each = |one: &dyn Fn() -> Result<Matrix>| {
        measure(stream, calls, || (1..calls).try_for_each(|_| one().map(drop)).and_then(|()| one()))
    };
    let ways = [
        (
            "called directly in a loop",
            measure(stream, calls, || multiply_plainly(stream, &x, &w, calls))?,
        ),
        ("one `native` each", each(&|| multiply_plainly(stream, &x, &w, 1))?),
        ("one `native_batched` each", each(&|| multiply(stream, &x, &w))?),
        ("one `native_keyed` each", each(&|| multiply_with_key(stream, &x, &w))?),
    ];
    multiply_on_host(&expected.clone(), &host_w, &mut expected);
    println!("µs for each product of {N} x {N}, over {calls}:");
    for (way, ([caller, all], product)) in ways {
        assert_eq!(product, expected, "{way}");
        println!("  {way:<26}{all:8.2}, of which the caller spends {caller:.2}");
    }
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
