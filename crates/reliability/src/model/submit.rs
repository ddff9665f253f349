//! Makes each line's real calls.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use streamfence::{
    Buffer, ErrorKind, Fence, Graph, LaunchConfig, NativeCall, Pending, Rows, Stream,
};

use super::execute::{Run, lock};
use super::interpret::Step;
use super::program::*;
use crate::rig::{Formula, pattern};

/// What a line has made, besides a fence.
#[derive(Default)]
pub enum Thing {
    #[default]
    Nothing,
    Buffer(Buffer<u64>),
    Graph(Graph),
    /// Gives a download's elements once its fence has passed.
    Result(Box<dyn FnOnce() -> streamfence::Result<Vec<u64>> + Send>),
}

impl Run {
    pub fn submit(self: &Arc<Self>, index: usize) -> anyhow::Result<()> {
        let Step { line: Line { name, op, .. }, expected, .. } = &self.steps[index];
        let name = *name;
        let keep = |thing| *lock(&self.things[name]) = thing;
        let publish = |fence| drop(self.fences[name].set(fence));
        match *op {
            Op::Alloc { stream: on, len, init } => {
                let (stream, data) = (self.stream(on), pattern(name as u64, len));
                keep(Thing::Buffer(match init {
                    Init::Nothing => stream.alloc(len),
                    Init::WhenFree => stream.alloc_when_free(len).wait_sync(),
                    Init::Adopted => self.stage.lenders[device_of(on)].lend(stream.device(), len),
                    Init::Zeros => stream.zeros(len),
                    Init::Slice => stream.upload(&data),
                    Init::Vec => stream.upload_vec(data),
                }?));
            }
            Op::Drop(gone) => *lock(&self.things[gone]) = Thing::Nothing,
            Op::Run { stream, ref work, times } => {
                let on = self.stream(stream);
                (0..times).try_for_each(|_| self.run(device_of(stream), &on, work))?;
            }
            Op::Write { stream, to, via } => {
                let (stream, data) = (self.stream(stream), pattern(name as u64, to.len));
                let to = &mut self.slice(to)?;
                match via {
                    Via::Slice => stream.write(to, &data)?,
                    Via::Vec => stream.write_vec(to, data)?,
                    Via::Pinned => {
                        let mut pinned = stream.device().pinned(data.len())?;
                        pinned.copy_from_slice(&data);
                        publish(stream.write_pinned(to, pinned)?.fence());
                    }
                }
            }
            Op::Read { stream, from, via } => {
                let (stream, from) = (self.stream(stream), self.slice(from)?);
                let (fence, result) = match via {
                    Via::Slice => {
                        let mut values = vec![0; from.len()];
                        let outcome = stream.read_into(&from, &mut values);
                        return self.judge(expected, outcome.map(|()| values));
                    }
                    Via::Vec => result_of(stream.download(&from)?),
                    Via::Pinned => {
                        result_of(stream.read_pinned(&from, stream.device().pinned(from.len())?)?)
                    }
                };
                publish(fence);
                keep(result);
            }
            Op::Discard { stream, from } => drop(self.stream(stream).download(&self.slice(from)?)?),
            Op::Misuse { stream, slice } => {
                let outcome =
                    self.stream(stream).copy(&mut self.slice(slice)?, &self.slice(slice)?);
                let kind = outcome.map_err(|error| error.kind());
                ensure!(kind == Err(ErrorKind::InvalidArgument), "it gave {kind:?}");
            }
            Op::Task { stream, ending, nap_micros } => {
                let run = Arc::clone(self);
                self.stream(stream).host_task(move || {
                    run.start_task(index);
                    std::thread::sleep(Duration::from_micros(nap_micros.into()));
                    run.end_task(name);
                    match ending {
                        Ending::Pass => Ok(()),
                        Ending::Fail => Err(blame(name).into()),
                        // Unlike `panic!`, this prints nothing.
                        Ending::Abrupt => std::panic::resume_unwind(Box::new(blame(name))),
                    }
                })?;
            }
            Op::Gate(ending) => publish(self.add_gate(name, ending)),
            Op::Doom(on) => publish(self.add_doom(name, on, self.stream(on))?),
            Op::Open(gate) => drop(self.open_gate(Some(gate))),
            Op::Fence { stream, timed: false } => publish(self.stream(stream).fence()),
            Op::Fence { stream, timed: true } => {
                publish(self.stream(stream).timed_fence()?.fence())
            }
            Op::Glance(stream) => drop(self.stream(stream).fence()),
            Op::Recover(stream) => {
                self.await_doom(stream)?;
                publish(self.stream(stream).recover()?)
            }
            Op::Reopen(stream) => {
                self.await_doom(stream)?;
                let old = self.stream(stream);
                publish(old.fence());
                let options = self.stage.options.clone().priority(old.priority());
                *lock(&self.stage.streams[stream]) = old.device().stream_with(options)?;
            }
            Op::All(ref members) => {
                publish(Fence::all(members.iter().map(|name| self.fence(*name))))
            }
            Op::Any(ref members) => {
                publish(Fence::any(members.iter().map(|name| self.fence(*name))))
            }
            Op::Follow { stream, fence } => self.fence(fence).wait_async(&self.stream(stream))?,
            Op::Wait { fence, by_callback } => {
                let outcome = if by_callback {
                    let (sender, receiver) = mpsc::channel();
                    self.fence(fence).on_complete(move |outcome| drop(sender.send(outcome)));
                    receiver.recv().context("the callback was dropped")?
                } else {
                    self.fence(fence).wait_sync()
                };
                self.judge(expected, outcome.map(|()| Vec::new()))?;
            }
            Op::Record { device, ref nodes } => {
                let recording = self.stage.rigs[device].device.record()?;
                let branches =
                    [(); BRANCHES].map(|()| recording.stream_with(self.stage.options.clone()));
                nodes
                    .iter()
                    .try_for_each(|(branch, work)| self.run(device, &branches[*branch], work))?;
                keep(Thing::Graph(recording.finish()?));
            }
            Op::Replay { stream, graph } => {
                publish(self.graph(graph, |g| g.launch(&self.stream(stream)))?)
            }
            Op::Prepare { stream, graph } => {
                publish(self.graph(graph, |g| g.upload(&self.stream(stream)))?)
            }
            Op::SetKey { graph, key } => self.graph(graph, |graph| {
                let kernels = self.stage.rigs.iter().map(|rig| rig.kernel(Formula::mix(key)));
                let nodes: Vec<_> = kernels.flat_map(|kernel| graph.launches_of(kernel)).collect();
                // SAFETY: any key is safe.
                unsafe { graph.set_arg(nodes[0], Formula::KEY, key) }
            })?,
            Op::Replace { graph, old, new } => {
                let (old, new) = (self.buffer(old)?, self.buffer(new)?);
                // SAFETY: the lengths are equal, and the graph does not use the new buffer yet.
                self.graph(graph, |graph| unsafe { graph.replace_buffer(&old, &new) })?;
            }
            Op::Trim(device) => self.stage.rigs[device].device.trim()?,
        }
        Ok(())
    }

