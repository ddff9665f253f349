//! candle's kernels, unchanged. `CANDLE_KERNELS` names the `src` folder of `candle-kernels` 0.11.1.

use std::path::Path;
use std::{env, fs};

use half::{bf16, f16};
use streamfence::{Args, CompileOptions, Device, LaunchConfig, Module, Result};

use crate::{compile, cpu_and_gpu, holds};

/// Each file, and a kernel in it, less its type.
const FILES: [(&str, &str); 10] = [
    ("affine", "affine"),
    ("binary", "badd"),
    ("cast", "cast_f32"),
    ("conv", "conv1d"),
    ("fill", "fill"),
    ("indexing", "is_u32"),
    ("reduce", "softmax"),
    ("sort", "asort_asc"),
    ("ternary", "where_u8"),
    ("unary", "ugelu"),
];

fn source(name: &str) -> (String, CompileOptions) {
    let folder = env::var_os("CANDLE_KERNELS").expect("CANDLE_KERNELS should name a folder");
    let read = |file: &str| fs::read_to_string(Path::new(&folder).join(file)).unwrap();
    let options = CompileOptions::default().name(format!("{name}.cu"));
    let headers = ["binary_op_macros.cuh", "compatibility.cuh", "cuda_utils.cuh"];
    (read(&options.name), headers.iter().fold(options, |all, name| all.header(*name, read(name))))
}

/// Optimising takes most of the time, so `CANDLE_QUICK` turns it off with `quick`.
fn all_compile(target: &str, quick: &str) {
    for (file, kernel) in FILES {
        let (source, options) = source(file);
        let options =
            if env::var_os("CANDLE_QUICK").is_some() { options.option(quick) } else { options };
        let image = compile(target, &source, &options).unwrap_or_else(|error| panic!("{error}"));
        for kind in ["f32", "f16", "bf16"] {
            assert!(holds(&image, &format!("{kernel}_{kind}")), "{file} has no {kernel}_{kind}");
        }
    }
}

#[test]
#[ignore = "needs candle's kernels"]
fn they_compile_for_the_cpu() {
    all_compile("cpu", "-O0");
}

#[test]
#[ignore = "needs candle's kernels, NVRTC and CUDA's headers"]
fn they_compile_for_sm_90() {
    all_compile("sm_90", "--Ofast-compile=max");
}

#[test]
#[ignore = "needs candle's kernels and ROCm"]
fn they_compile_for_gfx942() {
    all_compile("gfx942", "-O0");
}

/// How far apart results may be where a maths function is used: 4 of f32's last places, or the one
/// that this can tip a rounding by.
const STEPS: [(&str, f32); 3] =
    [("f32", 4.0 * f32::EPSILON), ("f16", 1.0 / 1024.0), ("bf16", 1.0 / 128.0)];

const ROWS: usize = 16;
const COLUMNS: usize = 256;
const LEN: usize = ROWS * COLUMNS;

