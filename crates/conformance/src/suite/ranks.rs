//! Whole jobs, whose ranks meet over loopback. On a GPU each rank is a process.

use std::fmt::Debug;
use std::net::TcpListener;
use std::time::Instant;

use half::{bf16, f16};
use streamfence_core::Reduction::{self, *};
use streamfence_core::{Communicator, CommunicatorId, Element, Rendezvous};

use crate::harness::Errand;
use crate::support::prelude::*;
use crate::support::ranks::{free_port, join, options, own_rendezvous};

scenarios![
    every_operation_is_right_for_every_type,
    a_rank_that_dies_in_a_collective_fails_its_peer,
    a_stuck_rank_times_its_peer_out_and_both_start_again,
    a_set_up_that_nobody_joins_ends_at_its_timeout,
    cpu_ranks_in_two_processes_are_told_to_share_one,
];

pub(super) const ERRANDS: &[(&str, Errand)] = &[
    ("every operation", |cx| as_process(cx, every_operation)),
    ("one dies", |cx| as_process(cx, one_dies)),
    ("one is stuck", |cx| as_process(cx, one_is_stuck)),
    ("nobody joins", |cx| as_process(cx, nobody_joins)),
    ("cpu ranks apart", |cx| as_process(cx, cpu_ranks_apart)),
];

struct Job {
    rig: Rig,
    stream: Stream,
    rendezvous: Rendezvous,
    is_process: bool,
}

impl Job {
    fn run(
        rig: Rig,
        rendezvous: Rendezvous,
        is_process: bool,
        body: fn(&Job) -> Outcome,
    ) -> Outcome {
        body(&Self { stream: rig.device.stream()?, rig, rendezvous, is_process })
    }

    fn meet(&self, timeout: Duration) -> Result<Communicator> {
        let (start, options) = (Instant::now(), options().timeout(timeout));
        let comm = Communicator::meet(&self.rig.device, &self.rendezvous, options)?.wait_sync()?;
        eprintln!("{comm:?} is set up after {:.2?}", start.elapsed());
        Ok(comm)
    }

    /// For a process, long enough for NCCL to connect, which it does in the first operation.
    fn short_timeout(&self) -> Duration {
        Duration::from_millis(if self.is_process { 3000 } else { 1500 })
    }

    /// Checks that the device and the communicator work.
    fn count_ranks(&self, comm: &Communicator) -> Result<()> {
        let mut data = self.stream.alloc(LEN)?;
        self.rig.set(&self.stream, &data, 1)?;
        comm.all_reduce_in_place(&self.stream, &mut data, Sum)?;
        assert_same(&read(&self.stream, &data)?, &[comm.size() as u32; LEN]);
        Ok(())
    }
}

fn as_process(cx: &Context, body: fn(&Job) -> Outcome) -> Outcome {
    Job::run(cx.open()?, own_rendezvous()?, true, body)?;
    cx.settle();
    Ok(())
}

/// The first `survivors` must end well, and the others be killed.
fn run(
    cx: &Context,
    name: &str,
    body: fn(&Job) -> Outcome,
    size: usize,
    survivors: usize,
) -> Outcome {
    if cx.ranks_share_a_process()? {
        let (port, rigs) = (free_port()?, (0..size).map(|_| cx.open()));
        let rigs = rigs.collect::<Outcome<Vec<_>>>()?;
        in_parallel(size, |rank| {
            let rendezvous = Rendezvous::new("127.0.0.1", port, rank, size)?;
            Job::run(rigs[rank].clone(), rendezvous, false, body)
        });
        return Ok(());
    }
    for (rank, status) in cx.launch_ranks(name, size)?.into_iter().enumerate() {
        let expected = (rank < survivors).then_some(0);
        assert_eq!(status.code(), expected, "rank {rank} ended with {status}");
    }
    Ok(())
}

fn every_operation_is_right_for_every_type(cx: &Context) -> Outcome {
    let size = if cx.ranks_share_a_process()? { 4 } else { 2 };
    run(cx, "every operation", every_operation, size, size)
}

fn every_operation(job: &Job) -> Outcome {
    let (comm, stream) = (job.meet(patience())?, &job.stream);
    let (integer, float) = (&[Sum, Product, Min, Max][..], &[Sum, Product, Min, Max, Mean][..]);
    // Negative values, and unsigned ones that have wrapped, tell a type from its twin.
    check_type(&comm, stream, integer, |x| x as i8, |x| x.into())?;
    check_type(&comm, stream, integer, |x| x as i64 as u8, |x| x.into())?;
    check_type(&comm, stream, integer, |x| x as i32, |x| x.into())?;
    check_type(&comm, stream, integer, |x| x as i64 as u32, |x| x.into())?;
    check_type(&comm, stream, integer, |x| x as i64, |x| x as f64)?;
    check_type(&comm, stream, integer, |x| x as i64 as u64, |x| (x as u32).into())?;
    check_type(&comm, stream, float, f16::from_f64, f16::to_f64)?;
    check_type(&comm, stream, float, bf16::from_f64, bf16::to_f64)?;
    check_type(&comm, stream, float, |x| x as f32, |x| x.into())?;
    check_type(&comm, stream, float, |x| x, |x| x)?;
    Ok(comm.close().wait_sync()?)
}

