//! Recording: streams whose work goes into a list, and not to the device.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::Graph;
use super::entry::{Action, Entry, Held, Operand};
use crate::backend::Pattern;
use crate::handles::buffer::Access;
use crate::handles::stream::Recorder;
use crate::memory::{Mode, Region};
use crate::server::Closure;
use crate::server::Lane;
use crate::util::error::Site;
use crate::util::process::Origin;
use crate::util::sync::Mutex;
use crate::{Args, Device, Error, Fence, Kernel, LaunchConfig, Result, Stream, StreamOptions};

/// A [`Graph`] in the making, from [`Device::record`].
///
/// Its streams record launches, copies, fills and native calls and run nothing, so code written for
/// a [`Stream`] can be recorded as it is. Work on other streams neither joins nor disturbs it.
pub struct Recording {
    tape: Arc<Tape>,
    device: Device,
}

struct Tape {
    /// Empty once the recording is over.
    state: Mutex<Option<State>>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    tails: Vec<Tail>,
    /// The entries that each fence stands behind, by the fence's identity, which holding it keeps.
    fences: HashMap<usize, (Fence, Vec<usize>)>,
}

/// The end of a branch.
#[derive(Default)]
struct Tail {
    /// The entries that its next one follows, perhaps with repeats.
    entries: Vec<usize>,
    /// Whether there is a fence behind them, which nothing may pass.
    is_fenced: bool,
}

impl Tape {
    fn with<T>(&self, change: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.origin.check()?;
        change(self.state.lock().as_mut().ok_or_else(over)?)
    }

    fn end(&self) -> Result<State> {
        self.origin.check()?;
        self.state.lock().take().ok_or_else(over)
    }
}

fn over() -> Error {
    Error::invalid("this stream belongs to a recording that is over")
}

fn runs_nothing() -> Error {
    Error::invalid(
        "a recording only lists launches, copies, fills and native calls, and runs nothing that could \
         be waited for; use an ordinary stream, or finish the recording and launch its graph",
    )
}

impl Device {
    /// Starts recording a [`Graph`].
    ///
    /// ```
    /// # let device = streamfence::open("auto")?;
    /// # let stream = device.stream()?;
    /// let (mut from, mut to) = (stream.alloc::<u32>(1)?, stream.alloc(1)?);
    /// let recording = device.record()?;
    /// recording.stream().copy(&mut to, &from)?;
    /// let graph = recording.finish()?;
    /// for value in [1, 2] {
    ///     stream.fill(&mut from, value)?;
    ///     graph.launch(&stream)?;
    ///     assert_eq!(stream.download(&to)?.wait_sync()?, [value]);
    /// }
    /// # Ok::<(), streamfence::BoxError>(())
    /// ```
    pub fn record(&self) -> Result<Recording> {
        self.health()?;
        let tape = Tape { state: Mutex::new(Some(State::default())), origin: Origin::here() };
        Ok(Recording { tape: Arc::new(tape), device: self.clone() })
    }
}

impl Recording {
    /// A new branch. Branches may run side by side, except where their buffers order them, or
    /// [`Fence::wait_async`] with one branch's fence on another.
    ///
    /// It can allocate too. Whatever else needs the device, such as an upload or a wait for one of
    /// its fences, is an [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
    pub fn stream(&self) -> Stream {
        self.stream_with(StreamOptions::default())
    }

    /// A new branch with options. Only [`reorder`](StreamOptions::reorder()) matters to one.
    pub fn stream_with(&self, options: StreamOptions) -> Stream {
        let index = self.tape.with(|state| {
            state.tails.push(Tail::default());
            Ok(state.tails.len() - 1)
        });
        // That fails only where every later use of the branch does too.
        let (tape, index) = (Arc::clone(&self.tape), index.unwrap_or_default());
        let branch = Branch { tape, index, reorders: options.reorder };
        Stream::new(
            &self.device,
            Lane::refusing(self.device.server(), runs_nothing()),
            Some(Box::new(branch)),
        )
    }

