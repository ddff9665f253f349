//! Decoding through streamfence: as the example does, and with a recorded graph.

use std::ops::ControlFlow;

use anyhow::Result;
use streamfence::{Graph, Node, Stream};

use super::Lane;
use crate::decode::{Sequence, generate, pipeline};
use crate::kernels::Op;
use crate::model::Model;

pub struct Eager<'a> {
    model: &'a Model,
    stream: Stream,
    fuse: bool,
    prompt: u32,
    count: u32,
}

impl<'a> Eager<'a> {
    pub fn new(model: &'a Model, fuse: bool, prompt: u32, count: u32) -> Result<Self> {
        Ok(Self { model, stream: model.device().stream()?, fuse, prompt, count })
    }
}

impl Lane for Eager<'_> {
    fn decode(&mut self) -> Result<Vec<u32>> {
        let (ops, mut tokens) = (self.model.ops(&self.stream, self.fuse), Vec::new());
        generate(self.model, ops, &[self.prompt], self.count, |token, _| {
            tokens.push(token);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(tokens)
    }
}

pub struct Replayed {
    stream: Stream,
    sequence: Sequence,
    graph: Graph,
    /// The launches whose first argument is the position.
    positioned: Vec<Node>,
    count: u32,
}

impl Replayed {
    pub fn new(model: &Model, fuse: bool, prompt: u32, count: u32) -> Result<Self> {
        let stream = model.device().stream()?;
        let mut sequence = Sequence::new(model, model.ops(&stream, fuse), &[prompt], count)?;
        // The model's code records as it is: it only gets another stream.
        let recording = model.device().record()?;
        sequence.extend(model, model.ops(&recording.stream(), fuse))?;
        let graph = recording.finish()?;
        let launches_of = |op| graph.launches_of(model.kernels.get(op));
        let positioned = [Op::Embed, Op::Attention, Op::Pick].map(launches_of).concat();
        Ok(Self { stream, sequence, graph, positioned, count })
    }
}

impl Lane for Replayed {
    fn decode(&mut self) -> Result<Vec<u32>> {
        let queue = |position: u32| {
            for node in &self.positioned {
                // SAFETY: the sequence was made with room for `count` more tokens.
                unsafe { self.graph.set_arg(*node, 0, position) }?;
            }
            self.graph.launch(&self.stream)?;
            self.sequence.download(&self.stream, position + 1)
        };
        let mut tokens = Vec::new();
        pipeline(self.count, queue, |token| {
            tokens.extend(token.wait_sync()?);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(tokens)
    }
}
