//! cubecl's `Bytes`, ids and profiles.

use std::mem::MaybeUninit;
use std::task::{Context, Poll, Waker};
use std::thread;

use cubecl_common::bytes::{
    AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes,
};
use cubecl_common::device::DeviceId;
use cubecl_common::profile::{ProfileDuration, ProfileTicks, TimingMethod};
use cubecl_environment::stream::StreamId;
use libtest_mimic::Trial;
use streamfence::ErrorKind::InvalidArgument;
use streamfence::bytemuck::cast_slice;
use streamfence::{Fence, Timer, cubecl_0_11 as bridge};

use crate::rig::*;

pub fn trials() -> impl IntoIterator<Item = Trial> {
    crate::trials![true;
        bytes_go_up_and_come_back_pinned,
        pinned_bytes_go_up_with_no_staging,
        shared_and_partial_pinned_bytes_stay_readable,
        unreadable_and_wrongly_sized_bytes_are_errors,
        stream_ids_share_a_bounded_number_of_streams,
        device_ids_lead_back_to_their_devices,
        a_profile_has_the_devices_time_or_no_measurement,
    ]
}

fn bytes_go_up_and_come_back_pinned() -> Outcome {
    let rig = Rig::new()?;
    let buffer = bridge::upload(&rig.stream, Bytes::from_elems(counting(5)))?;
    assert_eq!(read(&rig.other, &buffer.cast::<u32>()?)?, counting(5));

    let mut bytes = bridge::download(&rig.stream, &rig.late(9)?)?.wait_sync()?;
    assert_eq!(bytes.property(), AllocationProperty::Pinned);
    assert_eq!(cast_slice::<_, u32>(&bytes.clone()), counting(9));
    assert_ne!(rig.device.memory().pinned_in_use, 0);
    // Growing moves them to the heap.
    bytes.extend_from_byte_slice(&33u32.to_ne_bytes());
    assert_eq!(cast_slice::<_, u32>(&bytes), (9..=33).collect::<Vec<_>>());
    eventually("the pinned memory is free", || rig.device.memory().pinned_in_use == 0);

    let empty = bridge::upload(&rig.stream, bridge::pinned_bytes(&rig.device, 0)?)?;
    assert_eq!(bridge::download(&rig.stream, &empty)?.wait_sync()?.len(), 0);
    Ok(())
}

fn pinned_bytes_go_up_with_no_staging() -> Outcome {
    let rig = Rig::new()?;
    let mut bytes = bridge::pinned_bytes(&rig.device, 4 * LEN)?;
    bytes.copy_from_slice(cast_slice(&counting(7)));
    let (gate, held) = Fence::manual();
    held.wait_async(&rig.stream)?;
    // This queue has too little room to stage them.
    let device = streamfence::open_with("auto", streamfence::Config::default().queue_bytes(4096))?;
    let small = device.stream()?.no_wait();
    held.wait_async(&small)?;
    bridge::upload(&small, bridge::pinned_bytes(&device, 8192)?)?;
    let staged = bridge::upload(&small, Bytes::from_elems(vec![0u8; 8192]));
    assert_refused(staged, streamfence::ErrorKind::QueueFull, "queue_bytes");

    let buffer = bridge::upload(&rig.stream, bytes)?;
    gate.complete();
    assert_eq!(read(&rig.stream, &buffer.cast::<u32>()?)?, counting(7));
    eventually("the pinned memory is free", || rig.device.memory().pinned_in_use == 0);
    Ok(())
}

fn shared_and_partial_pinned_bytes_stay_readable() -> Outcome {
    let (rig, other) = (Rig::new()?, Rig::new()?);
    let download = || bridge::download(&rig.stream, &rig.stream.upload(&counting(1))?)?.wait_sync();
    let shared = download()?.shared();
    let front = shared.view(0, 8).expect("shared bytes have views");
    for (stream, bytes) in
        [(&rig.stream, shared.clone()), (&rig.stream, front), (&other.stream, download()?)]
    {
        let words = bytes.len() / 4;
        let buffer = bridge::upload(stream, bytes)?.cast::<u32>()?;
        assert_eq!(read(stream, &buffer)?, counting(1)[..words]);
    }
    assert_eq!(cast_slice::<_, u32>(&shared), counting(1));
    Ok(())
}

fn unreadable_and_wrongly_sized_bytes_are_errors() -> Outcome {
    struct Gone;
    impl AllocationController for Gone {
        fn alloc_align(&self) -> usize {
            1
        }
        fn property(&self) -> AllocationProperty {
            AllocationProperty::File
        }
        fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
            Err(AccessError::Read("the file is gone".into()))
        }
        unsafe fn memory_mut(
            &mut self,
            _: AccessPolicy,
        ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
            Err(AccessError::WouldCopy)
        }
    }
    let rig = Rig::new()?;
    let gone = unsafe { Bytes::from_controller(Box::new(Gone), 8) };
    assert_refused(bridge::upload(&rig.stream, gone), InvalidArgument, "the file is gone");
    let mut word = rig.stream.zeros::<u32>(1)?;
    for bytes in [Bytes::from_elems(vec![0u8; 5]), bridge::pinned_bytes(&rig.device, 5)?] {
        assert_refused(bridge::write(&rig.stream, &mut word, bytes), InvalidArgument, "has 5");
    }
    Ok(rig.stream.synchronize()?)
}

fn stream_ids_share_a_bounded_number_of_streams() -> Outcome {
    let device = streamfence::open("auto")?;
    let streams = bridge::Streams::new(&device, 4)?;
    let (gate, held) = Fence::manual();
    held.wait_async(streams.get(StreamId { value: 3 })?)?;
    for (value, is_held) in [(3, true), (2, false), (4, false), (u64::MAX, true)] {
        assert_eq!(!streams.get(StreamId { value })?.fence().is_complete()?, is_held, "{value}");
    }
    gate.complete();
    assert_refused(bridge::Streams::new(&device, 0), InvalidArgument, "not 0");
    Ok(())
}

fn device_ids_lead_back_to_their_devices() -> Outcome {
    for mut info in streamfence::devices() {
        assert_eq!(bridge::device_spec(&info.backend, bridge::device_id(&info)?)?, info.spec());
        info.index = 1 << 16;
        assert_refused(bridge::device_id(&info), InvalidArgument, "16 bits");
    }
    assert_eq!(bridge::device_spec("cuda", DeviceId::new(0, 3))?, "cuda:3");
    assert_refused(bridge::device_spec("cuda", DeviceId::new(2, 0)), InvalidArgument, "type=2");
    Ok(())
}

fn resolve(profile: ProfileDuration) -> Option<ProfileTicks> {
    let mut future = profile.into_future();
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(ticks) => return ticks,
            Poll::Pending => thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
}

fn a_profile_has_the_devices_time_or_no_measurement() -> Outcome {
    let rig = Rig::new()?;
    let start = rig.other.timed_fence()?;
    rig.late(0)?;
    let end = rig.other.timed_fence()?;
    let profile = bridge::profile_duration(end.since(&start)?);
    assert_eq!(profile.timing_method(), TimingMethod::Device);
    let time = end.since(&start)?.wait_sync()?;
    assert_eq!(resolve(profile).map(|ticks| ticks.duration()), Some(time));

    let timer = Timer::start(&rig.stream)?;
    rig.stream.host_task(|| Err("no result".into()))?;
    assert!(resolve(bridge::profile_duration(timer.stop(&rig.stream)?)).is_none());
    Ok(())
}
