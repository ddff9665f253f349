//! Handing a stream's commands to the driver, and the threads that do it.

mod backlog;
mod batcher;
mod call_batch;
mod call_key;
mod call_thread;
mod captured;
mod errands;
mod failure;
mod fenced;
mod growth;
mod issuer;
mod job;
mod kernels;
mod library;
mod observer;
mod recorded;
mod serializer;
mod summons;
mod waiter;
mod warmth;
mod workers;

pub(crate) use call_key::CallKey;
pub(super) use call_thread::CallThread;
pub(super) use errands::Errands;
pub(super) use issuer::Issuer;
pub(super) use job::Job;
pub use library::NativeCall;
pub(crate) use library::{Call, Closure, Queue};
pub(super) use recorded::Segments;
pub(crate) use recorded::{Kernels, Snapshot, Step, StepKind};
pub(super) use serializer::Serializer;
pub(super) use waiter::{Waiting, has_just_waited};
pub(super) use warmth::Warmth;
pub(super) use workers::Workers;
