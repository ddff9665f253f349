//! The conformance suite on the first GPU, or else the CPU. `STREAMFENCE_DEVICE` chooses another.

use std::process::ExitCode;

fn main() -> ExitCode {
    streamfence_conformance::main(|| streamfence::backend("auto"))
}
