//! One thread's share of a soak: rounds of mixed work, mirrored on the host and checked.

use std::sync::mpsc;

use anyhow::{Context, ensure};
use fastrand::Rng;
use streamfence::{Buffer, ErrorKind, Fence, Graph, Rows, Stream};

use super::Shared;
use crate::rig::{Formula, PATIENCE, pattern};

const LEN: usize = 8;
/// Operations between two checks.
const ROUND: u64 = 400;

pub struct Worker<'a> {
    shared: &'a Shared,
    random: Rng,
    stream: Stream,
    state: Buffer<u64>,
    nothing: Buffer<u64>,
    /// What `state` holds once the work so far is done.
    mirror: Vec<u64>,
    graph: Graph,
    /// What it has added to the shared counters.
    pub added: u64,
    pub operations: u64,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared, mut random: Rng) -> anyhow::Result<Self> {
        let stream = shared.rig.device.stream()?;
        let mirror = pattern(random.u64(..1000), LEN);
        let (state, nothing) = (stream.upload(&mirror)?, stream.alloc(0)?);
        let graph = record(shared, &state, &nothing)?;
        Ok(Self { shared, random, stream, state, nothing, mirror, graph, added: 0, operations: 0 })
    }

    pub fn work_until(&mut self, operations: u64) -> anyhow::Result<()> {
        while self.operations < operations {
            let end = self.operations + ROUND;
            while self.operations < end {
                self.operations += self.something()?;
            }
            let result = self.stream.download(&self.state)?;
            result.fence().wait_timeout(PATIENCE)?;
            let result = result.wait_sync()?;
            let Self { mirror, operations, .. } = self;
            ensure!(
                result == *mirror,
                "got {result:x?}, and not {mirror:x?}, after {operations} operations"
            );
        }
        Ok(())
    }

    /// Returns how many commands, allocations and fences that took.
    fn something(&mut self) -> anyhow::Result<u64> {
        let (Shared { rig, stream: common, counters }, key) =
            (self.shared, self.random.u64(..1 << 20));
        let stream = self.stream.clone();
        Ok(match self.random.u32(..1000) {
            0..400 => {
                let launches = self.random.u64(1..64);
                (0..launches).try_for_each(|offset| self.mix(&stream, key + offset, None))?;
                launches
            }
            400..500 => {
                let data = pattern(key, self.random.usize(1..200));
                let input = if key % 2 == 0 {
                    stream.upload(&data)?
                } else {
                    stream.upload_vec(data.clone())?
                };
                self.mix(&stream, key, Some((&input, &data)))?;
                3
            }
            500..620 => {
                let mut input = stream.alloc(self.random.usize(1..500))?;
                stream.fill(&mut input, key)?;
                self.mix(&stream, key, Some((&input, &[key])))?;
                3
            }
            620..720 => {
                let mut other = stream.alloc(2 * LEN)?;
                stream.copy_2d(&mut other, &self.state, Rows::new(LEN, 1).destination_stride(2))?;
                stream.copy(&mut self.state.slice(..1)?, &other.slice(2..3)?)?;
                self.mirror[0] = self.mirror[1];
                3
            }
            720..780 => {
                drop(self.graph.launch(&stream)?);
                (0..3).for_each(|key| Formula::mix(key).apply_all(&mut self.mirror, &[]));
                1
            }
            780..820 => {
                let at = self.random.usize(..counters.len());
                rig.add(
                    if key % 2 == 0 { &stream } else { common },
                    &counters.slice(at..=at)?,
                    key,
                )?;
                self.added += key;
                1
            }
            820..840 => self.mix(common, key, None).map(|()| 1)?,
            840..900 => {
                drop(stream.fence());
                1
            }
            900..920 => common.fence().wait_async(&stream).map(|()| 2)?,
            920..940 => stream.host_task(|| Ok(())).map(|()| 1)?,
            940..960 => {
                let pinned = rig.device.pinned(LEN)?;
                drop(stream.read_pinned(&self.state, pinned)?);
                2
            }
            960..975 => {
                drop(stream.time(|stream| self.mix(stream, key, None))?);
                3
            }
            975..985 => {
                let (sender, receiver) = mpsc::channel();
                let both = Fence::all([stream.fence(), common.fence()]);
                both.on_complete(move |outcome| drop(sender.send(outcome)));
                receiver.recv_timeout(PATIENCE).context("a callback never came")??;
                3
            }
            985..993 => self.fail_and_recover().map(|()| 7)?,
            993..997 => {
                self.graph = record(self.shared, &self.state, &self.nothing)?;
                3
            }
            _ => {
                self.stream = rig.device.stream()?;
                1
            }
        })
    }

    fn mix(
        &mut self,
        on: &Stream,
        key: u64,
        input: Option<(&Buffer<u64>, &[u64])>,
    ) -> streamfence::Result<()> {
        let (buffer, values) = input.unwrap_or((&self.nothing, &[]));
        Formula::mix(key).apply_all(&mut self.mirror, values);
        self.shared.rig.launch(on, Formula::mix(key), &self.state, buffer)
    }

    fn fail_and_recover(&mut self) -> anyhow::Result<()> {
        let stream = &self.stream;
        stream.host_task(|| Err("on purpose".into()))?;
        let spoiled = stream.zeros::<u64>(LEN)?;
        drop(stream.recover()?);
        let read = stream.download(&spoiled)?.fence();
        drop(stream.recover()?);
        let kind = read.wait_timeout(PATIENCE).map_err(|error| error.kind());
        ensure!(kind == Err(ErrorKind::Task), "reading spoiled bytes gave {kind:?}");
        Ok(())
    }
}

fn record(
    shared: &Shared,
    state: &Buffer<u64>,
    nothing: &Buffer<u64>,
) -> streamfence::Result<Graph> {
    let recording = shared.rig.device.record()?;
    (0..3).try_for_each(|key| {
        shared.rig.launch(&recording.stream(), Formula::mix(key), state, nothing)
    })?;
    recording.finish()
}
