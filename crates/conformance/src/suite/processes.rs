//! Fences and buffers keep their meaning in another process, also when one of the two dies.

use std::time::Instant;

use super::sharing::{assert_freed, open_sharing};
use crate::support::partner::Partner;
use crate::support::prelude::*;

scenarios![
    processes_take_turns_on_a_slice_and_pass_no_fence_early,
    an_importer_sees_the_exporters_failure,
    the_exporters_death_fails_its_fences_and_no_other_work.alone(),
    a_forked_child_does_not_hide_the_exporters_death,
    a_fence_that_passed_before_an_exit_is_not_lost,
    a_stopped_exporter_gives_a_timeout_and_delays_no_other,
    memory_stays_until_each_importer_has_dropped_it_or_died,
    an_import_is_mapped_once_and_closed_when_the_device_is_idle,
    an_exporter_outlives_importers_that_die_waiting,
    another_user_cannot_import,
    many_imported_fences_take_no_threads_descriptors_or_cpu.alone(),
];

/// The contract. It is measured from the moment when the system says that the process has gone.
const NOTICE: Duration = Duration::from_secs(1);

fn processes_take_turns_on_a_slice_and_pass_no_fence_early(cx: &Context) -> Outcome {
    let (rig, mut partner) = (open_sharing(cx, Config::default())?, Partner::start(cx)?);
    let ([stream], mut expected) = (rig.streams(), random::<u32>(3 * LEN));
    let mut whole = stream.alloc_shared(3 * LEN)?;
    stream.write(&mut whole, &expected)?;
    let mut middle = whole.slice(LEN..2 * LEN)?;
    partner.import("map", &middle.export()?);

    for hold in Hold::both() {
        let gate = rig.gate(&stream, hold)?;
        let mut theirs = Vec::new();
        for key in [0, 2, 4, 6] {
            rig.step(&stream, &mut middle, key)?;
            partner.import("wait", &stream.fence().export()?);
            partner.tell(&format!("step {}", key + 1));
            let fence = partner.fence("fence")?;
            fence.wait_async(&stream)?;
            theirs.push(fence);
        }
        assert_pending(&theirs[0]);
        gate.open();
        let turned = stepped(&expected[LEN..2 * LEN], 0..8);
        expected[LEN..2 * LEN].copy_from_slice(&turned);
        assert_holds(&stream, &whole, &expected);
    }
    Ok(())
}

fn an_importer_sees_the_exporters_failure(cx: &Context) -> Outcome {
    let (rig, mut partner) = (open_sharing(cx, Config::default())?, Partner::start(cx)?);
    let [stream] = rig.streams();
    partner.export("share 1");
    ["hold Host", "refuse-launches", "step 1"].into_iter().for_each(|line| partner.tell(line));
    let handle = partner.export("fence");
    let early = Fence::import(&handle, patience())?;
    early.wait_async(&stream)?;
    partner.tell("open");

    let waited = early.wait_sync();
    let late = Fence::import(&handle, patience())?.is_complete().map(drop);
    for outcome in [waited, late, stream.synchronize()] {
        let error = assert_fails(outcome, ErrorKind::Driver);
        assert_mentions(&error, &["the driver says no"]);
        assert_mentions(&error, &["launch of `step_a`"]);
        assert_eq!(error.native_code(), Some(999));
    }
    Ok(rig.device.health()?)
}

