//! The language of the random programs.
//!
//! Whatever a line makes has that line's name. A line that names something missing is left out, so
//! any part of a program is a program too, which is what shrinking needs.

use std::fmt;
use std::ops::Range;

use crate::rig::Formula;

pub const DEVICES: usize = 2;
pub const STREAMS_PER_DEVICE: usize = 3;
pub const STREAMS: usize = DEVICES * STREAMS_PER_DEVICE;
pub const THREADS: usize = 3;
pub const BRANCHES: usize = 3;
/// The cluster sizes that there is a kernel for. Before CUDA's sm_90, and elsewhere, they are plain kernels.
pub const CLUSTERS: [u32; 3] = [1, 2, 4];
/// Of a longer program, only the start is shown.
const MOST_SHOWN: usize = 300;

pub type Name = usize;

/// A set of names. Names too high for it are left out, so no failure may have one.
pub type Names = u128;

pub fn only(name: Name) -> Names {
    1u128.checked_shl(name as u32).unwrap_or(0)
}

pub fn each(names: Names) -> impl Iterator<Item = Name> {
    (0..Names::BITS as usize).filter(move |name| names >> name & 1 == 1)
}

pub fn device_of(stream: usize) -> usize {
    stream / STREAMS_PER_DEVICE
}

#[derive(Clone)]
pub struct Program {
    pub setup: Setup,
    pub lines: Vec<Line>,
}

/// How the devices are configured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    Plain,
    /// Queues so short that submitters block, and most uploads go in chunks.
    Cramped,
    /// One server thread, which never spins.
    Sleepy,
    /// So many streams that waits stay on the host, and an urgent one among them.
    Crowded,
    /// Every stream and branch reorders.
    Reordered,
    /// With overlap, which is simulated where the back end has none.
    Overlapped,
    Traced,
    Debug,
}

#[derive(Clone, Debug)]
pub struct Line {
    pub name: Name,
    pub thread: usize,
    pub op: Op,
}

