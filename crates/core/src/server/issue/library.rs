//! Running the closure of a native call, and capturing what it queues.

use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use smallvec::SmallVec;

use super::call_key::CallKey;
use crate::backend::{DevicePtr, RawStream, StreamHandle};
use crate::driver::{Capture, NativeStream};
use crate::server::Lane;
use crate::server::flight::Confirmation;
use crate::util::helpers::Foreign;
use crate::{Error, ErrorKind, Fence, Result};

pub(crate) type Closure = Foreign<Box<dyn Fn(&mut NativeCall<'_>) -> Result<()> + Send + Sync>>;

/// What a stream's native calls keep between them: at most one value of each type.
pub(super) type States = Vec<Box<dyn Any + Send>>;

/// What the closure of [`Stream::native`](crate::Stream::native) works with.
pub struct NativeCall<'a> {
    stream: Option<StreamHandle>,
    buffers: &'a [DevicePtr],
    states: &'a mut States,
    /// The stream, while it is being captured.
    capturing: Option<&'a NativeStream>,
    has_restarted_capture: bool,
    /// Set for work that can still fail once it is queued.
    pub(crate) confirmation: Option<Confirmation>,
    pub(crate) queue: Option<Queue>,
}

/// Where a collective puts its work.
pub(crate) struct Queue {
    pub(crate) lane: Arc<Lane>,
    pub(crate) stream: RawStream,
    /// Resolves when the stream's earlier work is done.
    pub(crate) reached: Fence,
}

impl<'a> NativeCall<'a> {
    /// The stream to queue the work on. There is none on the CPU, where the closure does the work.
    pub fn stream(&self) -> Option<StreamHandle> {
        self.stream
    }

    /// The addresses of the declared buffers, in their order.
    pub fn buffers(&self) -> &'a [DevicePtr] {
        self.buffers
    }

    /// The stream's one value of type `S`, such as a cuBLAS handle, which `make` makes at first use.
    /// It is dropped with the context current, after the stream's last work. `make` never runs
    /// within a capture.
    pub fn state<S: Any + Send, E>(
        &mut self,
        make: impl FnOnce() -> Result<S, E>,
    ) -> Result<&mut S, E> {
        if !self.states.iter().any(|state| state.is::<S>()) {
            // A library's set-up allocates and waits, which no capture survives.
            self.has_restarted_capture |= self.capturing.is_some();
            let state = match self.capturing {
                Some(stream) => stream.outside_capture(make),
                None => make(),
            };
            self.states.push(Box::new(state?));
        }
        Ok(self.states.iter_mut().find_map(|state| state.downcast_mut()).expect("just made"))
    }
}

impl fmt::Debug for NativeCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NativeCall({:?} on {:?})", self.buffers, self.stream)
    }
}

/// A closure, and the addresses that it is given.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) closure: Arc<Closure>,
    pub(crate) buffers: SmallVec<[DevicePtr; 8]>,
    pub(crate) key: Option<Arc<CallKey>>,
}

impl Call {
    /// Its destructor counts as a part of the call, which saves waking another helper.
    pub(crate) fn finish(self) -> Result<()> {
        catch(|| {
            drop(Arc::into_inner(self.closure).and_then(|mut closure| closure.take()));
            Ok(())
        })
    }
}

fn catch(user_code: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(user_code))
        .unwrap_or_else(|panic| Err(Error::panicked(ErrorKind::Task, "the closure", panic)))
}

/// What a job has on the call thread, where the context is current and the stream is its alone.
pub(crate) struct Library<'a> {
    pub(crate) stream: &'a NativeStream,
    handle: Option<StreamHandle>,
    states: &'a mut States,
    is_capturing: bool,
    has_restarted_capture: bool,
}

impl<'a> Library<'a> {
    pub(super) fn new(lane: &Lane, stream: &'a NativeStream, states: &'a mut States) -> Self {
        Self {
            stream,
            handle: lane.handle,
            states,
            is_capturing: false,
            has_restarted_capture: false,
        }
    }

    /// Gives a confirmation if the work can still fail. Only a collective has a `queue`.
    pub(crate) fn call(
        &mut self,
        call: &Call,
        queue: Option<Queue>,
    ) -> Result<Option<Confirmation>> {
        let mut native = NativeCall {
            stream: self.handle,
            buffers: &call.buffers,
            states: self.states,
            capturing: self.is_capturing.then_some(self.stream),
            has_restarted_capture: false,
            confirmation: None,
            queue,
        };
        let outcome = catch(|| call.closure.get().map_or(Ok(()), |closure| closure(&mut native)));
        self.has_restarted_capture |= native.has_restarted_capture;
        outcome.map(|()| native.confirmation)
    }

    /// Captures what `queue` queues. After an error, nothing of that has run or will.
    pub(crate) fn capture(&mut self, queue: impl Fn(&mut Self) -> Result<()>) -> Result<Capture> {
        for _ in 0..2 {
            self.stream.begin_capture()?;
            (self.is_capturing, self.has_restarted_capture) = (true, false);
            let (queued, capture) = (queue(self), self.stream.end_capture());
            self.is_capturing = false;
            // Making a state loses the start of the capture. Next time, the state is there.
            if queued.is_err() || !self.has_restarted_capture {
                return queued.and(capture);
            }
        }
        Err(Error::untraced(ErrorKind::Unsupported, "the closure keeps trying to make a state"))
    }
}
