//! Uploads, downloads, copies and fills move exactly the bytes they were asked to.

use std::fmt::Debug;
use std::ops::Bound;

use bytemuck::Pod;

use crate::support::prelude::*;

scenarios![
    every_awkward_size_survives_a_round_trip,
    transfers_larger_than_the_queue_arrive_whole,
    a_transfer_past_the_default_bound_arrives_whole,
    unaligned_slices_leave_their_neighbours_alone,
    fills_repeat_values_of_any_width,
    slices_count_elements_and_nest,
    zeros_clears_reused_memory,
    empty_transfers_do_nothing,
    the_source_is_free_once_the_call_returns,
    a_download_sees_its_own_moment,
];

/// Up, across the device, and down by both routes.
fn round_trip(stream: &Stream, bytes: usize) -> Outcome {
    eprintln!("{bytes} bytes");
    let data = random::<u8>(bytes);
    let uploaded = stream.upload(&data)?;
    let mut copy = stream.alloc(bytes)?;
    stream.copy(&mut copy, &uploaded)?;
    assert_holds(stream, &copy, &data);

    let (data, mut back) = (random::<u8>(bytes), vec![0; bytes]);
    stream.write(&mut copy, &data)?;
    stream.read_into(&copy, &mut back)?;
    assert_same(&back, &data);
    Ok(())
}

fn every_awkward_size_survives_a_round_trip(cx: &Context) -> Outcome {
    let [stream] = cx.open()?.streams();
    ([2, 8, 256, 4096, 1 << 16, MIB, 4 * MIB].into_iter())
        .flat_map(|size| [size - 1, size, size + 1])
        .try_for_each(|bytes| round_trip(&stream, bytes))
}

fn transfers_larger_than_the_queue_arrive_whole(cx: &Context) -> Outcome {
    let bound = 100_003;
    let [stream] = cx.open_with(Config::default().queue_bytes(bound).queue_commands(4))?.streams();
    for bytes in [bound - 1, bound, bound + 1, 2 * bound, 37 * bound + 5] {
        round_trip(&stream, bytes)?;
    }
    // Chunks end in the middle of these elements.
    let data = random::<[u32; 7]>(50_001);
    assert_holds(&stream, &stream.upload(&data)?, &data);
    Ok(())
}

fn a_transfer_past_the_default_bound_arrives_whole(cx: &Context) -> Outcome {
    round_trip(&cx.open()?.device.stream()?, 70 * MIB + 3)
}

fn unaligned_slices_leave_their_neighbours_alone(cx: &Context) -> Outcome {
    let [stream] = cx.open()?.streams();
    let mut model = random::<u8>(3000);
    let buffer = stream.upload(&model)?;
    for start in [1, 2, 3, 5, 255, 257] {
        for len in [1, 2, 3, 17, 513] {
            let (written, copied, filled) = (start, 1001 + 2 * start, 2000 + start);
            let data = random(len);
            let mut source = buffer.slice(written..written + len)?;
            stream.write(&mut source, &data)?;
            stream.copy(&mut buffer.slice(copied..copied + len)?, &source)?;
            stream.fill(&mut buffer.slice(filled..filled + len)?, data[0])?;
            model[written..][..len].copy_from_slice(&data);
            model[copied..][..len].copy_from_slice(&data);
            model[filled..][..len].fill(data[0]);
            assert_holds(&stream, &source, &data);
            assert_holds(&stream, &buffer, &model);
        }
    }
    Ok(())
}

