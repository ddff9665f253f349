//! Parsers that are private to their crates, built here from the same files.
//!
//! Through the public API each sits in front of a driver or a compiler. Those are slow or absent,
//! and make no promise about damaged input.

#![allow(dead_code, reason = "only their parsing is called")]

#[path = "../../../hip-stand-in/src/code_object.rs"]
pub mod code_object;
#[path = "../../../backend-cuda/src/image.rs"]
pub mod cuda;
#[path = "../../../backend-cpu/src/compile/editor.rs"]
mod editor;
#[path = "../../../backend-hip/src/image.rs"]
pub mod hip;
#[path = "../../../backend-cpu/src/compile/lexer.rs"]
mod lexer;
#[path = "../../../backend-cpu/src/compile/rewrite.rs"]
mod rewrite;

const ENTRY_PREFIX: &str = "entry_";
const SIGNATURE_PREFIX: &str = "signature_";

/// The kernels that the CPU back end finds in preprocessed source.
pub fn kernels_in(source: &[u8]) -> Result<Vec<String>, String> {
    rewrite::rewrite(&lexer::unescape_markers(source)).map(|rewritten| rewritten.kernels)
}
