//! A second server stands for the other framework, so only the hand-over orders the two.

use std::mem::offset_of;
use std::ptr::{self, NonNull};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;
use streamfence::ErrorKind::{InvalidArgument, Task, Unsupported};
use streamfence::dlpack::sys::*;
use streamfence::dlpack::{self, DataType, Tensor};
use streamfence::{Buffer, DeviceInfo, Fence, Result};

use crate::rig::*;

pub fn trials(info: &DeviceInfo) -> impl Iterator<Item = Trial> {
    let everywhere = crate::trials![true;
        the_structures_have_the_headers_layout,
        a_hand_over_follows_work_on_any_stream_in_both_directions,
        a_writable_export_follows_reads_too,
        views_keep_their_shape_strides_and_type,
        an_import_honours_the_byte_offset_and_missing_strides,
        an_imports_deleter_runs_once_our_work_is_done,
        an_export_holds_its_memory_until_a_deleter_on_any_thread,
        read_only_tensors_say_so_and_refuse_the_legacy_form,
        tensors_that_cannot_be_represented_are_refused_and_deleted,
        views_and_exports_that_are_wrong_name_the_cause,
        spoiled_bytes_are_not_exported,
    ];
    let with_streams = crate::trials![info.capabilities.interop;
        an_export_waits_for_the_issue_and_not_for_the_work,
        memory_outlasts_kernels_that_are_queued_when_the_deleter_runs,
    ];
    everywhere.into_iter().chain(with_streams)
}

fn words(buffer: &Buffer<u32>) -> Result<Tensor> {
    Tensor::new(buffer, DataType::U32, &[buffer.len()])
}

fn pass(tensor: &Tensor, from: &Rig, to: &Rig, is_legacy: bool) -> Result<Tensor> {
    let consumer = dlpack::stream_argument(&to.stream)?;
    unsafe {
        match is_legacy {
            true => {
                Tensor::import_legacy(&to.stream, tensor.export_legacy(&from.stream, consumer)?)
            }
            false => Tensor::import(&to.stream, tensor.export(&from.stream, consumer)?),
        }
    }
}

fn delete(managed: NonNull<DLManagedTensorVersioned>) {
    unsafe { managed.as_ref().deleter.expect("an export has a deleter")(managed.as_ptr()) }
}

/// A producer's row of words, changed by `edit`. The receiver hears of its deleter.
fn foreign(
    memory: &Buffer<u32>,
    edit: impl FnOnce(&mut DLManagedTensorVersioned),
) -> Result<(NonNull<DLManagedTensorVersioned>, mpsc::Receiver<()>)> {
    type Held = (Buffer<u32>, Vec<i64>, mpsc::Sender<()>);
    unsafe extern "C" fn deleter(managed: *mut DLManagedTensorVersioned) {
        let held = unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx.cast::<Held>()) };
        let _ = held.2.send(());
    }
    let (mut shape, (sender, deleted)) = (vec![memory.len() as i64], mpsc::channel());
    let mut managed = Box::new(DLManagedTensorVersioned {
        version: DLPackVersion { major: 1, minor: 99 },
        dl_tensor: DLTensor {
            data: memory.address().as_ptr(),
            device: dlpack::device(memory.device())?,
            ndim: 1,
            dtype: DataType::U32,
            shape: shape.as_mut_ptr(),
            strides: ptr::null_mut(),
            byte_offset: 0,
        },
        manager_ctx: Box::<Held>::into_raw(Box::new((memory.clone(), shape, sender))).cast(),
        deleter: Some(deleter),
        flags: 0,
    });
    edit(&mut managed);
    Ok((Box::leak(managed).into(), deleted))
}

fn axes(values: &[i64]) -> *mut i64 {
    values.to_vec().leak().as_mut_ptr()
}

fn settled(rig: &Rig) -> Result<Buffer<u32>> {
    let buffer = rig.stream.upload(&counting(0))?;
    rig.stream.synchronize().map(|()| buffer)
}

fn the_structures_have_the_headers_layout() -> Outcome {
    assert_eq!((size_of::<DLTensor>(), offset_of!(DLTensor, dtype)), (48, 20));
    assert_eq!((size_of::<DLManagedTensor>(), offset_of!(DLManagedTensor, deleter)), (64, 56));
    type Versioned = DLManagedTensorVersioned;
    assert_eq!((offset_of!(Versioned, deleter), offset_of!(Versioned, dl_tensor)), (16, 32));
    Ok(())
}

fn a_hand_over_follows_work_on_any_stream_in_both_directions() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    for is_legacy in [false, true] {
        let reply = two.stream.upload(&counting(500))?;
        let there = pass(&words(&one.late(100)?)?, &one, &two, is_legacy)?;
        assert_eq!(read(&two.other, &there.buffer::<u32>()?)?, counting(100));
        two.slow_copy(&two.other, &there.buffer()?, &reply)?;
        let back = pass(&there, &two, &one, is_legacy)?;
        assert_eq!(read(&one.other, &back.buffer::<u32>()?)?, counting(500));
    }
    eventually("all memory is free", || one.device.memory().in_use == 0);
    Ok(())
}

