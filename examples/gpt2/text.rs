//! Between text and tokens.

use anyhow::{Context, Result, anyhow};
use tokenizers::Tokenizer;

use crate::files::{DAMAGED, Files, read_text};

pub enum Codec {
    Text(Box<Tokenizer>),
    /// Tokens are written as their numbers, with spaces between.
    Numbers,
}

impl Codec {
    pub fn load(files: &Files) -> Result<Self> {
        let path = files.require("tokenizer.json")?;
        let mut tokenizer: Tokenizer = (read_text(&path)?.parse())
            .map_err(|error| anyhow!("{} {DAMAGED} ({error})", path.display()))?;
        // Settings left over from training would silently cut or pad a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        Ok(Self::Text(Box::new(tokenizer)))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let number = |word: &str| word.parse().with_context(|| format!("`{word}` is no token id"));
        match self {
            Self::Text(tokenizer) => {
                let encoding = tokenizer.encode_fast(text, true);
                Ok(encoding.map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
            }
            Self::Numbers => text.split_whitespace().map(number).collect(),
        }
    }

    /// The text of tokens that follow others.
    fn decode(&self, tokens: &[u32]) -> Result<String> {
        let Self::Text(tokenizer) = self else {
            return Ok(tokens.iter().map(|token| format!(" {token}")).collect());
        };
        if let Some(token) = tokens.iter().find(|token| tokenizer.id_to_token(**token).is_none()) {
            return Err(anyhow!(
                "tokenizer.json does not match the model: it has no token {token}"
            ));
        }
        tokenizer.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }
}

/// Turns tokens into text as they come. A token may end in the middle of a character.
pub struct Speller<'a> {
    codec: &'a Codec,
    held: Vec<u32>,
}

impl<'a> Speller<'a> {
    pub fn new(codec: &'a Codec) -> Self {
        Self { codec, held: Vec::new() }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.held.push(token);
        let text = self.codec.decode(&self.held)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.held.clear();
        Ok(text)
    }

    /// What is still held. A character that was never completed shows as U+FFFD.
    pub fn finish(self) -> Result<String> {
        self.codec.decode(&self.held)
    }
}
