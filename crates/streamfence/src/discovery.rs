//! Finding and opening devices by name.

use crate::{ComputeBackend, Config, Device, DeviceInfo, Error, ErrorKind, Result};

const VARIABLE: &str = "STREAMFENCE_DEVICE";

/// Our back ends, whether or not this build has them.
const NAMES: [&str; 3] = ["cuda", "hip", "cpu"];

struct Family {
    name: &'static str,
    list: fn() -> Result<Vec<DeviceInfo>>,
    open: fn(usize) -> Result<Box<dyn ComputeBackend>>,
}

/// The back ends of this build, in the order that `auto` tries them.
const FAMILIES: &[Family] = &[
    #[cfg(feature = "cuda")]
    Family {
        name: "cuda",
        list: crate::cuda::devices,
        open: |index| Ok(Box::new(crate::cuda::CudaBackend::new(index)?)),
    },
    #[cfg(feature = "hip")]
    Family {
        name: "hip",
        list: crate::hip::devices,
        open: |index| Ok(Box::new(crate::hip::HipBackend::new(index)?)),
    },
    #[cfg(feature = "cpu")]
    Family {
        name: "cpu",
        list: crate::cpu::devices,
        open: |index| match index {
            0 => Ok(Box::new(crate::cpu::CpuBackend::new())),
            _ => Err(unavailable(format!("there is no cpu:{index}; the only CPU device is cpu:0"))),
        },
    },
];

/// Every device that can be opened, GPUs first. To learn why one is missing, [`open`] it.
///
/// ```
/// for info in streamfence::devices() {
///     assert_eq!(streamfence::open(&info.spec())?.info().name, info.name);
/// }
/// # Ok::<(), streamfence::BoxError>(())
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    FAMILIES.iter().filter_map(|family| (family.list)().ok()).flatten().collect()
}

/// Starts a server on a device, with the default [`Config`].
///
/// | `spec` | device |
/// |---|---|
/// | `"auto"` | the one that `STREAMFENCE_DEVICE` names, else the first GPU, else the CPU |
/// | `"cuda"`, `"hip"`, `"cpu"` | that back end's first |
/// | `"cuda:1"` | that back end's device 1 |
///
/// Case and surrounding spaces do not matter. Each call starts a server of its own, with its own
/// memory; share one by cloning the [`Device`].
pub fn open(spec: &str) -> Result<Device> {
    open_with(spec, Config::default())
}

/// Like [`open`], with settings.
pub fn open_with(spec: &str, config: Config) -> Result<Device> {
    Device::new(backend(spec)?, config)
}

/// The back end that [`open`] would use, to be wrapped or tested.
pub fn backend(spec: &str) -> Result<Box<dyn ComputeBackend>> {
    let mut choice = parse(spec, "the device")?;
    if choice.is_none()
        && let Some(value) = std::env::var_os(VARIABLE)
        && let value = value.to_string_lossy()
        && !value.trim().is_empty()
    {
        choice = parse(&value, VARIABLE)?;
    }
    let Some((name, index)) = choice else { return first_available() };
    match FAMILIES.iter().find(|family| family.name == name) {
        Some(family) => (family.open)(index),
        None => Err(unavailable(format!("this build lacks streamfence's `{name}` feature"))),
    }
}

/// A GPU that is there but does not open is an error, and no reason to run slowly on the CPU.
fn first_available() -> Result<Box<dyn ComputeBackend>> {
    let mut message = String::from("there is no device, and streamfence's `cpu` feature is off");
    for family in FAMILIES {
        match (family.list)().as_deref() {
            Ok([first, ..]) => return (family.open)(first.index),
            Ok([]) => {}
            Err(reason) => message += &format!("\n{}: {reason}", family.name),
        }
    }
    Err(unavailable(message))
}

/// Gives a back end's name and an index, or nothing for `auto`.
fn parse(spec: &str, what: &str) -> Result<Option<(&'static str, usize)>> {
    let text = spec.trim_start_matches('\u{feff}').trim();
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let (name, index) = text.split_once(':').unwrap_or((text, "0"));
    let name = NAMES.into_iter().find(|known| known.eq_ignore_ascii_case(name.trim()));
    name.zip(index.trim().parse().ok()).map(Some).ok_or_else(|| {
        let shown: String = spec.chars().take(64).collect();
        let message = format!(
            "{what} is {shown:?}; expected \"auto\", or \"cuda\", \"hip\" or \"cpu\" with an \
             optional number, as in \"cuda:1\""
        );
        Error::new(ErrorKind::InvalidArgument, message)
    })
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        for spec in ["cuda", "cuda:0", " CUDA:0 ", "Cuda : 0\r\n", "\u{feff}cuda"] {
            assert_eq!(parse(spec, "").unwrap(), Some(("cuda", 0)), "{spec:?}");
        }
        assert_eq!(parse("hip:12", "").unwrap(), Some(("hip", 12)));
        assert_eq!(parse(" AUTO ", "").unwrap(), None);
    }

    #[test]
    fn a_bad_name_is_quoted_beside_the_good_ones() {
        for spec in
            ["", "gpu", "cuda:", "cuda:-1", "cuda:0:1", "auto:0", "cpu:99999999999999999999"]
        {
            let error = parse(spec, "the device").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.message().contains(&format!("{spec:?}; expected")), "{error}");
        }
    }
}
