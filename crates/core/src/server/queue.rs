//! The channel from a stream's submitters to its issuer.
//!
//! A bounded channel allocates nothing for each message, but takes all its memory at once, which
//! thousands of quiet streams cannot afford. So this starts with a small one and, whenever that is
//! full, moves on to one twice the size. The bound on a stream's work is kept by its lane.

use crate::sync::channel::{self, TryRecvError, TrySendError};

const FIRST_CAPACITY: usize = if cfg!(streamfence_loom) { 2 } else { 16 };

pub(super) fn new<T>() -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = channel::bounded(FIRST_CAPACITY);
    let (announce, successors) = channel::unbounded();
    (
        Sender { current: sender, capacity: FIRST_CAPACITY, successors: announce },
        Receiver { current: receiver, successors },
    )
}

pub(super) struct Sender<T> {
    current: channel::Sender<T>,
    capacity: usize,
    successors: channel::Sender<channel::Receiver<T>>,
}

impl<T> Sender<T> {
    /// Never blocks. The receiver outlives every send, since a lane refuses work before it ends.
    #[inline]
    pub(super) fn send(&mut self, message: T) {
        if let Err(TrySendError::Full(message)) = self.current.try_send(message) {
            self.grow(message);
        }
    }

    #[cold]
    fn grow(&mut self, message: T) {
        self.capacity *= 2;
        let (sender, receiver) = channel::bounded(self.capacity);
        let _ = self.successors.send(receiver);
        // This disconnects the old channel, which tells the receiver to move on once it is empty.
        self.current = sender;
        self.send(message);
    }
}

pub(super) struct Receiver<T> {
    current: channel::Receiver<T>,
    successors: channel::Receiver<channel::Receiver<T>>,
}

impl<T> Receiver<T> {
    #[inline]
    pub(super) fn try_recv(&mut self) -> Option<T> {
        loop {
            match self.current.try_recv() {
                Ok(message) => return Some(message),
                Err(TryRecvError::Empty) => return None,
                Err(TryRecvError::Disconnected) => {
                    self.current = self.successors.try_recv().ok()?
                }
            }
        }
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    #[test]
    fn order_survives_growth() {
        let (mut sender, mut receiver) = super::new();
        let mut received = Vec::new();
        for number in 0..10_000 {
            sender.send(number);
            if number % 3 == 0 {
                received.extend(receiver.try_recv());
            }
        }
        received.extend(std::iter::from_fn(|| receiver.try_recv()));
        assert!(received.into_iter().eq(0..10_000));
    }
}
