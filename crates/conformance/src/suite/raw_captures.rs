//! A back end's captures run nothing, replay faithfully, and leave their stream fit for use.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each uses only handles that it made")]

use streamfence_core::backend::{
    Captures, ComputeBackend, EventKind, GraphNode, Graphs, Pattern, RawCapture, Rewritable, Work,
};

use crate::support::bare::Bare;
use crate::support::prelude::*;

scenarios![
    a_capture_runs_only_as_a_graph_and_updates_spare_launches_in_flight,
    a_captured_launch_is_rewritten_and_an_update_undoes_that,
    a_capture_is_a_node_of_a_graph_even_when_empty,
    a_copy_within_the_device_is_captured,
    a_capture_that_copies_to_or_from_the_host_is_refused,
    earlier_events_serve_other_threads_during_a_capture,
    a_stream_works_after_a_capture_that_fails,
    the_wrapper_refuses_what_cannot_be_captured,
];

fn open(cx: &Context) -> Outcome<Bare> {
    let bare = Bare::new(cx)?;
    if bare.backend.captures().is_none() {
        return skip("the back end has no captures");
    }
    bare.write(&[0; 8])?;
    Ok(bare)
}

fn capture(bare: &Bare, keys: &[u32]) -> Result<RawCapture> {
    unsafe {
        bare.backend.begin_capture(bare.stream)?;
        keys.iter().try_for_each(|&key| bare.step(key))?;
        bare.backend.end_capture(bare.stream)
    }
}

/// Checks that the first word is what plain launches of `keys` make of zero.
#[track_caller]
fn assert_stepped(bare: &Bare, keys: &[u32]) -> Result<()> {
    let actual = bare.read()?;
    bare.write(&[0; 4])?;
    keys.iter().try_for_each(|&key| bare.step(key))?;
    assert_eq!(actual[..4], bare.read()?[..4], "the steps were not {keys:?}");
    Ok(())
}

fn a_capture_runs_only_as_a_graph_and_updates_spare_launches_in_flight(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    unsafe {
        let first = capture(&bare, &[1, 2])?;
        let graph = backend.instantiate(first)?;
        backend.destroy_capture(first)?;
        assert_stepped(&bare, &[])?;
        backend.launch_graph(stream, graph)?;
        for (keys, fits) in
            [(&[3, 4][..], true), (&[5, 6, 7], false), (&[], false), (&[8, 9], true)]
        {
            let next = capture(&bare, keys)?;
            assert_eq!(backend.update_from(graph, next)?, fits);
            backend.destroy_capture(next)?;
            backend.launch_graph(stream, graph)?;
        }
        assert_stepped(&bare, &[1, 2, 3, 4, 3, 4, 3, 4, 8, 9])?;
        backend.destroy_graph(graph)?;
    }
    bare.finish(0)
}

fn a_captured_launch_is_rewritten_and_an_update_undoes_that(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream, kernel) = (&bare.backend, bare.stream, bare.kernel("step_a")?);
    unsafe {
        let first = capture(&bare, &[1, 2])?;
        assert_eq!(backend.rewritable(first, &[kernel]), None);
        let Some(Rewritable { nodes, .. }) = backend.rewritable(first, &[kernel; 2]) else {
            backend.destroy_capture(first)?;
            return bare.finish(0).and_then(|()| skip("the back end rewrites no captured launch"));
        };
        let graph = backend.instantiate(first)?;
        for key in [3, 4] {
            backend.launch_graph(stream, graph)?;
            bare.with_step(key, |launch| backend.rewrite_launch(graph, nodes[1], launch))?;
            backend.launch_graph(stream, graph)?;
            let same = capture(&bare, &[1, 2])?;
            assert!(backend.update_from(graph, same)?);
            backend.destroy_capture(same)?;
        }
        assert_stepped(&bare, &[1, 2, 1, 3, 1, 2, 1, 4])?;
        backend.destroy_graph(graph)?;
        backend.destroy_capture(first)?;

        backend.begin_capture(stream)?;
        bare.step(1)?;
        backend.fill(stream, bare.at(4), Pattern::U8(0), 4)?;
        let with_fill = backend.end_capture(stream)?;
        let fills = backend.rewritable(with_fill, &[kernel]).map(|it| it.fills);
        assert!(fills.is_none_or(|fills| fills == [bare.at(4)]));
        backend.destroy_capture(with_fill)?;
    }
    bare.finish(0)
}

fn a_capture_is_a_node_of_a_graph_even_when_empty(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    unsafe {
        let (steps, empty) = (capture(&bare, &[1, 2])?, capture(&bare, &[])?);
        backend.begin_capture(stream)?;
        backend.fill(stream, bare.at(0), Pattern::U8(0), 4)?;
        let fill = backend.end_capture(stream)?;
        let order: [(_, &[usize]); 5] =
            [(steps, &[]), (fill, &[0]), (steps, &[1]), (empty, &[2]), (steps, &[3])];
        let nodes = order.map(|(capture, after)| GraphNode::new(Work::Captured(capture), after));
        let graphs = [backend.create_graph(&nodes)?, backend.instantiate(empty)?];
        [steps, empty, fill].into_iter().try_for_each(|it| backend.destroy_capture(it))?;
        graphs.into_iter().try_for_each(|graph| backend.launch_graph(stream, graph))?;
        assert_stepped(&bare, &[1, 2, 1, 2])?;
        graphs.into_iter().try_for_each(|graph| backend.destroy_graph(graph))?;
    }
    bare.finish(0)
}

