//! Source becomes a module, or an error that says why not.

use streamfence_core::{CompileOptions, Module};

use crate::kernels::{CONFIGURED, STEPS};
use crate::support::prelude::*;

scenarios![
    defines_and_nested_headers_reach_the_kernel,
    modules_with_the_same_names_stay_apart,
    source_as_people_save_it_gives_the_same_kernel,
    a_rejected_source_gives_the_compilers_log,
    an_option_reaches_the_compiler,
    text_that_no_compiler_could_take_is_an_error,
    source_past_sixteen_mib_is_refused_unread,
    an_unknown_kernel_is_refused_by_name,
    a_damaged_image_is_an_error,
    a_kernel_keeps_its_module_loaded,
];

/// `7 * SCALE + FROM_HEADERS`.
fn answer(module: &Module) -> Result<u32> {
    let kernel = module.kernel("answer")?;
    let stream = kernel.device().stream()?;
    let mut out = stream.zeros::<u32>(1)?;
    // SAFETY: the arguments match `configured.cu`, which writes one element.
    unsafe { stream.launch(&kernel, LaunchConfig::new([1; 3], [1; 3]), (&mut out, 49.0f32))? };
    Ok(read(&stream, &out)?[0])
}

fn defines_and_nested_headers_reach_the_kernel(cx: &Context) -> Outcome {
    let options = (CompileOptions::default().fast_math(true))
        .define("SCALE", "1 + 2")
        .define("WITH_HEADERS", "")
        .header("outer.h", "#include \"sub/inner.h\"\n#define FROM_HEADERS (INNER + 100)\n")
        .header("sub/inner.h", "#define INNER 5000\n");
    assert_eq!(answer(&cx.open()?.device.compile_with(CONFIGURED.1, &options)?)?, 5121);
    Ok(())
}

fn modules_with_the_same_names_stay_apart(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let plain = device.compile(CONFIGURED.1)?;
    let scaled =
        device.compile_with(CONFIGURED.1, &CompileOptions::default().define("SCALE", 6))?;
    assert_eq!([answer(&plain)?, answer(&scaled)?, answer(&plain)?], [7, 42, 7]);
    Ok(())
}

fn source_as_people_save_it_gives_the_same_kernel(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let saved =
        |text: &str| format!("\u{feff}// Réglé à 20 °C\n{}", text.trim_end()).replace('\n', "\r\n");
    let options = (CompileOptions::default().name("my kernels/première version.cu"))
        .define("WITH_HEADERS", 1)
        .header("outer.h", saved("#define FROM_HEADERS \\\n 30"));
    for source in [saved(CONFIGURED.1), format!("{}\0", CONFIGURED.1)] {
        assert_eq!(answer(&device.compile_with(&source, &options)?)?, 37);
    }
    Ok(())
}

fn a_rejected_source_gives_the_compilers_log(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let source =
        "extern \"C\" __global__ void broken(int* out) {\n\n    *out = never_declared;\n}\n";
    let compiled = device.compile_with(source, &CompileOptions::default().name("mine.cu"));
    let error = assert_fails(compiled, ErrorKind::Compile);
    assert_mentions(&error, &["never_declared"]);
    // The prelude must not shift the line.
    assert_mentions(&error, &["mine.cu:3:", "mine.cu(3)"]);

    let headless = CompileOptions::default().define("WITH_HEADERS", 1);
    let error = assert_fails(device.compile_with(CONFIGURED.1, &headless), ErrorKind::Compile);
    assert_mentions(&error, &["outer.h"]);
    Ok(device.health()?)
}

fn an_option_reaches_the_compiler(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    let with =
        |option| device.compile_with(CONFIGURED.1, &CompileOptions::default().option(option));
    assert_eq!(answer(&with("-DSCALE=4")?)?, 28);
    let error = with("--no-such-option").map(drop).expect_err("no compiler has this option");
    assert_mentions(&error, &["no-such-option"]);
    Ok(())
}

fn text_that_no_compiler_could_take_is_an_error(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let plain = CompileOptions::default;
    for options in [
        plain().define("not a name", 1),
        plain().define("", 1),
        plain().define("SCALE", "1\0 + 2"),
        plain().header("../outer.h", ""),
        plain().header("/outer.h", ""),
        plain().header("outer.h", "1").header("outer.h", "2"),
        plain().option("-D\0X"),
    ] {
        eprintln!("{options:?}");
        assert_fails(rig.device.compile_with(CONFIGURED.1, &options), ErrorKind::InvalidArgument);
    }
    assert_fails(rig.device.compile("int a;\0int b;"), ErrorKind::InvalidArgument);
    assert_eq!(rig.probe.calls(Call::Compile), 0);
    Ok(())
}

fn source_past_sixteen_mib_is_refused_unread(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let error =
        assert_fails(rig.device.compile(&" ".repeat(16 * MIB + 1)), ErrorKind::InvalidArgument);
    assert_mentions(&error, &["16 MiB", "16777216"]);
    assert_eq!(rig.probe.calls(Call::Compile), 0);
    Ok(())
}

fn an_unknown_kernel_is_refused_by_name(cx: &Context) -> Outcome {
    let module = cx.load(&cx.open()?.device, STEPS)?;
    let error = assert_fails(module.kernel("step_z"), ErrorKind::InvalidArgument);
    assert_mentions(&error, &["step_z"]);
    // `mix` is a device function, and `malloc` is in reach of a careless symbol look-up.
    for name in ["", "set\0", "mix", "malloc"] {
        eprintln!("{name:?}");
        assert_fails(module.kernel(name), ErrorKind::InvalidArgument);
    }
    module.kernel("set")?;
    Ok(())
}

fn a_damaged_image_is_an_error(cx: &Context) -> Outcome {
    let device = cx.open()?.device;
    for image in [&b""[..], b"\0", b"neither code nor a container of code"] {
        // SAFETY: no back end takes these bytes for code.
        let loaded = unsafe { device.load(image) };
        assert!(loaded.is_err(), "{image:?} was loaded");
    }
    assert_eq!(answer(&cx.load(&device, CONFIGURED)?)?, 7);
    Ok(())
}

fn a_kernel_keeps_its_module_loaded(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream], before) = (rig.streams(), rig.probe.live(Object::Module));
    let kernel = cx.load(&rig.device, CONFIGURED)?.kernel("answer")?;
    let mut out = stream.zeros::<u32>(1)?;
    let gate = Gate::on_host(&stream)?;
    for _ in 0..100 {
        // SAFETY: the arguments match, and the kernel writes one element.
        unsafe { stream.launch(&kernel, LaunchConfig::new([1; 3], [1; 3]), (&mut out, 81.0f32))? };
    }
    drop(kernel);
    assert_pending(&stream.fence());
    assert_eq!(rig.probe.live(Object::Module), before + 1, "queued launches need their module");
    gate.open();
    assert_holds(&stream, &out, &[9]);
    eventually("an unused module is unloaded", || rig.probe.live(Object::Module) == before);
    Ok(())
}
