//! Finding devices where drivers are missing or old, and names are messy.
//!
//! It has no standard harness, so it can also be built with `-C panic=abort`.

mod machine;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use machine::{CUDA, HIP, Machine};

fn main() -> ExitCode {
    if let Some(answer) = machine::answer() {
        print!("{answer}");
        return ExitCode::SUCCESS;
    }
    macro_rules! trial {
        ($test:ident $(, unless $cannot_run:expr)?) => {
            Trial::test(stringify!($test), || {
                $test();
                Ok(())
            })
            .with_ignored_flag(!cfg!(target_os = "linux") $(|| $cannot_run)?)
        };
    }
    let trials = vec![
        trial!(missing_drivers_leave_the_cpu, unless CUDA.is_installed() || HIP.is_installed()),
        trial!(old_drivers_leave_the_cpu),
        trial!(drivers_without_devices_leave_the_cpu),
        trial!(gpus_are_listed_first),
        trial!(a_gpu_that_does_not_open_is_no_reason_to_use_the_cpu),
        trial!(the_variable_is_read_as_people_type_it),
        trial!(a_wrong_variable_is_an_error_that_names_it),
        trial!(a_named_device_overrides_the_variable),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

#[track_caller]
fn assert_error(answer: String, kind: &str, words: &[&str]) {
    let fits = answer.starts_with(kind) && words.iter().all(|word| answer.contains(word));
    assert!(fits, "expected {kind} with {words:?}, and got: {answer}");
}

#[track_caller]
fn assert_only_the_cpu(machine: &Machine) {
    assert_eq!(machine.devices(), "cpu:0");
    assert_eq!(machine.open("auto"), "cpu:0");
}

/// Its two GPUs can be listed, but not opened.
fn with_busy_gpus() -> Machine {
    let source = "int cuDeviceGetCount(int *count) { *count = 2; return 0; }
                  int cuDevicePrimaryCtxRetain() { return 46; }";
    Machine::bare().with(&CUDA, "", source).with(&HIP, "", "")
}

fn missing_drivers_leave_the_cpu() {
    let machine = Machine::bare();
    assert_only_the_cpu(&machine);
    assert_error(machine.open("cuda"), "Unavailable", &["tried libcuda.so.1", "CUDA 12.0"]);
    assert_error(machine.open("hip"), "Unavailable", &["tried", "libamdhip64.so", "ROCM_PATH"]);
}

fn old_drivers_leave_the_cpu() {
    let machine = Machine::bare().with(&CUDA, "cuGraphLaunch", "").with(&HIP, "hipGraphLaunch", "");
    assert_only_the_cpu(&machine);
    let (cuda, hip) = (machine.open("cuda"), machine.open("hip"));
    assert_error(cuda, "Unavailable", &["libcuda.so.1 lacks `cuGraphLaunch`", "CUDA 12.0"]);
    assert_error(hip, "Unavailable", &["libamdhip64.so lacks `hipGraphLaunch`", "ROCm 6.0"]);
}

fn drivers_without_devices_leave_the_cpu() {
    let machine = Machine::without_gpus();
    assert_only_the_cpu(&machine);
    for spec in ["cuda:0", "hip:0", "cpu:1"] {
        assert_error(machine.open(spec), "Unavailable", &[spec]);
    }
}

fn gpus_are_listed_first() {
    assert_eq!(with_busy_gpus().devices(), "cuda:0 cuda:1 cpu:0");
}

fn a_gpu_that_does_not_open_is_no_reason_to_use_the_cpu() {
    let machine = with_busy_gpus();
    for answer in [machine.open("auto"), machine.open_given("auto", " Auto ")] {
        assert_error(answer, "", &["cuDevicePrimaryCtxRetain"]);
    }
}

fn the_variable_is_read_as_people_type_it() {
    // Here, only the variable can lead `auto` to the CPU.
    let machine = with_busy_gpus();
    for value in ["cpu", " CPU:0 ", "Cpu : 0\r\n", "\u{feff}cpu", "\tcpu:00"] {
        assert_eq!(machine.open_given("auto", value), "cpu:0", "{value:?}");
    }
    let machine = Machine::without_gpus();
    for blank in ["", " \r\n"] {
        assert_eq!(machine.open_given("auto", blank), "cpu:0", "{blank:?}");
    }
}

fn a_wrong_variable_is_an_error_that_names_it() {
    let machine = Machine::without_gpus();
    for value in ["gpu", "0", "cuda:", "cuda:-1", "cpu:0,cpu:0", "cuda 0", "çuda"] {
        let words = ["STREAMFENCE_DEVICE", &format!("{value:?}"), "\"cuda:1\""];
        assert_error(machine.open_given("auto", value), "InvalidArgument", &words);
    }
    #[cfg(unix)]
    {
        let not_text = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(b"cpu\xff");
        let answer = machine.open_given("auto", not_text);
        assert_error(answer, "InvalidArgument", &["STREAMFENCE_DEVICE"]);
    }
    assert!(machine.open_given("auto", "x".repeat(100_000)).len() < 1000);
    // A device that was asked for is never replaced with another.
    assert_error(machine.open_given("auto", "cuda:3"), "Unavailable", &["cuda:3"]);
}

fn a_named_device_overrides_the_variable() {
    let machine = Machine::without_gpus();
    for value in ["cuda", "nonsense"] {
        assert_eq!(machine.open_given("cpu", value), "cpu:0");
    }
}