#[derive(Clone, Debug)]
pub enum Op {
    Alloc {
        stream: usize,
        len: usize,
        init: Init,
    },
    /// Of a buffer or a graph.
    Drop(Name),
    Run {
        stream: usize,
        work: Work,
        times: usize,
    },
    Write {
        stream: usize,
        to: Slice,
        via: Via,
    },
    Read {
        stream: usize,
        from: Slice,
        via: Via,
    },
    /// A download whose result is dropped.
    Discard {
        stream: usize,
        from: Slice,
    },
    /// A copy onto itself, which the call refuses.
    Misuse {
        stream: usize,
        slice: Slice,
    },
    Task {
        stream: usize,
        ending: Ending,
        nap_micros: u32,
    },
    /// A manual fence. It resolves at its `Open`, or when nothing else moves.
    Gate(Ending),
    /// Holds the stream at a gate that never opens, with a recovery behind that. Where a gate would
    /// open, the stream is cancelled, once its earlier work is done. It makes the cancellation's fence.
    Doom(usize),
    Open(Name),
    Fence {
        stream: usize,
        timed: bool,
    },
    /// A fence that is dropped at once.
    Glance(usize),
    Recover(usize),
    /// Takes a fence, drops the stream, and makes another.
    Reopen(usize),
    All(Vec<Name>),
    Any(Vec<Name>),
    Follow {
        stream: usize,
        fence: Name,
    },
    Wait {
        fence: Name,
        by_callback: bool,
    },
    /// Each piece of work is on a branch.
    Record {
        device: usize,
        nodes: Vec<(usize, Work)>,
    },
    Replay {
        stream: usize,
        graph: Name,
    },
    Prepare {
        stream: usize,
        graph: Name,
    },
    /// Changes the first launch that mixes.
    SetKey {
        graph: Name,
        key: u64,
    },
    Replace {
        graph: Name,
        old: Name,
        new: Name,
    },
    Trim(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Init {
    Nothing,
    WhenFree,
    /// Another server's memory.
    Adopted,
    Zeros,
    Slice,
    Vec,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Slice,
    Vec,
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Pass,
    Fail,
    /// A task panics, and a signal is dropped.
    Abrupt,
}

/// What a stream can run. A graph can record all but `Declare`.
#[derive(Clone, Debug)]
pub enum Work {
    Launch {
        to: Slice,
        from: Slice,
        formula: Formula,
    },
    /// A launch that adds to an unordered buffer. Its formula does not mix.
    Deposit {
        to: Slice,
        from: Slice,
        formula: Formula,
    },
    Copy {
        to: Slice,
        from: Slice,
    },
    Fill {
        to: Slice,
        value: u64,
    },
    /// A native call that leaves the bytes alone. If it fails, it names this line.
    Native {
        to: Slice,
        from: Slice,
        blames: Option<Name>,
    },
    /// A launch that mixes, in several blocks.
    Spread {
        to: Slice,
        from: Slice,
        key: u64,
        grid: Grid,
    },
    /// A native call of the `library`. If it fails, it does so after it has queued its work.
    Call {
        to: Slice,
        from: Slice,
        routine: Routine,
        key: u64,
        is_batched: bool,
        /// Only a batched call can be.
        is_keyed: bool,
        blames: Option<Name>,
    },
    Declare {
        to: Slice,
        from: Slice,
    },
    /// Each slice is the first of its side's rows.
    Rows {
        to: Slice,
        from: Slice,
        count: usize,
        strides: [usize; 2],
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: u32,
    /// One of `CLUSTERS`, which divides the blocks.
    pub cluster: u32,
}

/// What a call of the library queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine {
    Nothing,
    Mix,
    Copy,
    FillAndMix,
}

impl Routine {
    pub fn steps(self, to: Slice, from: Slice, key: u64) -> Vec<Work> {
        let mix = Work::Launch { to, from, formula: Formula::mix(key) };
        match self {
            Self::Nothing => Vec::new(),
            Self::Mix => vec![mix],
            Self::Copy => vec![Work::Copy { to, from }],
            Self::FillAndMix => vec![Work::Fill { to, value: key << 32 | key }, mix],
        }
    }

    pub fn overwrites(self) -> bool {
        matches!(self, Self::Copy | Self::FillAndMix)
    }
}

impl Work {
    /// All that is written and read, with any gaps.
    pub fn extents(&self) -> (Slice, Option<Slice>) {
        match *self {
            Self::Launch { to, from, .. }
            | Self::Deposit { to, from, .. }
            | Self::Copy { to, from }
            | Self::Native { to, from, .. }
            | Self::Spread { to, from, .. }
            | Self::Call { to, from, .. }
            | Self::Declare { to, from } => (to, Some(from)),
            Self::Fill { to, .. } => (to, None),
            Self::Rows { to, from, count, strides } => {
                let extent =
                    |row: Slice, stride| Slice { len: (count - 1) * stride + row.len, ..row };
                (extent(to, strides[0]), Some(extent(from, strides[1])))
            }
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = Name> + use<> {
        let (to, from) = self.extents();
        [Some(to), from].into_iter().flatten().map(|slice| slice.buffer)
    }

    pub fn slices_mut(&mut self) -> impl Iterator<Item = &mut Slice> {
        let (to, from) = match self {
            Self::Launch { to, from, .. }
            | Self::Deposit { to, from, .. }
            | Self::Copy { to, from }
            | Self::Native { to, from, .. }
            | Self::Spread { to, from, .. }
            | Self::Call { to, from, .. }
            | Self::Declare { to, from }
            | Self::Rows { to, from, .. } => (to, Some(from)),
            Self::Fill { to, .. } => (to, None),
        };
        [Some(to), from].into_iter().flatten()
    }

    pub fn rename(&mut self, old: Name, new: Name) {
        for slice in self.slices_mut().filter(|slice| slice.buffer == old) {
            slice.buffer = new;
        }
    }
}

#[derive(Clone, Copy)]
pub struct Slice {
    pub buffer: Name,
    pub start: usize,
    pub len: usize,
}

impl Slice {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    pub fn row(self, index: usize, stride: usize) -> Self {
        Self { start: self.start + index * stride, ..self }
    }
}

impl fmt::Debug for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}[{:?}]", self.buffer, self.range())
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} on thread {}: {:?}", self.name, self.thread, self.op)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} lines, with the setup {:?}", self.lines.len(), self.setup)?;
        self.lines.iter().take(MOST_SHOWN).try_for_each(|line| write!(f, "\n  {line}"))?;
        if self.lines.len() > MOST_SHOWN { f.write_str("\n  and so on") } else { Ok(()) }
    }
}
