//! `streamfence compile`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use streamfence::CompileOptions;
use streamfence_benches::report::replace_file;
use tracing_subscriber::filter::LevelFilter;

/// The library's limit for source.
const MOST_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  streamfence compile saxpy.cu --target cpu
  streamfence compile saxpy.cu --target sm_90 -D TILE=16 -o saxpy.cubin")]
pub struct Options {
    /// The source, in CUDA C
    file: PathBuf,
    /// cpu; sm_90 or sm_90a for a cubin or compute_90 for PTX, which need NVRTC; or gfx942, which needs ROCm
    #[arg(long)]
    target: String,
    /// Where to write the image, for `Device::load` [default: only check the source]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Define a macro; may be repeated
    #[arg(short = 'D', long = "define", value_name = "NAME[=VALUE]")]
    defines: Vec<String>,
    /// A folder to search for headers, after the source's own for `#include "name"`; may be repeated
    #[arg(short = 'I', long = "include-dir", value_name = "FOLDER")]
    include_dirs: Vec<PathBuf>,
    /// A kernel's template to instantiate, such as "scale<float, 4>"; may be repeated
    #[arg(long = "instantiate", value_name = "NAME")]
    instances: Vec<String>,
    /// A file that the source may include, by its path from the source's folder or else by its
    /// name; may be repeated
    #[arg(long = "header", value_name = "FILE")]
    headers: Vec<PathBuf>,
    /// Trade accuracy for speed
    #[arg(long)]
    fast_math: bool,
    /// An option for the target's own compiler; may be repeated
    #[arg(long = "option", value_name = "OPTION", allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(given: &Options) -> Result<()> {
    let target = given.target.trim().to_lowercase();
    let compile = match target.as_str() {
        "cpu" => |source: &str, options: &_, _: &str| streamfence::cpu::compile(source, options),
        name if name.starts_with("sm_") || name.starts_with("compute_") => {
            streamfence::cuda::compile
        }
        name if name.starts_with("gfx") => streamfence::hip::compile,
        _ => bail!(
            "the target is {:?}; expected cpu, or one like sm_90, compute_90 or gfx942",
            given.target
        ),
    };
    if let Some(output) = &given.output {
        let mut inputs = given.headers.iter().chain([&given.file]);
        inputs.try_for_each(|input| crate::ensure_distinct(input, output))?;
    }
    let source = read_text(&given.file)?;
    ensure!(!source.trim().is_empty(), "{} is empty", given.file.display());
    let mut options =
        CompileOptions::default().name(given.file.to_string_lossy()).fast_math(given.fast_math);
    for define in &given.defines {
        let (name, value) = define.split_once('=').unwrap_or((define, "1"));
        options = options.define(name, value);
    }
    for header in &given.headers {
        options = options.header(header_name(&given.file, header)?, read_text(header)?);
    }
    options.options.clone_from(&given.options);
    options.include_dirs.clone_from(&given.include_dirs);
    options.instances.clone_from(&given.instances);
    options.source_dir = std::path::absolute(&given.file)?.parent().map(Path::to_owned);

    // The library warns if it has to leave guarded code out.
    let log = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).with_writer(io::stderr);
    log.without_time().with_target(false).init();
    let image = compile(&source, &options, &target)?;
    let place = match &given.output {
        Some(path) => replace_file(path, &image).map(|()| format!("in {}", path.display()))?,
        None => "not saved, since there is no -o".into(),
    };
    let (file, bytes) = (given.file.display(), image.len());
    Ok(writeln!(io::stderr(), "Compiled {file} for {target}: {bytes} bytes, {place}")?)
}

fn header_name(source: &Path, header: &Path) -> Result<String> {
    let (source, header) = (std::path::absolute(source)?, std::path::absolute(header)?);
    let within = source.parent().and_then(|folder| header.strip_prefix(folder).ok());
    let within = within.filter(|path| path.iter().all(|part| part != ".."));
    let name = within.or(header.file_name().map(Path::new)).unwrap_or(&header);
    Ok(name.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/"))
}

/// Takes text as editors save it.
fn read_text(path: &Path) -> Result<String> {
    let (mut bytes, name) = (Vec::new(), path.display());
    (File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "{name} is over the limit for source, 16 MiB");
    // A byte-order mark can choose UTF-16 instead.
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "{name} is not source text: it has a zero byte");
    // Such bytes are nearly always in a comment.
    if is_damaged {
        let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
        let encoding = encoding.name();
        writeln!(
            io::stderr(),
            "warning: {name}:{line}: bytes that are not {encoding} were replaced"
        )?;
    }
    Ok(text.into_owned())
}
