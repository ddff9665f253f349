//! Small transfers as launches of five kernels.

use crate::backend::{
    ComputeBackend, Copy2d, DevicePtr, PackedArgs, RawKernel, RawModule, Transfer, TransferKernels,
};
use crate::{LaunchConfig, Result};

/// The room among each write kernel's arguments. A driver copies all of it, however little is used.
const WRITE_BYTES: [usize; 3] = [64, 512, 2048];
/// Beyond this, the driver's own copy or fill is as quick, batch or not.
const MAX_BYTES: usize = 256 << 10;
const MAX_READ_BYTES: usize = 64 << 10;
const BLOCK: u32 = 256;

/// [`TransferKernels`] for a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Transfers {
    writes: [RawKernel; 3],
    fill: RawKernel,
    copy: RawKernel,
    reads: bool,
}

impl Transfers {
    /// The kernels, in CUDA C.
    pub const SOURCE: &str = include_str!("transfers.cu");

    /// Their names, in the order of the source.
    pub const NAMES: [&str; 5] =
        ["fill_units", "copy_units", "write_small", "write_medium", "write_large"];

    /// Finds the kernels. With `reads`, they do downloads too.
    ///
    /// # Safety
    ///
    /// The module must do what [`SOURCE`](Self::SOURCE) says, and stay loaded. With `reads`, a kernel
    /// must reach pinned memory at the host's address, and the host must see its writes behind an event.
    pub unsafe fn find(
        backend: &dyn ComputeBackend,
        module: RawModule,
        reads: bool,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let kernel = |name| unsafe { backend.find_kernel(module, name) }.map(|info| info.handle);
        let [fill, copy, small, medium, large] = Self::NAMES.map(kernel);
        Ok(Self { writes: [small?, medium?, large?], fill: fill?, copy: copy?, reads })
    }
}

fn push_words(args: &mut PackedArgs, words: &[usize]) {
    words.iter().for_each(|&word| args.push(&(word as u32).to_ne_bytes()));
}

/// Gives the first two arguments of every kernel, and a shape with a thread for each unit.
fn begin(args: &mut PackedArgs, to: DevicePtr, units: usize) -> LaunchConfig {
    args.push(&to.0.to_ne_bytes());
    push_words(args, &[units]);
    with_threads(units)
}

fn with_threads(threads: usize) -> LaunchConfig {
    let threads = threads as u32;
    LaunchConfig::new([threads.div_ceil(BLOCK), 1, 1], [threads.min(BLOCK), 1, 1])
}

// SAFETY: the arguments are those in `transfers.cu`, where only threads with a unit touch memory.
// The module stays loaded.
unsafe impl TransferKernels for Transfers {
    fn as_launch(
        &self,
        transfer: Transfer<'_>,
        args: &mut PackedArgs,
    ) -> Option<(RawKernel, LaunchConfig)> {
        match transfer {
            Transfer::Write { to, bytes } => {
                let size = WRITE_BYTES.iter().position(|&room| bytes.len() <= room)?;
                begin(args, to, bytes.len());
                let mut padded = [0; WRITE_BYTES[2]];
                padded[..bytes.len()].copy_from_slice(bytes);
                args.push(&padded[..WRITE_BYTES[size]]);
                Some((self.writes[size], with_threads(bytes.len().div_ceil(4))))
            }
            Transfer::Fill { to, pattern, count } if count <= MAX_BYTES / pattern.width() => {
                let bytes = count * pattern.width();
                let unit =
                    if (to.0 | bytes as u64).is_multiple_of(4) { 4 } else { pattern.width() };
                let word = pattern.value() * (u32::MAX / (u32::MAX >> (32 - 8 * pattern.width())));
                let config = begin(args, to, bytes / unit);
                push_words(args, &[unit, word as usize]);
                Some((self.fill, config))
            }
            Transfer::Copy(copy) if copy.rows.saturating_mul(copy.width) <= MAX_BYTES => {
                let lengths = (copy.width | copy.to_pitch | copy.from_pitch) as u64;
                let unit =
                    if (copy.to.0 | copy.from.0 | lengths).is_multiple_of(4) { 4 } else { 1 };
                let config = begin(args, copy.to, copy.rows * copy.width / unit);
                push_words(args, &[unit]);
                args.push(&copy.from.0.to_ne_bytes());
                push_words(args, &[copy.width / unit, copy.to_pitch, copy.from_pitch]);
                Some((self.copy, config))
            }
            Transfer::Read { to, from, bytes } if self.reads && bytes <= MAX_READ_BYTES => {
                let to = DevicePtr::from_ptr(to.as_ptr());
                self.as_launch(
                    Transfer::Copy(Copy2d::new((to, bytes), (from, bytes), bytes, 1)),
                    args,
                )
            }
            Transfer::Fill { .. } | Transfer::Copy(_) | Transfer::Read { .. } => None,
        }
    }
}
