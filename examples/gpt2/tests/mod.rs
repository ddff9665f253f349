//! Tests of the whole program. Those that are not ignored make their own tiny models.

mod hub;
mod inputs;
mod results;
mod tiny;
mod vendors;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use serde::Deserialize;
use serde_json::Value;

use crate::Options;

/// What `scripts/expected.py` got from `transformers`.
#[derive(Deserialize)]
struct Expected {
    tiny: Vec<Case>,
    distilgpt2: Vec<Case>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    config: Value,
    text: String,
    prompt: Vec<u32>,
    tokens: Vec<u32>,
    continuation: String,
    /// The first few of the last step.
    logits: Vec<f32>,
}

fn expected() -> Expected {
    serde_json::from_str(include_str!("expected.json")).unwrap()
}

impl Case {
    /// The line that `--ids` prints.
    fn line(&self) -> String {
        format!("{} {}\n", spaced(&self.prompt), spaced(&self.tokens))
    }

    #[track_caller]
    fn assert_logits(&self, logits: &[f32]) {
        let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-4 * b.abs().max(1.0);
        let logits = &logits[..self.logits.len()];
        assert!(logits.iter().zip(&self.logits).all(is_close), "{logits:?} for {:?}", self.logits);
    }
}

fn spaced(tokens: &[u32]) -> String {
    tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")
}

/// Runs the program, and gives its standard output.
fn gpt2(model: impl AsRef<Path>, args: &[&str]) -> Result<String> {
    let start = ["gpt2", "--model", model.as_ref().to_str().unwrap()];
    let mut out = Vec::new();
    crate::run(&Options::try_parse_from(start.iter().chain(args))?, &mut out)?;
    Ok(String::from_utf8(out)?)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("no error, where one should say: {words}") };
    assert!(format!("{error:#}").contains(words), "`{error:#}` does not say: {words}");
}
