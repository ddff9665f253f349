//! Kernels as people write them, against the host's results.

use streamfence_core::Module;

use crate::kernels::ALGORITHMS;
use crate::support::prelude::*;

scenarios![
    saxpy_matches_the_host,
    a_reduction_with_shuffles_matches_the_host,
    a_tiled_matmul_matches_the_host,
    a_scan_over_many_blocks_matches_the_host,
    a_histogram_with_atomics_matches_the_host,
    a_softmax_matches_the_host,
];

const BLOCK: [u32; 3] = [256, 1, 1];

fn setup(cx: &Context) -> Outcome<(Stream, Module)> {
    let device = cx.open()?.device;
    Ok((device.stream()?, cx.load(&device, ALGORITHMS)?))
}

/// Odd multiples of 1/8, within 32 of zero: their products and short sums are exact in any order.
fn floats(len: usize) -> Vec<f32> {
    random::<i8>(len).into_iter().map(|x| (f32::from(x) + 0.5) / 4.0).collect()
}

fn saxpy_matches_the_host(cx: &Context) -> Outcome {
    let (stream, module) = setup(cx)?;
    let saxpy = module.kernel("saxpy")?;
    for n in [1, 255, 257, 100_003] {
        let (x, y) = (floats(n), floats(n));
        let (on_x, mut on_y) = (stream.upload(&x)?, stream.upload(&y)?);
        let args = (2.5f32, &on_x, &mut on_y, n as u32);
        // SAFETY: the arguments match, and the kernel stays within `n` elements.
        unsafe { stream.launch(&saxpy, LaunchConfig::linear(n), args)? };
        let expected: Vec<_> = x.iter().zip(&y).map(|(x, y)| 2.5 * x + y).collect();
        assert_holds(&stream, &on_y, &expected);
    }
    Ok(())
}

fn a_reduction_with_shuffles_matches_the_host(cx: &Context) -> Outcome {
    let (stream, module) = setup(cx)?;
    let reduce = module.kernel("reduce")?;
    for (n, blocks) in [(1, 1), (63, 1), (1000, 4), (200_001, 37)] {
        let data = random::<u32>(n);
        let (input, mut total) = (stream.upload(&data)?, stream.zeros::<u32>(1)?);
        let config = LaunchConfig::new([blocks, 1, 1], BLOCK);
        // SAFETY: the arguments match, and the kernel reads `n` elements and adds to one.
        unsafe { stream.launch(&reduce, config, (&mut total, &input, n as u32))? };
        assert_holds(&stream, &total, &[data.into_iter().fold(0, u32::wrapping_add)]);
    }
    Ok(())
}

fn a_tiled_matmul_matches_the_host(cx: &Context) -> Outcome {
    let (stream, module) = setup(cx)?;
    let matmul = module.kernel("matmul")?;
    for (m, n, k) in [(1, 1, 1), (16, 16, 16), (67, 45, 83)] {
        let (a, b) = (floats(m * k), floats(k * n));
        let (on_a, on_b, on_c) = (stream.upload(&a)?, stream.upload(&b)?, stream.alloc(m * n)?);
        let grid = [n.div_ceil(16) as u32, m.div_ceil(16) as u32, 1];
        let args = (on_c.overwrite(), &on_a, &on_b, m as u32, n as u32, k as u32);
        // SAFETY: the arguments match, the sizes are the matrices', and blocks are one tile.
        unsafe { stream.launch(&matmul, LaunchConfig::new(grid, [16, 16, 1]), args)? };
        let dot = |i: usize| (0..k).map(|j| a[i / n * k + j] * b[j * n + i % n]).sum();
        assert_holds(&stream, &on_c, &(0..m * n).map(dot).collect::<Vec<f32>>());
    }
    Ok(())
}

fn a_scan_over_many_blocks_matches_the_host(cx: &Context) -> Outcome {
    fn scan(stream: &Stream, module: &Module, data: &mut Buffer<u32>) -> Result<()> {
        let (n, config) = (data.len() as u32, LaunchConfig::linear(data.len()));
        let mut totals = stream.alloc::<u32>(config.grid[0] as usize)?;
        let args = (data.read_write(), totals.overwrite(), n);
        // SAFETY: the arguments match, with a total for each block of 256.
        unsafe { stream.launch(&module.kernel("scan_blocks")?, config, args)? };
        if totals.len() > 1 {
            scan(stream, module, &mut totals)?;
            // SAFETY: as above.
            unsafe { stream.launch(&module.kernel("add_offsets")?, config, (data, &totals, n))? };
        }
        Ok(())
    }
    let (stream, module) = setup(cx)?;
    for n in [1, 256, 257, 70_001] {
        let mut data = random::<u32>(n);
        let mut buffer = stream.upload(&data)?;
        scan(&stream, &module, &mut buffer)?;
        (1..n).for_each(|i| data[i] = data[i].wrapping_add(data[i - 1]));
        assert_holds(&stream, &buffer, &data);
    }
    Ok(())
}

fn a_histogram_with_atomics_matches_the_host(cx: &Context) -> Outcome {
    let (stream, module) = setup(cx)?;
    let histogram = module.kernel("histogram")?;
    // In the second, every thread contends for one bin.
    for data in [random::<u8>(300_007), vec![42; 100_000]] {
        let (input, mut bins) = (stream.upload(&data)?, stream.zeros::<u32>(256)?);
        let args = (&mut bins, &input, data.len() as u32);
        // SAFETY: the arguments match, with a bin for each byte value and each thread of a block.
        unsafe { stream.launch(&histogram, LaunchConfig::new([29, 1, 1], BLOCK), args)? };
        let mut expected = [0; 256];
        data.iter().for_each(|&byte| expected[usize::from(byte)] += 1);
        assert_holds(&stream, &bins, &expected);
    }
    Ok(())
}

fn a_softmax_matches_the_host(cx: &Context) -> Outcome {
    let (stream, module) = setup(cx)?;
    let softmax = module.kernel("softmax")?;
    for (rows, columns) in [(1, 1), (5, 100), (13, 1001)] {
        // Large enough to overflow unless the row's maximum is taken off.
        let data: Vec<_> = floats(rows * columns).iter().map(|x| x / 4.0 + 200.0).collect();
        let (input, out) = (stream.upload(&data)?, stream.alloc::<f32>(data.len())?);
        let config = LaunchConfig::new([rows as u32, 1, 1], BLOCK).shared_bytes(256);
        // SAFETY: the arguments match, with a row for each block and a shared word for each warp.
        unsafe { stream.launch(&softmax, config, (out.overwrite(), &input, columns as u32))? };
        let results = read(&stream, &out)?;
        for (row, results) in data.chunks(columns).zip(results.chunks(columns)) {
            let sum: f64 = row.iter().map(|&x| f64::from(x).exp()).sum();
            for (&x, &result) in row.iter().zip(results) {
                let expected = f64::from(x).exp() / sum;
                let close = (f64::from(result) / expected - 1.0).abs() < 1e-4;
                assert!(close, "{result} is not {expected}, in a row of {columns}");
            }
        }
    }
    Ok(())
}
