//! Greedy decoding that never lets the device wait for the host.
//!
//! Each token stays on the device, where the next pass reads it. So the host queues a few passes
//! ahead, and only then waits for the oldest one's token.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use streamfence::{Buffer, Pending, Stream};

use crate::model::Model;
use crate::tensor::{Cache, Ops, Tensor};

/// Passes in the queue. Enough to cover a thread's waking, and few to waste at the text's end.
pub const AHEAD: usize = 4;

/// Queues `count` steps, at most [`AHEAD`] at a time, and gives each to `finish` in turn.
pub fn pipeline<T>(
    count: u32,
    mut queue: impl FnMut(u32) -> Result<T>,
    mut finish: impl FnMut(T) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (mut steps, mut queued) = (0..count, VecDeque::new());
    loop {
        for step in steps.by_ref().take(AHEAD - queued.len()) {
            queued.push_back(queue(step)?);
        }
        let Some(oldest) = queued.pop_front() else { return Ok(()) };
        if finish(oldest)?.is_break() {
            return Ok(());
        }
    }
}

/// One text on the device.
pub struct Sequence {
    tokens: Buffer<u32>,
    caches: Vec<Cache>,
    /// Tokens that the model has been given.
    seen: u32,
    /// Tokens that there will be once the queued work is done.
    len: u32,
}

impl Sequence {
    /// Starts with `prompt`, and has room for `more` tokens.
    pub fn new(model: &Model, ops: Ops<'_>, prompt: &[u32], more: u32) -> Result<Self> {
        model.kernels.config.check_prompt(prompt, more)?;
        let len = prompt.len() as u32;
        let mut tokens = prompt.to_vec();
        tokens.resize((len + more) as usize, 0);
        let caches = model.layers.iter().map(|_| ops.cache(len + more)).collect::<Result<_>>()?;
        Ok(Self { tokens: ops.stream.upload(&tokens)?, caches, seen: 0, len })
    }

    /// Queues the choice of one more token, and gives its logits. The first pass takes the whole
    /// prompt.
    pub fn extend(&mut self, model: &Model, ops: Ops<'_>) -> Result<Tensor> {
        let logits = model.forward(ops, &self.tokens, [self.seen, self.len], &self.caches)?;
        ops.argmax(&logits, &self.tokens, self.len - 1)?;
        (self.seen, self.len) = (self.len, self.len + 1);
        Ok(logits)
    }

    pub fn download(&self, stream: &Stream, position: u32) -> Result<Pending<Vec<u32>>> {
        Ok(stream.download(&self.tokens.slice(position as usize..=position as usize)?)?)
    }
}

/// Continues `prompt` by up to `count` tokens, and gives `take` each one with its logits.
pub fn generate(
    model: &Model,
    ops: Ops<'_>,
    prompt: &[u32],
    count: u32,
    mut take: impl FnMut(u32, &Tensor) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut sequence = Sequence::new(model, ops, prompt, count)?;
    let queue = |step| {
        let _range = ops.stream.range("token");
        let logits = sequence.extend(model, ops)?;
        Ok((sequence.download(ops.stream, prompt.len() as u32 + step)?, logits))
    };
    pipeline(count, queue, |(token, logits)| {
        let token = token.wait_sync()?[0];
        ensure!(token != u32::MAX, "the model gave NaN or infinity: its weights are damaged");
        take(token, &logits)
    })
}
