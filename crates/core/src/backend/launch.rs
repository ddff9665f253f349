//! A kernel and its arguments, as a back end sees them.

use std::ffi::c_void;
use std::fmt;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::{DevicePtr, KernelHandle, RawKernel, SecondForm};
use crate::LaunchConfig;

/// What the driver knows of a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The handle that launches it.
    pub handle: RawKernel,
    /// The most threads in a block, given its registers and launch bounds.
    pub threads_per_block: u32,
    /// The shared memory that it declares with a fixed size.
    pub static_shared_bytes: usize,
    /// The size of each parameter in bytes, where the driver tells them.
    pub parameters: Option<Vec<usize>>,
    /// The cluster size that its source declares.
    pub cluster: Option<[u32; 3]>,
    /// Its source leaves the cluster size to the launch, which must give one.
    pub needs_cluster: bool,
    /// Its image tells that it synchronises the whole grid.
    pub needs_cooperative: bool,
    /// The registers of each thread, on a device that has such a count.
    pub registers: Option<u32>,
    /// Each thread's stack and spilled registers in bytes, where the driver tells them.
    pub local_bytes: Option<usize>,
    /// The driver's own name for it, if other libraries can use that.
    pub native: Option<KernelHandle>,
    /// Its module may have variables that can be written, which no launch declares. It is then never
    /// [reordered](crate::StreamOptions::reorder()).
    pub has_variables: bool,
    /// How to make it fit for [overlap](crate::Config::overlap()), if that may be possible.
    pub second_form: Option<SecondForm>,
}

impl KernelInfo {
    /// A kernel with no limits of its own, unknown parameters, and perhaps variables.
    pub fn new(handle: RawKernel) -> Self {
        Self {
            handle,
            threads_per_block: u32::MAX,
            static_shared_bytes: 0,
            parameters: None,
            cluster: None,
            needs_cluster: false,
            needs_cooperative: false,
            registers: None,
            local_bytes: None,
            native: None,
            has_variables: true,
            second_form: None,
        }
    }
}

/// One launch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// What to run.
    pub kernel: RawKernel,
    /// In what shape.
    pub config: LaunchConfig,
    /// With which arguments.
    pub args: &'a PackedArgs,
}

impl<'a> Launch<'a> {
    /// Describes a launch.
    pub fn new(kernel: RawKernel, config: LaunchConfig, args: &'a PackedArgs) -> Self {
        Self { kernel, config, args }
    }

    /// With a kernel that waits for earlier work by itself, or else as an ordinary launch.
    #[inline]
    pub(crate) fn overlapping(mut self, kernel: Option<RawKernel>) -> Self {
        (self.kernel, self.config.overlap) = (kernel.unwrap_or(self.kernel), kernel.is_some());
        self
    }
}

/// A launch with its own copy of the arguments.
#[derive(Debug)]
pub struct OwnedLaunch(RawKernel, LaunchConfig, PackedArgs);

impl OwnedLaunch {
    /// The launch.
    pub fn borrow(&self) -> Launch<'_> {
        Launch::new(self.0, self.1, &self.2)
    }

    /// Each of them.
    pub fn borrow_all(launches: &[Self]) -> Vec<Launch<'_>> {
        launches.iter().map(Self::borrow).collect()
    }

    /// Makes this a copy of `launch`.
    #[inline]
    pub fn set(&mut self, launch: &Launch<'_>) {
        (self.0, self.1) = (launch.kernel, launch.config);
        match self.2.0.len() == launch.args.0.len() {
            true => self.2.0.copy_from_slice(&launch.args.0),
            false => self.2 = launch.args.clone(),
        }
    }

    /// The same, and returns whether it was something else.
    #[inline]
    pub(crate) fn replace(&mut self, launch: &Launch<'_>) -> bool {
        let differs = self.0 != launch.kernel
            || !self.2.has_values_of(launch.args)
            || self.1 != launch.config;
        if differs {
            self.set(launch);
        }
        differs
    }
}

impl From<Launch<'_>> for OwnedLaunch {
    fn from(launch: Launch<'_>) -> Self {
        Self(launch.kernel, launch.config, launch.args.clone())
    }
}

/// The bytes of a launch's arguments. A buffer is its 8-byte device address.
//
// Every launch crosses from one core to another, so this is compact: usual lists stay off the
// heap. Each argument starts with a word that has a tag in its low bits. Above the tag:
//
//   SMALL   the size, and the value in the word's high half
//   LARGE   the size; the value follows
//   BUFFER  the server's note; the address and the length follow
//   USED    the same, for a buffer that is declared and not passed
#[derive(Clone, Default)]
pub struct PackedArgs(SmallVec<[u64; 16]>);

