//! The settings of streamfence that compete.

use anyhow::Result;
use streamfence::{Config, DeviceInfo, StreamOptions};

use super::{OURS, UNBATCHED, skip};

pub const OVERLAP_ON: &str = "overlap on";
pub const OVERLAP_OFF: &str = "overlap off";
pub const REORDER_ON: &str = "reorder on";
pub const BOTH_ON: &str = "overlap, reorder";
/// These take part only where a goal names them, since a scenario must be fit for `reorder`.
pub const GUESTS: [&str; 4] = [OVERLAP_ON, OVERLAP_OFF, REORDER_ON, BOTH_ON];

pub struct Settings {
    pub config: Config,
    pub streams: StreamOptions,
}

impl Settings {
    /// A contender that is not streamfence sits out, and so does one that the device would leave at
    /// the default.
    pub fn of(name: &str, info: &DeviceInfo) -> Result<Self> {
        let (config, can) = (Config::default(), &info.capabilities);
        let config = match name {
            OVERLAP_ON | OVERLAP_OFF | BOTH_ON if !can.overlap => {
                return skip("the device has no overlap");
            }
            REORDER_ON if !can.batching => return skip("the device has no batches to reorder"),
            OURS | REORDER_ON => config,
            UNBATCHED => config.batching(false),
            OVERLAP_ON | BOTH_ON => config.overlap(true),
            OVERLAP_OFF => config.overlap(false),
            _ => return skip("the scenario is about streamfence alone"),
        };
        let streams = StreamOptions::default().reorder([REORDER_ON, BOTH_ON].contains(&name));
        Ok(Self { config, streams })
    }
}

/// The contender in each role. Goals name roles, so they hold whichever way the default is set, and
/// no two contenders in a row are the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Roles {
    /// Its batches are plain chains.
    pub plain: &'static str,
    pub overlapped: &'static str,
    pub reordered: &'static str,
    /// It has `reorder`, and overlap if the device does.
    pub both: &'static str,
}

impl Roles {
    pub fn on(info: &DeviceInfo) -> Self {
        let usual =
            Self { plain: OURS, overlapped: OVERLAP_ON, reordered: REORDER_ON, both: REORDER_ON };
        match (info.capabilities.overlap, has_overlap(Config::default())) {
            (true, true) => Self { plain: OVERLAP_OFF, overlapped: OURS, ..usual },
            (true, false) => Self { both: BOTH_ON, ..usual },
            (false, _) => usual,
        }
    }
}

/// Whether this contender's server overlaps kernels.
pub fn overlaps(name: &str, info: &DeviceInfo) -> bool {
    let Roles { overlapped, both, .. } = Roles::on(info);
    info.capabilities.overlap && [overlapped, both].contains(&name)
}

fn has_overlap(config: Config) -> bool {
    config == config.clone().overlap(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_role_has_its_settings_whatever_the_default_is() {
        let mut info = DeviceInfo::new("none", 0, "none");
        (info.capabilities.batching, info.capabilities.overlap) = (true, true);
        let Roles { plain, overlapped, reordered, both } = Roles::on(&info);
        let switches = |name| {
            let Settings { config, streams } = Settings::of(name, &info).unwrap();
            let has_overlap = has_overlap(config);
            assert_eq!(overlaps(name, &info), has_overlap, "{name}");
            (has_overlap, streams.reorder)
        };
        let found = [plain, overlapped, both].map(switches);
        assert_eq!(found, [(false, false), (true, false), (true, true)]);
        assert_eq!(switches(reordered), (switches(OURS).0, true));
    }
}
