//! Parts for a back end over a vendor's driver. The CUDA and HIP back ends are built from them.
//!
//! - [`Library`] and [`entry_points!`] load a driver at run time, with no way to panic.
//! - [`PerProcess`] holds a loaded driver, and refuses it to a forked child.
//! - [`RuntimeCompiler`] drives a compiler with NVRTC's interface, and adds the portable prelude.
//! - [`Dialect`] adds the headers and functions that make CUDA C portable.
//! - [`Nccl`] gives collectives through NCCL or RCCL.
//! - [`Transfers`] does small transfers as launches.
//! - [`Image`] checks a module before a driver reads it without knowing its length.
//! - [`try_chains`] tries chains on a driver that nobody has tested them on.

mod chain_check;
mod compiler;
mod component;
mod dialect;
mod errors;
mod identity;
mod image;
mod instances;
mod library;
mod nccl;
mod per_process;
mod prelude;
mod transfers;

use super::{GraphNode, Launch, RawStream, StreamHandle, Work};
use crate::{CompileOptions, Error, Result};
pub use chain_check::{CHAIN_TRIAL, chains_work, try_chains};
pub use compiler::{Program, RuntimeCompiler};
pub use component::Component;
pub(crate) use dialect::is_known_header;
pub use dialect::{Dialect, is_own_header};
pub use errors::{Failure, kernel_name, no_such_device, no_such_kernel, too_large};
pub use identity::with_flags_from_env;
pub use image::{Image, bad_image, check_elf, elf_note};
pub use instances::{append_instances, split_instances};
pub use library::{Library, c_text, folders_from_env, written};
pub use nccl::Nccl;
pub use per_process::PerProcess;
pub(crate) use prelude::HABITUAL_HEADERS;
pub use transfers::Transfers;

#[doc(inline)]
pub use crate::__entry_points as entry_points;

/// Refuses the per-thread default stream, which is handle 2 on CUDA and HIP.
pub fn shareable_stream(stream: StreamHandle) -> Result<RawStream> {
    if stream.0 == 2 {
        let message = "the per-thread default stream is another one on each of the server's \
                       threads; pass a stream that was created, or the legacy default stream";
        return Err(Error::invalid(message));
    }
    Ok(RawStream(stream.0))
}

/// The `-I` option for each [`include_dir`](CompileOptions::include_dir) that
/// [`resolve_includes`](super::resolve_includes) has left.
pub fn include_flags(options: &CompileOptions) -> Vec<String> {
    options.include_dirs.iter().map(|folder| format!("-I{}", folder.display())).collect()
}

/// A device's UUID, as the vendors' tools print it.
pub fn uuid_text(bytes: [std::ffi::c_char; 16]) -> String {
    let dash = |index| if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" };
    (0..).zip(bytes).map(|(index, byte)| format!("{}{byte:02x}", dash(index))).collect()
}

/// Calls `build` with the nodes of a graph that runs `launches` one after another.
pub fn with_chain_nodes<R>(
    launches: &[Launch<'_>],
    build: impl FnOnce(&[GraphNode<'_>]) -> R,
) -> R {
    let indices: Vec<usize> = (0..launches.len()).collect();
    let node = |index: usize| {
        GraphNode::new(Work::Launch(launches[index]), &indices[index.saturating_sub(1)..index])
    };
    build(&(0..launches.len()).map(node).collect::<Vec<_>>())
}
