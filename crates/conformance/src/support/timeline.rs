//! Kernels that time themselves, and traces read back from their JSON.

use serde_json::Value;
use streamfence_core::{Kernel, Trace};

use super::gate::ONE_THREAD;
use super::prelude::*;
use crate::kernels::CLOCKED;

pub(crate) const MS: Duration = Duration::from_millis(1);

pub(crate) fn open_timed(cx: &Context, config: Config) -> Outcome<Rig> {
    let rig = cx.open_with(config)?;
    if rig.device.info().capabilities.timing { Ok(rig) } else { skip("the back end has no clock") }
}

/// A kernel that runs for a given time, from a module of its own that has never run.
pub(crate) struct Clocked(Kernel);

/// Where one launch of it writes its own readings of the clock.
pub(crate) struct Run(Buffer<i64>);

impl Clocked {
    pub(crate) fn load(cx: &Context, rig: &Rig) -> Outcome<Self> {
        Ok(Self(cx.load(&rig.device, CLOCKED)?.kernel("take_time")?))
    }

    pub(crate) fn launch(&self, stream: &Stream, time: Duration) -> Result<Run> {
        let times = stream.alloc(2)?;
        // SAFETY: the arguments match, and the kernel writes both elements and reads none.
        unsafe { stream.launch(&self.0, ONE_THREAD, (times.overwrite(), time.as_nanos() as i64))? };
        Ok(Run(times))
    }
}

impl Run {
    /// When it began and ended, in nanoseconds.
    pub(crate) fn times(&self, stream: &Stream) -> Result<(i64, i64)> {
        read(stream, &self.0).map(|times| (times[0], times[1]))
    }

    /// From its start to the end of `last`.
    pub(crate) fn until(&self, last: &Run, stream: &Stream) -> Result<Duration> {
        Ok(Duration::from_nanos((last.times(stream)?.1 - self.times(stream)?.0) as u64))
    }
}

/// `attempt` gives a measured time and the kernels' own. The first may never be the shorter. Load
/// can make it longer, but not on every attempt, as a fault in the measuring would.
#[track_caller]
pub(crate) fn assert_agrees(mut attempt: impl FnMut() -> Outcome<(Duration, Duration)>) -> Outcome {
    let mut ratios = Vec::new();
    for _ in 0..40 {
        let (measured, own) = attempt()?;
        let ratio = measured.as_secs_f64() / own.as_secs_f64();
        assert!(ratio > 0.99, "measured {measured:?} for work that took {own:?}");
        if ratio < 1.05 {
            return Ok(());
        }
        ratios.push(ratio);
    }
    panic!("the measured time was never within 5% of the kernels' own: {ratios:.2?}");
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Slice {
    pub(crate) track: String,
    pub(crate) category: String,
    pub(crate) name: String,
    /// In nanoseconds.
    pub(crate) start: i64,
    pub(crate) end: i64,
    pub(crate) args: Value,
    tid: Value,
}

impl Slice {
    pub(crate) fn time(&self) -> Duration {
        Duration::from_nanos((self.end - self.start) as u64)
    }
}

pub(crate) struct Timeline {
    pub(crate) json: Value,
    pub(crate) slices: Vec<Slice>,
}

fn nanos(micros: &Value) -> i64 {
    (micros.as_f64().expect("a time should be a number") * 1e3).round() as i64
}

fn text(value: &Value) -> String {
    value.as_str().expect("a name should be a string").into()
}

impl Timeline {
    /// Also checks what Perfetto needs: slices nest, and arrows have a slice at each end.
    pub(crate) fn of(trace: &Trace) -> Outcome<Self> {
        let mut bytes = Vec::new();
        trace.write_json(&mut bytes)?;
        let json = serde_json::from_slice(&bytes).expect("a trace should be JSON");
        let mut timeline = Self { json, slices: Vec::new() };
        let tracks: Vec<_> = timeline.events("M").filter(|e| e["name"] == "thread_name").collect();
        let slices = timeline.events("X").map(|event| {
            let track = tracks.iter().find(|track| track["tid"] == event["tid"]);
            Slice {
                track: text(&track.expect("every track should have a name")["args"]["name"]),
                category: text(&event["cat"]),
                name: text(&event["name"]),
                start: nanos(&event["ts"]),
                end: nanos(&event["ts"]) + nanos(&event["dur"]),
                args: event["args"].clone(),
                tid: event["tid"].clone(),
            }
        });
        timeline.slices = slices.collect();
        for a in &timeline.slices {
            let crosses = |b: &&Slice| a.start < b.start && b.start < a.end && a.end < b.end;
            let crossing = timeline.slices.iter().filter(crosses).find(|b| a.tid == b.tid);
            assert_eq!(crossing, None, "it overlaps {a:?}");
        }
        for (from, to) in [timeline.arrows("submit"), timeline.arrows("wait")].concat() {
            assert!(from.start <= to.start, "an arrow goes back from {from:?} to {to:?}");
        }
        Ok(timeline)
    }

    pub(crate) fn events(&self, phase: &str) -> impl Iterator<Item = &Value> {
        let events = self.json["traceEvents"].as_array().expect("a trace should have events");
        events.iter().filter(move |event| event["ph"] == phase)
    }

    pub(crate) fn on(&self, track: &str, category: &str) -> Vec<&Slice> {
        self.slices.iter().filter(|s| s.track == track && s.category == category).collect()
    }

    pub(crate) fn arrows(&self, kind: &str) -> Vec<(&Slice, &Slice)> {
        let slice_at = |event: &Value| {
            let at = nanos(&event["ts"]);
            let found = self.slices.iter().rfind(|s| s.start == at && s.tid == event["tid"]);
            found.expect("an arrow should end at a slice")
        };
        let ends = self.events("s").zip(self.events("f")).filter(|(from, _)| from["cat"] == kind);
        ends.inspect(|(from, to)| assert_eq!(from["id"], to["id"]))
            .map(|(from, to)| (slice_at(from), slice_at(to)))
            .collect()
    }

    /// One series of the counters whose names start so.
    pub(crate) fn counter(&self, name: &str, series: &str) -> Vec<u64> {
        let samples = self.events("C").filter(|event| text(&event["name"]).starts_with(name));
        samples.filter_map(|event| event["args"][series].as_u64()).collect()
    }
}
