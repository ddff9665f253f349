//! What tells that two native calls queue the same work.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::backend::DevicePtr;
use crate::memory::Region;

/// All that a keyed call's work may depend on. It is compared in full, never by its digest alone.
#[derive(PartialEq, Eq)]
pub(crate) struct CallKey {
    pub(crate) digest: u64,
    closure: TypeId,
    bytes: SmallVec<[u8; 32]>,
    buffers: SmallVec<[Range<u64>; 4]>,
}

impl CallKey {
    /// For a closure of type `F`.
    pub(crate) fn new<F: 'static>(bytes: &[u8], buffers: impl Iterator<Item = Region>) -> Self {
        let (closure, bytes) = (TypeId::of::<F>(), SmallVec::from_slice(bytes));
        let buffers: SmallVec<_> = buffers.map(|buffer| buffer.range()).collect();
        let digest = FxBuildHasher.hash_one((closure, &bytes, &buffers));
        Self { digest, closure, bytes, buffers }
    }

    pub(super) fn declares(&self, address: DevicePtr) -> bool {
        self.buffers.iter().any(|buffer| buffer.contains(&address.0))
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    /// A stream would show it only if the planner's hashes of two closures' types collided.
    #[test]
    fn two_types_of_closure_never_share_a_key() {
        let key = || CallKey::new::<u8>(&[1], std::iter::empty());
        assert!(key() == key() && key() != CallKey::new::<u16>(&[1], std::iter::empty()));
    }
}
