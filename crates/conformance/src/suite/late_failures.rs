//! A failure that is seen only after issue. The work behind it may run, but counts as skipped.
//!
//! Rank `a` is under test. Its collective stays on the device until rank `b` joins in or aborts.

use streamfence_core::ErrorKind::PeerLost;
use streamfence_core::Reduction::Sum;

use crate::support::prelude::*;
use crate::support::ranks::{Rank, join, options};

scenarios![
    work_issued_behind_it_counts_as_skipped,
    it_reaches_other_streams_through_bytes_and_fences_only,
    work_in_doubt_passes_when_the_doubt_ends_well,
    a_queued_recovery_clears_it,
    of_two_in_flight_the_first_stands_when_the_second_fails,
    of_two_in_flight_both_fail_with_the_first,
    it_precedes_a_later_failure_that_was_seen_sooner,
    it_spoils_batches_and_replays_behind_it,
    it_leaves_no_mark_on_the_next_buffer_in_its_memory,
    its_bytes_never_go_out_through_another_communicator,
    an_aborted_operation_never_passes,
];

/// Reads on a stream of its own, so that only the bytes can fail it.
fn look(rank: &Rank, buffer: &Buffer<u32>) -> Result<Vec<u32>> {
    read(&rank.rig.device.stream()?, buffer)
}

fn work_issued_behind_it_counts_as_skipped(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let Rank { rig, stream, comm } = &a;
    let (input, mut output) = (stream.upload(&[1u32; LEN])?, stream.zeros(LEN)?);
    let behind = stream.zeros(2 * LEN)?;
    let gate = rig.gate(stream, Hold::Device)?;
    let before = stream.fence();
    let place = place_of(comm.all_reduce(stream, &mut output, &input, Sum));
    let after = stream.fence();
    rig.set(stream, &behind.slice(..LEN)?, 7)?;
    let (download, last) = (stream.download(&input)?, stream.fence());
    a.wait_until_issued();
    gate.open();
    before.wait_sync()?;
    assert_pending(&after);
    b.comm.abort();
    assert_names(&assert_fails(after.wait_sync(), PeerLost), "all_reduce", place);
    assert_fails(download.wait_sync(), PeerLost);
    assert_fails(last.wait_sync(), PeerLost);
    assert_fails(stream.synchronize(), PeerLost);
    for spoiled in [&output, &behind.slice(..LEN)?] {
        assert_names(&assert_fails(look(&a, spoiled), PeerLost), "all_reduce", place);
    }
    assert_same(&look(&a, &input)?, &[1; LEN]);
    assert_same(&look(&a, &behind.slice(LEN..)?)?, &[0; LEN]);
    assert_fails(stream.recover()?.wait_sync(), PeerLost);
    rig.set(stream, &output, 9)?;
    assert_holds(stream, &output, &[9; LEN]);
    Ok(())
}

fn it_reaches_other_streams_through_bytes_and_fences_only(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let [reader, waiter, writer] = a.rig.streams();
    let (sum, mut copy) = (a.sum(1)?, reader.zeros(LEN)?);
    let behind = a.stream.upload(&[2u32; LEN])?;
    a.wait_until_issued();
    reader.copy(&mut copy, &sum)?;
    a.stream.fence().wait_async(&waiter)?;
    a.rig.set(&writer, &behind, 3)?;
    assert_pending(&Fence::any([reader.fence(), waiter.fence(), writer.fence()]));
    b.comm.abort();
    assert_fails(reader.synchronize(), PeerLost);
    assert_fails(look(&a, &copy), PeerLost);
    assert_fails(waiter.synchronize(), PeerLost);
    assert_holds(&writer, &behind, &[3; LEN]);
    Ok(())
}

fn work_in_doubt_passes_when_the_doubt_ends_well(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let [other] = a.rig.streams();
    let mut data = a.sum(1)?;
    a.rig.step(&a.stream, &mut data, 1)?;
    a.wait_until_issued();
    a.rig.step(&other, &mut data, 2)?;
    drop(b.sum(2)?);
    assert_holds(&other, &data, &stepped(&[3; LEN], 1..=2));
    Ok(a.stream.recover()?.wait_sync()?)
}

fn a_queued_recovery_clears_it(cx: &Context) -> Outcome {
    for has_task in [false, true] {
        let [a, b] = cx.ranks()?;
        let (ran, runs) = mpsc::channel();
        let sum = a.sum(1)?;
        if has_task {
            a.stream.host_task(move || Ok(ran.send(())?))?;
        }
        let recovered = a.stream.recover()?;
        let later = a.stream.upload(&[2u32; LEN])?;
        assert_pending(&recovered);
        b.comm.abort();
        assert_fails(recovered.wait_sync(), PeerLost);
        assert_holds(&a.stream, &later, &[2; LEN]);
        assert_fails(look(&a, &sum), PeerLost);
        assert!(runs.try_recv().is_err(), "a skipped task ran");
    }
    Ok(())
}

