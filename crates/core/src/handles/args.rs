//! The arguments of a launch.

use std::fmt;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use crate::Buffer;
use crate::backend::PackedArgs;
use crate::handles::buffer::Access;
use crate::memory::Mode;
use crate::server::commands::Operands;

/// One argument of a kernel:
///
/// | argument | the kernel gets | and may |
/// |---|---|---|
/// | a plain value, such as `2.0f32` or a `Pod` struct | its bytes | |
/// | `&buffer` | a pointer | read |
/// | `&mut buffer`, [`buffer.read_write()`](Buffer::read_write) | a pointer | read and write |
/// | [`buffer.overwrite()`](Buffer::overwrite) | a pointer | write all of it, and read none |
/// | [`buffer.unordered()`](Buffer::unordered) | a pointer | read and write what no other stream's unordered use races for |
pub trait KernelArg: sealed::Append {}

/// All the arguments of a kernel: a tuple of up to 24 [`KernelArg`]s, or [`Args`].
pub trait KernelArgs: sealed::AppendAll {}

mod sealed {
    use super::Args;

    pub trait Append {
        fn append<'a>(self, args: &mut Args<'a>)
        where
            Self: 'a;
    }

    pub trait AppendAll {
        fn append_all<'a>(self, args: &mut Args<'a>)
        where
            Self: 'a;

        /// Lends them as a list, which is made in place or not at all.
        #[inline]
        fn with_list<T>(self, borrow: impl FnOnce(&mut Args<'_>) -> T) -> T
        where
            Self: Sized,
        {
            let mut list = Args::new();
            self.append_all(&mut list);
            borrow(&mut list)
        }
    }
}

/// A buffer, and what a kernel does to it.
#[derive(Clone, Copy)]
pub struct BufferArg<'a>(pub(crate) Access<'a>);

/// The kernel reads it.
impl<'a, T> From<&'a Buffer<T>> for BufferArg<'a> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self(buffer.access(Mode::Read))
    }
}

/// The kernel reads and writes it.
impl<'a, T> From<&'a mut Buffer<T>> for BufferArg<'a> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Buffer::read_write(buffer)
    }
}

/// A list of arguments that is built at run time.
///
/// ```
/// # use streamfence::{Args, LaunchConfig};
/// # let stream = streamfence::open("auto")?.stream()?;
/// let source = r#"extern "C" __global__ void sum(const int* a, const int* b, int* to) {
///     *to = *a + *b;
/// }"#;
/// let sum = stream.device().compile(source)?.kernel("sum")?;
/// let (inputs, output) = ([stream.upload(&[1])?, stream.upload(&[2])?], stream.alloc::<i32>(1)?);
///
/// let mut args = Args::new();
/// for input in &inputs {
///     args.push(input);
/// }
/// args.push(output.overwrite());
/// // SAFETY: the arguments match, and the one thread touches one element of each.
/// unsafe { stream.launch(&sum, LaunchConfig::new([1; 3], [1; 3]), args)? };
/// assert_eq!(stream.download(&output)?.wait_sync()?, [3]);
/// # Ok::<(), streamfence::BoxError>(())
/// ```
#[derive(Clone, Default)]
pub struct Args<'a> {
    pub(crate) packed: PackedArgs,
    pub(crate) buffers: SmallVec<[Access<'a>; 8]>,
}

impl<'a> Args<'a> {
    /// An empty list.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends an argument.
    #[inline]
    pub fn push(&mut self, arg: impl KernelArg + 'a) -> &mut Self {
        arg.append(self);
        self
    }

