//! An open device, with safe ways to launch the kernels that most scenarios use.

use std::sync::Arc;
use std::time::Duration;

use streamfence_core::{Buffer, Device, Graph, Kernel, LaunchConfig, Module, Result, Stream};

use super::gate::{Gate, Hold, Keeper, NAP, ONE_THREAD};
use super::steps::{Op, Step};
use crate::Probe;

/// The usual length of a buffer.
pub(crate) const LEN: usize = 100;
pub(crate) const MIB: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Rig {
    pub(crate) device: Device,
    pub(crate) probe: Probe,
    keeper: Arc<Keeper>,
    gate: Kernel,
    /// In the order of [`Op`].
    steps: [Kernel; 5],
    set: Kernel,
    add: Kernel,
    append: Kernel,
    slow_increment: Kernel,
    fault: Kernel,
}

fn count(buffer: &Buffer<u32>) -> u32 {
    buffer.len().try_into().expect("these kernels count in 32 bits")
}

impl Rig {
    pub(super) fn new(
        device: Device,
        probe: Probe,
        steps: &Module,
        gate: &Module,
        keeper: Arc<Keeper>,
    ) -> Result<Self> {
        let [a, b, c, wide, shared] = ["step_a", "step_b", "step_c", "step_wide", "step_shared"]
            .map(|name| steps.kernel(name));
        Ok(Self {
            device,
            probe,
            keeper,
            gate: gate.kernel("raise_and_wait")?,
            steps: [a?, b?, c?, wide?, shared?],
            set: steps.kernel("set")?,
            add: steps.kernel("add")?,
            append: steps.kernel("append")?,
            slow_increment: steps.kernel("slow_increment")?,
            fault: steps.kernel("fault")?,
        })
    }

