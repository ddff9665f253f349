//! A process that sees made-up drivers. A driver starts once in a process, so each question gets one.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, fs};

use streamfence::backend::support::Library;
use tempfile::TempDir;

const QUESTION: &str = "STREAMFENCE_TEST_QUESTION";
const LIST: &str = "list";

/// A driver's file, and the source that names its functions.
pub struct Driver {
    files: &'static [&'static str],
    prefix: &'static str,
    declarations: &'static str,
}

pub const CUDA: Driver = Driver {
    files: &["libcuda.so.1", "libcuda.so"],
    prefix: "cu",
    declarations: include_str!("../../../backend-cuda/src/api.rs"),
};

pub const HIP: Driver = Driver {
    files: &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"],
    prefix: "hip",
    declarations: include_str!("../../../backend-hip/src/api.rs"),
};

impl Driver {
    /// A fake can hide an installed driver, but the lack of one cannot.
    pub fn is_installed(&self) -> bool {
        let in_folder =
            |folder| self.files.iter().map(move |file| format!("{folder}{file}").into());
        let candidates = ["", "/opt/rocm/lib/"].into_iter().flat_map(in_folder);
        // SAFETY: these are the vendors' drivers.
        unsafe { Library::open("", candidates, "") }.is_ok()
    }
}

/// A folder of drivers, which is searched before the system's.
pub struct Machine(TempDir);

impl Machine {
    pub fn bare() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn without_gpus() -> Self {
        Self::bare().with(&CUDA, "", "").with(&HIP, "", "")
    }

    /// Adds a driver that lacks one function. Those that `source` does not define succeed and
    /// write nothing, so by default it has no devices.
    pub fn with(self, driver: &Driver, lacking: &str, source: &str) -> Self {
        let (prefix, mut source) = (driver.prefix, source.to_owned());
        let start = format!("fn {prefix}");
        let declared = driver.declarations.split(&start).skip(1);
        let names = declared.filter_map(|rest| rest.split('(').next());
        for name in names.chain(["GetErrorName", "GetErrorString"]) {
            let name = format!("{prefix}{name}");
            if name != lacking && !source.contains(&format!("int {name}(")) {
                source += &format!("int {name}() {{ return 0; }}\n");
            }
        }
        fs::write(self.0.path().join("fake.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "fake.c", "-o", driver.files[0]]).current_dir(&self.0);
        assert!(cc.status().unwrap().success());
        self
    }

    /// The devices' names, with spaces between.
    pub fn devices(&self) -> String {
        self.ask(LIST, None)
    }

    /// The name of the device that opened and did some work, or the error's kind and message.
    pub fn open(&self, spec: &str) -> String {
        self.ask(spec, None)
    }

    /// The same, with `STREAMFENCE_DEVICE` set.
    pub fn open_given(&self, spec: &str, variable: impl AsRef<OsStr>) -> String {
        self.ask(spec, Some(variable.as_ref()))
    }

    fn ask(&self, question: &str, variable: Option<&OsStr>) -> String {
        let mut child = Command::new(env::current_exe().unwrap());
        child.env(QUESTION, question).env("LD_LIBRARY_PATH", self.0.path());
        child.env("ROCM_PATH", self.0.path()).env_remove("HIP_PATH");
        child.env_remove("STREAMFENCE_DEVICE").envs(variable.map(|v| ("STREAMFENCE_DEVICE", v)));
        let output = child.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        // A panic that was caught prints too, and would have ended a program built to abort.
        assert!(output.status.success() && log.is_empty(), "{}\n{log}", output.status);
        String::from_utf8(output.stdout).unwrap()
    }
}

/// The answer, if this process was started to give one.
pub fn answer() -> Option<String> {
    let question = env::var(QUESTION).ok()?;
    if question == LIST {
        let names: Vec<_> = streamfence::devices().iter().map(|info| info.spec()).collect();
        return Some(names.join(" "));
    }
    Some(work_on(&question).unwrap_or_else(|e| format!("{:?}: {}", e.kind(), e.message())))
}

fn work_on(spec: &str) -> streamfence::Result<String> {
    let device = streamfence::open(spec)?;
    let stream = device.stream()?;
    assert_eq!(stream.download(&stream.upload(&[1u32, 2, 3])?)?.wait_sync()?, [1, 2, 3]);
    Ok(device.info().spec())
}
