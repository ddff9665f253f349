//! cuBLAS's matrix product: <https://docs.nvidia.com/cuda/cublas/#cublasgemmstridedbatchedex>.
//!
//! A queued product runs later and on another thread, so each queue has a handle of its own. That
//! has cuBLAS's default settings, and stands in only for a handle that has them too.
//!
//! # Safety
//!
//! As in [`driver`](super::driver).
#![allow(non_snake_case, clippy::too_many_arguments, unsafe_op_in_unsafe_fn)]

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use streamfence_core::{BoxError, Device, NativeCall};

use super::driver::NON_BLOCKING;
use super::real::real;
use super::replay::{Launches, Replays, ok};
use super::{Session, session};
use crate::translate::{Handle, MOST_QUEUING, SUCCESS, Status, lock};

const PRODUCT: &str = "cublasGemmStridedBatchedEx";

pub(super) struct Blas {
    /// cuBLAS chooses among algorithms by its workspace, so ours has the size of its default one.
    /// There is none if the environment has changed that.
    workspace_bytes: Option<usize>,
    known: Mutex<Known>,
    workspaces: [OnceLock<Option<Workspace>>; MOST_QUEUING],
    /// Each takes tens of MiB, so a queue gets one only for a product that cannot be replayed.
    handles: [OnceLock<Option<Handle>>; MOST_QUEUING],
    /// By product, with its `alpha`.
    pub(super) replays: [Mutex<Replays<(Product, u32)>>; MOST_QUEUING],
    /// A handle and its stream, on which products are captured. Null until first needed.
    recorder: Mutex<(Handle, Handle)>,
}

#[derive(Default)]
struct Known {
    /// The stream of each of the program's handles, or nothing once a setting has been changed.
    streams: FxHashMap<Handle, Option<Handle>>,
    /// The types that cuBLAS has accepted. A queued product could not return its refusal.
    types: FxHashSet<[c_int; 4]>,
}

/// A queue's products need one, since a capture that allocates cannot be batched.
#[derive(Clone, Copy)]
struct Workspace {
    address: u64,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    address: u64,
    element: c_int,
    leading: c_int,
    stride: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Product {
    transposes: [c_int; 2],
    sizes: [c_int; 3],
    matrices: [Matrix; 3],
    batches: c_int,
    compute: c_int,
    algorithm: c_int,
}

impl Blas {
    pub(super) fn new(device: &Device) -> Self {
        let digits = device.info().architecture.trim_matches(|c: char| !c.is_ascii_digit());
        let bytes = if digits.parse().is_ok_and(|sm: u32| sm >= 90) { 32 << 20 } else { 4 << 20 };
        let is_default = std::env::var_os("CUBLAS_WORKSPACE_CONFIG").is_none();
        if !is_default {
            crate::say("matrix products are not queued, since CUBLAS_WORKSPACE_CONFIG is set");
        }
        let (known, workspaces, handles, replays, recorder) = Default::default();
        Self {
            workspace_bytes: is_default.then_some(bytes),
            known,
            workspaces,
            handles,
            replays,
            recorder,
        }
    }

    /// The handle's products go directly from now on.
    pub(super) fn note_setting(&self, handle: Handle) {
        lock(&self.known).streams.insert(handle, None);
    }

    /// The stream to queue a product on, if it may be queued.
    fn stream_for(&self, handle: Handle, product: &Product) -> Option<Handle> {
        let known = lock(&self.known);
        let may_queue = product.is_valid() && known.types.contains(&product.types());
        known.streams.get(&handle)?.filter(|_| may_queue && self.workspace_bytes.is_some())
    }

    unsafe fn workspace(&self, queue: usize) -> Option<Workspace> {
        *self.workspaces[queue].get_or_init(|| {
            let (mut address, bytes) = (0u64, self.workspace_bytes?);
            let status = real!(cuMemAlloc_v2(&raw mut address, bytes));
            (status == SUCCESS).then_some(Workspace { address, bytes })
        })
    }

