//! Which runtime is used, and with what turned on.

use super::*;

fn offers(choice: &str, rocm: &str, expected: [bool; 4]) {
    with(&[("STREAMFENCE_HIP_ENABLE", choice), ("HIP_STAND_IN_ROCM", rocm)], || {
        let hip = HipBackend::new(0).unwrap();
        let (batches, listed) =
            (hip.chains().is_some(), devices().unwrap()[0].capabilities.batching);
        let others =
            [hip.graphs().is_some(), hip.transfer_kernels().is_some(), hip.captures().is_some()];
        assert_eq!([batches, others[0], others[1], others[2]], expected);
        assert_eq!([listed, hip.info().capabilities.batching], [batches; 2]);
    });
}

#[test]
fn nothing_that_needs_hardware_to_clear_it_is_on_by_default() {
    offers("", "6.3", [false; 4]);
}

#[test]
fn batching_does_not_bring_captures() {
    offers("batching", "6.3", [true, true, true, false]);
}

#[test]
fn rocm_6_3_has_captures() {
    offers("captures", "6.3", [true; 4]);
}

#[test]
fn rocm_6_4_has_none_since_it_would_drop_a_partial_block() {
    offers("captures", "6.4", [true, true, true, false]);
}

#[test]
fn rocm_7_has_none_since_it_would_keep_a_partial_blocks_old_size() {
    offers("captures", "7.2", [true, true, true, false]);
}

#[test]
fn a_misspelt_optimisation_is_an_error() {
    with(&[("STREAMFENCE_HIP_ENABLE", "batching,capture")], || {
        let error = HipBackend::new(0).unwrap_err();
        assert!(error.message().contains("STREAMFENCE_HIP_ENABLE has `capture`"), "{error}");
    });
}

#[test]
fn a_runtime_that_is_loaded_already_is_used_with_its_neighbours() {
    with(&[("STREAMFENCE_HIP_ENABLE", "")], || unsafe {
        let bundle = TempDir::new_in(stand_in().parent().unwrap()).unwrap();
        let runtime = bundle.path().join("libamdhip64.so");
        std::fs::copy(stand_in(), &runtime).unwrap();
        for name in ["libhiprtc.so", "libamd_comgr.so"] {
            std::os::unix::fs::symlink(&runtime, bundle.path().join(name)).unwrap();
        }
        let theirs = Library::open("a framework's HIP", [runtime], "").unwrap();
        let wait: extern "C" fn(RawStream) -> u32 =
            theirs.function("hipStreamSynchronize").unwrap();
        let hip = HipBackend::new(0).unwrap();
        assert_eq!(wait(hip.create_stream(&Default::default()).unwrap()), 0);
        hip.compile("", &Default::default()).unwrap();
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libhip_stand_in.so"), "ROCM_PATH's libraries were loaded too");
    });
}

#[test]
fn the_legacy_stream_is_adopted_as_the_null_one() {
    with(&[("STREAMFENCE_HIP_ENABLE", "")], || unsafe {
        let hip = HipBackend::new(0).unwrap();
        assert_eq!(hip.interop().unwrap().adopt_stream(StreamHandle(1)).unwrap(), RawStream(0));
    });
}
