//! Throughput of launches over arrays: many small ones that have nothing in common, or one large one.

use std::sync::Arc;

use anyhow::{Result, ensure};
use streamfence::{DeviceInfo, LaunchConfig};

use crate::contenders::DRIVER;
use crate::contenders::settings::Roles;
use crate::eager::Arg::{InOut, Word};
use crate::eager::{DriverQueue, Program, Queue, ServerQueue};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Round, Scenario, Trial, seconds};

/// A thread for each word. The steps do not commute.
const SOURCE: &str = r#"
extern "C" __global__ void advance(unsigned* x, unsigned k) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    x[i] = x[i] * 3 + k;
}"#;
/// Launches come in multiples of this.
const RUN: usize = 128;

#[derive(Clone, Copy)]
struct Arrays {
    /// The launches take them in turn. It divides [`RUN`].
    count: usize,
    blocks: u32,
    threads: u32,
}

pub fn all(info: &DeviceInfo) -> Vec<Scenario> {
    let program = Arc::new(Program::new(SOURCE, &["advance"]));
    let scenario = |name: &'static str, arrays| {
        let program = Arc::clone(&program);
        Scenario::new(name, Unit::PerSecond, move |seat| match seat.entrant.name {
            DRIVER => trial(arrays, DriverQueue::new(&seat.info, &program)?),
            _ => trial(arrays, ServerQueue::for_seat(seat, &program)?),
        })
        .best_of_several()
    };
    // The CPU runs a stream's launches one at a time.
    let (roles, is_cpu) = (Roles::on(info), info.backend == "cpu");
    let side_by_side = (!is_cpu).then(|| Goal::speed(2.5, roles.plain).of(roles.reordered));
    let large = Arrays { count: 1, blocks: 1024, threads: if is_cpu { 8 } else { 256 } };
    vec![
        scenario("launches, independent", Arrays { count: 64, blocks: 1, threads: 32 })
            .goals(side_by_side),
        scenario("launches, grids of 1024 blocks", large),
    ]
}

fn trial(Arrays { count, blocks, threads }: Arrays, queue: impl Queue + 'static) -> Result<Trial> {
    let config = LaunchConfig::new([blocks, 1, 1], [threads, 1, 1]);
    let array = |_| queue.zeros(4 * (blocks * threads) as usize);
    let arrays = (0..count).map(array).collect::<Result<Vec<_>>>()?;
    let mut expected = vec![0u32; count];
    queue.wait()?;
    Ok(Box::new(move |round: Round| {
        let mut random = fastrand::Rng::with_seed(round.seed);
        let arguments: Vec<_> = (0..round.size * RUN).map(|_| random.u32(..)).collect();
        let time = seconds(|| {
            for (&k, array) in arguments.iter().zip(arrays.iter().cycle()) {
                // SAFETY: the arguments match, and the array has a word for each thread.
                unsafe { queue.launch(0, config, &[InOut(array), Word(k)]) }?;
            }
            queue.wait()
        })?;
        for (index, (array, expected)) in arrays.iter().zip(&mut expected).enumerate() {
            let own = arguments[index..].iter().step_by(count);
            *expected = own.fold(*expected, |x, k| x.wrapping_mul(3).wrapping_add(*k));
            ensure!(queue.download(array)?.iter().all(|x| x == expected), "wrong result");
        }
        Ok(vec![arguments.len() as f64 / time])
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_kernel() {
        assert!(Program::new(SOURCE, &[]).cuda_image("sm_90").unwrap().starts_with(b"\x7fELF"));
    }
}
