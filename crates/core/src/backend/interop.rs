//! The capability of sharing streams and events with other users of the driver.

use super::{EventHandle, RawEvent, RawStream, StreamHandle};
use crate::Result;

/// Translates between the back end's handles and the driver's own.
///
/// Without it, no stream or event can be shared, and a native call runs like a host task.
///
/// # Safety
///
/// As for [`ComputeBackend`](super::ComputeBackend). An adopted object works wherever one that the
/// back end made does. Callers pass the driver's live handles for this device, and disown each
/// adopted object once, in place of destroying it.
#[expect(clippy::missing_safety_doc, reason = "stated once, above")]
pub unsafe trait Interop: Send + Sync {
    /// Calls `call` once, with the device's context current. It does not unwind.
    fn enter(&self, call: &mut dyn FnMut()) -> Result<()>;

    /// The driver's name for a stream.
    unsafe fn stream_handle(&self, stream: RawStream) -> Result<StreamHandle>;

    /// The driver's name for an event, for others to query and to make their streams wait for.
    unsafe fn event_handle(&self, event: RawEvent) -> Result<EventHandle>;

    /// Starts using a stream that someone else owns.
    unsafe fn adopt_stream(&self, stream: StreamHandle) -> Result<RawStream>;

    /// Forgets an adopted stream, which may still hold work.
    unsafe fn disown_stream(&self, stream: RawStream) -> Result<()>;

    /// Starts using a recorded event that someone else owns. It is only queried and waited for, and
    /// may be of another device whose back end has the same name.
    unsafe fn adopt_event(&self, event: EventHandle) -> Result<RawEvent>;

    /// Forgets an adopted event.
    unsafe fn disown_event(&self, event: RawEvent) -> Result<()>;
}
