//! One pool serves all of a device's streams, and never hands out bytes that are still in use.

use crate::kernels::SHAPES;
use crate::support::prelude::*;

scenarios![
    the_figures_follow_allocations,
    the_pool_grows_by_at_most_twice_the_request,
    live_buffers_never_overlap,
    the_limit_holds_and_an_idle_buffer_is_free_to_any_stream,
    a_dropped_buffer_keeps_its_bytes_for_a_gated_reader,
    the_stream_that_uses_a_dropped_buffer_may_reuse_it_at_once,
    a_reused_buffer_inherits_the_uses,
    the_rest_of_a_partly_reused_buffer_stays_held,
    memory_in_use_on_two_streams_goes_to_neither,
    held_work_behind_a_use_never_delays_reuse,
    one_huge_request_fails_alone,
    trim_returns_memory_to_the_driver.slow(),
    sizes_and_offsets_pass_32_bits.slow(),
];

pub(super) const GIB: usize = 1024 * MIB;
/// A limit, and the size of a buffer that takes all of it.
const ALL: usize = 8 * MIB;

fn limited(cx: &Context) -> Outcome<Rig> {
    cx.open_with(Config::default().memory_limit(ALL))
}

pub(super) fn require_memory(rig: &Rig, bytes: usize) -> Outcome {
    match rig.device.available_memory()? {
        available if available > bytes + GIB => Ok(()),
        available => {
            skip(format!("needs {} MiB, and {} are free", bytes / MIB + 1024, available / MIB))
        }
    }
}

/// Takes all the memory, as soon as the server has noticed that it is free.
#[track_caller]
fn take_all(stream: &Stream) -> Buffer<u32> {
    let mut buffer = None;
    eventually("the memory is free again", || {
        buffer = stream.alloc(ALL / 4).ok();
        buffer.is_some()
    });
    buffer.unwrap()
}

fn the_figures_follow_allocations(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], memory) = (rig.streams(), || rig.device.memory());
    assert_eq!((memory().in_use, memory().peak), (0, 0));
    let (a, b) = (stream.alloc::<u8>(3 * MIB)?, stream.zeros::<u64>(MIB)?);
    assert!((11 * MIB..=16 * MIB).contains(&memory().in_use), "{:?}", memory());
    assert_eq!(memory().reserved, rig.probe.live_bytes(Object::Memory));
    let high = memory().in_use;

    let slice = a.slice(..1)?;
    drop((a, b));
    stream.synchronize()?;
    eventually("only the sliced buffer is in use", || {
        (3 * MIB..=4 * MIB).contains(&memory().in_use)
    });
    drop(slice);
    eventually("nothing is in use", || memory().in_use == 0);
    assert_eq!(memory().peak, high);
    Ok(())
}

fn the_pool_grows_by_at_most_twice_the_request(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (streams, mut kept) = (rig.streams::<3>(), Vec::new());
    for (turn, bytes) in [1, 1000, MIB, 33 * MIB, 33 * MIB, 65 * MIB + 1, 5].into_iter().enumerate()
    {
        let before = rig.probe.live_bytes(Object::Memory);
        kept.push(streams[turn % 3].alloc::<u8>(bytes)?);
        let grown = rig.probe.live_bytes(Object::Memory).saturating_sub(before);
        assert!(grown <= (2 * bytes).max(64 * MIB), "{bytes} bytes grew the pool by {grown}");
    }
    let before = rig.probe.calls(Call::Allocate);
    (0..1000).try_for_each(|_| streams[0].zeros::<u8>(1000).map(drop))?;
    assert!(rig.probe.calls(Call::Allocate) <= before + 1, "the pool does not reuse memory");
    Ok(())
}

fn live_buffers_never_overlap(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let streams = rig.streams::<3>();
    in_parallel(3, |index| {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(index as u64), Vec::new());
        for turn in 0..400 {
            let [maker, user] = [(); 2].map(|()| &streams[rng.usize(..3)]);
            let (most, value) = (1 << rng.u32(1..18), (index as u32) << 16 | turn);
            let mut buffer = maker.alloc::<u32>(rng.usize(1..most))?;
            user.fill(&mut buffer, value)?;
            live.push((buffer, value));
            if live.len() > 20 {
                // Half go with their fill still in flight.
                let (buffer, value) = live.swap_remove(rng.usize(..live.len()));
                if rng.bool() {
                    assert_holds(maker, &buffer, &[value].repeat(buffer.len()));
                }
            }
        }
        Ok(())
    });
    Ok(())
}

