//! The workload through streamfence.

use anyhow::{Context, Result};
use streamfence::{Buffer, Device, Graph, Kernel, LaunchConfig, Stream};

use crate::workload::{BLOCK, Contender, KERNELS, LANES, Lane, SOURCE, Step};

struct ServerLane {
    stream: Stream,
    kernels: Vec<Kernel>,
    number: Buffer<u32>,
    graph: Option<Graph>,
}

pub fn contender(name: &'static str, device: &Device) -> Result<Contender> {
    let module = device.compile(SOURCE)?;
    let kernels = KERNELS.iter().map(|name| module.kernel(name)).collect::<Result<Vec<_>, _>>()?;
    let lane = |_| -> Result<Box<dyn Lane>> {
        let stream = device.stream()?;
        Ok(Box::new(ServerLane {
            number: stream.zeros(1)?,
            kernels: kernels.clone(),
            graph: None,
            stream,
        }))
    };
    Ok(Contender { name, lanes: (0..LANES).map(lane).collect::<Result<_>>()? })
}

impl Lane for ServerLane {
    fn launch(&mut self, step: Step) -> Result<()> {
        let config = LaunchConfig::new([step.blocks, 1, 1], [BLOCK, 1, 1]);
        let args = (&mut self.number, step.argument);
        // SAFETY: every kernel takes a pointer to one number, and a number.
        Ok(unsafe { self.stream.launch(&self.kernels[step.kernel], config, args) }?)
    }

    fn wait(&mut self) -> Result<()> {
        Ok(self.stream.synchronize()?)
    }

    fn record(&mut self, steps: &[Step]) -> Result<()> {
        let recording = self.stream.device().record()?;
        let stream = std::mem::replace(&mut self.stream, recording.stream());
        let recorded = self.launch_all(steps);
        self.stream = stream;
        recorded?;
        Ok(self.graph.insert(recording.finish()?).upload(&self.stream)?.wait_sync()?)
    }

    fn replay(&mut self) -> Result<()> {
        self.graph.as_ref().context("nothing is recorded")?.launch(&self.stream)?;
        Ok(())
    }

    fn take(&mut self) -> Result<u32> {
        let number = self.stream.download(&self.number)?;
        self.stream.fill(&mut self.number, 0)?;
        self.wait()?;
        Ok(number.wait_sync()?[0])
    }
}
