//! A driver for the pool's tests.

mod caches;
mod growth;
mod shortage;
mod spacing;
mod traffic;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::Location;
use std::rc::Rc;

use super::*;
use crate::memory::uses::tests::Clock;
use crate::{Error, ErrorKind};

const MIB: usize = 1 << 20;

#[derive(Default)]
struct Fake {
    next: Cell<u64>,
    calls: Cell<usize>,
    /// With none, there is no end of memory.
    capacity: Cell<Option<usize>>,
    /// Makes it refuse for a reason of its own.
    is_broken: Cell<bool>,
    /// The sizes of the segments that are out, by address. Older ones come first.
    out: Rc<RefCell<BTreeMap<u64, usize>>>,
}

struct Lease(Rc<RefCell<BTreeMap<u64, usize>>>, u64);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(&self.1);
    }
}

impl Upstream for Fake {
    type Memory = Lease;

    fn obtain(&self, bytes: usize) -> Result<(Lease, u64)> {
        self.calls.set(self.calls.get() + 1);
        if self.is_broken.get() {
            return Err(Error::untraced(ErrorKind::Driver, "broken"));
        }
        if bytes > self.available() {
            return Err(Error::untraced(ErrorKind::OutOfMemory, "full").with_native_code(2));
        }
        let address = self.next.replace(self.next.get() + bytes as u64);
        self.out.borrow_mut().insert(address, bytes);
        Ok((Lease(Rc::clone(&self.out), address), address))
    }

    fn available(&self) -> usize {
        self.capacity.get().unwrap_or(usize::MAX) - self.out.borrow().values().sum::<usize>()
    }
}

type Tested = Pool<Clock, Fake>;

fn spacing(clock: &Clock, last: u64) -> Spacing {
    Spacing::of(clock, last)
}

fn unlimited() -> Tested {
    Pool::new(Fake::default(), usize::MAX)
}

/// The sizes of the pool's segments, oldest first.
fn segments(pool: &Tested) -> Vec<usize> {
    pool.upstream.out.borrow().values().copied().collect()
}

fn take(pool: &Tested, len: usize, stream: u64) -> Result<(BlockId, usize)> {
    pool.allocate(len, stream, Location::caller()).map(|(taken, _)| (taken.id, len))
}

fn give(pool: &Tested, (id, len): (BlockId, usize), uses: Points<Clock>) {
    drop(pool.lock().release(id, len, uses));
}

/// Has the pool grow for these buffers, and then drops them, the last first.
fn leave_free(pool: &Tested, lens: &[usize]) {
    let blocks: Vec<_> = lens.iter().map(|len| take(pool, *len, 1).unwrap()).collect();
    blocks.into_iter().rev().for_each(|block| give(pool, block, Points::default()));
}
