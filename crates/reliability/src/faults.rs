//! Fault injection: each back-end call of the [tour](crate::tour) goes wrong in turn, in each way.
//!
//! The scene must then give right results or the injected error. Every fence must resolve, and each
//! native object must be destroyed exactly once.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;
use std::{panic, thread};

use anyhow::{Context, anyhow, ensure};
use fastrand::Rng;
use streamfence::{Config, Error, ErrorKind};
use streamfence_conformance::{Call, Probe};

use crate::rig::{Factory, PATIENCE, eventually};
use crate::tour::{SCENES, Scene, Set};

/// In each injected error, and in the instrumented back end's panics.
const INJECTED: &str = "on purpose";
/// Polling repeats this call for as long as the device takes, and each time is like the last.
const MOST_QUERIES: usize = 40;

static PANICKED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Options {
    /// Tries only this many occurrences of each call in each scene, chosen by the seed.
    #[arg(long)]
    most: Option<usize>,
    /// Plays only this scene.
    #[arg(long, value_parser = SCENES.iter().map(|scene| scene.name).collect::<Vec<_>>())]
    scene: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Refuses,
    KeepsRefusing,
    RunsOutOfMemory,
    LosesTheDevice,
    Panics,
}

#[derive(Clone, Copy, Debug)]
struct Fault {
    call: Call,
    occurrence: u64,
    way: Way,
}

impl Way {
    fn all_for(call: Call) -> impl Iterator<Item = Self> {
        let all = [
            Self::Refuses,
            Self::KeepsRefusing,
            Self::RunsOutOfMemory,
            Self::LosesTheDevice,
            Self::Panics,
        ];
        all.into_iter().filter(move |way| match way {
            Self::RunsOutOfMemory => matches!(call, Call::Allocate | Call::AllocatePinned),
            // A server that cannot tell that the device has stopped leaks, since nothing else is safe.
            Self::KeepsRefusing => call != Call::SynchronizeStream,
            _ => true,
        })
    }
}

impl Fault {
    fn plan(self, probe: &Probe) {
        let Self { call, occurrence, way } = self;
        let error = |kind| Error::new(kind, format!("{call:?} fails {INJECTED}"));
        let once = occurrence..=occurrence;
        match way {
            Way::Refuses => probe.fail(call, once, error(ErrorKind::Driver)),
            Way::KeepsRefusing => probe.fail(call, occurrence.., error(ErrorKind::Driver)),
            Way::RunsOutOfMemory => probe.fail(call, once, error(ErrorKind::OutOfMemory)),
            Way::LosesTheDevice => probe.fail(call, once, error(ErrorKind::DeviceLost)),
            Way::Panics => probe.panic(call, once),
        }
    }
}

pub fn run(device: &str, seed: u64, options: &Options) -> anyhow::Result<()> {
    let usual = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !panic.payload_as_str().is_some_and(|text| text.contains(INJECTED)) {
            PANICKED.store(true, Relaxed);
            usual(panic);
        }
    }));
    let (start, mut random) = (Instant::now(), Rng::with_seed(seed));
    let (factory, cache) = (Arc::new(Factory::new(device)?), tempfile::tempdir()?);
    let config = Config::default().cache_dir(cache.path().join("kernels"));
    let (mut struck, mut errors, mut methods) = (0, 0, BTreeSet::new());
    for scene in
        SCENES.iter().filter(|scene| options.scene.as_ref().is_none_or(|name| name == scene.name))
    {
        let rehearsal = supervise(&factory, scene, &config, None).context(scene.name)?;
        for (&call, &count) in Call::ALL.iter().zip(&rehearsal.calls) {
            let most = options.most.unwrap_or(if call == Call::QueryEvent {
                MOST_QUERIES
            } else {
                usize::MAX
            });
            for way in Way::all_for(call) {
                for occurrence in random.choose_multiple(0..count, most.min(count as usize)) {
                    let fault = Fault { call, occurrence, way };
                    let played = supervise(&factory, scene, &config, Some(fault))
                        .with_context(|| format!("--scene {}, with {fault:?}", scene.name))?;
                    // Timing decides how often some calls are made.
                    if played.was_struck_by(fault) {
                        struck += 1;
                        errors += u64::from(played.gave_error);
                        methods.insert(call);
                    }
                }
            }
        }
    }
    let unreached: Vec<_> = Call::ALL.iter().filter(|call| !methods.contains(call)).collect();
    println!(
        "faults: {struck} faults in {} methods were survived on {}, in {:.1?}; {errors} gave the \
         injected error, and the rest right results. Not reached: {unreached:?}",
        methods.len(),
        factory.spec,
        start.elapsed()
    );
    ensure!(errors > 0, "no fault had any effect");
    Ok(())
}

struct Played {
    /// In the order of [`Call::ALL`], from the scene's start to the server's end.
    calls: Vec<u64>,
    gave_error: bool,
}

impl Played {
    fn was_struck_by(&self, fault: Fault) -> bool {
        Call::ALL
            .iter()
            .zip(&self.calls)
            .any(|(call, count)| *call == fault.call && *count > fault.occurrence)
    }
}

fn supervise(
    factory: &Arc<Factory>,
    scene: &'static Scene,
    config: &Config,
    fault: Option<Fault>,
) -> anyhow::Result<Played> {
    let (factory, mut config) = (Arc::clone(factory), (scene.configure)(config.clone()));
    // The compiler is slow, so it runs only where its own call is what counts.
    if fault.is_none_or(|fault| fault.call == Call::Compile) {
        config = config.disk_cache_limit(0);
    }
    let (sender, outcome) = mpsc::channel();
    thread::spawn(move || drop(sender.send(play(&factory, scene, config, fault))));
    let played = outcome
        .recv_timeout(2 * PATIENCE)
        .map_err(|cause| anyhow!("the scene did not end: {cause}"))?;
    ensure!(!PANICKED.load(Relaxed), "a thread panicked");
    played
}

fn play(
    factory: &Factory,
    scene: &Scene,
    config: Config,
    fault: Option<Fault>,
) -> anyhow::Result<Played> {
    let set = Set::new(factory, config)?;
    let probe = set.rig.probe.clone();
    let counts = || Call::ALL.iter().map(|call| probe.calls(*call));
    let before: Vec<_> = counts().collect();
    fault.inspect(|fault| fault.plan(&probe));

    let gave_error = match (scene.play)(&set) {
        Ok(()) => false,
        Err(error)
            if error.downcast_ref::<Error>().is_some_and(|e| e.message().contains(INJECTED)) =>
        {
            true
        }
        Err(error) => return Err(error),
    };
    let played = || Played {
        calls: counts().zip(&before).map(|(now, before)| now - before).collect(),
        gave_error,
    };
    let is_fatal = |fault: &Fault| matches!(fault.way, Way::LosesTheDevice | Way::Panics);
    if fault.filter(is_fatal).is_some_and(|fault| played().was_struck_by(fault)) {
        // The call may still be under way, on another thread.
        let health = || set.rig.device.health().map_err(|error| error.kind());
        eventually("the device does not read as lost", || health() == Err(ErrorKind::DeviceLost))?;
    }
    set.strike()?;
    Ok(played())
}
