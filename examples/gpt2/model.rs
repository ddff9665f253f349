//! GPT-2 itself.

use anyhow::{Result, ensure};
use streamfence::{Buffer, Device, Stream};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::kernels::{Kernels, Tiling};
use crate::tensor::{Cache, Linear, Norm, Ops, Tensor};

/// The weights and kernels on one device. Any number of threads and streams may share them.
pub struct Model {
    pub kernels: Kernels,
    pub meanings: Tensor,
    pub places: Tensor,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Linear,
}

pub struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    pub attention_scale: f32,
    pub merge: Linear,
    pub mlp_norm: Norm,
    pub expand: Linear,
    pub shrink: Linear,
}

impl Model {
    pub fn load(
        device: &Device,
        config: &Config,
        checkpoint: &Checkpoint,
        tiling: Tiling,
    ) -> Result<Self> {
        let &Config { width, vocabulary, layers, .. } = config;
        ensure!(
            !checkpoint.has(&format!("h.{layers}.ln_1.weight")),
            "the weights do not match config.json: they have more layers than its {layers}"
        );
        let kernels = Kernels::compile(device, config.clone(), tiling)?;
        let stream = device.stream()?;
        let load =
            Loader { checkpoint, ops: Ops { stream: &stream, kernels: &kernels, fuse: true } };

        let meanings = load.table("wte", vocabulary)?;
        let places = load.table("wpe", config.positions)?;
        let layer = |i| -> Result<_> {
            Ok(Layer {
                attention_norm: load.norm(&format!("h.{i}.ln_1"))?,
                qkv: load.linear(&format!("h.{i}.attn.c_attn"), width, 3 * width)?,
                attention_scale: config.attention_scale(i),
                merge: load.linear(&format!("h.{i}.attn.c_proj"), width, width)?,
                mlp_norm: load.norm(&format!("h.{i}.ln_2"))?,
                expand: load.linear(&format!("h.{i}.mlp.c_fc"), width, config.inner())?,
                shrink: load.linear(&format!("h.{i}.mlp.c_proj"), config.inner(), width)?,
            })
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;
        let final_norm = load.norm("ln_f")?;
        let weight = match config.tie_word_embeddings {
            true => meanings.clone(),
            false => load.table("lm_head", vocabulary)?,
        };
        let head = Linear { weight, bias: load.ops.zeros(1, vocabulary)? };

        // Other streams would wait for the weights anyway. This reports a failure as the load's.
        stream.synchronize()?;
        Ok(Self { kernels, meanings, places, layers, final_norm, head })
    }

    pub fn device(&self) -> &Device {
        self.meanings.data().device()
    }

    pub fn ops<'a>(&'a self, stream: &'a Stream, fuse: bool) -> Ops<'a> {
        Ops { stream, kernels: &self.kernels, fuse }
    }

    /// Queues a pass over `tokens[start..end]`, and gives the logits for the token after them.
    /// `caches` has the earlier positions of each layer.
    pub fn forward(
        &self,
        ops: Ops<'_>,
        tokens: &Buffer<u32>,
        [start, end]: [u32; 2],
        caches: &[Cache],
    ) -> Result<Tensor> {
        let mut x = ops.embed(tokens, [start, end], &self.meanings, &self.places)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            let qkv = ops.norm_linear(&x, &layer.attention_norm, &layer.qkv)?;
            let heads = ops.attention(&qkv, cache, start, layer.attention_scale)?;
            x = ops.linear_add(&heads, &layer.merge, &x)?;
            let inner = ops.norm_linear_gelu(&x, &layer.mlp_norm, &layer.expand)?;
            x = ops.linear_add(&inner, &layer.shrink, &x)?;
        }
        ops.norm_linear(&x.last_row()?, &self.final_norm, &self.head)
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    ops: Ops<'a>,
}

impl Loader<'_> {
    fn vector(&self, name: &str, len: u32) -> Result<Tensor> {
        let (bytes, format) = self.checkpoint.get(name, &[len])?;
        self.ops.import(bytes, format, [1, len], false)
    }

    fn table(&self, name: &str, rows: u32) -> Result<Tensor> {
        let shape = [rows, self.ops.kernels.config.width];
        let (bytes, format) = self.checkpoint.get(&format!("{name}.weight"), &shape)?;
        self.ops.import(bytes, format, shape, false)
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        let part = |part| self.vector(&format!("{name}.{part}"), self.ops.kernels.config.width);
        Ok(Norm { gain: part("weight")?, shift: part("bias")? })
    }

    /// The checkpoint has a row for each input. The kernels want each output's weights together.
    fn linear(&self, name: &str, inputs: u32, outputs: u32) -> Result<Linear> {
        let (bytes, format) = self.checkpoint.get(&format!("{name}.weight"), &[inputs, outputs])?;
        Ok(Linear {
            weight: self.ops.import(bytes, format, [outputs, inputs], true)?,
            bias: self.vector(&format!("{name}.bias"), outputs)?,
        })
    }
}
