//! The test's side of an instrumented back end.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use streamfence_core::{Error, Fence};

use super::ledger::Ledger;
use super::{Call, Object};

/// Watches and disturbs one [`Instrumented`](super::Instrumented) back end, and outlives it.
#[derive(Clone)]
pub struct Probe(Arc<(Mutex<State>, Condvar)>);

#[derive(Default)]
pub(super) struct State {
    pub(super) ledger: Ledger,
    pub(super) violations: Vec<String>,
    calls: BTreeMap<Call, u64>,
    plans: Vec<Plan>,
    dropped: bool,
}

#[derive(Clone)]
pub(super) enum Fault {
    Error(Error),
    Panic,
    /// The call goes ahead once the fence has resolved.
    Stall(Fence),
    PanicAfter(Fence),
}

struct Plan {
    call: Call,
    /// How many such calls had been made when this was planned.
    start: u64,
    occurrences: (Bound<u64>, Bound<u64>),
    fault: Fault,
}

impl State {
    /// Counts a call, and says what is planned for it.
    pub(super) fn enter(&mut self, call: Call) -> Option<Fault> {
        let count = self.calls.entry(call).or_default();
        let number = *count;
        *count += 1;
        (self.plans.iter())
            .find(|plan| plan.call == call && plan.occurrences.contains(&(number - plan.start)))
            .map(|plan| plan.fault.clone())
    }
}

impl Probe {
    /// Makes a method return `error`. Occurrences count from now: `0..1` is the next call, and `..`
    /// is every one.
    ///
    /// The call has no effect, except that one which destroys an object still does so. An error of
    /// kind `DeviceLost` first aborts the communicators and waits for all queued work. From then on
    /// every call gives it.
    pub fn fail(&self, call: Call, occurrences: impl RangeBounds<u64>, error: Error) {
        self.plan(call, occurrences, Fault::Error(error));
    }

    /// Makes a method panic. Occurrences and effects are as for [`fail`](Self::fail).
    pub fn panic(&self, call: Call, occurrences: impl RangeBounds<u64>) {
        self.plan(call, occurrences, Fault::Panic);
    }

    /// How often a method has been called, failures included.
    pub fn calls(&self, call: Call) -> u64 {
        self.lock().calls.get(&call).copied().unwrap_or(0)
    }

    /// How many objects of a kind exist now.
    pub fn live(&self, kind: Object) -> usize {
        self.lock().ledger.count(kind).live
    }

    /// The most objects of a kind that have existed at once.
    pub fn peak(&self, kind: Object) -> usize {
        self.lock().ledger.count(kind).peak
    }

    /// The bytes in live allocations of [`Object::Memory`], [`Object::Pinned`] or [`Object::Shared`];
    /// 0 for other kinds.
    pub fn live_bytes(&self, kind: Object) -> usize {
        self.lock().ledger.bytes(kind)
    }

    /// Each breach of the back-end interface so far, such as a second destroy or a dead handle.
    pub fn violations(&self) -> Vec<String> {
        self.lock().violations.clone()
    }

    /// Waits for the back end to be dropped, which ends a device's teardown. False on a time-out.
    #[must_use]
    pub fn wait_until_dropped(&self, timeout: Duration) -> bool {
        let waited = self.0.1.wait_timeout_while(self.lock(), timeout, |state| !state.dropped);
        waited.unwrap_or_else(PoisonError::into_inner).0.dropped
    }

    pub(crate) fn stall_next(&self, call: Call, until: Fence) {
        self.plan(call, 0..1, Fault::Stall(until));
    }

    pub(crate) fn panic_next_after(&self, call: Call, until: Fence) {
        self.plan(call, 0..1, Fault::PanicAfter(until));
    }

    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn report_dropped(&self) {
        self.lock().dropped = true;
        self.0.1.notify_all();
    }

    fn plan(&self, call: Call, occurrences: impl RangeBounds<u64>, fault: Fault) {
        let occurrences = (occurrences.start_bound().cloned(), occurrences.end_bound().cloned());
        let mut state = self.lock();
        let start = state.calls.get(&call).copied().unwrap_or(0);
        state.plans.push(Plan { call, start, occurrences, fault });
    }
}

impl fmt::Debug for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.lock();
        let live = Object::ALL.iter().map(|&kind| (kind, state.ledger.count(kind).live));
        f.debug_struct("Probe")
            .field("calls", &state.calls)
            .field("live", &live.filter(|&(_, live)| live > 0).collect::<BTreeMap<_, _>>())
            .field("violations", &state.violations)
            .field("dropped", &state.dropped)
            .finish()
    }
}
