//! Collectives between the CPU devices of one process.
//!
//! Ranks post copies of their inputs to each other, and each works out its own output. So none
//! touches another's memory, and one that fails or leaves can harm no other.

mod rank;
mod reduce;
mod world;

use std::sync::Arc;

use streamfence_core::backend::{
    Collective, Collectives, Exchange, ID_BYTES, RawCommunicator, RawStream,
};
use streamfence_core::{Error, ErrorKind, Result};

pub(crate) use rank::Rank;

use crate::CpuBackend;
use crate::stream::Operation;

// SAFETY: an operation runs on its stream, and one that fails stays there until the abort.
unsafe impl Collectives for CpuBackend {
    fn create_id(&self) -> Result<[u8; ID_BYTES]> {
        Ok(world::new_id())
    }

    fn join(&self, id: &[u8; ID_BYTES], rank: usize, size: usize) -> Result<RawCommunicator> {
        let rank = Arc::new(Rank::join(id, rank, size)?);
        Ok(RawCommunicator::from_ptr(Box::into_raw(Box::new(rank))))
    }

    unsafe fn is_ready(&self, communicator: RawCommunicator) -> Result<bool> {
        // SAFETY: the communicator is live.
        unsafe { &*communicator.as_ptr::<Arc<Rank>>() }.is_ready()
    }

    unsafe fn enqueue(
        &self,
        communicator: RawCommunicator,
        stream: RawStream,
        group: &[Collective],
    ) -> Result<()> {
        group.iter().try_for_each(check_known)?;
        // SAFETY: the handles are live, and the memory stays valid until the work has run.
        unsafe {
            let rank = Arc::clone(&*communicator.as_ptr());
            self.submit(stream, Operation::Exchange(rank, group.into()))
        }
    }

    unsafe fn abort(&self, communicator: RawCommunicator) -> Result<()> {
        // SAFETY: this is the box's last use.
        unsafe { Box::from_raw(communicator.as_ptr::<Arc<Rank>>()) }.leave();
        Ok(())
    }

    unsafe fn destroy(&self, communicator: RawCommunicator) -> Result<()> {
        // SAFETY: as above. What it has posted stays there for its peers.
        unsafe { self.abort(communicator) }
    }
}

fn check_known(op: &Collective) -> Result<()> {
    use Exchange::*;
    match op.exchange {
        AllReduce(by) | ReduceScatter(by) if reduce::knows(op.data_type, by) => Ok(()),
        AllGather | Broadcast(_) | Send(_) | Receive(_) => Ok(()),
        exchange => {
            let message = format!("the CPU back end has no {exchange:?} of {:?}", op.data_type);
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}
