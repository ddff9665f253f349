//! Telling PTX, cubins and fatbins apart, and readying each for the driver.

use streamfence_core::Result;
use streamfence_core::backend::support::{Image, bad_image, check_elf};

const EM_CUDA: u16 = 190;
const FATBIN_MAGIC: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
/// Follows a cubin that has its PTX with it. Eight bytes of length come next, and then the text.
const PTX_MARK: &[u8] = b"\x7fstreamfence-ptx";

#[derive(Debug)]
pub(crate) struct Prepared<'a> {
    /// What the driver is given.
    pub(crate) code: Image,
    /// What it was assembled from, if it is a cubin that says.
    pub(crate) ptx: Option<&'a str>,
}

pub(crate) fn prepare(bytes: &[u8]) -> Result<Prepared<'_>> {
    if bytes.starts_with(b"\x7fELF") {
        let (cubin, ptx) = split_ptx(bytes)?;
        let code = Image::new(cubin);
        check_elf(&code, EM_CUDA, "cubin")?;
        return Ok(Prepared { code, ptx });
    }
    let code = if bytes.starts_with(&FATBIN_MAGIC) {
        match fatbin_size(bytes) {
            Some(size) if size <= bytes.len() as u64 => Ok(Image::new(bytes)),
            _ => Err(bad_image(format!("its {} bytes are a truncated fatbin", bytes.len()))),
        }
    } else {
        ptx(bytes).map(|text| Image::new(&text))
    }?;
    Ok(Prepared { code, ptx: None })
}

/// Puts the PTX beyond the cubin's last part, where vendors' tools and older releases do not look.
pub(crate) fn append_ptx(cubin: &mut Vec<u8>, ptx: &[u8]) {
    if cubin_size(cubin) == Some(cubin.len()) {
        cubin.extend([PTX_MARK, &(ptx.len() as u64).to_le_bytes(), ptx].concat());
    }
}

fn split_ptx(bytes: &[u8]) -> Result<(&[u8], Option<&str>)> {
    let parts = cubin_size(bytes).and_then(|size| bytes.split_at_checked(size));
    let is_marked =
        |rest: &[u8]| !rest.is_empty() && rest.iter().zip(PTX_MARK).all(|(a, b)| a == b);
    let Some((cubin, rest)) = parts.filter(|(_, rest)| is_marked(rest)) else {
        return Ok((bytes, None));
    };
    let text = || {
        let (length, rest) = rest.get(PTX_MARK.len()..)?.split_first_chunk()?;
        rest.get(..u64::from_le_bytes(*length).try_into().ok()?)
    };
    let cut = || bad_image(format!("its {} bytes are a truncated cubin", bytes.len()));
    Ok((cubin, str::from_utf8(text().ok_or_else(cut)?).ok()))
}

/// A cubin ends with its table of segments, or that of sections.
fn cubin_size(bytes: &[u8]) -> Option<usize> {
    let half = |at: usize| Some(u64::from(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?)));
    let end = |offset: usize, shape: usize| {
        let start = u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?);
        start.checked_add(half(shape)? * half(shape + 2)?)
    };
    end(32, 54)?.max(end(40, 58)?).try_into().ok()
}

/// After the magic and a version, the header has its own size and that of the contents.
fn fatbin_size(bytes: &[u8]) -> Option<u64> {
    let header = u16::from_le_bytes(*bytes.get(6..)?.first_chunk()?);
    u64::from_le_bytes(*bytes.get(8..)?.first_chunk()?).checked_add(header.into())
}

