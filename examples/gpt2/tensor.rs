//! A small tensor layer: safe operations over the kernels.
//!
//! Each operation checks its shapes, allocates its result and queues a launch. None waits, and none
//! has to think about what is still running: a dropped tensor's memory is reused in stream order.

use anyhow::{Result, ensure};
use streamfence::{Buffer, KernelArgs, Stream};

use crate::kernels::{Kernels, Op};

/// A matrix of `f32` on a device, in row order. Clones share their memory.
#[derive(Clone)]
pub struct Tensor {
    data: Buffer<f32>,
    rows: u32,
    columns: u32,
}

impl Tensor {
    pub fn data(&self) -> &Buffer<f32> {
        &self.data
    }

    pub fn rows(&self) -> u32 {
        self.rows
    }

    pub fn last_row(&self) -> Result<Self> {
        let data = self.data.slice(self.data.len() - self.columns as usize..)?;
        Ok(Self { data, rows: 1, ..*self })
    }

    fn expect(&self, rows: u32, columns: u32) -> Result<()> {
        let found = [self.rows, self.columns];
        ensure!(found == [rows, columns], "expected {:?} numbers, not {found:?}", [rows, columns]);
        Ok(())
    }
}

/// `weight` has a row for each output.
pub struct Linear {
    pub weight: Tensor,
    pub bias: Tensor,
}

pub struct Norm {
    pub gain: Tensor,
    pub shift: Tensor,
}

/// One layer's keys and values, for one sequence.
pub struct Cache {
    data: Buffer<f32>,
    capacity: u32,
}

/// How a checkpoint stores its numbers. The kernel `convert` knows these by their order.
#[derive(Clone, Copy)]
pub enum Format {
    F32,
    F16,
    Bf16,
}

/// The operations, on one stream.
#[derive(Clone, Copy)]
pub struct Ops<'a> {
    pub stream: &'a Stream,
    pub kernels: &'a Kernels,
    /// Whether a product shares its kernel with the steps before and after it.
    pub fuse: bool,
}

