//! A stream that reorders gives the results and the failures of one that does not.

use std::collections::HashSet;

use streamfence_core::StreamOptions;

use super::batching::require_batching;
use crate::kernels::PLAIN;
use crate::support::plain::*;
use crate::support::prelude::*;

scenarios![
    independent_rows_of_launches_branch_and_keep_their_own_order,
    random_work_on_overlapping_slices_gives_the_result_in_order,
    temporaries_neither_clash_nor_chain_their_users_together,
    a_temporary_is_used_again_once_it_has_rested,
    an_undeclared_conflict_shows_only_with_reorder_and_no_fence,
    unordered_uses_keep_their_order,
    launches_of_a_module_with_variables_keep_their_order,
    a_failure_skips_all_that_is_behind_it_and_nothing_ahead,
    a_graph_that_reorders_gives_the_result_in_order,
];

const LANES: usize = 4;
const LAUNCHES: u32 = 48;

fn reordering() -> StreamOptions {
    StreamOptions::default().reorder(true)
}

fn open(cx: &Context) -> Outcome<(Rig, Plain, Stream)> {
    let (rig, backend) = (cx.open()?, cx.backend()?);
    require_batching(&rig)?;
    // SAFETY: the back end compiled the image, and nothing is launched from the module.
    let kernel = unsafe {
        let module = backend.load_module(&cx.image(PLAIN)?)?;
        let kernel = backend.find_kernel(module, "fold");
        backend.unload_module(module).and(kernel)?
    };
    // Ours do tell, so with them nothing below is skipped by mistake.
    if kernel.has_variables && !["cpu", "cuda"].contains(&&*rig.device.info().backend) {
        return skip("the back end does not tell which modules have variables");
    }
    let (plain, stream) = (Plain::load(cx, &rig)?, rig.device.stream_with(reordering())?);
    Ok((rig, plain, stream))
}

fn until_reordered(rig: &Rig, round: impl FnMut(u32) -> Outcome) -> Outcome {
    until_counted(|| rig.device.stats().reordered, round)
}

fn words(stream: &Stream) -> Result<Vec<Buffer<u32>>> {
    (0..LANES).map(|_| stream.zeros(1)).collect()
}

fn independent_rows_of_launches_branch_and_keep_their_own_order(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    let (words, mut expected) = (words(&stream)?, [0; LANES]);
    until_reordered(&rig, |round| {
        in_one_round(&stream, || {
            (round..round + LAUNCHES).zip((0..LANES).cycle()).try_for_each(|(key, lane)| {
                expected[lane] = folded(expected[lane], [key]);
                // SAFETY: the word is declared.
                unsafe { plain.fold(&stream, words[lane].read_write(), &words[lane], key) }
            })
        })?;
        words.iter().zip(expected).for_each(|(word, value)| assert_holds(&stream, word, &[value]));
        Ok(())
    })
}

/// Launches, copies, fills and writes on slices of one buffer, which overlap in every way.
struct Medley {
    /// The kind of each command, where it writes, and where it reads.
    commands: Vec<(u8, usize, usize)>,
}

impl Medley {
    const WORDS: usize = 400;
    const SLICE: usize = 8;

    fn new(seed: u64, commands: usize, kinds: u8) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let all = std::iter::repeat_with(|| {
            (
                rng.u8(..kinds),
                rng.usize(..Self::WORDS - Self::SLICE),
                rng.usize(..Self::WORDS - Self::SLICE),
            )
        });
        Self {
            commands: all
                .filter(|(_, to, from)| to.abs_diff(*from) >= Self::SLICE)
                .take(commands)
                .collect(),
        }
    }

    fn submit(&self, plain: &Plain, streams: &[Stream], all: &Buffer<u32>) -> Result<()> {
        self.commands.iter().zip(0..).try_for_each(|(&(kind, to, from), key)| {
            let stream = &streams[key as usize / 50 % streams.len()];
            let (mut to, from) =
                (all.slice(to..to + Self::SLICE)?, all.slice(from..from + Self::SLICE)?);
            match kind {
                0 => stream.copy(&mut to, &from),
                1 => stream.fill(&mut to, key),
                2..7 => plain.mirror(stream, &to, &from, key),
                _ => stream.write(&mut to, &[!key; Self::SLICE]),
            }
        })
    }

    fn apply(&self, all: &mut [u32]) {
        for (&(kind, to, from), key) in self.commands.iter().zip(0..) {
            let from = &all[from..from + Self::SLICE];
            let new = match kind {
                0 => from.to_vec(),
                1 => vec![key; Self::SLICE],
                2..7 => mirrored(from, key),
                _ => vec![!key; Self::SLICE],
            };
            all[to..to + Self::SLICE].copy_from_slice(&new);
        }
    }
}

