//! Copies and fences between devices keep order and carry failure, by every route.

use crate::support::prelude::*;

scenarios![
    copies_between_devices_are_exact_in_both_directions,
    a_copy_is_ordered_on_both_devices_and_holds_neither,
    failure_crosses_with_the_bytes_and_no_further,
    a_refused_transfer_spoils_the_destination,
    opposite_copies_from_two_threads_never_deadlock,
    the_end_of_one_device_fails_the_copy_and_spares_the_other,
    a_stream_of_neither_device_is_refused,
    peers_copy_directly_and_wait_natively,
    a_fence_that_fails_after_a_native_wait_fails_the_work_behind_it,
];

/// Runs a case on each kind of pair. A device that shares nothing stands for another vendor's.
fn each_route(cx: &Context, case: impl Fn(&Rig, &Rig) -> Outcome) -> Outcome {
    for apart in [[false, false], [false, true], [true, false], [true, true]] {
        eprintln!("sharing nothing: {apart:?}");
        let config = Config::default().threads(1).copy_threads(3);
        let [near, far] = apart.map(|apart| cx.open_as(config.clone(), apart));
        let (near, far) = (near?, far?);
        [&near, &far].iter().try_for_each(|rig| rig.warm_up(&rig.device.stream()?))?;
        case(&near, &far)?;
        drop((near, far));
        cx.settle();
    }
    Ok(())
}

fn copies_between_devices_are_exact_in_both_directions(cx: &Context) -> Outcome {
    each_route(cx, |near, far| {
        let ([here], [there]) = (near.streams(), far.streams());
        for len in [0, 1, 2 * MIB, 13 * MIB + 7] {
            let data = random::<u8>(len + 2);
            let (source, middle) = (here.upload(&data)?, there.zeros::<u8>(len + 2)?);
            let mut back = here.alloc(len)?;
            here.copy(&mut middle.slice(1..len + 1)?, &source.slice(2..)?)?;
            drop(source);
            here.copy(&mut back, &middle.slice(1..len + 1)?)?;
            assert_holds(&here, &back, &data[2..]);
            assert_holds(&there, &middle, &[&[0], &data[2..], &[0]].concat());
        }
        Ok(())
    })
}

fn a_copy_is_ordered_on_both_devices_and_holds_neither(cx: &Context) -> Outcome {
    each_route(cx, |near, far| {
        let ([here, here_too], [there, there_too]) = (near.streams(), far.streams());
        for (hold, copier) in Hold::both().flat_map(|hold| [(hold, &here), (hold, &there_too)]) {
            let (start, old) = (random(LEN), random(LEN));
            let (mut source, mut copy) = (there.upload(&start)?, here_too.upload(&old)?);
            let gate = far.gate(&there, hold)?;
            far.step(&there, &mut source, 1)?;
            let before = here_too.download(&copy)?;
            copier.copy(&mut copy, &source)?;
            assert_pending(&copier.fence());
            // Only on the host is it certain that no hardware queue is shared with a held stream.
            if let Hold::Host = hold {
                for rig in [near, far] {
                    let free = rig.device.stream()?;
                    assert_holds(&free, &free.upload(&old)?, &old);
                }
            }
            far.step(&there, &mut source, 2)?;
            near.step(&here_too, &mut copy, 3)?;
            gate.open();
            assert_same(&before.wait_sync()?, &old);
            assert_holds(&here, &copy, &stepped(&start, [1, 3]));
            assert_holds(&there, &source, &stepped(&start, [1, 2]));
        }
        Ok(())
    })
}

fn failure_crosses_with_the_bytes_and_no_further(cx: &Context) -> Outcome {
    each_route(cx, |near, far| {
        let ([here, reader], [there, far_reader]) = (near.streams(), far.streams());
        let data = random::<u32>(LEN);
        let (good, mut copy) = (here.upload(&data)?, here.zeros(LEN)?);
        let mut remote = there.zeros(LEN)?;
        fail_stream(&there, "spoiled there")?;
        far.step(&there, &mut remote, 1)?;
        here.copy(&mut copy, &remote)?;
        assert_caused_by(here.synchronize(), "spoiled there");
        assert_caused_by(read(&reader, &copy), "spoiled there");

        // A failed stream's copy is skipped, which spoils the other device's bytes.
        let mut target = far_reader.zeros(LEN)?;
        here.copy(&mut target, &good)?;
        assert_caused_by(read(&far_reader, &target), "spoiled there");
        [&here, &far_reader].iter().try_for_each(|stream| stream.recover().map(drop))?;
        here.copy(&mut remote, &good)?;
        here.synchronize()?;
        assert_holds(&far_reader, &remote, &data);
        Ok(())
    })
}