impl Ops<'_> {
    fn width(&self) -> u32 {
        self.kernels.config.width
    }

    fn alloc(&self, rows: u32, columns: u32) -> Result<Tensor> {
        Ok(Tensor { data: self.stream.alloc(rows as usize * columns as usize)?, rows, columns })
    }

    /// # Safety
    ///
    /// `args` must match the kernel, when it is launched for the shape of `like`.
    #[track_caller]
    unsafe fn launch(&self, op: Op, like: &Tensor, args: impl KernelArgs) -> Result<()> {
        let Kernels { config, tiling, .. } = self.kernels;
        let launch = tiling.launch(op, config, like.rows, like.columns);
        // SAFETY: the caller's promise.
        Ok(unsafe { self.stream.launch(self.kernels.get(op), launch, args) }?)
    }

    pub fn zeros(&self, rows: u32, columns: u32) -> Result<Tensor> {
        Ok(Tensor { data: self.stream.zeros(rows as usize * columns as usize)?, rows, columns })
    }

    pub fn cache(&self, capacity: u32) -> Result<Cache> {
        Ok(Cache { data: self.alloc(capacity, 2 * self.width())?.data, capacity })
    }

    /// Uploads a matrix. If `transposed`, `bytes` has it column by column.
    pub fn import(
        &self,
        bytes: &[u8],
        format: Format,
        [rows, columns]: [u32; 2],
        transposed: bool,
    ) -> Result<Tensor> {
        let y = self.alloc(rows, columns)?;
        let size = if matches!(format, Format::F32) { 4 } else { 2 };
        ensure!(bytes.len() == y.data.len() * size, "{} bytes for {rows} x {columns}", bytes.len());
        let x = self.stream.upload(bytes)?;
        let (row_step, column_step) = if transposed { (1, rows) } else { (columns, 1) };
        let args = (y.data.overwrite(), &x, format as u32, columns, row_step, column_step);
        // SAFETY: `x` has as many numbers as `y`, and either pair of steps visits each once.
        unsafe { self.launch(Op::Convert, &y, args) }?;
        Ok(y)
    }

    /// The embeddings of `tokens[start..end]`, which only the device may know yet.
    pub fn embed(
        &self,
        tokens: &Buffer<u32>,
        [start, end]: [u32; 2],
        meanings: &Tensor,
        places: &Tensor,
    ) -> Result<Tensor> {
        meanings.expect(self.kernels.config.vocabulary, self.width())?;
        places.expect(places.rows.max(end), self.width())?;
        ensure!(start < end && end as usize <= tokens.len(), "no tokens at {start}..{end}");
        let y = self.alloc(end - start, self.width())?;
        let args = (start, y.data.overwrite(), tokens, &meanings.data, &places.data);
        // SAFETY: the positions were checked, and the kernel checks each token.
        unsafe { self.launch(Op::Embed, &y, args) }?;
        Ok(y)
    }

    fn check_norm(&self, x: &Tensor, norm: &Norm) -> Result<()> {
        x.expect(x.rows, self.width())?;
        norm.gain.expect(1, self.width())?;
        norm.shift.expect(1, self.width())
    }

    pub fn layer_norm(&self, x: &Tensor, norm: &Norm) -> Result<Tensor> {
        self.check_norm(x, norm)?;
        let (y, epsilon) = (self.alloc(x.rows, x.columns)?, self.kernels.config.epsilon);
        let args = (y.data.overwrite(), &x.data, &norm.gain.data, &norm.shift.data, epsilon);
        // SAFETY: all have the width that the kernel was compiled for.
        unsafe { self.launch(Op::LayerNorm, &y, args) }?;
        Ok(y)
    }

    pub fn gelu(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.alloc(x.rows, x.columns)?;
        // SAFETY: both have the same shape.
        unsafe { self.launch(Op::Gelu, &y, (y.data.overwrite(), &x.data, y.columns)) }?;
        Ok(y)
    }

    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        b.expect(a.rows, a.columns)?;
        let y = self.alloc(a.rows, a.columns)?;
        // SAFETY: all have the same shape.
        unsafe { self.launch(Op::Add, &y, (y.data.overwrite(), &a.data, &b.data, y.columns)) }?;
        Ok(y)
    }

    /// Checks a product's shapes, and allocates its result.
    fn product(&self, x: &Tensor, Linear { weight, bias }: &Linear) -> Result<Tensor> {
        if x.columns != self.width() {
            x.expect(x.rows, self.kernels.config.inner())?;
        }
        weight.expect(weight.rows, x.columns)?;
        bias.expect(1, weight.rows)?;
        self.alloc(x.rows, weight.rows)
    }

    pub fn linear(&self, x: &Tensor, by: &Linear) -> Result<Tensor> {
        let y = self.product(x, by)?;
        let op = if x.columns == self.width() { Op::Linear } else { Op::LinearInner };
        let args = (y.data.overwrite(), &x.data, &by.weight.data, &by.bias.data, y.columns);
        // SAFETY: the shapes agree, and `op` was compiled for that of `x`.
        unsafe { self.launch(op, &y, args) }?;
        Ok(y)
    }

    /// `linear(x) + residual`
    pub fn linear_add(&self, x: &Tensor, by: &Linear, residual: &Tensor) -> Result<Tensor> {
        if !self.fuse {
            return self.add(&self.linear(x, by)?, residual);
        }
        let y = self.product(x, by)?;
        residual.expect(y.rows, y.columns)?;
        let op = if x.columns == self.width() { Op::LinearAdd } else { Op::LinearInnerAdd };
        let (weight, bias) = (&by.weight.data, &by.bias.data);
        let args = (y.data.overwrite(), &x.data, weight, bias, y.columns, &residual.data);
        // SAFETY: the shapes agree, and `op` was compiled for that of `x`.
        unsafe { self.launch(op, &y, args) }?;
        Ok(y)
    }

    /// `linear(layer_norm(x))`
    pub fn norm_linear(&self, x: &Tensor, norm: &Norm, by: &Linear) -> Result<Tensor> {
        if !self.fuse {
            return self.linear(&self.layer_norm(x, norm)?, by);
        }
        self.normed_product(x, norm, by, false)
    }

    /// `gelu(linear(layer_norm(x)))`
    pub fn norm_linear_gelu(&self, x: &Tensor, norm: &Norm, by: &Linear) -> Result<Tensor> {
        if !self.fuse {
            return self.gelu(&self.norm_linear(x, norm, by)?);
        }
        self.normed_product(x, norm, by, true)
    }

    fn normed_product(&self, x: &Tensor, norm: &Norm, by: &Linear, gelu: bool) -> Result<Tensor> {
        self.check_norm(x, norm)?;
        let (y, epsilon) = (self.product(x, by)?, self.kernels.config.epsilon);
        let op = if gelu { Op::NormLinearGelu } else { Op::NormLinear };
        let (weight, bias) = (&by.weight.data, &by.bias.data);
        let (gain, shift) = (&norm.gain.data, &norm.shift.data);
        let args = (y.data.overwrite(), &x.data, weight, bias, y.columns, gain, shift, epsilon);
        // SAFETY: the shapes agree, and `x` has the width that the kernel was compiled for.
        unsafe { self.launch(op, &y, args) }?;
        Ok(y)
    }

    /// Causal attention for rows that begin at position `start`. They join the cache.
    pub fn attention(&self, qkv: &Tensor, cache: &Cache, start: u32, scale: f32) -> Result<Tensor> {
        let Cache { data, capacity } = cache;
        qkv.expect(qkv.rows, 3 * self.width())?;
        ensure!(data.len() == *capacity as usize * 2 * self.width() as usize, "a foreign cache");
        ensure!(qkv.rows <= capacity.saturating_sub(start), "the cache is full");
        let y = self.alloc(qkv.rows, self.width())?;
        let args = (start, y.data.overwrite(), &qkv.data, data.read_write(), *capacity, scale);
        // SAFETY: the shapes agree, and the cache has room for every row.
        unsafe { self.launch(Op::Attention, &y, args) }?;
        Ok(y)
    }

    /// Sets `tokens[position + 1]` to the index of the greatest logit, or to `u32::MAX` if one is
    /// NaN or infinity.
    pub fn argmax(&self, logits: &Tensor, tokens: &Buffer<u32>, position: u32) -> Result<()> {
        logits.expect(1, self.kernels.config.vocabulary)?;
        ensure!((position as usize) + 1 < tokens.len(), "no room for a token after {position}");
        let parts = self.stream.alloc::<u64>(self.kernels.tiling.parts as usize)?;
        // SAFETY: there is a logit for each token, a part for each block, and room for the result.
        unsafe {
            self.launch(Op::BestOfParts, logits, (parts.overwrite(), &logits.data))?;
            self.launch(Op::Pick, logits, (position, tokens.read_write(), &parts))
        }
    }
}
