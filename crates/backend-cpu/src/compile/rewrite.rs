//! The changes to preprocessed CUDA C that macros cannot make. Every line keeps its number.
//!
//! - Each `extern "C" __global__` definition is followed by its entry and its signature.
//! - `__shared__` becomes `thread_local`, since a block runs on one thread of the host.
//! - `extern __shared__ T name[]` becomes a pointer to the dynamic shared memory.
//! - A loop that does not count (`while`, or `for` with no step) may be waiting for another thread,
//!   so it pauses now and then.
//!
//! Text that makes no sense here is left as it is, for the compiler to report.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::lexer::{self, Token};
use super::{ENTRY_PREFIX, SIGNATURE_PREFIX};

pub(super) const END_OF_PRELUDE: &str = "namespace __sf_end_of_prelude {}";

pub(super) struct Rewritten {
    pub text: String,
    pub kernels: Vec<String>,
}

/// The error is a line in the style of the compiler's log.
pub(super) fn rewrite(source: &str) -> Result<Rewritten, String> {
    let tokens = lexer::tokens(source, source.find(END_OF_PRELUDE).unwrap_or(0));
    let mut rewriter = Rewriter { source, closers: closers(&tokens), tokens, ..Default::default() };
    for at in 0..rewriter.tokens.len() {
        rewriter.visit(at).map_err(|feature| {
            let place = lexer::location(source, rewriter.tokens[at].start);
            format!(
                "{place}: error: the CPU back end cannot run {feature}; \
                 give it another way under `#ifdef STREAMFENCE_CPU`"
            )
        })?;
    }
    rewriter.edits.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut text, mut copied) = (String::new(), 0);
    for (range, replacement) in &rewriter.edits {
        text += &source[copied..range.start.max(copied)];
        text += replacement;
        copied = copied.max(range.end);
    }
    Ok(Rewritten { text: text + &source[copied..], kernels: rewriter.kernels })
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

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Namespace { extern_c: bool },
    Inner,
}

#[derive(Default)]
struct Rewriter<'a> {
    source: &'a str,
    tokens: Vec<Token<'a>>,
    closers: HashMap<usize, usize>,
    scopes: Vec<Scope>,
    /// The first token of the current declaration or statement.
    statement: usize,
    /// Kernels that have been declared `extern "C"`, which a later definition need not repeat.
    declared: HashSet<&'a str>,
    kernels: Vec<String>,
    edits: Vec<(Range<usize>, String)>,
}