    /// Keep to about three around a gate kernel: a GPU has few hardware queues.
    #[track_caller]
    pub(crate) fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.device.stream().expect("a stream should open"))
    }

    /// Holds the stream's later work. On the device, this waits for the stream's earlier work.
    pub(crate) fn gate(&self, stream: &Stream, hold: Hold) -> Result<Gate> {
        let gate = match hold {
            Hold::Host => Gate::on_host(stream)?,
            Hold::Device => self.queue_gate(stream)?,
        };
        gate.wait_until_reached()?;
        Ok(gate)
    }

    /// Submits a gate kernel, and does not wait for it to start.
    pub(crate) fn queue_gate(&self, stream: &Stream) -> Result<Gate> {
        Gate::on_device(&self.keeper, &self.gate, stream, NAP)
    }

    /// A gate kernel that looks at its flag so seldom that even on the CPU it costs no time.
    pub(crate) fn drowsy_gate(&self, stream: &Stream) -> Result<Gate> {
        Gate::on_device(&self.keeper, &self.gate, stream, Duration::from_millis(250))
    }

    /// Pins enough memory for a few small transfers behind a gate kernel.
    pub(crate) fn warm_up(&self, stream: &Stream) -> Result<()> {
        let gate = Gate::on_host(stream)?;
        for _ in 0..8 {
            drop(stream.download(&stream.upload(&[1u32; LEN])?)?);
        }
        gate.open();
        stream.synchronize()
    }

    /// Reads and writes `data`. [`stepped`](super::steps::stepped) gives the result.
    #[track_caller]
    pub(crate) fn step(&self, stream: &Stream, data: &mut Buffer<u32>, key: u32) -> Result<()> {
        self.run(stream, data, Step::new(Op::A, key))
    }

    #[track_caller]
    pub(crate) fn run(&self, stream: &Stream, data: &mut Buffer<u32>, step: Step) -> Result<()> {
        let (n, key) = (count(data), step.key);
        let config = LaunchConfig::new([step.blocks, 1, 1], [step.threads, 1, 1]);
        let [a, b, c, wide, shared] = &self.steps;
        // SAFETY: each list matches its kernel, which stays within `n` elements and, where it has
        // shared memory, within `words`.
        unsafe {
            match step.op {
                Op::A => stream.launch(a, config, (data, n, key)),
                Op::B => stream.launch(b, config, (key, data, n)),
                Op::C => stream.launch(c, config, (n, u64::from(key) << 32, data)),
                Op::Wide => stream.launch(wide, config, (data, n, step.wide_argument())),
                Op::Shared { words } => {
                    let config = config.shared_bytes(4 * words as usize);
                    stream.launch(shared, config, (data, n, key, words))
                }
            }
        }
    }

    /// The kernel of [`step`](Self::step), whose arguments are the data, its length and the key.
    pub(crate) fn step_kernel(&self) -> &Kernel {
        &self.steps[0]
    }

    /// Records one branch.
    pub(crate) fn record(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let recording = self.device.record()?;
        work(&recording.stream())?;
        recording.finish()
    }

    /// Overwrites `to` from a kernel.
    #[track_caller]
    pub(crate) fn set(&self, stream: &Stream, to: &Buffer<u32>, value: u32) -> Result<()> {
        // SAFETY: the arguments match, and the kernel writes every element and reads none.
        unsafe { stream.launch(&self.set, ONE_WARP, (to.overwrite(), count(to), value)) }
    }

    /// `to[i] += from[i]`, wrapping. The two are the same range, or apart.
    #[track_caller]
    pub(crate) fn add(&self, stream: &Stream, to: &Buffer<u32>, from: &Buffer<u32>) -> Result<()> {
        let n = count(to).min(count(from));
        // SAFETY: the arguments match, and the kernel stays within the shorter buffer.
        unsafe { stream.launch(&self.add, ONE_WARP, (to.read_write(), from, n)) }
    }

    /// Adds an entry to a log whose first word counts them.
    #[track_caller]
    pub(crate) fn append(&self, stream: &Stream, log: &Buffer<u32>, value: u32) -> Result<()> {
        assert_ne!(count(log), 0);
        // SAFETY: the arguments match, the first word exists, and the kernel checks the rest.
        unsafe { stream.launch(&self.append, ONE_THREAD, (log.read_write(), count(log), value)) }
    }

    /// Reads the first word, waits about 200 µs, and writes it back plus one.
    #[track_caller]
    pub(crate) fn slow_increment(&self, stream: &Stream, counter: &mut Buffer<u32>) -> Result<()> {
        self.increment_after(stream, counter, Duration::from_micros(200))
    }

    /// The same, with a wait of about `time`.
    #[track_caller]
    pub(crate) fn increment_after(
        &self,
        stream: &Stream,
        counter: &mut Buffer<u32>,
        time: Duration,
    ) -> Result<()> {
        assert_ne!(count(counter), 0);
        let micros = time.as_micros() as u32;
        // SAFETY: the arguments match, and the first word exists.
        unsafe { stream.launch(&self.slow_increment, ONE_THREAD, (counter, micros)) }
    }

    /// As [`slow_increment`](Self::slow_increment), but the server takes it for a read.
    ///
    /// # Safety
    ///
    /// The caller orders it against every other use of the counter.
    pub(crate) unsafe fn undeclared_slow_increment(
        &self,
        stream: &Stream,
        counter: &Buffer<u32>,
    ) -> Result<()> {
        assert_ne!(count(counter), 0);
        // SAFETY: the arguments match, the first word exists, and the caller prevents races.
        unsafe { stream.launch(&self.slow_increment, ONE_THREAD, (counter, 200u32)) }
    }

    /// A real device fault. Only for a scenario that runs alone.
    #[track_caller]
    pub(crate) fn fault(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the kernel takes nothing and touches no memory.
        unsafe { stream.launch(&self.fault, ONE_THREAD, ()) }
    }
}

const ONE_WARP: LaunchConfig = LaunchConfig::new([1; 3], [32, 1, 1]);
