//! The baseline: CUDA's stream-ordered allocator and its copies, with nothing of cudarc's between.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
use cudarc::driver::{CudaContext, CudaStream, PinnedHostSlice, result, sys};

use super::{Contender, Host, churn};

pub struct Driver {
    // Before the stream, on which it is freed.
    buffer: Block,
    pinned: PinnedHostSlice<u8>,
    /// The same memory, without cudarc's wait for an event at each access.
    pinned_bytes: *mut [u8],
    pageable: Vec<u8>,
    stream: Arc<CudaStream>,
}

/// Memory from the stream-ordered allocator. The stream outlives it.
struct Block(sys::CUdeviceptr, sys::CUstream);

impl Block {
    fn new(stream: &CudaStream, bytes: usize) -> Result<Self> {
        // SAFETY: the stream is live.
        Ok(Self(unsafe { result::malloc_async(stream.cu_stream(), bytes) }?, stream.cu_stream()))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and is the only one that has used the memory.
        let _ = unsafe { result::free_async(self.0, self.1) };
    }
}

impl Driver {
    pub fn new(index: usize, bytes: usize) -> Result<Self> {
        let context = CudaContext::new(index)?;
        let stream = context.new_stream()?;
        // By default the pool gives its memory back at every wait, which no framework would allow.
        let (mut pool, mut keep) = (std::ptr::null_mut(), u64::MAX);
        // SAFETY: the driver writes a handle and reads a 64-bit number. Any bytes are a `u8`.
        let mut pinned = unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            let keep = (&raw mut keep).cast();
            sys::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, keep).result()?;
            // Not write-combined, which is slow to read.
            context.alloc_pinned_with_flags(bytes, 0)?
        };
        pinned.as_mut_slice()?.fill(1);
        let (buffer, pinned_bytes) =
            (Block::new(&stream, bytes)?, pinned.as_mut_slice()? as *mut _);
        Ok(Self { buffer, pinned, pinned_bytes, pageable: vec![1; bytes], stream })
    }
}

impl Contender for Driver {
    fn churn(&mut self, sizes: &[usize], live: usize) -> Result<()> {
        self.pinned.context().bind_to_thread()?;
        churn(sizes, live, |size| Block::new(&self.stream, size))?;
        Ok(self.stream.synchronize()?)
    }

    fn host(&mut self, host: Host) -> &mut [u8] {
        match host {
            // SAFETY: `pinned` owns the memory, and every copy has been waited for.
            Host::Pinned => unsafe { &mut *self.pinned_bytes },
            Host::Pageable => &mut self.pageable,
        }
    }

    fn upload(&mut self, from: Host) -> Result<()> {
        let Block(to, stream) = self.buffer;
        // SAFETY: the sizes are equal, and the copy is waited for.
        unsafe { result::memcpy_htod_async(to, self.host(from), stream) }?;
        Ok(self.stream.synchronize()?)
    }

    fn download(&mut self, to: Host) -> Result<()> {
        let Block(from, stream) = self.buffer;
        // SAFETY: the sizes are equal, and the copy is waited for.
        unsafe { result::memcpy_dtoh_async(self.host(to), from, stream) }?;
        Ok(self.stream.synchronize()?)
    }
}
