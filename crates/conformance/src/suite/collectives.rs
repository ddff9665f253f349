//! Collectives are ordinary stream work, and no rank waits for ever.

use half::f16;
use streamfence_core::Reduction::{Mean, Sum};
use streamfence_core::{Communicator, CommunicatorId};

use crate::support::prelude::*;
use crate::support::ranks::{Rank, join, options};

scenarios![
    a_collective_is_ordered_by_its_buffers_and_holds_up_no_other_stream,
    operations_keep_their_order_across_streams,
    threads_share_a_communicator,
    a_group_sends_to_every_rank_and_to_itself,
    cpu_reductions_go_through_the_ranks_in_order,
    a_wrong_call_is_refused_and_harms_nothing,
    a_wrong_id_or_place_is_refused,
    empty_operations_need_no_peer,
    cpu_ranks_that_are_out_of_step_are_told_so,
    a_skipped_operation_aborts_the_communicator_after_the_earlier_ones,
    no_operation_takes_the_place_of_a_skipped_one,
    an_operation_that_the_library_refuses_aborts_the_communicator,
    the_timeout_counts_neither_earlier_nor_later_work,
    dropping_a_communicator_cancels_nothing,
    a_shutdown_ends_a_collective_that_waits_for_its_peer,
    a_device_fault_reaches_the_peers.alone(),
    an_idle_communicator_is_not_watched,
];

impl Rank {
    /// Submits the sum of this value over the ranks.
    #[track_caller]
    pub(super) fn sum_on(&self, stream: &Stream, value: u32) -> Result<Buffer<u32>> {
        let mut data = stream.upload(&[value; LEN])?;
        self.comm.all_reduce_in_place(stream, &mut data, Sum).map(|()| data)
    }

    #[track_caller]
    pub(super) fn sum(&self, value: u32) -> Result<Buffer<u32>> {
        self.sum_on(&self.stream, value)
    }

    pub(super) fn wait_until_issued(&self) {
        eventually("all the work is issued", || self.rig.device.stats().queued == 0);
    }
}

fn a_collective_is_ordered_by_its_buffers_and_holds_up_no_other_stream(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let [before, after, apart] = a.rig.streams();
    for hold in Hold::both() {
        let start = random(LEN);
        let mut data = before.upload(&start)?;
        let gate = a.rig.gate(&before, hold)?;
        a.rig.step(&before, &mut data, 1)?;
        a.comm.all_reduce_in_place(&a.stream, &mut data, Sum)?;
        a.rig.step(&after, &mut data, 2)?;
        assert_pending(&a.stream.fence());
        gate.open();
        before.synchronize()?;
        assert_pending(&after.fence());
        let mut other = apart.upload(&start)?;
        a.rig.step(&apart, &mut other, 3)?;
        assert_holds(&apart, &other, &stepped(&start, [3]));
        let theirs = b.sum(5)?;
        let sum: Vec<_> = stepped(&start, [1]).iter().map(|x| x.wrapping_add(5)).collect();
        assert_holds(&b.stream, &theirs, &sum);
        assert_holds(&after, &data, &stepped(&sum, [2]));
    }
    Ok(())
}

fn operations_keep_their_order_across_streams(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let [other] = a.rig.streams();
    for hold in Hold::both() {
        let gate = a.rig.gate(&a.stream, hold)?;
        let (first, second) = (a.sum(1)?, a.sum_on(&other, 2)?);
        drop((b.sum(10)?, b.sum(20)?));
        assert_pending(&other.fence());
        gate.open();
        assert_holds(&other, &first, &[11; LEN]);
        assert_holds(&other, &second, &[22; LEN]);
    }
    Ok(())
}

fn threads_share_a_communicator(cx: &Context) -> Outcome {
    let ranks = cx.ranks::<2>()?;
    in_parallel(8, |thread| {
        let (rank, own) = (&ranks[thread % 2], if thread % 2 == 0 { thread as u32 } else { 100 });
        let [stream] = rank.rig.streams();
        let sums = (0..25).map(|_| rank.sum_on(&stream, own)).collect::<Result<Vec<_>>>()?;
        if thread % 2 == 0 {
            sums.iter().for_each(|sum| assert_holds(&stream, sum, &[own + 100; LEN]));
        }
        Ok(stream.synchronize()?)
    });
    Ok(())
}

