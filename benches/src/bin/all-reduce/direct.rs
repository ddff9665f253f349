//! NCCL or RCCL, called directly from the measuring thread.

use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use anyhow::{Result, ensure};
use streamfence::backend::RawStream;
use streamfence::backend::support::{Library, folders_from_env};
use streamfence::{Buffer, Communicator, ComputeBackend, StreamOptions};

const IN_PROGRESS: c_int = 7;
const FLOAT: c_int = 7;
const SUM: c_int = 0;

type Handle = *mut c_void;
type AllReduce = unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
type Init = unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *const Config) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` of version 2.19: size, magic, version, blocking, and settings left undefined.
#[repr(C)]
struct Config(usize, u32, u32, c_int, [c_int; 3], *const c_char, [c_int; 2]);

/// It must stay on the thread that made it, where the device's context is current.
pub struct Direct {
    backend: Box<dyn ComputeBackend>,
    stream: RawStream,
    comm: Handle,
    all_reduce: AllReduce,
    state: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Direct {
    /// Makes a communicator with the same ranks as `peers`, which carries its id.
    pub fn new(peers: &Communicator, blocking: bool) -> Result<Self> {
        let info = peers.device().info();
        let (file, homes) = match &*info.backend {
            "hip" => ("librccl.so", ["ROCM_PATH"]),
            _ => ("libnccl.so.2", ["NCCL_HOME"]),
        };
        let folders = folders_from_env(&homes, &["lib", ""]).into_iter().chain([PathBuf::new()]);
        let (backend, carrier) = (streamfence::backend(&info.spec())?, peers.device().stream()?);
        backend.attach_thread();
        // SAFETY: the file is NCCL or RCCL, and the types and arguments are as in `nccl.h`.
        unsafe {
            let files = folders.map(|folder| folder.join(file));
            let library = Library::open(file, files, "put it on the library path")?;
            let mut id = UniqueId([0; 128]);
            if peers.rank() == 0 {
                let make: unsafe extern "C" fn(*mut UniqueId) -> c_int =
                    library.function("ncclGetUniqueId")?;
                ensure!(make(&mut id) == 0, "ncclGetUniqueId failed");
            }
            let mut bytes = carrier.upload(&id.0)?;
            peers.broadcast(&carrier, &mut bytes, 0)?;
            carrier.read_into(&bytes, &mut id.0)?;

            let init: Init = library.function("ncclCommInitRankConfig")?;
            let (size, unset) = (size_of::<Config>(), c_int::MIN);
            let config = Config(
                size,
                0xcafe_beef,
                21_900,
                blocking.into(),
                [unset; 3],
                ptr::null(),
                [unset; 2],
            );
            let mut direct = Self {
                stream: backend.create_stream(&StreamOptions::default())?,
                backend,
                comm: ptr::null_mut(),
                all_reduce: library.function("ncclAllReduce")?,
                state: library.function("ncclCommGetAsyncError")?,
                destroy: library.function("ncclCommDestroy")?,
            };
            let (rank, size) = (peers.rank() as c_int, peers.size() as c_int);
            let code = init(&mut direct.comm, size, id, rank, &config);
            direct.finish(code).map(|()| direct)
        }
    }

    /// Sums `from` into `to` this many times, and waits. No stream may be using either.
    pub fn run(&self, to: &mut Buffer<f32>, from: &Buffer<f32>, times: usize) -> Result<()> {
        ensure!(to.len() == from.len(), "the buffers differ in length");
        let (len, to, from) = (to.len(), to.address().0, from.address().0);
        let stream = self.stream.as_ptr();
        // SAFETY: the handles are live, and the buffers are borrowed until the work is done.
        unsafe {
            for _ in 0..times {
                self.finish((self.all_reduce)(from, to, len, FLOAT, SUM, self.comm, stream))?;
            }
            Ok(self.backend.synchronize_stream(self.stream)?)
        }
    }

    pub fn close(self) -> Result<()> {
        // SAFETY: the work is done, and this is the last use of both.
        unsafe {
            ensure!((self.destroy)(self.comm) == 0, "ncclCommDestroy failed");
            Ok(self.backend.destroy_stream(self.stream)?)
        }
    }

    fn finish(&self, mut code: c_int) -> Result<()> {
        while code == IN_PROGRESS {
            // SAFETY: a call that is in progress has left a live communicator.
            ensure!(unsafe { (self.state)(self.comm, &mut code) } == 0, "its state is unknown");
        }
        ensure!(code == 0, "the library gave error {code}; NCCL_DEBUG=WARN says more");
        Ok(())
    }
}
