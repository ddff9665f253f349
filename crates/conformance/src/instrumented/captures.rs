//! Stream capture, where the wrapped back end has it.

use std::thread::{self, ThreadId};

use streamfence_core::backend::{
    Captures, ComputeBackend, EventKind, Launch, RawCapture, RawEvent, RawGraph, RawKernel,
    RawStream, Rewritable,
};
use streamfence_core::{Error, ErrorKind, Result};

use super::forward::{require, translate};
use super::graphs::{Needs, Origin};
use super::ledger::{Checked, Entry, Ledger};
use super::{Call, Instrumented, Object};

/// A capture that has begun.
pub(super) struct Capturing {
    thread: ThreadId,
    /// The wrapped back end's event behind the earlier work, since the stream cannot be waited for.
    pub(super) behind: RawEvent,
    needs: Vec<Needs>,
}

/// Whether a capturing stream takes this call.
pub(super) fn is_capturable(call: Call) -> bool {
    use Call::*;
    matches!(call, Launch | Upload | Download | Copy | Copy2d | Fill)
}

/// A capture's inner handle and its needs, if they are live.
pub(super) fn whole(ledger: &mut Ledger, capture: RawCapture) -> Checked<(RawCapture, Vec<Needs>)> {
    let entry = ledger.get(Object::Capture, capture.0)?;
    let (inner, needs) = (RawCapture(entry.inner), entry.needs.clone());
    needs.iter().try_for_each(|needs| needs.check(ledger, true)).map(|()| (inner, needs))
}

/// A graph's inner handle and its first capture. Until the update has ended well, it counts as failed.
fn begin_update(ledger: &mut Ledger, graph: RawGraph) -> Checked<(RawGraph, u64)> {
    let entry = ledger.get(Object::Graph, graph.0)?;
    let Origin::Capture(first) = entry.origin else {
        return Err("the graph is not a sound one of a capture".into());
    };
    entry.origin = Origin::FailedUpdate;
    Ok((RawGraph(entry.inner), first))
}

/// Makes the graph a sound one again, and gives its entry.
fn end_update(ledger: &mut Ledger, graph: RawGraph, first: u64) -> Option<&mut Entry> {
    let entry = ledger.get(Object::Graph, graph.0).ok()?;
    entry.origin = Origin::Capture(first);
    Some(entry)
}

/// Destroys a capture that an injected fault keeps from the caller.
struct Unclaimed<'a>(&'a dyn Captures, Option<RawCapture>);

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        // SAFETY: nobody else has seen the capture.
        let _ = self.1.map(|capture| unsafe { self.0.destroy_capture(capture) });
    }
}

impl<B: ComputeBackend> Instrumented<B> {
    fn inner_captures(&self) -> Result<&dyn Captures> {
        let missing = || Error::new(ErrorKind::Unsupported, "the wrapped back end has no captures");
        self.inner.captures().ok_or_else(missing)
    }

    /// Notes what some queued work needs, if the stream has captured it.
    pub(super) fn note_captured(&self, stream: RawStream, needs: Needs) {
        self.ledger(|ledger| {
            let entry = ledger.get(Object::Stream, stream.0).ok();
            if let Some(capturing) = entry.and_then(|entry| entry.capturing.as_mut()) {
                capturing.needs.push(needs);
            }
        });
    }
}

