//! Allocations and transfers through streamfence.

use anyhow::{Context, Result, ensure};
use streamfence::{Buffer, Device, Pinned, Stream};

use super::{Contender, Host, churn};

pub struct Server {
    stream: Stream,
    buffer: Buffer<u8>,
    /// Empty while the stream has it.
    pinned: Option<Pinned<u8>>,
    pageable: Vec<u8>,
}

impl Server {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let (stream, mut pinned) = (device.stream()?, device.pinned(bytes)?);
        pinned.fill(1);
        Ok(Self {
            buffer: stream.alloc(bytes)?,
            pinned: Some(pinned),
            pageable: vec![1; bytes],
            stream,
        })
    }
}

impl Contender for Server {
    fn churn(&mut self, sizes: &[usize], live: usize) -> Result<()> {
        let before = self.stream.device().memory();
        churn(sizes, live, |size| Ok(self.stream.alloc::<u8>(size)?))?;
        let after = self.stream.device().memory();
        let made = after.allocations - before.allocations;
        ensure!((made, after.in_use) == (sizes.len() as u64, before.in_use), "left with {after:?}");
        Ok(())
    }

    fn host(&mut self, host: Host) -> &mut [u8] {
        match host {
            Host::Pinned => self.pinned.as_deref_mut().unwrap_or_default(),
            Host::Pageable => &mut self.pageable,
        }
    }

    fn upload(&mut self, from: Host) -> Result<()> {
        if let Host::Pageable = from {
            self.stream.write(&mut self.buffer, &self.pageable)?;
            return Ok(self.stream.synchronize()?);
        }
        let pinned = self.pinned.take().context("an earlier transfer failed")?;
        self.pinned = Some(self.stream.write_pinned(&mut self.buffer, pinned)?.wait_sync()?);
        Ok(())
    }

    fn download(&mut self, to: Host) -> Result<()> {
        if let Host::Pageable = to {
            return Ok(self.stream.read_into(&self.buffer, &mut self.pageable)?);
        }
        let pinned = self.pinned.take().context("an earlier transfer failed")?;
        self.pinned = Some(self.stream.read_pinned(&self.buffer, pinned)?.wait_sync()?);
        Ok(())
    }
}
