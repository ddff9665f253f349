//! Scenes with other users of the driver. A second server stands for those.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Result, ensure};
use streamfence::{Fence, Stream, StreamOptions};

use super::{LEN, Mirrored, Set};
use crate::rig::{PATIENCE, pattern};

pub fn native_calls(set: &Set) -> Result<()> {
    let [stream, reader] = set.streams()?;
    let (mut data, calls) = (Mirrored::new(&stream, 1)?, Arc::new(AtomicUsize::new(0)));
    let mut work = |on: &Stream| {
        set.step(on, &mut data, 1)?;
        let calls = Arc::clone(&calls);
        // SAFETY: the call queues nothing.
        unsafe {
            on.native((data.buffer.read_write(),), move |call| {
                let count = call.state(|| Ok::<_, String>(0))?;
                *count += 1;
                calls.store(*count, SeqCst);
                Ok(())
            })
        }
    };
    work(&stream)?;
    let recording = set.rig.device.record()?;
    work(&recording.stream())?;
    set.watch(recording.finish()?.launch(&stream)?);
    set.check(&reader, &data.buffer, &data.host)?;
    ensure!(calls.load(SeqCst) == 2, "the stream's state counted {calls:?} calls");
    Ok(())
}

pub fn adopted_memory(set: &Set) -> Result<()> {
    let [stream, other] = set.streams()?;
    let mut data =
        Mirrored { buffer: set.factory.lender.lend(&set.rig.device, LEN)?, host: pattern(1, LEN) };
    let (mut copy, gate) = (other.alloc(LEN)?, set.gate(&stream)?);
    stream.write(&mut data.buffer, &data.host)?;
    set.step(&stream, &mut data, 1)?;
    other.copy(&mut copy, &data.buffer)?;
    drop(data.buffer);
    gate.complete();
    set.check(&stream, &copy, &data.host)
}

pub fn foreign_streams(set: &Set) -> Result<()> {
    let device = &set.rig.device;
    if !device.info().capabilities.interop {
        return set.skip();
    }
    let ([stream], theirs) = (set.streams()?, set.other_device()?.device.stream()?);
    let (mut data, owner, handle) = (Mirrored::new(&stream, 1)?, theirs.clone(), theirs.handle()?);
    // SAFETY: the callback keeps the stream alive.
    let adopted =
        unsafe { device.adopt_stream(handle, StreamOptions::default(), move || drop(owner))? };
    set.step(&adopted, &mut data, 1)?;
    set.step(&stream, &mut data, 2)?;
    let stepped = set.watch(stream.fence());
    // SAFETY: `theirs` keeps the stream alive.
    unsafe {
        stepped.wait_foreign(device, handle)?;
        set.watch(device.fence_behind(handle)?).wait_async(&stream)?;
    }
    set.slow_step(&stream, &mut data)?;
    if let Some(event) = stream.fence().event(device)? {
        // SAFETY: the callback keeps the event as it is.
        let fence = unsafe { device.adopt_event(event.handle(), move || drop(event))? };
        set.watch(fence).wait_async(&adopted)?;
    }
    set.check(&adopted, &data.buffer, &data.host)
}

pub fn exports(set: &Set) -> Result<()> {
    let ([ours], theirs) = (set.streams()?, set.other_device()?.device.stream()?);
    hand_over(set, &ours, &theirs)
}

pub fn imports(set: &Set) -> Result<()> {
    let ([ours], theirs) = (set.streams()?, set.other_device()?.device.stream()?);
    hand_over(set, &theirs, &ours)
}

/// A process may import its own exports, by the same path as another's.
fn hand_over(set: &Set, exporter: &Stream, importer: &Stream) -> Result<()> {
    if !exporter.device().info().capabilities.shared_memory {
        return set.skip();
    }
    let (mut shared, data) = (exporter.alloc_shared::<u64>(LEN)?, pattern(1, LEN));
    let gate = set.gate(exporter)?;
    exporter.write(&mut shared, &data)?;
    let (memory, written) = (shared.export()?, set.watch(exporter.fence()).export()?);
    let imported = importer.device().import_buffer::<u64>(memory.handle(), PATIENCE)?;
    set.watch(Fence::import(written.handle(), PATIENCE)?).wait_async(importer)?;
    drop((shared, memory, written));
    gate.complete();
    set.check(importer, &imported, &data)
}