fn the_exporters_death_fails_its_fences_and_no_other_work(cx: &Context) -> Outcome {
    let (rig, mut partner) = (open_sharing(cx, Config::default())?, Partner::start(cx)?);
    let [waiting, other] = rig.streams();
    let handle = partner.export("share 7");
    let mut imported = rig.device.import_buffer::<u32>(&handle, patience())?;
    let passed = partner.fence("fence")?;
    passed.wait_sync()?;
    ["hold Device", "step 1"].into_iter().for_each(|line| partner.tell(line));
    let open = partner.fence("fence")?;
    open.wait_async(&waiting)?;
    let called_back = watch(&open);
    assert_pending(&open);

    partner.kill();
    assert_fails(open.wait_timeout(NOTICE), ErrorKind::PeerLost);
    assert_fails(receive(&called_back), ErrorKind::PeerLost);
    assert_fails(waiting.synchronize(), ErrorKind::PeerLost);
    passed.wait_sync()?;
    let stale = rig.device.import_buffer::<u32>(&handle, patience());
    assert_mentions(&assert_fails(stale, ErrorKind::PeerLost), &["stale"]);

    assert_fails(waiting.recover()?.wait_sync(), ErrorKind::PeerLost);
    assert_holds(&waiting, &waiting.upload(&[1, 2])?, &[1, 2]);
    eprintln!("the device works; now for the dead exporter's memory");
    rig.step(&other, &mut imported, 2)?;
    assert_holds(&other, &imported, &stepped(&[7; LEN], [2]));
    Ok(())
}

fn a_forked_child_does_not_hide_the_exporters_death(cx: &Context) -> Outcome {
    let mut partner = Partner::start(cx)?;
    let handle = partner.export("manual");
    let fence = Fence::import(&handle, patience())?;
    partner.tell("fork");
    // The child's closing of its copies is no news.
    assert_pending(&fence);
    partner.kill();
    assert_fails(fence.wait_timeout(NOTICE), ErrorKind::PeerLost);
    assert_fails(Fence::import(&handle, patience()), ErrorKind::PeerLost);
    Ok(())
}

fn a_fence_that_passed_before_an_exit_is_not_lost(cx: &Context) -> Outcome {
    let mut partner = Partner::start(cx)?;
    let handle = partner.export("manual");
    // Telling so many takes far longer than an exit.
    let fences: Result<Vec<_>> = (0..2000).map(|_| Fence::import(&handle, patience())).collect();
    partner.tell("complete-and-exit");
    Ok(Fence::all(fences?).wait_sync()?)
}

fn a_stopped_exporter_gives_a_timeout_and_delays_no_other(cx: &Context) -> Outcome {
    let (mut stopped, mut running) = (Partner::start(cx)?, Partner::start(cx)?);
    let handle = stopped.export("manual");
    stopped.signal(libc::SIGSTOP);
    for timeout in [Duration::ZERO, MOMENT] {
        assert_mentions(
            &assert_fails(Fence::import(&handle, timeout), ErrorKind::Timeout),
            &["stopped"],
        );
    }
    let fence = running.fence("manual")?;
    running.tell("complete");
    fence.wait_sync()?;

    stopped.signal(libc::SIGCONT);
    let fence = Fence::import(&handle, Duration::MAX)?;
    stopped.tell("withdraw");
    let stale = assert_fails(Fence::import(&handle, patience()), ErrorKind::InvalidArgument);
    assert_mentions(&stale, &["stale"]);
    assert_pending(&fence);
    stopped.tell("complete");
    Ok(fence.wait_sync()?)
}

fn memory_stays_until_each_importer_has_dropped_it_or_died(cx: &Context) -> Outcome {
    let rig = open_sharing(cx, Config::default())?;
    let (mut polite, mut doomed) = (Partner::start(cx)?, Partner::start(cx)?);
    let ([stream], data) = (rig.streams(), random::<u32>(LEN));
    for ends_by_death in [false, true] {
        let mut buffer = stream.alloc_shared(LEN)?;
        stream.write(&mut buffer, &data)?;
        stream.synchronize()?;
        let export = buffer.export()?;
        polite.import("map", &export);
        doomed.import("map", &export);
        drop((buffer, export));
        polite.tell("drop");

        stream.fill(&mut stream.alloc_shared(LEN)?, 0u32)?;
        eventually("only the second is freed", || rig.probe.live(Object::Shared) == 1);
        thread::sleep(MOMENT);
        assert_eq!(doomed.ask("read"), format!("{data:?}"));
        assert_eq!(rig.probe.live(Object::Shared), 1);
        if ends_by_death {
            doomed.kill()
        } else {
            doomed.tell("drop")
        }
        assert_freed(&rig);
    }
    Ok(())
}