fn a_group_sends_to_every_rank_and_to_itself(cx: &Context) -> Outcome {
    let mut results = Vec::new();
    let ranks = cx.ranks::<3>()?;
    for (own, Rank { stream, comm, .. }) in (0u32..).zip(&ranks) {
        let (from, to) = (stream.upload(&[own, own + 10, own + 20])?, stream.zeros::<u32>(4)?);
        comm.group(stream, |group| {
            for peer in 0..3 {
                group.send(&from.slice(peer..=peer)?, peer)?;
                group.receive(&mut to.slice(peer..=peer)?, peer)?;
            }
            group.all_reduce(&mut to.slice(3..)?, &from.slice(2..)?, Sum)
        })?;
        results.push(stream.download(&to)?);
    }
    for (base, result) in [0, 10, 20].into_iter().zip(results) {
        assert_eq!(result.wait_sync()?, [base, base + 1, base + 2, 63]);
    }
    Ok(())
}

fn cpu_reductions_go_through_the_ranks_in_order(cx: &Context) -> Outcome {
    let ranks = cx.ranks::<3>()?;
    let mut results = Vec::new();
    for (index, Rank { stream, comm, .. }) in ranks.iter().enumerate().rev() {
        let mut floats = stream.upload(&[[1e8f32, -1e8, 1.0][index]])?;
        let mut halves = stream.upload(&[f16::from_f32([2048.0, 1.0, 1.0][index])])?;
        let mut bytes = stream.upload(&[100u8])?;
        comm.group(stream, |group| {
            group.all_reduce_in_place(&mut floats, Sum)?;
            group.all_reduce_in_place(&mut halves, Sum)?;
            group.all_reduce_in_place(&mut bytes, Sum)
        })?;
        results.push((stream, floats, halves, bytes));
    }
    for (stream, floats, halves, bytes) in results {
        assert_holds(stream, &floats, &[1.0]);
        assert_holds(stream, &halves, &[f16::from_f32(2050.0)]);
        assert_holds(stream, &bytes, &[44]);
    }
    Ok(())
}

fn a_wrong_call_is_refused_and_harms_nothing(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let (comm, stream, all) = (&a.comm, &a.stream, a.stream.zeros::<u32>(16)?);
    let part = |range| all.slice(range).expect("within the buffer");
    let twice = |group: &mut streamfence_core::Group| {
        group.send(&part(0..4), 1).and_then(|()| group.receive(&mut part(3..7), 1))
    };
    let swapped = |ours: &mut streamfence_core::Group| {
        b.comm
            .group(&b.stream, |theirs| {
                std::mem::swap(ours, theirs);
                Ok(())
            })
            .or(Ok(()))
    };
    for (result, expected) in [
        (comm.all_reduce(stream, &mut part(0..4), &part(4..9), Sum), "input's 5"),
        (comm.all_reduce(stream, &mut part(0..4), &part(2..6), Sum), "overlap"),
        (comm.all_reduce_in_place(stream, &mut part(0..4), Mean), "floating-point"),
        (comm.all_gather(stream, &mut part(0..4), &part(4..8)), "each of 2 ranks"),
        (comm.all_gather(stream, &mut part(0..4), &part(2..4)), "own part"),
        (comm.reduce_scatter(stream, &mut part(0..4), &part(4..11), Sum), "each of 2 ranks"),
        (comm.broadcast(stream, &mut part(0..4), 2), "no rank 2"),
        (comm.send(stream, &all, usize::MAX), "no rank"),
        (comm.receive(stream, &mut part(0..4), 0), "to itself"),
        (comm.group(stream, twice), "side by side"),
        (comm.group(stream, swapped), "another communicator"),
        (comm.send(&b.stream, &all, 1), "communicator belongs to another device"),
        (b.comm.send(&b.stream, &all, 0), "buffer belongs to another device"),
    ] {
        assert_mentions(&assert_fails(result, ErrorKind::InvalidArgument), &[expected]);
    }
    assert_fails(a.rig.record(|branch| comm.send(branch, &all, 1)), ErrorKind::Unsupported);
    let (sum, _) = (a.sum(1)?, b.sum(2)?);
    assert_holds(stream, &sum, &[3; LEN]);
    Ok(())
}

