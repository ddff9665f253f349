//! The right tokens, in every way of getting them.

use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;
use streamfence::bytemuck;

use super::{Case, expected, gpt2, spaced, tiny};
use crate::bench::plan::{Bound, Plan};
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::decode::generate;
use crate::files::Files;
use crate::kernels::Tiling;
use crate::model::Model;
use crate::tensor::Format;
use crate::text::{Codec, Speller};

fn load(model: &Path, tiling: Tiling) -> Model {
    let files = Files::open(model.to_str().unwrap()).unwrap();
    let (config, checkpoint) = (Config::load(&files).unwrap(), Checkpoint::open(&files).unwrap());
    Model::load(&streamfence::open("auto").unwrap(), &config, &checkpoint, tiling).unwrap()
}

/// The tokens, and the last one's logits.
fn decode(model: &Model, fuse: bool, prompt: &[u32], count: usize) -> (Vec<u32>, Vec<f32>) {
    let stream = model.device().stream().unwrap();
    let (mut tokens, mut last) = (Vec::new(), Vec::new());
    generate(model, model.ops(&stream, fuse), prompt, count as u32, |token, logits| {
        tokens.push(token);
        last = stream.download(logits.data())?.wait_sync()?;
        Ok(ControlFlow::Continue(()))
    })
    .unwrap();
    (tokens, last)
}

fn assert_tiny_models_match(tiling: Tiling) {
    for case in expected().tiny {
        let model = load(tiny::folder_for(&case.config).path(), tiling);
        for fuse in [true, false] {
            let (tokens, logits) = decode(&model, fuse, &case.prompt, case.tokens.len());
            assert_eq!(tokens, case.tokens, "{}, fused: {fuse}", case.config);
            case.assert_logits(&logits);
        }
    }
}

#[track_caller]
fn assert_prints(folder: impl AsRef<Path>, case: &Case) {
    let args = ["--ids", "--tokens=8", "--prompt", &spaced(&case.prompt)];
    assert_eq!(gpt2(folder, &args).unwrap(), case.line());
}

#[test]
fn the_kernels_for_cpus_match_transformers() {
    assert_tiny_models_match(Tiling::SERIAL);
}

#[test]
fn the_kernels_for_gpus_match_transformers() {
    assert_tiny_models_match(Tiling::PARALLEL);
}

#[test]
#[ignore = "downloads distilgpt2"]
fn distilgpt2_matches_transformers() {
    let (cases, logits) = (expected().distilgpt2, tempfile::NamedTempFile::new().unwrap());
    let mut args = vec!["--tokens=16", "--parallel=2", "--logits", logits.path().to_str().unwrap()];
    args.extend(cases.iter().flat_map(|case| ["--prompt", &case.text]));
    let text: String = cases.iter().map(|c| format!("{}{}\n", c.text, c.continuation)).collect();
    assert_eq!(gpt2("distilbert/distilgpt2", &args).unwrap(), text);

    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&fs::read(logits).unwrap());
    let mut steps = logits.chunks(50257);
    for case in &cases {
        let own: Vec<_> = steps.by_ref().take(case.tokens.len()).collect();
        let best = |step: &&[f32]| (0..).zip(*step).max_by(|a, b| a.1.total_cmp(b.1)).unwrap().0;
        assert_eq!(own.iter().map(best).collect::<Vec<u32>>(), case.tokens);
        case.assert_logits(own.last().unwrap());
    }
}

#[test]
fn parallel_prompts_are_printed_in_order_and_repeated_if_too_few() {
    let (folder, cases) = (tiny::folder(), expected().tiny);
    let (long, short) = (spaced(&cases[1].prompt), spaced(&cases[0].prompt));
    let both = cases[1].line() + &cases[0].line();
    for (threads, text) in [("1", &both), ("2", &both), ("6", &both.repeat(3))] {
        let args =
            ["--ids", "--tokens=8", "--prompt", &long, "--prompt", &short, "--parallel", threads];
        assert_eq!(&gpt2(&folder, &args).unwrap(), text);
    }
}

#[test]
fn the_end_of_text_token_ends_the_text() {
    let mut case = expected().tiny.swap_remove(0);
    case.config["eos_token_id"] = json!([999, case.tokens[2]]);
    let end = case.tokens.iter().position(|token| *token == case.tokens[2]).unwrap();
    case.tokens.truncate(end + 1);
    assert_prints(tiny::folder_for(&case.config), &case);
}

