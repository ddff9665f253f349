//! Copies and fences between two real devices, which the conformance suite's one back end cannot
//! give. Run them with `--ignored` on a GPU, or over the HIP stand-in.

use std::time::Duration;

use streamfence::{Device, ErrorKind, Fence, Result};

fn bounce(near: &Device, far: &Device) -> Result<()> {
    let (here, there) = (near.stream()?, far.stream()?);
    let data: Vec<u32> = (0..5_000_001).collect();
    let (signal, gate) = Fence::manual();
    let (mut remote, mut back) = (there.zeros(data.len())?, here.zeros(data.len())?);
    gate.wait_async(&here)?;
    let source = here.upload_vec(data.clone())?;
    for (out, home) in [(&here, &there), (&there, &here)] {
        out.copy(&mut remote, &source)?;
        there.fill(&mut remote.slice(..1)?, 7)?;
        home.copy(&mut back, &remote)?;
    }
    here.fence().wait_async(&there)?;
    let done = there.fence();
    assert!(!done.is_complete()?);
    signal.complete();
    done.wait_sync()?;
    let result = here.download(&back)?.wait_sync()?;
    assert!(result[0] == 7 && result[1..] == data[1..]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn data_goes_to_the_cpu_and_back() -> Result<()> {
    let gpu = streamfence::open("auto")?;
    assert_ne!(gpu.info().backend, "cpu", "there is no GPU");
    bounce(&gpu, &streamfence::open("cpu")?)
}

#[test]
#[ignore = "needs two GPUs of one vendor"]
fn data_goes_to_a_peer_and_back() -> Result<()> {
    let backend = streamfence::open("auto")?.info().backend.clone();
    bounce(
        &streamfence::open(&format!("{backend}:0"))?,
        &streamfence::open(&format!("{backend}:1"))?,
    )
}

fn refuses_memory_of(importer: &str, exporter: &str) -> Result<()> {
    let export = streamfence::open(exporter)?.stream()?.alloc_shared::<u8>(1)?.export()?;
    let import =
        |spec| streamfence::open(spec)?.import_buffer::<u8>(export.handle(), Duration::MAX);
    let error = import(importer).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.message().contains("another device"), "{error}");
    import(exporter).map(drop)
}

#[test]
#[ignore = "needs a GPU"]
fn the_cpu_cannot_import_a_gpus_memory() -> Result<()> {
    refuses_memory_of("cpu", "auto")
}

#[test]
#[ignore = "needs two GPUs of one vendor"]
fn a_peer_cannot_import_a_gpus_memory() -> Result<()> {
    let backend = streamfence::open("auto")?.info().backend.clone();
    refuses_memory_of(&format!("{backend}:1"), &format!("{backend}:0"))
}
