//! The stand-in's code objects: an AMD ELF file with AMD's metadata note, whose code is an image
//! of the back end underneath.

use rmpv::Value;

const HEADER: &[u8] = b"\x7fELF\x02\x01\x01\x40\x03\0\0\0\0\0\0\0\x03\0\xe0\0\x01\0\0\0";
const HEADER_SIZE: usize = 64;
const SEGMENT_SIZE: usize = 56;
const PT_LOAD: u64 = 1;
const PT_NOTE: u64 = 4;

fn map<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Map(entries.map(|(key, value)| (key.into(), value)).into())
}

fn note(kernels: &[(&str, Vec<usize>)]) -> Vec<u8> {
    let arg = |kind: &str, size: usize| map([(".value_kind", kind.into()), (".size", size.into())]);
    let kernels = kernels.iter().map(|(name, sizes)| {
        let args = sizes.iter().map(|&size| arg("by_value", size));
        let args = args.chain([arg("hidden_block_count_x", 4)]).collect();
        map([(".name", (*name).into()), (".args", Value::Array(args))])
    });
    let mut metadata = Vec::new();
    let root = map([("amdhsa.kernels", Value::Array(kernels.collect()))]);
    rmpv::encode::write_value(&mut metadata, &root).unwrap();
    let sizes_and_type = [7, metadata.len() as u32, 32].map(u32::to_le_bytes);
    let mut note = [sizes_and_type.as_flattened(), b"AMDGPU\0\0", &metadata].concat();
    note.resize(note.len().next_multiple_of(4), 0);
    note
}

pub fn wrap(code: &[u8], kernels: &[(&str, Vec<usize>)]) -> Vec<u8> {
    let note = note(kernels);
    let mut file = HEADER.to_vec();
    // The entry point, the two tables' offsets and the flags; then the tables' sizes.
    file.extend([0, HEADER_SIZE as u64, 0].map(u64::to_le_bytes).as_flattened());
    file.extend([0; 4]);
    file.extend(
        [HEADER_SIZE as u16, SEGMENT_SIZE as u16, 2, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
    );
    let mut offset = (HEADER_SIZE + 2 * SEGMENT_SIZE) as u64;
    for (kind, size) in [(PT_NOTE, note.len() as u64), (PT_LOAD, code.len() as u64)] {
        file.extend([kind, offset, 0, 0, size, size, 4].map(u64::to_le_bytes).as_flattened());
        offset += size;
    }
    [&file, &note, code].concat()
}

/// The code in an image from [`wrap`].
///
/// # Safety
///
/// The image must be a whole ELF file or bundle. Like HIP, this trusts the sizes in it.
pub unsafe fn unwrap<'a>(image: *const u8) -> Option<&'a [u8]> {
    // SAFETY: the caller's promise. The first byte that differs ends the comparison.
    unsafe {
        let word = |at: usize| image.add(at).cast::<u64>().read_unaligned() as usize;
        let load = HEADER_SIZE + SEGMENT_SIZE;
        let ours = HEADER.iter().enumerate().all(|(at, &byte)| *image.add(at) == byte)
            && word(40) == 0
            && word(load) == PT_LOAD as usize;
        ours.then(|| std::slice::from_raw_parts(image.add(word(load + 8)), word(load + 32)))
    }
}
