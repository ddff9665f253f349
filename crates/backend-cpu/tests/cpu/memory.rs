//! Allocation, copies and fills.

use streamfence_core::ErrorKind;
use streamfence_core::backend::{ALIGNMENT, ComputeBackend, DevicePtr, Pattern};

use crate::rig::{Rig, assert_says};

#[test]
fn memory_is_counted_before_it_is_touched_and_too_much_is_refused() {
    let backend = Rig::new().backend;
    let total = backend.info().total_memory;
    let error = backend.allocate(total.max(1 << 40) + 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_says(&error, &[&total.to_string()]);

    let most = total / 8 * 5;
    let memory = backend.allocate(most).unwrap();
    assert_eq!(memory.0 as usize % ALIGNMENT, 0);
    assert!((1..=total - most).contains(&backend.available_memory().unwrap()));
    assert_eq!(backend.allocate(most).unwrap_err().kind(), ErrorKind::OutOfMemory);
    // SAFETY: nothing uses it.
    unsafe { backend.free(memory, most) }.unwrap();
    backend.allocate(most).unwrap();
}

#[test]
fn a_5_gib_buffer_is_exact_on_both_sides_of_32_bits() {
    let rig = Rig::new();
    let buffer = rig.zeros::<u8>(5 << 30);
    for (edge, marker) in [(1u64 << 31, 7), (1 << 32, 9)] {
        let at = DevicePtr(buffer + edge - 1);
        // SAFETY: both bytes are within the buffer.
        unsafe { rig.backend.fill(rig.stream, at, Pattern::U8(marker), 2) }.unwrap();
        rig.finish(rig.stream).unwrap();
        assert_eq!(rig.read::<u8>(at.0 - 1, 4), [0, marker, marker, 0]);
    }
}

#[test]
fn transfers_that_threads_share_write_their_range_and_nothing_else() {
    let rig = Rig::new();
    let (backend, stream, len) = (&rig.backend, rig.stream, (9 << 20) + 12);
    let (a, b) = (DevicePtr(rig.zeros::<u8>(len)), DevicePtr(rig.zeros::<u8>(len + 8)));
    let (source, result) =
        (backend.allocate_pinned(len).unwrap(), backend.allocate_pinned(len + 8).unwrap());
    let mut expected: Vec<u8> = (0..len).map(|i| (i % 251) as u8).collect();
    // SAFETY: every range lies within its allocation.
    unsafe {
        source.as_ptr().copy_from(expected.as_ptr(), len);
        backend.upload(stream, a, source, len).unwrap();
        backend.fill(stream, DevicePtr(a.0 + 2), Pattern::U16(0x0102), 3).unwrap();
        backend.fill(stream, DevicePtr(a.0 + 12), Pattern::U32(0x0304_0506), 600_001).unwrap();
        backend.copy(stream, DevicePtr(b.0 + 3), a, len).unwrap();
        backend.download(stream, result, b, len + 8).unwrap();
    }
    rig.finish(stream).unwrap();
    expected[2..8].copy_from_slice(&0x0102u16.to_ne_bytes().repeat(3));
    expected[12..][..2_400_004].copy_from_slice(&0x0304_0506u32.to_ne_bytes().repeat(600_001));
    let got = rig.read::<u8>(DevicePtr::from_ptr(result.as_ptr()).0, len + 8);
    assert!(got == [&[0; 3], &expected[..], &[0; 5]].concat());
}
