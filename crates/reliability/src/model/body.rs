//! The commands that a long program repeats.
//!
//! Most of what they write is soon overwritten. So a body *folds* a buffer into a sum of its own
//! before it overwrites it, and the sums keep a mistake in any repeat until they are read.

use fastrand::Rng;

use super::program::*;
use crate::rig::Formula;

/// Stand for the buffer of the latest `Alloc`, and for the graph.
pub const TEMPORARY: Name = Name::MAX;
pub const GRAPH: Name = Name::MAX - 1;
/// Stands for the buffer that holds the sums.
pub const SUMS: Name = Name::MAX - 2;

/// What a body works on. Every buffer has `len` elements.
#[derive(Clone, Copy)]
pub struct Place {
    pub stream: usize,
    pub len: usize,
    pub buffers: [Name; 3],
    /// It is read once in each repeat, and never written.
    pub input: Name,
}

impl Place {
    pub fn whole(&self, buffer: Name) -> Slice {
        Slice { buffer, start: 0, len: self.len }
    }
}

pub struct Body {
    pub ops: Vec<Op>,
    /// The nodes of the graph, which use the first two buffers.
    pub nodes: Vec<(usize, Work)>,
}

struct Writer<'a> {
    random: &'a mut Rng,
    place: Place,
    ops: Vec<Op>,
    sums: usize,
    /// The buffers that were written since they were last folded.
    unseen: Vec<Name>,
    /// Out of 100.
    transfers: u32,
    calls: u32,
}

impl Body {
    /// Of about `length` commands. Each body has its own appetite for transfers and for calls, and only
    /// some have what is bound to end a batch.
    pub fn new(random: &mut Rng, place: Place, length: usize) -> Self {
        let (transfers, calls) = ([10, 30, 50][random.usize(..3)], [0, 10, 30][random.usize(..3)]);
        let (has_breaks, input_at) = (random.bool(), random.usize(..length - 2));
        let mut writer = Writer {
            random,
            place,
            ops: Vec::new(),
            sums: 0,
            unseen: Vec::new(),
            transfers,
            calls,
        };
        while writer.ops.len() < input_at {
            writer.write_something(has_breaks);
        }
        writer.fold(place.input);
        while writer.ops.len() + writer.unseen.len() < length {
            writer.write_something(has_breaks);
        }
        while let Some(buffer) = writer.unseen.pop() {
            writer.fold(buffer);
        }
        Self { nodes: writer.nodes(), ops: writer.ops }
    }

    /// The elements of the sums that the commands before this one fold into.
    pub fn sums_before(&self, index: usize) -> usize {
        let ends = self.ops[..index].iter().filter_map(|op| match op {
            Op::Run { work: Work::Launch { to, .. }, .. } if to.buffer == SUMS => {
                Some(to.range().end)
            }
            _ => None,
        });
        ends.max().unwrap_or(0)
    }
}

