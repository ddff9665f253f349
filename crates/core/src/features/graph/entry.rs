//! One recorded command.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::Pattern;
use crate::handles::buffer::Access;
use crate::handles::buffer::SharedStorage;
use crate::memory::{Mode, Region};
use crate::server::Closure;
use crate::server::{Call, Step, StepKind};
use crate::util::error::Site;
use crate::{Args, BufferArg, Error, Kernel, LaunchConfig, Result};

/// An access that keeps its buffer alive.
#[derive(Clone)]
pub(super) struct Held {
    pub(super) storage: SharedStorage,
    pub(super) region: Region,
    pub(super) mode: Mode,
}

impl Held {
    pub(super) fn new(Access { storage, region, mode }: Access<'_>) -> Self {
        Self { storage: storage.clone(), region, mode }
    }

    pub(super) fn access(&self) -> Access<'_> {
        Access { storage: &self.storage, region: self.region, mode: self.mode }
    }
}

#[derive(Clone)]
pub(super) enum Operand {
    Value(SmallVec<[u8; 16]>),
    Buffer(Held),
    /// Declared, and not passed. These follow the arguments, which so keep their indices.
    Used(Held),
}

impl Operand {
    pub(super) fn list(args: &Args<'_>) -> Vec<Self> {
        let buffers = |passed: bool| {
            let all = args.buffers.iter().zip(args.packed.buffers_are_passed());
            all.filter(move |(_, is)| *is == passed).map(|(access, _)| Held::new(*access))
        };
        let (mut buffers, used) = (buffers(true).map(Self::Buffer), buffers(false).map(Self::Used));
        let operand =
            |value: Option<&[u8]>| value.map(|v| Self::Value(v.into())).or_else(|| buffers.next());
        args.packed.values().filter_map(operand).chain(used).collect()
    }

    /// Nothing if it is not an argument.
    pub(super) fn size(&self) -> Option<usize> {
        match self {
            Self::Value(bytes) => Some(bytes.len()),
            Self::Buffer(_) => Some(size_of::<u64>()),
            Self::Used(_) => None,
        }
    }
}

#[derive(Clone)]
pub(super) enum Action {
    Launch { kernel: Kernel, config: LaunchConfig, operands: Vec<Operand> },
    Copy { to: Held, from: Held },
    Fill { to: Held, pattern: Pattern },
    Native { closure: Arc<Closure>, is_batched: bool, buffers: Vec<Held> },
}

impl Action {
    pub(super) fn buffers(&self) -> SmallVec<[&Held; 8]> {
        match self {
            Self::Launch { operands, .. } => (operands.iter())
                .filter_map(|operand| match operand {
                    Operand::Buffer(held) | Operand::Used(held) => Some(held),
                    Operand::Value(_) => None,
                })
                .collect(),
            Self::Copy { to, from } => [from, to].into_iter().collect(),
            Self::Fill { to, .. } => [to].into_iter().collect(),
            Self::Native { buffers, .. } => buffers.iter().collect(),
        }
    }

    pub(super) fn change_buffers(
        &mut self,
        mut change: impl FnMut(&mut Held) -> Result<()>,
    ) -> Result<()> {
        match self {
            Self::Launch { operands, .. } => {
                operands.iter_mut().try_for_each(|operand| match operand {
                    Operand::Buffer(held) | Operand::Used(held) => change(held),
                    Operand::Value(_) => Ok(()),
                })
            }
            Self::Fill { to, .. } => change(to),
            Self::Native { buffers, .. } => buffers.iter_mut().try_for_each(change),
            Self::Copy { to, from } => {
                change(to).and(change(from))?;
                if to.region.address.0.abs_diff(from.region.address.0) < to.region.bytes as u64 {
                    return Err(Error::invalid("a recorded copy's two slices would overlap"));
                }
                Ok(())
            }
        }
    }

    /// The form that the server runs, which owns nothing.
    fn step(&self, site: Site) -> Arc<Step> {
        let mut args = Args::new();
        let kind = match self {
            Self::Launch { kernel, config, operands } => {
                for operand in operands {
                    match operand {
                        Operand::Value(bytes) => args.packed.push(bytes),
                        Operand::Buffer(held) => drop(args.push(BufferArg(held.access()))),
                        Operand::Used(held) => drop(args.uses(BufferArg(held.access()))),
                    }
                }
                StepKind::Launch(kernel.raw(), *config, args.packed)
            }
            Self::Native { closure, is_batched, buffers } => {
                let buffers = buffers.iter().map(|held| held.region.address).collect();
                StepKind::Call {
                    call: Call { closure: Arc::clone(closure), buffers, key: None },
                    is_batched: *is_batched,
                }
            }
            Self::Copy { to: Held { region: to, .. }, from } => {
                StepKind::Copy { to: to.address, from: from.region.address, bytes: to.bytes }
            }
            Self::Fill { to: Held { region: to, .. }, pattern } => {
                StepKind::Fill { to: to.address, pattern: *pattern, bytes: to.bytes }
            }
        };
        Arc::new(Step { kind, site })
    }
}

pub(super) struct Entry {
    pub(super) action: Action,
    /// The action, for the server. A new one tells it that the node has changed.
    pub(super) step: Arc<Step>,
    pub(super) branch: usize,
    /// The entries that it follows on its branch or through a fence. Buffers add more.
    pub(super) after: Vec<usize>,
    /// Whether it may run before independent entries that are ahead of it on its branch.
    pub(super) may_pass: bool,
}

impl Entry {
    pub(super) fn new(
        action: Action,
        site: Site,
        branch: usize,
        after: Vec<usize>,
        may_pass: bool,
    ) -> Self {
        Self { step: action.step(site), action, branch, after, may_pass }
    }

    pub(super) fn set(&mut self, action: Action) {
        self.step = action.step(self.step.site.clone());
        self.action = action;
    }
}
