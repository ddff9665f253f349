//! Telling PTX, cubins and fatbins apart, and readying each for the driver.

use streamfence_core::Result;
use streamfence_core::backend::support::{Image, bad_image, check_elf};

const EM_CUDA: u16 = 190;
const FATBIN_MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();

pub(crate) fn prepare(bytes: &[u8]) -> Result<Image> {
    if bytes.starts_with(b"\x7fELF") {
        let image = Image::new(bytes);
        check_elf(&image, EM_CUDA, "cubin")?;
        Ok(image)
    } else if bytes.starts_with(&FATBIN_MAGIC) {
        match fatbin_size(bytes) {
            Some(size) if size <= bytes.len() as u64 => Ok(Image::new(bytes)),
            _ => Err(bad_image(format!("its {} bytes are a truncated fatbin", bytes.len()))),
        }
    } else {
        ptx(bytes).map(|text| Image::new(&text))
    }
}

/// After the magic and a version, the header has its own size and that of the contents.
fn fatbin_size(bytes: &[u8]) -> Option<u64> {
    let header = u16::from_le_bytes(*bytes.get(6..)?.first_chunk()?);
    u64::from_le_bytes(*bytes.get(8..)?.first_chunk()?).checked_add(header.into())
}

/// The assembler takes nothing but ASCII, even in comments.
fn ptx(bytes: &[u8]) -> Result<Vec<u8>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let text = &bytes[..end];
    let holds = |word: &[u8]| text.windows(word.len()).any(|window| window == word);
    if text.trim_ascii().is_empty() {
        return Err(bad_image("it is empty; pass PTX, a cubin or a fatbin"));
    }
    if text.contains(&0) || !holds(b".version") {
        return Err(bad_image(if holds(b"__global__") {
            "it is CUDA C source; compile it instead"
        } else {
            "it is not PTX, a cubin or a fatbin; compile the source for this device"
        }));
    }
    let kept = text.iter().filter(|&&byte| byte != b'\r');
    Ok(kept.map(|&byte| if byte.is_ascii() { byte } else { b'?' }).chain([b'\n']).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(bytes: &[u8]) -> String {
        prepare(bytes).unwrap_err().to_string()
    }

    #[test]
    fn ptx_as_editors_save_it_becomes_plain_ascii() {
        let image = prepare("\u{feff}// é\r\n.version 8.0\0\0".as_bytes()).unwrap();
        assert_eq!(image.bytes(), b"// ??\n.version 8.0\n");
    }

    #[test]
    fn what_is_not_an_image_is_named() {
        assert!(refusal(b"").contains("empty"));
        assert!(refusal(b"\n\0").contains("empty"));
        assert!(refusal(b"__global__ void k() {}").contains("compile it"));
        assert!(refusal(b".version\0 8.0").contains("not PTX"));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_host_program_is_not_a_cubin() {
        assert!(refusal(&std::fs::read("/bin/sh").unwrap()).contains("another processor"));
    }

    #[test]
    fn a_fatbin_cut_anywhere_is_refused() {
        let whole = [&FATBIN_MAGIC[..], &[1, 0, 16, 0], &8u64.to_le_bytes(), &[7; 8]].concat();
        assert_eq!(prepare(&whole).unwrap().bytes(), whole);
        (4..whole.len()).for_each(|end| assert!(refusal(&whole[..end]).contains("truncated")));
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_cubin_cut_anywhere_is_refused() {
        let source = r#"extern "C" __global__ void k(int* x) {
            __shared__ int s[8192];
            s[*x] = 1;
            __syncthreads();
            *x = s[threadIdx.x];
        }"#;
        for architecture in ["sm_75", "sm_90"] {
            let whole = crate::compile(source, &Default::default(), architecture).unwrap();
            prepare(&whole).unwrap();
            (4..whole.len()).for_each(|end| assert!(refusal(&whole[..end]).contains("truncated")));
        }
    }
}
