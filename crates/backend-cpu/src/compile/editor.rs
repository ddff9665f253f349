//! Moving about in tokens, and collecting changes to their text. Positions count tokens.

use std::collections::HashMap;
use std::ops::Range;

use super::lexer::{self, Token};

#[derive(Default)]
pub(super) struct Editor<'a> {
    pub tokens: Vec<Token<'a>>,
    source: &'a str,
    closers: HashMap<usize, usize>,
    edits: Vec<(Range<usize>, String)>,
}

impl<'a> Editor<'a> {
    /// The text before the byte `start` is kept as it is.
    pub fn new(source: &'a str, start: usize) -> Self {
        let tokens = lexer::tokens(source, start);
        Self { closers: closers(&tokens), tokens, source, edits: Vec::new() }
    }

    /// The text from a token to the end.
    pub fn rest(&self, at: usize) -> &'a str {
        &self.source[self.tokens[at].start..]
    }

    /// The tokens from `start` on, stepping over whatever is in brackets.
    pub fn level(&self, start: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(start), |&at| Some(self.closer(at).unwrap_or(at) + 1))
            .take_while(|&at| at < self.tokens.len())
    }

    pub fn closer(&self, at: usize) -> Option<usize> {
        self.closers.get(&at).copied()
    }

    pub fn text(&self, at: usize) -> &'a str {
        self.tokens.get(at).map_or("", |token| token.text)
    }

    /// The tokens on one line. Those that touched still do, as the two halves of `<<` must.
    pub fn join(&self, tokens: Range<usize>) -> String {
        let gap =
            |at: usize| if self.tokens[at - 1].end() < self.tokens[at].start { " " } else { "" };
        tokens.flat_map(|at| [gap(at), self.text(at)]).collect()
    }

    /// Replaces one token, or inserts before one if the range is empty.
    pub fn replace(&mut self, tokens: Range<usize>, text: &str) {
        let token = self.tokens[tokens.start];
        let end = if tokens.is_empty() { token.start } else { token.end() };
        self.edits.push((token.start..end, text.into()));
    }

    /// Inserts after a token.
    pub fn append(&mut self, at: usize, text: String) {
        let end = self.tokens[at].end();
        self.edits.push((end..end, text));
    }

    pub fn finish(mut self) -> String {
        self.edits.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut text, mut copied) = (String::new(), 0);
        for (range, replacement) in &self.edits {
            text += &self.source[copied..range.start.max(copied)];
            text += replacement;
            copied = copied.max(range.end);
        }
        text + &self.source[copied..]
    }
}

/// The index of the closing bracket for that of each opening one.
fn closers(tokens: &[Token<'_>]) -> HashMap<usize, usize> {
    let (mut open, mut closers) = (Vec::new(), HashMap::new());
    for (at, token) in tokens.iter().enumerate() {
        match token.text {
            "(" | "[" | "{" => open.push(at),
            ")" | "]" | "}" => closers.extend(open.pop().map(|opener| (opener, at))),
            _ => {}
        }
    }
    closers
}
