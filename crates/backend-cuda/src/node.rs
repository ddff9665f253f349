//! Which launches a graph's kernel node can take in place of its own.
//!
//! The driver accepts any, and gets two kinds wrong without an error.
//!
//! - **Another cluster size.** The node keeps its own, and rounds the grid down to whole clusters.
//! - **Larger arguments than the node was instantiated with.** On driver 580, a node of another
//!   thread's graph may then run with this one's earlier arguments, even if this graph was idle.

use std::ffi::c_int;

use cudarc::driver::sys::CUfunction_attribute::*;
use rustc_hash::FxHashMap;
use streamfence_core::backend::{Launch, RawKernel};
use streamfence_core::{ErrorKind, LaunchConfig};

use crate::api::Api;
use crate::status::Status;

#[derive(Clone, Copy)]
pub(crate) struct KernelNode {
    kernel: RawKernel,
    sticky: Sticky,
    /// The bytes of arguments that it was instantiated with.
    room: usize,
}

/// What a node takes from the launch that it is built with, and keeps through every rewrite.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sticky {
    attributes: [c_int; 5],
    cluster: Option<[u32; 3]>,
    cooperative: bool,
    /// It decides the kinds of the node's edges.
    overlap: bool,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Fit {
    Fits,
    /// It would, in a node with more room.
    TooLarge,
    OtherKind,
}

impl KernelNode {
    /// Takes the launch if that fits. Its kernel must be live.
    #[inline]
    pub(crate) unsafe fn admit(
        &mut self,
        api: &Api,
        kernels: &mut Kernels,
        launch: &Launch<'_>,
    ) -> Result<Fit, Status> {
        let (LaunchConfig { cluster, cooperative, overlap, .. }, own) =
            (launch.config, self.sticky);
        if launch.kernel == self.kernel
            && (cluster, cooperative, overlap) == (own.cluster, own.cooperative, own.overlap)
        {
            return Ok(Fit::Fits);
        }
        // SAFETY: the caller's promise.
        let fit = self.fit(&unsafe { kernels.node_for(api, launch) }?);
        if fit == Fit::Fits {
            self.kernel = launch.kernel;
        }
        Ok(fit)
    }

    /// Whether it can do the work of a node that was built for a launch.
    pub(crate) fn fit(&self, wanted: &Self) -> Fit {
        match (self.sticky == wanted.sticky, self.room >= wanted.room) {
            (true, true) => Fit::Fits,
            (true, false) => Fit::TooLarge,
            (false, _) => Fit::OtherKind,
        }
    }
}

/// The attributes and the bytes of arguments of each kernel that a graph has held. Asking again would
/// slow a rewrite by a quarter.
#[derive(Default)]
pub(crate) struct Kernels(FxHashMap<RawKernel, ([c_int; 5], usize)>);

impl Kernels {
    /// The node that the driver builds for a launch. Its kernel must be live.
    #[inline]
    pub(crate) unsafe fn node_for(
        &mut self,
        api: &Api,
        launch: &Launch<'_>,
    ) -> Result<KernelNode, Status> {
        let Launch { kernel, config, .. } = *launch;
        let (attributes, room) = match self.0.get(&kernel) {
            Some(known) => *known,
            None => {
                // SAFETY: the caller's promise.
                let asked = unsafe { (attributes(api, kernel)?, argument_bytes(api, launch)?) };
                *self.0.entry(kernel).or_insert(asked)
            }
        };
        let LaunchConfig { cluster, cooperative, overlap, .. } = config;
        Ok(KernelNode {
            kernel,
            sticky: Sticky { attributes, cluster, cooperative, overlap },
            room,
        })
    }
}

/// The kernel must be live.
unsafe fn attributes(api: &Api, kernel: RawKernel) -> Result<[c_int; 5], Status> {
    let attributes = [
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT,
        CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_DEPTH,
        CU_FUNC_ATTRIBUTE_CLUSTER_SIZE_MUST_BE_SET,
        CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
    ];
    let mut values = [0; 5];
    for (value, which) in values.iter_mut().zip(attributes) {
        // SAFETY: the caller's promise, and the driver writes an integer.
        unsafe { api.cuFuncGetAttribute(value, which, kernel.as_ptr()) }?;
    }
    Ok(values)
}

/// Where the last argument ends. The kernel must be live.
unsafe fn argument_bytes(api: &Api, launch: &Launch<'_>) -> Result<usize, Status> {
    let Some(last) = launch.args.iter().count().checked_sub(1) else { return Ok(0) };
    let (mut offset, mut size) = (0, 0);
    // SAFETY: the caller's promise, and the driver writes two integers.
    match unsafe { api.cuFuncGetParamInfo(launch.kernel.as_ptr(), last, &mut offset, &mut size) } {
        Some(Ok(())) => Ok(offset + size),
        Some(Err(status)) if status.kind() != ErrorKind::Unsupported => Err(status),
        // Before CUDA 12.4 the driver does not tell, so each gets the alignment that its size suggests.
        _ => {
            Ok(launch.args.iter().map(<[u8]>::len).fold(0, |end, size| {
                end.next_multiple_of(1 << size.trailing_zeros().min(3)) + size
            }))
        }
    }
}
