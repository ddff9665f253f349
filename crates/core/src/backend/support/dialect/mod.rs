//! The portable dialect: what makes one CUDA C text compile, and mean the same, on every back end.
//!
//! A back end hands its compiler to [`Dialect::compile`], which adds headers, macros and functions.
//! Those can get in a source's way, so a compile that fails is tried again with less:
//!
//! 1. with everything;
//! 2. without the branches that only NVIDIA can run, where the source offers another;
//! 3. with only the prelude, for a source that offers none, or has its own names for what we add.

mod guards;
mod headers;

use std::path::{Path, PathBuf};

use self::guards::Alternative;
pub(crate) use self::headers::is_known_header;
pub use self::headers::is_own_header;
use crate::backend::Fingerprint;
use crate::{CompileOptions, Error, ErrorKind, Result};

/// 8.9 has fp8, and is the last without clusters and the other features that need PTX.
const CUDA_MACROS: &str = "#define __CUDA_ARCH__ 890\n#define __CUDACC__ 1\n#define __CUDACC_RTC__ 1\n\
                           #define __CUDACC_VER_MAJOR__ 12\n#define __CUDACC_VER_MINOR__ 8\n";
/// libcu++ declares these types again, and the prelude's limits too, which is warning 47.
const FOR_LIBCUXX: &str = "#define __SF_INTPTR long long\n#define __SF_UINTPTR unsigned long long\n\
                           #pragma nv_diag_suppress 47\n";
const ROUNDING: &str = include_str!("cuda/rounding.h");
const BUILTINS: &str = include_str!("cuda/builtins.h");
/// These are slow to parse, so a source gets one only if it has a part of a name that is in it.
const ON_DEMAND: [(&str, &[&str]); 2] = [
    (include_str!("cuda/simd.h"), &["__v", "__dp"]),
    (include_str!("cuda/directed.h"), &["_rz", "_ru", "_rd"]),
];

/// In a log, these show that a source asks for what only NVIDIA has.
const NVIDIA_SIGNS: [&str; 6] =
    ["inline PTX", "inline asm", "in asm", "for constraint", "No such file", "file not found"];
/// These show that it has a name that the dialect has too, or uses an intrinsic that we lack.
const CLASH_SIGNS: [&str; 8] =
    ["redefin", "redeclar", "ambigu", "conflict", "overload", "streamfence/", "'__", "undefined"];