fn fills_repeat_values_of_any_width(cx: &Context) -> Outcome {
    fn check<T: Pod + Debug + Send + Sync>(stream: &Stream, value: T) -> Outcome {
        eprintln!("filling with a {}", std::any::type_name::<T>());
        for len in [1, 2, 3, 64, 1000, 3 * MIB / size_of::<T>() + 1] {
            let mut model = random::<T>(len + 2);
            let buffer = stream.upload(&model)?;
            stream.fill(&mut buffer.slice(1..=len)?, value)?;
            model[1..=len].copy_from_slice(&[value].repeat(len));
            assert_holds(stream, &buffer, &model);
        }
        Ok(())
    }
    let [stream] = &cx.open()?.streams();
    check(stream, 0xa1u8)?;
    check(stream, 0xa1b2u16)?;
    check(stream, [1u8, 2, 3])?;
    check(stream, -1.5f32)?;
    check(stream, [1u8, 2, 3, 4])?;
    check(stream, [7u16, 7, 7])?;
    check(stream, 0x0102_0304_0506_0708u64)?;
    // These two repeat a narrower pattern.
    check(stream, 0x0102_0304_0102_0304u64)?;
    check(stream, [9u8; 5])?;
    check(stream, [1.0f32, 2.0, 3.0])?;
    check(stream, u128::MAX / 1000)?;
    check(stream, std::array::from_fn::<u32, 1250, _>(|i| i as u32))
}

#[expect(clippy::reversed_empty_ranges, reason = "that is the mistake under test")]
fn slices_count_elements_and_nest(cx: &Context) -> Outcome {
    let ([stream], data) = (cx.open()?.streams(), random::<u64>(LEN));
    let buffer = stream.upload(&data)?;
    let middle = buffer.slice(10..90)?;
    assert_eq!((buffer.len(), middle.len(), buffer.slice(LEN..)?.len()), (LEN, 80, 0));
    assert_holds(&stream, &middle.slice(5..=9)?, &data[15..20]);
    assert_holds(&stream, &middle.slice((Bound::Excluded(77), Bound::Unbounded))?, &data[88..90]);
    for outside in
        [middle.slice(..81), middle.slice(81..), middle.slice(5..4), middle.slice(..=usize::MAX)]
    {
        assert_fails(outside, ErrorKind::InvalidArgument);
    }

    drop(buffer);
    let _would_take_its_place = stream.upload(&random::<u64>(LEN))?;
    assert_holds(&stream, &middle, &data[10..90]);
    Ok(())
}

fn zeros_clears_reused_memory(cx: &Context) -> Outcome {
    let [stream] = cx.open()?.streams();
    for len in [1, 1001, MIB + 1] {
        drop(stream.upload(&vec![0xffu8; len])?);
        assert_holds(&stream, &stream.zeros::<u8>(len)?, &vec![0; len]);
    }
    Ok(())
}

fn empty_transfers_do_nothing(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random::<u32>(LEN));
    let full = stream.upload(&data)?;
    let empties = [stream.alloc(0)?, stream.zeros(0)?, stream.upload(&[])?, full.slice(7..7)?];
    for mut empty in empties.clone() {
        assert_eq!(empty.len(), 0);
        stream.write(&mut empty, &[])?;
        stream.fill(&mut empty, 1)?;
        empties.iter().try_for_each(|other| stream.copy(&mut empty, other))?;
        stream.read_into(&empty, &mut [])?;
        rig.step(&stream, &mut empty, 1)?;
        assert_holds(&stream, &empty, &[]);
    }
    assert_holds(&stream, &full, &data);
    assert_eq!([Call::Fill, Call::Copy].map(|call| rig.probe.calls(call)), [0, 0]);
    Ok(())
}

fn the_source_is_free_once_the_call_returns(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    rig.warm_up(&stream)?;
    for hold in Hold::both() {
        let (first, second) = (random::<u32>(LEN), random::<u32>(LEN));
        let gate = rig.gate(&stream, hold)?;
        let mut source = first.clone();
        let uploaded = stream.upload(&source)?;
        source.copy_from_slice(&second);
        let mut written = stream.alloc(LEN)?;
        stream.write(&mut written, &source)?;
        source.fill(0);
        drop(source);
        gate.open();
        assert_holds(&stream, &uploaded, &first);
        assert_holds(&stream, &written, &second);
    }
    Ok(())
}

fn a_download_sees_its_own_moment(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], data) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&data)?;
    let mut downloads = Vec::new();
    for key in 0..50 {
        downloads.push((key, stream.download(&buffer)?));
        rig.step(&stream, &mut buffer, key)?;
    }
    drop(buffer);
    for (steps, download) in downloads.into_iter().rev() {
        assert_same(&download.wait_sync()?, &stepped(&data, 0..steps));
    }
    Ok(())
}