/// The values are so small that every result is exact in every type. `order` sorts as `T` does.
fn check_type<T: Element + Debug + Send + Sync>(
    comm: &Communicator,
    stream: &Stream,
    reductions: &[Reduction],
    convert: fn(f64) -> T,
    order: fn(T) -> f64,
) -> Result<()> {
    const PART: usize = 101;
    eprintln!("{comm:?} checks {:?}", T::TYPE);
    let (rank, size) = (comm.rank(), comm.size());
    let (len, own) = (PART * size, PART * rank..PART * (rank + 1));
    let value = |rank: usize, i: usize| [-3.0, 1.0, 2.0, -1.0, 3.0][(i / (rank + 1) + rank) % 5];
    let input_of = |rank| (0..len).map(|i| convert(value(rank, i))).collect::<Vec<_>>();
    let (input, blank) = (stream.upload(&input_of(rank))?, |len| stream.zeros::<T>(len));
    for &by in reductions {
        let reduce = |i| {
            let values = (0..size).map(|rank| value(rank, i));
            let compare = |a: &f64, b: &f64| order(convert(*a)).total_cmp(&order(convert(*b)));
            convert(match by {
                Sum => values.sum(),
                Product => values.product(),
                Min => values.min_by(compare).expect("there is a rank"),
                Max => values.max_by(compare).expect("there is a rank"),
                _ => values.sum::<f64>() / size as f64,
            })
        };
        let expected: Vec<T> = (0..len).map(reduce).collect();
        let (mut whole, mut part) = (blank(len)?, blank(PART)?);
        comm.all_reduce(stream, &mut whole, &input, by)?;
        comm.reduce_scatter(stream, &mut part, &input, by)?;
        assert_holds(stream, &whole, &expected);
        assert_holds(stream, &part, &expected[own.clone()]);
        if by == Sum {
            stream.copy(&mut whole, &input)?;
            comm.all_reduce_in_place(stream, &mut whole, by)?;
            assert_holds(stream, &whole, &expected);
            // Together these two make an all-reduce, here in place.
            stream.copy(&mut whole, &input)?;
            let mut part = whole.slice(own.clone())?;
            comm.reduce_scatter(stream, &mut part, &whole, by)?;
            comm.all_gather(stream, &mut whole, &part)?;
            assert_holds(stream, &whole, &expected);
        }
    }
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (mut gathered, mut passed) = (blank(len * size)?, blank(len)?);
    let (mut rooted, mut relayed) = (stream.upload(&input_of(rank))?, blank(len)?);
    comm.all_gather(stream, &mut gathered, &input)?;
    comm.broadcast(stream, &mut rooted, size - 1)?;
    comm.group(stream, |group| group.send(&input, next).and(group.receive(&mut passed, previous)))?;
    match rank {
        0 => comm.send(stream, &input, 1)?,
        1 => comm.receive(stream, &mut relayed, 0)?,
        _ => {}
    }
    assert_holds(stream, &gathered, &(0..size).flat_map(input_of).collect::<Vec<_>>());
    assert_holds(stream, &rooted, &input_of(size - 1));
    assert_holds(stream, &passed, &input_of(previous));
    assert_holds(stream, &relayed, &if rank == 1 { input_of(0) } else { vec![T::zeroed(); len] });
    assert_holds(stream, &input, &input_of(rank));
    Ok(())
}

fn a_rank_that_dies_in_a_collective_fails_its_peer(cx: &Context) -> Outcome {
    run(cx, "one dies", one_dies, 2, 1)
}

