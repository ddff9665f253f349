//! Makes a long program from a seed: one or two loops, each on a thread and a stream of its own.
//!
//! The server batches, and above all captures, what it has seen before. So a loop repeats one `body`
//! dozens of times, and only the arguments change. Failures come once the repeats are established.

use fastrand::Rng;

use super::body::{Body, GRAPH, Place, SUMS, TEMPORARY, grid, vary};
use super::program::*;

/// The stream that spoils the loops' inputs.
const ASIDE: usize = STREAMS_PER_DEVICE - 1;
/// No repeat fails before this one.
const ESTABLISHED: usize = 5;

struct Author {
    random: Rng,
    lines: Vec<Line>,
}

/// How a repeat ends.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Nothing,
    Download,
    AwaitedDownload,
    AwaitedFence,
    BlockingRead,
}

struct Loop {
    place: Place,
    body: Body,
    sums: Slice,
    graph: Name,
    /// The graph's second buffer, and the one that it does not use.
    swap: [Name; 2],
    end: End,
    /// The repeats that pile up behind each gate, if there are gates.
    backlog: Option<usize>,
    gate: Option<Name>,
    /// Whether the buffers change roles from one repeat to the next.
    rotates: bool,
    /// Whether its calls have keys, which then seldom change.
    has_keys: bool,
    /// Out of 100: the repeats that fail, and those that differ a little from the others.
    failures: u32,
    oddities: u32,
}

pub fn program(seed: u64) -> Program {
    let mut author = Author { random: Rng::with_seed(seed), lines: Vec::new() };
    let setup = match author.random.u32(..20) {
        0..5 => Setup::Plain,
        5..9 => Setup::Reordered,
        9..12 => Setup::Overlapped,
        12..14 => Setup::Crowded,
        14..18 => Setup::Sleepy,
        18 => Setup::Traced,
        _ => Setup::Cramped,
    };
    let (lengths, repeats) = match author.random.u32(..10) {
        0..5 => (5..20, 24..60),
        5..9 => (20..80, 24..40),
        _ => (80..300, 24..28),
    };
    let (count, repeats) = (if author.chance(25) { 2 } else { 1 }, author.random.usize(repeats));
    let begin = |stream| {
        let length = author.random.usize(lengths.clone());
        Loop::new(&mut author, stream, length)
    };
    let mut loops: Vec<_> = (0..count).map(begin).collect();
    for repeat in 0..repeats {
        loops.iter_mut().for_each(|each| each.repeat(&mut author, repeat));
    }
    Program { setup, lines: author.lines }
}

impl Author {
    fn chance(&mut self, percent: u32) -> bool {
        self.random.u32(..100) < percent
    }

    /// Each loop's thread has the number of its stream.
    fn add(&mut self, thread: usize, op: Op) -> Name {
        let name = self.lines.len();
        self.lines.push(Line { name, thread, op });
        name
    }
}

impl Loop {
    fn new(author: &mut Author, stream: usize, length: usize) -> Self {
        // The longest is past what a kernel's arguments can carry.
        let len = [8, 24, 24, 40, if length < 12 { 520 } else { 8 }][author.random.usize(..5)];
        let [a, b, c, input] =
            [(); 4].map(|()| author.add(stream, Op::Alloc { stream, len, init: Init::Slice }));
        let place = Place { stream, len, buffers: [a, b, c], input };
        let body = Body::new(&mut author.random, place, length);
        let len = body.sums_before(body.ops.len());
        let sums = author.add(stream, Op::Alloc { stream, len, init: Init::Zeros });
        let graph = author.add(stream, Op::Record { device: 0, nodes: body.nodes.clone() });

        use End::*;
        let ends = [Nothing, Nothing, Download, AwaitedDownload, AwaitedFence, BlockingRead];
        let end = ends[author.random.usize(..ends.len())];
        let most = if matches!(end, Nothing | Download) { 12 } else { 1 };
        Self {
            sums: Slice { buffer: sums, start: 0, len },
            swap: [b, c],
            backlog: author.chance(70).then(|| author.random.usize(1..=most)),
            gate: None,
            rotates: author.chance(40),
            has_keys: author.chance(40),
            failures: [0, 8, 20][author.random.usize(..3)],
            oddities: [0, 10, 30][author.random.usize(..3)],
            place,
            body,
            graph,
            end,
        }
    }

