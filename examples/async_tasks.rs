//! A hundred tokio tasks share one stream and one executor thread, and none of them ever blocks it.

use streamfence::{Config, ErrorKind, Kernel, LaunchConfig, Result, Stream};

const SOURCE: &str = r#"
extern "C" __global__ void square(unsigned* x, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}"#;

const TASKS: u32 = 100;
const LEN: u32 = 1000;

/// Makes a call on a `no_wait` stream, and awaits room whenever the queue is full.
async fn submit<T>(
    stream: &Stream,
    bytes: usize,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::QueueFull => stream.room(bytes).await?,
            result => return result,
        }
    }
}

async fn request(stream: Stream, square: Kernel, first: u32) -> Result<()> {
    let input: Vec<u32> = (first..first + LEN).collect();
    let mut x = submit(&stream, size_of_val(&*input), || stream.upload(&input)).await?;
    let config = LaunchConfig::linear(input.len());
    // SAFETY: the arguments match the kernel, which stays within LEN elements.
    submit(&stream, 0, || unsafe { stream.launch(&square, config, (&mut x, LEN)) }).await?;
    let output = submit(&stream, 0, || stream.download(&x)).await?.await?;

    assert!(output.into_iter().eq(input.iter().map(|x| x * x)));
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    // A short queue, so that the tasks do meet its bound.
    let device = streamfence::open_with("auto", Config::default().queue_commands(16))?;
    let square = device.compile(SOURCE)?.kernel("square")?;
    let stream = device.stream()?.no_wait();

    let spawn = |first| tokio::spawn(request(stream.clone(), square.clone(), first));
    for task in (0..TASKS).map(spawn).collect::<Vec<_>>() {
        task.await.expect("no panic")?;
    }
    println!("{TASKS} tasks got the right answers on {}", device.info());
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
