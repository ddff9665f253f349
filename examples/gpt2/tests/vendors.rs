//! The vendors' compilers, which need no GPU.

use streamfence::{CompileOptions, Result};

use super::expected;
use crate::config::Config;
use crate::kernels::{NAMES, SOURCE, Tiling};

fn assert_compiles(
    compile: fn(&str, &CompileOptions, &str) -> Result<Vec<u8>>,
    targets: [&str; 2],
) {
    let odd = serde_json::from_value(expected().tiny.pop().unwrap().config).unwrap();
    for (config, target) in [Config::default(), odd].iter().zip(targets) {
        let image = compile(SOURCE, &Tiling::PARALLEL.compile_options(config), target).unwrap();
        let image = String::from_utf8_lossy(&image);
        assert!(NAMES.iter().all(|name| image.contains(&format!("{name}\0"))), "{target}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels() {
    assert_compiles(streamfence::cuda::compile, ["sm_90", "sm_75"]);
}

#[test]
#[ignore = "needs ROCm"]
fn hiprtc_compiles_the_kernels() {
    assert_compiles(streamfence::hip::compile, ["gfx942", "gfx1100"]);
}
