//! Native streams, and the events and chains that go onto them.

use std::sync::Arc;

use super::{Driver, PinnedRange};
use crate::backend::{
    Chains, ComputeBackend, Copy2d, DevicePtr, EventKind, Launch, Pattern, RawChain, RawEvent,
    RawStream,
};
use crate::process::Visit;
use crate::{Error, ErrorKind, Result, StreamOptions};

/// A native stream. It must be empty when it is dropped.
///
/// The addresses and kernels given to it come from submitted commands. Those were checked against
/// live buffers and modules, which the pool and the module list keep until the commands are done.
pub(crate) struct NativeStream {
    driver: Arc<Driver>,
    pub(super) raw: RawStream,
}

impl NativeStream {
    pub(crate) fn new(driver: &Arc<Driver>, options: &StreamOptions) -> Result<Self> {
        let raw = driver.call(|backend| backend.create_stream(options))?;
        Ok(Self { driver: Arc::clone(driver), raw })
    }

    pub(crate) fn driver(&self) -> &Arc<Driver> {
        &self.driver
    }

    pub(crate) fn launch(&self, launch: Launch<'_>) -> Result<()> {
        // SAFETY: see the type. The submitter vouched for the kernel itself.
        self.driver.call(|backend| unsafe { backend.launch(self.raw, launch) })
    }

    pub(crate) fn upload(&self, to: DevicePtr, from: &PinnedRange) -> Result<()> {
        // SAFETY: see the type. The caller keeps the pinned range until the copy is done.
        self.driver
            .call(|backend| unsafe { backend.upload(self.raw, to, from.start(), from.len()) })
    }

    pub(crate) fn download(&self, to: &PinnedRange, from: DevicePtr) -> Result<()> {
        // SAFETY: see the type. The caller leaves the pinned range alone until the copy is done.
        self.driver
            .call(|backend| unsafe { backend.download(self.raw, to.start(), from, to.len()) })
    }

    pub(crate) fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: see the type.
        self.driver.call(|backend| unsafe { backend.copy(self.raw, to, from, bytes) })
    }

    pub(crate) fn copy_2d(&self, copy: Copy2d) -> Result<()> {
        self.driver.call(|backend| match backend.strided_copies() {
            // SAFETY: see the type.
            Some(copies) => unsafe { copies.copy_2d(self.raw, copy) },
            None => Err(Error::untraced(ErrorKind::Unsupported, "the back end copies only ranges")),
        })
    }

    pub(crate) fn fill(&self, to: DevicePtr, pattern: Pattern, bytes: usize) -> Result<()> {
        let count = bytes / pattern.width();
        // SAFETY: see the type. The width divides the element's size, and so the address.
        self.driver.call(|backend| unsafe { backend.fill(self.raw, to, pattern, count) })
    }

    pub(crate) fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both owners are alive.
        self.driver.vital(|backend| unsafe { backend.record_event(event.raw, self.raw) })
    }

    /// The event must be of the same device.
    pub(crate) fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both owners are alive.
        self.driver.vital(|backend| unsafe { backend.wait_event(self.raw, event.raw) })
    }

    /// Blocks until the device is done with the stream, however it came to be abandoned.
    pub(crate) fn quiesce(&self) {
        // The back end's own `DeviceLost` promises that nothing runs. A panic promises nothing.
        let stopped = |backend: &dyn ComputeBackend| {
            // SAFETY: the owner is alive.
            let result = unsafe { backend.synchronize_stream(self.raw) };
            Ok(result.err().is_none_or(|error| error.kind() == ErrorKind::DeviceLost))
        };
        let Some(_visit) = Visit::begin() else { return };
        if !(0..3).any(|_| self.driver.call(stopped).unwrap_or(false)) {
            self.driver.leak_everything();
        }
    }
}

impl Drop for NativeStream {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the stream is empty.
        self.driver.destroy(|backend| unsafe { backend.destroy_stream(self.raw) });
    }
}

pub(crate) struct Event {
    driver: Arc<Driver>,
    raw: RawEvent,
    pub(crate) kind: EventKind,
}

impl Event {
    pub(crate) fn new(driver: &Arc<Driver>, kind: EventKind) -> Result<Self> {
        let raw = driver.vital(|backend| backend.create_event(kind))?;
        Ok(Self { driver: Arc::clone(driver), raw, kind })
    }

    pub(crate) fn is_complete(&self) -> Result<bool> {
        // SAFETY: the owner is alive.
        self.driver.vital(|backend| unsafe { backend.query_event(self.raw) })
    }

    /// The event must be sleepable.
    pub(crate) fn sleep(&self) -> Result<()> {
        // SAFETY: the owner is alive.
        self.driver.call(|backend| unsafe { backend.synchronize_event(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        self.driver.destroy(|backend| unsafe { backend.destroy_event(self.raw) });
    }
}

/// A chain graph. It must not be in flight when it is dropped.
pub(crate) struct Chain {
    driver: Arc<Driver>,
    raw: RawChain,
}

fn chains(backend: &dyn ComputeBackend) -> Result<&dyn Chains> {
    backend.chains().ok_or_else(|| Error::new(ErrorKind::Unsupported, "the back end has no chains"))
}

impl Chain {
    pub(crate) fn new(driver: &Arc<Driver>, launches: &[Launch<'_>]) -> Result<Self> {
        // SAFETY: the launches are as for `NativeStream::launch`.
        let raw = driver.call(|backend| unsafe { chains(backend)?.create_chain(launches) })?;
        Ok(Self { driver: Arc::clone(driver), raw })
    }

    /// There must be a launch for each node.
    pub(crate) fn rewrite(&mut self, launches: &[Launch<'_>]) -> Result<()> {
        self.driver.call(|backend| {
            let chains = chains(backend)?;
            launches.iter().enumerate().try_for_each(|(node, launch)| {
                // SAFETY: the owner is alive, and the launch is as for `NativeStream::launch`.
                unsafe { chains.rewrite_node(self.raw, node, *launch) }
            })
        })
    }

    pub(crate) fn launch(&mut self, stream: &NativeStream) -> Result<()> {
        // SAFETY: both owners are alive, and every node was just written.
        self.driver.call(|backend| unsafe { chains(backend)?.launch_chain(stream.raw, self.raw) })
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and the chain is not in flight.
        self.driver.destroy(|backend| unsafe { chains(backend)?.destroy_chain(self.raw) });
    }
}
