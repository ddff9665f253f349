//! From cubecl's stream ids to streams.

use std::sync::OnceLock;

use cubecl_environment::stream::StreamId;

use crate::{Device, Result, Stream, StreamOptions, invalid};

const MOST: usize = 4096;

/// A stream for each [`StreamId`], made at first use.
///
/// cubecl gives each thread or task a new id and never retires one. So ids share a bounded number of
/// streams, as they do in cubecl's own servers. Ids that share one also share its order and its
/// failure.
#[derive(Debug)]
pub struct Streams {
    device: Device,
    streams: Box<[OnceLock<Stream>]>,
}

impl Streams {
    /// Maps ids to at most `limit` streams, which is from 1 to 4,096.
    pub fn new(device: &Device, limit: usize) -> Result<Self> {
        if !(1..=MOST).contains(&limit) {
            return Err(invalid(format!("ids can share 1 to {MOST} streams, not {limit}")));
        }
        Ok(Self { device: device.clone(), streams: (0..limit).map(|_| OnceLock::new()).collect() })
    }

    /// The stream of an id, which is always the same one.
    pub fn get(&self, id: StreamId) -> Result<&Stream> {
        let index = (id.value % self.streams.len() as u64) as usize;
        if let Some(stream) = self.streams[index].get() {
            return Ok(stream);
        }
        let made =
            self.device.stream_with(StreamOptions::default().label(format!("cubecl {index}")))?;
        Ok(self.streams[index].get_or_init(|| made))
    }
}
