//! cubecl, with kernels in its own language and the unchecked launches that its README shows.

use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow};
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::prelude::{ArrayArg, ComputeClient, CubeCount, CubeDim, Runtime};
use cubecl::server::Handle;
use cubecl_common::bytes::Bytes;
use cubecl_common::future::block_on;
use cubecl_common::stream_id::StreamId;
use streamfence_benches::contenders::{
    Allocator, CUBECL, Contender, Entrant, Finished, Host, Lane, Transfers, churn, skip,
};
use streamfence_benches::workload::{BLOCK, Step};

pub const ENTRANT: Entrant = Entrant {
    name: CUBECL,
    backend: Some("cuda"),
    open: |info| Ok(Box::new(Cube(CudaRuntime::client(&CudaDevice::new(info.index))))),
};

/// The workload's first three kernels.
mod kernels {
    use cubecl::prelude::*;

    #[cube(launch_unchecked)]
    pub fn multiply(x: &mut Array<u32>, k: u32) {
        if ABSOLUTE_POS == 0 {
            x[0] = x[0] * 3 + k;
        }
    }

    #[cube(launch_unchecked)]
    pub fn rotate(x: &mut Array<u32>, k: u32) {
        if ABSOLUTE_POS == 0 {
            x[0] = ((x[0] << 5) | (x[0] >> 27)) ^ k;
        }
    }

    #[cube(launch_unchecked)]
    pub fn add(x: &mut Array<u32>, k: u32) {
        if ABSOLUTE_POS == 0 {
            x[0] += k + CUBE_COUNT_X;
        }
    }
}

type Client = ComputeClient<CudaRuntime>;

/// One of cubecl's streams.
///
/// It gives each thread a stream, and sets one up for each new thread. The suite's threads are
/// short-lived, so a stream is named outright and used again, as by a thread that lives on.
struct Stream {
    client: Client,
    index: usize,
}

/// By default it has 128.
static TAKEN: Mutex<[bool; 128]> = Mutex::new([false; 128]);

impl Stream {
    fn new(client: &Client) -> Result<Self> {
        let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(index) = taken.iter().position(|taken| !taken) else {
            return skip("it has 128 streams");
        };
        taken[index] = true;
        let mut client = client.clone();
        // SAFETY: no other client has this stream, and one thread at a time uses it.
        unsafe { client.set_stream(StreamId { value: index as u64 }) };
        Ok(Self { client, index })
    }

    fn wait(&self) -> Result<()> {
        block_on(self.client.sync()).map_err(|error| anyhow!("{error}"))
    }

    fn read(&self, handle: &Handle) -> Result<Bytes> {
        self.client.read_one(handle.clone()).map_err(|error| anyhow!("{error}"))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        TAKEN.lock().unwrap_or_else(PoisonError::into_inner)[self.index] = false;
    }
}

struct Cube(Client);

impl Contender for Cube {
    fn lane(&self) -> Result<Box<dyn Lane>> {
        let stream = Stream::new(&self.0)?;
        let number = stream.client.create(Bytes::from_elems(vec![0u32]));
        stream.wait()?;
        Ok(Box::new(CubeLane { stream, other: None, number }))
    }

    fn allocator(&self) -> Result<Allocator> {
        let stream = Stream::new(&self.0)?;
        Ok(Box::new(move |sizes, live| {
            churn(sizes, live, |size| Ok(stream.client.empty(size)))?;
            stream.wait()
        }))
    }

    fn transfers(&self, host: Host, bytes: usize) -> Result<Box<dyn Transfers>> {
        let stream = Stream::new(&self.0)?;
        let buffer = stream.client.empty(bytes);
        let memory = match host {
            // What it reads is in its own pinned memory.
            Host::Pinned => stream.read(&buffer)?,
            Host::Pageable => Bytes::from_bytes_vec(vec![0; bytes]),
        };
        Ok(Box::new(Copies { stream, buffer, host, memory }))
    }
}

struct CubeLane {
    stream: Stream,
    other: Option<Stream>,
    number: Handle,
}

impl Lane for CubeLane {
    fn launch(&mut self, step: Step) -> Result<()> {
        let launch = match step.kernel {
            0 => kernels::multiply::launch_unchecked::<CudaRuntime>,
            1 => kernels::rotate::launch_unchecked::<CudaRuntime>,
            2 => kernels::add::launch_unchecked::<CudaRuntime>,
            _ => return skip("its kernels cannot read a clock"),
        };
        let (grid, block) = (CubeCount::Static(step.blocks, 1, 1), CubeDim::new_1d(BLOCK));
        // SAFETY: the buffer holds one number, which is all that the kernels touch.
        unsafe {
            let number = ArrayArg::from_raw_parts(self.number.clone(), 1);
            launch(&self.stream.client, grid, block, number, step.argument);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.wait()
    }

    fn read(&mut self) -> Result<u32> {
        Ok(u32::from_ne_bytes(self.stream.read(&self.number)?[..4].try_into()?))
    }

    fn finished(&mut self) -> Result<Finished> {
        let sync = self.stream.client.sync();
        Ok(Box::pin(async move { sync.await.map_err(|error| anyhow!("{error}")) }))
    }

    fn switch_stream(&mut self) -> Result<()> {
        let other = self.other.take().map_or_else(|| Stream::new(&self.stream.client), Ok)?;
        self.other = Some(std::mem::replace(&mut self.stream, other));
        Ok(())
    }
}

struct Copies {
    stream: Stream,
    buffer: Handle,
    host: Host,
    memory: Bytes,
}

impl Copies {
    fn take_memory(&mut self) -> Bytes {
        std::mem::replace(&mut self.memory, Bytes::from_bytes_vec(Vec::new()))
    }
}

/// It cannot write to a buffer or read into a slice, so it makes new ones.
impl Transfers for Copies {
    fn host(&mut self) -> &mut [u8] {
        &mut self.memory
    }

    fn upload(&mut self) -> Result<()> {
        self.buffer = match self.host {
            Host::Pinned => {
                let memory = self.take_memory();
                self.stream.client.create(memory)
            }
            Host::Pageable => self.stream.client.create_from_slice(&self.memory),
        };
        self.stream.wait()
    }

    fn download(&mut self) -> Result<()> {
        match self.host {
            Host::Pinned => {
                drop(self.take_memory());
                self.memory = self.stream.read(&self.buffer)?;
            }
            Host::Pageable => self.memory.copy_from_slice(&self.stream.read(&self.buffer)?),
        }
        Ok(())
    }
}
