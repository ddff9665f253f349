//! Devices, and keeping the right one current.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use streamfence_core::backend::support::{no_such_device, written};
use streamfence_core::{DeviceInfo, Result};

use crate::api::{Api, RUNTIME, api};
use crate::choices::Choices;
use crate::relaxed::Relaxed;
use crate::status::Status;

/// From HIP 6.4, a library's launch whose last block is partial may lose that block in a capture, or
/// keep its old size through an update. No call shows us such a launch.
const FIRST_WITH_UNSOUND_CAPTURES: c_int = 60_400_000;

thread_local! {
    /// The device that is current for good on a server's thread, which is also [`Relaxed`] for good.
    static ATTACHED: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// Lists the HIP devices, without opening any.
///
/// If batching is [enabled](crate#optimisations), the list assumes that a device will pass its trial.
///
/// # Errors
///
/// [`Unavailable`](streamfence_core::ErrorKind::Unavailable) without a usable runtime or device,
/// with the files that were tried and what to install.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    (0..count(api()?)?).map(|index| Ok(Context::new(index)?.info)).collect()
}

fn count(api: &Api) -> Result<usize> {
    // SAFETY: the runtime writes an integer.
    Ok(unsafe { written(|count| api.hipGetDeviceCount(count)) }?.max(0) as usize)
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> =
        field.iter().flat_map(|c| c.to_ne_bytes()).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// One device. HIP has no context to hold: each thread just has a current device.
#[derive(Debug)]
pub(crate) struct Context {
    api: &'static Api,
    pub(crate) device: c_int,
    pub(crate) info: DeviceInfo,
    pub(crate) has_pools: bool,
    pub(crate) choices: Choices,
}

impl Context {
    pub(crate) fn new(index: usize) -> Result<Self> {
        let (api, mut choices) = (api()?, Choices::from_env()?);
        let count = count(api)?;
        if index >= count {
            return Err(no_such_device("hip", index, count));
        }
        let (device, mut version, mut least, mut greatest) = (index as c_int, 0, 0, 0);
        // SAFETY: the runtime writes integers, and a structure whose layout its name fixes.
        let properties = unsafe {
            api.hipRuntimeGetVersion(&mut version)?;
            api.hipDeviceGetStreamPriorityRange(&mut least, &mut greatest)?;
            written(|properties| api.hipGetDevicePropertiesR0600(properties, device))?
        };
        choices.captures &= version < FIRST_WITH_UNSOUND_CAPTURES;
        let mut info = DeviceInfo::new("hip", index, text(&properties.name));
        // Code for `gfx90a` runs whatever modes follow in `gfx90a:sramecc+:xnack-`.
        let target = text(&properties.gcnArchName);
        info.architecture = target.split(':').next().unwrap_or_default().to_owned();
        info.driver = format!("HIP {}.{}", version / 10_000_000, version / 100_000 % 100);
        info.total_memory = properties.totalGlobalMem;
        info.processors = properties.multiProcessorCount.cast_unsigned();
        info.warp_size = properties.warpSize.cast_unsigned();
        info.priorities = greatest..=least;
        info.limits.grid = properties.maxGridSize.map(c_int::cast_unsigned);
        info.limits.grid_threads = u32::MAX.into();
        info.limits.block = properties.maxThreadsDim.map(c_int::cast_unsigned);
        info.limits.threads_per_block = properties.maxThreadsPerBlock.cast_unsigned();
        // There is no opting in to more, and the field for it may be zero.
        info.limits.shared_bytes = properties.sharedMemPerBlock;
        info.capabilities.batching = choices.batching;
        info.capabilities.cooperative = properties.cooperativeLaunch != 0;
        info.capabilities.timing = true;
        info.capabilities.include_dirs = true;
        info.capabilities.instantiation = true;
        info.capabilities.shared_memory = true;
        info.capabilities.shared_events = true;
        info.capabilities.interop = true;
        info.capabilities.checks_arguments = true;
        Ok(Self { api, device, info, has_pools: properties.memoryPoolsSupported != 0, choices })
    }

    /// Makes the device current on this thread for good. If that fails, each call still does.
    pub(crate) fn attach(&self) {
        if RUNTIME.check().is_ok()
            && let Ok(settings) = self.prepare_thread()
        {
            std::mem::forget(settings);
            ATTACHED.set(Some(self.device));
        }
    }

    /// Makes runtime calls with the device current, and puts the thread's own back afterwards.
    #[inline]
    pub(crate) fn with<T>(&self, calls: impl FnOnce(&Api) -> Result<T, Status>) -> Result<T> {
        RUNTIME.check()?;
        let is_attached = ATTACHED.get() == Some(self.device);
        let _settings = if is_attached { None } else { Some(self.prepare_thread()?) };
        Ok(calls(self.api)?)
    }

    /// Runs other libraries' code with the device current. Their calls get no exemption from captures.
    pub(crate) fn with_device(&self, calls: impl FnOnce()) -> Result<()> {
        RUNTIME.check()?;
        let _switched = self.switch()?;
        calls();
        Ok(())
    }

    fn prepare_thread(&self) -> Result<(Option<Switched>, Relaxed), Status> {
        Ok((self.switch()?, Relaxed::new(self.api)?))
    }

    fn switch(&self) -> Result<Option<Switched>, Status> {
        // SAFETY: the runtime writes an integer.
        let previous = unsafe { written(|device| self.api.hipGetDevice(device)) }?;
        if previous == self.device {
            return Ok(None);
        }
        // SAFETY: the call takes only an integer.
        unsafe { self.api.hipSetDevice(self.device) }?;
        Ok(Some(Switched { api: self.api, previous }))
    }
}

struct Switched {
    api: &'static Api,
    previous: c_int,
}

impl Drop for Switched {
    fn drop(&mut self) {
        // SAFETY: the call takes only an integer.
        let _ = unsafe { self.api.hipSetDevice(self.previous) };
    }
}
