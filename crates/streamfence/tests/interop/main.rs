//! DLPack, and the `cudarc` and cubecl features where they are on, on the first GPU or the CPU.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each test uses only what it made")]

#[cfg(feature = "cubecl-0_11")]
mod cubecl;
#[cfg(feature = "cudarc-0_19")]
mod cudarc;
mod dlpack;
mod rig;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

/// The tests, ignored unless `$can_run`.
macro_rules! trials {
    ($can_run:expr; $($test:ident),* $(,)?) => {
        [$(libtest_mimic::Trial::test(
            concat!(module_path!(), "::", stringify!($test)).trim_start_matches("interop::"),
            || $test().map_err(|error| format!("{error:?}").into()),
        ).with_ignored_flag(!$can_run)),*]
    };
}
use trials;

fn main() -> ExitCode {
    // It also keeps a GPU's context alive between the tests.
    let device = streamfence::open("auto").expect("a device should open");
    eprintln!("on {}", device.info());
    let mut trials: Vec<Trial> = Vec::new();
    trials.extend(dlpack::trials(device.info()));
    #[cfg(feature = "cudarc-0_19")]
    trials.extend(cudarc::trials(device.info()));
    #[cfg(feature = "cubecl-0_11")]
    trials.extend(cubecl::trials());
    // One test's module load would wait for another's slow kernel, and hide a missing wait.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}
