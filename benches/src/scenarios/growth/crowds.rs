//! Many streams, and many closures.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use streamfence::{Device, Fence, Stream};

use super::{Counter, check, gate, growth};
use crate::contenders::{OURS, skip};
use crate::goal::Goal;
use crate::report::Unit;
use crate::scenario::{Pace, Scenario, seconds};
use crate::seat::Seat;

const TRIPS: usize = 200;
/// Enough blocked tasks to have passed the helpers' soft cap.
const OVER_CAP: usize = 140;

pub fn all(of: impl Fn(usize) -> usize) -> Vec<Scenario> {
    let blocked = of(1_000);
    vec![
        growth("round trip beside {} idle streams and a module to unload", of(4_000), unloading),
        growth("round trip beside a fence that has {} callbacks", of(100_000), |seat, count| {
            callbacks(seat, count, |bystander, _| bystander)
        }),
        growth("run one of {} callbacks", of(100_000), |seat, count| {
            callbacks(seat, count, |_, each| each)
        }),
        growth("join one of {} recorded branches", of(2_000), joins),
        // What this takes depends on the helpers that are left from before, and not on the count.
        Scenario::new(
            format!("host task beside {blocked} streams whose tasks block"),
            Unit::Seconds,
            move |seat| {
                let mut round = blocked_tasks(seat, blocked)?;
                Ok(move |_| Ok(vec![round()?]))
            },
        )
        .pace(Pace::Cold)
        .goals([Goal::AtMost(50e-3)]),
    ]
}

/// A device whose streams all share one server thread.
fn narrow(seat: &Seat) -> Result<Device> {
    Ok(streamfence::open_with(&seat.info.spec(), seat.config()?.threads(1))?)
}

fn streams(device: &Device, count: usize) -> Result<Vec<Stream>> {
    (0..count).map(|_| Ok(device.stream()?)).collect()
}

fn unloading(seat: &Seat, count: usize) -> Result<impl FnMut() -> Result<f64> + use<>> {
    let device = seat.device()?;
    let (idle, stream, held) = (streams(&device, count)?, device.stream()?, device.stream()?);
    let counter = Counter::new(&device)?;
    Ok(move || {
        let (total, other) = (stream.zeros(1)?, idle[0].zeros(1)?);
        let closed = gate(&held)?;
        // The module is dropped here, and has to stay for this launch.
        Counter::new(&device)?.count(&held, &other, |_| ())?;
        // A timeout leaves the issuing to the server's threads, which park after each trip.
        let trip = |_| {
            counter.count(&stream, &total, |_| ())?;
            Ok(stream.fence().wait_timeout(Duration::from_secs(10))?)
        };
        let time = seconds(|| (0..TRIPS).try_for_each(trip))?;
        closed.complete();
        check(&stream, &other, |_| 1)?;
        check(&stream, &total, |_| TRIPS).map(|()| time / TRIPS as f64)
    })
}

/// `choose` gets the seconds of another stream's round trip as the fence resolves, and of a callback.
fn callbacks(
    seat: &Seat,
    count: usize,
    choose: fn(f64, f64) -> f64,
) -> Result<impl FnMut() -> Result<f64> + use<>> {
    let device = narrow(seat)?;
    let (counter, crowded, bystander) =
        (Counter::new(&device)?, device.stream()?, device.stream()?);
    Ok(move || {
        let (total, closed) = (bystander.zeros(1)?, gate(&crowded)?);
        let (fence, (sender, outcomes)) = (crowded.fence(), mpsc::channel());
        for sender in std::iter::repeat_n(sender, count) {
            fence.on_complete(move |outcome| _ = sender.send(outcome.is_ok()));
        }
        // Threads wake more slowly after a longer sleep, and registering more callbacks takes longer.
        thread::sleep(Duration::from_millis(10));
        let trip = seconds(|| {
            closed.complete();
            counter.count(&bystander, &total, |_| ())?;
            Ok(bystander.fence().wait_timeout(Duration::from_secs(10))?)
        })?;
        let rest = seconds(|| {
            ensure!(outcomes.iter().filter(|is_ok| *is_ok).count() == count, "callbacks were lost");
            Ok(())
        })?;
        check(&bystander, &total, |_| 1).map(|()| choose(trip, (trip + rest) / count as f64))
    })
}

fn blocked_tasks(seat: &Seat, count: usize) -> Result<impl FnMut() -> Result<f64> + use<>> {
    if seat.entrant.name != OURS {
        return skip("only streamfence has host tasks of this kind");
    }
    let device = narrow(seat)?;
    let (streams, bystander) = (streams(&device, count)?, device.stream()?);
    Ok(move || {
        let ((release, released), blocked) = (Fence::manual(), Arc::new(AtomicUsize::new(0)));
        for stream in &streams {
            let (blocked, released) = (Arc::clone(&blocked), released.clone());
            stream.host_task(move || {
                blocked.fetch_add(1, Relaxed);
                Ok(released.wait_sync()?)
            })?;
        }
        // A few trips later, the one server thread has handed every task over and parked its stream.
        for _ in 0..4 {
            drop(bystander.zeros::<u32>(1)?);
            bystander.fence().wait_timeout(Duration::from_secs(10))?;
        }
        while blocked.load(Relaxed) < count.min(OVER_CAP) {
            thread::yield_now();
        }
        let time = seconds(|| {
            bystander.host_task(|| Ok(()))?;
            Ok(bystander.synchronize()?)
        })?;
        release.complete();
        streams.iter().try_for_each(Stream::synchronize)?;
        ensure!(blocked.load(Relaxed) == count, "tasks were lost");
        Ok(time)
    })
}

/// Each branch counts once, and the one that joins them copies the counts.
fn joins(seat: &Seat, count: usize) -> Result<impl FnMut() -> Result<f64> + use<>> {
    let device = seat.device()?;
    let (counter, stream) = (Counter::new(&device)?, device.stream()?);
    Ok(move || {
        let (counts, mut copied) = (stream.zeros::<u32>(count)?, stream.zeros(count)?);
        let recording = device.record()?;
        let branch = |index| {
            let branch = recording.stream();
            counter.count(&branch, &counts.slice(index..=index)?, |_| ()).map(|()| branch.fence())
        };
        let (ends, last) =
            ((0..count).map(branch).collect::<Result<Vec<_>>>()?, recording.stream());
        let join = |on: &Stream| Ok(ends.iter().try_for_each(|end| end.wait_async(on))?);
        // Recording pushes the earlier fences out of the cache, which a first pass undoes.
        join(&recording.stream())?;
        let time = seconds(|| join(&last))?;
        last.copy(&mut copied, &counts)?;
        recording.finish()?.launch(&stream)?;
        check(&stream, &copied, |_| 1).map(|()| time / count as f64)
    })
}
