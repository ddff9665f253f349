//! Several ranks: in this process where the back end allows it, and else in a process each.

use std::net::TcpListener;
use std::process::ExitStatus;
use std::{env, io};

use streamfence_core::{Communicator, CommunicatorId, CommunicatorOptions, Pending, Rendezvous};

use super::prelude::*;

/// With a host id for each rank, these let NCCL run two ranks on one card, over loopback.
const ONE_CARD: [(&str, &str); 6] = [
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_IB_DISABLE", "1"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_RAS_ENABLE", "0"),
    ("NCCL_DEBUG", "WARN"),
];

pub(crate) struct Rank {
    pub(crate) rig: Rig,
    pub(crate) stream: Stream,
    pub(crate) comm: Communicator,
}

pub(crate) fn options() -> CommunicatorOptions {
    CommunicatorOptions::default().setup_timeout(patience()).timeout(patience())
}

/// Makes one communicator of these devices.
pub(crate) fn join<const N: usize>(
    rigs: [&Rig; N],
    options: CommunicatorOptions,
) -> Result<[Communicator; N]> {
    let id = CommunicatorId::new(&rigs[0].device)?;
    let join = |rank: usize| Communicator::join(&rigs[rank].device, &id, rank, N, options.clone());
    let joined = Pending::all((0..N).map(join).collect::<Result<Vec<_>>>()?).wait_sync()?;
    Ok(joined.try_into().expect("one for each"))
}

/// A port on loopback that was free a moment ago.
pub(crate) fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Context {
    /// Whether one process may hold several ranks on the tested device. Skips without collectives.
    pub(crate) fn ranks_share_a_process(&self) -> Outcome<bool> {
        let backend = self.backend()?;
        match backend.collectives().map(|collectives| collectives.load()) {
            None => skip("the back end has no collectives"),
            Some(Err(error)) if error.kind() == ErrorKind::Unavailable => skip(error.message()),
            Some(loaded) => {
                loaded?;
                let is_told = env::var_os("STREAMFENCE_CONFORMANCE_SHARED_RANKS").is_some();
                Ok(is_told || backend.info().backend == "cpu")
            }
        }
    }

    pub(crate) fn ranks<const N: usize>(&self) -> Outcome<[Rank; N]> {
        self.ranks_with(options())
    }

    pub(crate) fn ranks_with<const N: usize>(
        &self,
        options: CommunicatorOptions,
    ) -> Outcome<[Rank; N]> {
        if !self.ranks_share_a_process()? {
            return skip("one process cannot have two ranks on one GPU; see the group `ranks`");
        }
        let rigs = (0..N).map(|_| self.open()).collect::<Outcome<Vec<_>>>()?;
        let mut rigs_in_turn = rigs.iter().cloned();
        Ok(join(std::array::from_fn(|rank| &rigs[rank]), options)?.map(|comm| {
            let rig = rigs_in_turn.next().expect("one for each");
            let [stream] = rig.streams();
            Rank { rig, stream, comm }
        }))
    }

    /// Runs an errand in `size` processes, with the variables that `torchrun` would set.
    pub(crate) fn launch_ranks(&self, errand: &str, size: usize) -> Outcome<Vec<ExitStatus>> {
        let master_port = free_port()? - 1;
        let start = |rank: usize| {
            let mut command = self.errand(errand)?;
            command.envs(ONE_CARD).env("NCCL_HOSTID", format!("rank-{rank}"));
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", master_port.to_string());
            command.env_remove("STREAMFENCE_RENDEZVOUS_PORT").stdout(io::stderr()).spawn()
        };
        let children = (0..size).map(start).collect::<io::Result<Vec<_>>>()?;
        Ok(children.into_iter().map(|mut child| child.wait()).collect::<io::Result<_>>()?)
    }
}

/// In a process that [`Context::launch_ranks`] started.
pub(crate) fn own_rendezvous() -> Result<Rendezvous> {
    Ok(Rendezvous::from_env()?.expect("the scenario sets the variables"))
}