fn random_work_on_overlapping_slices_gives_the_result_in_order(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    for seed in 0..4 {
        let medley = Medley::new(seed, 100, 8);
        until_reordered(&rig, |_| {
            let mut data = random(Medley::WORDS);
            let all = stream.upload(&data)?;
            in_one_round(&stream, || medley.submit(&plain, std::slice::from_ref(&stream), &all))?;
            medley.apply(&mut data);
            assert_holds(&stream, &all, &data);
            Ok(())
        })?;
    }
    Ok(())
}

fn temporaries_neither_clash_nor_chain_their_users_together(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    let mut data: Vec<Vec<u32>> = (0..24).map(|_| random(LEN)).collect();
    let tensors: Vec<_> = data.iter().map(|tensor| stream.upload(tensor)).collect::<Result<_>>()?;
    let mut round = |key| {
        in_one_round(&stream, || {
            tensors.iter().try_for_each(|tensor| {
                let temporary = stream.alloc(LEN)?;
                plain.mirror(&stream, &temporary, tensor, key)?;
                plain.mirror(&stream, tensor, &temporary, key)
            })
        })?;
        data.iter_mut().for_each(|tensor| *tensor = mirrored(&mirrored(tensor, key), key));
        Ok(())
    };
    until_reordered(&rig, &mut round)?;
    (0..20).try_for_each(round)?;
    tensors.iter().zip(&data).for_each(|(tensor, data)| assert_holds(&stream, tensor, data));

    // Buffers of over 1 MiB do go straight to the next, which has to wait for the last one's users.
    let (mut expected, mut addresses) = (data.clone(), Vec::new());
    until_reordered(&rig, |key| {
        in_one_round(&stream, || {
            tensors.chunks(2).try_for_each(|pair| {
                let temporary = stream.alloc::<u32>(MIB)?;
                addresses.push(temporary.address());
                for (tensor, part) in
                    pair.iter().zip([temporary.slice(..LEN)?, temporary.slice(LEN..2 * LEN)?])
                {
                    plain.mirror(&stream, &part, tensor, key)?;
                    plain.mirror(&stream, tensor, &part, key)?;
                }
                Ok(())
            })
        })?;
        expected.iter_mut().for_each(|tensor| *tensor = mirrored(&mirrored(tensor, key), key));
        Ok(())
    })?;
    assert_eq!(addresses[0], addresses[1]);
    tensors.iter().zip(&expected).for_each(|(tensor, data)| assert_holds(&stream, tensor, data));
    Ok(())
}

fn a_temporary_is_used_again_once_it_has_rested(cx: &Context) -> Outcome {
    /// Each has two launches, and rests for 128.
    const RESTING: usize = 64;
    let (_rig, plain, stream) = open(cx)?;
    let mut data: Vec<Vec<u32>> = (0..4).map(|_| random(LEN)).collect();
    let tensors: Vec<_> = data.iter().map(|tensor| stream.upload(tensor)).collect::<Result<_>>()?;
    let mut addresses = Vec::new();
    in_one_round(&stream, || {
        (0..3 * RESTING).try_for_each(|turn| {
            let (index, key, temporary) = (turn % 4, turn as u32, stream.alloc(LEN)?);
            addresses.push(temporary.address().0);
            data[index] = mirrored(&mirrored(&data[index], key), key);
            plain.mirror(&stream, &temporary, &tensors[index], key)?;
            plain.mirror(&stream, &tensors[index], &temporary, key)
        })
    })?;
    tensors.iter().zip(&data).for_each(|(tensor, data)| assert_holds(&stream, tensor, data));
    let distinct = |addresses: &[u64]| HashSet::<_>::from_iter(addresses).len();
    assert!(addresses.windows(RESTING + 1).all(|window| distinct(window) == window.len()));
    assert!(distinct(&addresses) < 2 * RESTING, "{} addresses", distinct(&addresses));
    Ok(())
}

/// Launches that look independent, and all change one word. Gives the rounds that came out wrong.
fn rounds_out_of_order(plain: &Plain, stream: &Stream, between: impl Fn()) -> Outcome<usize> {
    let (words, mut wrong) = (words(stream)?, 0);
    for _ in 0..60 {
        let hidden = stream.zeros::<u32>(1)?;
        in_one_round(stream, || {
            (0..LAUNCHES).zip(words.iter().cycle()).try_for_each(|(key, declared)| {
                between();
                // SAFETY: the round ends before the word goes, and a race only garbles it.
                unsafe { plain.fold(stream, hidden.address().0, declared, key) }
            })
        })?;
        wrong += usize::from(read(stream, &hidden)? != [folded(0, 0..LAUNCHES)]);
    }
    Ok(wrong)
}

