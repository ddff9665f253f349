//! A model's `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::files::{Files, read_json};

pub const EMPTY_PROMPT: &str = "the prompt is empty: give the model some text to continue";

/// What `transformers` calls `GPT2Config`, with the same defaults.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Config {
    model_type: String,
    #[serde(rename = "vocab_size")]
    pub vocabulary: u32,
    #[serde(rename = "n_positions")]
    pub positions: u32,
    #[serde(rename = "n_embd")]
    pub width: u32,
    #[serde(rename = "n_layer")]
    pub layers: u32,
    #[serde(rename = "n_head")]
    pub heads: u32,
    n_inner: Option<u32>,
    activation_function: String,
    #[serde(rename = "layer_norm_epsilon")]
    pub epsilon: f32,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    pub tie_word_embeddings: bool,
    eos_token_id: Option<Ids>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a token's number or a list of them")]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: "gpt2".into(),
            vocabulary: 50257,
            positions: 1024,
            width: 768,
            layers: 12,
            heads: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            eos_token_id: Some(Ids::One(50256)),
        }
    }
}

impl Config {
    pub fn load(files: &Files) -> Result<Self> {
        let path = files.require("config.json")?;
        let config: Self = read_json(&path)?;
        config.check().with_context(|| format!("cannot run the model of {}", path.display()))?;
        Ok(config)
    }

    /// The kernels rely on these.
    fn check(&self) -> Result<()> {
        let Self { model_type, activation_function: activation, width, heads, .. } = self;
        ensure!(model_type == "gpt2", "`model_type` is `{model_type}`, and not `gpt2`");
        if !["gelu_new", "gelu_fast", "gelu_pytorch_tanh"].contains(&activation.as_str()) {
            bail!("`activation_function` is `{activation}`; only `gelu_new` is implemented");
        }
        let sizes = [
            ("vocab_size", self.vocabulary, 500_000),
            ("n_positions", self.positions, 1 << 20),
            ("n_embd", self.width, 8192),
            ("n_layer", self.layers, 1024),
            ("n_head", self.heads, 1024),
            ("n_inner", self.inner(), 32_768),
        ];
        for (name, size, most) in sizes {
            ensure!((1..=most).contains(&size), "`{name}` is {size}, and must be from 1 to {most}");
        }
        ensure!(
            width.is_multiple_of(4 * heads) && self.head_width() <= 128,
            "`n_embd` / `n_head` is {width} / {heads}, and must be a multiple of 4 up to 128"
        );
        ensure!(self.inner().is_multiple_of(4), "`n_inner` must be a multiple of 4");
        ensure!(self.epsilon >= 0.0, "`layer_norm_epsilon` must not be negative");
        Ok(())
    }

    /// The width inside a layer's feed-forward network.
    pub fn inner(&self) -> u32 {
        self.n_inner.unwrap_or(self.width.saturating_mul(4))
    }

    pub fn head_width(&self) -> u32 {
        self.width / self.heads
    }

    /// What a layer multiplies its attention scores by.
    pub fn attention_scale(&self, layer: u32) -> f32 {
        let by_width = if self.scale_attn_weights { self.head_width() as f32 } else { 1.0 };
        let by_layer = if self.scale_attn_by_inverse_layer_idx { layer + 1 } else { 1 };
        1.0 / by_width.sqrt() / by_layer as f32
    }

    pub fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Ids::One(id)) => *id == token,
            Some(Ids::Several(ids)) => ids.contains(&token),
            None => false,
        }
    }

    /// Checks that the model can continue `prompt` by `more` tokens.
    pub fn check_prompt(&self, prompt: &[u32], more: u32) -> Result<()> {
        let (len, Self { positions, vocabulary, .. }) = (prompt.len(), self);
        ensure!(len > 0, EMPTY_PROMPT);
        match (*positions as usize).saturating_sub(len) {
            0 => bail!(
                "the prompt is too long: it has {len} tokens, and the model holds {positions} \
                 including those that it adds"
            ),
            room if room < more as usize => bail!(
                "the prompt's {len} tokens and {more} more are too long for the model, which holds \
                 {positions}: shorten the prompt, or use `--tokens {room}`"
            ),
            _ => {}
        }
        if let Some(token) = prompt.iter().find(|token| *token >= vocabulary) {
            bail!("the prompt has token {token}, and the model's `vocab_size` is {vocabulary}");
        }
        Ok(())
    }
}