#[test]
fn prefixed_names_short_floats_and_shards_give_the_same_tokens() {
    let (folder, case) = (tiny::folder(), &expected().tiny[0]);
    let mut weights = tiny::weights(&case.config);
    weights.iter_mut().for_each(|weight| weight.name.insert_str(0, "transformer."));
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let mut map = json!({});
    for (shard, dtype) in weights.chunks(10).zip([Dtype::F16, Dtype::BF16, Dtype::F32]) {
        let file = format!("model-{dtype}.safetensors");
        tiny::save(&folder.path().join(&file), shard, dtype);
        shard.iter().for_each(|weight| map[&weight.name] = json!(file));
    }
    let index = json!({"weight_map": map}).to_string();
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    assert_prints(&folder, case);
}

#[test]
fn the_edges_of_f16_convert_exactly() {
    let model = load(tiny::folder().path(), Tiling::SERIAL);
    let stream = model.device().stream().unwrap();
    let halves: [u16; 7] = [0x8000, 0x0001, 0x83ff, 0x0400, 0x7bff, 0xfc00, 0x7e00];
    let bytes = bytemuck::cast_slice(&halves);
    let floats = model.ops(&stream, true).import(bytes, Format::F16, [1, 7], false).unwrap();
    let floats = stream.download(floats.data()).unwrap().wait_sync().unwrap();
    let least = 1.0 / 16_777_216.0;
    assert_eq!(floats[..6], [0.0, least, -1023.0 * least, 1024.0 * least, 65504.0, -f32::INFINITY]);
    assert!(floats[0].is_sign_negative() && floats[6].is_nan());
}

#[test]
fn the_first_of_equal_logits_wins() {
    for tiling in [Tiling::SERIAL, Tiling::PARALLEL] {
        let model = load(tiny::folder().path(), tiling);
        let stream = model.device().stream().unwrap();
        let (ops, tokens) = (model.ops(&stream, true), stream.zeros::<u32>(2).unwrap());
        let mut logits = [-f32::INFINITY; 257];
        (logits[3], logits[130], logits[140], logits[256]) = (-2.0, -0.0, 0.0, 0.0);
        let logits = ops.import(bytemuck::cast_slice(&logits), Format::F32, [1, 257], false);
        ops.argmax(&logits.unwrap(), &tokens, 0).unwrap();
        assert_eq!(stream.download(&tokens).unwrap().wait_sync().unwrap(), [0, 130]);
    }
}

#[test]
fn a_character_is_printed_once_all_its_tokens_have_come() {
    let folder = tiny::folder();
    let codec = Codec::load(&Files::Folder(folder.path().into())).unwrap();
    let tokens = codec.encode("a🦀é語").unwrap();
    let mut speller = Speller::new(&codec);
    let pieces: Vec<_> = tokens[..9].iter().map(|token| speller.push(*token).unwrap()).collect();
    assert_eq!(pieces, ["a", "", "", "", "🦀", "", "é", "", ""]);
    assert_eq!(speller.finish().unwrap(), "\u{fffd}");
}

#[test]
fn the_baselines_plan_computes_what_the_model_does() {
    for case in expected().tiny {
        let model = load(tiny::folder_for(&case.config).path(), Tiling::SERIAL);
        let stream = model.device().stream().unwrap();
        for fuse in [true, false] {
            let plan = Plan::new(&model, fuse, 12);
            let bound = Bound::new(&plan, &stream, 5).unwrap();
            (0..12).for_each(|position| bound.launch(&stream, position, |_| true).unwrap());
            let tokens = stream.download(&bound.tokens).unwrap().wait_sync().unwrap();
            assert_eq!(tokens[1..], decode(&model, fuse, &[5], 12).0);
        }
    }
}

#[test]
fn the_benchmark_finds_that_all_ways_agree() {
    let report = gpt2(tiny::folder(), &["--bench", "--tokens=6", "--parallel=2"]).unwrap();
    for words in ["Fused, 14 launches", "Unfused, 25 launches", "explicit graph", "whole token"] {
        assert!(report.contains(words), "{report}");
    }
}
