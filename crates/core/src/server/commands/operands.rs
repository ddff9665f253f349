//! The one record of the device memory that a command touches.

use crate::Error;
use crate::backend::{DevicePtr, PackedArgs};
use crate::memory::{Mode, Poison, Region, Stripes};

/// In the order of their numbers.
const MODES: [Mode; 4] = [Mode::Read, Mode::ReadWrite, Mode::Overwrite, Mode::Unordered];

/// A command's buffers, in the order in which they were declared. Submitting makes this from the
/// very list that orders the command, and the command finds its addresses here.
#[derive(Default)]
pub(crate) struct Operands {
    /// For a launch, all its arguments.
    packed: PackedArgs,
    /// Present if only these rows of its destination and its source are touched.
    rows: Option<Box<[Stripes; 2]>>,
}

impl Operands {
    /// What a list of arguments must keep of a buffer besides its bytes.
    #[inline]
    pub(crate) fn note(region: Region, mode: Mode) -> u64 {
        region.owner << 2 | mode as u64
    }

    #[inline]
    pub(crate) fn of_launch(packed: PackedArgs) -> Self {
        Self { packed, rows: None }
    }

    /// Appends a launch's arguments, as their [`words`](PackedArgs::words).
    #[inline]
    pub(crate) fn append(&mut self, words: &[u64]) {
        self.packed.append(words);
    }

    pub(crate) fn of(accesses: impl IntoIterator<Item = (Region, Mode)>) -> Self {
        let mut packed = PackedArgs::new();
        for (region, mode) in accesses {
            packed.push_buffer(region.address, region.bytes as u64, Self::note(region, mode));
        }
        Self::of_launch(packed)
    }

    pub(crate) fn with_rows(self, rows: [Stripes; 2]) -> Self {
        Self { rows: Some(Box::new(rows)), ..self }
    }

    #[inline]
    pub(super) fn args(&self) -> &PackedArgs {
        &self.packed
    }

    pub(crate) fn rows(&self) -> Option<[Stripes; 2]> {
        self.rows.as_deref().copied()
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = DevicePtr> {
        self.declared().map(|(region, _)| region.address)
    }

    /// The first `N` buffers.
    pub(super) fn regions<const N: usize>(&self) -> [Region; N] {
        let mut declared = self.declared();
        [(); N].map(|()| declared.next().expect("the command was submitted with them").0)
    }

    /// Lazy, since a healthy device never looks. Rows count with their gaps.
    #[inline]
    pub(crate) fn accesses(&self) -> impl Iterator<Item = (Region, Mode)> {
        self.declared().filter(|(region, _)| region.bytes > 0)
    }

    /// The cause behind the first poisoned bytes that the command reads.
    #[inline]
    pub(crate) fn find_poison(&self, poison: &Poison) -> Option<Error> {
        match self.rows() {
            None => poison.read(self.accesses()),
            Some([_, from]) => poison.read_stripes(from, self.regions::<2>()[1].owner),
        }
    }

    /// Poisons what the command was to write if it failed, and clears that if it did not.
    #[inline]
    pub(crate) fn settle_poison(&self, poison: &Poison, failure: Option<&Error>) {
        match self.rows() {
            None => poison.write(self.accesses(), failure),
            Some([to, _]) => poison.write_stripes(to, self.regions::<1>()[0].owner, failure),
        }
    }

    #[inline]
    fn declared(&self) -> impl Iterator<Item = (Region, Mode)> {
        self.packed.buffers().map(|(address, bytes, note)| {
            let mode = MODES[note as usize & 3];
            (Region { address, bytes: bytes as usize, owner: note >> 2 }, mode)
        })
    }
}