fn a_writable_export_follows_reads_too() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    let (data, copy) = (settled(&one)?, one.other.zeros(LEN)?);
    one.slow_copy(&one.other, &copy, &data)?;
    two.other.fill(&mut pass(&words(&data)?, &one, &two, false)?.buffer()?, 9u32)?;
    two.other.synchronize()?;
    assert_eq!(read(&one.other, &copy)?, counting(0));
    assert_eq!(read(&one.other, &data)?, [9; LEN]);
    Ok(())
}

fn views_keep_their_shape_strides_and_type() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    let data = settled(&one)?;
    let pair_of_halves = DataType { lanes: 2, ..DataType::F16 };
    // The shape, strides and offset; then the words that are covered, and the first one's place.
    let cases: [(&[usize], &[isize], _, _, _, _); 7] = [
        (&[4, 6], &[6, 1], 0, 0..24, 0, true),
        (&[6, 4], &[1, 6], 0, 0..24, 0, false),
        (&[2, 2], &[12, 3], 5, 5..21, 0, false),
        (&[9, 3], &[0, 1], 2, 2..5, 0, false),
        (&[3, 2], &[-4, 1], 10, 2..12, 8, false),
        (&[], &[], 7, 7..8, 0, true),
        (&[3, 0], &[1, 1], 0, 0..0, 0, true),
    ];
    for (shape, strides, offset, covered, first, is_contiguous) in cases {
        let view = Tensor::strided(&data, pair_of_halves, shape, strides, offset)?;
        let seen = pass(&view, &one, &two, false)?;
        assert_eq!((seen.shape(), seen.strides(), seen.offset()), (shape, strides, first));
        assert_eq!((seen.data_type(), seen.is_contiguous()), (pair_of_halves, is_contiguous));
        assert_eq!(read(&two.other, &seen.buffer::<u32>()?)?, counting(0)[covered]);
    }
    Ok(())
}

fn an_import_honours_the_byte_offset_and_missing_strides() -> Outcome {
    let (ours, theirs) = (Rig::new()?, Rig::new()?);
    let (managed, _) = foreign(&settled(&theirs)?, |managed| {
        let view = &mut managed.dl_tensor;
        (view.ndim, view.shape, view.byte_offset) = (2, axes(&[2, 5]), 12);
    })?;
    let tensor = unsafe { Tensor::import(&ours.stream, managed) }?;
    assert_eq!(tensor.strides(), [5, 1]);
    assert_eq!(read(&ours.stream, &tensor.buffer::<u32>()?)?, counting(0)[3..13]);
    assert_refused(tensor.buffer::<u64>(), InvalidArgument, "aligned to 8");
    Ok(())
}

fn an_imports_deleter_runs_once_our_work_is_done() -> Outcome {
    let (ours, theirs) = (Rig::new()?, Rig::new()?);
    let (managed, deleted) = foreign(&settled(&theirs)?, |_| ())?;
    let (gate, held) = Fence::manual();
    held.wait_async(&ours.other)?;
    let tensor = unsafe { Tensor::import(&ours.stream, managed) }?;
    let values = ours.other.download(&tensor.buffer::<u32>()?)?;
    drop(tensor);
    assert!(deleted.recv_timeout(Duration::from_millis(20)).is_err(), "deleted under our work");
    gate.complete();
    deleted.recv_timeout(Duration::from_secs(20))?;
    assert_eq!(values.wait_sync()?, counting(0));
    Ok(())
}

fn an_export_holds_its_memory_until_a_deleter_on_any_thread() -> Outcome {
    let (rig, consumer) = (Rig::new()?, Rig::new()?);
    for stream in [Some(-1), dlpack::stream_argument(&consumer.stream)?] {
        let managed = unsafe { words(&settled(&rig)?)?.export(&rig.stream, stream) }?;
        rig.stream.synchronize()?;
        assert_ne!(rig.device.memory().in_use, 0);
        let address = managed.expose_provenance();
        thread::spawn(move || delete(NonNull::with_exposed_provenance(address))).join().unwrap();
        eventually("the memory is free", || rig.device.memory().in_use == 0);
    }
    Ok(())
}

fn read_only_tensors_say_so_and_refuse_the_legacy_form() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    let tensor = words(&one.late(3)?)?;
    let seen = pass(&tensor.clone().into_read_only(), &one, &two, false)?;
    assert_eq!(read(&two.other, &seen.buffer::<u32>()?)?, counting(3));
    assert!(seen.is_read_only() && !pass(&tensor, &one, &two, false)?.is_read_only());
    assert_refused(pass(&seen, &two, &one, true), Unsupported, "read-only");
    Ok(())
}

