//! Sharing streams and events. The back end's handles are the driver's own.

use streamfence_core::Result;
use streamfence_core::backend::support::shareable_stream;
use streamfence_core::backend::{EventHandle, Interop, RawEvent, RawStream, StreamHandle};

use crate::device::Context;

// SAFETY: any stream or event of the context works wherever one of ours does.
unsafe impl Interop for Context {
    fn enter(&self, call: &mut dyn FnMut()) -> Result<()> {
        self.with_own_frame(call)
    }

    unsafe fn stream_handle(&self, stream: RawStream) -> Result<StreamHandle> {
        Ok(StreamHandle(stream.0))
    }

    unsafe fn event_handle(&self, event: RawEvent) -> Result<EventHandle> {
        Ok(EventHandle(event.0))
    }

    unsafe fn adopt_stream(&self, stream: StreamHandle) -> Result<RawStream> {
        shareable_stream(stream)
    }

    unsafe fn disown_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn adopt_event(&self, event: EventHandle) -> Result<RawEvent> {
        // SAFETY: the event is live. One that the driver refuses must not cost the whole device.
        self.with(|api| unsafe { crate::event::query(api, RawEvent(event.0)) })?;
        Ok(RawEvent(event.0))
    }

    unsafe fn disown_event(&self, _: RawEvent) -> Result<()> {
        Ok(())
    }
}
