//! Bad prompts and bad files.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use super::{assert_fails, expected, gpt2, tiny};

#[test]
fn a_bad_prompt_is_refused_before_the_weights_are_needed() {
    let folder = tiny::folder();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    assert_fails(gpt2(&folder, &["--prompt", ""]), "the prompt is empty");
    assert_fails(gpt2(&folder, &["--prompt", " ", "--ids"]), "the prompt is empty");
    assert_fails(gpt2(&folder, &["--prompt", &"x".repeat(160)]), "too long: it has 160 tokens");
    assert_fails(gpt2(&folder, &["--prompt", "abc", "--tokens", "158"]), "use `--tokens 157`");
    assert_fails(gpt2(&folder, &["--prompt", "a", "--tokens", "4294967295"]), "too long");
    assert_fails(gpt2(&folder, &["--prompt", "1 257", "--ids"]), "has token 257");
    assert_fails(gpt2(&folder, &["--prompt", "1 -2", "--ids"]), "`-2` is no token id");
    assert_fails(gpt2(&folder, &["--prompt", "abc", "--tokens", "157"]), "no model.safetensors");
}

#[test]
fn a_text_may_fill_every_position() {
    let text = gpt2(tiny::folder(), &["--ids", "--prompt", "1 2", "--tokens", "158"]).unwrap();
    assert_eq!(text.split(' ').count(), 160);
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        let folder = tiny::folder();
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        let longer = [&whole, &b"x"[..]].concat();
        for bytes in [&whole[..whole.len() - 1], &whole[..9], &longer, b"<html>", b""] {
            fs::write(&path, bytes).unwrap();
            assert_fails(gpt2(&folder, &[]), &format!("{name} is damaged"));
        }
        fs::remove_file(&path).unwrap();
        assert_fails(gpt2(&folder, &[]), &format!("has no {name}"));
    }
}

#[test]
fn a_config_that_is_unsupported_or_not_the_weights_says_why() {
    let folder = tiny::folder();
    for (key, value, words) in [
        ("model_type", json!("llama"), "`model_type` is `llama`"),
        ("activation_function", json!("relu"), "`activation_function` is `relu`"),
        ("n_head", json!(0), "`n_head` is 0"),
        ("n_head", json!(5), "24 / 5"),
        ("n_embd", json!(u32::MAX), "`n_embd` is 4294967295"),
        ("n_embd", json!(-1), "`n_embd`"),
        ("n_layer", json!("2"), "`n_layer`"),
        ("layer_norm_epsilon", json!(-1), "`layer_norm_epsilon`"),
        ("n_inner", json!(38), "`n_inner` must be a multiple of 4"),
        ("n_positions", json!(161), "`wpe.weight` has the shape [160, 24], and not [161, 24]"),
        ("n_layer", json!(3), "they have no `h.2.ln_1.weight`"),
        ("n_layer", json!(1), "more layers than its 1"),
        ("tie_word_embeddings", json!(false), "they have no `lm_head.weight`"),
    ] {
        let mut config = expected().tiny.swap_remove(0).config;
        config[key] = value;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_fails(gpt2(&folder, &[]), words);
    }
}

#[test]
fn weights_that_are_no_numbers_are_reported() {
    let (folder, mut weights) = (tiny::folder(), tiny::weights(&expected().tiny[0].config));
    let path = folder.path().join("model.safetensors");
    tiny::save(&path, &weights, Dtype::I32);
    assert_fails(gpt2(&folder, &[]), "is I32; only F32, F16 and BF16");
    weights.last_mut().unwrap().numbers[3] = f32::NAN;
    tiny::save(&path, &weights, Dtype::F32);
    assert_fails(gpt2(&folder, &["--parallel=3"]), "NaN or infinity");
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_fails(gpt2(&folder, &[]), "git lfs pull");
}

#[test]
fn json_may_have_a_byte_order_mark() {
    let folder = tiny::folder();
    let clean = gpt2(&folder, &["--tokens=4"]).unwrap();
    for path in ["config.json", "tokenizer.json"].map(|name| folder.path().join(name)) {
        fs::write(&path, format!("\u{feff}{}\r\n", fs::read_to_string(&path).unwrap())).unwrap();
    }
    assert_eq!(gpt2(&folder, &["--tokens=4"]).unwrap(), clean);
}

#[test]
fn a_path_that_is_no_folder_is_not_taken_for_a_name() {
    for model in ["./missing", "/missing", "a/b/c", "a/..", "a b"] {
        assert_fails(gpt2(model, &[]), "neither a folder nor a model's name");
    }
    assert_fails(gpt2(tiny::folder().path().join("config.json"), &[]), "give the folder");
}
