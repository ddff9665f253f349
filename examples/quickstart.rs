//! Runs one kernel on the first GPU, or on the CPU if there is none.

use streamfence::{ErrorKind, LaunchConfig, Result};

const SOURCE: &str = r#"
extern "C" __global__ void saxpy(float a, const float* x, float* y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"#;

fn main() -> Result<()> {
    let mut device = streamfence::open("auto")?;
    let module = match device.compile(SOURCE) {
        // A GPU's driver can be installed without its compiler.
        Err(error) if error.kind() == ErrorKind::Unavailable && device.info().backend != "cpu" => {
            eprintln!("{error}\nUsing the CPU instead.");
            device = streamfence::open("cpu")?;
            device.compile(SOURCE)?
        }
        module => module?,
    };
    let saxpy = module.kernel("saxpy")?;
    let (compute, copy) = (device.stream()?, device.stream()?);

    let n = 1 << 20;
    let host_x: Vec<f32> = (0..n).map(|i| i as f32).collect();
    let x = compute.upload(&host_x)?;
    let mut y = compute.upload(&vec![1.0f32; n])?;
    // SAFETY: the arguments match the kernel, which stays within n elements.
    unsafe { compute.launch(&saxpy, LaunchConfig::linear(n), (2.0f32, &x, &mut y, n as u32))? };

    // Another stream needs no fence to read `y`: the buffer orders its own uses.
    let result = copy.download(&y)?.wait_sync()?;

    assert!(result.iter().zip(&host_x).all(|(y, x)| *y == 2.0 * x + 1.0));
    println!("saxpy of {n} elements is right on {}", device.info());
    Ok(())
}

#[test]
fn runs() -> Result<()> {
    main()
}
