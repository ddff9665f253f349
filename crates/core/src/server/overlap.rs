//! Getting hot kernels their [second forms](SecondForm), away from the launch path.
//!
//! One helper makes their images in turn. Once it has run out, they are loaded together.

use std::collections::VecDeque;
use std::mem;
use std::panic::catch_unwind;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::{Lane, Server};
use crate::backend::{KernelInfo, RawKernel, SecondForm};
use crate::driver::{Driver, NativeModule};
use crate::util::exit::{ExitGuard, holding_exit};
use crate::util::helpers::HelperPool;
use crate::util::report;
use crate::util::sync::lock;
use crate::{Error, ErrorKind, Fence, LaunchConfig, Result};

/// For each multiprocessor. A larger grid hides the start of the next by itself.
const MOST_BLOCKS: u64 = 16;
/// The same where there may be branches, since one's waiting blocks are in the way of the others.
const MOST_BLOCKS_IN_BRANCHES: u64 = 4;
/// Finding the device busy takes a look at its streams, so on average it is done no more often.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);
/// So many looks can be saved up. Otherwise a stream that always starts just before the device falls
/// idle would take the turn of the one that finds it so.
const SAVED_LOOKS: u32 = 16;

/// One kernel's second form.
pub(super) struct Second {
    form: SecondForm,
    /// The first form's threads and shared memory, unless it is a transfer's. A second form that
    /// cannot take all of its launches is not used.
    limits: Option<(u32, usize)>,
    is_wanted: AtomicBool,
    kernel: OnceLock<RawKernel>,
    module: Mutex<Module>,
}

#[derive(Default)]
enum Module {
    #[default]
    NotYet,
    Loaded(#[expect(dead_code, reason = "dropping it unloads it")] NativeModule),
    /// With the first form.
    Gone,
}

impl Second {
    pub(super) fn new(form: SecondForm, first: Option<&KernelInfo>) -> Arc<Self> {
        let limits = first.map(|info| (info.threads_per_block, info.static_shared_bytes));
        let (is_wanted, kernel, module) = Default::default();
        Arc::new(Self { form, limits, is_wanted, kernel, module })
    }

    /// It lasts as long as the first form.
    #[inline]
    pub(super) fn kernel(&self) -> Option<RawKernel> {
        self.kernel.get().copied()
    }

    pub(super) fn unload(&self) {
        *lock(&self.module) = Module::Gone;
    }

    /// A fault in the making costs only this kernel's overlap.
    fn make(&self) -> Result<Option<Vec<u8>>> {
        let made = holding_exit(|| Ok(catch_unwind(|| self.form.make())))?;
        made.unwrap_or_else(|panic| Err(Error::panicked(ErrorKind::Compile, "the back end", panic)))
    }

    fn load(&self, driver: &Arc<Driver>, image: &[u8]) -> Result<()> {
        let (kept @ Module::NotYet, Some(_guard)) = (&mut *lock(&self.module), ExitGuard::begin())
        else {
            return Ok(());
        };
        // SAFETY: the back end made the image.
        let module = unsafe { NativeModule::from_image(driver, image) }?;
        let info = module.find_kernel(self.form.symbol())?;
        let fits = |(threads, shared)| {
            info.threads_per_block >= threads && info.static_shared_bytes <= shared
        };
        if self.limits.is_none_or(fits) {
            *kept = Module::Loaded(module);
            self.kernel.get_or_init(|| info.handle);
        }
        Ok(())
    }
}

/// The second forms on their way.
///
/// A load waits for every running kernel, and keeps launches out meanwhile. If a kernel were waiting
/// for one of those, neither would end. So only a stream that is at rest begins a load. It sets
/// `is_loading`, and then sees under each other lane's lock that this has nothing on the device. An issuer
/// that starts later has taken that lock, finds the flag, and is held until the end. Other servers and
/// libraries on the device go unseen.
#[derive(Default)]
pub(super) struct SecondForms {
    /// Both change under the state's lock.
    is_ready: AtomicBool,
    is_loading: AtomicBool,
    loads: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// While there is any, a helper is making the first.
    wanted: VecDeque<Arc<Second>>,
    made: Vec<(Arc<Second>, Vec<u8>)>,
    loading: Option<Fence>,
    looks: Looks,
}

#[derive(Default)]
struct Looks {
    /// When those taken so far will have been earned back.
    repaid: Option<Instant>,
}

impl Looks {
    /// Takes one, unless there have been too many lately.
    fn take(&mut self, now: Instant) -> bool {
        let repaid = self.repaid.map_or(now, |repaid| repaid.max(now)) + LOOK_INTERVAL;
        let is_allowed = repaid - now <= SAVED_LOOKS * LOOK_INTERVAL;
        if is_allowed {
            self.repaid = Some(repaid);
        }
        is_allowed
    }
}

impl Server {
    /// Whether a launch of this shape could gain from a second form.
    #[inline]
    pub(super) fn is_small(&self, config: &LaunchConfig, may_branch: bool) -> bool {
        let most = if may_branch { MOST_BLOCKS_IN_BRANCHES } else { MOST_BLOCKS };
        let blocks = config.grid.iter().fold(1u64, |all, &side| all.saturating_mul(side.into()));
        blocks <= most * u64::from(self.info.processors)
            && config.cluster.is_none()
            && !config.cooperative
    }