const TAG_BITS: u32 = 2;
const TAG_MASK: u64 = (1 << TAG_BITS) - 1;
const SMALL: u64 = 0;
const LARGE: u64 = 1;
const BUFFER: u64 = 2;
const USED: u64 = 3;
const HIGH_HALF: usize = if cfg!(target_endian = "little") { 4 } else { 0 };

impl PackedArgs {
    /// An empty list.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends one argument.
    #[inline]
    pub fn push(&mut self, value: &[u8]) {
        let size = value.len() as u64;
        if size <= 4 {
            let mut word = (SMALL | size << TAG_BITS).to_ne_bytes();
            word[HIGH_HALF..][..value.len()].copy_from_slice(value);
            self.0.push(u64::from_ne_bytes(word));
        } else if size <= 8 {
            let mut word = [0; 8];
            word[..value.len()].copy_from_slice(value);
            self.0.push(LARGE | size << TAG_BITS);
            self.0.push(u64::from_ne_bytes(word));
        } else {
            let head = self.0.len();
            self.0.resize(head + 1 + value.len().div_ceil(8), 0);
            self.0[head] = LARGE | size << TAG_BITS;
            bytemuck::cast_slice_mut(&mut self.0[head + 1..])[..value.len()].copy_from_slice(value);
        }
    }

    /// Each argument's bytes, in order. They need not be aligned for the argument's type.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.passed().map(|entry| {
            let size = (entry[0] >> TAG_BITS) as usize;
            let bytes = bytemuck::cast_slice(entry);
            match entry[0] & TAG_MASK {
                SMALL => &bytes[HIGH_HALF..][..size & 7],
                LARGE => &bytes[8..][..size],
                _ => &bytes[8..16],
            }
        })
    }

    /// Calls `call` with an array of pointers to the arguments, as CUDA's and HIP's `kernelParams`.
    /// The pointers are for reading only, and only during the call.
    #[inline]
    pub fn with_pointers<R>(&self, call: impl FnOnce(*mut *mut c_void) -> R) -> R {
        const MOST: usize = 96;
        let pointers = self.iter().map(|bytes| bytes.as_ptr().cast_mut().cast());
        // Each argument has at least one word.
        if self.0.len() > MOST {
            return call(Vec::from_iter(pointers).as_mut_ptr());
        }
        let mut few = [MaybeUninit::<*mut c_void>::uninit(); MOST];
        few.iter_mut().zip(pointers).for_each(|(place, pointer)| _ = place.write(pointer));
        call(few.as_mut_ptr().cast())
    }

    #[inline]
    pub(crate) fn sizes(&self) -> impl Iterator<Item = usize> {
        self.passed().map(|entry| match entry[0] & TAG_MASK {
            SMALL => (entry[0] >> TAG_BITS) as usize & 7,
            LARGE => (entry[0] >> TAG_BITS) as usize,
            _ => 8,
        })
    }

    #[inline]
    pub(crate) fn words(&self) -> &[u64] {
        &self.0
    }

    /// Appends another list's [`words`](Self::words).
    #[inline]
    pub(crate) fn append(&mut self, words: &[u64]) {
        self.0.extend_from_slice(words);
    }

    /// Whether a kernel would get the same from both.
    #[inline]
    fn has_values_of(&self, other: &Self) -> bool {
        let is_alike =
            |(ours, theirs): (&[u64], &[u64])| match (ours[0] & TAG_MASK, theirs[0] & TAG_MASK) {
                (BUFFER, BUFFER) => ours[1] == theirs[1],
                (USED, USED) => true,
                _ => ours[0] == theirs[0] && (ours.len() == 1 || ours == theirs),
            };
        self.0.len() == other.0.len() && self.entries().zip(other.entries()).all(is_alike)
    }

    /// A little more than the arguments' size.
    #[inline]
    pub(crate) fn packed_bytes(&self) -> usize {
        size_of_val(self.0.as_slice())
    }

    /// Appends a buffer, with a note of up to 62 bits that the kernel does not see.
    #[inline]
    pub(crate) fn push_buffer(&mut self, address: DevicePtr, bytes: u64, note: u64) {
        self.push_region(BUFFER, address, bytes, note);
    }

    /// Appends a buffer that the server orders, and that is no argument of the kernel.
    #[inline]
    pub(crate) fn push_used(&mut self, address: DevicePtr, bytes: u64, note: u64) {
        self.push_region(USED, address, bytes, note);
    }

    #[inline(always)]
    fn push_region(&mut self, tag: u64, address: DevicePtr, bytes: u64, note: u64) {
        debug_assert!(note.leading_zeros() >= TAG_BITS, "the note does not fit");
        let (entry, len) = ([tag | note << TAG_BITS, address.0, bytes], self.0.len());
        if self.0.capacity() - len < entry.len() {
            self.grow();
        }
        // SAFETY: there is room for it. Three pushes would each ask where the words are.
        unsafe {
            self.0.as_mut_ptr().add(len).cast::<[u64; 3]>().write(entry);
            self.0.set_len(len + entry.len());
        }
    }

    #[cold]
    fn grow(&mut self) {
        self.0.reserve(self.0.capacity());
    }

    /// Each argument's bytes, or nothing for a buffer.
    pub(crate) fn values(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let both = self.passed().zip(self.iter());
        both.map(|(entry, bytes)| (entry[0] & TAG_MASK != BUFFER).then_some(bytes))
    }

    /// What [`push_buffer`](Self::push_buffer) and [`push_used`](Self::push_used) were given.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = (DevicePtr, u64, u64)> {
        self.regions().map(|entry| (DevicePtr(entry[1]), entry[2], entry[0] >> TAG_BITS))
    }

    /// For each of [`buffers`](Self::buffers), whether the kernel gets it as an argument.
    pub(crate) fn buffers_are_passed(&self) -> impl Iterator<Item = bool> {
        self.regions().map(|entry| entry[0] & TAG_MASK == BUFFER)
    }

    #[inline]
    fn regions(&self) -> impl Iterator<Item = &[u64]> {
        self.entries().filter(|entry| entry[0] & TAG_MASK >= BUFFER)
    }

    #[inline]
    fn passed(&self) -> impl Iterator<Item = &[u64]> {
        self.entries().filter(|entry| entry[0] & TAG_MASK != USED)
    }

    #[inline]
    fn entries(&self) -> impl Iterator<Item = &[u64]> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let head = *rest.first()?;
            let words = match head & TAG_MASK {
                SMALL => 1,
                LARGE => 1 + ((head >> TAG_BITS) as usize).div_ceil(8),
                _ => 3,
            };
            rest.split_off(..words)
        })
    }
}

