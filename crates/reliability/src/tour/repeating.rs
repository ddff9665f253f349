//! Scenes of work that repeats, which the server captures, reorders or overlaps.

use anyhow::Result;
use streamfence::{Stream, StreamOptions};

use super::{Mirrored, Set};

/// Lets a round pile up, and waits for it. So each is cut in the same places.
fn round(set: &Set, stream: &Stream, work: impl FnOnce() -> streamfence::Result<()>) -> Result<()> {
    let gate = set.gate(stream)?;
    work()?;
    let done = set.watch(stream.fence());
    gate.complete();
    Ok(done.wait_sync()?)
}

pub fn captures(set: &Set) -> Result<()> {
    if !set.rig.device.info().capabilities.capture {
        return set.skip();
    }
    let [stream] = set.streams()?;
    let mut data = Mirrored::new(&stream, 1)?;
    let mut work = |on: &Stream, key| {
        (0..3).try_for_each(|_| set.step(on, &mut data, key))?;
        // SAFETY: the call queues nothing.
        unsafe { on.native_keyed(key / 7, (data.buffer.read_write(),), |_| Ok(())) }?;
        set.step(on, &mut data, key)
    };
    (0..8).try_for_each(|key| round(set, &stream, || work(&stream, key)))?;
    let recording = set.rig.device.record()?;
    work(&recording.stream(), 8)?;
    set.watch(recording.finish()?.launch(&stream)?);
    set.check(&stream, &data.buffer, &data.host)
}

pub fn branches(set: &Set) -> Result<()> {
    let stream = set.rig.device.stream_with(StreamOptions::default().reorder(true))?;
    let mut lanes = [Mirrored::new(&stream, 1)?, Mirrored::new(&stream, 2)?];
    let stats = || set.rig.device.stats();
    // A refusal may keep the server from ever getting there.
    for _ in (0..40).take_while(|_| stats().reordered == 0) {
        round(set, &stream, || {
            (0..6).try_for_each(|key| set.step(&stream, &mut lanes[key % 2], key as u64))
        })?;
    }
    lanes.iter().try_for_each(|data| set.check(&stream, &data.buffer, &data.host))
}

pub fn overlap(set: &Set) -> Result<()> {
    let [stream] = set.streams()?;
    let mut data = Mirrored::new(&stream, 1)?;
    for _ in (0..30).take_while(|_| set.rig.device.stats().overlapped == 0) {
        round(set, &stream, || (0..31).try_for_each(|_| set.step(&stream, &mut data, 1)))?;
    }
    set.check(&stream, &data.buffer, &data.host)
}
