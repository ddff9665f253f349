//! cudarc as it comes: its safe layer, which tracks each buffer's uses with events.
//!
//! With tracking off, cudarc is the suite's own `driver`.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaSlice, CudaStream};
use streamfence_benches::contenders::driver::Driver;
use streamfence_benches::contenders::{
    Allocator, Contender, Entrant, Host, Lane, Transfers, churn, skip,
};

pub const ENTRANT: Entrant = Entrant {
    name: "cudarc, tracking on",
    backend: Some("cuda"),
    open: |info| Ok(Box::new(Tracked(Driver::tracked(info)?))),
};

struct Tracked(Driver);

impl Contender for Tracked {
    fn lane(&self) -> Result<Box<dyn Lane>> {
        self.0.lane()
    }

    /// The driver has had its turn, so the device's pool keeps its memory for this one too.
    fn allocator(&self) -> Result<Allocator> {
        let stream = self.0.context.new_stream()?;
        Ok(Box::new(move |sizes, live| {
            // SAFETY: the memory is never read.
            churn(sizes, live, |size| Ok(unsafe { stream.alloc::<u8>(size) }?))?;
            Ok(stream.synchronize()?)
        }))
    }

    fn transfers(&self, host: Host, bytes: usize) -> Result<Box<dyn Transfers>> {
        if host == Host::Pinned {
            return skip("it makes the same call as the driver");
        }
        let stream = self.0.context.new_stream()?;
        Ok(Box::new(Copies { buffer: stream.alloc_zeros(bytes)?, host: vec![0; bytes], stream }))
    }
}

struct Copies {
    stream: Arc<CudaStream>,
    buffer: CudaSlice<u8>,
    host: Vec<u8>,
}

impl Transfers for Copies {
    fn host(&mut self) -> &mut [u8] {
        &mut self.host
    }

    fn upload(&mut self) -> Result<()> {
        self.stream.memcpy_htod(&self.host, &mut self.buffer)?;
        Ok(self.stream.synchronize()?)
    }

    fn download(&mut self) -> Result<()> {
        self.stream.memcpy_dtoh(&self.buffer, &mut self.host)?;
        Ok(self.stream.synchronize()?)
    }
}
