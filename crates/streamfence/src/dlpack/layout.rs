//! Shapes and strides, and the memory that they reach.

use std::ops::Range;

use crate::{Result, invalid};

/// Its lengths and their product fit an `isize`, and so does its reach.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) shape: Box<[usize]>,
    pub(super) strides: Box<[isize]>,
    /// The elements that it covers, counted from its first. Empty if an axis is.
    pub(super) reach: Range<isize>,
}

impl Layout {
    /// Without strides, it is in row-major order.
    pub(super) fn new(shape: &[usize], strides: Option<&[isize]>) -> Result<Self> {
        let too_large = || invalid(format!("a tensor of shape {shape:?} overflows a size"));
        let dense = row_major(shape).ok_or_else(too_large)?;
        let strides = strides.unwrap_or(&dense);
        if strides.len() != shape.len() || i32::try_from(shape.len()).is_err() {
            return Err(invalid(format!(
                "shape {shape:?} needs a stride for each axis, not {strides:?}"
            )));
        }
        let reach = reach(shape, strides).ok_or_else(|| {
            invalid(format!("strides {strides:?} over shape {shape:?} overflow a size"))
        })?;
        Ok(Self { shape: shape.into(), strides: strides.into(), reach })
    }

    /// The stride of an axis of length 1 is never used, and producers put anything there.
    pub(super) fn is_row_major(&self) -> bool {
        let dense = row_major(&self.shape).unwrap_or_default();
        let mut axes = self.shape.iter().zip(&self.strides).zip(dense);
        self.reach.is_empty() || axes.all(|((&len, &stride), dense)| len == 1 || stride == dense)
    }
}

fn row_major(shape: &[usize]) -> Option<Vec<isize>> {
    let (mut strides, mut step) = (vec![0; shape.len()], 1isize);
    for (stride, &len) in strides.iter_mut().zip(shape).rev() {
        *stride = step;
        step = step.checked_mul(len.max(1).try_into().ok()?)?;
    }
    Some(strides)
}

fn reach(shape: &[usize], strides: &[isize]) -> Option<Range<isize>> {
    if shape.contains(&0) {
        return Some(0..0);
    }
    let mut reach = 0isize..1;
    for (&len, stride) in shape.iter().zip(strides) {
        let span = stride.checked_mul(len as isize - 1)?;
        let end = if span < 0 { &mut reach.start } else { &mut reach.end };
        *end = end.checked_add(span)?;
    }
    reach.end.checked_sub(reach.start).map(|_| reach)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reach_covers_gaps_repeats_and_reversed_axes() {
        let reach =
            |shape: &[usize], strides: &[isize]| Layout::new(shape, Some(strides)).unwrap().reach;
        assert_eq!(reach(&[], &[]), 0..1);
        assert_eq!(reach(&[2, 3], &[10, 2]), 0..15);
        assert_eq!(reach(&[4, 3], &[0, 1]), 0..3);
        assert_eq!(reach(&[2, 3], &[-3, 1]), -3..3);
        assert_eq!(reach(&[5, 0], &[isize::MAX, 1]), 0..0);
    }

    #[test]
    fn row_major_order_ignores_axes_of_length_one() {
        assert_eq!(*Layout::new(&[2, 1, 3], None).unwrap().strides, [3, 3, 1]);
        assert!(Layout::new(&[2, 1, 3], Some(&[3, 99, 1])).unwrap().is_row_major());
        assert!(!Layout::new(&[2, 3], Some(&[1, 2])).unwrap().is_row_major());
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        const HALF: isize = isize::MAX / 2 + 1;
        for (shape, strides) in [
            ([usize::MAX, 0], [1, 1]),
            ([1 << 40, 1 << 40], [0, 0]),
            ([3, 1], [HALF, 1]),
            ([2, 2], [HALF, -HALF]),
        ] {
            let error = Layout::new(&shape, Some(&strides)).unwrap_err();
            assert!(error.message().contains("overflow"), "{error}");
        }
    }
}
