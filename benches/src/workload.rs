//! The launches that every contender makes, and what they must compute.

use anyhow::Result;

pub const SOURCE: &str = include_str!("kernels.cu");
pub const KERNELS: [&str; 4] = ["multiply", "rotate", "add", "linger"];
pub const BLOCK: u32 = 32;

/// One launch.
#[derive(Clone, Copy)]
pub struct Step {
    /// An index into [`KERNELS`].
    pub kernel: usize,
    pub blocks: u32,
    pub argument: u32,
}

impl Step {
    pub fn linger(milliseconds: u32) -> Self {
        Self { kernel: 3, blocks: 1, argument: milliseconds }
    }

    fn apply(&self, x: u32) -> u32 {
        match self.kernel {
            0 => x.wrapping_mul(3).wrapping_add(self.argument),
            1 => x.rotate_left(5) ^ self.argument,
            2 => x.wrapping_add(self.argument).wrapping_add(self.blocks),
            _ => x.wrapping_add(self.argument),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Order {
    /// One kernel and grid.
    Same,
    /// A random kernel and grid each time.
    Random,
}

/// Steps with a new argument each. No two seeds give the same sequence.
pub fn steps(order: Order, count: usize, seed: u64) -> Vec<Step> {
    let step = |index: u64| {
        let mut bits = (seed << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits = (bits ^ bits >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let (argument, choice) = ((bits >> 16) as u32, (bits >> 48) as u32);
        match order {
            Order::Same => Step { kernel: 0, blocks: 1, argument },
            Order::Random => {
                Step { kernel: choice as usize % 3, blocks: 1 + choice / 3 % 4, argument }
            }
        }
    };
    (0..count as u64).map(step).collect()
}

/// A stream, and the one number that its kernels work on.
pub trait Lane: Send {
    fn launch(&mut self, step: Step) -> Result<()>;
    fn wait(&mut self) -> Result<()>;
    /// Makes a graph of the steps, ready for `replay`.
    fn record(&mut self, steps: &[Step]) -> Result<()>;
    fn replay(&mut self) -> Result<()>;
    /// Reads the number and sets it to zero.
    fn take(&mut self) -> Result<u32>;

    fn launch_all(&mut self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| self.launch(*step))
    }

    /// Fails unless exactly these steps have run since the last check.
    fn check(&mut self, steps: &[Step]) -> Result<()> {
        let (got, wanted) = (self.take()?, steps.iter().fold(0, |x, step| step.apply(x)));
        anyhow::ensure!(got == wanted, "the kernels computed {got}, and not {wanted}");
        Ok(())
    }
}

/// A way to launch kernels, with a lane for each thread that a scenario may use.
pub struct Contender {
    pub name: &'static str,
    pub lanes: Vec<Box<dyn Lane>>,
}

pub const LANES: usize = 8;
