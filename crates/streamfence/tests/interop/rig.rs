//! A server with two streams, and a kernel slow enough that a missing wait gives wrong data.

use std::thread;
use std::time::{Duration, Instant};

use streamfence::{BoxError, Buffer, Device, ErrorKind, Kernel, LaunchConfig, Pod, Result, Stream};

pub type Outcome<T = ()> = Result<T, BoxError>;

pub const LEN: usize = 24;
pub const SOURCE: &str = r#"
extern "C" __global__ void slow_copy(volatile unsigned* to, volatile unsigned* from, unsigned n) {
    long long start = clock64();
    while (clock64() - start < 60000000LL) __nanosleep(100000);
    for (unsigned i = 0; i < n; i++) to[i] = from[i];
}"#;

pub struct Rig {
    pub device: Device,
    pub stream: Stream,
    pub other: Stream,
    slow_copy: Kernel,
}

impl Rig {
    pub fn new() -> Result<Self> {
        let device = streamfence::open("auto")?;
        let slow_copy = device.compile(SOURCE)?.kernel("slow_copy")?;
        let (stream, other) = (device.stream()?, device.stream()?);
        // Pinning memory later could wait for the slow kernel.
        read(&stream, &stream.upload(&counting(0))?)?;
        Ok(Self { device, stream, other, slow_copy })
    }

    /// Waits some tens of milliseconds, and only then reads and writes.
    pub fn slow_copy(&self, stream: &Stream, to: &Buffer<u32>, from: &Buffer<u32>) -> Result<()> {
        let (config, n) = (LaunchConfig::new([1; 3], [1; 3]), to.len().min(from.len()) as u32);
        unsafe { stream.launch(&self.slow_copy, config, (to.read_write(), from, n)) }
    }

    /// A buffer that holds zeros now, and [`counting`] once the second stream has caught up.
    pub fn late(&self, start: u32) -> Result<Buffer<u32>> {
        let (buffer, values) = (self.other.zeros(LEN)?, self.other.upload(&counting(start))?);
        self.other.synchronize()?;
        self.slow_copy(&self.other, &buffer, &values).map(|()| buffer)
    }

    /// Overwrites whatever small blocks the pool has free.
    pub fn scribble(&self) -> Result<()> {
        let blocks: Result<Vec<_>> = (0..8).map(|_| self.stream.upload(&[u32::MAX; LEN])).collect();
        self.stream.synchronize().and(blocks.map(drop))
    }
}

pub fn counting(start: u32) -> Vec<u32> {
    (start..).take(LEN).collect()
}

pub fn read<T: Pod + Send>(stream: &Stream, buffer: &Buffer<T>) -> Result<Vec<T>> {
    stream.download(buffer)?.wait_sync()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected an error about {words:?}") };
    assert!(error.kind() == kind && error.message().contains(words), "not {words:?}: {error:?}");
}

#[track_caller]
pub fn eventually(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline, "expected that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
