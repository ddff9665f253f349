//! Sharing streams and events, forwarded where the wrapped back end can.

use streamfence_core::backend::{
    ComputeBackend, EventHandle, Interop, RawEvent, RawStream, StreamHandle,
};
use streamfence_core::{Error, ErrorKind, Result};

use super::ledger::Ledger;
use super::{Call, Instrumented, Object};

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_interop(&self) -> Result<&dyn Interop> {
        let missing = || Error::new(ErrorKind::Unsupported, "the wrapped back end shares nothing");
        self.inner.interop().ok_or_else(missing)
    }
}

// SAFETY: each method does what the wrapped back end does, or fails before it.
unsafe impl<B: ComputeBackend> Interop for Instrumented<B> {
    fn enter(&self, call: &mut dyn FnMut()) -> Result<()> {
        Self::enter(self, Call::Enter, |_| Ok(()))?;
        self.inner_interop()?.enter(call)
    }

    unsafe fn stream_handle(&self, stream: RawStream) -> Result<StreamHandle> {
        let inner =
            Self::enter(self, Call::StreamHandle, |l| Ok(l.get(Object::Stream, stream.0)?.inner))?;
        // SAFETY: the stream is live.
        unsafe { self.inner_interop()?.stream_handle(RawStream(inner)) }
    }

    unsafe fn event_handle(&self, event: RawEvent) -> Result<EventHandle> {
        let inner = Self::enter(self, Call::EventHandle, |l| Ok(l.recorded_event(event.0)?.inner))?;
        // SAFETY: the event is live.
        unsafe { self.inner_interop()?.event_handle(RawEvent(inner)) }
    }

    unsafe fn adopt_stream(&self, stream: StreamHandle) -> Result<RawStream> {
        Self::enter(self, Call::AdoptStream, |_| Ok(()))?;
        // SAFETY: passed on from our caller.
        let inner = unsafe { self.inner_interop()?.adopt_stream(stream) }?;
        Ok(RawStream(self.ledger(|l| l.add(Object::Stream, inner.0, |entry| entry.adopted = true))))
    }

    unsafe fn disown_stream(&self, stream: RawStream) -> Result<()> {
        let remove = |l: &mut Ledger| l.disown(Object::Stream, stream.0).map(RawStream);
        // SAFETY: the stream was adopted.
        self.destroy(Call::DisownStream, remove, |s| unsafe {
            self.inner_interop()?.disown_stream(s)
        })
    }

    unsafe fn adopt_event(&self, event: EventHandle) -> Result<RawEvent> {
        Self::enter(self, Call::AdoptEvent, |_| Ok(()))?;
        // SAFETY: passed on from our caller.
        let inner = unsafe { self.inner_interop()?.adopt_event(event) }?;
        Ok(RawEvent(self.ledger(|ledger| {
            ledger
                .add(Object::Event, inner.0, |entry| (entry.adopted, entry.recorded) = (true, true))
        })))
    }

    unsafe fn disown_event(&self, event: RawEvent) -> Result<()> {
        let remove = |l: &mut Ledger| l.disown(Object::Event, event.0).map(RawEvent);
        // SAFETY: the event was adopted.
        self.destroy(Call::DisownEvent, remove, |e| unsafe {
            self.inner_interop()?.disown_event(e)
        })
    }
}