fn a_wrong_id_or_place_is_refused(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let id = CommunicatorId::new(&a.rig.device)?;
    let bytes = id.to_bytes();
    assert_eq!(CommunicatorId::from_bytes(&bytes)?, id);
    assert_ne!(CommunicatorId::new(&a.rig.device)?, id);
    for index in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[index] ^= 1;
        assert_fails(CommunicatorId::from_bytes(&damaged), ErrorKind::InvalidArgument);
        assert_fails(CommunicatorId::from_bytes(&bytes[..index]), ErrorKind::InvalidArgument);
    }
    let join =
        |on: &Rank, rank, size| Communicator::join(&on.rig.device, &id, rank, size, options());
    for (rank, size) in [(2, 2), (0, 0), (0, usize::MAX)] {
        assert_fails(join(&a, rank, size), ErrorKind::InvalidArgument);
    }
    let first = join(&a, 0, 2)?;
    eventually("rank 0 has joined", || a.rig.probe.live(Object::Communicator) == 2);
    for (rank, size, expected) in [(0, 2, "joined already"), (1, 3, "counts 2")] {
        assert_mentions(&join(&b, rank, size)?.wait_sync().unwrap_err(), &[expected]);
    }
    let (first, second) = first.zip(join(&b, 1, 2)?).wait_sync()?;
    assert_eq!((first.rank(), second.rank(), second.size()), (0, 1, 2));
    Ok(())
}

fn empty_operations_need_no_peer(cx: &Context) -> Outcome {
    let [Rank { stream, comm, rig }, _idle] = cx.ranks()?;
    let (mut to, from) = (stream.alloc::<f32>(0)?, stream.alloc(0)?);
    comm.all_reduce(&stream, &mut to, &from, Mean)?;
    comm.all_gather(&stream, &mut to, &from)?;
    comm.reduce_scatter(&stream, &mut to, &from, Sum)?;
    comm.broadcast(&stream, &mut to, 1)?;
    comm.send(&stream, &from, 1)?;
    comm.receive(&stream, &mut to, 1)?;
    comm.group(&stream, |_| Ok(()))?;
    stream.synchronize()?;
    assert_eq!(rig.probe.calls(Call::Enqueue), 0);
    Ok(())
}

fn cpu_ranks_that_are_out_of_step_are_told_so(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    a.comm.send(&a.stream, &a.stream.zeros::<u32>(4)?, 1)?;
    b.comm.receive(&b.stream, &mut b.stream.zeros::<u32>(5)?, 0)?;
    assert_mentions(&b.stream.synchronize().unwrap_err(), &["rank 0 does Send(1) of 4 U32"]);
    assert_fails(a.stream.synchronize(), ErrorKind::PeerLost);
    Ok(())
}

fn a_skipped_operation_aborts_the_communicator_after_the_earlier_ones(cx: &Context) -> Outcome {
    for goes_on in [false, true] {
        let [a, b] = cx.ranks()?;
        let [other] = a.rig.streams();
        let mut spoiled = other.upload(&[2u32; LEN])?;
        fail_stream(&other, "no input")?;
        other.fill(&mut spoiled, 2)?;
        let gate = Gate::on_host(&a.stream)?;
        let earlier = a.sum(1)?;
        a.comm.all_reduce_in_place(&a.stream, &mut spoiled, Sum)?;
        let recovered = a.stream.recover()?;
        // This one would meet the peer's second.
        let later = goes_on.then(|| a.sum(3)).transpose()?;
        gate.open();
        eventually("the skip is noticed", || a.comm.health().is_err());
        assert_pending(&recovered);
        let gate = Gate::on_host(&b.stream)?;
        let first = b.stream.download(&b.sum(10)?)?;
        let second = b.stream.download(&b.sum(20)?)?;
        gate.open();
        assert_same(&first.wait_sync()?, &[11; LEN]);
        assert_fails(second.wait_sync(), ErrorKind::PeerLost);
        assert_caused_by(recovered.wait_sync(), "no input");
        assert_caused_by(other.recover()?.wait_sync(), "no input");
        assert_holds(&other, &earlier, &[11; LEN]);
        if let Some(later) = later {
            assert_mentions(&assert_fails(read(&other, &later), ErrorKind::PeerLost), &["skipped"]);
        }
    }
    Ok(())
}

/// The next one races the news of the skip.
fn no_operation_takes_the_place_of_a_skipped_one(cx: &Context) -> Outcome {
    for _ in 0..30 {
        let [a, b] = cx.ranks()?;
        let [other] = a.rig.streams();
        fail_stream(&other, "no input")?;
        let (mut spoiled, mut later) = (other.zeros::<u32>(LEN)?, a.stream.zeros::<u32>(LEN)?);
        assert_caused_by(other.synchronize(), "no input");
        let (first, gate) = (b.sum(10)?, Gate::on_host(&a.stream)?);
        a.comm.all_reduce_in_place(&a.stream, &mut spoiled, Sum)?;
        drop(a.stream.recover()?);
        a.comm.all_reduce_in_place(&a.stream, &mut later, Sum)?;
        gate.open();
        assert_fails(read(&b.stream, &first), ErrorKind::PeerLost);
    }
    Ok(())
}

