//! Runs a program's steps on real threads, with disturbed timing, and compares what comes out.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Context, anyhow, bail, ensure};
use fastrand::Rng;
use streamfence::{
    Config, Error, ErrorKind, Fence, Kernel, Stream, StreamOptions, TraceOptions, Tracer,
    WaitPolicy,
};

use super::interpret::{Expected, Step};
use super::library::Library;
use super::program::*;
use super::submit::{Thing, blame};
use crate::rig::{Factory, Lender, Rig};

/// When no line has been submitted for this long, a gate opens: it may be what they all wait for.
const STANDSTILL: Duration = Duration::from_micros(300);

/// A program of more steps is disturbed less, or it would leave no backlog.
const LONG: usize = 200;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The devices and streams of one setup. Programs take turns on it, and leave it healthy.
pub struct Stage {
    pub rigs: Vec<Rig>,
    pub streams: Vec<Mutex<Stream>>,
    /// Those of every stream and branch, but for the priority.
    pub options: StreamOptions,
    pub lenders: Vec<Lender>,
    pub libraries: &'static [Arc<Library>; DEVICES],
    /// Each device's kernel for each of `CLUSTERS`.
    pub spreads: Vec<Vec<Kernel>>,
    _tracers: Vec<Tracer>,
    _bystanders: Vec<Stream>,
}

impl Stage {
    pub fn new(
        factories: &[Factory; DEVICES],
        libraries: &'static [Arc<Library>; DEVICES],
        setup: Setup,
        batching: bool,
    ) -> anyhow::Result<Self> {
        let config =
            Config::default().batching(batching).threads(STREAMS_PER_DEVICE).copy_threads(2);
        let config = match setup {
            Setup::Plain | Setup::Crowded | Setup::Reordered | Setup::Traced => config,
            Setup::Overlapped => config.overlap(true),
            Setup::Cramped => config.queue_commands(5).queue_bytes(200).memory_limit(1 << 20),
            Setup::Sleepy => config.threads(1).wait_policy(WaitPolicy::Sleep),
            Setup::Debug => config.debug(true),
        };
        let rigs = factories.iter().map(|factory| factory.open(config.clone()));
        let rigs: Vec<_> = rigs.collect::<Result<_, _>>()?;
        let is_crowded = setup == Setup::Crowded;
        let options = StreamOptions::default().reorder(setup == Setup::Reordered);
        let streams = (0..STREAMS).map(|index| {
            let device = &rigs[device_of(index)].device;
            let is_urgent = is_crowded && index % STREAMS_PER_DEVICE == 0;
            let priority = if is_urgent { *device.info().priorities.start() } else { 0 };
            device.stream_with(options.clone().priority(priority)).map(Mutex::new)
        });
        let bystanders = rigs.iter().cycle().take(if is_crowded { 8 * DEVICES } else { 0 });
        let traced = rigs.iter().filter(|_| setup == Setup::Traced);
        let tracers =
            traced.map(|rig| rig.device.trace_with(TraceOptions::default().capacity(1000)));
        let spreads = |rig: &Rig| {
            CLUSTERS.iter().map(|size| rig.module.kernel(&format!("spread_{size}"))).collect()
        };
        Ok(Self {
            libraries,
            spreads: rigs.iter().map(spreads).collect::<Result<_, _>>()?,
            streams: streams.collect::<Result<_, _>>()?,
            lenders: factories.iter().map(|factory| factory.lender.clone()).collect(),
            _tracers: tracers.collect::<Result<_, _>>()?,
            _bystanders: bystanders.map(|rig| rig.device.stream()).collect::<Result<_, _>>()?,
            options,
            rigs,
        })
    }
}

/// One run of a program. Its threads share it, and are abandoned with it if they hang.
pub struct Run {
    pub stage: Arc<Stage>,
    pub steps: Arc<[Step]>,
    /// These three go by name.
    pub things: Vec<Mutex<Thing>>,
    pub fences: Vec<OnceLock<Fence>>,
    has_run: Vec<AtomicBool>,
    gates: Mutex<Vec<ClosedGate>>,
    /// For each stream, the fence of its last `Doom`.
    dooms: [Mutex<Option<Fence>>; STREAMS],
    progress: Mutex<Progress>,
    advanced: Condvar,
}

/// Its name, and what opens it.
type ClosedGate = (Name, Box<dyn FnOnce() + Send>);

struct Progress {
    submitted: Vec<bool>,
    count: usize,
    complaint: Option<anyhow::Error>,
}

