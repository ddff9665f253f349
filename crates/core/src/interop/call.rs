//! Calls of other libraries, in stream order.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::backend::{DevicePtr, RawStream, StreamHandle};
use crate::buffer::Access;
use crate::error::Site;
use crate::helpers::Foreign;
use crate::server::{Confirmation, Lane, NativeWork, Op};
use crate::{Args, BoxError, Error, Fence, KernelArgs, Result, Stream};

pub(crate) type Closure = Foreign<Box<dyn Fn(&mut NativeCall<'_>) -> Result<()> + Send + Sync>>;

/// What a stream's native calls keep between them: at most one value of each type.
pub(crate) type States = Vec<Box<dyn Any + Send>>;

/// What the closure of [`Stream::native`] works with.
pub struct NativeCall<'a> {
    pub(crate) stream: Option<StreamHandle>,
    pub(crate) buffers: &'a [DevicePtr],
    pub(crate) states: &'a mut States,
    /// Set for work that can still fail once it is queued.
    pub(crate) confirmation: Option<Confirmation>,
    pub(crate) queue: Option<Queue>,
}

/// Where a collective puts its work.
pub(crate) struct Queue {
    pub(crate) lane: Arc<Lane>,
    pub(crate) stream: RawStream,
    /// Resolves when the stream's earlier work is done.
    pub(crate) reached: Fence,
}

impl<'a> NativeCall<'a> {
    /// The stream to queue the work on. There is none on the CPU, where the closure does the work.
    pub fn stream(&self) -> Option<StreamHandle> {
        self.stream
    }

    /// The addresses of the declared buffers, in their order.
    pub fn buffers(&self) -> &'a [DevicePtr] {
        self.buffers
    }

    /// The stream's one value of type `S`, such as a cuBLAS handle, which `make` makes at first use.
    /// It is dropped with the context current, after the stream's last work.
    pub fn state<S: Any + Send, E>(
        &mut self,
        make: impl FnOnce() -> Result<S, E>,
    ) -> Result<&mut S, E> {
        if !self.states.iter().any(|state| state.is::<S>()) {
            self.states.push(Box::new(make()?));
        }
        Ok(self.states.iter_mut().find_map(|state| state.downcast_mut()).expect("just made"))
    }
}

impl Stream {
    /// Queues a call of another library, such as cuBLAS, that uses `buffers`. These are declared
    /// like a kernel's arguments, and order the call as they would a kernel.
    ///
    /// The closure runs on a helper thread with the device's context current, once the earlier work
    /// has been issued. It queues its work on [`NativeCall::stream`] and returns. On the CPU it runs
    /// once the earlier work is done, and uses the memory directly. It is a `Fn` because each replay
    /// of a graph calls it again. In failing and in holding its stream, it is like a
    /// [`host_task`](Self::host_task).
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
        crate::exit::watch_main_thread();
        let mut args = Args::new();
        args.extend(buffers);
        self.operation(&"native", |site| {
            only_buffers(&args)?;
            let call = move |native: &mut NativeCall<'_>| call(native).map_err(Error::task);
            self.submit_native(&mut args.buffers, call, site)
        })
    }

    /// Queues a use of `buffers` that does nothing itself, to order work that other code does on
    /// them. It waits for their earlier uses on any stream, and their later uses wait for it.
    ///
    /// | Call it | so that |
    /// |---|---|
    /// | before the other code's work | a [fence](Self::fence) now says when the buffers are ready |
    /// | after that work is on this stream, or this stream waits for it | later uses, fences and the memory's reuse follow it |
    ///
    /// Like a kernel, it fails the stream if it reads spoiled bytes. It cannot be recorded.
    #[track_caller]
    pub fn declare(&self, buffers: impl KernelArgs) -> Result<()> {
        let mut args = Args::new();
        args.extend(buffers);
        self.operation(&"declare", |site| {
            only_buffers(&args)?;
            self.check_buffers(&args.buffers)?;
            let work = NativeWork::new(None, args.buffers.iter().copied());
            self.admit()?.submit(Op::Native(work), site.clone(), &mut args.buffers);
            Ok(())
        })
    }

    /// Queues or records a native call, whose errors keep their kind.
    pub(crate) fn submit_native(
        &self,
        accesses: &mut [Access<'_>],
        call: impl Fn(&mut NativeCall<'_>) -> Result<()> + Send + Sync + 'static,
        site: &Site,
    ) -> Result<()> {
        self.check_buffers(accesses)?;
        let closure: Arc<Closure> = Arc::new(Foreign::new(Box::new(call)));
        if let Some(branch) = self.branch() {
            return branch.native(closure, accesses, site);
        }
        let work = NativeWork::new(Some(closure), accesses.iter().copied());
        self.admit()?.submit(Op::Native(work), site.clone(), accesses);
        Ok(())
    }
}

fn only_buffers(args: &Args<'_>) -> Result<()> {
    if args.packed.values().any(|value| value.is_some()) {
        let message = "only buffers can be declared; a native call's closure can own other values";
        return Err(Error::invalid(message));
    }
    Ok(())
}

impl fmt::Debug for NativeCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NativeCall({:?} on {:?})", self.buffers, self.stream)
    }
}