fn tensors_that_cannot_be_represented_are_refused_and_deleted() -> Outcome {
    const FP4: DataType = DataType { code: 17, bits: 4, lanes: 1 };
    let rig = Rig::new()?;
    let memory = settled(&rig)?;
    type Edit = fn(&mut DLManagedTensorVersioned);
    let cases: [(Edit, _, _); 12] = [
        (|m| m.version.major = 2, Unsupported, "DLPack 2.99"),
        (|m| m.dl_tensor.device.device_type = 8, InvalidArgument, "device_type: 8"),
        (|m| m.dl_tensor.dtype = FP4, Unsupported, "whole bytes"),
        (|m| m.dl_tensor.dtype.lanes = 0, Unsupported, "0 bits"),
        (
            |m| (m.dl_tensor.dtype, m.flags) = (DataType { lanes: 2, ..FP4 }, FLAG_SUBBYTE_PADDED),
            Unsupported,
            "padded",
        ),
        (|m| m.dl_tensor.ndim = -1, InvalidArgument, "-1 axes"),
        (|m| m.dl_tensor.shape = ptr::null_mut(), InvalidArgument, "shape is at 0x0"),
        (|m| m.dl_tensor.shape = axes(&[-2]), InvalidArgument, "shape [-2]"),
        (|m| m.dl_tensor.strides = axes(&[i64::MIN]), InvalidArgument, "overflow"),
        (|m| m.dl_tensor.shape = axes(&[i64::MAX]), InvalidArgument, "not a range of memory"),
        (|m| m.dl_tensor.data = ptr::null_mut(), InvalidArgument, "not a range of memory"),
        (|m| m.dl_tensor.byte_offset = u64::MAX, InvalidArgument, "not a range of memory"),
    ];
    for (edit, kind, words) in cases {
        let (managed, deleted) = foreign(&memory, edit)?;
        assert_refused(unsafe { Tensor::import(&rig.stream, managed) }, kind, words);
        deleted.recv_timeout(Duration::from_secs(20))?;
    }
    Ok(rig.stream.synchronize()?)
}

fn views_and_exports_that_are_wrong_name_the_cause() -> Outcome {
    let (rig, other) = (Rig::new()?, Rig::new()?);
    let data = settled(&rig)?;
    let view = |shape, strides| Tensor::strided(&data, DataType::U32, shape, strides, 1);
    assert_refused(view(&[LEN], &[1]), InvalidArgument, "elements 1..25");
    assert_refused(view(&[3], &[-1]), InvalidArgument, "elements -1..2");
    assert_refused(view(&[2, 2], &[1]), InvalidArgument, "a stride for each axis");
    assert_refused(Tensor::new(&data, DataType::F64, &[LEN]), InvalidArgument, "holds 12");
    let (tensor, recording) = (words(&data)?, rig.device.record()?);
    let export = |stream, consumer| unsafe { tensor.export(stream, Some(consumer)) };
    assert_refused(export(&rig.stream, -7), InvalidArgument, "no stream -7");
    assert_refused(export(&other.stream, -1), InvalidArgument, "another device");
    assert_refused(export(&recording.stream(), -1), InvalidArgument, "recording");
    Ok(rig.stream.synchronize()?)
}

fn spoiled_bytes_are_not_exported() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    one.other.host_task(|| Err("never written".into()))?;
    assert_refused(pass(&words(&one.other.zeros(LEN)?)?, &one, &two, false), Task, "never written");
    Ok(two.stream.synchronize()?)
}

fn an_export_waits_for_the_issue_and_not_for_the_work() -> Outcome {
    let (one, two) = (Rig::new()?, Rig::new()?);
    // A hand-over that waited would never see the work unfinished. A busy host sometimes does not.
    for _ in 0..20 {
        pass(&words(&one.late(0)?)?, &one, &two, false)?;
        if !one.other.fence().is_complete()? {
            return Ok(());
        }
    }
    Err("every hand-over waited for the kernel".into())
}

fn memory_outlasts_kernels_that_are_queued_when_the_deleter_runs() -> Outcome {
    let (ours, theirs) = (Rig::new()?, Rig::new()?);
    let (consumer, copy) = (dlpack::stream_argument(&theirs.stream)?, theirs.stream.zeros(LEN)?);
    let managed = unsafe { words(&settled(&ours)?)?.export(&ours.stream, consumer) }?;
    let address = streamfence::DevicePtr::from_ptr(unsafe { managed.as_ref() }.dl_tensor.data);
    let view = unsafe { theirs.device.adopt_buffer(address, LEN, || ()) }?;
    theirs.slow_copy(&theirs.stream, &copy, &view)?;
    theirs.stream.handle()?;
    delete(managed);
    ours.scribble()?;
    assert_eq!(read(&theirs.stream, &copy)?, counting(0));
    eventually("the memory is free", || ours.device.memory().in_use == 0);
    Ok(())
}
