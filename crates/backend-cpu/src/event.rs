//! Events. Unless it is shared, recording one only notes how far the stream has been filled.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex};

use streamfence_core::Result;
use streamfence_core::backend::RawEvent;

use crate::device::Device;
use crate::lock;
use crate::stream::{Operation, Stream};

/// The moment at which a stream has finished `count` operations.
#[derive(Clone)]
pub(crate) struct Point {
    pub stream: Arc<Stream>,
    pub count: u64,
}

impl Point {
    pub fn is_reached(&self) -> bool {
        self.stream.has_finished(self.count)
    }
}

#[derive(Default)]
pub(crate) struct Event {
    point: Mutex<Option<Point>>,
    /// Present if other processes can see it.
    tally: Option<Tally>,
}

/// How often an event has been recorded, and the last of those records that its stream has reached.
pub(crate) type Tally = Arc<dyn AsRef<[AtomicU64; 2]> + Send + Sync>;

impl Event {
    #[cfg(target_os = "linux")]
    pub fn shared(tally: Tally) -> Self {
        Self { point: Mutex::default(), tally: Some(tally) }
    }

    pub fn into_raw(self) -> RawEvent {
        RawEvent::from_ptr(Box::into_raw(Box::new(self)))
    }

    pub fn record(&self, stream: Arc<Stream>, device: &Arc<Device>) -> Result<()> {
        if let Some(tally) = &self.tally {
            let record = (**tally).as_ref()[0].fetch_add(1, AcqRel) + 1;
            stream.submit(Operation::Reach(Arc::clone(tally), record), device)?;
        }
        *lock(&self.point) = Some(Point { count: stream.submitted(), stream });
        Ok(())
    }

    /// What is left to wait for. As on a GPU, an event that was never recorded is complete.
    pub fn pending(&self) -> Option<Point> {
        lock(&self.point).as_ref().filter(|point| !point.is_reached()).cloned()
    }

    pub fn is_complete(&self) -> bool {
        match self.tally.as_deref().map(AsRef::as_ref) {
            Some([recorded, reached]) => recorded.load(Acquire) <= reached.load(Acquire),
            None => self.pending().is_none(),
        }
    }
}
