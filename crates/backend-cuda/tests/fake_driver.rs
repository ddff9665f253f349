//! Drivers that are missing, old or strange, each in a process of its own.
#![cfg(target_os = "linux")]

mod child;

use std::fs;
use std::process::Command;

use streamfence_backend_cuda::{CudaBackend, ForeignModule, devices};
use streamfence_core::backend::support::Library;
use streamfence_core::backend::{
    ComputeBackend, GraphNode, Launch, PackedArgs, RawEvent, RawKernel, RawStream, Work,
};
use streamfence_core::{Error, ErrorKind, LaunchConfig};
use tempfile::TempDir;

fn library_folder(command: &mut Command) -> TempDir {
    let folder = TempDir::new().unwrap();
    command.env("LD_LIBRARY_PATH", folder.path());
    folder
}

/// Runs `body` over a driver whose `cuInit` returns `init`, and that lacks some functions.
fn with_driver(init: i32, lacking: &[&str], body: impl FnOnce()) {
    let build = |command: &mut Command| {
        let folder = library_folder(command);
        let mut source = include_str!("fake_driver.c").to_owned();
        let declared = include_str!("../src/api.rs").split("fn cu").skip(1);
        let names = declared.map(|rest| format!("cu{}", rest.split('(').next().unwrap()));
        for name in names.chain(["cuGetErrorString".into()]) {
            if !source.contains(&format!("int {name}(")) && !lacking.contains(&&*name) {
                source += &format!("int {name}() {{ return 0; }}\n");
            }
        }
        fs::write(folder.path().join("fake.c"), source).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "fake.c", "-o", "libcuda.so.1"]).current_dir(&folder);
        cc.args(lacking.iter().map(|name| format!("-DLACKS_{name}")));
        assert!(cc.arg(format!("-DINIT_STATUS={init}")).status().unwrap().success());
        folder
    };
    child::isolated(build, body);
}

fn counter(name: &str) -> i32 {
    // SAFETY: this is the fake, and all of its counters have this signature.
    unsafe {
        let fake = Library::open("the fake", ["libcuda.so.1".into()], "").unwrap();
        fake.function::<extern "C" fn() -> i32>(name).unwrap()()
    }
}

#[track_caller]
fn expect(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.message().contains(word)), "{error}");
}

