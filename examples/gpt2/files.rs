//! Where a model's files come from: a folder, or the Hugging Face Hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::hub::{Hub, Settings};

pub const DAMAGED: &str = "is damaged or incomplete: replace it, or delete it if it was downloaded";

pub enum Files {
    Folder(PathBuf),
    Hub(Box<Hub>),
}

impl Files {
    pub fn open(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Ok(Self::Folder(model.into()));
        }
        ensure!(!Path::new(model).exists(), "`{model}` is a file: give the folder that holds it");
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            model.splitn(2, '/').all(is_word),
            "`{model}` is neither a folder nor a model's name, such as `openai-community/gpt2`"
        );
        let settings = Settings::from(|name| std::env::var(name).ok())?;
        Ok(Self::Hub(Box::new(Hub::new(model, settings))))
    }

    /// The path of a file, if the model has it. This may download it.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.exists())),
            Self::Hub(hub) => hub.find(name),
        }
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| anyhow!(self.lacks(name)))
    }

    /// Says that a file was not found, and where.
    pub fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(hub) => hub.lacks(name),
        }
    }
}

/// Reads UTF-8, without the byte-order mark that some editors add.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let json: serde_json::Map<_, _> = serde_json::from_str(&read_text(path)?)
        .map_err(|error| anyhow!("{} {DAMAGED} ({error})", path.display()))?;
    serde_path_to_error::deserialize(serde_json::Value::Object(json))
        .map_err(|error| anyhow!("`{}` in {}: {}", error.path(), path.display(), error.inner()))
}