    unsafe fn handle(&self, queue: usize) -> Option<Handle> {
        *self.handles[queue].get_or_init(|| {
            let mut handle: Handle = 0;
            (real!(cublasCreate_v2(&raw mut handle)) == SUCCESS).then_some(handle)
        })
    }
}

impl Workspace {
    /// The launches of a product that uses this workspace.
    unsafe fn capture(
        self,
        session: &Session,
        run: impl FnOnce(Handle) -> Status,
    ) -> Result<Launches, &'static str> {
        const NO_HANDLE: &str = "no handle";
        let mut recorder = lock(&session.blas.recorder);
        let (handle, stream) = &mut *recorder;
        if *stream == 0 {
            ok(real!(cuStreamCreate(&raw mut *stream, NON_BLOCKING)), NO_HANDLE)?;
        }
        if *handle == 0 {
            ok(real!(cublasCreate_v2(&raw mut *handle)), NO_HANDLE)?;
        }
        ok(real!(cublasSetStream_v2(*handle, *stream)), NO_HANDLE)?;
        ok(real!(cublasSetWorkspace_v2(*handle, self.address, self.bytes)), NO_HANDLE)?;
        session.capture(*stream, || run(*handle))
    }

    /// Gives the handle, which is bound to the call's stream the first time.
    unsafe fn bind(self, handle: Handle, call: &mut NativeCall<'_>) -> Result<Handle, BoxError> {
        struct Bound(Handle);
        let stream = call.stream().ok_or("the device has no native stream")?.0;
        let bind = || {
            // In this order, since a new stream resets the workspace.
            check("cublasSetStream", real!(cublasSetStream_v2(handle, stream)))?;
            let status = real!(cublasSetWorkspace_v2(handle, self.address, self.bytes));
            check("cublasSetWorkspace", status).map(|()| Bound(handle))
        };
        Ok(call.state(bind)?.0)
    }
}

fn check(call: &str, status: Status) -> Result<(), BoxError> {
    if status == SUCCESS { Ok(()) } else { Err(format!("{call} gave status {status}").into()) }
}

impl Product {
    fn types(&self) -> [c_int; 4] {
        let [a, b, c] = self.matrices.map(|matrix| matrix.element);
        [a, b, c, self.compute]
    }

    /// Whether it is a product of real 16-bit or 32-bit floats that cuBLAS has no cause to refuse.
    fn is_valid(&self) -> bool {
        const F32_F16_BF16: [c_int; 3] = [0, 2, 14];
        const DEFAULT_ALGORITHMS: [c_int; 2] = [-1, 99];
        let ([m, n, k], [a, b]) = (self.sizes, self.transposes);
        let rows = [if a == 0 { m } else { k }, if b == 0 { k } else { n }, m];
        let fits = |(matrix, rows): (&Matrix, c_int)| {
            F32_F16_BF16.contains(&matrix.element) && matrix.leading >= rows && matrix.address != 0
        };
        [m, n, k, self.batches].iter().all(|size| *size > 0)
            && self.transposes.iter().all(|transpose| matches!(transpose, 0 | 1))
            && DEFAULT_ALGORITHMS.contains(&self.algorithm)
            && self.matrices.iter().zip(rows).all(fits)
    }

    /// The size of `alpha` and `beta`, for the 16-bit and the 32-bit ways to compute.
    fn scalar_bytes(&self) -> Option<usize> {
        match self.compute {
            64 | 65 => Some(2),
            68 | 69 | 74 | 75 | 77 => Some(4),
            _ => None,
        }
    }

    #[rustfmt::skip]
    unsafe fn run(&self, handle: Handle, alpha: *const u8, beta: *const u8) -> Status {
        let Self { transposes: [ta, tb], sizes: [m, n, k], matrices: [a, b, c], .. } = *self;
        real!(cublasGemmStridedBatchedEx(
            handle, ta, tb, m, n, k,
            alpha, a.address, a.element, a.leading, a.stride, b.address, b.element, b.leading, b.stride,
            beta, c.address, c.element, c.leading, c.stride, self.batches, self.compute, self.algorithm,
        ))
    }
}