fn an_undeclared_conflict_shows_only_with_reorder_and_no_fence(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    assert_eq!(rounds_out_of_order(&plain, &rig.device.stream()?, || ())?, 0);
    assert_eq!(rounds_out_of_order(&plain, &stream, || drop(stream.fence()))?, 0);
    let any = stream.alloc::<u8>(1)?;
    let declare = || stream.declare((&any,)).expect("the stream takes work");
    assert_eq!(rounds_out_of_order(&plain, &stream, declare)?, 0);
    assert_eq!(rig.device.stats().reordered, 0);
    // Only the CPU promises to show it.
    if rig.device.info().backend == "cpu" {
        assert_ne!(rounds_out_of_order(&plain, &stream, || ())?, 0);
    }
    Ok(())
}

fn unordered_uses_keep_their_order(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    let (words, pools) = (words(&stream)?, words(&stream)?);
    let mut expected = [0; 2];
    until_reordered(&rig, |_| {
        in_one_round(&stream, || {
            (0..LAUNCHES).zip((0..LANES).cycle()).try_for_each(|(key, lane)| {
                expected[lane % 2] = folded(expected[lane % 2], [key]);
                // SAFETY: the word is declared, and no other stream uses it.
                unsafe { plain.fold(&stream, pools[lane % 2].unordered(), &words[lane], key) }
            })
        })?;
        pools.iter().zip(expected).for_each(|(pool, value)| assert_holds(&stream, pool, &[value]));
        Ok(())
    })
}

fn launches_of_a_module_with_variables_keep_their_order(cx: &Context) -> Outcome {
    let (rig, _, stream) = open(cx)?;
    let kernel = r#"extern "C" __global__ void next(uint32_t* to) { HERE; *to = ++count; }"#;
    let sources = [
        format!("__device__ uint32_t count; {}", kernel.replace("HERE", "")),
        format!("static __device__ uint32_t count; {}", kernel.replace("HERE", "")),
        kernel.replace("HERE", "static uint32_t count"),
    ];
    let all = stream.alloc::<u32>(LAUNCHES as usize)?;
    for source in sources {
        let next = rig.device.compile(&source)?.kernel("next")?;
        for round in 0..40 {
            in_one_round(&stream, || {
                (0..all.len()).try_for_each(|at| {
                    // SAFETY: the argument matches, and the kernel writes its one element.
                    unsafe { stream.launch(&next, ONE_THREAD, (all.slice(at..=at)?.overwrite(),)) }
                })
            })?;
            assert_holds(
                &stream,
                &all,
                &Vec::from_iter((1..=LAUNCHES).map(|n| round * LAUNCHES + n)),
            );
        }
    }
    assert_eq!(rig.device.stats().reordered, 0);
    Ok(())
}

fn a_failure_skips_all_that_is_behind_it_and_nothing_ahead(cx: &Context) -> Outcome {
    let (rig, plain, stream) = open(cx)?;
    let ([other], data) = (rig.streams(), random(LEN));
    let (good, bad) = (stream.upload(&data)?, stream.upload(&data)?);
    fail_stream(&other, "spoiled")?;
    rig.set(&other, &bad, 0)?;
    let outputs: Vec<_> = (0..LAUNCHES).map(|_| stream.zeros(LEN)).collect::<Result<_>>()?;
    let round = |spoiled: Option<u32>| {
        in_one_round(&stream, || {
            outputs.iter().zip(0..).try_for_each(|(to, key)| {
                plain.mirror(
                    &stream,
                    to,
                    if spoiled == Some(key) { &bad } else { &good },
                    key + u32::from(spoiled.is_some()),
                )
            })
        })
    };
    until_reordered(&rig, |_| round(None))?;
    assert!(round(Some(40)).is_err());
    for (output, key) in outputs.iter().zip(1..) {
        drop(stream.recover());
        match key {
            ..=40 => assert_holds(&stream, output, &mirrored(&data, key)),
            _ => assert_caused_by(read(&stream, output), "spoiled"),
        }
    }
    Ok(())
}

fn a_graph_that_reorders_gives_the_result_in_order(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (plain, [stream]) = (Plain::load(cx, &rig)?, rig.streams());
    for (branches, kinds) in [(1, 2), (1, 7), (2, 7)] {
        let (medley, mut data) = (Medley::new(branches, 300, kinds), random(Medley::WORDS));
        let (all, recording) = (stream.upload(&data)?, rig.device.record()?);
        let streams: Vec<_> = (0..branches).map(|_| recording.stream_with(reordering())).collect();
        medley.submit(&plain, &streams, &all)?;
        let graph = recording.finish()?;
        for _ in 0..5 {
            graph.launch(&stream)?;
            medley.apply(&mut data);
            assert_holds(&stream, &all, &data);
        }
    }
    Ok(())
}
