//! The allocator and the transfers.

use anyhow::{Result, ensure};

use super::reserve;
use crate::contenders::{DRIVER, Host, OURS, Transfers};
use crate::goal::{Goal, Other};
use crate::report::Unit;
use crate::scenario::{Pace, Round, Scenario, seconds};

const MIB: usize = 1 << 20;
const PAGE: usize = 4096;

pub fn all(quick: bool) -> Vec<Scenario> {
    let bytes = if quick { 16 * MIB } else { 256 * MIB };
    let name = |what| format!("transfer: {what}, {} MiB", bytes / MIB);
    // From 256 bytes to 16 MiB, with each power of two as likely as the next.
    let mixed = |random: &mut fastrand::Rng| (8.0 + 16.0 * random.f64()).exp2() as usize;
    let against_driver = [
        (allocate("memory: allocate and free 1 MiB", |_| MIB, 0), 10.0),
        (allocate("memory: allocate and free mixed sizes", mixed, 64), 5.0),
        (upload(name("pinned upload"), Host::Pinned, bytes), 0.95),
        (download(name("pinned download"), Host::Pinned, bytes), 0.95),
        (upload(name("upload from a slice"), Host::Pageable, bytes), 3.0),
        (download(name("read into a slice"), Host::Pageable, bytes), 2.0),
    ];
    let upload_rate = Other::in_row(name("upload from a slice"), OURS);
    let across = [("copy from the CPU device", true), ("copy to the CPU device", false)].map(
        |(what, inward)| {
            across(name(what), inward, bytes).goals([Goal::speed(0.9, upload_rate.clone())])
        },
    );
    // The quick trace is too short for the pool to settle.
    let reserve_goal = (!quick).then_some(Goal::AtMost(1.25));
    (against_driver.into_iter())
        .map(|(scenario, least)| scenario.goals([Goal::speed(least, DRIVER)]))
        .chain(across)
        .chain([reserved().pace(Pace::Once).goals(reserve_goal)])
        .collect()
}

/// With `live` other buffers alive.
fn allocate(name: &str, size: fn(&mut fastrand::Rng) -> usize, live: usize) -> Scenario {
    Scenario::new(name, Unit::Seconds, move |seat| {
        let mut churn = seat.contender()?.allocator()?;
        Ok(move |round: Round| {
            let random = &mut fastrand::Rng::with_seed(round.seed);
            let sizes: Vec<_> = (0..round.size * 1_000).map(|_| size(random)).collect();
            Ok(vec![seconds(|| churn(&sizes, live))? / sizes.len() as f64])
        })
    })
}

/// The most that was reserved beyond the first 64 MiB, over the most that was in use.
fn reserved() -> Scenario {
    Scenario::new("memory: reserved on a transformer's trace, 8 streams", Unit::Ratio, |seat| {
        let (device, requests) = (seat.device()?, if seat.quick { 2 } else { 24 });
        Ok(move |_| {
            let (reserved, peak) = reserve::run(&device, requests)?;
            Ok(vec![reserved.saturating_sub(64 * MIB) as f64 / peak as f64])
        })
    })
}

/// Each page starts with a number of its own.
fn stamp(host: &mut [u8], first: u64) {
    for (page, stamp) in host.chunks_mut(PAGE).zip(first..) {
        page[..8].copy_from_slice(&stamp.to_ne_bytes());
    }
}

/// Times a download, and checks that it brought these stamps.
fn fetch(copies: &mut dyn Transfers, first: u64) -> Result<f64> {
    stamp(copies.host(), 0);
    let time = seconds(|| copies.download())?;
    check_stamps(copies.host(), first).map(|()| time)
}

fn check_stamps(host: &[u8], first: u64) -> Result<()> {
    let mut pages = host.chunks(PAGE).zip(first..);
    ensure!(pages.all(|(page, stamp)| page[..8] == stamp.to_ne_bytes()), "wrong bytes came back");
    Ok(())
}

/// Stamps that no buffer has had, since device memory is reused.
fn new_stamps() -> u64 {
    fastrand::u64(1 << 32..1 << 63)
}

fn upload(name: String, host: Host, bytes: usize) -> Scenario {
    let scenario = Scenario::new(name, Unit::BytesPerSecond, move |seat| {
        let mut copies = seat.contender()?.transfers(host, bytes)?;
        Ok(move |_| {
            let first = new_stamps();
            stamp(copies.host(), first);
            let time = seconds(|| copies.upload())?;
            fetch(&mut *copies, first).map(|_| vec![bytes as f64 / time])
        })
    });
    scenario.pace(Pace::Growing(1, 1))
}

fn download(name: String, host: Host, bytes: usize) -> Scenario {
    let scenario = Scenario::new(name, Unit::BytesPerSecond, move |seat| {
        let (mut copies, first) = (seat.contender()?.transfers(host, bytes)?, new_stamps());
        stamp(copies.host(), first);
        copies.upload()?;
        Ok(move |_| Ok(vec![bytes as f64 / fetch(&mut *copies, first)?]))
    });
    scenario.pace(Pace::Growing(1, 1))
}

fn across(name: String, inward: bool, bytes: usize) -> Scenario {
    let scenario = Scenario::new(name, Unit::BytesPerSecond, move |seat| {
        let (stream, cpu) = (seat.device()?.stream()?, streamfence::open("cpu")?.stream()?);
        let (source, sink) = if inward { (cpu, stream.clone()) } else { (stream.clone(), cpu) };
        let (mut from, mut to) = (source.alloc::<u8>(bytes)?, sink.alloc(bytes)?);
        let mut host = vec![0; bytes];
        Ok(move |_| {
            let first = new_stamps();
            stamp(&mut host, first);
            source.write(&mut from, &host).and_then(|()| source.synchronize())?;
            let time =
                seconds(|| Ok(stream.copy(&mut to, &from).and_then(|()| stream.synchronize())?))?;
            stamp(&mut host, 0);
            sink.read_into(&to, &mut host)?;
            check_stamps(&host, first).map(|()| vec![bytes as f64 / time])
        })
    });
    scenario.pace(Pace::Growing(1, 1))
}
