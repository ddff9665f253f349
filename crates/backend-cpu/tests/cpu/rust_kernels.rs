//! Kernels written in Rust.

use streamfence_backend_cpu::{CpuBackend, Ptr, RustKernel};
use streamfence_core::backend::ComputeBackend;
use streamfence_core::{Config, Device, ErrorKind, LaunchConfig};

use crate::rig::{Rig, assert_says};

#[test]
fn typed_arguments_arrive_and_their_sizes_are_declared() {
    type Arguments = (f32, Ptr<f32>, Ptr<f32>, [u8; 3], u64);
    let saxpy = RustKernel::new("saxpy", |block, (a, x, y, tag, n): Arguments| {
        assert_eq!(tag, [1, 2, 3]);
        let mine = block.linear(n as usize);
        // SAFETY: both buffers have n elements, and blocks take different ones.
        let (x, y) = unsafe { (x.slice(mine.clone()), y.slice_mut(mine)) };
        y.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
    });
    let rig = Rig::new();
    let module = rig.backend.load_object(Box::new(saxpy)).unwrap();
    let info = rig.find(module, "saxpy").unwrap();
    assert_eq!(info.parameters, Some(vec![4, 8, 8, 3, 8]));
    assert_says(&rig.find(module, "daxpy").unwrap_err(), &["`daxpy`", "has `saxpy`"]);

    let x: Vec<_> = (0..2000).map(|i| i as f32).collect();
    let y = rig.buffer(&[1f32; 2000]);
    let args = args![2f32, rig.buffer(&x), y, [1u8, 2, 3], 1001u64];
    rig.run(info.handle, LaunchConfig::linear(2000), args).unwrap();
    let expected = x.iter().map(|&x| if x < 1001.0 { 2.0 * x + 1.0 } else { 1.0 });
    assert!(rig.read::<f32>(y, 2000).into_iter().eq(expected));
}

#[test]
fn each_block_has_its_place_its_threads_and_fresh_shared_memory() {
    let rig = Rig::new();
    let kernel = rig.rust(RustKernel::new("k", |block, (out,): (Ptr<u32>,)| {
        let ([x, y, z], [width, height, _]) = (block.index(), block.config().grid);
        let number = (z * height + y) * width + x;
        for (slot, [x, y, z]) in block.threads().enumerate() {
            block.shared::<u32>()[slot] += number * 24 + (z * 3 + y) * 2 + x;
        }
        let start = number as usize * 24;
        // SAFETY: the buffer has 24 elements for each block.
        unsafe { out.slice_mut(start..start + 24) }.copy_from_slice(block.shared());
    }));
    let out = rig.zeros::<u32>(105 * 24);
    let config = LaunchConfig::new([7, 5, 3], [2, 3, 4]).shared_bytes(24 * 4 + 3);
    rig.run(kernel, config, args![out]).unwrap();
    assert!(rig.read::<u32>(out, 105 * 24).into_iter().eq(0..105 * 24));
}

#[test]
fn an_object_of_another_type_is_refused() {
    let error = Rig::new().backend.load_object(Box::new("kernel")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_says(&error, &["RustKernel"]);
}

#[test]
fn a_device_checks_the_arguments_and_reports_a_panic() {
    let device = Device::new(CpuBackend::new(), Config::default()).unwrap();
    let kernel = RustKernel::new("picky", |_, (n,): (u32,)| assert!(n < 3, "{n} is too many"));
    let (kernel, stream) = (kernel.load(&device).unwrap(), device.stream().unwrap());
    let config = LaunchConfig::linear(1000);
    // SAFETY: the kernel touches no memory.
    unsafe {
        let wrong = stream.launch(&kernel, config, (1u64,));
        assert_eq!(wrong.unwrap_err().kind(), ErrorKind::InvalidArgument);
        stream.launch(&kernel, config, (1u32,)).unwrap();
        stream.synchronize().unwrap();
        stream.launch(&kernel, config, (7u32,)).unwrap();
    }
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
    assert_says(&error, &["`picky`", "7 is too many"]);
}
