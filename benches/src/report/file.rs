//! Reports on disk.
//!
//! Every version stays readable, and `crates/cli/tests/data` keeps a file of each. A field with a
//! default may be added within a version, since readers ignore what they do not know. Any other
//! change, such as a new unit, needs a new version.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Outcome, Report};

const FORMAT: &str = "streamfence-bench";
const VERSION: u64 = 1;
/// A full run takes about 100 KiB a device.
const MOST_BYTES: u64 = 16 << 20;

#[derive(Serialize)]
struct Stored<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    report: &'a Report,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Header {
    format: Option<String>,
    version: Option<serde_json::Value>,
}

impl Report {
    /// Writes it as JSON.
    pub fn save(&self, path: &Path) -> Result<()> {
        let stored = Stored { format: FORMAT, version: VERSION, report: self };
        replace_file(path, (serde_json::to_string_pretty(&stored)? + "\n").as_bytes())
    }

    /// Reads what [`save`](Self::save) wrote, in this version or an earlier one.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
            Self::parse(&bytes)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let (size, most) = (bytes.len() as u64, MOST_BYTES >> 20);
        ensure!(size <= MOST_BYTES, "it is over {most} MiB, which no benchmark report is");
        let is_wide = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
        ensure!(!is_wide, "it is UTF-16 text; save it as UTF-8");
        let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
        ensure!(!bytes.trim_ascii().is_empty(), "it is empty");
        let damaged = |error: serde_json::Error| match error.is_eof() {
            true => anyhow!("it is cut short: {error}"),
            false => anyhow!("it is damaged, or not from `streamfence bench --json`: {error}"),
        };
        let header: Header = serde_json::from_slice(bytes).map_err(damaged)?;
        let is_ours = header.format.as_deref() == Some(FORMAT);
        ensure!(is_ours, "it is not from `streamfence bench --json`: \"format\" is not {FORMAT:?}");
        match header.version.and_then(|version| version.as_u64()) {
            Some(1..=VERSION) => {}
            Some(newer @ 1..) => bail!(
                "its format is version {newer}, and this streamfence reads up to {VERSION}; \
                 install a newer streamfence"
            ),
            _ => bail!("it is damaged: \"version\" is not a whole number from 1 up"),
        }
        let report: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        report.validate().context("it is damaged")?;
        Ok(report)
    }

    fn validate(&self) -> Result<()> {
        unique("device", self.devices.iter().map(|device| &device.device))?;
        for device in &self.devices {
            unique("scenario", device.rows.iter().map(|row| &row.name))?;
            for row in &device.rows {
                unique("contender", row.cells.iter().map(|cell| &cell.contender))?;
                for cell in &row.cells {
                    let Outcome::Measured(figure) = cell.outcome else { continue };
                    let values = [figure.median, figure.p99, figure.spread.unwrap_or(0.0)];
                    let is_sound = values.iter().all(|value| (0.0..1e30).contains(value));
                    let (name, row) = (&cell.contender, &row.name);
                    ensure!(is_sound, "{name:?} has an impossible figure in {row:?}");
                }
            }
        }
        Ok(())
    }
}

fn unique<'a>(what: &str, mut names: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(*name)) {
        Some(name) => bail!("the {what} {name:?} appears twice"),
        None => Ok(()),
    }
}

/// Writes a file so that a process that is killed leaves the old contents or the new.
pub fn replace_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> std::io::Result<()> {
        // A link, a pipe or a device must be written through, and not replaced.
        let old = fs::symlink_metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return fs::write(path, contents);
        }
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".{}.tmp", std::process::id()));
        let mut file = File::create_new(&draft)?;
        (old.map_or(Ok(()), |old| file.set_permissions(old.permissions())))
            .and_then(|()| file.write_all(contents))
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| _ = fs::remove_file(&draft))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
