//! What travels from a submitter to the server.
//!
//! A command has two halves, in files of the same name. `handles/stream/` checks the call and
//! submits it, and the file here implements [`Action`], which is all that the server knows of it.

pub(crate) mod cancel;
pub(crate) mod cross_device;
pub(crate) mod download;
pub(crate) mod launch;
pub(crate) mod native;
mod operands;
pub(crate) mod order;
mod performer;
pub(crate) mod relay;
pub(crate) mod replay;
pub(crate) mod strided;
pub(crate) mod timing;
pub(crate) mod transfer;
pub(crate) mod upload;

use std::slice;
use std::sync::Arc;

pub(crate) use operands::Operands;
pub(crate) use performer::{Outcome, Performer};

use super::stats::BatchEnd;
use super::{CallKey, Server};
use crate::backend::{Launch, PackedArgs, RawKernel, Transfer};
use crate::util::error::Site;
use crate::{LaunchConfig, Result};
use download::Output;

/// Commands name buffers and kernels by address alone, which spares each launch some contended
/// reference counts. The pool keeps memory until its uses are done, and modules go only when idle.
pub(crate) struct Command {
    pub(crate) op: Op,
    pub(crate) operands: Operands,
    pub(crate) site: Site,
}

/// What a kind of command is and does. Nothing has a default, so nothing can be forgotten.
trait Action {
    fn effect(&self) -> Effect;

    /// Issues it alone, or skips it if the stream has failed. It is called again until it is done.
    /// Its own failure goes to [`Performer::fail`]; an error here means that the device is lost.
    fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome>;

    /// Its part in a batch. It may still go alone afterwards.
    fn part(&mut self, server: &Server, operands: &Operands) -> Part;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Work for the device that takes a driver call or a few, so a submitter may issue it.
    Brief,
    /// Work for the device that may need a helper.
    Involved,
    /// It waits for something else, or only changes the stream's state.
    Order,
    /// It only readies the next command or tidies up after the last, and no trace shows it.
    Hidden,
}

impl Effect {
    pub(crate) fn is_work(self) -> bool {
        matches!(self, Self::Brief | Self::Involved)
    }
}

pub(crate) enum Part {
    Launch,
    /// A kernel of the back end's does its work.
    Transfer(Box<Substitute>),
    Call,
    /// It needs nothing of the driver.
    Empty,
    Apart(BatchEnd),
}

/// A launch that stands in for a transfer.
pub(crate) struct Substitute {
    kernel: RawKernel,
    config: LaunchConfig,
    args: PackedArgs,
    /// The host memory that it writes.
    pub(crate) output: Option<Output>,
}

impl Substitute {
    pub(crate) fn launch(&self) -> Launch<'_> {
        Launch::new(self.kernel, self.config, &self.args)
    }
}

impl Part {
    const LARGE_TRANSFER: Self = Self::Apart(BatchEnd::Transfer);

    fn transfer(server: &Server, transfer: Transfer<'_>, output: Option<Output>) -> Self {
        let mut args = PackedArgs::new();
        match server.driver.transfer_kernel(transfer, &mut args) {
            Some((kernel, config)) => {
                Self::Transfer(Box::new(Substitute { kernel, config, args, output }))
            }
            None => Self::LARGE_TRANSFER,
        }
    }
}

macro_rules! commands {
    ($($module:ident::$kind:ident,)*) => {
        pub(crate) enum Op {
            $($kind($module::$kind),)*
        }

        $(impl From<$module::$kind> for Op {
            fn from(action: $module::$kind) -> Self {
                Self::$kind(action)
            }
        })*

        impl Op {
            #[inline]
            pub(crate) fn effect(&self) -> Effect {
                match self {
                    $(Self::$kind(action) => action.effect(),)*
                }
            }

            /// A number for its kind.
            fn tag(&self) -> u64 {
                enum Tag { $($kind,)* }
                match self {
                    $(Self::$kind(_) => Tag::$kind as u64,)*
                }
            }

            pub(crate) fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome> {
                match self {
                    $(Self::$kind(action) => action.perform(on, operands),)*
                }
            }

            #[inline]
            pub(crate) fn part(&mut self, server: &Server, operands: &Operands) -> Part {
                match self {
                    $(Self::$kind(action) => action.part(server, operands),)*
                }
            }
        }
    };
}

commands! {
    launch::KernelLaunch,
    transfer::CopyBytes,
    transfer::Fill,
    transfer::WideFill,
    strided::CopyRows,
    upload::Upload,
    upload::WritePinned,
    download::Download,
    download::ReadPinned,
    replay::Replay,
    native::NativeWork,
    native::Declaration,
    cross_device::Lend,
    cross_device::PeerCopy,
    order::HostTask,
    order::Wait,
    order::Dependency,
    order::Recover,
    order::ClearFailure,
    cancel::Cancel,
    timing::ReadClock,
}

impl Command {
    #[inline]
    pub(crate) fn as_launch(&self) -> Option<Launch<'_>> {
        if let Op::KernelLaunch(launch) = &self.op {
            Some(launch.with(&self.operands))
        } else {
            None
        }
    }

    /// Its kernel, if the launch has said that this waits for earlier work by itself.
    #[inline]
    pub(crate) fn self_waiting_kernel(&self) -> Option<RawKernel> {
        let Op::KernelLaunch(launch) = &self.op else { return None };
        launch.config.overlap.then_some(launch.kernel)
    }

    #[inline]
    pub(crate) fn is_batched_call(&self) -> bool {
        matches!(&self.op, Op::NativeWork(work) if work.is_batched())
    }

    #[inline]
    pub(crate) fn call_key(&self) -> Option<&Arc<CallKey>> {
        if let Op::NativeWork(work) = &self.op { work.key.as_ref() } else { None }
    }

    #[inline]
    pub(crate) fn is_timed_fence(&self) -> bool {
        matches!(self.op, Op::ReadClock(timing::ReadClock(_, timing::Role::End)))
    }

    /// Whether a helper is doing its work, outside any job of the flight's.
    pub(crate) fn is_running(&self) -> bool {
        match &self.op {
            Op::HostTask(task) => matches!(task, order::HostTask::Running(_)),
            Op::Lend(lend) => lend.is_copying(),
            _ => false,
        }
    }

    /// Tells the planner which commands are alike.
    #[inline]
    pub(crate) fn key(&self) -> u64 {
        match &self.op {
            Op::KernelLaunch(launch) => launch.key(),
            Op::NativeWork(work) => work.kind(),
            op => op.tag(),
        }
    }

    /// The user's kernels that it launches.
    pub(crate) fn kernels(&self) -> &[RawKernel] {
        match &self.op {
            Op::KernelLaunch(launch) => slice::from_ref(&launch.kernel),
            Op::Replay(replay) => replay.kernels(),
            Op::CopyBytes(_)
            | Op::Fill(_)
            | Op::WideFill(_)
            | Op::CopyRows(_)
            | Op::Upload(_)
            | Op::WritePinned(_)
            | Op::Download(_)
            | Op::ReadPinned(_)
            | Op::NativeWork(_)
            | Op::Declaration(_)
            | Op::Lend(_)
            | Op::PeerCopy(_)
            | Op::HostTask(_)
            | Op::Wait(_)
            | Op::Dependency(_)
            | Op::Recover(_)
            | Op::ClearFailure(_)
            | Op::Cancel(_)
            | Op::ReadClock(_) => &[],
        }
    }
}
