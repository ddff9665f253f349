//! Events.

use std::ffi::c_uint;

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
use streamfence_core::backend::support::written;
use streamfence_core::backend::{EventKind, RawEvent};

use crate::api::Api;
use crate::status::{NOT_READY, Status};

pub(crate) fn create(api: &Api, kind: EventKind) -> Result<RawEvent, Status> {
    // Timing makes every record dearer, and so does the interrupt that wakes a sleeper.
    let flags = match kind {
        EventKind::Polled => CU_EVENT_DISABLE_TIMING as c_uint,
        _ => CU_EVENT_DISABLE_TIMING as c_uint | CU_EVENT_BLOCKING_SYNC as c_uint,
    };
    // SAFETY: the driver writes a handle.
    let event = unsafe { written(|event| api.cuEventCreate(event, flags)) }?;
    Ok(RawEvent::from_ptr(event))
}

/// # Safety
///
/// The event must be live.
#[inline]
pub(crate) unsafe fn query(api: &Api, event: RawEvent) -> Result<bool, Status> {
    // SAFETY: the caller's promise.
    match unsafe { api.cuEventQuery(event.as_ptr()) } {
        Err(Status { code: NOT_READY, .. }) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
