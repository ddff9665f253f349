//! Calls of other libraries, and declarations of work that others have queued.

use std::sync::Arc;

use super::{Action, Effect, Operands, Outcome, Part, Performer};
use crate::Result;
use crate::server::Server;
use crate::server::flight::Confirmation;
use crate::server::issue::{Call, CallKey, Closure, Job, Queue};
use crate::server::stats::BatchEnd;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Plain,
    /// It may be captured. The number stands for the closure's type.
    Batched(u64),
    /// An operation of this communicator. It queues its work through the back end, on the CPU too.
    Collective(u64),
}

pub(crate) struct NativeWork {
    /// None once the call thread has it.
    closure: Option<Arc<Closure>>,
    manner: Manner,
    pub(super) key: Option<Arc<CallKey>>,
    running: Running,
}

impl NativeWork {
    pub(crate) fn new(closure: Arc<Closure>, manner: Manner) -> Self {
        Self { closure: Some(closure), manner, key: None, running: Running::default() }
    }

    pub(crate) fn with_key(mut self, key: Option<CallKey>) -> Self {
        self.key = key.map(Arc::new);
        self
    }

    pub(super) fn is_batched(&self) -> bool {
        matches!(self.manner, Manner::Batched(_))
    }

    pub(super) fn kind(&self) -> u64 {
        if let Manner::Batched(kind) = self.manner { kind } else { u64::MAX }
    }

    pub(crate) fn take_call(&mut self, operands: &Operands) -> Option<Call> {
        let (closure, key) = (self.closure.take()?, self.key.clone());
        Some(Call { closure, buffers: operands.addresses().collect(), key })
    }
}

/// A keyed closure is mostly dropped without having run. It has no destructor, so that needs no helper.
impl Drop for NativeWork {
    fn drop(&mut self) {
        if self.key.is_some() {
            drop(self.closure.take().and_then(Arc::into_inner).and_then(|mut it| it.take()));
        }
    }
}

impl Action for NativeWork {
    fn effect(&self) -> Effect {
        Effect::Involved
    }

    fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome> {
        let communicator = if let Manner::Collective(id) = self.manner { Some(id) } else { None };
        let mut running = std::mem::take(&mut self.running);
        let outcome = running.advance(on, communicator, || self.take_call(operands));
        self.running = running;
        outcome
    }

    fn part(&mut self, server: &Server, _: &Operands) -> Part {
        match self.manner {
            Manner::Batched(_) if server.info.capabilities.interop => Part::Call,
            Manner::Batched(_) | Manner::Plain | Manner::Collective(_) => {
                Part::Apart(BatchEnd::NativeCall)
            }
        }
    }
}

/// One call that goes alone, while it is on the call thread.
#[derive(Default)]
pub(super) struct Running(Option<Job<Option<Confirmation>>>);

impl Running {
    pub(super) fn has_begun(&self) -> bool {
        self.0.is_some()
    }

    /// Starts the call, or sees whether it has returned.
    pub(super) fn advance(
        &mut self,
        on: &mut Performer<'_>,
        communicator: Option<u64>,
        call: impl FnOnce() -> Option<Call>,
    ) -> Result<Outcome> {
        let Some(job) = &self.0 else { return self.start(on, communicator, call) };
        let outcome = match job.poll(on.flight) {
            Ok(outcome) => outcome,
            Err(held) => return Ok(held),
        };
        self.0 = None;
        // It may have queued work even if it failed.
        on.flight.count_foreign_work();
        match outcome {
            Err(error) => on.fail(error)?,
            Ok(Some(confirm)) if on.failure.is_none() => {
                on.flight.await_confirmation(confirm, communicator, on.site);
            }
            // It may keep watch over work that is on the stream all the same.
            Ok(Some(confirm)) => on.flight.keep(confirm),
            Ok(None) => {}
        }
        Ok(Outcome::Done)
    }

    fn start(
        &mut self,
        on: &mut Performer<'_>,
        communicator: Option<u64>,
        call: impl FnOnce() -> Option<Call>,
    ) -> Result<Outcome> {
        if on.failure.is_some() {
            return Ok(Outcome::Done);
        }
        on.flight.checkpoint()?;
        let is_held = match communicator {
            Some(id) => on.flight.is_unconfirmed_beyond(id),
            // With no stream to queue on, the closure does the work itself.
            None => on.flight.lane().handle.is_none() && !on.flight.is_empty(),
        };
        if is_held {
            return Ok(Outcome::Held(None));
        }
        let Some(call) = call() else { return Ok(Outcome::Done) };
        if call.key.is_none() {
            on.flight.lane().calls.expect_more();
        }
        on.flight.before_work();
        on.flight.checkpoint()?;
        let queue = communicator.map(|_| Queue {
            lane: Arc::clone(on.flight.lane()),
            stream: on.flight.stream().raw,
            reached: on.flight.fence_at_end(),
        });
        self.0 = Some(Job::on_stream(on.flight, move |library| {
            let outcome = library.call(&call, queue);
            call.finish().and(outcome)
        })?);
        Ok(Outcome::Advanced)
    }
}

/// Stands for work that others have queued on the native stream.
pub(crate) struct Declaration;

impl Action for Declaration {
    fn effect(&self) -> Effect {
        Effect::Involved
    }

    fn perform(&mut self, on: &mut Performer<'_>, _: &Operands) -> Result<Outcome> {
        // That work runs even if the stream has failed, so it gets its event regardless.
        on.flight.count_foreign_work();
        Ok(Outcome::Done)
    }

    fn part(&mut self, _: &Server, _: &Operands) -> Part {
        Part::Empty
    }
}
