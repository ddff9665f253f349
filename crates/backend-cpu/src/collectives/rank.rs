//! One rank, and how it runs a group of operations.

use std::slice;
use std::sync::{Arc, OnceLock};

use streamfence_core::backend::{Collective, Exchange, ID_BYTES};
use streamfence_core::{Error, ErrorKind, Result};

use super::reduce::reduce;
use super::world::{Message, Route, Seat, State, World};
use crate::health::{Halt, Health};

pub(crate) struct Rank {
    world: Arc<World>,
    index: usize,
    failure: OnceLock<Error>,
}

impl Rank {
    pub(super) fn join(id: &[u8; ID_BYTES], index: usize, size: usize) -> Result<Self> {
        let world = World::find(id, size)?;
        if world.size != size {
            let message = format!("another rank counts {} ranks, and this one {size}", world.size);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let seated = world.when(|state| {
            let seat = Some(&mut state.seats[index]).filter(|seat| **seat == Seat::Empty);
            Some(seat.map(|seat| *seat = Seat::Taken))
        });
        seated.map(|()| Self { world, index, failure: OnceLock::new() }).ok_or_else(|| {
            let message = format!("rank {index} has joined already; an id is for one communicator");
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    pub(super) fn is_ready(&self) -> Result<bool> {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        self.world.read(|State { seats, .. }| {
            if !seats.contains(&Seat::Empty) {
                return Ok(true);
            }
            seats.iter().position(|seat| *seat == Seat::Left).map_or(Ok(false), |r| Err(lost(r)))
        })
    }

    pub(super) fn leave(&self) {
        self.world.when(|state| {
            state.seats[self.index] = Seat::Left;
            Some(())
        });
    }

    /// The operations' memory must be valid. Like a GPU's kernel, work that fails holds its stream
    /// until the rank leaves, and then ends with no word of that.
    pub(crate) fn run(&self, group: &[Collective], health: &Health) -> Result<(), Halt> {
        if let Err(error) = self.exchange(group, health) {
            self.failure.get_or_init(|| error);
            self.world.when(|state| (state.seats[self.index] == Seat::Left).then_some(()));
        }
        if health.is_stopped() { Err(Halt::Stopped) } else { Ok(()) }
    }

    fn exchange(&self, group: &[Collective], health: &Health) -> Result<()> {
        group.iter().try_for_each(|op| self.post(op, health))?;
        group.iter().try_for_each(|op| self.collect(op, health))?;
        // A send waits for its receiver, as on a GPU, so that a deadlock there shows here too.
        group.iter().try_for_each(|op| {
            let Exchange::Send(to) = op.exchange else { return Ok(()) };
            let route = Route { from: self.index, to, is_send: true };
            self.wait_for(to, |state| state.mail[&route].is_empty().then_some(Ok(())))
        })
    }

    fn post(&self, op: &Collective, health: &Health) -> Result<()> {
        let (peers, is_send) = match op.exchange {
            Exchange::Send(peer) => (peer..peer + 1, true),
            Exchange::Receive(_) => return Ok(()),
            _ => (0..self.world.size, false),
        };
        let (mut bytes, len) = (Vec::new(), op.bytes_read(self.index, self.world.size));
        bytes.try_reserve_exact(len).map_err(|_| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no memory to post {len} bytes to the peers"),
            )
        })?;
        touch(health, || {
            // SAFETY: the input is valid for this many bytes, and nothing writes it meanwhile.
            bytes.extend(unsafe { slice::from_raw_parts(op.from.as_ptr::<u8>(), len) })
        })?;
        let label = (op.exchange, op.data_type, op.count);
        let message = Message { label, bytes: Arc::new(bytes) };
        self.wait_for(self.index, |state| {
            for to in peers.clone() {
                let route = Route { from: self.index, to, is_send };
                state.mail.entry(route).or_default().push_back(message.clone());
            }
            Some(Ok(()))
        })
    }

    fn collect(&self, op: &Collective, health: &Health) -> Result<()> {
        let (peers, expected) = match op.exchange {
            Exchange::Send(_) => return Ok(()),
            Exchange::Receive(peer) => (peer..peer + 1, Exchange::Send(self.index)),
            all => (0..self.world.size, all),
        };
        let inputs = peers.map(|from| self.take(from, op, expected)).collect::<Result<Vec<_>>>()?;
        let len = op.bytes_written(self.index, self.world.size);
        let start = if let Exchange::ReduceScatter(_) = op.exchange { self.index * len } else { 0 };
        touch(health, || {
            // SAFETY: the output is valid for this many bytes, and nothing else touches it meanwhile.
            let output = unsafe { slice::from_raw_parts_mut(op.to.as_ptr::<u8>(), len) };
            if let Exchange::AllReduce(by) | Exchange::ReduceScatter(by) = op.exchange {
                let parts: Vec<_> = inputs.iter().map(|bytes| &bytes[start..][..len]).collect();
                return reduce(output, &parts, op.data_type, by);
            }
            // In a broadcast only the root has posted any bytes.
            let parts = inputs.iter().filter(|bytes| !bytes.is_empty());
            let places = output.chunks_mut(op.count * op.data_type.size());
            places.zip(parts).for_each(|(place, part)| place.copy_from_slice(part));
        })
    }

    fn take(&self, from: usize, op: &Collective, exchange: Exchange) -> Result<Arc<Vec<u8>>> {
        let route = Route { from, to: self.index, is_send: matches!(exchange, Exchange::Send(_)) };
        self.wait_for(from, |state| {
            let queue = state.mail.get_mut(&route)?;
            let (theirs, data_type, count) = queue.front()?.label;
            if (theirs, data_type, count) == (exchange, op.data_type, op.count) {
                return Some(Ok(queue.pop_front()?.bytes));
            }
            let message = format!(
                "the ranks are out of step: rank {from} does {theirs:?} of {count} {data_type:?}, \
                 where rank {} does {:?} of {} {:?}",
                self.index, op.exchange, op.count, op.data_type
            );
            Some(Err(Error::new(ErrorKind::InvalidArgument, message)))
        })
    }

    /// Blocks until `step` gives something, unless this rank or the one that it needs has left.
    fn wait_for<T>(
        &self,
        peer: usize,
        mut step: impl FnMut(&mut State) -> Option<Result<T>>,
    ) -> Result<T> {
        self.world.when(|state| {
            let gone =
                |state: &State, r: usize| (state.seats[r] == Seat::Left).then(|| Err(lost(r)));
            gone(state, self.index).or_else(|| step(state)).or_else(|| gone(state, peer))
        })
    }
}

/// A device that has stopped touches no memory.
fn touch(health: &Health, work: impl FnOnce()) -> Result<()> {
    let stopped = |_| Error::new(ErrorKind::PeerLost, "this rank's device has stopped");
    health.run_transfer(work).map_err(stopped)
}

fn lost(rank: usize) -> Error {
    Error::new(ErrorKind::PeerLost, format!("rank {rank} has left the communicator"))
}