    fn add(&self, author: &mut Author, op: Op) -> Name {
        author.add(self.place.stream, op)
    }

    fn repeat(&mut self, author: &mut Author, repeat: usize) {
        let stream = self.place.stream;
        let fails = repeat >= ESTABLISHED && author.chance(self.failures);
        if fails {
            // The failure will mark some of them, and with that hide the earlier repeats.
            self.add(author, Op::Read { stream, from: self.sums, via: Via::Vec });
        }
        if self.backlog.is_some() && self.gate.is_none() {
            let gate = self.add(author, Op::Gate(Ending::Pass));
            self.add(author, Op::Follow { stream, fence: gate });
            self.gate = Some(gate);
        }
        let mut ops = self.body.ops.clone();
        if author.chance(self.oddities) {
            self.change_something(author, &mut ops);
        }
        let culprit = fails.then(|| self.plant_failure(author, &mut ops, repeat));
        self.write(author, ops, if self.rotates { repeat } else { 0 });

        let from = Slice { len: self.place.len.min(8), ..self.sums };
        let fence = match self.end {
            End::Download | End::AwaitedDownload => Some(Op::Read { stream, from, via: Via::Vec }),
            End::AwaitedFence => Some(Op::Fence { stream, timed: false }),
            _ => None,
        };
        let fence = fence.map(|op| self.add(author, op));
        if let Some(gate) =
            self.gate.take_if(|_| (repeat + 1).is_multiple_of(self.backlog.unwrap_or(1)))
        {
            self.add(author, Op::Open(gate));
        }
        if self.end == End::BlockingRead {
            self.add(author, Op::Read { stream, from, via: Via::Slice });
        } else if let Some(fence) = fence.filter(|_| self.end != End::Download) {
            self.add(author, Op::Wait { fence, by_callback: false });
        }
        if let Some(culprit) = culprit {
            self.recover(author, culprit);
        }
    }

    /// Adds the commands, with new arguments and with the buffers' real names.
    fn write(&self, author: &mut Author, ops: Vec<Op>, turn: usize) {
        let (buffers, mut temporary) = (self.place.buffers, 0);
        for mut op in ops {
            let rename = |slice: &mut Slice| {
                let role = buffers.iter().position(|buffer| *buffer == slice.buffer);
                slice.buffer = match slice.buffer {
                    TEMPORARY => temporary,
                    SUMS => self.sums.buffer,
                    other => role.map_or(other, |role| buffers[(role + turn) % buffers.len()]),
                };
            };
            match &mut op {
                Op::Run { work, .. } => {
                    vary(work, &mut author.random);
                    if let (Work::Call { key, is_keyed, .. }, true) = (&mut *work, self.has_keys) {
                        (*key, *is_keyed) = (author.chance(2).into(), true);
                    }
                    work.slices_mut().for_each(rename);
                }
                Op::Write { to: slice, .. } | Op::Read { from: slice, .. } => rename(slice),
                Op::Replay { graph: graph @ GRAPH, .. } => *graph = self.graph,
                Op::Drop(gone) => *gone = temporary,
                Op::Alloc { .. } => temporary = author.lines.len(),
                _ => {}
            }
            self.add(author, op);
        }
    }

    /// What a batch that is used again must not take for the same as before.
    fn change_something(&mut self, author: &mut Author, ops: &mut [Op]) {
        let (graph, [old, new], at) = (self.graph, self.swap, author.random.usize(..ops.len()));
        match (author.random.u32(..7), &mut ops[at]) {
            (0, Op::Run { times, .. }) => *times = [0, 2][author.random.usize(..2)],
            (1, Op::Run { stream, .. }) => *stream = ASIDE,
            (2, _) => {
                self.add(author, Op::SetKey { graph, key: at as u64 });
                self.add(author, Op::Replace { graph, old, new });
                self.swap.reverse();
            }
            (kind, _) => ops[at..].iter_mut().for_each(|op| match op {
                Op::Run { work: Work::Call { routine, .. }, .. } if kind == 3 => {
                    *routine =
                        if *routine == Routine::Mix { Routine::FillAndMix } else { Routine::Mix };
                }
                Op::Run { work: Work::Spread { grid: own, .. }, .. } => {
                    *own = grid(&mut author.random)
                }
                _ => {}
            }),
        }
    }

