//! An Adam step over many small tensors, and a wait. A figure is one step's time.

mod expected;
mod optimizer;

use std::sync::Arc;

use anyhow::Result;
use streamfence::DeviceInfo;

use self::expected::Expected;
use self::optimizer::Optimizer;
use crate::contenders::settings::Roles;
use crate::contenders::{CAPTURED, DRIVER, skip};
use crate::eager::{DriverQueue, Program, Queue, ServerQueue};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Scenario, Trial, seconds};

const NAME: &str = "Adam step over 200 small tensors";
const TENSORS: usize = 200;
/// The tensors take these lengths in turn: gains, biases and small matrices.
const LENGTHS: [usize; 10] = [192, 192, 12_288, 576, 4_096, 64, 32_768, 768, 16_384, 1_000];

pub fn all(info: &DeviceInfo) -> Vec<Scenario> {
    let program = Arc::new(optimizer::program());
    let same = Arc::clone(&program);
    let scenario = Scenario::new(NAME, Unit::Seconds, move |seat| match seat.entrant.name {
        DRIVER => eager(DriverQueue::new(&seat.info, &program)?, 1),
        // A server builds its graphs over a few dozen steps. On the CPU those take too long.
        _ => {
            let warm_steps = if seat.info.backend == "cpu" { 0 } else { 48 };
            eager(ServerQueue::for_seat(seat, &program)?, warm_steps)
        }
    });
    let faster = Goal::speed(2.0, CAPTURED).of(Roles::on(info).reordered);
    // A check interrupts the repetition, so most steps should come well after one.
    let steps = if info.backend == "cpu" { 1 } else { 16 };
    let scenario = (scenario.baseline(CAPTURED, move |seat| captured(&seat.info, &same)))
        .pace(Pace::Growing(steps, steps))
        .goals((info.backend == "cuda").then_some(faster));
    vec![scenario]
}

fn start<Q: Queue>(queue: &Q) -> Result<(Optimizer<Q::Buffer>, Expected)> {
    let expected = Expected::new(LENGTHS.into_iter().cycle().take(TENSORS));
    Ok((Optimizer::new(queue, &expected)?, expected))
}

/// Gives each step's time. The host takes its own steps first, so that the device never waits for them.
fn time_steps(
    expected: &mut Expected,
    count: usize,
    mut step: impl FnMut(&[u32]) -> Result<()>,
) -> Result<Vec<f64>> {
    let scalars: Vec<_> = (0..count).map(|_| expected.step()).collect();
    scalars.iter().map(|scalars| seconds(|| step(scalars))).collect()
}

fn eager(mut queue: impl Queue + 'static, warm_steps: usize) -> Result<Trial> {
    let (mut optimizer, mut expected) = start(&queue)?;
    let mut play = move |count| {
        let step = |scalars: &[u32]| optimizer.submit(&mut queue, scalars).and(queue.wait());
        let times = time_steps(&mut expected, count, step)?;
        expected.check(&optimizer.weights(&queue)?).map(|()| times)
    };
    play(warm_steps)?;
    Ok(Box::new(move |round| play(round.size)))
}

fn captured(info: &DeviceInfo, program: &Program) -> Result<Trial> {
    if info.backend != "cuda" {
        return skip("it needs CUDA");
    }
    let mut queue = DriverQueue::new(info, program)?;
    let (mut optimizer, mut expected) = start(&queue)?;
    optimizer.keep_temporaries(&queue)?;
    let first = expected.step();
    optimizer.submit(&mut queue, &first).and_then(|()| queue.wait())?;
    let graph = queue.capture(|queue| optimizer.submit(queue, &first).map(|()| Vec::new()))?;
    Ok(Box::new(move |round| {
        let step = |scalars: &[u32]| queue.replay(&graph, scalars).map(drop);
        let times = time_steps(&mut expected, round.size, step)?;
        expected.check(&optimizer.weights(&queue)?).map(|()| times)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_temporaries_give_the_same_weights_and_a_lost_step_does_not() {
        let (device, program) = (streamfence::open("cpu").unwrap(), optimizer::program());
        let mut queue = ServerQueue::new(&device, Default::default(), &program).unwrap();
        let mut expected = Expected::new([3, 300].into_iter());
        let mut optimizer = Optimizer::new(&queue, &expected).unwrap();
        optimizer.keep_temporaries(&queue).unwrap();
        time_steps(&mut expected, 3, |scalars| optimizer.submit(&mut queue, scalars)).unwrap();
        let weights = optimizer.weights(&queue).unwrap();
        expected.check(&weights).unwrap();
        expected.step();
        assert!(expected.check(&weights).unwrap_err().to_string().starts_with("wrong result"));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_kernels() {
        assert!(optimizer::program().cuda_image("sm_90").unwrap().starts_with(b"\x7fELF"));
    }
}
