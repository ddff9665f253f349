//! Bytes that failed work was to write are marked, so that nobody takes them for a result.

use crate::support::prelude::*;

scenarios![
    every_skipped_write_marks_its_bytes,
    every_read_of_marked_bytes_fails_its_stream,
    a_reader_queued_before_the_failure_sees_the_mark,
    a_launch_in_the_middle_of_a_backlog_sees_the_mark,
    a_mark_covers_exactly_its_bytes,
    every_overwrite_clears_a_mark,
    a_mark_outlives_recovery_and_spreads_through_skipped_work,
    a_skipped_read_marks_nothing,
    reused_memory_carries_no_mark,
];

const CAUSE: &str = "the root cause";

type Access = fn(&Rig, &Stream, &mut Buffer<u32>) -> Result<()>;

/// Each sets every element to 7 and reads none.
const OVERWRITES: [(&str, Access); 4] = [
    ("kernel", |rig, stream, to| rig.set(stream, to, 7)),
    ("fill", |_, stream, to| stream.fill(to, 7)),
    ("write", |_, stream, to| stream.write(to, &[7; LEN])),
    ("copy", |_, stream, to| stream.copy(to, &stream.upload(&[7; LEN])?)),
];

const READS: [(&str, Access); 4] = [
    ("kernel", |rig, stream, from| rig.add(stream, &stream.zeros(LEN)?, from)),
    ("update", |rig, stream, data| rig.step(stream, data, 1)),
    ("copy", |_, stream, from| stream.copy(&mut stream.alloc(LEN)?, from)),
    ("download", |_, stream, from| stream.download(from).map(drop)),
];

fn failed_stream(rig: &Rig) -> Result<Stream> {
    let stream = rig.device.stream()?;
    fail_stream(&stream, CAUSE).map(|()| stream)
}

fn marked(rig: &Rig) -> Result<Buffer<u32>> {
    failed_stream(rig)?.upload(&[1; LEN])
}

/// Reads on a stream of its own, which the mark may fail.
fn read_apart<T: bytemuck::Pod + Send + Sync>(buffer: &Buffer<T>) -> Result<Vec<T>> {
    read(&buffer.device().stream()?, buffer)
}

fn every_skipped_write_marks_its_bytes(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([healthy], failed) = (rig.streams(), failed_stream(&rig)?);
    for (name, write) in OVERWRITES.into_iter().chain([READS[1]]) {
        eprintln!("{name}");
        let mut buffer = healthy.zeros(LEN)?;
        write(&rig, &failed, &mut buffer)?;
        assert_caused_by(read_apart(&buffer), CAUSE);
    }
    assert_caused_by(read_apart(&failed.zeros::<u32>(LEN)?), CAUSE);
    Ok(healthy.synchronize()?)
}

fn every_read_of_marked_bytes_fails_its_stream(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for (name, read) in READS {
        eprintln!("{name}");
        let ([stream], mut buffer) = (rig.streams(), marked(&rig)?);
        let before = stream.fence();
        read(&rig, &stream, &mut buffer)?;
        assert_caused_by(stream.synchronize(), CAUSE);
        before.wait_sync()?;
    }
    let mut host = [9; LEN];
    assert_caused_by(rig.device.stream()?.read_into(&marked(&rig)?, &mut host), CAUSE);
    assert_same(&host, &[9; LEN]);
    Ok(())
}

fn a_reader_queued_before_the_failure_sees_the_mark(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [writer, reader] = rig.streams();
    let (shared, mut own) = (writer.zeros(LEN)?, reader.zeros(LEN)?);
    let (signal, fence) = Fence::manual();
    fence.wait_async(&writer)?;
    rig.set(&writer, &shared, 1)?;

    // The read is in the middle of what could be one batch.
    let backlog = Gate::on_host(&reader)?;
    (0..100).try_for_each(|key| rig.step(&reader, &mut own, key))?;
    let sum = reader.zeros(LEN)?;
    rig.add(&reader, &sum, &shared)?;
    (0..100).try_for_each(|_| rig.add(&reader, &sum, &own))?;
    backlog.open();
    assert_pending(&reader.fence());
    signal.fail(CAUSE);
    assert_caused_by(reader.synchronize(), CAUSE);
    assert_caused_by(read_apart(&sum), CAUSE);
    assert_same(&read_apart(&own)?, &stepped(&[0; LEN], 0..100));
    Ok(())
}