// SAFETY: each method does what the wrapped back end does, or fails with nothing queued. A capture
// ends whatever fault is injected.
unsafe impl<B: ComputeBackend> Captures for Instrumented<B> {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let captures = self.inner_captures()?;
        let check = |ledger: &mut Ledger| {
            let allowed = ledger.get(Object::Stream, stream.0)?.non_blocking;
            require(allowed, "the stream is adopted or blocking")
        };
        // SAFETY: the stream is live, and nobody else has seen the event.
        self.queue(Call::BeginCapture, stream, check, |inner, ()| unsafe {
            let behind = self.inner.create_event(EventKind::Polled)?;
            (self.inner.record_event(behind, inner).and_then(|()| captures.begin_capture(inner)))
                .inspect_err(|_| _ = self.inner.destroy_event(behind))?;
            let capturing = Capturing { thread: thread::current().id(), behind, needs: Vec::new() };
            self.ledger(|ledger| {
                if let Ok(entry) = ledger.get(Object::Stream, stream.0) {
                    entry.capturing = Some(capturing);
                }
            });
            Ok(())
        })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawCapture> {
        let captures = self.inner_captures()?;
        let not_draining = self.lost();
        let ((inner, ended), fault) = self.check(Call::EndCapture, |ledger| {
            let entry = ledger.get(Object::Stream, stream.0)?;
            let ours = entry.capturing.take_if(|it| it.thread == thread::current().id());
            Ok((RawStream(entry.inner), ours.ok_or("this thread is not capturing the stream")?))
        })?;
        // SAFETY: this thread began the capture, and that was the event's last use.
        let capture = unsafe {
            let capture = captures.end_capture(inner);
            let _ = self.inner.destroy_event(ended.behind);
            capture
        };
        drop(not_draining);
        let mut unclaimed = Unclaimed(captures, capture.as_ref().ok().copied());
        self.inject(Call::EndCapture, fault)?;
        unclaimed.1 = None;
        let inner = capture?.0;
        Ok(RawCapture(self.ledger(|l| l.add(Object::Capture, inner, |e| e.needs = ended.needs))))
    }

    unsafe fn instantiate(&self, capture: RawCapture) -> Result<RawGraph> {
        let (inner, needs) = self.enter(Call::Instantiate, |ledger| whole(ledger, capture))?;
        // SAFETY: the capture and all that it needs are live.
        let graph = unsafe { self.inner_captures()?.instantiate(inner)? };
        Ok(RawGraph(self.ledger(|ledger| {
            ledger.add(Object::Graph, graph.0, |e| {
                (e.needs, e.origin) = (needs, Origin::Capture(capture.0))
            })
        })))
    }

    unsafe fn update_from(&self, graph: RawGraph, capture: RawCapture) -> Result<bool> {
        let ((from, needs), (inner, first)) = self.enter(Call::UpdateFrom, |ledger| {
            Ok((whole(ledger, capture)?, begin_update(ledger, graph)?))
        })?;
        // SAFETY: the graph is of a capture, and the new one and all that it needs are live.
        let updated = unsafe { self.inner_captures()?.update_from(inner, from)? };
        self.ledger(|ledger| {
            if let Some(entry) = end_update(ledger, graph, first).filter(|_| updated) {
                entry.needs = needs;
            }
        });
        Ok(updated)
    }

    unsafe fn rewritable(&self, capture: RawCapture, own: &[RawKernel]) -> Option<Rewritable> {
        let (inner, own) = self.ledger(|ledger| {
            let own = own.iter().map(|kernel| ledger.kernel(kernel.0).map(RawKernel).ok());
            let own: Vec<_> = own.collect::<Option<_>>()?;
            Some((whole(ledger, capture).ok()?.0, own))
        })?;
        // SAFETY: the capture is live.
        unsafe { self.inner.captures()?.rewritable(inner, &own) }
    }

    unsafe fn rewrite_launch(
        &self,
        graph: RawGraph,
        node: usize,
        launch: Launch<'_>,
    ) -> Result<()> {
        let (inner, first, launch) = self.enter(Call::RewriteLaunch, |ledger| {
            let (inner, first) = begin_update(ledger, graph)?;
            ledger.get(Object::Capture, first)?;
            let launch = translate(ledger, launch)?;
            let needs = ledger.get(Object::Graph, graph.0)?.needs.clone();
            let is_its_kernel =
                |it| matches!(it, Needs::Kernel(id) if ledger.kernel(id) == Ok(launch.kernel.0));
            require(needs.into_iter().any(is_its_kernel), "no node has that kernel")?;
            Ok((inner, first, launch))
        })?;
        // SAFETY: the graph, its first capture and the kernel are live.
        unsafe { self.inner_captures()?.rewrite_launch(inner, node, launch) }?;
        self.ledger(|ledger| _ = end_update(ledger, graph, first));
        Ok(())
    }

    unsafe fn destroy_capture(&self, capture: RawCapture) -> Result<()> {
        let captures = self.inner_captures()?;
        let remove = |l: &mut Ledger| l.remove(Object::Capture, capture.0).map(RawCapture);
        // SAFETY: the capture was live.
        self.destroy(Call::DestroyCapture, remove, |c| unsafe { captures.destroy_capture(c) })
    }
}
