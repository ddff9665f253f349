//! Calls of other libraries, in stream order.

use std::any::TypeId;
use std::hash::BuildHasher;
use std::sync::Arc;

use bytemuck::NoUninit;
use rustc_hash::FxBuildHasher;

use crate::server::commands::native::{Declaration, Manner, NativeWork};
use crate::server::{CallKey, Closure};
use crate::util::error::Operation;
use crate::util::helpers::Foreign;
use crate::{Args, BoxError, Error, KernelArgs, NativeCall, Result, Stream};

impl Stream {
    /// Queues a call of another library, such as cuBLAS, that uses `buffers`. These are declared
    /// like a kernel's arguments, and order the call as they would a kernel.
    ///
    /// The closure runs on a helper thread with the device's context current, once the earlier work
    /// has been issued. It queues its work on [`NativeCall::stream`] and returns. On the CPU it runs
    /// once the earlier work is done, and uses the memory directly. It is a `Fn` because each replay
    /// of a graph calls it again. In failing and in holding its stream, it is like a
    /// [`host_task`](Self::host_task). It ends a batch and splits a graph, which
    /// [`native_batched`](Self::native_batched) does not.
    ///
    /// ```
    /// let stream = streamfence::open("cpu")?.stream()?;
    /// let mut x = stream.upload(&[21.0f32])?;
    /// // SAFETY: the closure stays within the buffer, which is host memory. On a GPU, it would give
    /// // the address and `call.stream()` to a library.
    /// unsafe {
    ///     stream.native((&mut x,), |call| {
    ///         *call.buffers()[0].as_ptr::<f32>() *= 2.0;
    ///         Ok(())
    ///     })?;
    /// }
    /// assert_eq!(stream.download(&x)?.wait_sync()?, [42.0]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    ///
    /// # Safety
    ///
    /// The work must do to each buffer no more than is declared, and must end, or be joined back, on
    /// the given stream. The closure must not destroy that stream, or leave it capturing.
    #[track_caller]
    pub unsafe fn native(
        &self,
        buffers: impl KernelArgs,
        call: impl Fn(&mut NativeCall<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Result<()> {
        self.submit_native(&"native", Manner::Plain, None, buffers, call)
    }

    /// Like [`native`](Self::native), for a call that only queues work, as cuBLAS's do. Such a call
    /// joins the batch around it, and is a node of a recorded graph. Its results and errors are those
    /// of `native`, which it is on a back end that cannot capture, such as the CPU's.
    ///
    /// The server may capture the stream while it runs the closure. **Another thread's
    /// `cuCtxSynchronize`, `cudaDeviceSynchronize` or `torch.cuda.synchronize()` then fails.**
    ///
    /// ```
    /// let stream = streamfence::open("cpu")?.stream()?;
    /// let mut x = stream.upload(&[21.0f32])?;
    /// // SAFETY: as for `native`. On a GPU, the closure would give the address and `call.stream()`
    /// // to a library, and do nothing else.
    /// unsafe {
    ///     stream.native_batched((&mut x,), |call| {
    ///         *call.buffers()[0].as_ptr::<f32>() *= 2.0;
    ///         Ok(())
    ///     })?;
    /// }
    /// assert_eq!(stream.download(&x)?.wait_sync()?, [42.0]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    ///
    /// # Safety
    ///
    /// As for `native`. Where it is given a stream, the closure must also
    ///
    /// - only queue work on that stream, and never wait for the device, nor for a lock whose holder may;
    /// - queue no work that reads host memory after the closure returns;
    /// - do no harm if it runs several times for one call, or once for many replays of a graph;
    /// - queue all of its work each time it runs, since an earlier run's may have been discarded.
    ///   Set-up that is done once belongs in the making of a [state](NativeCall::state);
    /// - leave the buffers alone while it makes a state, which may happen ahead of earlier work;
    /// - keep its kernels loaded for as long as the stream, or a graph that holds the call.
    ///
    /// If its destructor panics, the call fails, but later work of its batch may have run.
    #[track_caller]
    pub unsafe fn native_batched(
        &self,
        buffers: impl KernelArgs,
        call: impl Fn(&mut NativeCall<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Result<()> {
        let manner = Manner::Batched(number_of_type(&call));
        self.submit_native(&"native_batched", manner, None, buffers, call)
    }

    /// Like [`native_batched`](Self::native_batched), for a call whose work depends only on `key` and
    /// its buffers, as a product's does on its sizes. When a batch comes again with the same keys and
    /// buffers, its graph is launched again and no closure runs. That saves the library's host time.
    ///
    /// Calls are the same if their closures have one type, their keys have the same bytes, and their
    /// buffers have the same addresses and lengths. The launches between them may change freely.
    /// The closure is `Copy`, so handles and plans belong in a [state](NativeCall::state).
    ///
    /// ```
    /// let stream = streamfence::open("cpu")?.stream()?;
    /// let (mut x, factor) = (stream.upload(&[21.0f32])?, 2.0f32);
    /// // SAFETY: as for `native_batched`, and the factor is all that the closure holds.
    /// unsafe {
    ///     stream.native_keyed(factor, (&mut x,), move |call| {
    ///         *call.buffers()[0].as_ptr::<f32>() *= factor;
    ///         Ok(())
    ///     })?;
    /// }
    /// assert_eq!(stream.download(&x)?.wait_sync()?, [42.0]);
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    ///
    /// # Safety
    ///
    /// As for `native_batched`. Where it is given a stream, also
    ///
    /// - calls that are the same on one stream must queue the same work, so the key must cover every
    ///   value that the closure holds or reads, and every setting of a state that may change;
    /// - nothing may rely on the closure having run;
    /// - any other memory that the work uses, such as a workspace, must last as long as the stream.
    #[track_caller]
    pub unsafe fn native_keyed(
        &self,
        key: impl NoUninit,
        buffers: impl KernelArgs,
        call: impl Fn(&mut NativeCall<'_>) -> Result<(), BoxError> + Copy + Send + Sync + 'static,
    ) -> Result<()> {
        let manner = Manner::Batched(number_of_type(&call));
        self.submit_native(&"native_keyed", manner, Some(bytemuck::bytes_of(&key)), buffers, call)
    }

    /// Queues a use of `buffers` that does nothing itself, to order work that other code does on
    /// them. It waits for their earlier uses on any stream, and their later uses wait for it.
    ///
    /// | Call it | so that |
    /// |---|---|
    /// | before the other code's work | a [fence](Self::fence) now says when the buffers are ready |
    /// | after that work is on this stream, or this stream waits for it | later uses, fences and the memory's reuse follow it |
    ///
    /// Like a kernel, it fails the stream if it reads marked bytes. It cannot be recorded.
    #[track_caller]
    pub fn declare(&self, buffers: impl KernelArgs) -> Result<()> {
        let mut args = Args::new();
        args.extend(buffers);
        self.operation(&"declare", |site| {
            only_buffers(&args)?;
            self.check_buffers(&args.buffers)?;
            self.admit()?.submit(Declaration, site, &mut args.buffers);
            Ok(())
        })
    }

    #[track_caller]
    fn submit_native<F>(
        &self,
        name: Operation,
        manner: Manner,
        key: Option<&[u8]>,
        buffers: impl KernelArgs,
        call: F,
    ) -> Result<()>
    where
        F: Fn(&mut NativeCall<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    {
        crate::util::exit::watch_main_thread();
        let mut args = Args::new();
        args.extend(buffers);
        self.operation(name, |site| {
            only_buffers(&args)?;
            self.check_buffers(&args.buffers)?;
            let call = move |native: &mut NativeCall<'_>| call(native).map_err(Error::task);
            let closure: Arc<Closure> = Arc::new(Foreign::new(Box::new(call)));
            if let Some(recorder) = self.recorder() {
                return recorder.native(closure, manner != Manner::Plain, &args.buffers, site);
            }
            let regions = args.buffers.iter().map(|access| access.region);
            let key = key.map(|key| CallKey::new::<F>(key, regions));
            if key.is_some() {
                self.lane().calls.note_key();
            }
            let work = NativeWork::new(closure, manner).with_key(key);
            self.admit()?.submit(work, site, &mut args.buffers);
            Ok(())
        })
    }
}

fn number_of_type<T: 'static>(_: &T) -> u64 {
    FxBuildHasher.hash_one(TypeId::of::<T>())
}

fn only_buffers(args: &Args<'_>) -> Result<()> {
    if args.packed.values().any(|value| value.is_some()) {
        let message = "only buffers can be declared; a native call's closure can own other values";
        return Err(Error::invalid(message));
    }
    Ok(())
}