    /// Ends the recording.
    pub fn finish(self) -> Result<Graph> {
        Ok(Graph::new(&self.device, self.tape.end()?.entries))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.tape.origin.is_here() {
            let state = self.tape.state.lock().take();
            drop(state);
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording(on {})", self.device.info().spec())
    }
}

/// One stream of a recording.
struct Branch {
    tape: Arc<Tape>,
    index: usize,
    reorders: bool,
}

impl Branch {
    fn add(&self, actions: impl IntoIterator<Item = Action>, site: &Site) -> Result<()> {
        self.tape.with(|state| {
            for action in actions {
                let next = Tail { entries: vec![state.entries.len()], is_fenced: false };
                let Tail { entries: after, is_fenced } =
                    std::mem::replace(&mut state.tails[self.index], next);
                let may_pass = self.reorders && !is_fenced;
                state.entries.push(Entry::new(action, site.clone(), self.index, after, may_pass));
            }
            Ok(())
        })
    }
}

impl Recorder for Branch {
    fn launch(
        &self,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &Args<'_>,
        site: &Site,
    ) -> Result<()> {
        self.add(
            [Action::Launch { kernel: kernel.clone(), config, operands: Operand::list(args) }],
            site,
        )
    }

    fn copy(&self, [to, from]: [Access<'_>; 2], site: &Site) -> Result<()> {
        self.add([Action::Copy { to: Held::new(to), from: Held::new(from) }], site)
    }

    fn native(
        &self,
        closure: Arc<Closure>,
        is_batched: bool,
        buffers: &[Access<'_>],
        site: &Site,
    ) -> Result<()> {
        let buffers = buffers.iter().copied().map(Held::new).collect();
        self.add([Action::Native { closure, is_batched, buffers }], site)
    }

    /// Without a pattern, the first element is written in pieces and then copied along.
    fn fill(
        &self,
        to: Access<'_>,
        pattern: Option<Pattern>,
        element: &[u8],
        site: &Site,
    ) -> Result<()> {
        let part = |offset, bytes, mode| {
            let region = Region { address: to.region.at(offset), bytes, ..to.region };
            Held::new(Access { region, mode, ..to })
        };
        if let Some(pattern) = pattern {
            return self.add([Action::Fill { to: Held::new(to), pattern }], site);
        }
        let width = 1 << element.len().trailing_zeros().min(2);
        let pieces = element.chunks(width).enumerate().map(|(index, piece)| Action::Fill {
            to: part(index * width, width, Mode::Overwrite),
            pattern: Pattern::of(piece),
        });
        let doublings = std::iter::successors(Some(element.len()), |filled| filled.checked_mul(2));
        let copies = doublings.take_while(|filled| *filled < to.region.bytes).map(|filled| {
            let bytes = filled.min(to.region.bytes - filled);
            Action::Copy {
                to: part(filled, bytes, Mode::Overwrite),
                from: part(0, bytes, Mode::Read),
            }
        });
        self.add(pieces.chain(copies), site)
    }

    /// A fence that other branches can wait for. To everyone else it has failed.
    fn fence(&self) -> Fence {
        let fence = Fence::resolved(Err(runs_nothing()));
        let noted = self.tape.with(|state| {
            let Tail { entries, is_fenced } = &mut state.tails[self.index];
            *is_fenced = true;
            // Otherwise, branches that keep waiting for each other would double their lists each time.
            entries.sort_unstable();
            entries.dedup();
            Ok(state.fences.insert(fence.identity(), (fence.clone(), entries.clone())))
        });
        noted.map_or_else(|error| Fence::resolved(Err(error)), |_| fence)
    }

    fn wait(&self, fence: &Fence) -> Result<()> {
        self.tape.with(|state| {
            let (_, entries) = state.fences.get(&fence.identity()).ok_or_else(|| {
                Error::invalid(
                    "a recording can wait only for fences of its own streams; make the stream that \
                     launches the graph wait for this one",
                )
            })?;
            state.tails[self.index].entries.extend(entries);
            Ok(())
        })
    }
}
