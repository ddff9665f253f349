//! The way into a stream: room, a number, dependencies, and the hand-over to its issuer.

mod command_buffer;
mod fences;
mod interrupts;
mod lane;
mod seat;
mod slot;

pub(super) use command_buffer::CommandBuffer;
pub(crate) use lane::{Lane, LaneExtension, no_handles};
pub(super) use seat::{Parking, Seat};
pub(crate) use slot::{Declared, Slot};
