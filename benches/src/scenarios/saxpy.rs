//! A kernel that is all memory traffic. On the CPU, a rayon loop does the same.

use anyhow::{Result, ensure};
use rayon::prelude::*;
use streamfence::LaunchConfig;

use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};

const RAYON: &str = "rayon";
const A: f32 = 2.0;

const SOURCE: &str = r#"
extern "C" __global__ void saxpy(float a, const float* x, float* y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"#;

pub fn all(is_cpu: bool, quick: bool) -> Vec<Scenario> {
    let len: usize = if quick { 1 << 20 } else { 1 << 24 };
    let name = format!("saxpy over {} Mi elements", len >> 20);
    let scenario = Scenario::new(name, Unit::Seconds, move |seat| {
        let device = seat.device()?;
        let (stream, saxpy) = (device.stream()?, device.compile(SOURCE)?.kernel("saxpy")?);
        let (x, mut y, mut host) =
            (stream.upload(&input(len))?, stream.zeros(len)?, vec![0.0; len]);
        Ok(move |round: Round| {
            stream.fill(&mut y, 0.0f32)?;
            stream.synchronize()?;
            let times = passes(round, || {
                let args = (A, &x, &mut y, len as u32);
                // SAFETY: the arguments match, and the kernel stays within `len` elements.
                unsafe { stream.launch(&saxpy, LaunchConfig::linear(len), args) }?;
                Ok(stream.synchronize()?)
            })?;
            stream.read_into(&y, &mut host)?;
            check(&host, round).map(|()| times)
        })
    });
    let scenario = scenario.pace(Pace::Growing(4, 1 << 10));
    if !is_cpu {
        return vec![scenario];
    }
    let scenario = scenario.baseline(RAYON, move |_| {
        let (pool, x, mut y) =
            (rayon::ThreadPoolBuilder::new().build()?, input(len), vec![0.0; len]);
        Ok(move |round: Round| {
            y.fill(0.0);
            let times = passes(round, || {
                let a = std::hint::black_box(A);
                pool.install(|| y.par_iter_mut().zip(&x).for_each(|(y, x)| *y += a * x));
                Ok(())
            })?;
            check(&y, round).map(|()| times)
        })
    });
    // Kernels are optimised in any build, and rayon's loop is not.
    vec![scenario.goals((!cfg!(debug_assertions)).then(|| Goal::time(1.5, RAYON)))]
}

/// Small whole numbers, so that every sum is exact.
fn input(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i % 8 + 1) as f32).collect()
}

fn passes(round: Round, mut pass: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    (0..round.size).map(|_| seconds(&mut pass)).collect()
}

fn check(y: &[f32], round: Round) -> Result<()> {
    let period: Vec<_> = input(8).iter().map(|x| A * x * round.size as f32).collect();
    ensure!(y.chunks(8).all(|chunk| chunk == period), "wrong result");
    Ok(())
}
