//! Where RCCL may be.

use std::path::PathBuf;

use streamfence_core::backend::support::Nccl;

use crate::api::folders;

const REMEDY: &str = "install RCCL 2.19 or later, and set ROCM_PATH to its folder";

// SAFETY: a file of this name is RCCL, which has NCCL's interface.
pub(crate) static RCCL: Nccl = unsafe { Nccl::new("RCCL", candidates, REMEDY) };

fn candidates() -> Vec<PathBuf> {
    let files = ["librccl.so", "librccl.so.1"];
    folders().iter().flat_map(|folder| files.map(|file| folder.join(file))).collect()
}
