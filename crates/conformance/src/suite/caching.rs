//! A source is compiled once, and a change to anything that matters compiles it again.

use std::process::{self, Stdio};
use std::{env, fs};

use streamfence_core::{CompileOptions, Device, Module};

use crate::harness::Errand;
use crate::kernels::CACHED;
use crate::support::prelude::*;

scenarios![
    a_cached_image_gives_each_module_its_own_variables,
    a_change_to_any_input_gives_the_right_kernel.slow(),
    a_source_that_includes_a_file_is_never_stale,
    the_memory_cache_keeps_to_its_limit,
    threads_that_ask_at_once_compile_once,
    threads_share_one_failure_and_the_next_call_tries_again,
    threads_share_a_compilers_panic,
    a_cached_image_that_the_driver_refuses_is_rebuilt,
    a_compile_can_be_awaited,
    dropped_compiles_finish_and_leave_nothing_behind,
    an_awaited_compile_reports_a_shutdown,
    an_exit_waits_for_a_compile_under_way.slow(),
];

pub(super) const ERRANDS: &[(&str, Errand)] = &[("end amid a compile", end_amid_a_compile)];

/// Set if the process is to end by an `exit` on another thread, and not by leaving `main`.
const FROM_A_THREAD: &str = "STREAMFENCE_CONFORMANCE_EXIT_FROM_A_THREAD";

const THREADS: u64 = 8;

pub(super) fn numbered(number: u32) -> CompileOptions {
    CompileOptions::default().define("NUMBER", number)
}

/// Launches the kernel of `cached.cu`.
pub(super) fn number(module: &Module) -> Result<u32> {
    let (kernel, stream) = (module.kernel("number")?, module.device().stream()?);
    let mut out = stream.zeros::<u32>(1)?;
    // SAFETY: the argument matches, and the kernel writes one element.
    unsafe { stream.launch(&kernel, LaunchConfig::new([1; 3], [1; 3]), (&mut out,))? };
    Ok(read(&stream, &out)?[0])
}

#[track_caller]
pub(super) fn assert_builds(device: &Device, wanted: u32) {
    let built = device.compile_with(CACHED.1, &numbered(wanted));
    assert_eq!(built.and_then(|module| number(&module)).expect("it should run"), wanted);
}

fn a_cached_image_gives_each_module_its_own_variables(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let first = rig.device.compile(CACHED.1)?;
    assert_eq!([number(&first)?, number(&first)?], [1, 2]);
    let second = rig.device.compile(CACHED.1)?;
    assert_eq!([number(&second)?, number(&first)?], [1, 3]);
    let stats = rig.device.cache_stats();
    assert_eq!((stats.misses, stats.memory_hits, rig.probe.calls(Call::Compile)), (1, 1, 1));
    assert!(stats.disk_off.is_some_and(|why| why.contains("STREAMFENCE_CACHE_DIR")));
    Ok(())
}

fn a_change_to_any_input_gives_the_right_kernel(cx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let config = Config::default().cache_dir(folder.path().join("cache"));
    let source = |number: &str| format!("#include \"n.h\"\n#define NUMBER {number}\n{}", CACHED.1);
    let (sum, header) = (source("H + D + O"), "#define H 100");
    let options = |header: &str, define: u32, option: &str| {
        CompileOptions::default().header("n.h", header).define("D", define).option(option)
    };
    let cases = [
        (&sum, options(header, 10, "-DO=1"), 111),
        (&source("H + D - O"), options(header, 10, "-DO=1"), 109),
        (&sum, options("#define H 200", 10, "-DO=1"), 211),
        (&sum, options(header, 20, "-DO=1"), 121),
        (&sum, options(header, 10, "-DO=2"), 112),
        (&sum, options(header, 10, "-DO=1").fast_math(true), 111),
        (&sum, options(header, 10, "-DO=1").name("other.cu"), 111),
    ];
    // The second device finds them on disk, if the back end lets it.
    for is_first in [true, false] {
        let rig = cx.open_with(config.clone())?;
        for (source, options, wanted) in &cases {
            assert_eq!(number(&rig.device.compile_with(source, options)?)?, *wanted, "{options:?}");
        }
        let compiles = is_first || rig.device.cache_stats().disk_off.is_some();
        assert_eq!(rig.probe.calls(Call::Compile), if compiles { cases.len() as u64 } else { 0 });
    }
    Ok(())
}

fn a_source_that_includes_a_file_is_never_stale(cx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let device = cx.open_with(Config::default().cache_dir(folder.path().join("cache")))?.device;
    let header = folder.path().join("number.h");
    let source = format!("#include \"{}\"\n{}", header.display(), CACHED.1);
    for wanted in [5, 6] {
        fs::write(&header, format!("#define NUMBER {wanted}\n"))?;
        assert_eq!(number(&device.compile(&source)?)?, wanted);
    }
    assert_eq!(device.cache_stats().uncacheable, 2);
    Ok(())
}

fn the_memory_cache_keeps_to_its_limit(cx: &Context) -> Outcome {
    let image = cx.backend()?.compile(CACHED.1, &numbered(1))?;
    let rig = cx.open_with(Config::default().memory_cache_limit(image.len() * 3 / 2))?;
    for (wanted, compiles) in [(1, 1), (1, 1), (2, 2), (2, 2), (1, 3)] {
        assert_builds(&rig.device, wanted);
        assert_eq!(rig.probe.calls(Call::Compile), compiles);
    }
    Ok(())
}

