//! One contender's place in the run on one device.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow};
use streamfence::{Config, Device, DeviceInfo};

use crate::contenders::{Contender, Entrant, OURS, UNBATCHED, skip};
use crate::workload::Checked;

pub struct Seat {
    pub info: DeviceInfo,
    pub entrant: Entrant,
    pub quick: bool,
    pub is_peer: bool,
    /// Whether a turn of its has never ended.
    pub is_stuck: AtomicBool,
    /// Started at its first use, since a peer's idle threads count against the whole process.
    contender: OnceLock<Result<Box<dyn Contender>>>,
}

impl Seat {
    pub fn new(info: &DeviceInfo, entrant: Entrant, quick: bool, is_peer: bool) -> Self {
        let (is_stuck, contender) = Default::default();
        Self { info: info.clone(), entrant, quick, is_peer, is_stuck, contender }
    }

    /// The instance that scenarios share.
    pub fn contender(&self) -> Result<&dyn Contender> {
        let opened = self.contender.get_or_init(|| self.fresh());
        opened.as_deref().map_err(|error| anyhow!("it did not start: {error:#}"))
    }

    /// An instance with threads of its own.
    pub fn fresh(&self) -> Result<Box<dyn Contender>> {
        (self.entrant.open)(&self.info)
    }

    pub fn lane(&self) -> Result<Checked> {
        self.contender()?.lane().map(Checked::new)
    }

    /// The settings, if this is streamfence. Other contenders sit the scenario out.
    pub fn config(&self) -> Result<Config> {
        match self.entrant.name {
            OURS => Ok(Config::default()),
            UNBATCHED => Ok(Config::default().batching(false)),
            _ => skip("the scenario is about streamfence alone"),
        }
    }

    /// A new server with those settings.
    pub fn device(&self) -> Result<Device> {
        Ok(streamfence::open_with(&self.info.spec(), self.config()?)?)
    }
}