impl<'a> Rewriter<'a> {
    fn visit(&mut self, at: usize) -> Result<(), &'static str> {
        match self.text(at) {
            "{" => self.scopes.push(self.scope_opened_at(at)),
            "}" => drop(self.scopes.pop()),
            "__global__" => {
                let is_entry = self.add_entry(at).is_some();
                self.replace(
                    at..at + 1,
                    if is_entry { "__attribute__((always_inline)) inline" } else { "" },
                );
            }
            "__launch_bounds__" => {
                let end = self.closer(at + 1).unwrap_or(at);
                (at..=end).for_each(|at| self.replace(at..at + 1, ""));
            }
            "__shared__" => self.shared(at),
            "while" | "for" => drop(self.add_poll(at)),
            "asm" | "__asm" | "__asm__" => {
                let open = self.level(at).find(|&at| self.text(at) == "(").unwrap_or(at);
                // An empty one only holds the compiler back, and is as good here as on a GPU.
                if self.text(open + 1) != "\"\"" || !matches!(self.text(open + 2), ":" | ")") {
                    return Err("inline PTX or other assembly");
                }
            }
            "<" if self.source[self.tokens[at].start..].starts_with("<<<")
                && self.text(at.wrapping_sub(1)) != "operator" =>
            {
                return Err("a launch from inside a kernel");
            }
            _ => {}
        }
        if matches!(self.text(at), "{" | "}" | ";") {
            self.statement = at + 1;
        }
        Ok(())
    }

    fn scope_opened_at(&self, at: usize) -> Scope {
        if self.text(self.statement) == "extern" && at == self.statement + 2 {
            Scope::Namespace { extern_c: self.text(at - 1) == "\"C\"" }
        } else if (self.statement..at).any(|at| self.text(at) == "namespace") {
            self.scope()
        } else {
            Scope::Inner
        }
    }

    /// Gives `None` unless the `__global__` at `at` defines a kernel that can be found by name.
    fn add_entry(&mut self, at: usize) -> Option<()> {
        let head = self.declaration();
        let is_attribute =
            |name| matches!(name, "__launch_bounds__" | "__attribute__" | "alignas" | "decltype");
        let name = head.iter().find(|&&word| {
            let text = self.text(word);
            word > at
                && self.text(word + 1) == "("
                && self.tokens[word].is_name()
                && !is_attribute(text)
        });
        let name = self.text(*name?);
        let find = |word| head.iter().copied().find(|&at| self.text(at) == word);
        let extern_c =
            find("\"C\"").is_some() || self.scope() == Scope::Namespace { extern_c: true };
        let bounds = find("__launch_bounds__").and_then(|at| Some(at + 2..self.closer(at + 1)?));
        if find("template").is_some() || !(extern_c || self.declared.contains(name)) {
            return None;
        }
        let inline = find("inline").or(find("__inline__"));
        self.declared.insert(name);

        let end = self.tokens[self.closer(*head.last()?)?].end();
        let bounds: String = bounds.map_or(String::new(), |bounds| self.join(bounds));
        let entry = format!(
            " extern \"C\" {{ \
             __attribute__((visibility(\"default\"))) void {ENTRY_PREFIX}{name}\
             (__sf::Frame* __sf_frame, void* __sf_fiber, unsigned __sf_first) \
             {{ __sf::enter<__sf::kernel({name})>(__sf_frame, __sf_fiber, __sf_first); }} \
             __attribute__((used)) auto {SIGNATURE_PREFIX}{name} = \
             __sf::signature<__sf::most_threads({bounds})>(__sf::kernel({name})); }}"
        );
        self.edits.push((end..end, entry));
        inline.into_iter().for_each(|at| self.replace(at..at + 1, ""));
        self.kernels.push(name.into());
        Some(())
    }

    fn shared(&mut self, at: usize) {
        let words = self.declaration();
        let Some(&external) = words.iter().find(|&&at| self.text(at) == "extern") else {
            return self.replace(at..at + 1, "thread_local");
        };
        let is_local = self.scope() == Scope::Inner;
        self.replace(at..at + 1, if is_local { "" } else { "thread_local" });
        self.replace(external..external + 1, "");
        for (index, &name) in words.iter().enumerate() {
            if self.text(name + 1) == "[" && self.text(name + 2) == "]" {
                self.replace(name..name + 1, &format!("(*const {})", self.text(name)));
                (name + 1..name + 3).for_each(|at| self.replace(at..at + 1, ""));
                let end = words[index..].iter().find(|&&at| matches!(self.text(at), "," | ";"));
                // The label keeps the pointer itself from counting as static shared memory.
                let label =
                    if is_local { String::new() } else { format!(" __asm__(\"__sf_{name}\")") };
                if let Some(&end) = end {
                    self.replace(end..end, &format!("{label} = __sf::DynamicShared()"));
                }
            }
        }
    }

    fn add_poll(&mut self, at: usize) -> Option<()> {
        let close = self.closer(at + 1)?;
        if self.text(at) == "for" {
            return (self.text(close - 1) == ";")
                .then(|| self.replace(close..close, "__sf::poll()"));
        }
        // Nothing can go before a declaration, and `do ... while (0)` is no loop.
        let declares = self.level(at + 2).take_while(|&at| at < close).any(|at| {
            self.text(at) == "=" && self.text(at + 1) != "=" && self.tokens[at - 1].is_name()
        });
        let never = close == at + 3 && matches!(self.text(at + 2), "0" | "false");
        (!declares && !never).then(|| self.replace(at + 2..at + 2, "__sf::poll(), "))
    }

    /// The current declaration's outermost tokens, up to and with its `;` or `{`.
    fn declaration(&self) -> Vec<usize> {
        let mut ended = false;
        let is_end = |at| matches!(self.text(at), ";" | "{");
        self.level(self.statement)
            .take_while(|&at| !std::mem::replace(&mut ended, is_end(at)))
            .collect()
    }

    /// The tokens from `start` on, stepping over whatever is in brackets.
    fn level(&self, start: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(start), |&at| Some(self.closer(at).unwrap_or(at) + 1))
            .take_while(|&at| at < self.tokens.len())
    }

    fn scope(&self) -> Scope {
        self.scopes.last().copied().unwrap_or(Scope::Namespace { extern_c: false })
    }

    fn closer(&self, at: usize) -> Option<usize> {
        self.closers.get(&at).copied()
    }

    fn text(&self, at: usize) -> &'a str {
        self.tokens.get(at).map_or("", |token| token.text)
    }

    /// The tokens on one line. Those that touched still do, as the two halves of `<<` must.
    fn join(&self, tokens: Range<usize>) -> String {
        let gap =
            |at: usize| if self.tokens[at - 1].end() < self.tokens[at].start { " " } else { "" };
        tokens.flat_map(|at| [gap(at), self.text(at)]).collect()
    }

    /// Replaces one token, or inserts before one if the range is empty.
    fn replace(&mut self, tokens: Range<usize>, text: &str) {
        let token = self.tokens[tokens.start];
        let end = if tokens.is_empty() { token.start } else { token.end() };
        self.edits.push((token.start..end, text.into()));
    }
}
