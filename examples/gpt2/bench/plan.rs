//! One token's launches as a list, over memory that is allocated once.
//!
//! This is [`Model::forward`] as someone would write it for the bare driver. The profile uses it
//! too, to leave steps out.

use anyhow::Result;
use streamfence::{Args, Buffer, LaunchConfig, Stream};

use crate::kernels::Op;
use crate::model::Model;
use crate::tensor::{Linear, Norm, Tensor};

#[derive(Clone, Copy)]
pub enum Arg {
    /// An index into [`Plan::weights`].
    Weight(usize),
    /// An index into [`Plan::scratch`].
    Scratch(usize),
    Tokens,
    Position,
    /// The bits of an `unsigned` or a `float`.
    Word(u32),
}

pub struct Step {
    /// What it is for. Each layer's steps have the same names.
    pub name: &'static str,
    pub op: Op,
    pub config: LaunchConfig,
    pub args: Vec<Arg>,
    /// The size of the matrix that it multiplies by, if any.
    pub matrix_bytes: usize,
}

pub struct Plan<'a> {
    model: &'a Model,
    fuse: bool,
    /// The tokens to decode. Positions are less than this, and a sequence has one token more.
    pub count: u32,
    pub weights: Vec<Buffer<f32>>,
    /// The sizes of a sequence's own buffers, in floats.
    pub scratch: Vec<usize>,
    pub steps: Vec<Step>,
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a Model, fuse: bool, count: u32) -> Self {
        let config = &model.kernels.config;
        assert!(count <= config.positions);
        let (width, capacity) = (config.width, count + 1);
        let mut plan = Self { model, fuse, count, weights: vec![], scratch: vec![], steps: vec![] };

        let mut x = plan.scratch(width);
        let tables = [plan.weight(&model.meanings), plan.weight(&model.places)];
        plan.push("embed", Op::Embed, width, [&[Arg::Position, x, Arg::Tokens], &tables]);
        for layer in &model.layers {
            let qkv = plan.normed("qkv", x, &layer.attention_norm, &layer.qkv, false);
            let (heads, cache) =
                (plan.scratch(width), plan.scratch(2 * width as usize * capacity as usize));
            let sizes = [Arg::Word(capacity), Arg::Word(layer.attention_scale.to_bits())];
            plan.push(
                "attention",
                Op::Attention,
                width,
                [&[Arg::Position, heads, qkv, cache], &sizes],
            );
            x = plan.added("merge", [Op::Linear, Op::LinearAdd], heads, &layer.merge, x);
            let inner = plan.normed("expand", x, &layer.mlp_norm, &layer.expand, true);
            let ops = match config.inner() == width {
                true => [Op::Linear, Op::LinearAdd],
                false => [Op::LinearInner, Op::LinearInnerAdd],
            };
            x = plan.added("shrink", ops, inner, &layer.shrink, x);
        }
        let logits = plan.normed("head", x, &model.final_norm, &model.head, false);
        let parts = plan.scratch(2 * model.kernels.tiling.parts);
        plan.push("argmax", Op::BestOfParts, 1, [&[parts, logits]]);
        plan.push("argmax", Op::Pick, 1, [&[Arg::Position, Arg::Tokens, parts]]);
        plan
    }

    fn weight(&mut self, tensor: &Tensor) -> Arg {
        self.weights.push(tensor.data().clone());
        Arg::Weight(self.weights.len() - 1)
    }

    fn scratch(&mut self, floats: impl TryInto<usize>) -> Arg {
        self.scratch.push(floats.try_into().ok().expect("a size fits in memory"));
        Arg::Scratch(self.scratch.len() - 1)
    }

    fn push<const N: usize>(
        &mut self,
        name: &'static str,
        op: Op,
        columns: u32,
        args: [&[Arg]; N],
    ) {
        let kernels = &self.model.kernels;
        let config = kernels.tiling.launch(op, &kernels.config, 1, columns);
        self.steps.push(Step { name, op, config, args: args.concat(), matrix_bytes: 0 });
    }

    /// Adds a step that writes `columns` numbers to its first argument, and gives that.
    fn apply(&mut self, name: &'static str, op: Op, columns: u32, args: [&[Arg]; 2]) -> Arg {
        let y = self.scratch(columns);
        self.push(name, op, columns, [&[y], args[0], args[1]]);
        y
    }

    fn product(&mut self, name: &'static str, op: Op, x: Arg, by: &Linear, more: &[Arg]) -> Arg {
        let outputs = by.weight.rows();
        let args = [x, self.weight(&by.weight), self.weight(&by.bias), Arg::Word(outputs)];
        let y = self.apply(name, op, outputs, [&args, more]);
        self.steps.last_mut().unwrap().matrix_bytes = by.weight.data().len() * size_of::<f32>();
        y
    }

    fn normed(&mut self, name: &'static str, x: Arg, norm: &Norm, by: &Linear, gelu: bool) -> Arg {
        let (config, outputs) = (&self.model.kernels.config, by.weight.rows());
        let epsilon = Arg::Word(config.epsilon.to_bits());
        let norm = [self.weight(&norm.gain), self.weight(&norm.shift), epsilon];
        if self.fuse {
            let op = if gelu { Op::NormLinearGelu } else { Op::NormLinear };
            return self.product(name, op, x, by, &norm);
        }
        let x = self.apply("layer norm", Op::LayerNorm, config.width, [&[x], &norm]);
        let y = self.product(name, Op::Linear, x, by, &[]);
        if gelu { self.apply("gelu", Op::Gelu, outputs, [&[y], &[Arg::Word(outputs)]]) } else { y }
    }

    fn added(&mut self, name: &'static str, ops: [Op; 2], x: Arg, by: &Linear, to: Arg) -> Arg {
        let ([plain, fused], outputs) = (ops, by.weight.rows());
        if self.fuse {
            return self.product(name, fused, x, by, &[to]);
        }
        let y = self.product(name, plain, x, by, &[]);
        self.apply("add", Op::Add, outputs, [&[y, to], &[Arg::Word(outputs)]])
    }
}

/// A plan with its memory, to run through streamfence.
pub struct Bound<'a> {
    plan: &'a Plan<'a>,
    scratch: Vec<Buffer<f32>>,
    pub tokens: Buffer<u32>,
}

impl<'a> Bound<'a> {
    pub fn new(plan: &'a Plan<'a>, stream: &Stream, prompt: u32) -> Result<Self> {
        let scratch =
            plan.scratch.iter().map(|len| stream.zeros(*len)).collect::<Result<_, _>>()?;
        Ok(Self { plan, scratch, tokens: stream.upload(&vec![prompt; plan.count as usize + 1])? })
    }

    /// Queues the steps that `wanted` accepts.
    pub fn launch(&self, on: &Stream, position: u32, wanted: impl Fn(&Step) -> bool) -> Result<()> {
        assert!(position < self.plan.count);
        for step in self.plan.steps.iter().filter(|step| wanted(step)) {
            let mut args = Args::new();
            for arg in &step.args {
                match *arg {
                    Arg::Weight(index) => args.push(&self.plan.weights[index]),
                    Arg::Scratch(index) => args.push(self.scratch[index].read_write()),
                    Arg::Tokens => args.push(self.tokens.read_write()),
                    Arg::Position => args.push(position),
                    Arg::Word(bits) => args.push(bits),
                };
            }
            // SAFETY: a plan gives each kernel what the tensor layer does, for any such position.
            unsafe { on.launch(self.plan.model.kernels.get(step.op), step.config, args) }?;
        }
        Ok(())
    }
}
