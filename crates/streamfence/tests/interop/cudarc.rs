//! A slow kernel precedes each hand-over, in each of the ways that `cudarc` orders its work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, CudaView, CudaViewMut, LaunchConfig,
    PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use libtest_mimic::Trial;
use streamfence::ErrorKind::{InvalidArgument, Task};
use streamfence::{DeviceInfo, cudarc_0_19 as bridge};

use crate::rig::*;

pub fn trials(info: &DeviceInfo) -> impl IntoIterator<Item = Trial> {
    crate::trials![info.backend == "cuda";
        an_adopted_slice_follows_their_work_and_is_freed_after_ours,
        a_borrowed_view_is_ordered_both_ways,
        their_writes_follow_our_reads_of_a_borrowed_view,
        a_lent_buffer_is_ordered_both_ways,
        a_lent_buffers_memory_outlasts_their_reads,
        streams_pass_both_ways,
        failures_and_panics_leave_both_sides_usable,
        other_devices_and_capturing_streams_are_refused,
    ]
}

/// `cudarc`'s side. Slices belong to `home`, and their kernels run on `busy`.
struct Peer {
    home: Arc<CudaStream>,
    busy: Arc<CudaStream>,
    slow_copy: CudaFunction,
}

impl Peer {
    fn new(rig: &Rig, mode: &str) -> Outcome<Self> {
        let context = CudaContext::new(rig.device.info().index)?;
        let cubin = streamfence::backend("auto")?.compile(SOURCE, &Default::default())?;
        let slow_copy = context.load_module(Ptx::from_binary(cubin))?.load_function("slow_copy")?;
        if mode == "untracked" {
            unsafe { context.disable_event_tracking() };
        }
        let home = match mode {
            "default" => context.default_stream(),
            "per-thread" => context.per_thread_stream(),
            _ => context.new_stream()?,
        };
        let busy = if mode == "tracked" { context.new_stream()? } else { Arc::clone(&home) };
        let peer = Self { home, busy, slow_copy };
        // The first launch loads the kernel, which waits for all others.
        peer.read(&peer.late(0)?.as_view())?;
        Ok(peer)
    }

    fn slow_copy(&self, to: &mut CudaViewMut<'_, u32>, from: &CudaView<'_, u32>) -> Outcome {
        let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        let n = to.len().min(from.len()) as u32;
        unsafe { self.busy.launch_builder(&self.slow_copy).arg(to).arg(from).arg(&n).launch(one) }?;
        Ok(())
    }

    fn settled(&self, values: &[u32]) -> Outcome<CudaSlice<u32>> {
        let slice = self.home.clone_htod(values)?;
        self.home.synchronize()?;
        Ok(slice)
    }

    /// Zeros now, and counting later. The source is leaked, since dropping it would make `home` wait.
    fn late(&self, start: u32) -> Outcome<CudaSlice<u32>> {
        let (mut slice, values) = (self.settled(&[0; LEN])?, self.settled(&counting(start))?);
        self.slow_copy(&mut slice.as_view_mut(), &values.as_view())?;
        std::mem::forget(values);
        Ok(slice)
    }

    fn read(&self, view: &CudaView<'_, u32>) -> Outcome<Vec<u32>> {
        let values = self.busy.clone_dtoh(view)?;
        self.busy.synchronize()?;
        Ok(values)
    }
}

fn in_each_mode(test: impl Fn(&Rig, &Peer) -> Outcome) -> Outcome {
    let rig = Rig::new()?;
    for mode in ["tracked", "untracked", "default", "per-thread"] {
        eprint!("{mode} ");
        let peer = Peer::new(&rig, mode)?;
        test(&rig, &peer)?;
        peer.home.context().check_err()?;
    }
    Ok(())
}

fn an_adopted_slice_follows_their_work_and_is_freed_after_ours() -> Outcome {
    in_each_mode(|rig, peer| {
        let (slice, copy) = (peer.late(10)?, rig.other.zeros(LEN)?);
        let holders = Arc::strong_count(&peer.home);
        let buffer = bridge::adopt_slice(&rig.stream, slice)?;
        assert_eq!(read(&rig.other, &buffer)?, counting(10));
        rig.slow_copy(&rig.other, &copy, &buffer)?;
        drop(buffer);
        eventually("the slice is dropped", || Arc::strong_count(&peer.home) < holders);
        peer.settled(&[u32::MAX; LEN])?;
        assert_eq!(read(&rig.other, &copy)?, counting(10));
        Ok(())
    })
}

fn a_borrowed_view_is_ordered_both_ways() -> Outcome {
    in_each_mode(|rig, peer| {
        let reply = rig.other.upload(&counting(500))?;
        let mut slice = peer.late(10)?;
        let seen = unsafe {
            bridge::borrow_mut(&rig.stream, &mut slice.slice_mut(4..), |buffer| {
                let seen = rig.other.download(buffer)?;
                rig.slow_copy(&rig.other, buffer, &reply).map(|()| seen)
            })
        }?;
        let expected = [&counting(10)[..4], &counting(500)[..LEN - 4]].concat();
        assert_eq!(peer.read(&slice.as_view())?, expected);
        assert_eq!(seen.wait_sync()?, counting(10)[4..]);
        Ok(())
    })
}