/// The architectures that an image was compiled for, as far as it says.
pub(crate) fn architectures(bytes: &[u8]) -> Vec<String> {
    let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let mut names = Vec::new();
    if bytes.starts_with(b"\x7fELF") {
        // Version 8 of the ABI moved the number up a byte in the header's flags.
        let shift = if bytes.get(8).is_some_and(|&version| version >= 8) { 8 } else { 0 };
        names.extend(word(48).map(|flags| format!("sm_{}", flags >> shift & 0xff)));
    } else if bytes.starts_with(&FATBIN_MAGIC) {
        // Each entry has its kind, the sizes of its header and its code, and then its architecture.
        let (mut at, end) = (16, fatbin_size(bytes).unwrap_or(0) as usize);
        while at < end
            && let [Some(kind), Some(header @ 1..), Some(code), Some(number)] =
                [0, 4, 8, 28].map(|offset| word(at + offset))
        {
            names.push(format!("{}_{number}", if kind & 0xffff == 1 { "compute" } else { "sm" }));
            at += header + code;
        }
    } else {
        let text = String::from_utf8_lossy(bytes);
        let target = text.lines().find_map(|line| line.trim().strip_prefix(".target"));
        names.extend(target.and_then(|rest| rest.split(',').next()).map(|name| name.trim().into()));
    }
    names
}

/// The assembler takes nothing but ASCII, even in comments.
fn ptx(bytes: &[u8]) -> Result<Vec<u8>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let text = &bytes[..end];
    let holds = |word: &[u8]| memchr::memmem::find(text, word).is_some();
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
    use streamfence_core::CompileOptions;
    use streamfence_core::backend::support::split_instances;

    use super::*;

    fn refusal(bytes: &[u8]) -> String {
        prepare(bytes).unwrap_err().to_string()
    }

    #[test]
    fn ptx_as_editors_save_it_becomes_plain_ascii() {
        let image = prepare("\u{feff}// é\r\n.version 8.0\0\0".as_bytes()).unwrap();
        assert_eq!(image.code.bytes(), b"// ??\n.version 8.0\n");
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
        assert_eq!(prepare(&whole).unwrap().code.bytes(), whole);
        (4..whole.len()).for_each(|end| assert!(refusal(&whole[..end]).contains("truncated")));
    }

    #[test]
    fn ptx_and_fatbins_tell_their_architectures() {
        assert_eq!(architectures(b".version 8.0\n.target sm_90a, debug\n"), ["sm_90a"]);
        let entry = |kind, number| [kind, 32, 4, 0, 0, 0, 0, number, 7].map(u32::to_le_bytes);
        let entries = [entry(2, 80), entry(1, 90)].concat().concat();
        let whole = [&FATBIN_MAGIC[..], &[1, 0, 16, 0], &72u64.to_le_bytes(), &entries].concat();
        assert_eq!(architectures(&whole), ["sm_80", "compute_90"]);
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
            let Prepared { code, ptx } = prepare(&whole).unwrap();
            assert_eq!(ptx.is_some(), architecture == "sm_90");
            assert_eq!(architectures(&whole), [architecture]);
            // Without any of its PTX it is a whole cubin, as earlier releases made them.
            let bare = code.bytes().len();
            assert_eq!(prepare(&whole[..bare]).unwrap().ptx, None);
            for end in (4..whole.len()).filter(|&end| end != bare) {
                assert!(refusal(&whole[..end]).contains("truncated"));
            }
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_cubin_keeps_its_ptx_unless_an_option_may_reach_the_assembler() {
        let source = "template <int N> __global__ void k(int* x) { *x = N; }";
        for (option, keeps) in [
            ("-DA=1", true),
            ("-std=c++20", true),
            ("-lineinfo", true),
            ("-arch=sm_90a", true),
            ("-arch=sm_89", false),
            ("--maxrregcount=32", false),
            ("-Xptxas=-O1", false),
            ("-G", false),
        ] {
            let options = CompileOptions::default().instantiate("k<2>").option(option);
            let image = crate::compile(source, &options, "sm_90").unwrap();
            assert_eq!(split_instances(&image).1.len(), 1);
            let ptx = prepare(&image).unwrap().ptx;
            assert_eq!(ptx.map(|text| text.contains(".entry")), keeps.then_some(true), "{option}");
        }
    }
}
