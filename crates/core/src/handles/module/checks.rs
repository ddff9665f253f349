//! What a launch must satisfy before it is queued.

use super::Kernel;
use crate::backend::PackedArgs;
use crate::{Error, LaunchConfig, Result};

impl Kernel {
    /// Adds what the kernel's source declares, which decides the graph nodes that can hold it.
    #[inline]
    pub(crate) fn complete(&self, config: &mut LaunchConfig) {
        if let Some(declared) = self.0.info.cluster {
            config.cluster.get_or_insert(declared);
        }
    }

    /// Checks a launch's shape against the limits of the device and the kernel.
    #[inline(always)]
    pub(crate) fn check_config(&self, config: &LaunchConfig) -> Result<()> {
        self.check_sizes(config)?;
        let info = &self.0.info;
        if config.cluster.is_some()
            | config.cooperative
            | info.needs_cluster
            | info.needs_cooperative
        {
            return self.check_grouping(config);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn check_sizes(&self, config: &LaunchConfig) -> Result<()> {
        let limits = &self.device().info().limits;
        let [x, y, z] = config.block.map(u64::from);
        let threads = (x * y).saturating_mul(z);
        at_most(threads, self.max_threads_per_block().into(), "threads in a block", "")?;
        if threads == 0 {
            return Err(Error::invalid(format!("a block of {:?} has no threads", config.block)));
        }
        for (axis, &name) in ["x", "y", "z"].iter().enumerate() {
            let (blocks, threads) = (config.grid[axis].into(), config.block[axis].into());
            at_most(threads, limits.block[axis].into(), "threads along a block's ", name)?;
            at_most(blocks, limits.grid[axis].into(), "blocks along the grid's ", name)?;
            at_most(blocks * threads, limits.grid_threads, "threads along the grid's ", name)?;
        }
        let (shared, most) = (config.shared_bytes as u64, self.max_shared_bytes() as u64);
        at_most(shared, most, "bytes of dynamic shared memory", "")
    }

    #[inline]
    pub(crate) fn check_args(&self, args: &PackedArgs) -> Result<()> {
        let most = self.device().info().limits.argument_bytes;
        if args.packed_bytes() > most {
            at_most(args.sizes().sum::<usize>() as u64, most as u64, "bytes of arguments", "")?;
        }
        let Some(parameters) = &self.0.info.parameters else { return Ok(()) };
        let mut sizes = args.sizes();
        if parameters.iter().all(|size| sizes.next() == Some(*size)) && sizes.next().is_none() {
            return Ok(());
        }
        Err(mismatch(&args.sizes().collect::<Vec<_>>(), parameters))
    }
}

#[inline]
pub(super) fn at_most(asked: u64, limit: u64, what: &str, axis: &str) -> Result<()> {
    #[cold]
    fn exceeded(asked: u64, limit: u64, what: &str, axis: &str) -> Error {
        Error::invalid(format!("{asked} {what}{axis} are more than the limit of {limit}"))
    }
    if asked <= limit { Ok(()) } else { Err(exceeded(asked, limit, what, axis)) }
}

#[cold]
fn mismatch(given: &[usize], wanted: &[usize]) -> Error {
    let differs = given.iter().zip(wanted).position(|(given, wanted)| given != wanted);
    Error::invalid(match differs.filter(|_| given.len() == wanted.len()) {
        Some(index) => format!(
            "argument {index} (counting from 0) has {} bytes, and the kernel's parameter has {}",
            given[index], wanted[index]
        ),
        None => {
            format!("the kernel takes {} arguments, and was given {}", wanted.len(), given.len())
        }
    })
}