    /// Makes one of the commands fail, and gives its index: a batched call errs, by itself or in a
    /// graph, or the input is marked when it is read. The error names the repeat, as if it were a line.
    fn plant_failure(&self, author: &mut Author, ops: &mut [Op], repeat: usize) -> usize {
        let input = self.place.whole(self.place.input);
        let can_fail = |op: &Op| match op {
            Op::Run { work, .. } => {
                matches!(work, Work::Call { is_batched: true, .. })
                    || work.buffers().any(|buffer| buffer == input.buffer)
            }
            op => matches!(op, Op::Replay { .. }),
        };
        let candidates: Vec<_> = (0..ops.len()).filter(|at| can_fail(&ops[*at])).collect();
        let at = author.random.choice(candidates).expect("the input is read");
        match &mut ops[at] {
            Op::Run { work: Work::Call { blames, .. }, .. } => *blames = Some(repeat),
            Op::Replay { graph, .. } => {
                let mut nodes = self.body.nodes.clone();
                for (_, work) in &mut nodes {
                    if let Work::Call { is_batched: true, blames, .. } = work {
                        *blames = Some(repeat);
                    }
                }
                *graph = self.add(author, Op::Record { device: 0, nodes });
            }
            _ => {
                let from = Slice { len: 0, ..input };
                let work = Work::Native { to: input, from, blames: Some(repeat) };
                self.add(author, Op::Run { stream: ASIDE, work, times: 1 });
                self.add(author, Op::Recover(ASIDE));
            }
        }
        at
    }

    /// The sums before the culprit must have had this repeat exactly once, and those behind it must be
    /// marked. Then everything is written anew.
    fn recover(&self, author: &mut Author, culprit: usize) {
        let (stream, clean) = (self.place.stream, self.body.sums_before(culprit));
        let before = Slice { len: clean, ..self.sums };
        let behind = Slice { start: clean, len: (self.sums.len - clean).min(1), ..self.sums };
        let buffers = self.place.buffers.map(|buffer| self.place.whole(buffer));
        for from in [before, behind].into_iter().chain(buffers) {
            self.add(author, Op::Recover(stream));
            self.add(author, Op::Read { stream, from, via: Via::Vec });
        }
        self.add(author, Op::Recover(stream));
        self.add(author, Op::Recover(ASIDE));
        for to in [self.sums, self.place.whole(self.place.input)].into_iter().chain(buffers) {
            self.add(author, Op::Write { stream, to, via: Via::Slice });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::interpret::{Step, interpret};
    use super::*;

    fn values(steps: &[Step]) -> Vec<Option<u64>> {
        steps.iter().flat_map(|step| step.expected.values.clone()).collect()
    }

    #[test]
    fn most_launches_that_are_lost_in_any_repeat_change_what_is_read() {
        let (mut tried, mut noticed) = (0, 0);
        let is_small = |program: &Program| program.lines.len() < 600;
        for program in (0..).map(program).filter(is_small).take(8) {
            let right = values(&interpret(&program));
            let is_launch = |line: &&Line| {
                matches!(line.op, Op::Run { work: Work::Launch { .. } | Work::Spread { .. }, .. })
            };
            for lost in program.lines.iter().filter(is_launch).step_by(29) {
                let mut wrong = program.clone();
                wrong.lines.remove(lost.name);
                tried += 1;
                noticed += usize::from(values(&interpret(&wrong)) != right);
            }
        }
        assert!(noticed * 10 >= tried * 8 && tried > 30, "{noticed} of {tried}");
    }
}
