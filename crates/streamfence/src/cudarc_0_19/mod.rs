//! `cudarc` 0.19's slices and streams with ours, without a copy.
//!
//! | | from `cudarc` | to `cudarc` |
//! |---|---|---|
//! | memory, for good | [`adopt_slice`] | |
//! | memory, for a closure | [`borrow`], [`borrow_mut`] | [`lend`], [`lend_mut`] |
//! | a stream | [`adopt_stream`] | [`share_stream`] |
//! | order alone | [`fence_behind`] | [`wait`] |
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use streamfence::cudarc_0_19 as bridge;
//!
//! let (ours, theirs) = (streamfence::open("cuda")?.stream()?, CudaContext::new(0)?.new_stream()?);
//! let mut buffer = bridge::adopt_slice(&ours, theirs.clone_htod(&[1u32, 2, 3])?)?;
//! ours.fill(&mut buffer, 7)?;
//! let values = bridge::lend(&ours, &buffer, &theirs, |slice| theirs.clone_dtoh(slice))??;
//! assert_eq!(values, [7, 7, 7]);
//! # Ok::<(), streamfence::BoxError>(())
//! ```
//!
//! Each hand-over waits for the slice's own events and records them, as `cudarc`'s calls do. Where
//! `cudarc` tracks no events, it orders against the slice's stream only. No thread waits for the
//! device: a hand-over to `cudarc` blocks just until our work has been issued.
//!
//! The `CudaContext` must be the primary one of the same GPU, as `CudaContext::new` gives. Like
//! `cudarc`'s own calls, these leave it current on the calling thread.

mod borrowing;
mod lending;
mod streams;

pub use borrowing::{adopt_slice, borrow, borrow_mut};
pub use lending::{lend, lend_mut};
pub use streams::{adopt_stream, fence_behind, share_stream, wait};

use cudarc::driver::{CudaContext, DriverError};

use crate::{Device, Error, ErrorKind, Result, invalid};

fn check_context(device: &Device, context: &CudaContext) -> Result<()> {
    let info = device.info();
    if info.backend != "cuda" || info.index != context.ordinal() {
        return Err(invalid(format!(
            "cudarc's context is on cuda:{}, not on {info}",
            context.ordinal()
        )));
    }
    if !context.is_primary() {
        return Err(invalid("cudarc's context is not the primary one; use `CudaContext::new`"));
    }
    Ok(())
}

fn refused(error: DriverError) -> Error {
    Error::new(ErrorKind::Driver, format!("cudarc failed: {error}"))
        .with_native_code(error.0 as i32)
}
