//! Moving `Bytes` to and from buffers.

use cubecl_common::bytes::{Bytes, Reader};

use super::pinned::{self, Source};
use crate::{Buffer, Device, Pending, Pod, Result, Stream, invalid};

/// `Bytes` in the device's pinned memory, with arbitrary contents. Fill them, and [`upload`] or
/// [`write()`] moves them with no copy on the host.
pub fn pinned_bytes(device: &Device, len: usize) -> Result<Bytes> {
    device.pinned(len).map(pinned::wrap)
}

/// Allocates a buffer and writes `bytes` to it. See [`write()`].
#[track_caller]
pub fn upload(stream: &Stream, bytes: Bytes) -> Result<Buffer<u8>> {
    let mut buffer = stream.alloc(bytes.len())?;
    write(stream, &mut buffer, bytes).map(|()| buffer)
}

/// Queues a write of `bytes` to a buffer of the same size.
///
/// Those from [`pinned_bytes`] or [`download`] go straight to the device, unless they are shared or
/// of another device. Others are staged from where they lie, as by [`Stream::write`].
#[track_caller]
pub fn write<T: Pod>(stream: &Stream, to: &mut Buffer<T>, bytes: Bytes) -> Result<()> {
    let mut to = to.cast::<u8>()?;
    match pinned::unwrap(bytes, stream.device()) {
        Source::Pinned(memory) => stream.write_pinned(&mut to, memory).map(drop),
        Source::Shared(memory) => stream.write(&mut to, &memory),
        Source::Other(bytes) => {
            let unreadable = |error| invalid(format!("the bytes cannot be read: {error}"));
            stream.write(&mut to, bytes.read(Reader::new()).map_err(unreadable)?)
        }
    }
}

/// Queues a read of a buffer straight into pinned `Bytes`. Dropping them returns the memory to the
/// device's pool.
#[track_caller]
pub fn download<T: Pod>(stream: &Stream, from: &Buffer<T>) -> Result<Pending<Bytes>> {
    let from = from.cast::<u8>()?;
    Ok(stream.read_pinned(&from, stream.device().pinned(from.len())?)?.map(pinned::wrap))
}
