//! Scenes of memory: every kind of transfer, and the pool.

use anyhow::Result;
use streamfence::{ErrorKind, Rows};

use super::{LEN, Mirrored, Set, expect_error, same};
use crate::rig::pattern;

pub fn transfers(set: &Set) -> Result<()> {
    let [stream, other] = set.streams()?;
    let buffer = stream.zeros::<u64>(6 * LEN)?;
    let part = |index: usize| buffer.slice(index * LEN..(index + 1) * LEN);
    let mut pinned = set.rig.device.pinned(LEN)?;
    pinned.copy_from_slice(&pattern(3, LEN));

    stream.write(&mut part(0)?, &pattern(1, LEN))?;
    other.write_vec(&mut part(1)?, pattern(2, LEN))?;
    let sent = stream.write_pinned(&mut part(2)?, pinned)?;
    set.watch(sent.fence());
    other.fill(&mut part(3)?, 5)?;
    other.copy(&mut part(4)?, &part(0)?)?;
    let parts = [
        pattern(1, LEN),
        pattern(2, LEN),
        pattern(3, LEN),
        vec![5; LEN],
        pattern(1, LEN),
        vec![0; LEN],
    ];

    let received = other.read_pinned(&part(1)?, sent.wait_sync()?)?;
    set.watch(received.fence());
    let (received, downloaded) = received.zip(stream.download(&part(4)?)?).wait_sync()?;
    same(&received, &parts[1])?;
    same(&downloaded, &parts[4])?;
    let mut whole = vec![0; buffer.len()];
    stream.read_into(&buffer, &mut whole)?;
    same(&whole, &parts.concat())
}

/// The uploads pass the queue's bound, and the download one chunk.
pub fn chunks(set: &Set) -> Result<()> {
    let [stream, other] = set.streams()?;
    let (data, large) = (pattern(1, 12 << 10), 270 << 10);
    let buffer = stream.zeros::<u64>(large)?;
    stream.write(&mut buffer.slice(..data.len())?, &data)?;
    other.write_vec(&mut buffer.slice(large - data.len()..)?, data.clone())?;
    set.watch(other.fence());
    let pending = stream.download(&buffer)?;
    set.watch(pending.fence());
    let whole = pending.wait_sync()?;
    same(&whole[..data.len()], &data)?;
    same(&whole[large - data.len()..], &data)
}

pub fn rows(set: &Set) -> Result<()> {
    let [stream, other] = set.streams()?;
    let (source, mut target) = (Mirrored::new(&stream, 1)?, Mirrored::new(&other, 2)?);
    for (on, column) in [(&stream, 0), (&other, 2)] {
        let rows = Rows::new(4, 2).source_stride(3).destination_stride(5);
        on.copy_2d(&mut target.buffer.slice(column..)?, &source.buffer, rows)?;
        for row in 0..4 {
            target.host[column + 5 * row..][..2].copy_from_slice(&source.host[3 * row..][..2]);
        }
    }
    drop(source);
    set.check(&stream, &target.buffer, &target.host)
}

/// Each buffer takes most of the limit, so it must be the memory of the one before.
pub fn reuse(set: &Set) -> Result<()> {
    const MOST: usize = 100_000;
    let [stream, other] = set.streams()?;
    let mut results = stream.zeros::<u64>(2)?;
    let gate = set.gate(&stream)?;
    for index in 0..2 {
        let mut large = stream.alloc(MOST)?;
        stream.fill(&mut large, index as u64 + 1)?;
        stream.copy(&mut results.slice(index..=index)?, &large.slice(MOST - 1..)?)?;
    }
    // A loss of the device during the call gives up the gated work, and so frees its memory.
    let early = other.alloc::<u64>(MOST).and_then(|_| set.rig.device.health());
    expect_error(early, ErrorKind::OutOfMemory)?;
    gate.complete();
    let mut large = other.alloc_when_free(MOST).wait_sync()?;
    other.fill(&mut large, u64::MAX)?;
    set.check(&other, &results, &[1, 2])?;
    drop(large);
    set.rig.device.available_memory()?;
    set.rig.device.trim()?;
    stream.write(&mut results, &[3, 4])?;
    set.check(&other, &results, &[3, 4])
}