fn their_writes_follow_our_reads_of_a_borrowed_view() -> Outcome {
    in_each_mode(|rig, peer| {
        let (copy, mut slice) = (rig.other.zeros(LEN)?, peer.late(10)?);
        unsafe {
            bridge::borrow(&rig.stream, &slice, |from| rig.slow_copy(&rig.other, &copy, from))
        }?;
        peer.busy.memset_zeros(&mut slice)?;
        assert_eq!(read(&rig.other, &copy)?, counting(10));
        Ok(())
    })
}

fn a_lent_buffer_is_ordered_both_ways() -> Outcome {
    in_each_mode(|rig, peer| {
        let reply = peer.settled(&counting(500))?;
        let mut buffer = rig.late(10)?;
        let seen = bridge::lend_mut(&rig.stream, &mut buffer, &peer.home, |view| {
            let seen = peer.read(&view.as_view())?;
            peer.slow_copy(view, &reply.as_view()).map(|()| seen)
        })??;
        assert_eq!((seen, read(&rig.other, &buffer)?), (counting(10), counting(500)));
        Ok(())
    })
}

fn a_lent_buffers_memory_outlasts_their_reads() -> Outcome {
    in_each_mode(|rig, peer| {
        let (mut copy, buffer) = (peer.settled(&[0; LEN])?, rig.late(10)?);
        bridge::lend(&rig.stream, &buffer, &peer.home, |slice| {
            peer.slow_copy(&mut copy.as_view_mut(), &slice.as_view())
        })??;
        rig.other.synchronize()?;
        drop(buffer);
        let scribbles: Vec<_> = (0..8).map(|_| rig.other.upload(&[u32::MAX; LEN])).collect();
        rig.other.synchronize()?;
        assert_eq!(peer.read(&copy.as_view())?, counting(10));
        drop(scribbles);
        Ok(())
    })
}

fn streams_pass_both_ways() -> Outcome {
    let rig = Rig::new()?;
    for mode in ["untracked", "default"] {
        let peer = Peer::new(&rig, mode)?;
        let guest = unsafe { bridge::adopt_stream(&rig.device, &peer.home) }?;
        let address = peer.late(10)?.leak();
        let data = unsafe { rig.device.adopt_buffer(streamfence::DevicePtr(address), LEN, || ()) }?;
        assert_eq!(read::<u32>(&guest, &data)?, counting(10));

        let buffer = rig.late(20)?;
        let shared = unsafe { bridge::share_stream(&rig.other, peer.home.context()) }?;
        let slice = unsafe { shared.upgrade_device_ptr::<u32>(buffer.address().0, LEN) };
        let values = shared.clone_dtoh(&slice);
        slice.leak();
        shared.synchronize()?;
        assert_eq!(values?, counting(20));
    }
    Ok(())
}

fn failures_and_panics_leave_both_sides_usable() -> Outcome {
    let rig = Rig::new()?;
    let peer = Peer::new(&rig, "tracked")?;
    let (mut slice, reply) = (peer.late(10)?, rig.other.upload(&counting(500))?);
    let panicked = catch_unwind(AssertUnwindSafe(|| unsafe {
        bridge::borrow_mut::<_, ()>(&rig.stream, &mut slice, |buffer| {
            rig.slow_copy(&rig.other, buffer, &reply)?;
            std::panic::resume_unwind(Box::new("on purpose"))
        })
    }));
    assert!(panicked.is_err());
    assert_eq!(peer.read(&slice.as_view())?, counting(500));

    rig.other.host_task(|| Err("never written".into()))?;
    let filled = unsafe { bridge::borrow_mut(&rig.stream, &mut slice, |to| rig.other.fill(to, 1)) };
    assert_refused(filled, Task, "never written");
    let (spoiled, fresh) = (rig.other.zeros::<u32>(LEN)?, rig.device.stream()?);
    let lent = bridge::lend(&fresh, &spoiled, &peer.home, |_| panic!("spoiled bytes were lent"));
    assert_refused(lent, Task, "never written");
    assert_eq!(peer.read(&slice.as_view())?, counting(500));
    Ok(())
}

fn other_devices_and_capturing_streams_are_refused() -> Outcome {
    let rig = Rig::new()?;
    let peer = Peer::new(&rig, "untracked")?;
    assert_refused(
        bridge::fence_behind(&streamfence::open("cpu")?, &peer.home),
        InvalidArgument,
        "not on cpu:0",
    );
    let mut slice = peer.settled(&[1; LEN])?;
    peer.home.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    peer.home.memset_zeros(&mut slice)?;
    let refused = bridge::fence_behind(&rig.device, &peer.home);
    peer.home
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
    assert_refused(refused, InvalidArgument, "capturing");
    Ok(bridge::fence_behind(&rig.device, &peer.home)?.wait_sync()?)
}
