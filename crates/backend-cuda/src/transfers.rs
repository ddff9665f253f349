//! The kernels for small transfers.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING;
use streamfence_core::backend::support::Transfers;
use streamfence_core::backend::{
    ComputeBackend, PackedArgs, RawKernel, RawModule, SecondForm, Transfer, TransferKernels,
};
use streamfence_core::{LaunchConfig, Result};

use crate::{CudaBackend, module, second_form};

#[derive(Debug)]
pub(crate) struct Kernels {
    transfers: Transfers,
    second_forms: Vec<(RawKernel, SecondForm)>,
}

// SAFETY: the launches are those of `Transfers`.
unsafe impl TransferKernels for Kernels {
    #[inline]
    fn as_launch(
        &self,
        transfer: Transfer<'_>,
        args: &mut PackedArgs,
    ) -> Option<(RawKernel, LaunchConfig)> {
        self.transfers.as_launch(transfer, args)
    }

    fn second_form(&self, kernel: RawKernel) -> Option<SecondForm> {
        self.second_forms.iter().find(|(first, _)| *first == kernel).map(|(_, form)| form.clone())
    }
}

/// Their threads have nothing to do with each other, so a later target means the same.
pub(crate) fn ptx_for_overlap() -> String {
    ptx().replace("sm_50", "sm_90")
}

fn ptx() -> String {
    let text = include_str!("transfers.ptx");
    let (others, write) = text.split_at(text.rfind(".visible").unwrap_or_default());
    let writes = [("small", "64"), ("medium", "512"), ("large", "2048")];
    let writes = writes.map(|(name, room)| write.replace("NAME", name).replace("ROOM", room));
    others.to_owned() + &writes.concat()
}

/// Like any module's loading, this stalls the device. It fails where the driver has no JIT compiler.
pub(crate) fn load(backend: &CudaBackend) -> Result<(RawModule, Kernels)> {
    let reaches_host = backend.context.has(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING)?;
    // SAFETY: the text is the kernels', and the back end keeps their module. With unified addressing,
    // pinned memory is mapped at the host's address, and an event flushes the writes to it.
    unsafe {
        let module = module::load(&backend.context, ptx().as_bytes())?;
        let found = Transfers::find(backend, module, reaches_host).and_then(|transfers| {
            Ok(Kernels { transfers, second_forms: second_forms(backend, module)? })
        });
        Ok((module, found.inspect_err(|_| _ = backend.unload_module(module))?))
    }
}

/// The module must be live, and loaded from [`ptx`].
unsafe fn second_forms(
    backend: &CudaBackend,
    module: RawModule,
) -> Result<Vec<(RawKernel, SecondForm)>> {
    let device = &backend.context.info;
    if !device.capabilities.overlap {
        return Ok(Vec::new());
    }
    let ptx = Arc::from(ptx_for_overlap());
    // SAFETY: the caller's promise.
    let pair = |name| unsafe {
        Ok((
            backend.find_kernel(module, name)?.handle,
            second_form::offer(device.index, &ptx, name),
        ))
    };
    Transfers::NAMES.into_iter().map(pair).collect()
}