/// What one compiler needs added.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Dialect<'a> {
    /// NVRTC, with the folders of the CUDA toolkit's headers.
    Cuda(&'a [PathBuf]),
    /// hiprtc, with the text of the intrinsics that it lacks.
    Hip(&'a str),
    /// A C++ compiler, likewise.
    Cpu(&'a str),
}

impl Dialect<'_> {
    /// Calls `build` with text to put after the back end's prelude, a source and its options.
    ///
    /// # Errors
    ///
    /// Those of `build`.
    pub fn compile<T>(
        self,
        source: &str,
        options: &CompileOptions,
        mut build: impl FnMut(&str, &str, &CompileOptions) -> Result<T>,
    ) -> Result<T> {
        let mentions = |words: &[&str]| {
            let texts = options.headers.iter().chain(&options.defines).map(|(_, text)| text);
            let mut texts = texts.chain(&options.options).map(String::as_str).chain([source]);
            texts.any(|text| words.iter().any(|word| text.contains(word)))
        };
        // A source that knows of HIP takes CUDA's macros to mean that it is not on HIP.
        let as_cuda = match self {
            Self::Cuda(_) => false,
            Self::Hip(_) => !mentions(&["__HIP", "__AMDGCN", "__gfx"]),
            Self::Cpu(_) => true,
        };
        // Pasted tokens, and files that only the compiler reads, may spell any name.
        let is_opaque = mentions(&["##"]) || !searched_folders(options).is_empty();
        let additions = self.additions(as_cuda, |parts| is_opaque || mentions(parts));
        let mut error = match build(&additions, source, &self.complete(options)) {
            Err(error) if error.kind() == ErrorKind::Compile => error,
            outcome => return outcome,
        };
        let shows =
            |error: &Error, signs: &[&str]| signs.iter().any(|s| error.message().contains(s));
        let needs_nvidia =
            shows(&error, &NVIDIA_SIGNS) || guards::names_nvidias_own(error.message());
        let name = &options.name;
        let steering = |alternative| as_cuda.then_some(alternative);

        if needs_nvidia
            && let Some((source, options)) =
                self.without_nvidia(source, options, steering(Alternative::Needed))
        {
            tracing::debug!("{name} is compiled without its branches for NVIDIA");
            match build(&additions, &source, &self.complete(&options)) {
                Err(later) if later.kind() == ErrorKind::Compile => error = later,
                outcome => return outcome,
            }
        }
        // Without the macros, a plain mistake under one of them would go unseen with its code.
        let drops_code = as_cuda
            && (mentions(&["__CUDA_ARCH__", "__CUDACC"]) || !options.include_dirs.is_empty());
        if (!drops_code || needs_nvidia || shows(&error, &CLASH_SIGNS))
            && let Ok(output) = build("", source, options)
        {
            // The source does without all of its guarded code, but need lose only NVIDIA's.
            if drops_code
                && needs_nvidia
                && let Some((source, options)) =
                    self.without_nvidia(source, options, steering(Alternative::Optional))
                && let Ok(output) = build(&additions, &source, &self.complete(&options))
            {
                tracing::warn!(
                    "{name} is compiled without code that it has only for NVIDIA: {error}"
                );
                return Ok(output);
            }
            if drops_code {
                tracing::warn!("{name} is compiled without __CUDA_ARCH__ and __CUDACC__: {error}");
            }
            return Ok(output);
        }
        Err(error)
    }

    /// Adds the dialect's own text. A source may then include its headers and still be cached, so
    /// the caller adds whatever identifies the folders of [`Cuda`](Self::Cuda).
    pub fn identify(self, fingerprint: Fingerprint) -> Fingerprint {
        // As text, so that no change can be forgotten.
        let recipe =
            [include_str!("mod.rs"), include_str!("guards.rs"), include_str!("headers.rs")];
        let texts = recipe.into_iter().chain(headers::texts());
        let mut fingerprint =
            texts.fold(fingerprint, Fingerprint::with).with(self.additions(true, |_| true));
        fingerprint.has_dialect = true;
        fingerprint
    }

    /// Gives nothing if that changes nothing.
    fn without_nvidia(
        self,
        source: &str,
        options: &CompileOptions,
        steering: Option<Alternative>,
    ) -> Option<(String, CompileOptions)> {
        let change = |text: &str| {
            let text = steering.map_or_else(|| text.into(), |need| guards::steer(text, need));
            if matches!(self, Self::Hip(_)) { guards::defer_ptx(&text) } else { text }
        };
        let (changed, mut headers) = (change(source), options.clone());
        headers.headers.iter_mut().for_each(|(_, text)| *text = change(text));
        (changed != source || headers.headers != options.headers).then_some((changed, headers))
    }

    fn additions(self, as_cuda: bool, is_named: impl Fn(&[&str]) -> bool) -> String {
        match self {
            Self::Cuda(_) => FOR_LIBCUXX.into(),
            Self::Hip(own) | Self::Cpu(own) => {
                let wanted = ON_DEMAND.iter().filter(|(_, parts)| is_named(parts)).map(|w| w.0);
                let macros = as_cuda.then_some(CUDA_MACROS);
                [ROUNDING, own, BUILTINS].into_iter().chain(wanted).chain(macros).collect()
            }
        }
    }

    /// Adds each of our headers that neither the user nor the toolkit has.
    fn complete(self, options: &CompileOptions) -> CompileOptions {
        let mut complete = options.clone();
        let searched = searched_folders(options);
        let is_users = |name: &str| {
            options.headers.iter().any(|header| header.0 == name)
                || searched.iter().any(|folder| folder.join(name).is_file())
        };
        complete.headers.extend(headers::of(self).filter(|(name, _)| !is_users(name)));
        if let Self::Cuda(toolkit) = self {
            complete.options.extend(toolkit.iter().map(|folder| format!("-I{}", folder.display())));
        }
        complete
    }
}

fn searched_folders(options: &CompileOptions) -> Vec<&Path> {
    let following = options.options.iter().skip(1).map(String::as_str).chain([""]);
    let folders = options.options.iter().zip(following).filter_map(|(option, next)| {
        let rest = ["-I", "--include-path"].iter().find_map(|flag| option.strip_prefix(flag))?;
        Some(Path::new(if rest.is_empty() { next } else { rest.trim_start_matches(['=', ' ']) }))
    });
    options.include_dirs.iter().map(PathBuf::as_path).chain(folders).collect()
}
