//! `tracing` events, and counters.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use streamfence_core::{Device, StreamOptions};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::support::prelude::*;

scenarios![
    rare_things_are_logged_and_launches_are_not.alone(),
    only_a_failure_that_nobody_saw_is_logged_at_the_end.alone(),
    counters_follow_the_queue,
];

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
/// The subscriber calls this device, and so would hang under one of its locks.
static WATCHED: Mutex<Option<Device>> = Mutex::new(None);

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "streamfence"
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("on {:?}:", thread::current().name());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        let device = WATCHED.lock().unwrap().clone();
        device.inspect(|device| _ = (device.stats(), device.memory()));
        LINES.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn collect() {
    tracing::subscriber::set_global_default(Collector).expect("the scenario runs alone");
}

fn count(words: &[&str]) -> usize {
    LINES.lock().unwrap().iter().filter(|line| words.iter().all(|word| line.contains(word))).count()
}

#[track_caller]
fn expect(words: &[&str]) {
    eventually(&format!("an event has {words:?}"), || count(words) > 0);
}

fn rare_things_are_logged_and_launches_are_not(cx: &Context) -> Outcome {
    let other = cx.open()?;
    collect();
    let rig = cx.open()?;
    *WATCHED.lock().unwrap() = Some(rig.device.clone());
    expect(&["device opened", &rig.device.info().spec()]);
    let stream = rig.device.stream_with(StreamOptions::default().label("decode"))?;
    let mut buffer = stream.zeros(LEN)?;
    expect(&["pool grew", &format!("reserved={}", rig.device.memory().reserved)]);

    rig.probe.fail(Call::CreateChain, 0..1, Error::new(ErrorKind::Driver, "no graphs today"));
    let gate = Gate::on_host(&stream)?;
    (0..1000).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    fail_stream(&stream, "broken")?;
    (0..1000).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    gate.open();
    assert_caused_by(stream.synchronize(), "broken");
    expect(&["stream failed", "decode", "broken"]);
    let batches = rig.device.info().capabilities.batching;
    assert_eq!(rig.device.stats().refused_batches, u64::from(batches));
    if batches {
        expect(&["chain refused", "no graphs today"]);
    }
    rig.device.shutdown(patience())?;
    expect(&["device shut down"]);

    other.probe.fail(Call::AvailableMemory, .., Error::new(ErrorKind::DeviceLost, "unplugged"));
    assert_fails(other.device.available_memory(), ErrorKind::DeviceLost);
    expect(&["device lost", "unplugged"]);
    WATCHED.lock().unwrap().take();
    assert_eq!(count(&[]), 5 + usize::from(batches), "{:#?}", LINES.lock().unwrap());
    assert_eq!(count(&["streamfence-server"]), 0, "the subscriber ran on a server thread");
    Ok(())
}

fn only_a_failure_that_nobody_saw_is_logged_at_the_end(cx: &Context) -> Outcome {
    collect();
    cx.with(Config::default(), |rig| {
        let [seen, recovered, unseen, reader] = rig.streams();
        fail_stream(&seen, "it was seen")?;
        assert_caused_by(seen.synchronize(), "it was seen");
        fail_stream(&recovered, "it was cleared")?;
        drop(recovered.recover()?);
        // Neither a dropped fence nor another stream's order behind it reports anything.
        let (gate, buffer) = (Gate::on_host(&unseen)?, unseen.alloc(LEN)?);
        fail_stream(&unseen, "it was missed")?;
        rig.set(&unseen, &buffer, 1)?;
        drop(unseen.fence());
        rig.set(&reader, &buffer, 2)?;
        gate.open();
        Ok(reader.synchronize()?)
    })?;
    expect(&["no fence reported", "it was missed"]);
    thread::sleep(MOMENT);
    assert_eq!(count(&["no fence reported"]), 1, "{:#?}", LINES.lock().unwrap());
    Ok(())
}

fn counters_follow_the_queue(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, running] = rig.streams();
    let (mut one, mut other) = (held.zeros(LEN)?, running.zeros(LEN)?);
    held.synchronize().and(running.synchronize())?;
    let gates = (rig.gate(&held, Hold::Host)?, rig.gate(&running, Hold::Device)?);
    (0..5).try_for_each(|key| rig.step(&held, &mut one, key))?;
    (0..2).try_for_each(|key| rig.step(&running, &mut other, key))?;
    eventually("the launches are issued", || running.backlog().commands == 0);
    let depth = |stream: &Stream| (stream.backlog().commands, stream.backlog().in_flight);
    assert_eq!([depth(&held), depth(&running)], [(6, 0), (0, 3)]);
    let stats = rig.device.stats();
    assert_eq!((stats.launches, stats.queued, stats.in_flight), (3, 6, 3));
    drop(gates);
    held.synchronize().and(running.synchronize())?;
    let stats = rig.device.stats();
    assert_eq!((stats.launches, stats.queued, stats.in_flight), (8, 0, 0));
    Ok(())
}
