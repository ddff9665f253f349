//! The portable dialect, with the vendors' compilers, with candle's kernels and against a GPU.
//! The conformance suite has what needs only one device.

mod candle;
mod intrinsics;

use streamfence::{CompileOptions, Device, ErrorKind, Result};

/// Compiles with no device.
fn compile(target: &str, source: &str, options: &CompileOptions) -> Result<Vec<u8>> {
    match target {
        "cpu" => streamfence_backend_cpu::compile(source, options),
        "sm_90" => streamfence_backend_cuda::compile(source, options, target),
        _ => streamfence_backend_hip::compile(source, options, target),
    }
}

fn holds(image: &[u8], text: &str) -> bool {
    image.windows(text.len()).any(|window| window == text.as_bytes())
}

fn cpu_and_gpu() -> [Device; 2] {
    let devices = ["cpu", "cuda"].map(|name| streamfence::open(name).unwrap());
    println!("comparing with {}", devices[1].info());
    devices
}

fn compiles_the_suites_kernels(target: &str) {
    for (name, source) in streamfence_conformance::kernels::with_headers() {
        let image = compile(target, &source, &CompileOptions::default().name(name));
        assert!(image.unwrap_or_else(|error| panic!("{error}")).starts_with(b"\x7fELF"));
    }
}

/// Each way for a source to have PTX that it does not need, and the kernel that must survive.
fn keeps_clear_of_guarded_ptx(target: &str) {
    let ptx = r#"asm volatile("mov.u32 %0, %%laneid;" : "=r"(*p));"#;
    let floats = r#"asm("ex2.approx.f32 %0, %0;" : "+f"(*(float*)p));"#;
    let kernel = |body: &str| format!("extern \"C\" __global__ void kept(int* p) {{\n{body}\n}}\n");
    let modern = |body: &str| {
        format!("#include <cuda_fp16.h>\n#if __CUDA_ARCH__ >= 800\n{}#endif", kernel(body))
    };
    let guarded = |body: &str| format!("#if __CUDA_ARCH__\n{}#endif", kernel(body));
    for source in [
        modern(&format!("#ifdef __CUDA_ARCH__\n{ptx}\n#else\n*p = 1;\n#endif")),
        modern(&format!("#if __CUDA_ARCH__ < 700\n*p = 1;\n#else\n{ptx}\n#endif")),
        format!("__device__ void unused(int* p) {{ {ptx} {floats} }}\n{}", modern("*p = 1;")),
        guarded(&format!("#if __CUDA_ARCH__ >= 700\n{ptx}\n#endif")),
        modern("#if __CUDA_ARCH__ >= 700\n*p = __dadd_rz(*p, 1.0);\n#else\n*p += 1;\n#endif"),
        modern("*p = __fmaf_ieee_rn(*p, 2, 1) + __fmaf_ieee_rz(*p, 2, 1);"),
        guarded("#if __CUDA_ARCH__ >= 700\n*p = __isShared(p);\n#endif"),
        format!("#ifdef __CUDACC__\n#include <cub/cub.cuh>\n#endif\n{}", guarded("*p = 1;")),
        kernel(&format!("#ifdef __CUDACC__\n#define FAST\n#endif\n#ifdef FAST\n{ptx}\n#endif")),
    ] {
        let image = compile(target, &source, &CompileOptions::default());
        assert!(holds(&image.unwrap_or_else(|error| panic!("{error}")), "kept"), "{source}");
    }
    for (source, says) in [
        (kernel(ptx), "cannot run inline PTX"),
        (kernel(floats), "cannot run inline PTX"),
        (modern(&format!("{ptx} *p = half(1);")) + "\nhalf h();", "cannot run inline PTX"),
        (kernel("#if __CUDA_ARCH__ >= 700\nmistake;\n#endif"), "mistake"),
    ] {
        let error = compile(target, &source, &CompileOptions::default()).unwrap_err();
        assert!(error.kind() == ErrorKind::Compile && error.message().contains(says), "{error}");
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn the_cpu_keeps_clear_of_guarded_ptx() {
    keeps_clear_of_guarded_ptx("cpu");
}

#[test]
#[ignore = "needs ROCm"]
fn hiprtc_keeps_clear_of_guarded_ptx() {
    keeps_clear_of_guarded_ptx("gfx942");
}

#[test]
#[ignore = "needs ROCm"]
fn hiprtc_gives_cudas_macros_to_no_source_that_knows_of_hip() {
    let source = "#if defined(__CUDA_ARCH__) || !defined(__HIPCC__)\n#error\n#endif\n\
                  __global__ void k(__half* x) { *x = *x + __float2half(1); }";
    compile("gfx942", source, &CompileOptions::default()).unwrap();
}

#[test]
#[ignore = "needs ROCm"]
fn hiprtc_compiles_the_suites_kernels() {
    compiles_the_suites_kernels("gfx942");
}

#[test]
#[ignore = "needs NVRTC and CUDA's headers"]
fn nvrtc_compiles_the_suites_kernels() {
    compiles_the_suites_kernels("sm_90");
}

#[test]
#[ignore = "needs NVRTC and CUDA's headers"]
fn nvrtc_finds_its_headers_beside_a_users_and_ends_lines_at_carriage_returns() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("float.h"), "#define NAME from_the_users_header").unwrap();
    let options = CompileOptions::default().option(format!("-I{}", folder.path().display()));
    let source = "// a comment\r#include <stdint.h>\r#include <float.h>\r#include <cuda_bf16.h>\r\
                  extern \"C\" __global__ void NAME(nv_bfloat16* x) { *x = INT16_MAX; }";
    assert!(holds(&compile("sm_90", source, &options).unwrap(), "from_the_users_header"));
}
