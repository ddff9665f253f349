//! Eager work through streamfence.

use anyhow::Result;
use streamfence::{
    Args, Buffer, Device, Kernel, LaunchConfig, NativeCall, Pending, Stream, StreamOptions,
};

use super::blas::Handle;
use super::{Arg, Product, Program, Queue};
use crate::seat::Seat;

pub struct ServerQueue {
    stream: Stream,
    kernels: Vec<Kernel>,
    has_keys: bool,
}

impl ServerQueue {
    pub fn new(device: &Device, options: StreamOptions, program: &Program) -> Result<Self> {
        let module = device.compile(&program.source)?;
        let kernels = program.kernels.iter().map(|name| module.kernel(name));
        let kernels = kernels.collect::<Result<_, _>>()?;
        Ok(Self { stream: device.stream_with(options)?, kernels, has_keys: true })
    }

    /// On a new server with the seat's settings, so that its counters are this row's alone.
    pub fn for_seat(seat: &Seat, program: &Program) -> Result<Self> {
        Self::new(&seat.device()?, seat.settings()?.streams, program)
    }

    /// Its products go through `native_batched`.
    pub fn without_keys(self) -> Self {
        Self { has_keys: false, ..self }
    }
}

impl Queue for ServerQueue {
    type Buffer = Buffer<u32>;
    type Reading = Pending<Vec<u32>>;

    fn adopt(&self, buffer: &Buffer<u32>) -> Result<Self::Buffer> {
        let (device, owner) = (self.stream.device(), buffer.clone());
        // SAFETY: the memory is this device's, the clone keeps it, and its owner has written it.
        Ok(unsafe { device.adopt_buffer(buffer.address(), buffer.len(), move || drop(owner)) }?)
    }

    fn alloc(&self, bytes: usize) -> Result<Self::Buffer> {
        Ok(self.stream.alloc(bytes / 4)?)
    }

    fn zeros(&self, bytes: usize) -> Result<Self::Buffer> {
        Ok(self.stream.zeros(bytes / 4)?)
    }

    fn upload(&self, words: &[u32]) -> Result<Self::Buffer> {
        Ok(self.stream.upload(words)?)
    }

    fn write(&mut self, to: &mut Self::Buffer, words: &[u32]) -> Result<()> {
        Ok(self.stream.write(to, words)?)
    }

    fn copy(&self, to: &mut Self::Buffer, from: &Self::Buffer) -> Result<()> {
        Ok(self.stream.copy(to, from)?)
    }

    fn read(&mut self, from: &Self::Buffer) -> Result<Vec<u32>> {
        self.download(from)
    }

    fn start_read(&mut self, from: &Self::Buffer) -> Result<Self::Reading> {
        Ok(self.stream.download(from)?)
    }

    fn finish_read(&mut self, reading: Self::Reading) -> Result<Vec<u32>> {
        Ok(reading.wait_sync()?)
    }

    fn download(&self, from: &Self::Buffer) -> Result<Vec<u32>> {
        Ok(self.stream.download(from)?.wait_sync()?)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    unsafe fn launch(
        &self,
        kernel: usize,
        config: LaunchConfig,
        args: &[Arg<'_, Self::Buffer>],
    ) -> Result<()> {
        let mut all = Args::new();
        for arg in args {
            match *arg {
                Arg::In(buffer) => all.push(buffer),
                Arg::Out(buffer) => all.push(buffer.overwrite()),
                Arg::InOut(buffer) => all.push(buffer.read_write()),
                Arg::Word(word) => all.push(word),
            };
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { self.stream.launch(&self.kernels[kernel], config, all) }?)
    }

    unsafe fn product(&mut self, product: Product, [y, x, w]: [&Self::Buffer; 3]) -> Result<()> {
        let multiply = move |call: &mut NativeCall<'_>| {
            let stream = call.stream().ok_or("cuBLAS needs a CUDA stream")?;
            let addresses = [0, 1, 2].map(|index| call.buffers()[index].0);
            // SAFETY: the caller's promise. A state is used and dropped with its context current,
            // and before its stream is destroyed.
            Ok(unsafe {
                call.state(|| Handle::new(stream.as_ptr()))?.multiply(product, addresses)
            }?)
        };
        let (sizes, buffers) =
            ([product.rows, product.inputs, product.outputs], (y.overwrite(), x, w));
        // SAFETY: the closure only queues the product, which depends on its sizes alone and uses the
        // buffers as declared.
        Ok(unsafe {
            match self.has_keys {
                true => self.stream.native_keyed(sizes, buffers, multiply),
                false => self.stream.native_batched(buffers, multiply),
            }
        }?)
    }
}
