//! GPT-2 inference, as a framework would write it on streamfence. See `docs/gpt2.md`.
//!
//! ```text
//! cargo run --release --example gpt2 -- --prompt "The capital of France is" --tokens 16
//! ```
//!
//! Read [`tensor`], [`model`] and [`decode`] first. The rest finds files and prints.

mod bench;
mod checkpoint;
mod config;
mod decode;
mod files;
mod hub;
mod kernels;
mod model;
mod tensor;
#[cfg(test)]
mod tests;
mod text;
mod writer;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use streamfence::bytemuck;

use checkpoint::Checkpoint;
use config::Config;
use files::Files;
use kernels::Tiling;
use model::Model;
use text::Codec;
use writer::{Prompt, ReaderLeft, Writer};

/// Continues text with GPT-2, always choosing the likeliest token.
#[derive(Parser)]
#[command(name = "gpt2")]
struct Options {
    /// A model's name on the Hugging Face Hub, or a folder with its files
    #[arg(long, default_value = "openai-community/gpt2")]
    model: String,
    /// The text to continue; give it again for more prompts
    #[arg(long, default_value = "Once upon a time", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// The most tokens to add to each prompt
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
    tokens: u32,
    /// Decode N prompts at once, each on its own thread and stream; too few prompts are repeated
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256))]
    parallel: Option<u16>,
    /// Such as `cpu`, `cuda` or `hip:1`
    #[arg(long, default_value = "auto")]
    device: String,
    /// Launch a kernel for every operation, as an eager framework does
    #[arg(long)]
    unfused: bool,
    /// Read and print token ids, which needs no tokenizer
    #[arg(long)]
    ids: bool,
    /// Save the logits of every step of every prompt, as raw f32
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// Save a trace for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Compare ways of launching the kernels, for one prompt and for `--parallel` (default 8)
    #[arg(long, conflicts_with_all = ["prompt", "unfused", "ids", "logits", "trace"])]
    bench: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse(), &mut io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error) if error.is::<ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    // Whatever can be wrong with a prompt is found before the weights are downloaded.
    ensure!(!options.prompt.contains(&String::new()), config::EMPTY_PROMPT);
    let files = Files::open(&options.model)?;
    let config = Config::load(&files)?;
    if options.bench {
        let prompts = options.parallel.map_or(8, u32::from);
        return bench::run(&options.device, &config, &files, options.tokens, prompts, out);
    }
    let codec = if options.ids { Codec::Numbers } else { Codec::load(&files)? };
    let threads = options.parallel.map_or(1, usize::from);
    let mut prompts = Vec::new();
    for text in options.prompt.iter().cycle().take(threads.max(options.prompt.len())) {
        let tokens = codec.encode(text)?;
        config.check_prompt(&tokens, options.tokens)?;
        prompts.push(Prompt { text, tokens });
    }

    let device = streamfence::open(&options.device)?;
    let tiling = Tiling::best_for(device.info());
    let model = Model::load(&device, &config, &Checkpoint::open(&files)?, tiling)?;
    let streams = (0..threads).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
    let tracer = options.trace.as_ref().map(|_| device.trace()).transpose()?;

    let start = Instant::now();
    let totals = Writer { options, model: &model, codec: &codec }.write(&prompts, &streams, out)?;
    let rate = totals.tokens as f64 / start.elapsed().as_secs_f64();
    eprintln!("{} tokens on {}, {rate:.0} a second", totals.tokens, device.info());

    if let Some(path) = &options.logits {
        fs::write(path, bytemuck::cast_slice(&totals.logits))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    if let Some((path, tracer)) = options.trace.as_ref().zip(tracer) {
        tracer.finish().save(path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
