//! Code objects, and the bundles of them that `hipcc --genco` makes.
//!
//! HIP has no call that gives a kernel's parameters, but each code object describes its own:
//! <https://llvm.org/docs/AMDGPUUsage.html#code-object-metadata>.

use std::collections::BTreeMap;

use rmpv::Value;
use streamfence_core::Result;
use streamfence_core::backend::support::{Image, bad_image, check_elf, elf_note};

const EM_AMDGPU: u16 = 224;
const NT_AMDGPU_METADATA: u32 = 32;
const ELF: &[u8] = b"\x7fELF";
const BUNDLE: &[u8] = b"__CLANG_OFFLOAD_BUNDLE__";
const COMPRESSED_BUNDLE: &[u8] = b"CCOB";

/// The size of each parameter of each kernel.
pub(crate) type Signatures = BTreeMap<String, Vec<usize>>;

/// The image for the runtime, and what it says of its kernels on `architecture`.
pub(crate) fn prepare(bytes: &[u8], architecture: &str) -> Result<(Image, Signatures)> {
    let truncated = || bad_image(format!("its {} bytes are a truncated bundle", bytes.len()));
    let image = Image::new(bytes);
    let signatures = if bytes.starts_with(ELF) {
        signatures(&image)?
    } else if bytes.starts_with(BUNDLE) {
        let entries = entries(bytes).ok_or_else(truncated)?;
        let ours =
            |id: &[u8]| id.split(|c| b"-:".contains(c)).any(|w| w == architecture.as_bytes());
        match entries.iter().find(|(id, code)| ours(id) && code.starts_with(ELF)) {
            Some((_, code)) => signatures(&Image::new(code))?,
            // The runtime may still find a generic target that fits.
            None => Signatures::new(),
        }
    } else if bytes.starts_with(COMPRESSED_BUNDLE) {
        compressed_size(bytes).filter(|&size| size <= bytes.len()).ok_or_else(truncated)?;
        Signatures::new()
    } else {
        let what = if bytes.is_empty() { "empty" } else { "not an AMD code object or bundle" };
        return Err(bad_image(format!("it is {what}; compile the source for {architecture}")));
    };
    Ok((image, signatures))
}

/// Takes a little-endian number of `width` bytes from the front.
fn take(bytes: &mut &[u8], width: usize) -> Option<usize> {
    let mut number = [0; 8];
    number[..width].copy_from_slice(bytes.split_off(..width)?);
    u64::from_le_bytes(number).try_into().ok()
}

/// Each entry's target and code: <https://clang.llvm.org/docs/ClangOffloadBundler.html>.
fn entries(bundle: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let table = &mut &bundle[BUNDLE.len()..];
    (0..take(table, 8)?)
        .map(|_| {
            let (offset, size, id_size) = (take(table, 8)?, take(table, 8)?, take(table, 8)?);
            Some((table.split_off(..id_size)?, bundle.get(offset..)?.get(..size)?))
        })
        .collect()
}

/// The first version of the format has no total size, so only its header can be checked.
fn compressed_size(bundle: &[u8]) -> Option<usize> {
    let header = &mut &bundle[COMPRESSED_BUNDLE.len()..];
    let (version, _method) = (take(header, 2)?, take(header, 2)?);
    match version {
        ..2 => Some(20),
        2 => take(header, 4),
        _ => take(header, 8),
    }
}

fn signatures(code: &Image) -> Result<Signatures> {
    check_elf(code, EM_AMDGPU, "code object")?;
    let metadata = elf_note(code, "AMDGPU", NT_AMDGPU_METADATA)
        .and_then(|mut note| rmpv::decode::read_value(&mut note).ok())
        .unwrap_or(Value::Nil);
    let signature = |kernel: &Value| {
        // The runtime fills in the hidden arguments.
        let sizes = (kernel[".args"].as_array().into_iter().flatten())
            .filter(|arg| !arg[".value_kind"].as_str().unwrap_or("").starts_with("hidden_"))
            .map(|arg| arg[".size"].as_u64()?.try_into().ok());
        Some((kernel[".name"].as_str()?.to_owned(), sizes.collect::<Option<_>>()?))
    };
    Ok(metadata["amdhsa.kernels"].as_array().into_iter().flatten().filter_map(signature).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(bytes: &[u8]) -> String {
        prepare(bytes, "gfx90a").unwrap_err().to_string()
    }

    fn bundle(id: &str, code: &[u8]) -> Vec<u8> {
        let table = [1, BUNDLE.len() + 32 + id.len(), code.len(), id.len()];
        [BUNDLE, table.map(|n| (n as u64).to_le_bytes()).as_flattened(), id.as_bytes(), code]
            .concat()
    }

    #[test]
    fn foreign_images_are_named() {
        assert!(refusal(b"").contains("empty"));
        assert!(refusal(b".version 8.0").contains("not an AMD code object"));
    }

    #[test]
    fn a_bundle_cut_anywhere_is_refused() {
        let plain = bundle("host-x86_64", b"code");
        let compressed = [COMPRESSED_BUNDLE, &[2, 0, 1, 0, 30, 0, 0, 0], &[0; 18]].concat();
        for (whole, magic) in [(plain, BUNDLE), (compressed, COMPRESSED_BUNDLE)] {
            prepare(&whole, "gfx90a").unwrap();
            assert!((magic.len()..whole.len()).all(|n| refusal(&whole[..n]).contains("truncated")));
        }
    }

    #[test]
    #[ignore = "needs ROCm"]
    fn hiprtc_code_objects_tell_their_parameters_and_show_any_cut() {
        let source = r#"struct Three { char bytes[3]; };
            extern "C" __global__ void none() {}
            extern "C" __global__ void some(char a, int* b, Three c) { b[blockDim.x] = a; }"#;
        let expected = Signatures::from([("none".into(), vec![]), ("some".into(), vec![1, 8, 3])]);
        let code = crate::compile(source, &Default::default(), "gfx90a").unwrap();
        for image in [&code, &bundle("hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-", &code)] {
            assert_eq!(prepare(image, "gfx90a").unwrap().1, expected);
        }
        assert!((ELF.len()..code.len()).all(|n| refusal(&code[..n]).contains("truncated")));
    }
}
