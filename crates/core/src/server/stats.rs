//! What a server counts.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

macro_rules! causes {
    ($($(#[$doc:meta])* $variant:ident $field:ident,)*) => {
        /// How often batches have ended for each cause. Commands that were too few for a batch count
        /// too, so the causes also show what keeps batches from forming.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct BatchEnds {
            $($(#[$doc])* pub $field: u64,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum BatchEnd {
            $($variant,)*
        }

        const CAUSES: usize = [$(BatchEnd::$variant),*].len();

        impl Counters {
            pub(crate) fn batch_ends(&self) -> BatchEnds {
                BatchEnds { $($field: self.ends[BatchEnd::$variant as usize].load(Relaxed),)* }
            }
        }
    };
}

causes! {
    /// It was as long as a batch gets, or as fits the period of the work.
    Length length,
    /// It was expected to keep the device busy for a millisecond, or less beside an urgent stream.
    Time time,
    /// It was kept short, so that an idle device could start early.
    Start start,
    /// The work had not come before, so it went in pieces of standard lengths.
    NotRepeated not_repeated,
    /// Nothing more had been submitted.
    QueueEmpty queue_empty,
    /// Someone held a fence behind it, or another stream needed its results.
    Fence fence,
    /// It ended with a small download.
    Download download,
    /// A transfer came next that is too large, or that the back end has no kernel for.
    Transfer transfer,
    /// A plain native call or a collective came next, or the first batched call of its kind.
    NativeCall native_call,
    /// A graph's replay came next.
    Graph graph,
    /// A cooperative launch came next.
    Cooperative cooperative,
    /// The stream had to wait: for a fence, another stream's buffer or a host task.
    Wait wait,
    /// A timer or a timed fence came next.
    Timer timer,
    /// The next command was going to fail, or was a `recover` or a `cancel`.
    Failure failure,
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub(crate) lone_launches: AtomicU64,
    pub(crate) batched_launches: AtomicU64,
    pub(crate) overlapped: AtomicU64,
    pub(crate) reordered: AtomicU64,
    pub(crate) batched_transfers: AtomicU64,
    pub(crate) batched_calls: AtomicU64,
    pub(crate) reused_calls: AtomicU64,
    pub(crate) batches: AtomicU64,
    pub(crate) refused_batches: AtomicU64,
    ends: [AtomicU64; CAUSES],
}

impl Counters {
    pub(super) fn count_end(&self, cause: BatchEnd) {
        self.ends[cause as usize].fetch_add(1, Relaxed);
    }
}
