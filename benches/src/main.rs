//! The suite by itself, which builds faster than the `streamfence` command.

use clap::Parser;
use streamfence_benches::{CountingAllocator, Options};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() -> anyhow::Result<()> {
    streamfence_benches::answer_if_child(&[]);
    streamfence_benches::run(&Options::parse(), &[], |_| Ok(()))
}