fn the_limit_holds_and_an_idle_buffer_is_free_to_any_stream(cx: &Context) -> Outcome {
    let rig = limited(cx)?;
    let [one, other] = rig.streams();
    assert_fails(one.alloc::<u8>(ALL + 1), ErrorKind::OutOfMemory);
    let buffer = one.zeros::<u8>(ALL)?;
    assert_fails(other.alloc::<u8>(1), ErrorKind::OutOfMemory);
    assert!(rig.probe.live_bytes(Object::Memory) <= ALL);
    one.synchronize()?;
    drop(buffer);
    other.zeros::<u8>(ALL)?;
    Ok(other.synchronize()?)
}

fn a_dropped_buffer_keeps_its_bytes_for_a_gated_reader(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [owner, reader] = rig.streams();
    for hold in Hold::both() {
        let data = random::<u32>(LEN);
        let (buffer, seen) = (owner.upload(&data)?, reader.zeros(LEN)?);
        owner.synchronize()?;
        let gate = rig.gate(&reader, hold)?;
        rig.add(&reader, &seen, &buffer)?;
        drop(buffer);
        let _successors = (0..50).map(|_| owner.zeros::<u32>(LEN)).collect::<Result<Vec<_>>>()?;
        owner.synchronize()?;
        gate.open();
        assert_holds(&reader, &seen, &data);
    }
    Ok(())
}

fn the_stream_that_uses_a_dropped_buffer_may_reuse_it_at_once(cx: &Context) -> Outcome {
    let rig = limited(cx)?;
    let [stream, other] = rig.streams();
    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        for value in 0..5 {
            rig.set(&stream, &stream.alloc(ALL / 4)?.slice(..LEN)?, value)?;
        }
        assert_fails(other.alloc::<u8>(ALL), ErrorKind::OutOfMemory);
        gate.open();
        drop(take_all(&other));
        other.synchronize()?;
    }
    Ok(())
}

fn a_reused_buffer_inherits_the_uses(cx: &Context) -> Outcome {
    let rig = limited(cx)?;
    let [stream, other] = rig.streams();
    for hold in Hold::both() {
        let (mut old, data) = (take_all(&stream).slice(..LEN)?, random::<u32>(LEN));
        stream.write(&mut old, &data)?;
        assert_holds(&stream, &old, &data);
        let gate = rig.gate(&stream, hold)?;
        let seen = stream.download(&old)?;
        drop(old);
        other.fill(&mut stream.alloc::<u8>(ALL)?, 0)?;
        assert_pending(&other.fence());
        gate.open();
        assert_same(&seen.wait_sync()?, &data);
    }
    Ok(())
}

fn the_rest_of_a_partly_reused_buffer_stays_held(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([reader, other], data) = (rig.streams(), random::<u32>(16 << 10));
    let (mut copy, source) = (reader.alloc(data.len())?, reader.upload(&data)?);
    reader.synchronize()?;
    let gate = Gate::on_host(&reader)?;
    reader.copy(&mut copy, &source)?;
    drop(source);
    let _front = reader.alloc::<u32>(1)?;
    let _elsewhere = other.zeros::<u32>(data.len() / 2)?;
    other.synchronize()?;
    gate.open();
    assert_holds(&reader, &copy, &data);
    Ok(())
}

