//! The types of a Rust kernel's parameters.

use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, slice};

use bytemuck::{Pod, Zeroable};
use streamfence_core::backend::{DevicePtr, PackedArgs};

/// A buffer as a [`RustKernel`](crate::RustKernel) receives it: the address of its first element.
///
/// As in CUDA C, the length is not part of it. Pass that as another argument.
#[repr(transparent)]
pub struct Ptr<T>(u64, PhantomData<fn() -> T>);

impl<T: Pod> Ptr<T> {
    /// The address as a raw pointer.
    #[inline]
    pub fn as_ptr(self) -> *mut T {
        DevicePtr(self.0).as_ptr()
    }

    /// Borrows some of the buffer's elements.
    ///
    /// # Safety
    ///
    /// The range lies within a buffer of this launch. Nothing writes to it while the slice is in
    /// use, and that use ends before the block does.
    #[inline]
    pub unsafe fn slice<'a>(self, range: Range<usize>) -> &'a [T] {
        if range.is_empty() {
            // An empty buffer's address may be null.
            return &[];
        }
        // SAFETY: the caller's promise; device memory is always initialised.
        unsafe { slice::from_raw_parts(self.as_ptr().add(range.start), range.len()) }
    }

    /// Borrows some of the buffer's elements for writing.
    ///
    /// # Safety
    ///
    /// The range lies within a buffer that this launch may write. Nothing else reads or writes it
    /// while the slice is in use, and that use ends before the block does.
    #[inline]
    pub unsafe fn slice_mut<'a>(self, range: Range<usize>) -> &'a mut [T] {
        if range.is_empty() {
            return &mut [];
        }
        // SAFETY: the caller's promise; device memory is always initialised.
        unsafe { slice::from_raw_parts_mut(self.as_ptr().add(range.start), range.len()) }
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

// SAFETY: it is a `u64`, and using the address takes `unsafe`.
unsafe impl<T> Zeroable for Ptr<T> {}

// SAFETY: as above.
unsafe impl<T: 'static> Pod for Ptr<T> {}

impl<T> fmt::Debug for Ptr<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ptr({:#x})", self.0)
    }
}

/// The parameters of a [`RustKernel`](crate::RustKernel): a tuple of up to 16 [`Pod`] types, with
/// a [`Ptr`] for each buffer. This trait is sealed.
pub trait Parameters: Unpack {}

pub trait Unpack: Copy + 'static {
    const SIZES: &[usize];

    fn unpack(args: &PackedArgs) -> Self;
}

macro_rules! tuples {
    () => {
        impl Parameters for () {}

        impl Unpack for () {
            const SIZES: &[usize] = &[];

            fn unpack(_: &PackedArgs) {}
        }
    };
    ($first:ident $($rest:ident)*) => {
        impl<$first: Pod, $($rest: Pod),*> Parameters for ($first, $($rest,)*) {}

        impl<$first: Pod, $($rest: Pod),*> Unpack for ($first, $($rest,)*) {
            const SIZES: &[usize] = &[size_of::<$first>(), $(size_of::<$rest>()),*];

            fn unpack(args: &PackedArgs) -> Self {
                let mut args = args.iter();
                (next::<$first>(&mut args), $(next::<$rest>(&mut args),)*)
            }
        }

        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);

fn next<'a, T: Pod>(args: &mut impl Iterator<Item = &'a [u8]>) -> T {
    bytemuck::pod_read_unaligned(args.next().expect("the launch has too few arguments"))
}