fn one_dies(job: &Job) -> Outcome {
    const ROUNDS: usize = 24;
    let (comm, stream) = (job.meet(2 * job.short_timeout())?, &job.stream);
    let len = if job.is_process { 2 * MIB } else { LEN };
    let mut input = stream.alloc(len)?;
    stream.fill(&mut input, 21u32)?;
    // The dying rank does one less, so that the other cannot finish however the race goes.
    let mut outputs =
        (comm.rank()..ROUNDS).map(|_| stream.zeros(len)).collect::<Result<Vec<_>>>()?;
    let (gate, mut fences) = (Gate::on_host(stream)?, Vec::new());
    for output in &mut outputs {
        comm.all_reduce(stream, output, &input, Sum)?;
        fences.push(stream.fence());
    }
    gate.open();
    if comm.rank() == 1 {
        fences[2].wait_sync()?;
        #[cfg(unix)]
        if job.is_process {
            // SAFETY: ending the process is always sound.
            unsafe { libc::raise(libc::SIGKILL) };
        }
        comm.abort();
        return Ok(());
    }
    let start = Instant::now();
    let error = stream.recover()?.wait_sync().expect_err("the peer is gone");
    let passed = fences.iter().take_while(|fence| fence.wait_sync().is_ok()).count();
    eprintln!("{passed} of {ROUNDS} passed, and after {:.2?}: {error:?}", start.elapsed());
    // Whether a GPU's library notices the death depends on its transport.
    let is_timeout = job.is_process && error.kind() == ErrorKind::Timeout;
    assert!(error.kind() == ErrorKind::PeerLost || is_timeout);
    for (round, (output, fence)) in outputs.iter().zip(&fences).enumerate() {
        if round < passed {
            assert_holds(stream, output, &vec![42; len]);
        } else {
            assert_fails(fence.wait_sync(), error.kind());
            assert_fails(read(stream, output), error.kind());
            assert_fails(stream.recover()?.wait_sync(), error.kind());
        }
    }
    assert_fails(comm.close().wait_sync(), error.kind());
    let [alone] = join([&job.rig], options())?;
    job.count_ranks(&alone)?;
    Ok(alone.close().wait_sync()?)
}

fn a_stuck_rank_times_its_peer_out_and_both_start_again(cx: &Context) -> Outcome {
    run(cx, "one is stuck", one_is_stuck, 2, 2)
}

fn one_is_stuck(job: &Job) -> Outcome {
    let (old, stream) = (job.meet(job.short_timeout())?, &job.stream);
    job.count_ranks(&old)?;
    if old.rank() == 0 {
        let start = Instant::now();
        let error = assert_fails(job.count_ranks(&old), ErrorKind::Timeout);
        eprintln!("after {:.2?}: {error:?}", start.elapsed());
        assert!(start.elapsed() >= job.short_timeout());
        assert_fails(stream.recover()?.wait_sync(), ErrorKind::Timeout);
        assert_fails(job.count_ranks(&old), ErrorKind::Timeout);
    }
    // Rank 1 waits here meanwhile.
    let new = job.meet(patience())?;
    old.abort();
    assert!(old.close().wait_sync().is_err());
    job.count_ranks(&new)?;
    Ok(new.close().wait_sync()?)
}

fn a_set_up_that_nobody_joins_ends_at_its_timeout(cx: &Context) -> Outcome {
    run(cx, "nobody joins", nobody_joins, 1, 1)
}

/// The device is torn down afterwards, which shows that the set-ups have really ended.
fn nobody_joins(job: &Job) -> Outcome {
    let (device, id) = (&job.rig.device, CommunicatorId::new(&job.rig.device)?);
    let options =
        options().setup_timeout(job.short_timeout() / if job.is_process { 3 } else { 15 });
    let mut set_ups = vec![Communicator::join(device, &id, 0, 2, options.clone())?];
    // One waits for callers, and the other calls a port that is ours and never answers.
    let silent = TcpListener::bind("127.0.0.1:0")?;
    for (rank, port) in [(0, free_port()?), (1, silent.local_addr()?.port())] {
        let rendezvous = Rendezvous::new("127.0.0.1", port, rank, 2)?;
        set_ups.push(Communicator::meet(device, &rendezvous, options.clone())?);
    }
    assert_holds(&job.stream, &job.stream.upload(&[7u32])?, &[7]);
    for set_up in set_ups {
        assert_mentions(&assert_fails(block_on(set_up), ErrorKind::Timeout), &["did not meet"]);
    }
    Ok(())
}

fn cpu_ranks_in_two_processes_are_told_to_share_one(cx: &Context) -> Outcome {
    if cx.backend()?.info().backend != "cpu" {
        return skip("it is about the CPU back end");
    }
    assert!(cx.launch_ranks("cpu ranks apart", 2)?.iter().all(|status| status.success()));
    Ok(())
}

fn cpu_ranks_apart(job: &Job) -> Outcome {
    let (device, rendezvous) = (&job.rig.device, &job.rendezvous);
    let set_up = Communicator::meet(device, rendezvous, options())?;
    if rendezvous.rank() == 1 {
        assert_mentions(&assert_fails(set_up.wait_sync(), ErrorKind::Unsupported), &["threads"]);
        return Ok(());
    }
    eventually("the id has been passed on", || job.rig.probe.calls(Call::Join) == 1);
    device.shutdown(patience())?;
    assert_fails(set_up.wait_sync(), ErrorKind::Shutdown);
    Ok(())
}
