//! Which of a recorded graph's launches overlap, and when that is worth a new native graph.

use std::sync::Arc;

use super::recorded::{Overlaps, Snapshot, Step};
use crate::server::Server;
use crate::server::overlap::Second;

/// A graph that has been replayed this often will probably go on.
const HOT: u32 = 8;

/// A graph's history on one stream.
#[derive(Default)]
pub(crate) struct Warmth {
    replays: u32,
    /// The server's count of loads, when the overlaps were last worked out.
    loads: u64,
}

impl Warmth {
    /// Counts a replay, and returns whether its graph would now be built with other overlaps.
    pub(crate) fn outdates(
        &mut self,
        built: &Overlaps,
        snapshot: &Snapshot,
        server: &Server,
    ) -> bool {
        if !server.config.overlap {
            return false;
        }
        self.replays = self.replays.saturating_add(1);
        if self.replays == HOT {
            let seconds = snapshot.steps.iter().filter_map(|step| second(step, server));
            seconds.for_each(|second| server.want(&second));
        }
        self.loads != server.loads() && self.overlaps(snapshot, server) != *built
    }

    /// A launch overlaps only if it has an edge to another that can.
    pub(crate) fn overlaps(&mut self, snapshot: &Snapshot, server: &Server) -> Overlaps {
        self.loads = server.loads();
        let kernel = |step: &Arc<Step>| {
            let launch = step.launch().filter(|_| server.config.overlap)?;
            match launch.config.overlap {
                true => server.suits_overlap(&launch.config).then_some(launch.kernel),
                false => second(step, server)?.kernel(),
            }
        };
        let able: Vec<_> = snapshot.steps.iter().map(kernel).collect();
        let mut overlaps = vec![None; able.len()];
        for (step, after) in
            snapshot.after.iter().enumerate().filter(|(step, _)| able[*step].is_some())
        {
            for &earlier in after.iter().filter(|&&earlier| able[earlier].is_some()) {
                (overlaps[earlier], overlaps[step]) = (able[earlier], able[step]);
            }
        }
        overlaps.into()
    }
}

fn second(step: &Step, server: &Server) -> Option<Arc<Second>> {
    let launch = step.launch().filter(|launch| server.is_small(&launch.config, true))?;
    server.modules.record_of(launch.kernel, &server.driver).second.clone()
}
