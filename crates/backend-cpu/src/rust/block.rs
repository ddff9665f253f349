//! What a Rust kernel knows of the block that it is running.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use streamfence_core::LaunchConfig;

use crate::health::Health;

/// One block of a launch of a [`RustKernel`](crate::RustKernel).
///
/// The kernel loops over the block's threads itself. Where CUDA C has `__syncthreads()`, one loop
/// ends and the next begins.
pub struct Block<'a> {
    index: [u32; 3],
    config: LaunchConfig,
    shared: Vec<Line>,
    health: &'a Health,
}

/// The unit of shared memory, which gives it its alignment.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl<'a> Block<'a> {
    /// The block's place in the grid, as CUDA's `blockIdx`.
    #[inline]
    pub fn index(&self) -> [u32; 3] {
        self.index
    }

    /// The shape of the launch, which holds CUDA's `gridDim` and `blockDim`.
    #[inline]
    pub fn config(&self) -> LaunchConfig {
        self.config
    }

    /// Each thread's place in the block, as CUDA's `threadIdx`, with x changing fastest.
    #[inline]
    pub fn threads(&self) -> impl Iterator<Item = [u32; 3]> + use<> {
        let [width, height, depth] = self.config.block;
        (0..depth)
            .flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [x, y, z])))
    }

    /// The elements of `0..len` that fall to this block when each thread along x takes one, as
    /// with [`LaunchConfig::linear`].
    #[inline]
    pub fn linear(&self, len: usize) -> Range<usize> {
        let width = self.config.block[0] as usize;
        let start = width.saturating_mul(self.index[0] as usize);
        start.min(len)..start.saturating_add(width).min(len)
    }

    /// The block's dynamic shared memory, as however many `T` fit. It starts as zeros.
    ///
    /// # Panics
    ///
    /// If `T` has no size, or an alignment above 64.
    #[inline]
    pub fn shared<T: Pod>(&mut self) -> &mut [T] {
        let bytes = self.config.shared_bytes - self.config.shared_bytes % size_of::<T>();
        // SAFETY: the lines are plain bytes with no padding, and cover `shared_bytes`.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(self.shared.as_mut_ptr().cast(), bytes) };
        bytemuck::cast_slice_mut::<u8, T>(bytes)
    }

    /// Whether the device has faulted. A kernel that waits in a loop should then return, since
    /// nothing else can end it.
    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.health.is_stopped()
    }

    pub(super) fn for_each(
        config: LaunchConfig,
        blocks: Range<u64>,
        health: &'a Health,
        mut body: impl FnMut(&mut Self),
    ) {
        let [width, height, _] = config.grid.map(u64::from);
        let mut block = Self { index: [0; 3], config, shared: Vec::new(), health };
        for number in blocks.take_while(|_| !health.is_stopped()) {
            let row = number / width;
            block.index = [number % width, row % height, row / height].map(|index| index as u32);
            block.shared.clear();
            block.shared.resize(config.shared_bytes.div_ceil(size_of::<Line>()), Line([0; 64]));
            body(&mut block);
        }
    }
}

impl fmt::Debug for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, config, .. } = self;
        f.debug_struct("Block")
            .field("index", index)
            .field("config", config)
            .finish_non_exhaustive()
    }
}
