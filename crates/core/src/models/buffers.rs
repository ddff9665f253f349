//! Two streams that share buffers.

use super::mock::{Mock, Pace};
use super::rig::*;
use crate::{Device, Fence, Result};

fn write_then_read(device: Device, mock: &Mock) -> Result<()> {
    let (writer, reader) = (device.stream()?, device.stream()?);
    let [mut shared, mut copy] = two_bytes(&writer)?;
    // A server thread that slept on the writer's event itself would hide a missing wait.
    allow_helpers(1);
    let (signal, gate) = Fence::manual();
    gate.wait_async(&writer)?;
    writer.fill(&mut shared, 7)?;
    reader.copy(&mut copy, &shared)?;
    signal.complete();
    reader.synchronize()?;
    assert_eq!(mock.state().issued, ["fill", "copy"]);
    assert_eq!(peek(mock, &copy), [7]);
    finish()
}

#[test]
fn a_reader_follows_the_writer_on_one_server_thread() {
    explore_device(1, Pace::Lazy, as_is, write_then_read);
}

#[test]
fn a_reader_follows_the_writer_on_two_server_threads() {
    explore_device(1, Pace::Lazy, |config| config.threads(2), write_then_read);
}

#[test]
fn opposite_copies_do_not_wait_for_each_other() {
    explore_device(1, Pace::Eager, as_is, |device, mock| {
        loom::stop_exploring();
        let (one, other) = (device.stream()?, device.stream()?);
        let [mut a, mut b] = two_bytes(&one)?;
        one.fill(&mut a, 1)?;
        one.fill(&mut b, 2)?;
        one.synchronize()?;
        loom::explore();

        let (stream, mut to, from) = (other.clone(), b.clone(), a.clone());
        let back = spawn(move || stream.copy(&mut to, &from));
        one.copy(&mut a, &b)?;
        back.join().unwrap()?;
        one.synchronize()?;
        other.synchronize()?;
        assert_eq!(peek(mock, &a), peek(mock, &b));
        finish()
    });
}