    /// Appends one argument whose size is known only at run time. The bytes are copied.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.packed.push(bytes);
        self
    }

    /// Declares a buffer that the kernel reaches some other way than as an argument: through a
    /// struct, a table of pointers, a tensor map or a [global](crate::Module::global). It is
    /// ordered, kept alive and marked like one that is passed, and takes no place among the
    /// arguments.
    ///
    /// ```
    /// # use streamfence::{Args, LaunchConfig};
    /// # let stream = streamfence::open("auto")?.stream()?;
    /// let source = r#"extern "C" __global__ void copy(int* const* table) {
    ///     *table[1] = *table[0];
    /// }"#;
    /// let copy = stream.device().compile(source)?.kernel("copy")?;
    /// let (from, mut to) = (stream.upload(&[7])?, stream.zeros::<i32>(1)?);
    /// let table = stream.upload(&[from.address().0, to.address().0])?;
    ///
    /// let mut args = Args::new();
    /// args.push(&table).uses(&from).uses(&mut to);
    /// // SAFETY: the argument matches, and both buffers in the table are declared.
    /// unsafe { stream.launch(&copy, LaunchConfig::new([1; 3], [1; 3]), args)? };
    /// assert_eq!(stream.download(&to)?.wait_sync()?, [7]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    #[inline]
    pub fn uses(&mut self, buffer: impl Into<BufferArg<'a>>) -> &mut Self {
        let BufferArg(access) = buffer.into();
        self.packed.push_used(
            access.region.address,
            access.region.bytes as u64,
            Operands::note(access.region, access.mode),
        );
        self.buffers.push(access);
        self
    }

    #[inline]
    pub(crate) fn extend(&mut self, args: impl KernelArgs + 'a) {
        args.append_all(self);
    }

    #[inline]
    fn push_buffer(&mut self, access: Access<'a>) {
        self.packed.push_buffer(
            access.region.address,
            access.region.bytes as u64,
            Operands::note(access.region, access.mode),
        );
        self.buffers.push(access);
    }
}

macro_rules! arg {
    ([$($generics:tt)*] $type:ty, |$arg:ident, $args:ident| $body:expr) => {
        impl<$($generics)*> KernelArg for $type {}

        impl<$($generics)*> sealed::Append for $type {
            #[inline]
            fn append<'a>(self, $args: &mut Args<'a>)
            where
                Self: 'a,
            {
                let $arg = self;
                $body
            }
        }
    };
}

arg!([T: NoUninit] T, |value, args| args.packed.push(bytemuck::bytes_of(&value)));
arg!([T] &Buffer<T>, |buffer, args| args.push_buffer(buffer.access(Mode::Read)));
arg!([T] &mut Buffer<T>, |buffer, args| args.push_buffer(buffer.access(Mode::ReadWrite)));
arg!([] BufferArg<'_>, |buffer, args| args.push_buffer(buffer.0));

macro_rules! tuples {
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
    (@one $($arg:ident)*) => {
        impl<$($arg: KernelArg),*> KernelArgs for ($($arg,)*) {}

        impl<$($arg: KernelArg),*> sealed::AppendAll for ($($arg,)*) {
            #[inline]
            #[allow(non_snake_case, unused_variables)]
            fn append_all<'a>(self, args: &mut Args<'a>)
            where
                Self: 'a,
            {
                let ($($arg,)*) = self;
                $($arg.append(args);)*
            }
        }
    };
}

tuples!(A B C D E F G H I J K L M N O P Q R S T U V W X);

impl KernelArgs for &Args<'_> {}

impl sealed::AppendAll for &Args<'_> {
    fn append_all<'a>(self, args: &mut Args<'a>)
    where
        Self: 'a,
    {
        args.packed.append(self.packed.words());
        args.buffers.extend_from_slice(&self.buffers);
    }
}

impl KernelArgs for Args<'_> {}

impl sealed::AppendAll for Args<'_> {
    fn append_all<'a>(self, args: &mut Args<'a>)
    where
        Self: 'a,
    {
        args.packed.append(self.packed.words());
        args.buffers.extend_from_slice(&self.buffers);
    }

    #[inline]
    fn with_list<T>(mut self, borrow: impl FnOnce(&mut Args<'_>) -> T) -> T {
        borrow(&mut self)
    }
}

impl fmt::Debug for Args<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Args").field(&self.packed).finish()
    }
}

impl fmt::Debug for BufferArg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} bytes", self.0.mode, self.0.region.bytes)
    }
}
