//! Real faults in kernels. Each leaves its process without a usable device.

use std::panic::{self, AssertUnwindSafe};

use crate::kernels::SHAPES;
use crate::support::prelude::*;

scenarios![
    every_way_to_watch_a_fence_sees_the_fault.alone(),
    a_fault_inside_a_batch_gives_no_result.alone(),
    a_failed_assertion_is_a_fault.alone(),
    dropping_everything_after_a_fault_is_quiet.alone(),
];

#[track_caller]
fn assert_lost<T>(result: Result<T>) {
    assert_fails(result, ErrorKind::DeviceLost);
}

fn every_way_to_watch_a_fence_sees_the_fault(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, dependent, held] = rig.streams();
    stream.zeros::<u32>(LEN)?;
    let earlier = stream.fence();
    earlier.wait_sync()?;

    let (gate, _never_opened) = (Gate::on_host(&stream)?, Gate::on_host(&held)?);
    rig.fault(&stream)?;
    let fence = stream.fence();
    fence.wait_async(&dependent)?;
    let called_back = watch(&fence);
    thread::scope(|scope| {
        scope.spawn(|| assert_lost(block_on(fence.clone())));
        scope.spawn(|| assert_lost(fence.wait_sync()));
        scope.spawn(|| assert_lost(dependent.synchronize()));
        scope.spawn(|| {
            eventually("polling sees an outcome", || !matches!(fence.is_complete(), Ok(false)));
            assert_lost(fence.is_complete());
        });
        assert_pending(&fence);
        gate.open();
    });
    assert_lost(receive(&called_back));
    assert_lost(held.synchronize());
    assert_lost(rig.device.health());
    assert_lost(stream.recover().and_then(|_| read(&stream, &stream.upload(&[1u32])?)));
    // What had already succeeded stays so.
    Ok(earlier.wait_sync()?)
}

fn a_fault_inside_a_batch_gives_no_result(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, reader] = rig.streams();
    let mut buffer = stream.zeros(LEN)?;
    let gate = Gate::on_host(&stream)?;
    (0..50).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    rig.fault(&stream)?;
    (0..300).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    let download = reader.download(&buffer)?;
    stream.host_task(|| panic!("a task ran after a fault"))?;
    gate.open();
    assert_lost(download.wait_sync());
    assert_lost(stream.synchronize());
    Ok(())
}

fn a_failed_assertion_is_a_fault(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], check) = (rig.streams(), cx.load(&rig.device, SHAPES)?.kernel("check")?);
    // SAFETY: the argument matches, and the kernel touches no memory.
    let launch = |value: u32| unsafe { stream.launch(&check, LaunchConfig::linear(1), (value,)) };
    launch(1)?;
    stream.synchronize()?;
    launch(2)?;
    // Nobody makes a fence, let alone waits for one.
    eventually("the device reports its fault", || rig.device.health().is_err());
    assert_lost(rig.device.health());
    Ok(())
}

fn dropping_everything_after_a_fault_is_quiet(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream, other] = rig.streams();
    let mut buffer = stream.upload(&[1; LEN])?;
    let gate = Gate::on_host(&stream)?;
    (0..300).try_for_each(|key| rig.step(&stream, &mut buffer, key))?;
    rig.fault(&stream)?;
    let (download, spare) = (stream.download(&buffer)?, other.zeros::<u8>(MIB)?);
    gate.open();
    assert_lost(stream.synchronize());

    drop((spare, other));
    let handles = AssertUnwindSafe((stream.fence(), download, buffer, stream, rig));
    let unwound = panic::catch_unwind(move || {
        let _handles = handles;
        panic!("unwinding {ON_PURPOSE}");
    });
    assert!(unwound.is_err());
    cx.settle();
    Ok(())
}
