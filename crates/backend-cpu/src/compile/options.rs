//! Turns [`CompileOptions`] into the compiler's options.
//!
//! A C++ compiler has many options that run or load code (`-fplugin`, `-wrapper`, `-B`, `@file`),
//! and `compile` is a safe function. So no text of the user's reaches the command line.

use streamfence_core::{CompileOptions, Error, ErrorKind, Result};

const ALWAYS: &[&str] = &[
    "-std=gnu++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    // A GPU has neither, and a loop with a condition in it vectorises only without them.
    "-fno-math-errno",
    "-fno-trapping-math",
    // Kernels read memory through `float4*` and the like as a matter of course.
    "-fno-strict-aliasing",
    // The same results on every processor, whether it fuses multiplications and additions or not.
    "-ffp-contract=off",
    // A GPU survives both. Here they would end the process, so they become device faults.
    "-fsanitize=integer-divide-by-zero,return",
    "-fno-sanitize-recover=all",
    // `inspect.rs` follows references from section to section.
    "-ffunction-sections",
    "-fdata-sections",
    "-fno-builtin-printf",
    "-Wno-narrowing",
    "-Wno-psabi",
    // Line numbers for the linker's errors. Columns would be those of the preprocessed text.
    "-g1",
    "-fno-show-column",
];

/// As on a GPU, infinities and NaNs still work, and sums keep their order.
const FAST_MATH: &[&str] = &["-ffp-contract=fast", "-freciprocal-math", "-fno-signed-zeros"];

/// The options that are accepted, and what each becomes. NVRTC's own spellings are among them.
const ACCEPTED: &[(&str, &[&str])] = &[
    ("-O0", &["-O0"]),
    ("-O1", &["-O1"]),
    ("-O2", &["-O2"]),
    ("-O3", &["-O3"]),
    ("-std=c++17", &["-std=gnu++17"]),
    ("--std=c++17", &["-std=gnu++17"]),
    ("-std=c++20", &["-std=gnu++20"]),
    ("--std=c++20", &["-std=gnu++20"]),
    ("-Wall", &["-Wall", "-Wno-unknown-pragmas"]),
    ("-Wextra", &["-Wextra"]),
    ("-Werror", &["-Werror"]),
    ("-funroll-loops", &["-funroll-loops"]),
    ("--fmad=true", &["-ffp-contract=fast"]),
    ("--fmad=false", &["-ffp-contract=off"]),
    ("--use_fast_math", FAST_MATH),
    ("-lineinfo", &[]),
];

pub(super) struct Flags {
    pub compiler: Vec<&'static str>,
    /// Preprocessor lines.
    pub macros: String,
}

impl Flags {
    pub fn new(options: &CompileOptions) -> Result<Self> {
        let mut flags = Self { compiler: ALWAYS.to_vec(), macros: String::new() };
        if options.fast_math {
            flags.compiler.extend(FAST_MATH);
        }
        for (name, value) in &options.defines {
            flags.set_macro(name, Some(value))?;
        }
        for option in &options.options {
            if let Some((_, meaning)) = ACCEPTED.iter().find(|(name, _)| name == option) {
                flags.compiler.extend(*meaning);
            } else if let Some(definition) = option.strip_prefix("-D") {
                let (name, value) = definition.split_once('=').unwrap_or((definition, "1"));
                flags.set_macro(name, Some(value))?;
            } else if let Some(name) = option.strip_prefix("-U") {
                flags.set_macro(name, None)?;
            } else {
                let accepted: Vec<_> = ACCEPTED.iter().map(|(name, _)| *name).collect();
                let message = format!(
                    "the CPU back end does not accept the option `{option}`; \
                     it takes -DNAME[=VALUE], -UNAME, {}",
                    accepted.join(", ")
                );
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
        }
        Ok(flags)
    }

    fn set_macro(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        {
            let message = format!("the macro name `{name}` must be an identifier");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.macros += &format!("#undef {name}\n");
        if let Some(value) = value {
            // The empty line is for a final backslash to take.
            self.macros += &format!("#define {name} {}\n\n", value.replace(['\r', '\n'], " "));
        }
        Ok(())
    }
}
