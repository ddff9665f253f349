//! The kernels, compiled for one model's sizes, and the shapes of their launches.

use anyhow::Result;
use streamfence::{CompileOptions, Device, DeviceInfo, Kernel, LaunchConfig};

use crate::config::Config;

pub const SOURCE: &str = include_str!("kernels.cu");

macro_rules! ops {
    ($($op:ident $name:literal,)*) => {
        /// A kernel of `kernels.cu`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Op { $($op),* }

        /// The kernels' names, in the order of [`Op`].
        pub const NAMES: &[&str] = &[$($name),*];
    };
}

ops! {
    Convert "convert",
    Embed "embed",
    LayerNorm "layer_norm",
    Gelu "gelu",
    Add "add",
    Linear "linear",
    LinearInner "linear_inner",
    LinearAdd "linear_add",
    LinearInnerAdd "linear_inner_add",
    NormLinear "norm_linear",
    NormLinearGelu "norm_linear_gelu",
    Attention "attention",
    BestOfParts "best_of_parts",
    Pick "pick",
}

/// How work is divided among blocks and threads. `kernels.cu` describes the fields.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    threads: u32,
    attention_threads: u32,
    tile: u32,
    inner_tile: u32,
    pub parts: u32,
}

impl Tiling {
    pub const PARALLEL: Self =
        Self { threads: 128, attention_threads: 512, tile: 8, inner_tile: 2, parts: 128 };
    pub const SERIAL: Self =
        Self { threads: 1, attention_threads: 1, tile: 96, inner_tile: 24, parts: 1 };

    /// Either runs on every back end. This is the fast one.
    pub fn best_for(device: &DeviceInfo) -> Self {
        if device.backend == "cpu" { Self::SERIAL } else { Self::PARALLEL }
    }

    pub fn compile_options(&self, config: &Config) -> CompileOptions {
        (CompileOptions::default().name("kernels.cu"))
            .header("parallel.cuh", include_str!("parallel.cuh"))
            .header("serial.cuh", include_str!("serial.cuh"))
            .define("WIDTH", config.width)
            .define("INNER", config.inner())
            .define("HEAD", config.head_width())
            .define("VOCABULARY", config.vocabulary)
            .define("THREADS", self.threads)
            .define("ATTENTION_THREADS", self.attention_threads)
            .define("TILE", self.tile)
            .define("INNER_TILE", self.inner_tile)
            .define("PARTS", self.parts)
    }

    /// The launch of `op` that gives `rows` rows of `columns` numbers.
    pub fn launch(&self, op: Op, config: &Config, rows: u32, columns: u32) -> LaunchConfig {
        let (grid, threads) = match op {
            Op::Convert | Op::LayerNorm => ([rows, 1, 1], self.threads),
            Op::Embed | Op::Gelu | Op::Add => {
                ([rows, columns.div_ceil(self.threads), 1], self.threads)
            }
            Op::Linear | Op::LinearAdd | Op::NormLinear | Op::NormLinearGelu => {
                ([rows, columns.div_ceil(self.tile), 1], self.threads)
            }
            Op::LinearInner | Op::LinearInnerAdd => {
                ([rows, columns.div_ceil(self.inner_tile), 1], self.threads)
            }
            Op::Attention => ([rows, config.heads, 1], self.attention_threads),
            Op::BestOfParts => ([self.parts, 1, 1], self.threads),
            Op::Pick => ([1, 1, 1], self.threads),
        };
        LaunchConfig::new(grid, [threads, 1, 1])
    }
}

pub struct Kernels {
    pub config: Config,
    pub tiling: Tiling,
    all: Vec<Kernel>,
}

impl Kernels {
    pub fn compile(device: &Device, config: Config, tiling: Tiling) -> Result<Self> {
        let module = device.compile_with(SOURCE, &tiling.compile_options(&config))?;
        let all = NAMES.iter().map(|name| module.kernel(name)).collect::<Result<_, _>>()?;
        Ok(Self { config, tiling, all })
    }

    pub fn get(&self, op: Op) -> &Kernel {
        &self.all[op as usize]
    }
}