#[derive(Clone, Copy)]
enum Arg {
    Size(usize),
    Int(usize),
    Float(f32),
    /// A value of the kernel's own type.
    Scalar(f32),
    /// A buffer of that type, made from this seed.
    Data(usize),
    /// A buffer of this type.
    DataOf(&'static str),
    Sizes(&'static [usize]),
    /// Numbers below `ROWS`.
    Indices,
    Out,
}

struct Case {
    kernel: String,
    file: &'static str,
    config: LaunchConfig,
    args: Vec<Arg>,
    /// Whether it uses a maths function.
    is_approximate: bool,
}

fn cases() -> Vec<Case> {
    use Arg::*;
    let (all, rows) =
        (LaunchConfig::linear(LEN), |block| LaunchConfig::new([ROWS as u32, 1, 1], block));
    let plain = [Size(LEN), Size(2), Sizes(&[ROWS, COLUMNS, COLUMNS, 1, COLUMNS, 1, COLUMNS, 1])];
    let turned = [Size(LEN), Size(2), Sizes(&[COLUMNS, ROWS, 1, COLUMNS, ROWS, 1, 1, COLUMNS])];
    let mut cases = Vec::new();
    let mut add = |file, kernels: &str, config, parts: &[&[Arg]], is_approximate| {
        for kernel in kernels.split(' ').map(String::from) {
            cases.push(Case { kernel, file, config, args: parts.concat(), is_approximate });
        }
    };
    for layout in [&plain, &turned] {
        add("affine", "affine", all, &[layout, &[Data(1), Out, Scalar(1.3), Scalar(-0.7)]], false);
        add(
            "binary",
            "badd bsub bmul bdiv bmaximum",
            all,
            &[layout, &[Data(1), Data(2), Out]],
            false,
        );
        add("cast", "cast_f32", all, &[layout, &[DataOf("f32"), Out]], false);
        add("cast", "cast_f8_e4m3", all, &[layout, &[DataOf("f8"), Out]], false);
        add("ternary", "where_u32", all, &[layout, &[Indices, Data(1), Data(2), Out]], false);
        let unary: &[&[Arg]] = &[layout, &[Data(1), Out]];
        add("unary", "uneg uabs usqr usqrt urecip urelu uround usign", all, unary, false);
        add("unary", "uexp ulog usin utanh uerf ugelu ugelu_erf usilu usigmoid", all, unary, true);
    }
    let shape = Sizes(&[1, ROWS, COLUMNS, LEN, COLUMNS, 1, ROWS, ROWS, 3, 3 * ROWS, 3, 1]);
    let steps = [Size(LEN), Size(COLUMNS), Size(1), Size(1), Size(1)];
    add("conv", "conv1d", all, &[&steps, &[shape, Data(1), Data(2), Out]], false);
    add("fill", "fill", all, &[&[Out, Scalar(0.1), Size(LEN)]], false);
    let sizes = [Size(1), Size(ROWS), Size(ROWS), Size(COLUMNS)];
    add("indexing", "is_u32", all, &[&plain, &[Indices, Data(1), Out], &sizes], false);
    let by_row = [Size(LEN), Size(COLUMNS), plain[1], plain[2], Data(1), Out];
    add("reduce", "fast_sum fast_max fast_argmin", rows([64, 1, 1]), &[&by_row], false);
    add("reduce", "softmax", rows([1, 32, 1]), &[&[Data(1), Out, Int(COLUMNS)]], true);
    let norm = [Data(1), Out, Data(2), Int(COLUMNS), Int(32), Float(1e-5)];
    add("reduce", "rmsnorm", rows([32, 1, 1]), &[&norm], true);
    let sort = rows([256, 1, 1]).shared_bytes(4 * 256);
    add("sort", "asort_asc", sort, &[&[Data(1), Out, Int(COLUMNS), Int(COLUMNS)]], false);
    cases
}

fn encode(kind: &str, x: f32) -> Vec<u8> {
    match kind {
        "f32" => x.to_ne_bytes().into(),
        "f16" => f16::from_f32(x).to_ne_bytes().into(),
        "bf16" => bf16::from_f32(x).to_ne_bytes().into(),
        _ => vec![x.to_bits() as u8],
    }
}

fn decode(kind: &str, bytes: &[u8]) -> Vec<f32> {
    let halves = bytes.as_chunks().0.iter().copied();
    match kind {
        "f32" => bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect(),
        "f16" => halves.map(|x| f16::from_ne_bytes(x).into()).collect(),
        _ => halves.map(|x| bf16::from_ne_bytes(x).into()).collect(),
    }
}

fn run(module: &Module, case: &Case, kind: &str) -> Result<Vec<u8>> {
    let stream = module.device().stream()?;
    let data =
        |kind, seed| (0..LEN).flat_map(move |i| encode(kind, 4.0 * ((i * i + seed) as f32).sin()));
    let contents = |arg: &Arg| match *arg {
        Arg::Data(seed) => data(kind, seed).collect(),
        Arg::DataOf(kind) => data(kind, 3).collect(),
        Arg::Sizes(sizes) => sizes.iter().flat_map(|size| size.to_ne_bytes()).collect(),
        Arg::Indices => (0..LEN).flat_map(|i| ((i * 7 % ROWS) as u32).to_ne_bytes()).collect(),
        _ => Vec::new(),
    };
    let buffers = case.args.iter().map(|arg| stream.upload(&contents(arg)));
    let (buffers, out) = (buffers.collect::<Result<Vec<_>>>()?, stream.zeros::<u8>(4 * LEN)?);
    let mut args = Args::new();
    for (arg, buffer) in case.args.iter().zip(&buffers) {
        match *arg {
            Arg::Size(size) => args.push(size),
            Arg::Int(number) => args.push(number as i32),
            Arg::Float(x) => args.push(x),
            Arg::Scalar(x) => args.push_bytes(&encode(kind, x)),
            Arg::Out => args.push(out.read_write()),
            _ => args.push(buffer),
        };
    }
    let kernel = module.kernel(&format!("{}_{kind}", case.kernel))?;
    // SAFETY: each case has candle's parameters, and shapes within `LEN` elements of 4 bytes.
    unsafe { stream.launch(&kernel, case.config, args)? };
    stream.download(&out)?.wait_sync()
}

#[test]
#[ignore = "needs candle's kernels and an NVIDIA GPU"]
fn a_sample_gives_the_same_on_the_cpu_and_a_gpu() -> Result<()> {
    let (devices, cases) = (cpu_and_gpu(), cases());
    // A GPU fuses `a * b + c` unless it is told not to.
    let start = |device: &Device, file| {
        let (source, options) = source(file);
        device.compile_async(&source, &options.option("--fmad=false"))
    };
    let started = FILES.map(|(file, _)| (file, devices.each_ref().map(|d| start(d, file))));
    let (mut faults, mut compared) = (Vec::new(), 0);
    for (file, [cpu, gpu]) in started {
        let modules = [cpu.wait_sync()?, gpu.wait_sync()?];
        for case in cases.iter().filter(|case| case.file == file) {
            for (kind, step) in STEPS {
                let (cpu, gpu) = (run(&modules[0], case, kind)?, run(&modules[1], case, kind)?);
                assert!(cpu.iter().any(|&byte| byte != 0), "{} wrote nothing", case.kernel);
                let slack = if case.is_approximate { step } else { 0.0 };
                let expected = decode(kind, &cpu);
                // A small result may be a difference of larger ones, but all of a softmax's are small.
                let scale = expected.iter().fold(0.0, |most, x| x.abs().max(most)).min(1.0);
                let pairs = expected.into_iter().zip(decode(kind, &gpu));
                let is_close = |&(a, b): &(f32, f32)| {
                    a == b
                        || (a.is_nan() && b.is_nan())
                        || (a - b).abs() <= slack * a.abs().max(scale)
                };
                let wrong: Vec<_> = pairs.filter(|pair| !is_close(pair)).take(3).collect();
                if !wrong.is_empty() {
                    faults.push(format!("{}_{kind}: {wrong:?}", case.kernel));
                }
                if cpu != gpu {
                    println!("{}_{kind} is not the same to the bit", case.kernel);
                }
                compared += 1;
            }
        }
    }
    println!("{compared} launches were compared");
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
