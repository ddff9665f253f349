//! Each parser, its samples, and what it promises.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use streamfence::backend::clean_source;
use streamfence::{
    CommunicatorId, CompileOptions, Config, Error, ErrorKind, ExportHandle, Fence, LaunchConfig,
};
use streamfence_conformance::{Call, kernels};

use super::Target;
use super::private::{code_object, cuda, hip, kernels_in, messages, reread};
use crate::rig::{Factory, SOURCE};

const SOURCE_WORDS: &[&str] = &[
    "extern \"C\" ",
    "__global__ ",
    "extern __shared__ int s[];",
    "__launch_bounds__(",
    "while (",
    "for (;;",
    "asm(",
    "typedef int size_t;",
    "namespace ",
    "(",
    ")",
    "{",
    "}",
    "[]",
    ";",
    "<<<",
    "\"",
    "'",
    "\\",
    "\\\n",
    "R\"x(",
    "\n# 7 \"a\\303.h\"\n",
    "\n# 18446744073709551615 \"a\"\n\nasm",
    "#include <",
    "#include \"",
    "\u{feff}",
    "é",
];

pub fn all() -> Result<Vec<Target>> {
    let cpu = Factory::new("cpu")?;
    Ok(vec![
        device_names(),
        cache_entries(&cpu)?,
        cpu_images(&cpu, false)?,
        cpu_images(&cpu, true)?,
        cuda_images(),
        hip_images(),
        sources(&cpu)?,
        declarations(),
        handles(false)?,
        handles(true)?,
        peer_messages(),
        communicator_ids(&cpu)?,
    ])
}

