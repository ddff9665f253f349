//! Devices and streams describe themselves truly.

use std::collections::HashSet;

use streamfence_core::backend::ComputeBackend;
use streamfence_core::{StreamFlags, StreamOptions};

use crate::support::prelude::*;

scenarios![
    the_device_describes_itself,
    options_can_be_read_back,
    every_priority_and_flag_runs_work,
    a_priority_out_of_range_is_refused,
    handles_know_their_device,
    streams_come_and_go_without_piling_up,
];

fn the_device_describes_itself(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (info, backend) = (rig.device.info(), cx.backend()?);
    assert!(!info.backend.is_empty() && info.backend == info.backend.to_lowercase(), "{info:?}");
    assert!(!info.name.is_empty() && !info.architecture.is_empty(), "{info:?}");
    assert!(info.processors > 0 && info.priorities.contains(&0), "{info:?}");
    assert!(
        info.limits.block.iter().all(|&axis| axis <= info.limits.threads_per_block),
        "{info:?}"
    );
    assert_eq!(info.spec(), backend.info().spec());
    assert_eq!(info.capabilities.batching, backend.chains().is_some());
    assert_eq!(info.capabilities.timing, backend.timing().is_some());
    let available = rig.device.available_memory()?;
    assert!((1..=info.total_memory).contains(&available), "{available} bytes are free on {info:?}");
    Ok(rig.device.health()?)
}

fn options_can_be_read_back(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let plain = device.stream()?;
    assert_eq!((plain.priority(), plain.flags()), (0, StreamFlags::NON_BLOCKING));

    let (priority, label) = (*device.info().priorities.start(), "décodage \"1\"\n\0");
    let options = StreamOptions::default().priority(priority).label(label).flags(StreamFlags::NONE);
    let stream = device.stream_with(options)?;
    for handle in [&stream, &stream.no_wait()] {
        assert_eq!(handle.priority(), priority);
        assert_eq!(handle.label(), label);
        assert_eq!(handle.flags(), StreamFlags::NONE);
    }
    let data = random::<u32>(LEN);
    assert_holds(&stream, &stream.upload(&data)?, &data);
    Ok(())
}

fn every_priority_and_flag_runs_work(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    for priority in rig.device.info().priorities.clone().take(64) {
        for flags in [StreamFlags::NONE, StreamFlags::NON_BLOCKING] {
            let options = StreamOptions::default().priority(priority).flags(flags);
            let (stream, data) = (rig.device.stream_with(options)?, random(LEN));
            let mut buffer = stream.upload(&data)?;
            rig.step(&stream, &mut buffer, 1)?;
            assert_holds(&stream, &buffer, &stepped(&data, [1]));
        }
    }
    Ok(())
}

fn a_priority_out_of_range_is_refused(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let (first, last) = device.info().priorities.clone().into_inner();
    for priority in [first.checked_sub(1), last.checked_add(1)].into_iter().flatten() {
        let stream = device.stream_with(StreamOptions::default().priority(priority));
        assert_mentions(&assert_fails(stream, ErrorKind::InvalidArgument), &["priorit"]);
    }
    Ok(())
}

#[allow(clippy::mutable_key_type, reason = "a device hashes by its server's identity")]
fn handles_know_their_device(cx: &Context) -> Outcome {
    let (one, other) = (cx.open()?.device, cx.open()?.device);
    let stream = one.stream()?;
    let buffer = stream.alloc::<u8>(2)?;
    let kernel = cx.load(&one, crate::kernels::STEPS)?.kernel("set")?;
    assert_eq!(kernel.name(), "set");
    for device in [stream.device(), buffer.device(), buffer.slice(1..)?.device(), kernel.device()] {
        assert!(*device == one && *device != other);
    }
    assert_eq!(HashSet::from([one.clone(), one, other]).len(), 2);
    Ok(())
}

fn streams_come_and_go_without_piling_up(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([last], data) = (rig.streams(), random(LEN));
    let mut buffer = last.upload(&data)?;
    for key in 0..300 {
        rig.step(&rig.device.stream()?, &mut buffer, key)?;
    }
    assert_holds(&last, &buffer, &stepped(&data, 0..300));
    eventually("dropped streams are destroyed", || rig.probe.live(Object::Stream) <= 32);
    Ok(())
}