/// Holds the compiler until every thread has asked, and then lets `release` decide its fate.
fn compile_together(rig: &Rig, release: impl FnOnce()) -> Vec<Result<Module>> {
    thread::scope(|scope| {
        let ask = |_| scope.spawn(|| rig.device.compile(CACHED.1));
        let threads: Vec<_> = (0..THREADS).map(ask).collect();
        eventually("all but one thread wait", || rig.device.cache_stats().joined == THREADS - 1);
        release();
        threads.into_iter().map(|thread| thread.join().expect("no call panics")).collect()
    })
}

fn threads_that_ask_at_once_compile_once(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().memory_cache_limit(0))?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    let modules = compile_together(&rig, || {
        // Another source waits for none of them.
        eventually("the compile starts", || rig.probe.calls(Call::Compile) == 1);
        assert_builds(&rig.device, 2);
        signal.complete();
    });
    for module in modules {
        assert_eq!(number(&module?)?, 1);
    }
    assert_eq!(rig.probe.calls(Call::Compile), 2);
    Ok(())
}

fn threads_share_one_failure_and_the_next_call_tries_again(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    for outcome in compile_together(&rig, || signal.fail("the disk is full")) {
        assert_caused_by(outcome, "the disk is full");
    }
    assert_eq!(rig.probe.calls(Call::Compile), 1);
    assert_eq!(number(&rig.device.compile(CACHED.1)?)?, 1);
    Ok(())
}

fn threads_share_a_compilers_panic(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.panic_next_after(Call::Compile, until);
    for outcome in compile_together(&rig, || signal.complete()) {
        assert_mentions(&assert_fails(outcome, ErrorKind::DeviceLost), &[ON_PURPOSE]);
    }
    assert_eq!(rig.probe.calls(Call::Compile), 1);
    Ok(())
}

fn a_cached_image_that_the_driver_refuses_is_rebuilt(cx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let rig = cx.open_with(Config::default().cache_dir(folder.path().join("cache")))?;
    let refusal = Error::new(ErrorKind::Driver, "not an image");
    assert_builds(&rig.device, 1);
    rig.probe.fail(Call::LoadModule, 0..1, refusal.clone());
    assert_builds(&rig.device, 1);
    assert_eq!(rig.probe.calls(Call::Compile), 2);
    rig.probe.fail(Call::LoadModule, .., refusal);
    assert_fails(rig.device.compile_with(CACHED.1, &numbered(1)), ErrorKind::Driver);
    assert_eq!(rig.probe.calls(Call::Compile), 3);
    Ok(())
}

fn a_compile_can_be_awaited(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    let pending = rig.device.compile_async(CACHED.1, &numbered(4));
    assert_pending(&pending.fence());
    signal.complete();
    assert_eq!(number(&block_on(pending)?)?, 4);
    for (source, kind) in [("oops", ErrorKind::Compile), ("a\0b", ErrorKind::InvalidArgument)] {
        assert_fails(block_on(rig.device.compile_async(source, &numbered(4))), kind);
    }
    Ok(())
}

fn dropped_compiles_finish_and_leave_nothing_behind(cx: &Context) -> Outcome {
    const DROPPED: u64 = 100;
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    let (probe, loads) = (rig.probe.clone(), rig.probe.calls(Call::LoadModule));
    (0..DROPPED).for_each(|_| drop(rig.device.compile_async(CACHED.1, &numbered(4))));
    drop(rig);
    signal.complete();
    cx.settle();
    assert_eq!((probe.calls(Call::Compile), probe.calls(Call::LoadModule)), (1, loads + DROPPED));
    Ok(())
}

fn an_awaited_compile_reports_a_shutdown(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    let under_way = rig.device.compile_async(CACHED.1, &numbered(4));
    eventually("the compile starts", || rig.probe.calls(Call::Compile) == 1);
    rig.device.shutdown(patience())?;
    assert_fails(rig.device.compile_async(CACHED.1, &numbered(5)).wait_sync(), ErrorKind::Shutdown);
    signal.complete();
    assert_fails(under_way.wait_sync(), ErrorKind::Shutdown);
    Ok(())
}

fn end_amid_a_compile(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    drop(rig.device.compile_async(CACHED.1, &numbered(4)));
    eventually("the compile starts", || rig.probe.calls(Call::Compile) == 1);
    thread::spawn(move || {
        // Nothing announces an exit. This is longer than one waits for other driver calls.
        thread::sleep(Duration::from_millis(1500));
        println!("still here");
        signal.complete();
    });
    if env::var_os(FROM_A_THREAD).is_some() {
        let _ = thread::spawn(|| process::exit(0)).join();
    }
    Ok(())
}

fn an_exit_waits_for_a_compile_under_way(cx: &Context) -> Outcome {
    in_parallel(2, |index| {
        let mut process = cx.errand(ERRANDS[0].0)?;
        process.envs((index == 1).then_some((FROM_A_THREAD, "1"))).stdin(Stdio::null());
        let output = process.output()?;
        let waited = String::from_utf8_lossy(&output.stdout).contains("still here");
        assert!(output.status.success() && waited, "{output:?}");
        Ok(())
    });
    Ok(())
}
