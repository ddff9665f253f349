//! The scenarios, in one file for each contract or part of the API.
//!
//! Besides its own assertions, each must end with its devices torn down, every native object
//! destroyed once, no dead handle used, and no panic on any thread.

mod adoption;
mod algorithms;
mod allocating;
mod batched_calls;
mod batching;
mod bounds;
mod buffers;
#[cfg(unix)]
mod cache_folder;
mod caching;
mod cancelling;
mod closures;
mod clusters;
mod collectives;
mod compiling;
mod cooperative;
mod crossing;
mod debugging;
mod deferred_freeing;
mod device_faults;
mod dialect;
mod driver_faults;
mod exits;
mod failure;
mod fences;
#[cfg(unix)]
mod forks;
mod futures;
mod graph_changes;
mod graphs;
#[cfg(unix)]
mod idling;
mod includes;
mod independence;
mod indirect;
mod keyed_calls;
mod late_failures;
mod launches;
mod lifetime;
mod logging;
mod marks;
mod memory;
mod mixed_batches;
mod modules;
mod native_calls;
mod order;
mod overlap;
mod pinned;
mod priorities;
#[cfg(target_os = "linux")]
mod processes;
mod ranks;
mod raw_captures;
mod reordering;
#[cfg(target_os = "linux")]
mod shared_events;
#[cfg(target_os = "linux")]
mod sharing;
#[cfg(target_os = "linux")]
mod shortages;
mod staging;
mod streams;
mod strided;
mod thread_streams;
mod timing;
mod traces;
mod transfer_kernels;
mod transfers;
mod turns;
mod unordered;
mod waiting;

use crate::harness::{Errand, Scenario};

pub(crate) fn all() -> impl Iterator<Item = &'static Scenario> {
    // The basic groups come first, since their failures explain the others'.
    [
        streams::SCENARIOS,
        transfers::SCENARIOS,
        launches::SCENARIOS,
        compiling::SCENARIOS,
        modules::SCENARIOS,
        includes::SCENARIOS,
        caching::SCENARIOS,
        #[cfg(unix)]
        cache_folder::SCENARIOS,
        algorithms::SCENARIOS,
        dialect::SCENARIOS,
        order::SCENARIOS,
        fences::SCENARIOS,
        futures::SCENARIOS,
        buffers::SCENARIOS,
        transfer_kernels::SCENARIOS,
        raw_captures::SCENARIOS,
        batching::SCENARIOS,
        mixed_batches::SCENARIOS,
        reordering::SCENARIOS,
        overlap::SCENARIOS,
        turns::SCENARIOS,
        waiting::SCENARIOS,
        independence::SCENARIOS,
        priorities::SCENARIOS,
        closures::SCENARIOS,
        #[cfg(target_os = "linux")]
        shortages::SCENARIOS,
        failure::SCENARIOS,
        marks::SCENARIOS,
        cancelling::SCENARIOS,
        indirect::SCENARIOS,
        unordered::SCENARIOS,
        bounds::SCENARIOS,
        memory::SCENARIOS,
        allocating::SCENARIOS,
        pinned::SCENARIOS,
        staging::SCENARIOS,
        strided::SCENARIOS,
        graphs::SCENARIOS,
        graph_changes::SCENARIOS,
        clusters::SCENARIOS,
        cooperative::SCENARIOS,
        native_calls::SCENARIOS,
        batched_calls::SCENARIOS,
        keyed_calls::SCENARIOS,
        adoption::SCENARIOS,
        crossing::SCENARIOS,
        #[cfg(target_os = "linux")]
        sharing::SCENARIOS,
        #[cfg(target_os = "linux")]
        processes::SCENARIOS,
        #[cfg(target_os = "linux")]
        shared_events::SCENARIOS,
        thread_streams::SCENARIOS,
        collectives::SCENARIOS,
        late_failures::SCENARIOS,
        ranks::SCENARIOS,
        lifetime::SCENARIOS,
        deferred_freeing::SCENARIOS,
        timing::SCENARIOS,
        traces::SCENARIOS,
        logging::SCENARIOS,
        debugging::SCENARIOS,
        driver_faults::SCENARIOS,
        device_faults::SCENARIOS,
        #[cfg(unix)]
        idling::SCENARIOS,
        #[cfg(unix)]
        forks::SCENARIOS,
        exits::SCENARIOS,
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn errand(name: &str) -> Option<Errand> {
    let errands = [
        exits::ERRANDS,
        caching::ERRANDS,
        debugging::ERRANDS,
        ranks::ERRANDS,
        #[cfg(unix)]
        cache_folder::ERRANDS,
        #[cfg(target_os = "linux")]
        crate::support::partner::ERRANDS,
    ];
    errands.into_iter().flatten().find(|(known, _)| *known == name).map(|&(_, errand)| errand)
}
