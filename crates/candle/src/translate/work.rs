//! Launches, library calls and transfers.

use std::slice;
use std::sync::Arc;

use streamfence_core::{BoxError, Kernel, LaunchConfig, NativeCall, Pending, Stream};

use super::freed::Freed;
use super::{Handle, SUCCESS, Status, Translator};

/// Up to this size, a copy on the host is a small price for leaving the queue to others meanwhile.
const SMALL_DOWNLOAD: usize = 64 << 10;

/// A kernel, and the size of each of its parameters.
pub(crate) struct Function {
    pub(crate) kernel: Kernel,
    pub(crate) sizes: Vec<usize>,
}

/// One of the launches that a library's call comes to.
pub(crate) struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) config: LaunchConfig,
    pub(crate) values: Vec<Vec<u8>>,
}

impl Translator {
    /// # Safety
    ///
    /// As for `cuLaunchKernel`: there is a pointer to a value for each parameter, and the kernel may
    /// run with them.
    pub(crate) unsafe fn launch(
        &self,
        stream: Handle,
        function: &Function,
        config: LaunchConfig,
        arguments: *const *const u8,
        direct: impl FnOnce() -> Status,
    ) -> Status {
        // The driver refuses these. We would skip an empty grid.
        if config.grid.contains(&0) || (arguments.is_null() && !function.sizes.is_empty()) {
            return self.barrier("cuLaunchKernel", direct);
        }
        // SAFETY: the caller's promise.
        let values = (function.sizes.iter().enumerate())
            .map(|(index, size)| unsafe { slice::from_raw_parts(*arguments.add(index), *size) });
        let words = values.clone().flat_map(|value| value.as_chunks().0).copied();
        let submit = |stream: &Stream, _, freed: &mut Freed| {
            freed.leave_with(values, |args| {
                // SAFETY: the caller's promise. A buffer's free declares it for all its earlier uses.
                unsafe { stream.launch(&function.kernel, config, args) }.ok()
            })
        };
        self.submit("cuLaunchKernel", stream, words.map(u64::from_ne_bytes), submit, direct)
    }

    /// Queues a library's call on memory at these addresses. `prepare` gets the number of the
    /// queue, which is below `MOST_QUEUING`. It may give launches that take the call's place, and
    /// gives a way to make the call for when they cannot. With neither, the call goes directly.
    ///
    /// # Safety
    ///
    /// As for [`Stream::native_batched`]. The launches do what the call does, and it does no harm
    /// to make the call after some of them.
    pub(crate) unsafe fn call<M, C>(
        &self,
        name: &'static str,
        stream: Handle,
        addresses: impl IntoIterator<Item = u64>,
        prepare: impl FnOnce(usize) -> Option<(M, Option<Arc<[Launch]>>)>,
        direct: impl FnOnce() -> Status,
    ) -> Status
    where
        M: FnOnce() -> Option<C>,
        C: Fn(&mut NativeCall<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    {
        let submit = |stream: &Stream, index, freed: &mut Freed| {
            let (make_call, launches) = prepare(index)?;
            let launch = |Launch { kernel, config, values }: &Launch| {
                freed.leave_with(values.iter().map(Vec::as_slice), |args| {
                    // SAFETY: the caller's promise.
                    unsafe { stream.launch(kernel, *config, args) }.ok()
                })
            };
            launches.and_then(|launches| launches.iter().try_for_each(launch)).or_else(|| {
                let call = make_call()?;
                // SAFETY: the caller's promise.
                freed.leave_with([], |args| unsafe { stream.native_batched(args, call) }.ok())
            })
        };
        self.submit(name, stream, addresses, submit, direct)
    }

    /// The source is pageable memory, so it is read before this returns.
    pub(crate) fn upload(
        &self,
        stream: Handle,
        to: u64,
        from: &[u8],
        direct: impl FnOnce() -> Status,
    ) -> Status {
        let submit = |stream: &Stream, _, _: &mut Freed| {
            stream.write(&mut self.slice(to, from.len())?, from).ok()
        };
        self.submit("cuMemcpyHtoDAsync_v2", stream, [to], submit, direct)
    }

    /// The destination is pageable memory, so it is written before this returns.
    pub(crate) fn download(
        &self,
        stream: Handle,
        to: &mut [u8],
        from: u64,
        direct: impl FnOnce(&mut [u8]) -> Status,
    ) -> Status {
        let Some((queue, buffer)) = self.active_queue(stream).zip(self.slice(from, to.len()))
        else {
            return self.outcome(self.barrier("cuMemcpyDtoHAsync_v2", || direct(to)));
        };
        let state = self.lock_for(queue, [from]);
        if !state.is_queuing {
            return self.outcome(direct(to));
        }
        if to.len() > SMALL_DOWNLOAD {
            self.check(queue.stream.read_into(&buffer, to));
        } else {
            let pending = queue.stream.download(&buffer);
            drop(state);
            self.check(pending.and_then(Pending::wait_sync))
                .inspect(|bytes| to.copy_from_slice(bytes));
        }
        self.outcome(SUCCESS)
    }

    pub(crate) fn copy(
        &self,
        stream: Handle,
        [to, from]: [u64; 2],
        bytes: usize,
        direct: impl FnOnce() -> Status,
    ) -> Status {
        let submit = |stream: &Stream, _, _: &mut Freed| {
            stream.copy(&mut self.slice(to, bytes)?, &self.slice(from, bytes)?).ok()
        };
        self.submit("cuMemcpyDtoDAsync_v2", stream, [to, from], submit, direct)
    }

    pub(crate) fn fill(
        &self,
        stream: Handle,
        to: u64,
        value: u8,
        bytes: usize,
        direct: impl FnOnce() -> Status,
    ) -> Status {
        let submit = |stream: &Stream, _, _: &mut Freed| {
            stream.fill(&mut self.slice(to, bytes)?, value).ok()
        };
        self.submit("cuMemsetD8Async", stream, [to], submit, direct)
    }

    /// What `submit` declines goes directly, so the driver judges it, and gives its own error.
    fn submit(
        &self,
        name: &'static str,
        stream: Handle,
        words: impl IntoIterator<Item = u64>,
        submit: impl FnOnce(&Stream, usize, &mut Freed) -> Option<()>,
        direct: impl FnOnce() -> Status,
    ) -> Status {
        let Some(queue) = self.active_queue(stream) else { return self.barrier(name, direct) };
        let mut state = self.lock_for(queue, words);
        if self.admit(queue, &mut state) {
            if submit(&queue.stream, queue.index, &mut state.freed).is_some() {
                return SUCCESS;
            }
            self.interrupt(queue, &mut state, name);
        }
        direct()
    }
}