/// Whether it was accepted. A refusal must be of one of these kinds.
fn verdict<T>(outcome: streamfence::Result<T>, kinds: &[ErrorKind]) -> Result<bool> {
    match outcome {
        Ok(_) => Ok(true),
        Err(error) if kinds.contains(&error.kind()) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

fn device_names() -> Target {
    Target {
        name: "device names",
        samples: ["cpu", " CPU:0 ", "\u{feff}cpu : 0\r\n"].map(Into::into).into(),
        words: &[
            ":",
            "0",
            "1",
            "-",
            "+",
            " ",
            "auto",
            "cuda",
            "hip",
            "cpu",
            "99999999999999999999",
        ],
        takes_floods: true,
        parse: Box::new(|input| {
            let opened = streamfence::backend(&String::from_utf8_lossy(input));
            let quoted = opened.as_ref().err().map_or(0, |error| error.message().len());
            ensure!(quoted < 4096, "the error has {quoted} bytes");
            verdict(opened, &[ErrorKind::InvalidArgument, ErrorKind::Unavailable])
        }),
    }
}

/// The compiler refuses to run, so a compile succeeds only if the entry is believed.
fn cache_entries(cpu: &Factory) -> Result<Target> {
    let parent = tempfile::tempdir()?;
    let folder = parent.path().join("kernels");
    let rig = cpu.open(Config::default().cache_dir(&folder).memory_cache_limit(0))?;
    rig.device.compile(SOURCE)?;
    let path = fs::read_dir(&folder)?.next().context("nothing was cached")??.path();
    let entry = fs::read(&path)?;
    rig.probe.fail(Call::Compile, .., Error::new(ErrorKind::Compile, "a miss"));
    Ok(Target {
        name: "cache entries",
        samples: vec![entry.clone()],
        words: &[],
        takes_floods: true,
        parse: Box::new(move |input| {
            let _keeps_the_folder = &parent;
            fs::write(&path, input)?;
            let loads = rig.probe.calls(Call::LoadModule);
            let is_hit = verdict(rig.device.compile(SOURCE), &[ErrorKind::Compile])?;
            let was_loaded = rig.probe.calls(Call::LoadModule) > loads;
            ensure!(
                [is_hit, was_loaded] == [input == entry; 2],
                "hit: {is_hit}, loaded: {was_loaded}"
            );
            Ok(is_hit)
        }),
    })
}

/// With `signatures`, the input is the table of kernels alone, and gets a right checksum.
fn cpu_images(cpu: &Factory, signatures: bool) -> Result<Target> {
    let (rig, image) = (cpu.open(Config::default())?, cpu.image.clone());
    let stream = rig.device.stream()?;
    let find = |mark: &[u8]| {
        image.windows(mark.len()).position(|at| at == mark).context("the format has changed")
    };
    let (head_end, table_end) = (find(b"\n")?, find(b"\n\n")? + 2);
    Ok(Target {
        name: if signatures { "CPU kernel signatures" } else { "CPU images" },
        samples: vec![if signatures {
            image[head_end + 1..table_end].into()
        } else {
            image.clone()
        }],
        words: &[" ", "\n", "\n\n", " 8", "mix ", "-1"],
        takes_floods: !signatures,
        parse: Box::new(move |input| {
            let sum = format!("{:08x}\n", crc32fast::hash(input));
            let sealed =
                signatures.then(|| [&image[..head_end - 8], sum.as_bytes(), input].concat());
            // SAFETY: the CPU back end runs none of an image before a launch, and an empty grid is none.
            let launched = unsafe {
                rig.device.load(sealed.as_deref().unwrap_or(input)).and_then(|module| {
                    let add = module.kernel("add")?;
                    let config =
                        LaunchConfig::new([0; 3], [1; 3]).shared_bytes(add.max_shared_bytes());
                    stream.launch(&add, config, (0u64, 0u64))
                })
            };
            let is_accepted = verdict(launched, &[ErrorKind::InvalidArgument])?;
            ensure!(signatures || is_accepted == (input == image), "a damaged image was loaded");
            Ok(is_accepted)
        }),
    })
}

fn code_object() -> Vec<u8> {
    code_object::wrap(b"code", &[("none", vec![]), ("some", vec![1, 8, 3])])
}

fn cuda_images() -> Target {
    let mut cubin = code_object();
    cubin[18] = 190;
    let fatbin = [&0xBA55_ED50_u32.to_le_bytes()[..], &[1, 0, 16, 0], &8u64.to_le_bytes(), &[7; 8]];
    Target {
        name: "CUDA images",
        samples: vec![".version 8.0\r\n.target sm_90 // é\0".into(), cubin, fatbin.concat()],
        words: &[".version", "__global__", "\u{feff}", "\0", "\r"],
        takes_floods: true,
        parse: Box::new(|input| {
            let prepared = cuda::prepare(input);
            if let Ok(image) = &prepared {
                // A driver reads text up to its NUL.
                let is_text = image.bytes().is_ascii() && !image.bytes().contains(&0);
                ensure!(is_text || image.bytes() == input, "the driver would get something else");
            }
            verdict(prepared, &[ErrorKind::InvalidArgument])
        }),
    }
}

fn hip_images() -> Target {
    let (magic, id, code) =
        ("__CLANG_OFFLOAD_BUNDLE__", "hipv4-amdgcn-amd-amdhsa--gfx90a", code_object());
    let table =
        [1, magic.len() + 32 + id.len(), code.len(), id.len()].map(|n| (n as u64).to_le_bytes());
    let bundle = [magic.as_bytes(), table.as_flattened(), id.as_bytes(), &code].concat();
    let compressed = [&b"CCOB"[..], &[2, 0, 1, 0, 30, 0, 0, 0], &[0; 18]].concat();
    Target {
        name: "HIP images and kernel signatures",
        samples: vec![code, bundle, compressed],
        words: &["\x7fELF", ".args", ".size", "hidden_", "gfx90a"],
        takes_floods: true,
        parse: Box::new(|input| {
            verdict(hip::prepare(input, "gfx90a"), &[ErrorKind::InvalidArgument])
        }),
    }
}

/// All that happens to a source before the compiler sees it. Its first lines name a header and a macro.
fn sources(cpu: &Factory) -> Result<Target> {
    let rig = cpu.open(Config::default().disk_cache_limit(0))?;
    rig.probe.fail(Call::Compile, .., Error::new(ErrorKind::Compile, "it reached the compiler"));
    Ok(Target {
        name: "sources and options",
        samples: vec![format!("a/b.h\nNAME\n#include \"a/b.h\"\n{SOURCE}").into()],
        words: SOURCE_WORDS,
        takes_floods: false,
        parse: Box::new(move |input| {
            let text = String::from_utf8_lossy(input);
            let mut parts = text.splitn(3, '\n');
            let [header, name, source] = [(); 3].map(|()| parts.next().unwrap_or_default());
            let options = CompileOptions::default().header(header, source).define(name, header);
            let is_clean = verdict(clean_source(source, &options), &[ErrorKind::InvalidArgument])?;
            let kind = if is_clean { ErrorKind::Compile } else { ErrorKind::InvalidArgument };
            if verdict(rig.device.compile_with(source, &options), &[kind])? {
                bail!("it was served without the compiler");
            }
            ensure!(rig.probe.violations().is_empty(), "{:?}", rig.probe.violations());
            Ok(is_clean)
        }),
    })
}

fn declarations() -> Target {
    let sources = kernels::ALL.iter().map(|(_, source)| source.as_bytes());
    Target {
        name: "kernel declarations",
        // Some have assembly, which the preprocessor would have left out.
        samples: sources.filter(|source| kernels_in(source).is_ok()).map(Into::into).collect(),
        words: SOURCE_WORDS,
        takes_floods: false,
        parse: Box::new(|input| {
            let Ok(kernels) = kernels_in(input) else { return Ok(false) };
            // Each name is written into an image's table, between spaces.
            let is_word = |name: &String| !name.is_empty() && !name.contains([' ', '\n']);
            ensure!(kernels.iter().all(is_word), "it found the kernels {kernels:?}");
            Ok(true)
        }),
    }
}

/// Handles are only read, and never imported. With `fields`, the input is bytes that get a right
/// checksum, and else it is text.
fn handles(fields: bool) -> Result<Target> {
    const CHECKSUM: usize = 8;
    let whole = Fence::manual().1.export()?.handle().clone();
    let bytes = whole.to_bytes();
    Ok(Target {
        name: if fields { "fields of interprocess handles" } else { "interprocess handles" },
        samples: vec![if fields {
            bytes[..bytes.len() - CHECKSUM].into()
        } else {
            whole.to_string().into()
        }],
        words: &["streamfence:", "00", "F", " ", "\r\n", "\u{feff}"],
        takes_floods: true,
        parse: Box::new(move |input| {
            let sealed = [input, &Sha256::digest(input)[..CHECKSUM]].concat();
            let read = match fields {
                true => ExportHandle::from_bytes(&sealed),
                false => String::from_utf8_lossy(input).parse(),
            };
            if let Ok(handle) = &read {
                let is_right = if fields { handle.to_bytes() == sealed } else { *handle == whole };
                ensure!(is_right, "it was read as another handle");
            }
            verdict(read, &[ErrorKind::InvalidArgument, ErrorKind::Unsupported])
        }),
    })
}

fn peer_messages() -> Target {
    Target {
        name: "messages between processes",
        samples: messages(),
        words: &[],
        takes_floods: true,
        parse: Box::new(|input| {
            let Some(message) = reread(input) else { return Ok(false) };
            ensure!(
                reread(&message).as_ref() == Some(&message),
                "it changes each time that it is read"
            );
            Ok(true)
        }),
    }
}

fn communicator_ids(cpu: &Factory) -> Result<Target> {
    let whole = CommunicatorId::new(&cpu.open(Config::default())?.device)?.to_bytes();
    Ok(Target {
        name: "communicator ids",
        samples: vec![whole.clone()],
        words: &[],
        takes_floods: true,
        parse: Box::new(move |input| {
            let is_accepted =
                verdict(CommunicatorId::from_bytes(input), &[ErrorKind::InvalidArgument])?;
            ensure!(is_accepted == (input == whole), "a damaged id was accepted");
            Ok(is_accepted)
        }),
    })
}
