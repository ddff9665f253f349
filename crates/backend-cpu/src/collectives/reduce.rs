//! Reductions. They go through the ranks in order, so every rank and every run gets the same bits.

use std::convert::identity;
use std::ops::{Add, Mul};

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use streamfence_core::{DataType, Reduction};

/// There is at least one part, and each is as long as the output.
pub(super) fn reduce(output: &mut [u8], parts: &[&[u8]], data_type: DataType, by: Reduction) {
    macro_rules! integers {
        ($type:ty) => {
            match by {
                Reduction::Sum => fold(output, parts, identity, <$type>::wrapping_add, identity),
                Reduction::Product => {
                    fold(output, parts, identity, <$type>::wrapping_mul, identity)
                }
                Reduction::Min => fold(output, parts, identity, <$type>::min, identity),
                Reduction::Max => fold(output, parts, identity, <$type>::max, identity),
                _ => unreachable!("`knows` has refused it"),
            }
        };
    }
    macro_rules! floats {
        ($wide:ty, $widen:expr, $narrow:expr) => {
            match by {
                Reduction::Sum => fold(output, parts, $widen, <$wide>::add, $narrow),
                Reduction::Product => fold(output, parts, $widen, <$wide>::mul, $narrow),
                Reduction::Min => fold(output, parts, $widen, <$wide>::min, $narrow),
                Reduction::Max => fold(output, parts, $widen, <$wide>::max, $narrow),
                Reduction::Mean => {
                    let mean = |sum: $wide| $narrow(sum / parts.len() as $wide);
                    fold(output, parts, $widen, <$wide>::add, mean)
                }
                _ => unreachable!("`knows` has refused it"),
            }
        };
    }
    match data_type {
        DataType::I8 => integers!(i8),
        DataType::U8 => integers!(u8),
        DataType::I32 => integers!(i32),
        DataType::U32 => integers!(u32),
        DataType::I64 => integers!(i64),
        DataType::U64 => integers!(u64),
        DataType::F16 => floats!(f32, f16::to_f32, f16::from_f32),
        DataType::Bf16 => floats!(f32, bf16::to_f32, bf16::from_f32),
        DataType::F32 => floats!(f32, identity, identity),
        DataType::F64 => floats!(f64, identity, identity),
        _ => unreachable!("`knows` has refused it"),
    }
}

/// Whether [`reduce`] knows these. A later core may have more.
pub(super) fn knows(data_type: DataType, by: Reduction) -> bool {
    use {DataType::*, Reduction::*};
    matches!(
        (data_type, by),
        (I8 | U8 | I32 | U32 | I64 | U64, Sum | Product | Min | Max)
            | (F16 | Bf16 | F32 | F64, Sum | Product | Min | Max | Mean)
    )
}

fn fold<T: Pod, Wide>(
    output: &mut [u8],
    parts: &[&[u8]],
    widen: impl Fn(T) -> Wide,
    combine: impl Fn(Wide, Wide) -> Wide,
    narrow: impl Fn(Wide) -> T,
) {
    let size = size_of::<T>();
    for (index, place) in output.chunks_exact_mut(size).enumerate() {
        let each =
            parts.iter().map(|part| widen(pod_read_unaligned(&part[index * size..][..size])));
        if let Some(result) = each.reduce(&combine) {
            place.copy_from_slice(bytes_of(&narrow(result)));
        }
    }
}