fn a_refused_transfer_spoils_the_destination(cx: &Context) -> Outcome {
    each_route(cx, |near, far| {
        let ([here], [there]) = (near.streams(), far.streams());
        let data = random::<u8>(9 * MIB);
        let (source, mut copy) = (here.upload(&data)?, there.alloc(data.len())?);
        here.synchronize()?;
        let refusal = || Error::new(ErrorKind::Driver, "no such link");
        near.probe.fail(Call::CopyPeer, .., refusal());
        near.probe.fail(Call::Download, 2.., refusal());
        far.probe.fail(Call::Upload, 2.., refusal());
        let place = place_of(here.copy(&mut copy, &source));
        if [near, far].iter().all(|rig| rig.device.info().capabilities.host_memory) {
            // No call of the back end's moves these bytes.
            return Ok(here.synchronize()?);
        }
        assert_names(&assert_fails(here.synchronize(), ErrorKind::Driver), "copy", place);
        assert_mentions(&assert_fails(read(&there, &copy), ErrorKind::Driver), &["no such link"]);
        Ok(())
    })
}

fn opposite_copies_from_two_threads_never_deadlock(cx: &Context) -> Outcome {
    each_route(cx, |near, far| {
        let data = random::<u32>(LEN);
        let buffers = [near.device.stream()?.upload(&data)?, far.device.stream()?.upload(&data)?];
        in_parallel(4, |thread| {
            let stream = [near, far][thread / 2].device.stream()?;
            for _ in 0..25 {
                stream.copy(&mut buffers[thread % 2].clone(), &buffers[1 - thread % 2])?;
            }
            Ok(stream.synchronize()?)
        });
        assert_holds(&near.device.stream()?, &buffers[0], &data);
        Ok(())
    })
}

fn the_end_of_one_device_fails_the_copy_and_spares_the_other(cx: &Context) -> Outcome {
    for copier_ends in [false, true] {
        each_route(cx, |near, far| {
            let ([here], [there]) = (near.streams(), far.streams());
            let (source, mut copy) = (there.upload(&[1u32; LEN])?, here.zeros(LEN)?);
            let _gate = far.gate(&there, Hold::Host)?;
            far.set(&there, &source, 2)?;
            if copier_ends { &there } else { &here }.copy(&mut copy, &source)?;
            assert_fails(far.device.shutdown(Duration::ZERO), ErrorKind::Timeout);
            assert_fails(read(&here, &copy), ErrorKind::Shutdown);
            assert_fails(here.copy(&mut copy, &source), ErrorKind::Shutdown);
            here.recover()?;
            near.set(&here, &copy, 3)?;
            assert_holds(&here, &copy, &[3; LEN]);
            Ok(())
        })?;
    }
    Ok(())
}

fn a_stream_of_neither_device_is_refused(cx: &Context) -> Outcome {
    let [first, second, third] = [cx.open()?, cx.open()?, cx.open()?].map(|rig| rig.streams::<1>());
    let refused = third[0].copy(&mut first[0].zeros::<u32>(1)?, &second[0].zeros(1)?);
    assert_mentions(&assert_fails(refused, ErrorKind::InvalidArgument), &["another device"]);
    Ok(third[0].synchronize()?)
}

fn kin(cx: &Context) -> Outcome<(Rig, Rig)> {
    if cx.backend()?.peers().is_none() || cx.backend()?.interop().is_none() {
        return skip("the back end has no peer copies, or no events to share");
    }
    Ok((cx.open()?, cx.open()?))
}

fn peers_copy_directly_and_wait_natively(cx: &Context) -> Outcome {
    let (near, far) = kin(cx)?;
    let ([here], [there]) = (near.streams(), far.streams());
    let (source, mut copy) = (there.zeros(LEN)?, here.zeros(LEN)?);
    let gate = far.gate(&there, Hold::Device)?;
    far.set(&there, &source, 7)?;
    here.copy(&mut copy, &source)?;
    eventually("the copy is issued behind the gate", || near.probe.calls(Call::CopyPeer) == 1);
    assert_pending(&here.fence());
    gate.open();
    assert_holds(&here, &copy, &[7; LEN]);
    assert_eq!([far.probe.calls(Call::Download), near.probe.calls(Call::Upload)], [0, 0]);
    Ok(())
}

fn a_fence_that_fails_after_a_native_wait_fails_the_work_behind_it(cx: &Context) -> Outcome {
    let (near, far) = kin(cx)?;
    let ([here, reader], [there]) = (near.streams(), far.streams());
    near.warm_up(&reader)?;
    let (before, behind) = (here.zeros(LEN)?, here.zeros(LEN)?);
    let gate = far.gate(&there, Hold::Device)?;
    near.set(&here, &before, 1)?;
    let earlier = here.fence();
    there.fence().wait_async(&here)?;
    near.set(&here, &behind, 2)?;
    let (later, result) = (here.fence(), reader.download(&behind)?);
    eventually("both kernels are issued", || near.device.stats().launches == 2);
    let recovered = here.recover()?;
    assert_fails(far.device.shutdown(Duration::ZERO), ErrorKind::Timeout);
    gate.open();
    earlier.wait_sync()?;
    for outcome in [later.wait_sync(), result.wait_sync().map(drop), recovered.wait_sync()] {
        assert_fails(outcome, ErrorKind::Shutdown);
    }
    assert_holds(&here, &before, &[1; LEN]);
    Ok(())
}
