//! The part of the portable prelude that is the same for every GPU.

use std::fmt::Write;

/// `<stdint.h>` as the host has it, so that toolkit headers agree.
const TYPES: [(&str, &str); 8] = [
    ("int8_t", "signed char"),
    ("uint8_t", "unsigned char"),
    ("int16_t", "short"),
    ("uint16_t", "unsigned short"),
    ("int32_t", "int"),
    ("uint32_t", "unsigned int"),
    ("int64_t", if cfg!(windows) { "long long" } else { "long" }),
    ("uint64_t", if cfg!(windows) { "unsigned long long" } else { "unsigned long" }),
];

/// The text that goes before a source.
///
/// Sources written for a run-time compiler often declare the integer types themselves, and not all
/// alike. Only the compiler can tell whether one does, so a type is left out once a log says so.
pub(super) struct Prelude<'a> {
    vendor: &'a str,
    types: Vec<(&'static str, &'static str)>,
}

impl<'a> Prelude<'a> {
    pub(super) fn new(vendor: &'a str) -> Self {
        Self { vendor, types: TYPES.to_vec() }
    }

    /// The whole program. Its log counts lines from the start of `source`, under `name`.
    pub(super) fn before(&self, source: &str, name: &str) -> String {
        let mut text = String::from("#line 1 \"streamfence prelude\"\n");
        for (name, meaning) in &self.types {
            let _ = writeln!(text, "typedef {meaning} {name};");
        }
        let name = name.replace('\\', "\\\\").replace('"', "\\\"").replace(char::is_control, " ");
        let _ = write!(text, "{}\n#line 1 \"{name}\"\n{source}\n", self.vendor);
        text
    }

    /// Leaves out the types that `log` says were declared twice, and tells whether there were any.
    pub(super) fn give_way(&mut self, log: &str) -> bool {
        let clashes = |line: &&str| {
            ["redeclaration", "redefinition", "already been declared", "conflicts", "ambiguous"]
                .iter()
                .any(|phrase| line.contains(phrase))
        };
        // The name is in the message or in the source line that follows it.
        let lines: Vec<&str> = log.lines().chain([""]).collect();
        let words: Vec<&str> = (lines.windows(2).filter(|pair| clashes(&pair[0])).flatten())
            .flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'))
            .collect();
        let before = self.types.len();
        self.types.retain(|(name, _)| !words.contains(name));
        self.types.len() < before
    }
}
