//! `compile`. The tests for GPUs need a vendor's compiler, which `.ci/run` installs.

use streamfence::LaunchConfig;

use crate::Folder;

const SOURCE: &str = "// Größe\n#include \"lib/base.h\"
extern \"C\" __global__ void answer(int* out) { *out = BASE + EXTRA; }\n";

fn compile(source: &[u8], target: &str) -> Vec<u8> {
    let folder = Folder::new();
    std::fs::create_dir_all(folder.path("src/lib")).unwrap();
    folder.write("src/k.cu", source);
    folder.write("src/lib/base.h", "#define BASE 40");
    let options = ["-D", "EXTRA=2", "--header", "src/lib/base.h", "-o", "image"];
    folder.succeed(&[&["compile", "src/k.cu", "--target", target], &options[..]].concat());
    std::fs::read(folder.path("image")).unwrap()
}

#[cfg(target_os = "linux")]
#[test]
fn an_image_for_the_cpu_runs_however_its_source_was_saved() {
    let windows = format!("\u{feff}{}", SOURCE.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin: Vec<_> = SOURCE.chars().map(|letter| letter as u8).collect();
    let device = streamfence::open("cpu").unwrap();
    let stream = device.stream().unwrap();
    for source in [windows.as_bytes(), &wide, &latin] {
        let mut out = stream.zeros::<i32>(1).unwrap();
        // SAFETY: the image is from the source above, whose kernel writes one number.
        unsafe {
            let kernel = device.load(&compile(source, "cpu")).unwrap().kernel("answer").unwrap();
            stream.launch(&kernel, LaunchConfig::new([1; 3], [1; 3]), (&mut out,)).unwrap();
        }
        assert_eq!(stream.download(&out).unwrap().wait_sync().unwrap(), [42]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn headers_are_found_beside_the_source_and_in_folders_and_templates_are_instantiated() {
    let folder = Folder::new();
    ["src", "lib"].iter().for_each(|name| std::fs::create_dir(folder.path(name)).unwrap());
    folder.write("src/k.cu", "#include \"near.h\"\n#include <far.h>");
    folder.write("src/near.h", "#define BASE 40");
    folder.write("lib/near.h", "#error the source's folder comes first");
    folder.write("lib/far.h", "template <int N> __global__ void k(int* out) { *out = BASE + N; }");
    let options = ["-Ilib", "--instantiate", "k<2>", "-o", "image"];
    folder.succeed(&[&["compile", "src/k.cu", "--target", "cpu"], &options[..]].concat());

    let stream = streamfence::open("cpu").unwrap().stream().unwrap();
    let mut out = stream.zeros::<i32>(1).unwrap();
    // SAFETY: the image is from the source above, whose kernel writes one number.
    unsafe {
        let module = stream.device().load(&std::fs::read(folder.path("image")).unwrap()).unwrap();
        let kernel = module.kernel("k<2>").unwrap();
        stream.launch(&kernel, LaunchConfig::new([1; 3], [1; 3]), (&mut out,)).unwrap();
    }
    assert_eq!(stream.download(&out).unwrap().wait_sync().unwrap(), [42]);
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_gives_a_cubin_or_ptx() {
    assert!(compile(SOURCE.as_bytes(), "sm_90").starts_with(b"\x7fELF"));
    let ptx = compile(SOURCE.as_bytes(), "compute_90");
    crate::assert_has(str::from_utf8(&ptx).unwrap(), &[".entry answer", "42"]);
    compile(streamfence_benches::workload::SOURCE.as_bytes(), "sm_90");
}

#[test]
#[ignore = "needs ROCm"]
fn rocm_gives_a_code_object() {
    let image = compile(SOURCE.as_bytes(), "gfx942");
    assert!(image.starts_with(b"\x7fELF"));
    crate::assert_has(&String::from_utf8_lossy(&image), &["gfx942", "answer"]);
    compile(streamfence_benches::workload::SOURCE.as_bytes(), "gfx942");
}

#[cfg(target_os = "linux")]
#[test]
fn a_mistake_is_shown_at_its_line_and_the_old_output_stays() {
    let folder = Folder::new();
    folder.write("k.cu", "extern \"C\" __global__ void k() {\n    mistake();\n}");
    folder.write("image", "old");
    folder.fail(&["compile", "k.cu", "--target", "cpu", "-o", "image"], "k.cu:2");
    assert_eq!(folder.read("image"), "old");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let folder = Folder::new();
    folder.write("k.cu", SOURCE);
    folder.write("empty.cu", "\n");
    folder.write("binary.cu", b"\x7fELF\0");
    std::fs::File::create(folder.path("huge.cu")).unwrap().set_len(1 << 30).unwrap();
    for (file, cause) in [
        ("absent.cu", "cannot read absent.cu"),
        (".", "cannot read ."),
        ("empty.cu", "is empty"),
        ("binary.cu", "not source text"),
        ("huge.cu", "16 MiB"),
    ] {
        folder.fail(&["compile", file, "--target", "cpu"], cause);
    }
    folder.fail(&["compile", "k.cu", "--target", "h100"], "one like sm_90");
    folder.fail(&["compile", "k.cu", "--target", "cpu", "-o", "./k.cu"], "is an input");
}

#[cfg(target_os = "linux")]
#[test]
fn guarded_code_that_is_left_out_gets_a_warning() {
    let folder = Folder::new();
    let log_of = |guarded: &str| {
        let body = format!("#if __CUDA_ARCH__ >= 700\n{guarded}\n#endif");
        folder.write("k.cu", format!("extern \"C\" __global__ void k(double* p) {{\n{body}\n}}"));
        let output = folder.command(&["compile", "k.cu", "--target", "cpu"]).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    crate::assert_has(&log_of("*p = __dadd_rz(*p, 1);"), &["WARN", "only for NVIDIA", "__dadd_rz"]);
    crate::assert_has(
        &log_of("__syncthread();"),
        &["WARN", "without __CUDA_ARCH__", "__syncthread"],
    );
    assert!(log_of("*p = __dadd_rn(*p, 1);").starts_with("Compiled"));
}
