//! What one stream has learnt of its kernels, which spares it the server's lock for each launch.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::backend::{Launch, RawKernel};
use crate::server::Server;
use crate::server::modules::KernelRecord;

/// So many small launches of a kernel repay the making of its second form.
const HOT: u32 = 256;

/// A handle may name another kernel once its module has gone, so a sweep clears this.
#[derive(Default)]
pub(super) struct KnownKernels(FxHashMap<RawKernel, (Arc<KernelRecord>, u32)>);

impl KnownKernels {
    pub(super) fn has_variables(&mut self, server: &Server, kernel: RawKernel) -> bool {
        self.entry(server, kernel).0.has_variables
    }

    /// Counts a launch. Gives the second form if that is loaded, and suits the launch.
    pub(super) fn second_form(
        &mut self,
        server: &Server,
        launch: &Launch<'_>,
        may_branch: bool,
    ) -> Option<RawKernel> {
        let (record, launches) = self.entry(server, launch.kernel);
        let second =
            record.second.as_ref().filter(|_| server.is_small(&launch.config, may_branch))?;
        *launches = launches.saturating_add(1);
        if *launches == HOT {
            server.want(second);
        }
        second.kernel()
    }

    fn entry(&mut self, server: &Server, kernel: RawKernel) -> &mut (Arc<KernelRecord>, u32) {
        self.0
            .entry(kernel)
            .or_insert_with(|| (server.modules.record_of(kernel, &server.driver), 0))
    }
}