#[rustfmt::skip]
pub(super) unsafe extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle, transpose_a: c_int, transpose_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: *const u8,
    a: u64, a_element: c_int, a_leading: c_int, a_stride: i64,
    b: u64, b_element: c_int, b_leading: c_int, b_stride: i64,
    beta: *const u8,
    c: u64, c_element: c_int, c_leading: c_int, c_stride: i64,
    batches: c_int, compute: c_int, algorithm: c_int,
) -> Status {
    let matrices = [
        Matrix { address: a, element: a_element, leading: a_leading, stride: a_stride },
        Matrix { address: b, element: b_element, leading: b_leading, stride: b_stride },
        Matrix { address: c, element: c_element, leading: c_leading, stride: c_stride },
    ];
    let (transposes, sizes) = ([transpose_a, transpose_b], [m, n, k]);
    multiply(handle, Product { transposes, sizes, matrices, batches, compute, algorithm }, [alpha, beta])
}

unsafe fn multiply(handle: Handle, product: Product, scalars: [*const u8; 2]) -> Status {
    let direct = || product.run(handle, scalars[0], scalars[1]);
    let Some(session @ Session { translator, blas, .. }) = session() else { return direct() };
    let bytes = product.scalar_bytes().filter(|_| !scalars.iter().any(|scalar| scalar.is_null()));
    let Some((stream, bytes)) = blas.stream_for(handle, &product).zip(bytes) else {
        let status = translator.barrier(PRODUCT, direct);
        if status == SUCCESS && product.is_valid() {
            lock(&blas.known).types.insert(product.types());
        }
        return status;
    };
    let prepare = |queue| {
        let workspace = blas.workspace(queue)?;
        let [alpha, beta] = scalars.map(|scalar| {
            let mut value = 0u32;
            (&raw mut value).cast::<u8>().copy_from(scalar, bytes);
            value
        });
        let run =
            move |handle| product.run(handle, (&raw const alpha).cast(), (&raw const beta).cast());
        // With no `beta` it overwrites its result, so it can start again after a refused launch.
        let find = || {
            lock(&blas.replays[queue]).find((product, alpha), || workspace.capture(session, run))
        };
        let launches = if beta == 0 { find() } else { None };
        let make_call = move || {
            let handle = blas.handle(queue)?;
            Some(move |call: &mut NativeCall<'_>| {
                check(PRODUCT, run(workspace.bind(handle, call)?))
            })
        };
        Some((make_call, launches))
    };
    translator.call(PRODUCT, stream, product.matrices.map(|matrix| matrix.address), prepare, direct)
}

pub(super) unsafe extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Status {
    let status = real!(cublasSetStream_v2(handle, stream));
    if let Some(session) = session().filter(|_| status == SUCCESS) {
        let mut known = lock(&session.blas.known);
        if let Some(known) = known.streams.entry(handle).or_insert(Some(stream)) {
            *known = stream;
        }
    }
    status
}

pub(super) unsafe extern "C" fn cublasDestroy_v2(handle: Handle) -> Status {
    let direct = || real!(cublasDestroy_v2(handle));
    let Some(Session { translator, blas, .. }) = session() else { return direct() };
    lock(&blas.known).streams.remove(&handle);
    // It waits for the whole device.
    translator.barrier("cublasDestroy_v2", direct)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_that_cublas_might_refuse_is_not_queued() {
        let matrix = |leading| Matrix { address: 256, element: 14, leading, stride: 0 };
        let (transposes, sizes, matrices) = ([1, 0], [5, 3, 7], [matrix(7), matrix(7), matrix(5)]);
        let good = Product { transposes, sizes, matrices, batches: 1, compute: 68, algorithm: 99 };
        assert!(good.is_valid());
        let changes: [fn(&mut Product); 8] = [
            |product| product.matrices[0].leading = 6,
            |product| product.matrices[1].leading = 6,
            |product| product.matrices[2].leading = 4,
            |product| product.matrices[2].element = 4,
            |product| product.sizes[1] = 0,
            |product| product.batches = -1,
            |product| product.transposes[1] = 3,
            |product| product.algorithm = 5,
        ];
        for (index, change) in changes.into_iter().enumerate() {
            let mut product = good;
            change(&mut product);
            assert!(!product.is_valid(), "change {index}");
        }
    }
}