impl Writer<'_> {
    fn run(&mut self, work: Work) {
        self.ops.push(Op::Run { stream: self.place.stream, work, times: 1 });
    }

    fn fold(&mut self, buffer: Name) {
        let to = Slice { start: self.sums * self.place.len, ..self.place.whole(SUMS) };
        self.sums += 1;
        self.unseen.retain(|unseen| *unseen != buffer);
        self.run(Work::Launch { to, from: self.place.whole(buffer), formula: Formula::mix(0) });
    }

    /// Mostly with a fold first. Without, two writes of the same bytes can be neighbours.
    fn will_write(&mut self, buffer: Name, overwrites: bool) {
        if overwrites && self.unseen.contains(&buffer) && self.random.u32(..8) > 0 {
            self.fold(buffer);
        }
        if !self.unseen.contains(&buffer) {
            self.unseen.push(buffer);
        }
    }

    /// Slices of one length, in two of the first `among` buffers.
    fn pair(&mut self, among: usize) -> (Slice, Slice) {
        let Place { len: whole, buffers, .. } = self.place;
        let len = if self.random.bool() { whole } else { self.random.usize(1..=whole) };
        let to = self.random.usize(..among);
        let [to, from] = [to, (to + self.random.usize(1..among)) % among].map(|index| Slice {
            buffer: buffers[index],
            start: self.random.usize(..=whole - len),
            len,
        });
        (to, from)
    }

    fn write_something(&mut self, has_breaks: bool) {
        let (stream, (to, from)) = (self.place.stream, self.pair(3));
        let work = match self.random.u32(..100) {
            0..2 if has_breaks => self.call(to, from, false),
            2..5 if has_breaks => {
                self.place.buffers.into_iter().for_each(|buffer| self.will_write(buffer, true));
                return self.ops.push(Op::Replay { stream, graph: GRAPH });
            }
            5 if has_breaks => return self.ops.push(Op::Read { stream, from, via: Via::Vec }),
            chance if chance >= 100 - self.calls => self.call(to, from, true),
            chance if chance >= 100 - self.calls - self.transfers => match self.random.u32(..10) {
                0..2 => {
                    self.will_write(to.buffer, true);
                    let via = if self.random.u32(..4) == 0 { Via::Vec } else { Via::Slice };
                    return self.ops.push(Op::Write { stream, to, via });
                }
                2..5 => return self.use_temporary(to),
                5 => Work::Declare { to, from },
                _ => self.transfer(to, from),
            },
            _ => self.launch(to, from),
        };
        let keeps = matches!(work, Work::Spread { .. } | Work::Declare { .. })
            || matches!(work, Work::Launch { formula, .. } if formula.mixes);
        self.will_write(to.buffer, !keeps);
        self.run(work);
    }

    /// The launch leaves zeros dirty for whoever gets their memory next.
    fn use_temporary(&mut self, to: Slice) {
        let init = [Init::Zeros, Init::Slice, Init::Slice, Init::Vec][self.random.usize(..4)];
        let (own, formula) = (Slice { buffer: TEMPORARY, start: 0, ..to }, Formula::mix(0));
        self.ops.push(Op::Alloc { stream: self.place.stream, len: to.len, init });
        if matches!(init, Init::Zeros) {
            self.run(Work::Launch { to: own, from: to, formula });
        }
        self.will_write(to.buffer, false);
        self.run(Work::Launch { to, from: own, formula });
        self.ops.push(Op::Drop(TEMPORARY));
    }

    fn launch(&mut self, to: Slice, from: Slice) -> Work {
        match self.random.u32(..10) {
            0..4 => Work::Spread { to, from, key: 0, grid: grid(self.random) },
            kind => {
                Work::Launch { to, from, formula: Formula { mixes: kind > 4, ..Formula::mix(0) } }
            }
        }
    }

    fn transfer(&mut self, to: Slice, from: Slice) -> Work {
        match self.random.u32(..3) {
            0 => Work::Copy { to, from },
            1 => Work::Fill { to, value: REPEATS[self.random.usize(..REPEATS.len())] },
            _ => {
                let count = self.random.usize(1..=to.len.min(6));
                let room = to.len / count;
                let len = self.random.usize(1..=room);
                let strides = [(); 2].map(|()| self.random.usize(len..=room));
                Work::Rows { to: Slice { len, ..to }, from: Slice { len, ..from }, count, strides }
            }
        }
    }

    fn call(&mut self, to: Slice, from: Slice, is_batched: bool) -> Work {
        let routine = match self.random.u32(..10) {
            0 => Routine::Nothing,
            1 => Routine::Copy,
            2..4 => Routine::FillAndMix,
            _ => Routine::Mix,
        };
        Work::Call { to, from, routine, key: 0, is_batched, is_keyed: false, blames: None }
    }

    /// There is a batched call among them.
    fn nodes(&mut self) -> Vec<(usize, Work)> {
        let (count, plain) = (self.random.usize(1..9), [0, 2][self.random.usize(..2)]);
        let batched_at = self.random.usize(..count);
        let node = |index| {
            let (to, from) = self.pair(2);
            let mut work = match self.random.u32(..10) {
                kind if index == batched_at || kind >= 8 => self.call(to, from, true),
                kind if kind < plain => self.call(to, from, false),
                2 => self.transfer(to, from),
                _ => self.launch(to, from),
            };
            vary(&mut work, self.random);
            (self.random.usize(..BRANCHES), work)
        };
        (0..count).map(node).collect()
    }
}

/// Multiples of these repeat every 1, 2, 4 and 8 bytes.
const REPEATS: [u64; 4] = [u64::MAX / 0xff, u64::MAX / 0xffff, u64::MAX / 0xffff_ffff, 1];

/// Without clusters, the blocks are an odd number, so that rounding to clusters would lose one.
pub fn grid(random: &mut Rng) -> Grid {
    match CLUSTERS[random.usize(..CLUSTERS.len())] {
        1 => Grid { blocks: 2 * random.u32(..4) + 1, cluster: 1 },
        cluster => Grid { blocks: cluster * random.u32(1..3), cluster },
    }
}

/// Gives the work new arguments, and keeps its shape.
pub fn vary(work: &mut Work, random: &mut Rng) {
    match work {
        Work::Launch { formula: Formula { key, .. }, .. }
        | Work::Spread { key, .. }
        | Work::Call { key, .. } => *key = random.u64(..1000),
        Work::Fill { value, .. } => {
            let repeat = REPEATS.into_iter().find(|repeat| *value % repeat == 0).unwrap_or(1);
            *value = random.u64(1..0xff) * repeat;
        }
        _ => {}
    }
}
