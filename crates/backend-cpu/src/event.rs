//! Events. Recording one queues nothing: it notes how far the stream has been filled.

use std::sync::{Arc, Mutex};

use crate::lock;
use crate::stream::Stream;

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
pub(crate) struct Event(Mutex<Option<Point>>);

impl Event {
    pub fn record(&self, stream: Arc<Stream>) {
        *lock(&self.0) = Some(Point { count: stream.submitted(), stream });
    }

    /// What is left to wait for. As on a GPU, an event that was never recorded is complete.
    pub fn pending(&self) -> Option<Point> {
        lock(&self.0).as_ref().filter(|point| !point.is_reached()).cloned()
    }
}
