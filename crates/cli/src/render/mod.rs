//! A report as a page, a table or a chart. Every name in a report may be anyone's text.

mod chart;
mod html;
mod markdown;

use anyhow::{Context, Result, bail};
use streamfence_benches::report::Report;
use streamfence_benches::report::text::plain;

pub use self::html::html;
pub use self::markdown::markdown;

/// One chart that stands alone.
pub fn svg(report: &Report) -> Result<String> {
    let [device] = &report.devices[..] else {
        bail!("a chart shows one device, and the run has {}; use --device", report.devices.len());
    };
    let chart = match &device.rows[..] {
        [row] => chart::contenders(row, true),
        _ => chart::overview(device).context("no chosen scenario has a time or rate to compare")?,
    };
    Ok(chart + "\n")
}

/// Makes text safe in HTML and XML, also in a quoted attribute.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for letter in plain(text).chars() {
        match letter {
            '&' | '<' | '>' | '"' | '\'' => escaped += &format!("&#{};", u32::from(letter)),
            // XML has no way to write these.
            '\u{fffe}' | '\u{ffff}' => escaped.push(char::REPLACEMENT_CHARACTER),
            _ => escaped.push(letter),
        }
    }
    escaped
}