    fn run(&self, device: usize, stream: &Stream, work: &Work) -> anyhow::Result<()> {
        let (to, from) = work.extents();
        let (to, from) = (&mut self.slice(to)?, &self.slice(from.unwrap_or(to))?);
        Ok(match *work {
            Work::Launch { formula, .. } => {
                self.stage.rigs[device].launch(stream, formula, to, from)
            }
            Work::Deposit { formula, .. } => {
                self.stage.rigs[device].deposit(stream, formula, to, from)
            }
            Work::Copy { .. } => stream.copy(to, from),
            // SAFETY: the call queues nothing.
            Work::Native { blames, .. } => unsafe {
                stream.native((to, from), move |_| {
                    blames.map_or(Ok(()), |name| Err(blame(name).into()))
                })
            },
            Work::Spread { key, grid: Grid { blocks, cluster }, .. } => {
                let kernel = &self.stage.spreads[device][cluster.ilog2() as usize];
                let (n, m) = (to.len() as u32, from.len() as u32);
                let config = LaunchConfig::new([blocks, 1, 1], [1; 3]);
                // SAFETY: the arguments match, and the kernel stays within `n` and `m` elements.
                unsafe { stream.launch(kernel, config, (to, n, from, m, key, blocks)) }
            }
            Work::Call { to: written, from: read, routine, key, is_batched, is_keyed, blames } => {
                let library = &self.stage.libraries[device];
                let to = if routine.overwrites() { to.overwrite() } else { to.read_write() };
                let call = move |call: &mut NativeCall<'_>| {
                    // SAFETY: these are the call's buffers, and a body's are apart and not empty.
                    unsafe { library.run(call, &routine.steps(written, read, key)) }?;
                    blames.map_or(Ok(()), |name| Err(blame(name).into()))
                };
                let all = [routine as u64, key, blames.map_or(u64::MAX, |name| name as u64)];
                // SAFETY: the closure only queues work on its stream, which does what is declared.
                unsafe {
                    match is_batched {
                        true if is_keyed => stream.native_keyed(all, (to, from), call),
                        true => stream.native_batched((to, from), call),
                        false => stream.native((to, from), call),
                    }
                }
            }
            Work::Declare { .. } => stream.declare((to, from)),
            Work::Fill { value, .. } => stream.fill(to, value),
            Work::Rows { to: row, count, strides, .. } => {
                let rows = Rows::new(count, row.len);
                stream.copy_2d(
                    to,
                    from,
                    rows.destination_stride(strides[0]).source_stride(strides[1]),
                )
            }
        }?)
    }

    fn stream(&self, index: usize) -> Stream {
        lock(&self.stage.streams[index]).clone()
    }

    fn fence(&self, name: Name) -> Fence {
        self.fences[name].get().expect("its line came first").clone()
    }

    fn buffer(&self, name: Name) -> anyhow::Result<Buffer<u64>> {
        let Thing::Buffer(buffer) = &*lock(&self.things[name]) else {
            bail!("#{name} is no buffer")
        };
        Ok(buffer.clone())
    }

    fn slice(&self, slice: Slice) -> anyhow::Result<Buffer<u64>> {
        Ok(self.buffer(slice.buffer)?.slice(slice.range())?)
    }

    fn graph<T>(
        &self,
        name: Name,
        call: impl FnOnce(&mut Graph) -> streamfence::Result<T>,
    ) -> anyhow::Result<T> {
        let Thing::Graph(graph) = &mut *lock(&self.things[name]) else {
            bail!("#{name} is no graph")
        };
        Ok(call(graph)?)
    }
}

fn result_of<T: AsRef<[u64]> + Send + 'static>(pending: Pending<T>) -> (Fence, Thing) {
    (pending.fence(), Thing::Result(Box::new(|| Ok(pending.wait_sync()?.as_ref().to_vec()))))
}

/// The message of a failure that starts at this line.
pub fn blame(name: Name) -> String {
    format!("line #{name} fails.")
}
