//! Modules and kernels, whatever language they were written in.

use std::ops::Range;
use std::sync::Arc;

use streamfence_core::backend::{KernelInfo, RawKernel};
use streamfence_core::{Error, ErrorKind, Result};

use crate::health::{Halt, Health};
use crate::image::{Image, Signature};
use crate::work::Call;

/// The part of a kernel that runs.
pub(crate) trait Code: Send + Sync {
    /// Called before each launch is queued.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Runs some of a launch's blocks, numbered with x changing fastest.
    ///
    /// # Safety
    ///
    /// The launch is within the device's limits, and its arguments are right for the kernel.
    unsafe fn run(&self, call: &Call, blocks: Range<u64>, health: &Health) -> Result<(), Halt>;
}

/// Each queued launch holds its kernel, so unloading never takes away code that is running.
pub(crate) struct Kernel {
    pub signature: Signature,
    pub code: Box<dyn Code>,
}

impl Kernel {
    /// # Safety
    ///
    /// The handle came from [`Module::find`], and that module is still loaded.
    pub unsafe fn from_handle(handle: RawKernel) -> Arc<Self> {
        let pointer = handle.as_ptr::<Self>();
        // SAFETY: the pointer is that of an `Arc` which the module holds.
        unsafe {
            Arc::increment_strong_count(pointer);
            Arc::from_raw(pointer)
        }
    }
}

pub(crate) struct Module(Vec<Arc<Kernel>>);

impl Module {
    pub fn new(kernels: impl IntoIterator<Item = Kernel>) -> Self {
        Self(kernels.into_iter().map(Arc::new).collect())
    }

    pub fn load(image: &[u8]) -> Result<Self> {
        let image = Image::decode(image)?;
        #[cfg(target_os = "linux")]
        return Ok(Self::new(crate::native::kernels(image)));
        #[cfg(not(target_os = "linux"))]
        return Err(crate::compile::needs_linux()).inspect_err(|_| drop(image));
    }

    pub fn find(&self, name: &str) -> Result<KernelInfo> {
        let Some(kernel) = self.0.iter().find(|kernel| kernel.signature.name == name) else {
            let names: Vec<_> = self.0.iter().map(|k| format!("`{}`", k.signature.name)).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            let message = format!(
                "the module has no kernel `{name}`; it has {names}. \
                 In CUDA C, declare a kernel `extern \"C\" __global__` to find it by name"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        };
        let mut info = KernelInfo::new(RawKernel::from_ptr(Arc::as_ptr(kernel)));
        info.threads_per_block = kernel.signature.threads_per_block;
        info.static_shared_bytes = kernel.signature.static_shared_bytes;
        info.parameters = Some(kernel.signature.parameters.clone());
        Ok(info)
    }
}