fn an_operation_that_the_library_refuses_aborts_the_communicator(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    a.rig.probe.fail(Call::Enqueue, 0..1, Error::new(ErrorKind::Driver, "refused"));
    drop((b.sum(2)?, a.sum(1)?));
    assert_fails(a.stream.recover()?.wait_sync(), ErrorKind::Driver);
    assert_fails(b.stream.recover()?.wait_sync(), ErrorKind::PeerLost);
    assert_fails(a.sum(1), ErrorKind::Driver);
    let [first, second] = join([&a.rig, &b.rig], options())?;
    let (a, b) = (Rank { comm: first, ..a }, Rank { comm: second, ..b });
    let (sum, _) = (a.sum(1)?, b.sum(2)?);
    assert_holds(&a.stream, &sum, &[3; LEN]);
    Ok(())
}

fn the_timeout_counts_neither_earlier_nor_later_work(cx: &Context) -> Outcome {
    const TIMEOUT: Duration = Duration::from_millis(500);
    let [a, b] = cx.ranks_with(options().timeout(Duration::MAX))?;
    let [first, second] = join([&a.rig, &b.rig], options().timeout(TIMEOUT))?;
    let [(producer, a), (_, b)] = [(a, first), (b, second)].map(|(rank, comm)| {
        let [producer] = rank.rig.streams();
        (producer, Rank { comm, ..rank })
    });
    // One rank waits for another stream's kernel, and the other for its own stream's.
    let mut data = producer.upload(&[0; LEN])?;
    let before = [a.rig.gate(&producer, Hold::Device)?, b.rig.gate(&b.stream, Hold::Device)?];
    a.rig.set(&producer, &data, 1)?;
    a.comm.all_reduce_in_place(&a.stream, &mut data, Sum)?;
    let after = a.rig.queue_gate(&a.stream)?;
    drop(b.sum(2)?);
    thread::sleep(TIMEOUT * 5 / 4);
    drop(before);
    b.stream.synchronize()?;
    thread::sleep(TIMEOUT * 5 / 4);
    after.open();
    assert_holds(&a.stream, &data, &[3; LEN]);
    Ok(())
}

fn dropping_a_communicator_cancels_nothing(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let result = a.stream.download(&a.sum(1)?)?;
    let closed = { a }.comm.close();
    assert_pending(&closed);
    drop(b.sum(2)?);
    assert_same(&result.wait_sync()?, &[3; LEN]);
    closed.wait_sync()?;
    b.stream.synchronize()?;
    assert_fails(read(&b.stream, &b.sum(2)?), ErrorKind::PeerLost);
    Ok(())
}

fn a_shutdown_ends_a_collective_that_waits_for_its_peer(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks_with(options().timeout(Duration::MAX))?;
    let result = a.stream.download(&a.sum(1)?)?;
    a.wait_until_issued();
    assert_fails(a.rig.device.shutdown(MOMENT), ErrorKind::Timeout);
    assert_fails(result.wait_sync(), ErrorKind::Shutdown);
    assert_fails(a.sum(1), ErrorKind::Shutdown);
    b.comm.receive(&b.stream, &mut b.stream.zeros::<u32>(1)?, 0)?;
    assert_fails(b.stream.synchronize(), ErrorKind::PeerLost);
    Ok(())
}

fn a_device_fault_reaches_the_peers(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks_with(options().timeout(Duration::MAX))?;
    if a.rig.device.info().backend != "cpu" {
        return skip("the ranks share one real device, and so its fault");
    }
    let [other] = a.rig.streams();
    a.comm.receive(&a.stream, &mut a.stream.zeros::<u32>(1)?, 1)?;
    b.comm.receive(&b.stream, &mut b.stream.zeros::<u32>(1)?, 0)?;
    a.wait_until_issued();
    a.rig.fault(&other)?;
    assert_fails(a.stream.synchronize(), ErrorKind::DeviceLost);
    assert_fails(b.stream.synchronize(), ErrorKind::PeerLost);
    Ok(())
}

fn an_idle_communicator_is_not_watched(cx: &Context) -> Outcome {
    let [a, b] = cx.ranks()?;
    let (sum, _) = (a.sum(1)?, b.sum(2)?);
    assert_holds(&a.stream, &sum, &[3; LEN]);
    let questions = a.rig.probe.calls(Call::IsReady);
    thread::sleep(10 * MOMENT);
    // The watchdog may have been on its way to one more.
    assert!(a.rig.probe.calls(Call::IsReady) <= questions + 1);
    Ok(())
}
