//! Queued work, direct work, and the changes between them.

use std::thread;

use streamfence_core::{Config, Error, ErrorKind, Fence, LaunchConfig, NativeCall};

use super::rig::{ONE, Rig, step};
use crate::translate::*;

#[test]
fn a_barrier_follows_queued_work_and_later_work_follows_it() {
    let rig = Rig::new();
    for stream in [PER_THREAD, rig.new_stream()] {
        let word = rig.word(stream, 1);
        let gate = rig.hold(stream);
        assert!(rig.step(stream, word, 2));
        rig.translator.barrier("unknown", || rig.step_directly(stream, word, 3));
        rig.assert_held(stream);
        gate.complete();

        let gate = rig.hold(stream);
        rig.translator.barrier("unknown", || rig.step_directly(stream, word, 4));
        assert!(rig.step(stream, word, 5));
        rig.assert_held(stream);
        gate.complete();
        assert_eq!(rig.read(stream, word), (2..=5).fold(1, step));
    }
    // The first barrier of the second round met both queues.
    assert_eq!(rig.translator.detours().1["unknown"], 3);
}

#[test]
fn the_legacy_stream_takes_turns_with_another_threads_queue() {
    let rig = Rig::new();
    let word = rig.word(PER_THREAD, 1);
    let gate = rig.hold(PER_THREAD);
    assert!(rig.step(PER_THREAD, word, 2));
    let later = rig.on_thread(|| {
        assert!(!rig.step(LEGACY, word, 3));
        rig.assert_held(LEGACY);
        gate.complete();
        rig.hold(LEGACY)
    });
    assert!(rig.step(PER_THREAD, word, 4));
    rig.assert_held(PER_THREAD);
    later.complete();
    assert_eq!(rig.read(PER_THREAD, word), (2..=4).fold(1, step));
}

#[test]
fn one_threads_work_does_not_hold_anothers() {
    let rig = Rig::new();
    rig.word(PER_THREAD, 1);
    let gate = rig.hold(PER_THREAD);
    assert_eq!(rig.on_thread(|| rig.read(PER_THREAD, rig.word(PER_THREAD, 7))), 7);
    gate.complete();
}

#[test]
fn nothing_is_queued_during_a_barrier_or_a_capture_or_after_standing_aside() {
    let rig = Rig::new();
    let (translator, word) = (rig.translator, rig.word(PER_THREAD, 1));
    translator.barrier("unknown", || assert!(!rig.step(PER_THREAD, word, 2)));
    assert_eq!(translator.begin_capture(|| 900), 900);
    assert!(rig.step(PER_THREAD, word, 3));
    assert_eq!(translator.begin_capture(|| SUCCESS), SUCCESS);
    assert!(!rig.step(PER_THREAD, word, 4));
    assert_eq!(translator.allocate(PER_THREAD, &mut 0, 8, |_| 77), 77);
    translator.end_capture();
    assert!(rig.step(PER_THREAD, word, 5));
    translator.stand_aside("this is a test");
    assert!(!rig.step(PER_THREAD, word, 6));
    assert_eq!(rig.read(PER_THREAD, word), (2..=6).fold(1, step));
}

#[test]
fn a_stream_that_is_often_interrupted_stops_queuing_until_that_ends() {
    let rig = Rig::with(4, Config::default());
    let word = rig.word(PER_THREAD, 1);
    let round = |len| {
        rig.translator.barrier("unknown", || ());
        (0..len).filter(|_| rig.step(PER_THREAD, word, 1)).count()
    };
    assert_eq!([10, 10, 10, 10, 300, 10].map(round), [6, 2, 0, 0, 284, 6]);
    assert_eq!(rig.read(PER_THREAD, word), [1; 350].into_iter().fold(1, step));
}

#[test]
fn a_bad_launch_gets_the_drivers_own_answer() {
    let rig = Rig::new();
    let word = rig.word(PER_THREAD, 1);
    let arguments = [(&raw const word).cast(); 2];
    for (config, arguments) in [
        (LaunchConfig::new([0, 1, 1], [1; 3]), arguments.as_ptr()),
        (LaunchConfig::new([1; 3], [1 << 20, 1, 1]), arguments.as_ptr()),
        (ONE, std::ptr::null()),
    ] {
        // SAFETY: none of these runs.
        let status =
            unsafe { rig.translator.launch(PER_THREAD, &rig.function, config, arguments, || 1) };
        assert_eq!(status, 1);
    }
    assert_eq!(rig.read(PER_THREAD, word), 1);
}

