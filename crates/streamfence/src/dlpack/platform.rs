//! How the protocol names devices and streams.

use super::sys::{self, DLDevice};
use crate::{Device, DeviceInfo, Error, ErrorKind, Result, Stream, StreamHandle, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Platform {
    Host,
    Cuda,
    Rocm,
}

/// What `__dlpack_device__` gives for this device's tensors.
pub fn device(device: &Device) -> Result<DLDevice> {
    let device_id = device.info().index as i32;
    Ok(match Platform::of(device.info())? {
        Platform::Host => DLDevice { device_type: sys::CPU, device_id: 0 },
        Platform::Cuda => DLDevice { device_type: sys::CUDA, device_id },
        Platform::Rocm => DLDevice { device_type: sys::ROCM, device_id },
    })
}

/// The `stream` to pass to a producer's `__dlpack__`, for a tensor that will be imported on this
/// stream. It is `None` on the CPU, and otherwise like [`Stream::handle`].
pub fn stream_argument(stream: &Stream) -> Result<Option<i64>> {
    match Platform::of(stream.device().info())? {
        Platform::Host => Ok(None),
        platform => Ok(Some(platform.name_stream(stream.handle()?))),
    }
}

impl Platform {
    pub(super) fn of(info: &DeviceInfo) -> Result<Self> {
        match info.backend.as_str() {
            "cuda" => Ok(Self::Cuda),
            "hip" => Ok(Self::Rocm),
            _ if info.capabilities.host_memory => Ok(Self::Host),
            _ => Err(Error::new(ErrorKind::Unsupported, format!("DLPack has no name for {info}"))),
        }
    }

    /// Whether this platform's device `index` can use memory that is on `device`.
    pub(super) fn reaches(self, index: usize, device: DLDevice) -> bool {
        match (self, device.device_type) {
            (Self::Host, sys::CPU | sys::CUDA_HOST | sys::ROCM_HOST) => true,
            (Self::Cuda, sys::CUDA_MANAGED) => true,
            (Self::Cuda, sys::CUDA) | (Self::Rocm, sys::ROCM) => {
                usize::try_from(device.device_id) == Ok(index)
            }
            _ => false,
        }
    }

    /// Both drivers take 0 and 1 for the legacy default stream. The protocol takes one for each.
    fn default_stream(self) -> i64 {
        (self == Self::Cuda).into()
    }

    fn name_stream(self, handle: StreamHandle) -> i64 {
        if handle.0 <= 1 { self.default_stream() } else { handle.0 as i64 }
    }

    /// The stream that must wait for an export, if one must.
    pub(super) fn find_stream(self, argument: Option<i64>) -> Result<Option<StreamHandle>> {
        let handle = match (self, argument) {
            (_, Some(-1)) | (Self::Host, None) => return Ok(None),
            // The per-thread default stream, 2, takes turns with the legacy one.
            (Self::Cuda, None | Some(1 | 2)) | (Self::Rocm, None | Some(0)) => {
                self.default_stream()
            }
            (Self::Cuda | Self::Rocm, Some(address @ 3..)) => address,
            (_, Some(other)) => {
                let choices = match self {
                    Self::Host => "on the CPU it takes none",
                    Self::Cuda => "on CUDA it takes none, -1, 1, 2 or a stream's handle",
                    Self::Rocm => "on ROCm it takes none, -1, 0 or a stream's handle",
                };
                return Err(invalid(format!("DLPack has no stream {other}; {choices}")));
            }
        };
        Ok(Some(StreamHandle(handle as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::Platform::*;
    use super::*;

    #[test]
    fn special_streams_mean_what_the_array_api_says() {
        let (refused, nothing, on) = (Err(()), Ok(None), |handle| Ok(Some(StreamHandle(handle))));
        for (argument, expected) in [
            (None, [nothing, on(1), on(0)]),
            (Some(-2), [refused; 3]),
            (Some(-1), [nothing; 3]),
            (Some(0), [refused, refused, on(0)]),
            (Some(1), [refused, on(1), refused]),
            (Some(2), [refused, on(1), refused]),
            (Some(4096), [refused, on(4096), on(4096)]),
        ] {
            let found = [Host, Cuda, Rocm].map(|p| p.find_stream(argument).map_err(drop));
            assert_eq!(found, expected, "{argument:?}");
        }
        let names =
            |platform: Platform| [0, 1, 4096].map(|h| platform.name_stream(StreamHandle(h)));
        assert_eq!((names(Cuda), names(Rocm)), ([1, 1, 4096], [0, 0, 4096]));
    }

    #[test]
    fn a_gpu_reaches_only_its_own_memory_and_managed_memory() {
        let reached = |platform: Platform, device_id| {
            let reaches =
                |&device_type: &i32| platform.reaches(1, DLDevice { device_type, device_id });
            (0..20).filter(reaches).collect::<Vec<_>>()
        };
        assert_eq!(reached(Host, 0), [1, 3, 11]);
        assert_eq!((reached(Cuda, 1), reached(Cuda, 0)), (vec![2, 13], vec![13]));
        assert_eq!((reached(Rocm, 1), reached(Rocm, -1)), (vec![10], vec![]));
    }
}