pub fn execute(
    stage: &Arc<Stage>,
    steps: &Arc<[Step]>,
    timing: &mut Rng,
    patience: Duration,
) -> anyhow::Result<()> {
    fn by_name<T: Default>(steps: &[Step]) -> Vec<T> {
        (0..=steps.last().map_or(0, |step| step.line.name)).map(|_| T::default()).collect()
    }
    let progress = Progress { submitted: vec![false; steps.len()], count: 0, complaint: None };
    let run = Arc::new(Run {
        stage: Arc::clone(stage),
        steps: Arc::clone(steps),
        things: by_name(steps),
        fences: by_name(steps),
        has_run: by_name(steps),
        gates: Mutex::default(),
        dooms: Default::default(),
        progress: Mutex::new(progress),
        advanced: Condvar::new(),
    });
    let threads: Vec<_> = (0..THREADS)
        .filter(|own| steps.iter().any(|step| step.line.thread == *own))
        .map(|own| {
            let (run, timing, supervisor) = (Arc::clone(&run), timing.fork(), thread::current());
            thread::spawn(move || {
                run.submit_share(own, timing);
                supervisor.unpark();
            })
        })
        .collect();
    let supervised = run.supervise(patience);
    while run.open_gate(None) {
        disturb(timing, 30);
    }
    supervised?;
    for thread in threads {
        thread.join().map_err(|_| anyhow!("a thread panicked"))?;
    }
    run.verify(patience)
}

fn disturb(timing: &mut Rng, percent: u32) {
    match timing.u32(..100) < percent {
        true if timing.u32(..4) == 0 => thread::sleep(Duration::from_micros(timing.u64(..100))),
        true => thread::yield_now(),
        false => {}
    }
}

impl Run {
    fn submit_share(self: &Arc<Self>, own: usize, mut timing: Rng) {
        let percents = if self.steps.len() > LONG { [0, 0, 2] } else { [0, 5, 40] };
        let percent = percents[timing.usize(..3)];
        for (index, step) in self.steps.iter().enumerate().filter(|(_, s)| s.line.thread == own) {
            let must_wait = |progress: &mut Progress| {
                progress.complaint.is_none() && step.after.iter().any(|at| !progress.submitted[*at])
            };
            if self
                .advanced
                .wait_while(lock(&self.progress), must_wait)
                .unwrap()
                .complaint
                .is_some()
            {
                return;
            }
            disturb(&mut timing, percent);
            if let Err(error) = self.submit(index) {
                return self.complain(index, error);
            }
            let mut progress = lock(&self.progress);
            progress.submitted[index] = true;
            progress.count += 1;
            drop(progress);
            self.advanced.notify_all();
        }
    }

    fn complain(&self, index: usize, error: anyhow::Error) {
        lock(&self.progress)
            .complaint
            .get_or_insert(error.context(self.steps[index].line.to_string()));
        self.advanced.notify_all();
    }

    /// Returns when every line has been submitted.
    fn supervise(&self, patience: Duration) -> anyhow::Result<()> {
        let (mut seen, mut since) = (0, Instant::now());
        loop {
            thread::park_timeout(STANDSTILL);
            let progress = lock(&self.progress);
            if let Some(complaint) = &progress.complaint {
                bail!("{complaint:#}");
            }
            let Some(next) = progress.submitted.iter().position(|done| !done) else {
                return Ok(());
            };
            let has_moved = mem::replace(&mut seen, progress.count) != progress.count;
            drop(progress);
            if has_moved || self.open_gate(None) {
                since = Instant::now();
            }
            ensure!(since.elapsed() < patience, "{}: the call hangs", self.steps[next].line);
        }
    }

    pub fn add_gate(&self, name: Name, ending: Ending) -> Fence {
        let (signal, fence) = Fence::manual();
        let open = move || match ending {
            Ending::Pass => signal.complete(),
            Ending::Fail => signal.fail(blame(name)),
            Ending::Abrupt => drop(signal),
        };
        lock(&self.gates).push((name, Box::new(open)));
        fence
    }

    pub fn add_doom(&self, name: Name, index: usize, stream: Stream) -> anyhow::Result<Fence> {
        self.await_doom(index)?;
        let ((kept_shut, gate), (signal, fence)) = (Fence::manual(), Fence::manual());
        let (earlier, doomed) = (stream.fence(), stream.clone());
        gate.wait_async(&stream)?;
        // Nothing could make room for it.
        let _ = stream.no_wait().recover();
        let cancel = move |_| {
            doomed.cancel().on_complete(move |outcome| {
                drop(kept_shut);
                match outcome {
                    Ok(()) => signal.complete(),
                    Err(error) => signal.fail(error),
                }
            });
        };
        lock(&self.gates).push((name, Box::new(move || earlier.on_complete(cancel))));
        *lock(&self.dooms[index]) = Some(fence.clone());
        Ok(fence)
    }

