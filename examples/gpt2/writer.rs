//! Continues several prompts at once, and prints them in order.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::{Mutex, mpsc};
use std::{fmt, thread};

use anyhow::{Context, Result};
use streamfence::Stream;

use crate::model::Model;
use crate::text::{Codec, Speller};
use crate::{Options, decode};

/// Nobody wants the rest of the text.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ReaderLeft {}

pub struct Prompt<'a> {
    pub text: &'a str,
    pub tokens: Vec<u32>,
}

/// Some of the output.
#[derive(Default)]
pub struct Piece {
    pub text: String,
    pub tokens: usize,
    pub logits: Vec<f32>,
}

pub struct Writer<'a> {
    pub options: &'a Options,
    pub model: &'a Model,
    pub codec: &'a Codec,
}

impl Writer<'_> {
    /// Continues the prompts on a thread for each stream. They are printed in order: one as it is
    /// decoded, while those after it collect in their channels.
    pub fn write(
        &self,
        prompts: &[Prompt],
        streams: &[Stream],
        out: &mut impl Write,
    ) -> Result<Piece> {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            prompts.iter().map(|_| mpsc::channel()).unzip();
        let jobs = Mutex::new(prompts.iter().zip(senders));
        let next_job = || jobs.lock().unwrap().next();
        thread::scope(|scope| {
            for stream in streams {
                scope.spawn(move || {
                    while let Some((prompt, sender)) = next_job() {
                        let send = |piece| sender.send(Ok(piece)).map_err(|_| ReaderLeft.into());
                        if let Err(error) = self.continue_prompt(stream, prompt, send) {
                            _ = sender.send(Err(error));
                        }
                    }
                });
            }
            let mut totals = Piece::default();
            // Leaving early drops the receivers, which stops the threads.
            for piece in receivers.into_iter().flatten() {
                let Piece { text, tokens, logits } = piece?;
                match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft)?,
                    written => written.context("cannot write the text")?,
                }
                totals.tokens += tokens;
                totals.logits.extend(logits);
            }
            Ok(totals)
        })
    }

    fn continue_prompt(
        &self,
        stream: &Stream,
        prompt: &Prompt,
        send: impl Fn(Piece) -> Result<()>,
    ) -> Result<()> {
        let Self { options, model, codec } = self;
        send(Piece { text: prompt.text.to_owned(), ..Piece::default() })?;
        let (ops, mut speller) = (model.ops(stream, !options.unfused), Speller::new(codec));
        decode::generate(model, ops, &prompt.tokens, options.tokens, |token, logits| {
            let logits = match options.logits {
                Some(_) => stream.download(logits.data())?.wait_sync()?,
                None => Vec::new(),
            };
            let ends = model.kernels.config.ends_text(token);
            let text = if ends && !options.ids { String::new() } else { speller.push(token)? };
            send(Piece { text, tokens: 1, logits })?;
            Ok(if ends { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        send(Piece { text: speller.finish()? + "\n", ..Piece::default() })
    }
}
