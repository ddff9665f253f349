//! Module images. Drivers take them with no length, so a cut one must never reach a driver.

use std::ffi::c_void;
use std::fmt::Display;

use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::{Error, ErrorKind, Result};

/// A copy of an image that is aligned for any header, and has a NUL after it.
#[derive(Debug)]
pub struct Image {
    words: Vec<u64>,
    len: usize,
}

impl Image {
    /// Copies `bytes`.
    pub fn new(bytes: &[u8]) -> Self {
        let mut words = vec![0; bytes.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words, len: bytes.len() }
    }

    /// The image, without the NUL.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }

    /// Its address, for the driver.
    pub fn as_ptr(&self) -> *const c_void {
        self.words.as_ptr().cast()
    }
}

/// The error for an image that cannot be loaded.
pub fn bad_image(reason: impl Display) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("cannot load the image: {reason}"))
}

/// Checks that an ELF file is whole and for `machine`, whose files are called `what`.
pub fn check_elf(image: &Image, machine: u16, what: &str) -> Result<()> {
    let (bytes, order) = (image.bytes(), LittleEndian);
    let damaged = |cause: &dyn Display| {
        let size = bytes.len();
        bad_image(format!("its {size} bytes are a truncated or damaged {what} ({cause})"))
    };
    let header = FileHeader64::<LittleEndian>::parse(bytes).map_err(|cause| damaged(&cause))?;
    let found = u16::from_le_bytes([bytes[18], bytes[19]]);
    if found != machine {
        return Err(bad_image(format!(
            "it is an ELF file for another processor (machine {found}), not a {what}; \
             compile the source for this device"
        )));
    }
    for section in header.section_headers(order, bytes).map_err(|cause| damaged(&cause))? {
        // Vendors' own section types may describe memory that takes no room in the file.
        const FIRST_VENDOR_TYPE: u32 = 0x6000_0000;
        if section.sh_type(order).0 < FIRST_VENDOR_TYPE {
            section.data(order, bytes).map_err(|cause| damaged(&cause))?;
        }
    }
    for segment in header.program_headers(order, bytes).map_err(|cause| damaged(&cause))? {
        segment.data(order, bytes).map_err(|()| damaged(&"a segment lies past the end"))?;
    }
    Ok(())
}

/// The contents of an ELF file's first note with that owner and type.
pub fn elf_note<'a>(image: &'a Image, owner: &str, kind: u32) -> Option<&'a [u8]> {
    let (bytes, order) = (image.bytes(), LittleEndian);
    let segments = FileHeader64::<LittleEndian>::parse(bytes).ok()?.program_headers(order, bytes);
    (segments.ok()?.iter().filter_map(|segment| segment.notes(order, bytes).ok()?))
        .flat_map(|notes| notes.map_while(Result::ok))
        .find(|note| note.name() == owner.as_bytes() && note.n_type(order).0 == kind)
        .map(|note| note.desc())
}
