//! A strided copy moves, orders and spoils its rows, and leaves the gaps alone.

use streamfence_core::Rows;

use crate::support::prelude::*;

scenarios![
    strided_copies_match_the_host_in_one_call_or_row_by_row,
    wrong_shapes_are_refused,
    rows_are_ordered_and_gaps_are_independent,
    failure_spoils_rows_and_not_gaps,
    a_strided_copy_keeps_its_dropped_buffers,
];

/// The left half of each row of a matrix that has `LEN` elements in rows of 10.
const LEFT: Rows = Rows::new(10, 5).source_stride(10).destination_stride(10);

fn strided_copies_match_the_host_in_one_call_or_row_by_row(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    for refused in [false, true] {
        if refused {
            rig.probe.fail(Call::Copy2d, .., Error::new(ErrorKind::Driver, "no such pitch"));
        }
        let shapes = [
            (1, 7, 99, 8),
            (5, 3, 3, 3),
            (700, 1, 2, 3),
            (9, 33, 33, 47),
            (4, 300_001, 300_002, 300_001),
        ];
        for (count, width, from_stride, to_stride) in shapes {
            let [source, mut model] = [from_stride, to_stride]
                .map(|stride| random::<[u8; 3]>(1 + (count - 1) * stride + width));
            let (from, to) = (stream.upload(&source)?, stream.upload(&model)?);
            let rows =
                Rows::new(count, width).source_stride(from_stride).destination_stride(to_stride);
            stream.copy_2d(&mut to.slice(1..)?, &from.slice(1..)?, rows)?;
            for row in 0..count {
                model[1 + row * to_stride..][..width]
                    .copy_from_slice(&source[1 + row * from_stride..][..width]);
            }
            assert_holds(&stream, &to, &model);
        }
        if !refused && cx.backend()?.strided_copies().is_some() {
            assert_eq!([Call::Copy, Call::Copy2d].map(|call| rig.probe.calls(call)), [2, 3]);
        }
    }
    Ok(())
}

fn wrong_shapes_are_refused(cx: &Context) -> Outcome {
    let ([stream], mut data) = (cx.open()?.streams(), random::<u32>(LEN));
    let (mut to, from) = (stream.upload(&data)?, stream.zeros(LEN)?);
    let huge = Rows::new(usize::MAX, usize::MAX);
    for rows in
        [LEFT.source_stride(4), LEFT.destination_stride(11), LEFT.source_stride(usize::MAX), huge]
    {
        assert_fails(stream.copy_2d(&mut to, &from, rows), ErrorKind::InvalidArgument);
    }
    assert_fails(stream.copy_2d(&mut to.slice(4..)?, &to, LEFT), ErrorKind::InvalidArgument);
    stream.copy_2d(&mut to, &from, Rows::new(0, 500))?;
    stream.copy_2d(&mut to, &from, Rows::new(500, 0))?;
    // One side may lie in the other's gaps.
    stream.copy_2d(&mut to.slice(5..)?, &to, LEFT)?;
    data.chunks_mut(10).for_each(|row| row.copy_within(..5, 5));
    assert_holds(&stream, &to, &data);
    Ok(())
}

fn rows_are_ordered_and_gaps_are_independent(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [held, free, follower] = rig.streams();
    rig.warm_up(&free)?;
    for hold in Hold::both() {
        let data = random::<u32>(LEN);
        let (from, mut to) = (free.upload(&data)?, free.zeros(LEN)?);
        free.synchronize()?;
        let gate = rig.gate(&held, hold)?;
        held.copy_2d(&mut to, &from, LEFT)?;
        free.copy_2d(&mut to.slice(5..)?, &from.slice(5..)?, LEFT)?;
        rig.set(&free, &from.slice(15..20)?, 0)?;
        free.synchronize()?;
        // A write to a row that is read, and a read of the rows that are written.
        rig.set(&follower, &from.slice(94..95)?, 0)?;
        let mut packed = free.alloc(50)?;
        free.copy_2d(&mut packed, &to, LEFT.destination_stride(5))?;
        assert_pending(&Fence::any([follower.fence(), free.fence()]));
        gate.open();
        assert_holds(&follower, &to, &data);
        let left: Vec<_> = data.chunks(5).step_by(2).flatten().copied().collect();
        assert_holds(&follower, &packed, &left);
        free.synchronize()?;
    }
    Ok(())
}

fn failure_spoils_rows_and_not_gaps(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [failed, stream] = rig.streams();
    let data = random::<u32>(LEN);
    let (from, mut to, mut out) =
        (stream.upload(&data)?, stream.upload(&data)?, stream.zeros(LEN)?);
    fail_stream(&failed, "broken")?;
    failed.copy_2d(&mut to, &from, LEFT)?;
    assert_holds(&stream, &to.slice(45..50)?, &data[45..50]);
    stream.copy_2d(&mut out, &to.slice(5..)?, LEFT)?;
    stream.synchronize()?;
    assert_caused_by(read(&rig.device.stream()?, &to.slice(94..95)?), "broken");
    stream.copy_2d(&mut out, &to, LEFT)?;
    assert_caused_by(stream.recover()?.wait_sync(), "broken");

    // Writing the gaps clears nothing, and writing the rows clears all.
    stream.copy_2d(&mut to.slice(5..)?, &from.slice(5..)?, LEFT)?;
    assert_caused_by(read(&rig.device.stream()?, &to.slice(50..51)?), "broken");
    stream.copy_2d(&mut to, &from, LEFT)?;
    assert_holds(&stream, &to, &data);
    Ok(())
}

fn a_strided_copy_keeps_its_dropped_buffers(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [owner, copier] = rig.streams();
    let (from, mut to) = (owner.upload(&[7u32; LEN])?, owner.zeros(50)?);
    owner.synchronize()?;
    let gate = Gate::on_host(&copier)?;
    copier.copy_2d(&mut to, &from, LEFT.destination_stride(5))?;
    drop(from);
    let _successors = (0..20).map(|_| owner.zeros::<u32>(LEN)).collect::<Result<Vec<_>>>()?;
    owner.synchronize()?;
    gate.open();
    assert_holds(&copier, &to, &[7; 50]);
    Ok(())
}
