//! The unfinished uses of a buffer, which order its next use and decide its reuse.

mod sharers;
mod strided;
#[cfg(test)]
pub(super) mod tests;

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::range_map::RangeMap;
use super::{Mode, Points, Timeline};
use sharers::Sharers;
use strided::Strided;

/// The commands that use each range.
type Layer<T> = RangeMap<Points<T>>;

/// A stream, and the number of the command that it is submitting.
type Command<'a, T> = (&'a Arc<T>, u64);

/// Finished uses are swept out at most once in so many changes.
const SWEEP_INTERVAL: usize = 32;

/// The uses of one allocation, by byte range.
///
/// The uses of a byte come in *groups*: one write, or any number of reads, or any number of
/// unordered uses. Each use follows the whole group before its own, and so stands for all that came
/// earlier. Two groups are therefore all that is kept.
///
/// | A use that | follows | and then |
/// |---|---|---|
/// | writes | `settled`, and the sharers | it alone is settled |
/// | shares as the sharers do | `settled` | it is a sharer too |
/// | shares in the other way | the sharers | they are settled, and it is the only sharer |
///
/// A stream that is among a byte's sharers has followed `settled` there, and need not look again.
/// So a read of a whole arena pays only for the slices that were written since the stream's last.
pub(crate) struct Uses<T> {
    settled: Layer<T>,
    /// No byte is in both.
    readers: Sharers<T>,
    unordered: Sharers<T>,
    strided: Option<Box<Strided<T>>>,
    /// A sweep waits for as many steps as it would take itself.
    until_sweep: usize,
}

impl<T> Default for Uses<T> {
    #[inline]
    fn default() -> Self {
        let (settled, readers, unordered) = Default::default();
        Self { settled, readers, unordered, strided: None, until_sweep: SWEEP_INTERVAL }
    }
}

impl<T: Timeline> Uses<T> {
    /// Starts a new buffer, whose memory an earlier one is still using.
    #[inline]
    pub(crate) fn inherit(&mut self, range: Range<u64>, earlier: Points<T>) {
        self.settled.put((range, earlier));
    }

    /// Notes a use, and adds the other streams' commands that it must follow to `follows`.
    #[inline(always)]
    pub(crate) fn record(
        &mut self,
        range: Range<u64>,
        mode: Mode,
        command: Command<'_, T>,
        follows: &mut Points<T>,
    ) {
        // Most uses repeat the last one's range on the same stream, and only move its number on.
        let is_repeat = self.strided.is_none()
            && match mode {
                Mode::Read => self.readers.renew(&range, command),
                Mode::Unordered => self.unordered.renew(&range, command),
                Mode::ReadWrite | Mode::Overwrite => self.renew_write(&range, command),
            };
        if !is_repeat {
            self.record_anew(range, mode, command, follows);
        }
    }

    #[inline(always)]
    fn renew_write(&mut self, range: &Range<u64>, (timeline, number): Command<'_, T>) -> bool {
        let write = self.settled.exact(range).and_then(|points| points.alone_on(timeline));
        let Some(write) = write.filter(|_| self.unordered.is_empty()) else { return false };
        let is_alone = self.readers.renew_if_alone(range, (timeline, number));
        if is_alone {
            *write = number;
        }
        is_alone
    }

    #[inline(never)]
    fn record_anew(
        &mut self,
        range: Range<u64>,
        mode: Mode,
        command: Command<'_, T>,
        follows: &mut Points<T>,
    ) {
        let steps = match &mut self.strided {
            Some(strided) => strided.note_solid(&range, mode, command, follows),
            None => 0,
        };
        if mode.writes() {
            self.write(range, command, follows);
        } else {
            self.share(range, mode, command, follows);
        }
        self.spend(1 + steps);
    }

    fn write(&mut self, range: Range<u64>, command: Command<'_, T>, follows: &mut Points<T>) {
        let (timeline, number) = command;
        let mut follow = |(_, points): (_, Points<T>)| follows.add_open(&points, Some(timeline));
        self.readers.cut(&range, &mut follow);
        self.unordered.cut(&range, &mut follow);
        self.settled.cut(&range, follow);
        self.settled.put((range, Points::of(timeline, number)));
    }

    fn share(
        &mut self,
        range: Range<u64>,
        mode: Mode,
        command: Command<'_, T>,
        follows: &mut Points<T>,
    ) {
        let Self { settled, readers, unordered, .. } = self;
        let (own, other) =
            if mode == Mode::Read { (readers, unordered) } else { (unordered, readers) };
        if !other.is_empty() {
            let mut ended = SmallVec::<[_; 1]>::new();
            other.cut(&range, |piece| ended.push(piece));
            // The pieces may overlap, so all make room before any moves in.
            ended.iter().for_each(|(piece, _)| settled.cut(piece, drop));
            for (piece, points) in &ended {
                settled.update(piece, |_, settled| settled.add_open(points, None));
            }
        }
        own.join(range, command, |new| {
            settled.retain_in(new, |points| {
                // The stream's own progress is on a cache line that its issuer keeps writing.
                if !points.is_only_on(command.0) {
                    points.drop_done();
                    follows.add_open(points, Some(command.0));
                }
                !points.is_empty()
            });
        });
    }

    /// The layers whose uses a use in this mode must follow. Strided uses are in none.
    #[inline]
    fn layers_before(&self, mode: Mode) -> impl Iterator<Item = &Layer<T>> {
        let sharers = [(Mode::Read, &self.readers), (Mode::Unordered, &self.unordered)];
        let earlier = sharers.into_iter().filter(move |(theirs, _)| mode.conflicts_with(*theirs));
        iter::once(&self.settled).chain(earlier.flat_map(|(_, sharers)| sharers.layers()))
    }

    #[inline]
    fn spend(&mut self, steps: usize) {
        self.until_sweep = self.until_sweep.saturating_sub(steps);
        if self.until_sweep == 0 {
            self.sweep();
        }
    }

    /// Forgets finished uses, and counts the rest.
    #[inline(never)]
    fn sweep(&mut self) -> usize {
        let strided = self.strided.as_mut().map_or(0, |strided| strided.sweep());
        if strided == 0 {
            self.strided = None;
        }
        let left =
            sweep(&mut self.settled) + self.readers.sweep() + self.unordered.sweep() + strided;
        self.until_sweep = left.max(SWEEP_INTERVAL);
        left
    }

    /// Forgets every use, and gives those that must finish before the memory is free.
    #[inline]
    pub(crate) fn take_unfinished(&mut self) -> Points<T> {
        let is_shared = !(self.readers.is_empty() && self.unordered.is_empty());
        if self.settled.is_empty() && !is_shared && self.strided.is_none() {
            return Points::default();
        }
        self.drain()
    }

    fn drain(&mut self) -> Points<T> {
        let mut points = Points::default();
        let mut add = |uses| points.absorb_open(uses);
        self.settled.drain(&mut add);
        self.readers.drain(&mut add);
        self.unordered.drain(&mut add);
        self.strided.take().into_iter().for_each(|strided| add(strided.users));
        self.until_sweep = SWEEP_INTERVAL;
        points
    }
}

/// Forgets a layer's finished uses, and counts the rest.
fn sweep<T: Timeline>(layer: &mut Layer<T>) -> usize {
    let mut left = 0;
    layer.retain(|points| {
        points.drop_done();
        left += points.len();
        !points.is_empty()
    });
    left
}