fn an_import_is_mapped_once_and_closed_when_the_device_is_idle(cx: &Context) -> Outcome {
    let (rig, mut partner) = (open_sharing(cx, Config::default())?, Partner::start(cx)?);
    let (second, [writer, reader]) = (cx.open()?, rig.streams());
    let handle = partner.export("share 7");
    let import = |rig: &Rig| rig.device.import_buffer::<u32>(&handle, patience());
    rig.probe.fail(Call::OpenShared, 0..1, Error::new(ErrorKind::Driver, "the driver says no"));
    assert_fails(import(&rig), ErrorKind::Driver);
    let (mut one, same, elsewhere) = (import(&rig)?, import(&rig)?, import(&second)?);
    assert_eq!((rig.probe.live(Object::Import), rig.device.memory().reserved), (1, 0));
    assert_mentions(
        &assert_fails(one.export(), ErrorKind::InvalidArgument),
        &["pass its handle on"],
    );

    let gate = Gate::on_host(&writer)?;
    rig.step(&writer, &mut one, 1)?;
    let download = reader.download(&same)?;
    gate.open();
    assert_same(&download.wait_sync()?, &stepped(&[7; LEN], [1]));

    let gate = rig.gate(&writer, Hold::Device)?;
    drop((one, same));
    assert_pending(&writer.fence());
    assert_eq!(rig.probe.live(Object::Import), 1);
    gate.open();
    eventually("the import is closed", || rig.probe.live(Object::Import) == 0);
    thread::sleep(MOMENT);
    assert_holds(&second.device.stream()?, &elsewhere, &stepped(&[7; LEN], [1]));
    drop((elsewhere, second, rig, writer, reader));
    cx.settle();
    Ok(())
}

fn an_exporter_outlives_importers_that_die_waiting(cx: &Context) -> Outcome {
    let (mut exporter, mut doomed) = (Partner::start(cx)?, Partner::start(cx)?);
    let handle = exporter.export("manual");
    // It finds a request to answer, from a process that has gone.
    exporter.signal(libc::SIGSTOP);
    assert!(doomed.ask(&format!("glance {handle}")).starts_with("Timeout"));
    doomed.kill();
    exporter.signal(libc::SIGCONT);

    let fence = Fence::import(&handle, patience())?;
    exporter.tell("complete");
    Ok(fence.wait_sync()?)
}

fn another_user_cannot_import(cx: &Context) -> Outcome {
    let mut stranger = Partner::start(cx)?;
    // SAFETY: the call takes nothing.
    if unsafe { libc::geteuid() } != 0 || !stranger.ask("become 65534").is_empty() {
        return skip("running as another user needs root");
    }
    let export = Fence::all([]).export()?;
    let answer = stranger.ask(&format!("glance {}", export.handle()));
    assert!(answer.starts_with("InvalidArgument") && answer.contains("another user"), "{answer}");
    Ok(())
}

fn many_imported_fences_take_no_threads_descriptors_or_cpu(cx: &Context) -> Outcome {
    let mut partner = Partner::start(cx)?;
    let mut fences = vec![partner.fence("manual")?];
    let usage =
        || -> Outcome<_> { Ok((thread_count()?, std::fs::read_dir("/proc/self/fd")?.count())) };
    let before = usage()?;
    for _ in 0..500 {
        fences.push(partner.fence("manual")?);
    }
    assert_eq!(usage()?, before);

    let (start, used) = (Instant::now(), super::idling::cpu_time());
    thread::sleep(20 * MOMENT);
    let share = (super::idling::cpu_time() - used).div_duration_f64(start.elapsed());
    assert!(share < 0.1, "waiting took {share} of a core");
    partner.tell("complete");
    Fence::all(fences).wait_sync()?;

    partner.kill();
    // Its two pipes, and the link.
    drop(partner);
    eventually("the link is closed", || usage().is_ok_and(|now| now.1 == before.1 - 3));
    Ok(())
}
