//! Launching a kernel.

use super::{Action, Effect, Operands, Outcome, Part, Performer};
use crate::backend::{Launch, RawKernel};
use crate::server::Server;
use crate::server::stats::BatchEnd;
use crate::{LaunchConfig, Result};

/// Its operands are the kernel's arguments.
pub(crate) struct KernelLaunch {
    pub(crate) kernel: RawKernel,
    pub(crate) config: LaunchConfig,
}

impl KernelLaunch {
    /// As an ordinary launch. Only a wired chain lets it overlap.
    #[inline]
    pub(crate) fn with<'a>(&self, operands: &'a Operands) -> Launch<'a> {
        Launch::new(self.kernel, self.config, operands.args()).overlapping(None)
    }

    /// Differs for launches that must not share a node: a node keeps its cluster size.
    #[inline]
    pub(super) fn key(&self) -> u64 {
        let mix =
            |key: u64, blocks: u32| (key ^ u64::from(blocks)).wrapping_mul(0xff51_afd7_ed55_8ccd);
        self.config.cluster.into_iter().flatten().fold(mix(self.kernel.0, 0), mix)
    }
}

impl Action for KernelLaunch {
    fn effect(&self) -> Effect {
        Effect::Brief
    }

    fn perform(&mut self, on: &mut Performer<'_>, operands: &Operands) -> Result<Outcome> {
        on.launch(self.with(operands)).map(|()| Outcome::Done)
    }

    #[inline]
    fn part(&mut self, _: &Server, _: &Operands) -> Part {
        if self.config.cooperative { Part::Apart(BatchEnd::Cooperative) } else { Part::Launch }
    }
}
