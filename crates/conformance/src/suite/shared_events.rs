//! A stream that waits for another process polls an event too, which must never say too much.

use crate::support::partner::Partner;
use crate::support::prelude::*;

scenarios![
    a_waiting_stream_goes_on_before_the_exporter_has_noticed,
    a_failed_fence_gets_no_event,
    the_event_of_an_exporter_that_faults_or_dies_passes_nothing.alone(),
    a_refused_event_only_costs_time,
    an_importer_that_asked_for_an_event_leaves_no_descriptor.alone(),
    a_stream_keeps_few_events_of_many_exporters,
];

fn start(cx: &Context) -> Outcome<(Rig, Stream, Partner)> {
    let rig = cx.open()?;
    if !rig.device.info().capabilities.shared_events {
        return skip("the back end shares no events");
    }
    let [stream] = rig.streams();
    Ok((rig, stream, Partner::start(cx)?))
}

/// Has the partner queue these commands behind a running kernel, and `stream` wait for them.
fn wait_behind_gate(partner: &mut Partner, stream: &Stream, commands: &[&str]) -> Result<Fence> {
    partner.tell("hold Device");
    commands.iter().for_each(|command| partner.tell(command));
    let fence = partner.fence("fence")?;
    fence.wait_async(stream).map(|()| fence)
}

/// An idle stream has no event of its own to query.
fn await_polls(rig: &Rig) {
    let before = rig.probe.calls(Call::QueryEvent);
    eventually("the exporter's event is polled", || rig.probe.calls(Call::QueryEvent) > before + 1);
}

fn a_waiting_stream_goes_on_before_the_exporter_has_noticed(cx: &Context) -> Outcome {
    let (rig, stream, mut partner) = start(cx)?;
    let shared = rig.device.import_buffer::<u32>(&partner.export("share 7"), patience())?;
    // Opening the event must not wait for this kernel.
    rig.warm_up(&stream)?;
    let busy = rig.gate(&rig.device.stream()?, Hold::Device)?;
    // The second round uses the same event, which has been complete.
    for round in 1..=2 {
        let fence = wait_behind_gate(&mut partner, &stream, &["step 1"])?;
        let reported = partner.fence("fence")?;
        await_polls(&rig);
        assert_pending(&fence);
        ["deafen", "open"].into_iter().for_each(|command| partner.tell(command));
        assert_holds(&stream, &shared, &stepped(&[7; LEN], vec![1; round]));
        assert_pending(&reported);
        partner.tell("complete");
        reported.wait_sync()?;
    }
    busy.open();
    assert_eq!(rig.probe.calls(Call::OpenSharedEvent), 1);
    Ok(())
}

fn a_failed_fence_gets_no_event(cx: &Context) -> Outcome {
    let (rig, stream, mut partner) = start(cx)?;
    partner.export("share 7");
    let fence = wait_behind_gate(&mut partner, &stream, &["refuse-launches", "step 1"])?;
    thread::sleep(10 * MOMENT);
    assert_eq!(rig.probe.calls(Call::OpenSharedEvent), 0);
    partner.tell("open");
    assert_fails(fence.wait_sync(), ErrorKind::Driver);
    Ok(())
}

fn the_event_of_an_exporter_that_faults_or_dies_passes_nothing(cx: &Context) -> Outcome {
    let (rig, stream, mut partner) = start(cx)?;
    partner.tell("deafen sleeper");
    let fence = wait_behind_gate(&mut partner, &stream, &["fault"])?;
    await_polls(&rig);
    ["deafen", "open"].into_iter().for_each(|command| partner.tell(command));
    await_polls(&rig);
    await_polls(&rig);
    assert_pending(&fence);
    partner.kill();
    assert_fails(stream.recover()?.wait_sync(), ErrorKind::PeerLost);
    assert_holds(&stream, &stream.upload(&[1, 2])?, &[1, 2]);
    Ok(())
}

fn a_refused_event_only_costs_time(cx: &Context) -> Outcome {
    let (rig, stream, mut partner) = start(cx)?;
    let refusal = Error::new(ErrorKind::Driver, "the driver says no");
    rig.probe.fail(Call::OpenSharedEvent, 0..1, refusal.clone());
    rig.probe.fail(Call::QueryEvent, 0..1, refusal);
    // The exporter cannot make it, we cannot open it, and we cannot query it.
    for (commands, refused) in [
        (&["refuse-events"][..], None),
        (&[], Some(Call::OpenSharedEvent)),
        (&[], Some(Call::QueryEvent)),
    ] {
        let fence = wait_behind_gate(&mut partner, &stream, commands)?;
        eventually("the call is made", || refused.is_none_or(|call| rig.probe.calls(call) > 0));
        thread::sleep(5 * MOMENT);
        assert_pending(&fence);
        partner.tell("open");
        stream.synchronize()?;
    }
    Ok(rig.device.health()?)
}

fn an_importer_that_asked_for_an_event_leaves_no_descriptor(cx: &Context) -> Outcome {
    let (_rig, stream, mut partner) = start(cx)?;
    let (gate, (signal, manual)) = (Gate::on_host(&stream)?, Fence::manual());
    let exports = [stream.fence().export()?, manual.export()?];
    let descriptors = || std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let before = descriptors();
    for export in &exports {
        partner.tell("new-stream");
        partner.import("wait", export);
    }
    thread::sleep(5 * MOMENT);
    assert_eq!(descriptors(), before + 1);
    partner.kill();
    eventually("the link is closed", || descriptors() == before);
    gate.open();
    signal.complete();
    Ok(())
}

fn a_stream_keeps_few_events_of_many_exporters(cx: &Context) -> Outcome {
    let (rig, stream, mut partner) = start(cx)?;
    for opened in 1..=12 {
        partner.tell("new-stream");
        wait_behind_gate(&mut partner, &stream, &[])?;
        eventually("the event is opened", || rig.probe.calls(Call::OpenSharedEvent) == opened);
        partner.tell("open");
        stream.synchronize()?;
    }
    eventually("the old events are closed", || rig.probe.live(Object::Event) <= 8);
    Ok(())
}
