//! Runs the suite with three more contenders, on a CUDA device.

mod chains;
mod cube;
mod tracked;

use clap::Parser;
use streamfence_benches::contenders::Entrant;
use streamfence_benches::{CountingAllocator, Options};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// cubecl is last, because its thread would add to the others' CPU time while idle.
const PEERS: [Entrant; 3] = [chains::ENTRANT, tracked::ENTRANT, cube::ENTRANT];

fn main() -> anyhow::Result<()> {
    streamfence_benches::answer_if_child(&PEERS);
    streamfence_benches::run(&Options::parse(), &PEERS, |_| Ok(()))
}
