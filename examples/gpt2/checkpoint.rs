//! A model's weights, in one safetensors file or several.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::files::{DAMAGED, Files, read_json};
use crate::tensor::Format;

pub struct Checkpoint {
    shards: Vec<Shard>,
}

struct Shard {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
    tensors: Metadata,
}

#[derive(Deserialize)]
struct Index {
    weight_map: HashMap<String, String>,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        // SAFETY: as in every loader that maps its weights, the file must not change meanwhile.
        let bytes = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        if bytes.starts_with(b"version https://git-lfs") {
            bail!("{} is only a pointer to the weights: run `git lfs pull`", path.display());
        }
        let (header, tensors) = SafeTensors::read_metadata(&bytes)
            .map_err(|error| anyhow!("{} {DAMAGED} ({error})", path.display()))?;
        Ok(Self { path, bytes, data_start: size_of::<u64>() + header, tensors })
    }
}

impl Checkpoint {
    pub fn open(files: &Files) -> Result<Self> {
        if let Some(path) = files.find("model.safetensors")? {
            return Ok(Self { shards: vec![Shard::open(path)?] });
        }
        let Some(path) = files.find("model.safetensors.index.json")? else {
            bail!(
                "{}; weights in other formats must be converted",
                files.lacks("model.safetensors")
            );
        };
        let names: BTreeSet<_> = read_json::<Index>(&path)?.weight_map.into_values().collect();
        let open = |name: &String| {
            let is_plain = Path::new(name).file_name().is_some_and(|last| last == name.as_str());
            ensure!(is_plain, "{} lists `{name}`, which is not beside it", path.display());
            Shard::open(files.require(name)?)
        };
        Ok(Self { shards: names.iter().map(open).collect::<Result<_>>()? })
    }

    /// A model that was saved with its head has a prefix on all else.
    fn find(&self, name: &str) -> Option<(&Shard, &safetensors::tensor::TensorInfo)> {
        let prefixed = format!("transformer.{name}");
        self.shards.iter().find_map(|shard| {
            Some((shard, shard.tensors.info(name).or_else(|| shard.tensors.info(&prefixed))?))
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The bytes of a tensor, which must have this shape.
    pub fn get(&self, name: &str, shape: &[u32]) -> Result<(&[u8], Format)> {
        let Some((shard, info)) = self.find(name) else {
            bail!("the weights do not match config.json: they have no `{name}`");
        };
        let path = shard.path.display();
        ensure!(
            info.shape.iter().copied().eq(shape.iter().map(|size| *size as usize)),
            "{path} does not match config.json: `{name}` has the shape {:?}, and not {shape:?}",
            info.shape
        );
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => bail!("`{name}` in {path} is {other}; only F32, F16 and BF16 can be loaded"),
        };
        let (start, end) = info.data_offsets;
        Ok((&shard.bytes[shard.data_start..][start..end], format))
    }
}
