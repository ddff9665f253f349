//! The types of `cubecl-common` 0.11 with ours: its `Bytes`, stream and device ids, and profiles.
//!
//! ```
//! use cubecl_common::bytes::Bytes;
//! use cubecl_environment::stream::StreamId;
//! use streamfence::cubecl_0_11 as bridge;
//!
//! let streams = bridge::Streams::new(&streamfence::open("auto")?, 16)?;
//! let stream = streams.get(StreamId::current())?;
//! let buffer = bridge::upload(stream, Bytes::from_elems(vec![1.0f32, 2.0]))?;
//! let second = bridge::download(stream, &buffer.cast::<f32>()?.slice(1..)?)?.wait_sync()?;
//! assert_eq!(*second, 2.0f32.to_ne_bytes());
//! # Ok::<(), streamfence::Error>(())
//! ```
//!
//! Backtraces are not converted. In 0.11 a `BackTrace` cannot be made from other frames, and holds
//! none outside that crate's own tests. Put [`Error::backtrace`](crate::Error::backtrace) in the
//! text of cubecl's error instead.

mod bytes;
mod pinned;
mod streams;

pub use bytes::{download, pinned_bytes, upload, write};
pub use streams::Streams;

use std::time::Duration;

use cubecl_common::device::DeviceId;
use cubecl_common::profile::{Instant, ProfileDuration, ProfileTicks};

use crate::{DeviceInfo, Pending, Result, invalid};

/// The id that cubecl's CUDA, HIP or CPU runtime has for a device. It holds no back end, since each
/// runtime is a type of its own there.
pub fn device_id(info: &DeviceInfo) -> Result<DeviceId> {
    let too_high = |_| invalid(format!("cubecl numbers devices in 16 bits, too few for {info}"));
    Ok(DeviceId { type_id: 0, index_id: info.index.try_into().map_err(too_high)? })
}

/// The text that [opens](crate::open) the device with this id on `backend`, such as `cuda:1`.
pub fn device_spec(backend: &str, id: DeviceId) -> Result<String> {
    match id.type_id {
        0 => Ok(format!("{backend}:{}", id.index_id)),
        _ => Err(invalid(format!("{id} is not of a CUDA, HIP or CPU runtime, whose type is 0"))),
    }
}

/// A device time, as from [`Stream::time`](crate::Stream::time), as cubecl's profile.
///
/// Only its duration is the device's: its ticks end when it is resolved. If the timed work fails,
/// it resolves to no measurement, and the stream's fences give the cause.
pub fn profile_duration(time: Pending<Duration>) -> ProfileDuration {
    ProfileDuration::new_device_time_maybe(async move {
        let (time, end) = (time.await.ok()?, Instant::now());
        Some(ProfileTicks::from_start_end(end.checked_sub(time)?, end))
    })
}
