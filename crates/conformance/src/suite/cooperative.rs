//! The blocks of a cooperative launch can wait for each other, however it is issued.

use streamfence_core::{Kernel, Module};

use crate::kernels::GRIDS;
use crate::support::prelude::*;

scenarios![
    the_largest_grid_keeps_step_and_a_larger_one_is_refused,
    a_grid_of_clusters_keeps_step,
    a_kernel_that_is_known_to_wait_for_its_grid_must_be_cooperative,
    cooperative_and_plain_launches_keep_their_kind_in_a_backlog,
    a_graph_keeps_a_launch_cooperative_and_follows_a_new_kind,
];

const fn blocks(count: u32) -> LaunchConfig {
    LaunchConfig::new([count, 1, 1], [64, 1, 1])
}

fn setup(cx: &Context) -> Outcome<(Rig, Stream, Module)> {
    let rig = cx.open()?;
    if !rig.device.info().capabilities.cooperative {
        return skip("the device has no cooperative launches");
    }
    let (module, [stream]) = (cx.load(&rig.device, GRIDS)?, rig.streams());
    match module.kernel("rotate")?.occupancy(blocks(1)) {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            skip("the back end tells no occupancy")
        }
        answer => Ok(answer.map(|_| (rig, stream, module))?),
    }
}

fn rotate(on: &Stream, kernel: &Kernel, config: LaunchConfig, words: &Buffer<u32>) -> Result<()> {
    assert!(config.grid.iter().product::<u32>() as usize <= words.len());
    // SAFETY: the arguments match, and there is a word for each block.
    unsafe { on.launch(kernel, config, (words.read_write(), 3u32)) }
}

fn rotated(words: &mut [u32], rounds: u32) {
    for _ in 0..rounds {
        let before = words.to_vec();
        for (index, word) in words.iter_mut().enumerate() {
            *word = word.wrapping_mul(3).wrapping_add(before[(index + 1) % before.len()]);
        }
    }
}

fn the_largest_grid_keeps_step_and_a_larger_one_is_refused(cx: &Context) -> Outcome {
    let (rig, stream, module) = setup(cx)?;
    let kernel = module.kernel("rotate")?;
    let occupancy = kernel.occupancy(blocks(1))?;
    eprintln!("{occupancy:?}");
    let most = occupancy.blocks as u32;
    assert!(most >= occupancy.blocks_per_processor.max(1) * rig.device.info().processors);
    let mut words = random(most as usize + 1);
    let buffer = stream.upload(&words)?;
    for grid in [[1; 3], [2, 3, 2], [most, 1, 1]] {
        rotate(&stream, &kernel, LaunchConfig::new(grid, [64, 1, 1]).cooperative(), &buffer)?;
        rotated(&mut words[..grid.iter().product::<u32>() as usize], 3);
    }
    let refused = rotate(&stream, &kernel, blocks(most + 1).cooperative(), &buffer);
    let error = assert_fails(refused, ErrorKind::InvalidArgument);
    assert_mentions(&error, &[&format!("cooperative grid are more than the limit of {most}")]);
    assert_holds(&stream, &buffer, &words);
    Ok(())
}

fn a_grid_of_clusters_keeps_step(cx: &Context) -> Outcome {
    let (rig, stream, module) = setup(cx)?;
    if !rig.device.info().capabilities.clusters {
        return skip("the device has no clusters");
    }
    let (kernel, mut config) =
        (module.kernel("rotate")?, blocks(4).cluster([4, 1, 1]).cooperative());
    config.grid[0] = kernel.occupancy(config)?.blocks as u32;
    let mut words = random(config.grid[0] as usize);
    let buffer = stream.upload(&words)?;
    rotate(&stream, &kernel, config, &buffer)?;
    rotated(&mut words, 3);
    assert_holds(&stream, &buffer, &words);
    Ok(())
}

fn a_kernel_that_is_known_to_wait_for_its_grid_must_be_cooperative(cx: &Context) -> Outcome {
    let (rig, stream, module) = setup(cx)?;
    if rig.device.info().backend != "cpu" {
        return skip("a GPU's image does not tell");
    }
    let buffer = stream.upload(&[1, 2])?;
    let refused = rotate(&stream, &module.kernel("rotate")?, blocks(2), &buffer);
    assert_mentions(&assert_fails(refused, ErrorKind::InvalidArgument), &["`cooperative()`"]);
    assert_holds(&stream, &buffer, &[1, 2]);
    Ok(())
}

fn cooperative_and_plain_launches_keep_their_kind_in_a_backlog(cx: &Context) -> Outcome {
    let (rig, stream, module) = setup(cx)?;
    let (kernel, counts) = (module.kernel("count_by_kind")?, stream.zeros::<u32>(2)?);
    let mut expected = [0; 2];
    // Plain launches build chains, which the cooperative ones must not take over.
    for (launches, period) in [(2000, u32::MAX), (700, 7), (300, 1), (2000, u32::MAX)] {
        let gate = Gate::on_host(&stream)?;
        for index in 1..=launches {
            let is_cooperative = u32::is_multiple_of(index, period);
            let config = if is_cooperative { blocks(2).cooperative() } else { blocks(3) };
            let args = (counts.read_write(), u32::from(is_cooperative));
            // SAFETY: the arguments match, and the buffer has both words.
            unsafe { stream.launch(&kernel, config, args)? };
            expected[usize::from(is_cooperative)] += config.grid[0];
        }
        gate.open();
        assert_holds(&stream, &counts, &expected);
    }
    let has_ended_batches = rig.device.stats().batch_ends.cooperative > 0;
    assert_eq!(has_ended_batches, rig.device.info().capabilities.batching);
    Ok(())
}

fn a_graph_keeps_a_launch_cooperative_and_follows_a_new_kind(cx: &Context) -> Outcome {
    let (rig, stream, module) = setup(cx)?;
    let (rotating, counting) = (module.kernel("rotate")?, module.kernel("count_by_kind")?);
    let (mut words, mut expected) = (random(9), [0; 2]);
    let (buffer, counts) = (stream.upload(&words)?, stream.zeros::<u32>(2)?);
    let mut graph = rig.record(|branch| {
        rotate(branch, &rotating, blocks(9).cooperative(), &buffer)?;
        // SAFETY: the arguments match, and the buffer has both words.
        unsafe { branch.launch(&counting, blocks(1), (counts.read_write(), 0u32)) }
    })?;
    let [rotation, count] = [&rotating, &counting].map(|kernel| graph.launches_of(kernel)[0]);
    for (size, is_cooperative) in [(9, false), (5, false), (7, true), (4, true), (6, false)] {
        let mut config = blocks(size);
        config.cooperative = is_cooperative;
        // SAFETY: there is still a word for each block, and any number of rounds will do.
        unsafe {
            graph.set_config(rotation, blocks(size).cooperative())?;
            graph.set_arg(rotation, 1, size)?;
            graph.set_config(count, config)?;
            graph.set_arg(count, 1, u32::from(is_cooperative))?;
        }
        graph.launch(&stream)?;
        rotated(&mut words[..size as usize], size);
        expected[usize::from(is_cooperative)] += size;
        assert_holds(&stream, &buffer, &words);
        assert_holds(&stream, &counts, &expected);
    }
    eprintln!("{} native replays", rig.probe.calls(Call::LaunchGraph));
    // SAFETY: no device takes this grid.
    let refused = unsafe { graph.set_config(count, blocks(1 << 20).cooperative()) };
    assert_fails(refused, ErrorKind::InvalidArgument);
    Ok(())
}