fn a_launch_in_the_middle_of_a_backlog_sees_the_mark(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], spoiled) = (rig.streams(), marked(&rig)?);
    // From here on, no wait for the failed stream ends a batch.
    assert_caused_by(read_apart(&spoiled), CAUSE);
    // Of two neighbouring places, at most one is the start of a batch.
    for place in [300, 301] {
        let mut data = stream.zeros(LEN)?;
        let gate = Gate::on_host(&stream)?;
        (0..place).try_for_each(|key| rig.step(&stream, &mut data, key))?;
        rig.add(&stream, &data, &spoiled)?;
        (0..200).try_for_each(|key| rig.step(&stream, &mut data, key))?;
        gate.open();
        assert_caused_by(stream.recover()?.wait_sync(), CAUSE);
    }
    Ok(())
}

fn a_mark_covers_exactly_its_bytes(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], mut data) = (rig.streams(), random::<u8>(30));
    let buffer = stream.upload(&data)?;
    failed_stream(&rig)?.fill(&mut buffer.slice(11..21)?, 0)?;
    // This splits the mark in two.
    stream.fill(&mut buffer.slice(14..17)?, 5)?;
    data[14..17].fill(5);
    for clean in [0..11, 14..17, 21..30, 12..12] {
        assert_holds(&stream, &buffer.slice(clean.clone())?, &data[clean]);
    }
    for touching in [0..12, 13..17, 14..18, 20..30, 0..30] {
        eprintln!("{touching:?}");
        assert_caused_by(read_apart(&buffer.slice(touching)?), CAUSE);
    }
    Ok(())
}

fn every_overwrite_clears_a_mark(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for (name, overwrite) in OVERWRITES {
        eprintln!("{name}");
        let mut buffer = marked(&rig)?;
        // A read from before the overwrite still fails, however late it runs.
        let [early] = rig.streams();
        let gate = Gate::on_host(&early)?;
        let stale = early.download(&buffer)?;
        overwrite(&rig, &stream, &mut buffer)?;
        gate.open();
        assert_holds(&stream, &buffer, &[7; LEN]);
        assert_same(&read_apart(&buffer)?, &[7; LEN]);
        assert_caused_by(stale.wait_sync(), CAUSE);
    }
    Ok(())
}

fn a_mark_outlives_recovery_and_spreads_through_skipped_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let stream = failed_stream(&rig)?;
    let first = stream.upload(&[1u32; LEN])?;
    assert_caused_by(stream.recover()?.wait_sync(), CAUSE);
    let mut second = stream.zeros(LEN)?;
    stream.synchronize()?;

    stream.copy(&mut second, &first)?;
    assert_caused_by(stream.recover()?.wait_sync(), CAUSE);
    drop((first, stream));
    assert_caused_by(read_apart(&second), CAUSE);
    Ok(())
}

fn a_skipped_read_marks_nothing(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], failed, data) = (rig.streams(), failed_stream(&rig)?, random(LEN));
    let mut buffer = stream.upload(&data)?;
    rig.add(&failed, &failed.zeros(LEN)?, &buffer)?;
    drop(failed.download(&buffer)?);
    // This waits for the skipped reads, and must not catch their failure.
    rig.step(&stream, &mut buffer, 1)?;
    assert_holds(&stream, &buffer, &stepped(&data, [1]));
    Ok(())
}

fn reused_memory_carries_no_mark(cx: &Context) -> Outcome {
    // One buffer fills the limit, so the next gets the same bytes.
    let rig = cx.open_with(Config::default().memory_limit(4 * MIB))?;
    let [stream] = rig.streams();
    for done_first in [true, false] {
        eprintln!("skipped before the reuse: {done_first}");
        let mut old = stream.alloc::<u8>(4 * MIB)?;
        let mut gate = Some(Gate::on_host(&stream)?);
        fail_stream(&stream, CAUSE)?;
        stream.fill(&mut old, 1)?;
        let recovered = stream.recover()?;
        if done_first {
            gate = None;
            assert_caused_by(recovered.wait_sync(), CAUSE);
        }
        drop(old);
        let new = stream.alloc::<u8>(4 * MIB)?;
        drop(gate);
        read(&stream, &new.slice(..LEN)?)?;
    }
    Ok(())
}