fn a_copy_within_the_device_is_captured(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    bare.write(&[1, 2, 3, 4, 0, 0, 0, 0])?;
    unsafe {
        backend.begin_capture(stream)?;
        backend.copy(stream, bare.at(4), bare.at(0), 4)?;
        backend.fill(stream, bare.at(0), Pattern::U8(9), 4)?;
        let capture = match backend.end_capture(stream) {
            Err(it) if it.kind() == ErrorKind::Unsupported && backend.info().backend != "cuda" => {
                return bare.finish(0).and_then(|()| skip("the back end captures no copies"));
            }
            capture => capture?,
        };
        let graph = backend.instantiate(capture)?;
        backend.destroy_capture(capture)?;
        backend.launch_graph(stream, graph)?;
        assert_eq!(bare.read()?[..8], [9, 9, 9, 9, 1, 2, 3, 4]);
        backend.destroy_graph(graph)?;
    }
    bare.finish(0)
}

fn a_capture_that_copies_to_or_from_the_host_is_refused(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    for is_upload in [true, false] {
        unsafe {
            backend.begin_capture(stream)?;
            bare.step(1)?;
            match is_upload {
                true => backend.upload(stream, bare.at(4), bare.pinned, 4)?,
                false => backend.download(stream, bare.pinned, bare.at(4), 4)?,
            }
            assert_fails(backend.end_capture(stream), ErrorKind::Unsupported);
        }
        bare.step(2)?;
    }
    assert_stepped(&bare, &[2, 2])?;
    bare.finish(0)
}

fn earlier_events_serve_other_threads_during_a_capture(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    let event = backend.create_event(EventKind::Sleepable)?;
    let other = backend.create_stream(&Default::default())?;
    unsafe {
        bare.step(1)?;
        backend.record_event(event, stream)?;
        backend.begin_capture(stream)?;
        bare.step(2)?;
        in_parallel(1, |_| {
            backend.wait_event(other, event)?;
            backend.synchronize_event(event)?;
            assert!(backend.query_event(event)?);
            Ok(backend.synchronize_stream(other)?)
        });
        backend.destroy_capture(backend.end_capture(stream)?)?;
        assert_stepped(&bare, &[1])?;
        backend.destroy_event(event)?;
        backend.destroy_stream(other)?;
    }
    bare.finish(0)
}

fn a_stream_works_after_a_capture_that_fails(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    unsafe {
        backend.begin_capture(stream)?;
        bare.step(1)?;
        assert!(backend.synchronize_stream(stream).is_err());
        // Some drivers only refuse the wait, and keep the capture.
        if let Ok(kept) = backend.end_capture(stream) {
            backend.destroy_capture(kept)?;
        }
        bare.step(2)?;
        backend.probe().fail(Call::EndCapture, 0..1, Error::new(ErrorKind::Driver, "no"));
        assert_fails(capture(&bare, &[3]), ErrorKind::Driver);
        bare.step(4)?;
        backend.destroy_capture(capture(&bare, &[5])?)?;
    }
    assert_stepped(&bare, &[2, 4])?;
    bare.finish(0)
}

fn the_wrapper_refuses_what_cannot_be_captured(cx: &Context) -> Outcome {
    let bare = open(cx)?;
    let (backend, stream) = (&bare.backend, bare.stream);
    let event = backend.create_event(EventKind::Polled)?;
    unsafe {
        let first = capture(&bare, &[1])?;
        let graph = backend.instantiate(first)?;
        backend.record_event(event, stream)?;
        backend.begin_capture(stream)?;
        let mut breaches = vec![
            backend.record_event(event, stream),
            backend.wait_event(stream, event),
            backend.launch_graph(stream, graph),
            backend.begin_capture(stream),
            backend.destroy_stream(stream),
            thread::scope(|s| s.spawn(|| backend.end_capture(stream).map(drop)).join().unwrap()),
        ];
        backend.destroy_capture(backend.end_capture(stream)?)?;
        backend.probe().fail(Call::UpdateFrom, 0..1, Error::new(ErrorKind::Driver, "no"));
        assert_fails(backend.update_from(graph, first), ErrorKind::Driver);
        backend.destroy_capture(first)?;
        breaches
            .extend([backend.launch_graph(stream, graph), backend.instantiate(first).map(drop)]);
        assert!(breaches.iter().all(Result::is_err), "{breaches:?}");
        backend.destroy_graph(graph)?;
        backend.destroy_event(event)?;
        bare.finish(breaches.len())
    }
}
