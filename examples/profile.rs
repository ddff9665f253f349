//! Times a kernel, and traces two streams into a file for <https://ui.perfetto.dev>.

use streamfence::{BoxError, LaunchConfig, StreamOptions};

const SOURCE: &str = r#"
extern "C" __global__ void square(float* x, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}"#;
const LEN: usize = 1 << 20;

fn main() -> Result<(), BoxError> {
    let default = || std::env::temp_dir().join("streamfence-trace.json");
    let path = std::env::args_os().nth(1).map_or_else(default, Into::into);
    let device = streamfence::open("auto")?;
    let square = device.compile(SOURCE)?.kernel("square")?;
    let labelled = |label| device.stream_with(StreamOptions::default().label(label));
    let (copy, compute) = (labelled("copy")?, labelled("compute")?);

    let tracer = device.trace()?;
    let mut results = Vec::new();
    for batch in 1..=4 {
        let _range = compute.range(&format!("batch {batch}"));
        let mut x = copy.upload(&vec![batch as f32; LEN])?;
        // SAFETY: the arguments match the kernel, which stays within `LEN` elements.
        let time = compute.time(|stream| unsafe {
            stream.launch(&square, LaunchConfig::linear(LEN), (&mut x, LEN as u32))
        })?;
        results.push((batch, time, copy.download(&x)?));
    }
    for (batch, time, squares) in results {
        assert_eq!(squares.wait_sync()?[LEN - 1], (batch * batch) as f32);
        println!("batch {batch}: the kernel took {:?}", time.wait_sync()?);
    }
    tracer.finish().save(&path)?;
    println!("the trace is in {}", path.display());
    Ok(())
}
