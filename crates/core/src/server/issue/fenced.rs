//! Batching launches that each have a fence behind them, through chains with an event in each link.

use std::sync::Arc;

use super::job::Job;
use crate::Result;
use crate::backend::{Launch, OwnedLaunch};
use crate::driver::Chain;
use crate::server::flight::Flight;
use crate::server::plan::FENCED_LENGTH;

/// Enough to fill a flight. A chain is free again only when nothing holds any of its events.
const MAX_CHAINS: usize = 8;
/// Lone launches that earn a chain.
const PRICE: usize = 4 * FENCED_LENGTH;

#[derive(Default)]
pub(super) struct FencedChains {
    chains: Vec<Chain>,
    credit: usize,
    is_unsupported: bool,
}

impl FencedChains {
    /// Returns whether a chain was free for `run`, which has the chains' length.
    pub(super) fn launch(&mut self, run: &[Launch<'_>], flight: &mut Flight) -> Result<bool> {
        let is_free =
            |chain: &Chain| chain.events.iter().all(|event| Arc::strong_count(event) == 1);
        let Some(index) = self.chains.iter().position(is_free) else { return Ok(false) };
        self.credit = PRICE.min(self.credit + FENCED_LENGTH);
        let mut chain = self.chains.swap_remove(index);
        let launched =
            chain.rewrite(run).and_then(|()| flight.enqueue(1, |stream| chain.launch(stream)));
        match launched {
            Ok(()) => {
                flight.end_submissions_at(&chain.events);
                self.chains.push(chain);
            }
            Err(_) => flight.keep(chain),
        }
        launched.map(|()| true)
    }

    /// Has a helper build another chain, once enough launches have gone alone for want of one.
    pub(super) fn build(
        &mut self,
        run: &[Launch<'_>],
        flight: &mut Flight,
    ) -> Option<Job<Option<Chain>>> {
        self.credit += 1;
        if self.is_unsupported || self.credit < PRICE || self.chains.len() == MAX_CHAINS {
            return None;
        }
        self.credit = 0;
        let (run, stream): (Vec<_>, _) =
            (run.iter().copied().map(OwnedLaunch::from).collect(), Arc::clone(flight.stream()));
        Some(Job::beside(flight, move || {
            Chain::with_events(&stream, &OwnedLaunch::borrow_all(&run))
        }))
    }

    pub(super) fn add(&mut self, built: Option<Chain>) {
        self.is_unsupported = built.is_none();
        self.chains.extend(built);
    }

    pub(super) fn take_chains(&mut self) -> Vec<Chain> {
        std::mem::take(&mut self.chains)
    }
}
