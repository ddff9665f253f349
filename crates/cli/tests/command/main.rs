//! The command, through its binary.

mod bench;
mod compare;
mod compile;
mod devices;
mod reports;

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A real run. It must never be changed, and every release must read it.
const VERSION_1: &str = include_str!("../data/version-1.json");

/// A folder to run the command in.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes the sample, with a change.
    fn write_sample(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let mut sample = serde_json::from_str(VERSION_1).unwrap();
        change(&mut sample);
        self.write(name, sample.to_string());
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_streamfence"));
        command.args(args).current_dir(&self.0);
        command
    }

    /// Gives what it printed.
    #[track_caller]
    fn succeed(&self, args: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(status.success(), "{args:?} ended with {status}:\n{stdout}\n{stderr}");
        assert!(![&stdout, &stderr].iter().any(|text| text.contains(['\x1b', '\r'])), "not plain");
        stdout
    }

    #[track_caller]
    fn fail(&self, args: &[&str], cause: &str) {
        let output = self.command(args).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{args:?}: {log}");
        assert_has(&log, &["error: ", cause]);
    }
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

/// The sample's row of this name.
fn row<'a>(report: &'a mut Value, name: &str) -> &'a mut Value {
    let rows = report["devices"][0]["rows"].as_array_mut().unwrap();
    rows.iter_mut().find(|row| row["name"] == name).unwrap()
}
