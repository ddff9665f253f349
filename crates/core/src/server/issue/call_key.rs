//! What tells that two native calls queue the same work.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::mem::needs_drop;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::memory::Region;

/// All that a keyed call's work may depend on. It is compared in full, never by its digest alone.
#[derive(PartialEq, Eq)]
pub(crate) struct CallKey {
    pub(crate) digest: u64,
    closure: TypeId,
    /// The length of the caller's key, which `bytes` begins with. The buffers' places follow.
    given: usize,
    bytes: SmallVec<[u8; 96]>,
    /// Whether dropping the closure runs code of the caller's.
    pub(crate) has_destructor: bool,
}

impl CallKey {
    /// For a closure of type `F`.
    pub(crate) fn new<F: 'static>(given: &[u8], buffers: impl Iterator<Item = Region>) -> Self {
        let (closure, mut bytes) = (TypeId::of::<F>(), SmallVec::from_slice(given));
        for buffer in buffers {
            bytes.extend_from_slice(bytemuck::bytes_of(&[buffer.address.0, buffer.bytes as u64]));
        }
        let (digest, has_destructor) =
            (FxBuildHasher.hash_one((closure, &bytes)), needs_drop::<F>());
        Self { digest, closure, given: given.len(), bytes, has_destructor }
    }
}