impl fmt::Debug for PackedArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_of_every_size_come_back_between_buffers() {
        let mut packed = PackedArgs::new();
        let mut expected = Vec::new();
        for size in 0..40u8 {
            let value: Vec<u8> = (0..size).map(|i| 255 - i).collect();
            packed.push(&value);
            packed.push_buffer(DevicePtr(size.into()), 7, (1 << 62) - 1);
            expected.extend([value, u64::from(size).to_ne_bytes().to_vec()]);
        }
        assert_eq!(packed.iter().collect::<Vec<_>>(), expected);
        assert!(packed.buffers().eq((0..40).map(|i| (DevicePtr(i), 7, (1 << 62) - 1))));
    }

    #[test]
    fn lists_are_alike_only_if_a_kernel_gets_the_same_from_both() {
        let list = |[address, note, used, small, large]: [u8; 5]| {
            let mut packed = PackedArgs::new();
            packed.push_buffer(DevicePtr(address.into()), note.into(), note.into());
            packed.push_used(DevicePtr(used.into()), 1, 1);
            packed.push(&[small]);
            packed.push(&[[0; 11], [large; 11]].concat());
            packed
        };
        let changed = |at| list(std::array::from_fn(|index| u8::from(index == at)));
        let alike = [0, 1, 2, 3, 4].map(|at| list([0; 5]).has_values_of(&changed(at)));
        assert_eq!(alike, [false, true, true, false, false]);
    }

    #[test]
    fn each_argument_has_its_pointer_however_many_there_are() {
        for count in [0, 1, 96, 97, 200u8] {
            let mut packed = PackedArgs::new();
            (0..count).for_each(|value| packed.push(&[value]));
            // SAFETY: there is a pointer to a byte for each argument.
            let read =
                |all: *mut *mut c_void, at: u8| unsafe { *(*all.add(at.into())).cast::<u8>() };
            assert!(packed.with_pointers(|all| (0..count).all(|at| read(all, at) == at)));
        }
    }

    #[test]
    fn a_used_buffer_is_a_buffer_and_no_argument() {
        let mut packed = PackedArgs::new();
        packed.push_used(DevicePtr(16), 1, 5);
        packed.push(&[9]);
        packed.push_buffer(DevicePtr(32), 2, 6);
        packed.push_used(DevicePtr(48), 3, 7);
        assert_eq!(packed.iter().collect::<Vec<_>>(), [&[9][..], &32u64.to_ne_bytes()]);
        assert!(packed.sizes().eq([1, 8]) && packed.values().eq([Some(&[9][..]), None]));
        assert!(packed.buffers().eq((1..4).map(|i| (DevicePtr(16 * i), i, 4 + i))));
        assert!(packed.buffers_are_passed().eq([false, true, false]));
    }
}
