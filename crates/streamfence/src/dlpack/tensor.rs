//! A buffer with a type, a shape and strides.

use super::DataType;
use super::layout::Layout;
use crate::{Buffer, Pod, Result, invalid};

/// What DLPack passes: a buffer, seen as elements of a type with a shape and strides. Clones share
/// the memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Exactly what the layout reaches.
    pub(super) bytes: Buffer<u8>,
    pub(super) data_type: DataType,
    pub(super) layout: Layout,
    pub(super) is_read_only: bool,
}

impl Tensor {
    /// Views the start of a buffer in row-major order. `T` may be any type, such as plain bytes.
    pub fn new<T: Pod>(buffer: &Buffer<T>, data_type: DataType, shape: &[usize]) -> Result<Self> {
        Self::within(buffer.cast()?, data_type, Layout::new(shape, None)?, 0)
    }

    /// Views a buffer with the given strides, from `offset`. Both count elements of `data_type`.
    /// Strides may be zero or negative, though PyTorch takes no negative one.
    pub fn strided<T: Pod>(
        buffer: &Buffer<T>,
        data_type: DataType,
        shape: &[usize],
        strides: &[isize],
        offset: usize,
    ) -> Result<Self> {
        Self::within(buffer.cast()?, data_type, Layout::new(shape, Some(strides))?, offset)
    }

    fn within(all: Buffer<u8>, data_type: DataType, layout: Layout, offset: usize) -> Result<Self> {
        let (size, reach) = (data_type.size()?, &layout.reach);
        let [start, end] = [reach.start, reach.end].map(|at| offset as i128 + at as i128);
        let len = all.len() / size;
        if start < 0 || end > len as i128 {
            return Err(invalid(format!(
                "shape {:?} with strides {:?} reaches elements {start}..{end}, and the buffer holds \
                 {len} of {size} bytes",
                layout.shape, layout.strides
            )));
        }
        let bytes = all.slice(start as usize * size..end as usize * size)?;
        Ok(Self { bytes, data_type, layout, is_read_only: false })
    }

    /// Tells consumers not to write it. Its hand-over then waits for writes only.
    #[must_use]
    pub fn into_read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Its memory, from the lowest element to the highest, with any gaps between.
    /// It is an error if those bytes are not whole, aligned values of `T`.
    pub fn buffer<T: Pod>(&self) -> Result<Buffer<T>> {
        self.bytes.cast()
    }

    /// The type of each element.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// Each axis's step, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.layout.strides
    }

    /// Where the first element is in the [`buffer`](Self::buffer), in elements. It is 0 unless a
    /// stride is negative.
    pub fn offset(&self) -> usize {
        self.layout.reach.start.unsigned_abs()
    }

    /// Whether the [`buffer`](Self::buffer) holds just the elements, in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_row_major()
    }

    /// Whether its producer forbids writing it.
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }
}