fn of_two_in_flight_the_first_stands_when_the_second_fails(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let mut first = a.sum(1)?;
    a.rig.step(&a.stream, &mut first, 1)?;
    let (between, second) = (a.stream.fence(), a.sum(2)?);
    a.wait_until_issued();
    drop(b.sum(10)?);
    between.wait_sync()?;
    assert_pending(&a.stream.fence());
    b.comm.abort();
    assert_fails(a.stream.synchronize(), PeerLost);
    assert_same(&look(&a, &first)?, &stepped(&[11; LEN], [1]));
    assert_fails(look(&a, &second), PeerLost);
    Ok(())
}

fn of_two_in_flight_both_fail_with_the_first(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let mut first = a.stream.zeros::<u32>(LEN)?;
    let place = place_of(a.comm.broadcast(&a.stream, &mut first, 1));
    let second = a.sum(2)?;
    a.wait_until_issued();
    b.comm.abort();
    assert_names(&assert_fails(a.stream.recover()?.wait_sync(), PeerLost), "broadcast", place);
    for spoiled in [&first, &second] {
        assert_names(&assert_fails(look(&a, spoiled), PeerLost), "broadcast", place);
    }
    // The second must not fail the stream again.
    assert_holds(&a.stream, &a.stream.upload(&[1u32])?, &[1]);
    Ok(())
}

fn it_precedes_a_later_failure_that_was_seen_sooner(cx: &Context) -> Outcome {
    for (ends_well, kind) in [(false, PeerLost), (true, ErrorKind::Driver)] {
        let [a, b] = cx.ranks()?;
        let (sum, mut behind) = (a.sum(1)?, a.stream.alloc::<u32>(LEN)?);
        a.rig.probe.fail(Call::Fill, 0..1, Error::new(ErrorKind::Driver, "refused"));
        a.stream.fill(&mut behind, 1)?;
        let fence = a.stream.fence();
        a.wait_until_issued();
        assert_pending(&fence);
        if ends_well {
            drop(b.sum(2)?);
            assert_same(&look(&a, &sum)?, &[3; LEN]);
        } else {
            b.comm.abort();
        }
        assert_fails(fence.wait_sync(), kind);
        assert_fails(a.stream.synchronize(), kind);
        assert_fails(look(&a, &behind), kind);
    }
    Ok(())
}

fn it_spoils_batches_and_replays_behind_it(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let Rank { rig, stream, .. } = &a;
    let (replayed, launched) = (stream.zeros(LEN)?, stream.zeros(2000)?);
    let graph = rig.record(|branch| rig.set(branch, &replayed, 1))?;
    let gate = Gate::on_host(stream)?;
    drop(a.sum(1)?);
    drop(graph.launch(stream)?);
    // More than a stream keeps in flight, so the rest is skipped in the usual way.
    (0..2000).try_for_each(|i| rig.set(stream, &launched.slice(i..=i)?, 1))?;
    gate.open();
    eventually("launches are in flight", || rig.device.stats().in_flight > 50);
    b.comm.abort();
    assert_fails(look(&a, &replayed), PeerLost);
    for i in [0, 1, 20, 40, 400, 1999] {
        assert_fails(look(&a, &launched.slice(i..=i)?), PeerLost);
    }
    Ok(())
}

fn it_leaves_no_mark_on_the_next_buffer_in_its_memory(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    drop(a.sum(1)?);
    a.wait_until_issued();
    let unwritten = a.stream.alloc::<u32>(LEN)?;
    b.comm.abort();
    assert_fails(a.stream.recover()?.wait_sync(), PeerLost);
    read(&a.stream, &unwritten)?;
    Ok(())
}

fn its_bytes_never_go_out_through_another_communicator(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let [out, into] = join([&a.rig, &b.rig], options())?;
    let mut received = b.stream.zeros::<u32>(LEN)?;
    out.send(&a.stream, &a.sum(1)?, 1)?;
    into.receive(&b.stream, &mut received, 0)?;
    assert_pending(&b.stream.fence());
    b.comm.abort();
    assert_fails(read(&b.stream, &received), PeerLost);
    Ok(())
}

fn an_aborted_operation_never_passes(cx: &Context) -> Outcome {
    for round in 0..20 {
        let [a, b] = cx.ranks()?;
        let gates = [Gate::on_host(&a.stream)?, Gate::on_host(&b.stream)?];
        let mut results = Vec::new();
        for value in 0..10 {
            for rank in [&a, &b] {
                results.push((2 * value, rank.stream.download(&rank.sum(value)?)?));
            }
        }
        drop(gates);
        results[round].1.fence().wait_sync()?;
        a.comm.abort();
        for (expected, result) in results {
            match result.wait_sync() {
                Ok(sum) => assert_same(&sum, &[expected; LEN]),
                failed => drop(assert_fails(failed, PeerLost)),
            }
        }
    }
    Ok(())
}
