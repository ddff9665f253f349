//! Scenes of collectives. The second rank's device is healthy, and must not be left waiting.

use anyhow::Result;
use streamfence::{Communicator, CommunicatorId, CommunicatorOptions, ErrorKind, Reduction};

use super::{LEN, Mirrored, Set, expect_error};

/// Our rank and the other, if one device can have two.
fn join(set: &Set) -> Result<Option<(Communicator, Communicator)>> {
    let device = &set.rig.device;
    // NCCL refuses two ranks on one card. The HIP stand-in's script sets the variable.
    let shares_ranks = std::env::var_os("STREAMFENCE_CONFORMANCE_SHARED_RANKS").is_some();
    if device.info().backend != "cpu" && !shares_ranks {
        return Ok(None);
    }
    let (other, id) = (set.other_device()?.device, CommunicatorId::new(device)?);
    let join =
        |device, rank| Communicator::join(device, &id, rank, 2, CommunicatorOptions::default());
    let (ours, theirs) = (join(device, 0)?, join(&other, 1)?);
    set.watch(ours.fence());
    Ok(Some((ours.wait_sync()?, theirs.wait_sync()?)))
}

pub fn collectives(set: &Set) -> Result<()> {
    let Some((ours, theirs)) = join(set)? else { return set.skip() };
    let ([stream, reader], there) = (set.streams()?, theirs.device().stream()?);
    let gate = set.gate(&stream)?;
    let (mut own, mut other) = (Mirrored::new(&stream, 1)?, Mirrored::new(&there, 2)?);
    let (mut gathered, mut unread) = (stream.alloc(2 * LEN)?, there.alloc(2 * LEN)?);
    ours.all_reduce_in_place(&stream, &mut own.buffer, Reduction::Max)?;
    theirs.all_reduce_in_place(&there, &mut other.buffer, Reduction::Max)?;
    let greatest: Vec<_> = own.host.iter().zip(&other.host).map(|(a, b)| *a.max(b)).collect();
    own.host.clone_from(&greatest);
    set.step(&stream, &mut own, 1)?;
    ours.all_gather(&stream, &mut gathered, &own.buffer)?;
    theirs.all_gather(&there, &mut unread, &other.buffer)?;
    set.watch(there.fence());
    gate.complete();
    set.check(&reader, &gathered, &[own.host, greatest].concat())?;
    let [closed, _] = [ours, theirs].map(|rank| set.watch(rank.close()));
    Ok(closed.wait_sync()?)
}

/// The other rank never submits its part.
pub fn abort(set: &Set) -> Result<()> {
    let Some((ours, _theirs)) = join(set)? else { return set.skip() };
    let [stream] = set.streams()?;
    let mut data = stream.alloc::<u64>(LEN)?;
    ours.all_reduce_in_place(&stream, &mut data, Reduction::Max)?;
    let read = set.watch(stream.download(&data)?.fence());
    ours.abort();
    expect_error(read.wait_sync(), ErrorKind::PeerLost)
}