    /// The same in a recorded graph, or whether a launch that opts in can overlap there.
    pub(super) fn suits_overlap(&self, config: &LaunchConfig) -> bool {
        if config.overlap { !config.cooperative } else { self.is_small(config, true) }
    }

    /// Takes in that a kernel is hot.
    pub(super) fn want(&self, second: &Arc<Second>) {
        if second.is_wanted.swap(true, Relaxed) {
            return;
        }
        let mut state = lock(&self.second_forms.state);
        state.wanted.push_back(Arc::clone(second));
        if state.wanted.len() == 1 {
            drop(state);
            let forms = Arc::downgrade(&self.second_forms);
            let work = move || while forms.upgrade().is_some_and(|all| all.make_one()) {};
            HelperPool::Background.spawn_for(self.id, work);
        }
    }

    /// It grows whenever more second forms may be there.
    pub(super) fn loads(&self) -> u64 {
        self.second_forms.loads.load(Acquire)
    }

    /// What a stream must wait for before it issues anything. One that is at rest may begin a load.
    #[inline]
    pub(super) fn load_ahead_of(
        &self,
        lane: &Lane,
        is_at_rest: impl FnOnce() -> bool,
    ) -> Option<Fence> {
        let SecondForms { is_ready, is_loading, .. } = &*self.second_forms;
        match is_ready.load(Relaxed) && is_at_rest() {
            true => self.try_to_load(lane),
            false => {
                is_loading.load(Relaxed).then(|| lock(&self.second_forms.state).loading.clone())?
            }
        }
    }

    #[cold]
    fn try_to_load(&self, lane: &Lane) -> Option<Fence> {
        let SecondForms { is_ready, is_loading, state, .. } = &*self.second_forms;
        let mut state = lock(state);
        if state.loading.is_some() || !is_ready.load(Relaxed) || !state.looks.take(Instant::now()) {
            return state.loading.clone();
        }
        is_loading.store(true, Relaxed);
        if !self.is_idle_but_for(Some(lane.id)) {
            is_loading.store(false, Relaxed);
            return None;
        }
        is_ready.store(false, Relaxed);
        let ((signal, loaded), made) = (Fence::manual(), mem::take(&mut state.made));
        state.loading = Some(loaded.clone());
        drop(state);
        let (forms, driver) = (Arc::clone(&self.second_forms), Arc::clone(&self.driver));
        HelperPool::Server.spawn(move || {
            forms.load(&driver, made);
            signal.complete();
        });
        Some(loaded)
    }
}

impl SecondForms {
    /// Returns whether more are wanted.
    fn make_one(&self) -> bool {
        let second = Arc::clone(&lock(&self.state).wanted[0]);
        let image =
            second.make().inspect_err(|error| report::overlap_refused(second.form.symbol(), error));
        let mut state = lock(&self.state);
        state.wanted.pop_front();
        state.made.extend(image.ok().flatten().map(|image| (second, image)));
        // Each load changes the chains' wiring, so it waits until all that is wanted has been made.
        self.is_ready.store(state.wanted.is_empty() && !state.made.is_empty(), Relaxed);
        !state.wanted.is_empty()
    }

    fn load(&self, driver: &Arc<Driver>, made: Vec<(Arc<Second>, Vec<u8>)>) {
        for (second, image) in made {
            if let Err(error) = second.load(driver, &image) {
                report::overlap_refused(second.form.symbol(), &error);
            }
        }
        self.loads.fetch_add(1, Release);
        let mut state = lock(&self.state);
        state.loading = None;
        self.is_loading.store(false, Relaxed);
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use super::*;

    /// Whether each of two streams may look, in 1,000 rounds. The second asks 200 µs after the first.
    fn turns(round: Duration) -> [usize; 2] {
        let (mut looks, start, mut taken) = (Looks::default(), Instant::now(), [0; 2]);
        for begins in (0..1000).map(|number| start + number * round) {
            taken[0] += usize::from(looks.take(begins));
            taken[1] += usize::from(looks.take(begins + Duration::from_micros(200)));
        }
        taken
    }

    #[test]
    fn a_look_just_before_the_device_falls_idle_does_not_keep_out_the_next() {
        assert_eq!(turns(20 * LOOK_INTERVAL), [1000, 1000]);
        let [first, second] = turns(Duration::from_micros(1130));
        assert!(second > 100 && first + second <= 1130 + SAVED_LOOKS as usize, "{first} {second}");
    }
}
