//! Events, with HIP's lock.

use std::ffi::c_uint;
use std::sync::Mutex;

use cubecl_hip_sys::*;
use streamfence_core::backend::{EventKind, RawEvent};

use crate::runtime::{Backend, Code, INVALID_VALUE, Result, Table, call, require};
use crate::stream::{STREAMS, Stream};

static EVENTS: Table<Event> = Table::new();

pub struct Event {
    backend: Backend,
    raw: RawEvent,
    kind: EventKind,
    /// Every call on the event holds this lock throughout.
    recorded: Mutex<bool>,
}

impl Event {
    pub fn new(backend: Backend, kind: EventKind) -> Result<Self> {
        Ok(Self { backend, raw: backend.create_event(kind)?, kind, recorded: Mutex::new(false) })
    }

    pub fn record(&self, stream: &Stream) -> Result {
        let mut recorded = self.recorded.lock().unwrap();
        // SAFETY: both are live.
        unsafe { self.backend.record_event(self.raw, stream.raw) }?;
        *recorded = true;
        Ok(())
    }

    pub fn is_complete(&self) -> Result<bool> {
        let recorded = self.recorded.lock().unwrap();
        // SAFETY: the event is live and recorded.
        Ok(!*recorded || unsafe { self.backend.query_event(self.raw) }?)
    }

    fn synchronize(&self) -> Result {
        let recorded = self.recorded.lock().unwrap();
        // SAFETY: the event is live and recorded, and only a sleepable one is slept on.
        unsafe {
            if *recorded && self.kind == EventKind::Sleepable {
                self.backend.synchronize_event(self.raw)?;
            }
            while *recorded && !self.backend.query_event(self.raw)? {
                std::thread::yield_now();
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this was the event's only owner.
        let _ = unsafe { self.backend.destroy_event(self.raw) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipEventCreateWithFlags(out: &mut usize, flags: c_uint) -> hipError_t {
    call(|backend| {
        require(flags & !(hipEventBlockingSync | hipEventDisableTiming) == 0, INVALID_VALUE)?;
        let sleeps = flags == hipEventBlockingSync;
        let kind = if sleeps { EventKind::Sleepable } else { EventKind::Polled };
        *out = EVENTS.insert(Event::new(backend, kind)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventRecord(event: usize, stream: usize) -> hipError_t {
    call(|_| EVENTS.get(event)?.record(&*STREAMS.get(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventQuery(event: usize) -> hipError_t {
    call(|_| require(EVENTS.get(event)?.is_complete()?, Code(hipError_t_hipErrorNotReady)))
}

#[unsafe(no_mangle)]
extern "C" fn hipEventSynchronize(event: usize) -> hipError_t {
    call(|_| EVENTS.get(event)?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn hipStreamWaitEvent(stream: usize, event: usize, flags: c_uint) -> hipError_t {
    call(|backend| {
        require(flags == 0, INVALID_VALUE)?;
        let (stream, event) = (STREAMS.get(stream)?, EVENTS.get(event)?);
        let recorded = event.recorded.lock().unwrap();
        if *recorded {
            // SAFETY: both are live, and the event is recorded.
            unsafe { backend.wait_event(stream.raw, event.raw) }?;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipEventDestroy(event: usize) -> hipError_t {
    call(|_| EVENTS.remove(event).map(drop))
}