fn memory_in_use_on_two_streams_goes_to_neither(cx: &Context) -> Outcome {
    let rig = limited(cx)?;
    let [one, other] = rig.streams();
    let buffer = take_all(&one);
    let gates = [Gate::on_host(&one)?, Gate::on_host(&other)?];
    rig.set(&one, &buffer.slice(..LEN)?, 1)?;
    rig.set(&other, &buffer.slice(LEN..2 * LEN)?, 2)?;
    drop(buffer);
    assert_fails(one.alloc::<u8>(ALL), ErrorKind::OutOfMemory);
    assert_fails(other.alloc::<u8>(ALL), ErrorKind::OutOfMemory);
    let [first, second] = gates;
    first.open();
    one.synchronize()?;
    assert_fails(one.alloc::<u8>(ALL), ErrorKind::OutOfMemory);
    second.open();
    take_all(&rig.device.stream()?);
    Ok(())
}

fn held_work_behind_a_use_never_delays_reuse(cx: &Context) -> Outcome {
    let rig = limited(cx)?;
    let [stream, other] = rig.streams();
    for hold in Hold::both() {
        let buffer = take_all(&stream);
        let before = rig.gate(&stream, hold)?;
        rig.set(&stream, &buffer.slice(..LEN)?, 1)?;
        let _behind = Gate::on_host(&stream)?;
        drop(buffer);
        before.open();
        rig.set(&other, &take_all(&other).slice(..LEN)?, 2)?;
        other.synchronize()?;
    }
    Ok(())
}

fn one_huge_request_fails_alone(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let huge = (1024 * GIB).max(2 * rig.device.info().total_memory);
    in_parallel(2, |index| {
        for key in 0..[5, 200][index] {
            if index == 0 {
                assert_fails(stream.alloc::<u8>(huge), ErrorKind::OutOfMemory);
            }
            let data = random(LEN);
            let mut buffer = stream.upload(&data)?;
            rig.step(&stream, &mut buffer, key)?;
            assert_holds(&stream, &buffer, &stepped(&data, [key]));
        }
        Ok(())
    });
    Ok(rig.device.health()?)
}

fn trim_returns_memory_to_the_driver(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_memory(&rig, 2 * GIB)?;
    let ([stream], data) = (rig.streams(), random::<u32>(LEN));
    let kept = stream.upload(&data)?;
    // Other processes move the driver's figure too, so one clear reading is enough.
    for _ in 0..4 {
        let mut buffer = stream.alloc::<u8>(2 * GIB)?;
        stream.fill(&mut buffer, 1)?;
        stream.synchronize()?;
        let low = rig.device.available_memory()?;
        drop(buffer);
        rig.device.trim()?;
        assert!(rig.device.memory().reserved <= 64 * MIB, "{:?}", rig.device.memory());
        assert_eq!(rig.device.memory().reserved, rig.probe.live_bytes(Object::Memory));
        assert_holds(&stream, &kept, &data);
        // Linux in a virtual machine may take a moment to count freed pages.
        for _ in 0..10 {
            let high = rig.device.available_memory()?;
            eprintln!("the driver's free figure went from {low} to {high}");
            if high >= low + GIB {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(200));
        }
    }
    panic!("the driver never got the memory back");
}

fn sizes_and_offsets_pass_32_bits(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    require_memory(&rig, 5 * GIB)?;
    let ([stream], poke) = (rig.streams(), cx.load(&rig.device, SHAPES)?.kernel("poke")?);
    let mut buffer = stream.alloc::<u8>(5 * GIB)?;
    stream.fill(&mut buffer, 0x5a)?;
    let mut windows = Vec::new();
    for (middle, value) in [8, 1 << 31, 1 << 32, 5 * GIB - 8].into_iter().zip(1u8..) {
        let (window, marker) = (buffer.slice(middle - 8..middle + 8)?, random::<u8>(4));
        stream.write(&mut window.slice(6..10)?, &marker)?;
        stream.copy(&mut window.slice(11..15)?, &window.slice(6..10)?)?;
        let args = (&mut buffer, middle as u64 + 2, value);
        // SAFETY: the arguments match, and the index is within the buffer.
        unsafe { stream.launch(&poke, LaunchConfig::new([1; 3], [1; 3]), args)? };
        windows.push((window, [&[0x5a; 6], &marker[..], &[value], &marker[..], &[0x5a]].concat()));
    }
    // Only now, since a truncated address would land in an earlier window.
    for (window, expected) in windows {
        assert_holds(&stream, &window, &expected);
    }
    Ok(())
}