#[test]
fn a_driver_that_does_not_load_says_what_was_tried_and_what_is_needed() {
    // Empty files hide any real driver on this machine.
    let hide = |command: &mut Command| {
        let folder = library_folder(command);
        for name in ["libcuda.so.1", "libcuda.so"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        folder
    };
    child::isolated(hide, || {
        for error in [devices().unwrap_err(), CudaBackend::new(0).unwrap_err()] {
            expect(&error, ErrorKind::Unavailable, &["libcuda.so.1", "too short", "CUDA 12.0"]);
        }
    });
}

#[test]
fn a_missing_symbol_is_named() {
    with_driver(0, &["cuGraphUpload"], || {
        expect(&devices().unwrap_err(), ErrorKind::Unavailable, &["`cuGraphUpload`", "CUDA 12.0"]);
    });
}

#[test]
fn symbols_after_cuda_12_0_are_optional() {
    let newer = [
        "cuFuncGetName",
        "cuFuncGetParamInfo",
        "cuFuncLoad",
        "cuGraphAddDependencies_v2",
        "cuModuleEnumerateFunctions",
        "cuModuleGetFunctionCount",
    ];
    with_driver(0, &newer, || {
        let backend = CudaBackend::new(0).unwrap();
        assert!(!backend.info().capabilities.checks_arguments);
        assert!(!devices().unwrap()[1].capabilities.overlap);
        // SAFETY: the fake reads no image and no handle.
        let kernel = unsafe { backend.find_kernel(backend.load_module(b".version").unwrap(), "k") };
        assert_eq!(kernel.unwrap().parameters, None);
    });
}

#[test]
fn a_driver_with_no_device_is_unavailable() {
    with_driver(100, &[], || {
        let error = devices().unwrap_err();
        expect(&error, ErrorKind::Unavailable, &["cuInit", "CUDA_ERROR_NO_DEVICE", "nvidia-smi"]);
        assert_eq!(error.native_code(), Some(100));
    });
}

#[test]
fn each_status_keeps_its_code_even_if_nobody_knows_it() {
    with_driver(0, &[], || {
        let backend = CudaBackend::new(0).unwrap();
        // SAFETY: the fake returns the handle as its status.
        let query = |code: i32| unsafe { backend.query_event(RawEvent(code as u64)) };
        assert!(query(0).unwrap() && !query(600).unwrap());
        for (code, kind, words) in [
            (700, ErrorKind::DeviceLost, "CUDA_ERROR_ILLEGAL_ADDRESS (700)"),
            (2, ErrorKind::OutOfMemory, "(2)"),
            (227, ErrorKind::InvalidArgument, "update the driver"),
            (806, ErrorKind::Unavailable, "MPS server"),
            (919, ErrorKind::Unavailable, "fabric manager"),
            (31337, ErrorKind::Driver, "unknown status (31337)"),
            (-5, ErrorKind::Driver, "unknown status (-5)"),
        ] {
            let error = query(code).unwrap_err();
            expect(&error, kind, &["cuEventQuery", words]);
            assert_eq!(error.native_code(), Some(code));
        }
    });
}

#[test]
fn only_a_device_that_can_share_with_other_processes_offers_to() {
    with_driver(0, &[], || {
        for (index, shares) in [(0, true), (1, false)] {
            let backend = CudaBackend::new(index).unwrap();
            let listed = &devices().unwrap()[index].capabilities;
            assert_eq!([listed.shared_memory, listed.shared_events], [shares; 2]);
            assert_eq!(
                [backend.shared_memory().is_some(), backend.shared_events().is_some()],
                [shares; 2]
            );
        }
    });
}

#[test]
fn only_an_open_device_holds_a_context() {
    with_driver(0, &[], || {
        assert_eq!(devices().unwrap()[1].to_string(), "cuda:1 (Fake)");
        expect(&CudaBackend::new(2).unwrap_err(), ErrorKind::Unavailable, &["cuda:2", "cuda:1"]);
        assert_eq!(counter("fake_retained"), 0);
        let backend = CudaBackend::new(1).unwrap();
        assert_eq!(counter("fake_retained"), 1);
        drop(backend);
        assert_eq!(counter("fake_retained"), 0);
    });
}

#[test]
fn each_call_runs_in_its_own_context_and_restores_the_threads() {
    with_driver(0, &[], || {
        let backends = [0, 1].map(|index| CudaBackend::new(index).unwrap());
        let seen = |index: usize| backends[index].create_stream(&Default::default()).unwrap().0;
        assert_eq!((seen(0), seen(1), counter("fake_depth")), (16, 17, 0));
        backends[0].attach_thread();
        assert_eq!((seen(1), seen(0), counter("fake_depth")), (17, 16, 1));
    });
}

#[test]
fn memory_works_without_a_pool_and_is_bounded_by_the_device() {
    with_driver(0, &[], || {
        let backend = CudaBackend::new(0).unwrap();
        assert_eq!(backend.allocate(5 << 30).unwrap().0, 5 << 30);
        expect(&backend.allocate(1 << 40).unwrap_err(), ErrorKind::OutOfMemory, &["8589934592"]);
    });
}

#[test]
fn a_fork_after_listing_is_refused_by_name() {
    with_driver(0, &[], || {
        assert!(child::holds_after_fork(|| CudaBackend::new(0).is_ok()));
        let backend = CudaBackend::new(0).unwrap();
        assert!(child::holds_after_fork(|| {
            let errors = [CudaBackend::new(0).unwrap_err(), backend.allocate(1).unwrap_err()];
            errors
                .iter()
                .all(|e| e.kind() == ErrorKind::Unavailable && e.message().contains("fork"))
        }));
        backend.allocate(1).unwrap();
    });
}

#[test]
fn an_edge_is_programmatic_only_between_two_kernels_that_overlap() {
    with_driver(0, &[], || {
        let (backend, args) = (CudaBackend::new(1).unwrap(), PackedArgs::new());
        let (chains, one) = (backend.chains().unwrap(), LaunchConfig::new([1; 3], [1; 3]));
        let [plain, early, whole] = [one, one.overlap(), one.overlap().cooperative()]
            .map(|config| Launch::new(RawKernel(1), config, &args));
        let edges = || {
            let next = || Some(counter("fake_next_edge")).filter(|edge| *edge != 0);
            Vec::from_iter(std::iter::from_fn(next))
        };
        // SAFETY: the fake reads no handle.
        unsafe {
            let chain = chains.create_chain(&[early, early, plain, early, early, whole]).unwrap();
            assert_eq!(edges(), [121, 230, 340, 451, 560]);
            chains.rewrite_node(chain, 1, early).unwrap();
            chains.rewrite_node(chain, 1, plain).unwrap_err();
            chains.rewrite_node(chain, 2, early).unwrap_err();

            let after = [vec![], vec![0], vec![0], vec![1, 2], vec![3], vec![]];
            chains.create_branched_chain(&[early; 6], &after).unwrap();
            assert_eq!(edges(), [121, 130, 240, 340, 451]);

            chains.create_chain_with_events(&[early; 2], &[RawEvent(1); 2]).unwrap();
            assert_eq!(edges(), [120, 230, 340]);
        }
    });
}

/// A kernel's number is also that of its arguments, and a launch of the chain shows a digit for each node.
fn rewrite_with_larger_arguments() {
    let backend = CudaBackend::new(0).unwrap();
    let (chains, one) = (backend.chains().unwrap(), LaunchConfig::new([1; 3], [1; 3]));
    let lists = [0, 1, 2, 3, 4, 5].map(|words| {
        let mut args = PackedArgs::new();
        (0..words).for_each(|_| args.push(&[0; 8]));
        args
    });
    let launch = |kernel: usize| Launch::new(RawKernel(kernel as u64), one, &lists[kernel]);
    // SAFETY: the fake reads no arguments and no stream.
    unsafe {
        let chain = chains.create_chain(&[2, 2, 4].map(launch)).unwrap();
        let after = |(node, kernel)| {
            chains.rewrite_node(chain, node, launch(kernel)).unwrap();
            chains.launch_chain(RawStream(1), chain).unwrap();
            (counter("fake_launched"), counter("fake_executables"))
        };
        let found = [(0, 1), (2, 3), (1, 3), (0, 3), (2, 4), (0, 5), (1, 5)].map(after);
        assert_eq!(found, [(124, 1), (123, 1), (133, 2), (333, 2), (334, 2), (534, 3), (554, 3)]);
        chains.destroy_chain(chain).unwrap();

        let graphs = backend.graphs().unwrap();
        let graph = graphs.create_graph(&[GraphNode::new(Work::Launch(launch(2)), &[])]).unwrap();
        graphs.update_node(graph, 0, Work::Launch(launch(3))).unwrap_err();
        graphs.destroy_graph(graph).unwrap();
    }
    assert_eq!(["fake_outgrown", "fake_executables"].map(counter), [0, 0]);
}

#[test]
fn no_node_gets_larger_arguments_than_it_was_instantiated_with() {
    with_driver(0, &[], rewrite_with_larger_arguments);
}

#[test]
fn nor_does_it_where_the_driver_tells_no_sizes() {
    with_driver(0, &["cuFuncGetParamInfo"], rewrite_with_larger_arguments);
}

#[test]
fn ptx_gives_second_forms_on_a_device_that_can_overlap() {
    const PTX: &[u8] = b".version 8.0\r\n.target sm_80\n.address_size 64
        .entry fit() { ret; } .entry unfit() { membar.gl; }";
    // SAFETY: the fake reads no image and no handle.
    with_driver(0, &["cuFuncGetParamInfo"], || unsafe {
        for (index, overlaps) in [(0, false), (1, true)] {
            let backend = CudaBackend::new(index).unwrap();
            assert_eq!(backend.info().capabilities.overlap, overlaps);
            let loaded = backend.load_module(PTX).unwrap();
            let foreign = || ForeignModule::from_raw(loaded.as_ptr());
            let find = |name| backend.find_kernel(loaded, name).unwrap();
            let [fit, unfit] = ["fit", "unfit"].map(find);
            assert!(!fit.has_variables);

            // Another module gets the same handle.
            backend.unload_module(loaded).unwrap();
            backend.load_object(Box::new(foreign())).unwrap();
            assert!(find("fit").has_variables && find("fit").second_form.is_none());
            backend.load_object(Box::new(foreign().with_image(PTX))).unwrap();
            assert!(!find("fit").has_variables);

            for (kernel, is_fit) in [(fit, true), (unfit, false), (find("fit"), true)] {
                let made = kernel.second_form.map(|form| form.make().unwrap());
                let waits = |text| String::from_utf8(text).unwrap().contains("griddepcontrol.wait");
                assert_eq!(made.map(|it| it.is_some_and(waits)), overlaps.then_some(is_fit));
            }
            assert_eq!(counter("fake_retained"), 1);
        }
    });
}