#[test]
fn a_library_call_runs_in_its_place_or_goes_directly() {
    let rig = Rig::new();
    let word = rig.word(PER_THREAD, 1);
    for (by, is_prepared) in [(2, true), (4, false)] {
        let call = move |_: &mut NativeCall<'_>| {
            // SAFETY: the word is live, and the earlier work on it is done.
            unsafe { *(word as *mut u64) = step(*(word as *const u64), by) };
            Ok(())
        };
        let direct = || rig.step_directly(PER_THREAD, word, by);
        // SAFETY: on the CPU the call does the work itself.
        unsafe {
            rig.translator.call(
                "library",
                PER_THREAD,
                [word],
                |_| Some((move || is_prepared.then_some(call), None)),
                direct,
            )
        };
        rig.step(PER_THREAD, word, by + 1);
    }
    assert_eq!(rig.read(PER_THREAD, word), (2..=5).fold(1, step));
    assert_eq!(rig.translator.detours().1["library"], 1);
}

#[test]
fn a_library_calls_launches_take_its_place_unless_one_is_refused() {
    let rig = Rig::new();
    let word = rig.word(PER_THREAD, 1);
    let launch = |config, by: u64| {
        let values = [word, by].map(|value| value.to_ne_bytes().to_vec()).into();
        Launch { kernel: rig.function.kernel.clone(), config, values }
    };
    let call = move |_: &mut NativeCall<'_>| {
        // SAFETY: the word is live, and the earlier work on it is done.
        unsafe { *(word as *mut u64) = step(*(word as *const u64), 4) };
        Ok(())
    };
    let refused = launch(LaunchConfig::new([1; 3], [1 << 20, 1, 1]), 9);
    for launches in [vec![launch(ONE, 2), launch(ONE, 3)], vec![refused]] {
        let prepare = |_| Some((move || Some(call), Some(launches.into())));
        // SAFETY: the arguments match, and on the CPU the call does the work itself.
        unsafe { rig.translator.call("library", PER_THREAD, [word], prepare, || unreachable!()) };
    }
    assert_eq!(rig.read(PER_THREAD, word), (2..=4).fold(1, step));
}

#[test]
fn a_later_failure_comes_out_of_every_wait_with_the_drivers_code() {
    let rig = Rig::new();
    let (word, event) = (rig.word(PER_THREAD, 1), rig.event());
    let (signal, fence) = Fence::manual();
    fence.wait_async(&rig.current(PER_THREAD)).unwrap();
    assert!(rig.step(PER_THREAD, word, 2));
    rig.record(event, PER_THREAD);
    signal.fail(Error::new(ErrorKind::Driver, "an illegal address").with_native_code(700));
    assert_eq!(rig.translator.synchronize(PER_THREAD, || SUCCESS), 700);
    assert_eq!(rig.translator.synchronize_event(event, || SUCCESS), 700);
    assert_eq!(rig.try_read(PER_THREAD, word), Err(700));
}

#[test]
fn random_programs_on_several_threads_get_their_results() {
    let (eager, patient) = (Rig::new(), Rig::with(3, Config::default()));
    [&eager, &patient].into_iter().for_each(run_random_programs);
    assert!(eager.translator.detours().1["unknown"] > 0 && patient.translator.detours().0 > 0);
}

/// Each thread moves its words among its own stream and two that all share, as cudarc would.
fn run_random_programs(rig: &Rig) {
    let streams = [PER_THREAD, rig.new_stream(), rig.new_stream()];
    let program = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut words = [0, 1, 2].map(|value| (rig.word(PER_THREAD, value), value, rig.event()));
        words.iter().for_each(|(.., event)| rig.record(*event, PER_THREAD));
        for by in 0..400 {
            let (stream, (word, value, event)) =
                (streams[rng.usize(..3)], &mut words[rng.usize(..3)]);
            rig.wait(stream, *event);
            match rng.u32(..100) {
                0 => _ = rig.translator.barrier("unknown", || rig.step_directly(stream, *word, by)),
                choice => {
                    if choice < 10 {
                        assert_eq!(rig.read(stream, *word), *value, "seed {seed}");
                        rig.free(stream, *word);
                        *word = rig.word(stream, *value);
                    }
                    rig.step(stream, *word, by);
                }
            }
            *value = step(*value, by);
            rig.record(*event, stream);
        }
    };
    thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || program(seed))));
}
