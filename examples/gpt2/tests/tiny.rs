//! Tiny models, with the weights that `scripts/expected.py` gives `transformers`.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::expected;
use crate::config::Config;

pub struct Weight {
    pub name: String,
    pub shape: Vec<usize>,
    pub numbers: Vec<f32>,
}

/// Multiples of 1/128, which every format holds exactly. The seed is the name's Adler-32.
fn numbers(name: &str) -> impl Iterator<Item = f32> + use<> {
    let (a, b) = name
        .bytes()
        .fold((1, 0), |(a, b), byte| (a + u32::from(byte), (b + a + u32::from(byte)) % 65521));
    let next = |state: &u32| Some(state.wrapping_mul(1664525).wrapping_add(1013904223));
    let states = std::iter::successors(Some(b << 16 | a), next).skip(1);
    states.map(|state| ((state >> 25) as f32 - 64.0) / 128.0)
}

pub fn weights(config: &Value) -> Vec<Weight> {
    let config: Config = serde_json::from_value(config.clone()).unwrap();
    let (width, inner) = (config.width, config.inner());
    let mut all = Vec::new();
    let mut add = |name: String, shape: &[u32]| {
        let shape: Vec<_> = shape.iter().map(|size| *size as usize).collect();
        let offset = f32::from(name.contains("ln_") && name.ends_with("weight"));
        let numbers = numbers(&name).take(shape.iter().product()).map(|x| x + offset).collect();
        all.push(Weight { name, shape, numbers });
    };
    add("wte.weight".into(), &[config.vocabulary, width]);
    add("wpe.weight".into(), &[config.positions, width]);
    if !config.tie_word_embeddings {
        add("lm_head.weight".into(), &[config.vocabulary, width]);
    }
    let mut with_bias = |name: String, shape: &[u32]| {
        add(format!("{name}.weight"), shape);
        add(format!("{name}.bias"), &shape[shape.len() - 1..]);
    };
    with_bias("ln_f".into(), &[width]);
    for i in 0..config.layers {
        with_bias(format!("h.{i}.ln_1"), &[width]);
        with_bias(format!("h.{i}.ln_2"), &[width]);
        with_bias(format!("h.{i}.attn.c_attn"), &[width, 3 * width]);
        with_bias(format!("h.{i}.attn.c_proj"), &[width, width]);
        with_bias(format!("h.{i}.mlp.c_fc"), &[width, inner]);
        with_bias(format!("h.{i}.mlp.c_proj"), &[inner, width]);
    }
    all
}

pub fn save(path: &Path, weights: &[Weight], dtype: Dtype) {
    let encode = |number: &f32| {
        let bits = number.to_bits();
        let half = (bits >> 16 & 0x8000) | ((bits << 1 >> 14).saturating_sub(112 << 10));
        match dtype {
            Dtype::F16 => half.to_le_bytes()[..2].to_vec(),
            Dtype::BF16 => bits.to_le_bytes()[2..].to_vec(),
            _ => bits.to_le_bytes().to_vec(),
        }
    };
    let bytes = |weight: &Weight| weight.numbers.iter().flat_map(encode).collect();
    let bytes: Vec<Vec<u8>> = weights.iter().map(bytes).collect();
    let views = weights.iter().zip(&bytes).map(|(weight, bytes)| {
        (&weight.name, TensorView::new(dtype, weight.shape.clone(), bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// A token for each byte, so that every character beyond ASCII is split. Token 256 ends a text.
fn tokenizer() -> Value {
    let mut alphabet: Vec<_> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    alphabet.sort();
    alphabet.push("<|endoftext|>".into());
    let vocab: Value = alphabet.into_iter().zip(0..).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let model = json!({"type": "BPE", "vocab": vocab, "merges": []});
    json!({"version": "1.0", "pre_tokenizer": bytes, "decoder": bytes, "model": model})
}

pub fn folder_for(config: &Value) -> TempDir {
    let folder = tempfile::Builder::new().prefix("tiny modèl ").tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer().to_string()).unwrap();
    save(&folder.path().join("model.safetensors"), &weights(config), Dtype::F32);
    folder
}

/// The first tiny model.
pub fn folder() -> TempDir {
    folder_for(&expected().tiny[0].config)
}
