//! A page in one file, which loads nothing and runs nothing.

use streamfence_benches::report::{Outcome, Report, Row, Status, Verdict};

use super::{chart, escape};

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" ",
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<title>streamfence benchmarks</title>\n<style>\n",
    include_str!("page.css"),
    "</style>\n<h1>streamfence benchmarks</h1>\n",
);

const LEGEND: &str = "<p class=\"faint\">A bar is the median, and the line at its end is the spread \
                      between rounds. 99% of the samples were at least as good as the p99.</p>\n";

pub fn html(report: &Report) -> String {
    let mut page = format!("{HEAD}<p>{}</p>\n", escape(&report.title()));
    page.extend(report.warnings().map(|warning| format!("<p class=\"warning\">{warning}</p>\n")));
    for device in &report.devices {
        page += &format!("<h2>{}</h2>\n", escape(&device.title()));
        page += &summary(&device.rows);
        page.extend(chart::overview(device).map(|chart| format!("<section>{chart}</section>\n")));
        page += LEGEND;
        page += "<div class=\"rows\">\n";
        for row in &device.rows {
            let (name, chart) = (escape(&row.name), chart::contenders(row, false));
            let verdicts: String = row.verdicts.iter().map(|each| verdict("", each)).collect();
            page += &format!("<section><h3>{name}</h3>{chart}<ul>{verdicts}</ul></section>\n");
        }
        page += "</div>\n";
    }
    page + "</html>\n"
}

/// The count of goals, with each failure and each miss.
fn summary(rows: &[Row]) -> String {
    let (mut items, mut met, mut goals) = (String::new(), 0, 0);
    for row in rows {
        for cell in &row.cells {
            if let Outcome::Failed(cause) = &cell.outcome {
                let text = escape(&format!("{}: {}: {cause}", row.name, cell.contender));
                items += &format!("<li><b class=\"missed\">failed</b> {text}</li>");
            }
        }
        let with = |status| row.verdicts.iter().filter(move |verdict| verdict.status == status);
        items.extend(with(Status::Missed).map(|each| verdict(&format!("{}: ", row.name), each)));
        met += with(Status::Met).count();
        goals += row.verdicts.len();
    }
    format!("<section><h3>Goals met: {met} of {goals}</h3><ul>{items}</ul></section>\n")
}

fn verdict(prefix: &str, Verdict { goal, found, status }: &Verdict) -> String {
    let word = status.word().to_lowercase();
    let text = escape(&format!("{prefix}{found}; the goal is {goal}"));
    format!("<li><b class=\"{word}\">{word}</b> {text}</li>")
}
