//! Rewriting a chain, where HIP has traps.

use std::sync::mpsc;

use super::*;

#[test]
fn a_node_takes_a_block_beyond_its_old_kernels_launch_bounds() {
    with_flaw("", || unsafe {
        let gated @ Gated { hip, stream, step, wide, .. } = &Gated::new();
        let (chains, x) = (hip.chains().unwrap(), hip.allocate(4).unwrap());
        word(x).store(0, SeqCst);
        let (args, block) = (args(x, 1), LaunchConfig::new([1; 3], [256, 1, 1]));
        let chain = chains.create_chain(&[Launch::new(*step, ONE, &args)]).unwrap();
        chains.rewrite_node(chain, 0, Launch::new(*wide, block, &args)).unwrap();
        chains.launch_chain(*stream, chain).unwrap();
        gated.open();
        assert_eq!(word(x).load(SeqCst), 256);

        // HIP's code for this is the one for a fault.
        let too_wide = Launch::new(*step, block, &args);
        let refusals =
            [chains.rewrite_node(chain, 0, too_wide), chains.create_chain(&[too_wide]).map(drop)];
        assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 2]);
    });
}

#[test]
fn allocations_leave_room_for_rewrites_which_are_refused_without_it() {
    with_flaw("small-memory", || unsafe {
        let gated @ Gated { hip, step, gate, .. } = &Gated::new();
        gated.open();
        let (chains, args) = (hip.chains().unwrap(), args(*gate, 1));
        let launch = Launch::new(*step, ONE, &args);
        let chain = chains.create_chain(&[launch]).unwrap();
        let rewrite_often = || (0..1000).try_for_each(|_| chains.rewrite_node(chain, 0, launch));
        assert!((0..64).any(|_| hip.allocate(1 << 20).is_err()));
        rewrite_often().unwrap();

        let malloc: extern "C" fn(&mut usize, usize) -> u32 = exported("hipMalloc");
        let rest = hip.available_memory().unwrap();
        hip.interop().unwrap().enter(&mut || assert_eq!(malloc(&mut 0, rest), 0)).unwrap();
        assert_eq!(rewrite_often().unwrap_err().kind(), ErrorKind::OutOfMemory);
    });
}

#[test]
fn shared_memory_leaves_the_same_room() {
    with_flaw("small-memory", || {
        let hip = HipBackend::new(0).unwrap();
        let shared = hip.shared_memory().unwrap();
        let refusal = (0..64).find_map(|_| shared.allocate_shared(2 << 20).err()).unwrap();
        assert_eq!(refusal.kind(), ErrorKind::OutOfMemory);
        assert!((32 << 20..34 << 20).contains(&hip.available_memory().unwrap()));
    });
}

#[test]
fn a_launch_does_not_wait_while_a_worn_graph_is_destroyed() {
    with_flaw("blocking-destroys", || unsafe {
        let gated @ Gated { hip, step, .. } = &Gated::new();
        let (stream, x) =
            (hip.create_stream(&Default::default()).unwrap(), hip.allocate(4).unwrap());
        let (finished, ending) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                let (chains, args) = (hip.chains().unwrap(), args(x, 1));
                let launch = Launch::new(*step, ONE, &args);
                let chain = chains.create_chain(&[launch]).unwrap();
                // A graph goes when the one after it wears out.
                for _ in 0..3 {
                    (0..9000).for_each(|_| chains.rewrite_node(chain, 0, launch).unwrap());
                    chains.launch_chain(stream, chain).unwrap();
                    hip.synchronize_stream(stream).unwrap();
                }
                finished.send(()).unwrap();
                chains.destroy_chain(chain).unwrap();
            });
            let outcome = ending.recv_timeout(Duration::from_secs(30));
            gated.open();
            outcome.expect("the launches should end before the other stream's gate opens");
        });
    });
}

#[test]
fn chains_are_off_if_rewrites_reach_an_idle_stream_late() {
    survives("stale-rewrites", false);
}

#[test]
fn the_trial_refuses_another_back_ends_chains() {
    with_flaw("", || {
        let (hip, cpu) = (HipBackend::new(0).unwrap(), CpuBackend::new());
        for (backend, chains) in
            [(&hip as &dyn ComputeBackend, &cpu as &dyn Chains), (&cpu, hip.chains().unwrap())]
        {
            assert_eq!(
                chains_work(backend, chains).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
        }
        assert!(chains_work(&hip, hip.chains().unwrap()).unwrap());
    });
}
