//! Launches with other commands between them, as an eager framework makes them. A figure is the time
//! for one repeat, from the first command until the last has finished.

use std::array;
use std::sync::Arc;

use anyhow::{Result, ensure};
use streamfence::{DeviceInfo, LaunchConfig};

use crate::contenders::{DRIVER, UNKEYED};
use crate::eager::Arg::{In, InOut, Out, Word};
use crate::eager::{DriverQueue, Product, Program, Queue, ServerQueue, require_cublas};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Round, Scenario, Trial, seconds};
use crate::seat::Seat;

const KERNELS: &[&str] = &["absorb", "soil", "advance", "advance_bf16"];
const ABSORB: usize = 0;
const SOIL: usize = 1;
const ADVANCE: usize = 2;
const ADVANCE_BF16: usize = 3;

/// Repeats come in multiples of this.
const RUN: usize = 64;
const WORDS: usize = 1024;
const OVER_WORDS: LaunchConfig = LaunchConfig::new([WORDS as u32 / 256, 1, 1], [256, 1, 1]);
const UPLOAD_WORDS: usize = 16;
const OVER_UPLOAD: LaunchConfig = LaunchConfig::new([1; 3], [UPLOAD_WORDS as u32, 1, 1]);
/// The product is that of a row and a square matrix, as wide as the smallest Llama.
const WIDTH: usize = 576;
const OVER_ROW: LaunchConfig = LaunchConfig::new([WIDTH as u32 / 192, 1, 1], [192, 1, 1]);
const MODULUS: u32 = 251;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Product,
    Upload,
    Zeros,
    Copy,
}

pub fn all(info: &DeviceInfo) -> Vec<Scenario> {
    let program = Arc::new(Program::new(include_str!("mixed.cu"), KERNELS));
    let rows = [
        ("mixed: a cuBLAS product and three kernels", Work::Product, 2.0),
        ("mixed: allocate, upload 64 bytes, launch, free", Work::Upload, 2.5),
        ("mixed: zeros and a launch", Work::Zeros, 2.0),
        ("mixed: a launch and a copy of 4 KiB", Work::Copy, 2.0),
    ];
    let scenario = |(name, work, least)| {
        let (program, info) = (Arc::clone(&program), info.clone());
        let setup = move |seat: &Seat, has_keys: bool| {
            if work == Work::Product {
                require_cublas(&info)?;
            }
            let server = || ServerQueue::for_seat(seat, &program);
            match seat.entrant.name {
                DRIVER => trial(work, DriverQueue::new(&info, &program)?),
                _ if has_keys => trial(work, server()?),
                _ => trial(work, server()?.without_keys()),
            }
        };
        let usual = setup.clone();
        let scenario = Scenario::new(name, Unit::Seconds, move |seat| usual(seat, true))
            .goals([Goal::speed(least, DRIVER)]);
        match work {
            Work::Product => scenario.baseline(UNKEYED, move |seat| setup(seat, false)),
            _ => scenario.best_of_several(),
        }
    };
    rows.map(scenario).into()
}

fn trial(work: Work, queue: impl Queue + 'static) -> Result<Trial> {
    if work == Work::Product { products(queue) } else { transfers(work, queue) }
}

fn arguments(round: Round) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(round.seed);
    (0..round.size * RUN).map(|_| random.u32(..)).collect()
}

/// Each repeat makes `3 x + k` of every word.
fn transfers(work: Work, mut queue: impl Queue + 'static) -> Result<Trial> {
    let bytes = 4 * if work == Work::Upload { UPLOAD_WORDS } else { WORDS };
    let (mut x, y) = (queue.zeros(bytes)?, queue.alloc(bytes)?);
    // An upload's words differ, so that one in the wrong place shows.
    let spread = move |k: u32| -> [u32; UPLOAD_WORDS] {
        array::from_fn(|index| if work == Work::Upload { k.rotate_left(index as u32) } else { k })
    };
    let mut expected = [0u32; UPLOAD_WORDS];
    Ok(Box::new(move |round| {
        let arguments = arguments(round);
        // SAFETY: the arguments match, and each buffer has a word for each thread.
        let time = seconds(|| unsafe {
            for &k in &arguments {
                match work {
                    Work::Upload => {
                        let input = queue.upload(&spread(k))?;
                        queue.launch(ABSORB, OVER_UPLOAD, &[InOut(&x), In(&input)])?;
                    }
                    Work::Zeros => {
                        let zeros = queue.zeros(4 * WORDS)?;
                        queue.launch(SOIL, OVER_WORDS, &[InOut(&x), InOut(&zeros), Word(k)])?;
                    }
                    _ => {
                        queue.launch(ADVANCE, OVER_WORDS, &[Out(&y), In(&x), Word(k)])?;
                        queue.copy(&mut x, &y)?;
                    }
                }
            }
            queue.wait()
        })?;
        for words in arguments.iter().map(|&k| spread(k)) {
            expected = array::from_fn(|i| expected[i].wrapping_mul(3).wrapping_add(words[i]));
        }
        ensure!(
            queue.read(&x)?.chunks(UPLOAD_WORDS).all(|words| words == expected),
            "wrong result"
        );
        Ok(vec![time / arguments.len() as f64])
    }))
}

/// Small whole numbers in bf16, two to a word.
fn in_bf16(numbers: &[u32]) -> Vec<u32> {
    let bits = |number: u32| (number as f32).to_bits() >> 16;
    numbers.chunks(2).map(|pair| bits(pair[0]) | bits(pair[1]) << 16).collect()
}

/// The matrix rotates the row by one place, so every sum is exact.
fn products(mut queue: impl Queue + 'static) -> Result<Trial> {
    let is_one = |index| index % WIDTH == (index / WIDTH + 1) % WIDTH;
    let matrix: Vec<_> = (0..WIDTH * WIDTH).map(|index| u32::from(is_one(index))).collect();
    let mut expected: Vec<_> = (0..WIDTH as u32).map(|index| index % MODULUS).collect();
    let (w, x) = (queue.upload(&in_bf16(&matrix))?, queue.upload(&in_bf16(&expected))?);
    let y = queue.alloc(2 * WIDTH)?;
    let product = Product { rows: 1, inputs: WIDTH as u32, outputs: WIDTH as u32 };
    Ok(Box::new(move |round| {
        let split = |k: u32| [k >> 20, k >> 10 & 1023, k & 1023];
        let arguments: Vec<_> = arguments(round).into_iter().map(split).collect();
        // SAFETY: the arguments match, and the buffers have the sizes of the product and the grid.
        let time = seconds(|| unsafe {
            for &[a, b, c] in &arguments {
                queue.product(product, [&y, &x, &w])?;
                queue.launch(ADVANCE_BF16, OVER_ROW, &[Out(&x), In(&y), Word(a)])?;
                queue.launch(ADVANCE_BF16, OVER_ROW, &[Out(&y), In(&x), Word(b)])?;
                queue.launch(ADVANCE_BF16, OVER_ROW, &[Out(&x), In(&y), Word(c)])?;
            }
            queue.wait()
        })?;
        let (factor, offset) = (arguments.iter().flatten())
            .fold((1, 0), |(factor, offset), k| (factor * 3 % MODULUS, (offset * 3 + k) % MODULUS));
        expected.rotate_left(arguments.len() % WIDTH);
        expected.iter_mut().for_each(|x| *x = (*x * factor + offset) % MODULUS);
        ensure!(queue.read(&x)? == in_bf16(&expected), "wrong result");
        Ok(vec![time / arguments.len() as f64])
    }))
}