    /// A recovery would be skipped if it came before the stream's cancellation.
    pub fn await_doom(&self, stream: usize) -> streamfence::Result<()> {
        let doom = lock(&self.dooms[stream]).take();
        doom.map_or(Ok(()), |doom| doom.wait_sync())
    }

    /// Opens this gate, or else the newest. Returns whether it was still closed.
    pub fn open_gate(&self, which: Option<Name>) -> bool {
        let mut gates = lock(&self.gates);
        let found = gates.iter().rposition(|(name, ..)| which.is_none_or(|which| which == *name));
        let Some((_, open)) = found.map(|index| gates.remove(index)) else { return false };
        drop(gates);
        open();
        true
    }

    pub fn start_task(&self, index: usize) {
        if let Err(error) = self.check_before(&self.steps[index].expected) {
            self.complain(index, error);
        }
    }

    pub fn end_task(&self, name: Name) {
        self.has_run[name].store(true, SeqCst);
    }

    fn check_before(&self, expected: &Expected) -> anyhow::Result<()> {
        each(expected.before).try_for_each(|name| {
            let is_over = match self.fences[name].get() {
                Some(fence) => !matches!(fence.is_complete(), Ok(false)),
                None => self.has_run[name].load(SeqCst),
            };
            ensure!(is_over, "it did not wait for #{name}");
            Ok(())
        })
    }

    /// Compares an outcome that has just been seen with the interpreter's.
    pub fn judge(
        &self,
        expected: &Expected,
        outcome: Result<Vec<u64>, Error>,
    ) -> anyhow::Result<()> {
        let causes = || each(expected.causes);
        match outcome {
            Err(error) if causes().any(|name| self.is_from(name, &error)) => {}
            Ok(values) if expected.causes == 0 => {
                ensure!(values.len() == expected.values.len(), "it gave {} elements", values.len());
                for (index, (value, right)) in values.iter().zip(&expected.values).enumerate() {
                    let right = right.unwrap_or(*value);
                    ensure!(*value == right, "element {index} is {value:#x}, and not {right:#x}");
                }
            }
            outcome => {
                let (outcome, causes) = (outcome.map(drop), causes().collect::<Vec<_>>());
                bail!("it gave {outcome:?}, where the lines that may fail it are {causes:?}");
            }
        }
        self.check_before(expected)
    }

    fn is_from(&self, name: Name, error: &Error) -> bool {
        let op = self.steps.iter().find(|step| step.line.name == name).map(|step| &step.line.op);
        match error.kind() {
            ErrorKind::Task => error.message().contains(&blame(name)),
            ErrorKind::Abandoned => matches!(op, Some(Op::Gate(Ending::Abrupt))),
            ErrorKind::Cancelled => matches!(op, Some(Op::Doom(_))),
            _ => false,
        }
    }

    fn verify(&self, patience: Duration) -> anyhow::Result<()> {
        // Last first: a fence that resolves too early then shows in those before it.
        for Step { line, expected, .. } in self.steps.iter().rev() {
            let Some(fence) = self.fences[line.name].get() else { continue };
            let thing = mem::take(&mut *lock(&self.things[line.name]));
            let outcome = fence.wait_timeout(patience).and_then(|()| match thing {
                Thing::Result(result) => result(),
                _ => Ok(Vec::new()),
            });
            self.judge(expected, outcome).with_context(|| line.to_string())?;
        }
        for Step { line, expected, .. } in self.steps.iter() {
            let has_run = self.has_run[line.name].load(SeqCst);
            let should = matches!(line.op, Op::Task { .. }) && expected.causes == 0;
            ensure!(has_run == should, "{line}: it {}", if should { "never ran" } else { "ran" });
            *lock(&self.things[line.name]) = Thing::Nothing;
        }
        lock(&self.progress).complaint.take().map_or(Ok(()), Err)?;
        self.stage.rigs.iter().try_for_each(|rig| {
            let (in_use, violations) = (rig.device.memory().in_use, rig.probe.violations());
            ensure!(in_use == 0, "{in_use} bytes are still in use");
            ensure!(violations.is_empty(), "the back end was misused: {violations:?}");
            Ok(())
        })
    }
}
