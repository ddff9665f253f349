//! The drivers' interprocess events, by which a waiting stream sees the exporter's work end.
//!
//! They are a short cut. The socket still brings every outcome, so whatever fails here is dropped
//! silently. No stream waits for such an event natively, since nothing could release it if the
//! exporter died: a helper polls it.
//!
//! Making and destroying them is slow, so an exporting stream has one, its beacon, and records it
//! again for each fence that is asked about. An earlier fence is then seen late, but never early.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::handle::Token;
use super::importer::Exporter;
use super::system;
use super::wire::Light;
use crate::exit::Visit;
use crate::fence::{Progress, Source};
use crate::forecast::Forecast;
use crate::helpers::Crew;
use crate::native::{Event, NativeStream};
use crate::server::Lane;
use crate::sync::lock;
use crate::{Fence, StreamOptions, WaitPolicy};

/// A shorter wait is over before asking would pay.
const PATIENCE: Duration = Duration::from_millis(1);
/// Between polls, when the end is not expected.
pub(super) const SLOW_POLL: Duration = Duration::from_millis(100);
/// The other processes' beacons that one stream keeps open.
const MOST_OPENED: usize = 8;

/// A stream's own beacon, and those that it has opened. It has none once it has ended.
pub(crate) struct Beacons(Mutex<Option<Kept>>);

#[derive(Default)]
pub(crate) struct Kept {
    own: Option<Beacon>,
    opened: HashMap<Token, Event>,
    forecast: Forecast,
}

struct Beacon {
    light: Light,
    event: Event,
    /// It only waits and records, so that the event stands right behind a fence that is issued.
    stream: NativeStream,
}

impl Drop for Beacon {
    fn drop(&mut self) {
        self.stream.quiesce();
    }
}

impl Beacons {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Some(Kept::default())))
    }

    /// The stream has ended. Gives the events, if it has any, whose destruction may stall the device.
    pub(crate) fn end(&self) -> Option<Kept> {
        lock(&self.0).take().filter(|kept| kept.own.is_some() || !kept.opened.is_empty())
    }

    fn with<T>(&self, calls: impl FnOnce(&mut Kept) -> Option<T>) -> Option<T> {
        let _visit = Visit::begin()?;
        lock(&self.0).as_mut().and_then(calls)
    }
}

/// Records a beacon behind an issued fence that can only pass, for an importer on this device.
pub(super) fn light(fence: &Fence, identity: &str) -> Option<Light> {
    let Source::Stream(lane, _) = fence.source() else { return None };
    let lane = lane.upgrade()?;
    let Progress::Issued(issued, Ok(())) = fence.progress(lane.server.kin) else { return None };
    let driver = &lane.server.driver;
    lane.beacons.with(|kept| {
        driver.shared_identity().ok().filter(|ours| ours == identity)?;
        if kept.own.is_none() && lane.server.may_share_events() {
            let (event, handle) = Event::shared(driver).ok()??;
            let stream = NativeStream::new(driver, &StreamOptions::default()).ok()?;
            let light = Light { beacon: system::random().ok()?, handle };
            kept.own = Some(Beacon { light, event, stream });
        }
        let Beacon { light, event, stream } = kept.own.as_ref()?;
        stream.wait_as_guest(&issued).and_then(|()| stream.record_as_guest(event)).ok()?;
        Some(*light)
    })
}

/// Where an imported fence comes from.
pub(crate) struct Import {
    pub(super) exporter: Weak<Exporter>,
    pub(super) request: u64,
    pub(super) is_sought: AtomicBool,
}

/// `lane` is held by `fence` and about to park. If that is imported, has a helper look for its end.
pub(crate) fn look_out(fence: &Fence, lane: &Arc<Lane>) {
    if let Source::Process(import) = fence.source()
        && lane.server.info.capabilities.shared_events
        && lane.server.config.wait_policy != WaitPolicy::Sleep
        && !import.is_sought.swap(true, Relaxed)
    {
        let (fence, lane, start) = (fence.clone(), Arc::clone(lane), Instant::now());
        Crew::Background.try_spawn(move || _ = follow(&fence, &lane, start));
    }
}

fn follow(fence: &Fence, lane: &Lane, start: Instant) -> Option<()> {
    let Source::Process(import) = fence.source() else { return None };
    let is_open_after = |pause| !fence.resolves_within(pause) && lane.check_aborted().is_ok();
    let server = &lane.server;
    is_open_after(PATIENCE).then_some(())?;
    let identity = lane.beacons.with(|_| server.driver.shared_identity().ok())?;
    let light = import
        .exporter
        .upgrade()?
        .seek(import.request, identity, || is_open_after(Duration::ZERO))?;
    let mut lookout = lane.beacons.with(|Kept { opened, forecast, .. }| {
        if !opened.contains_key(&light.beacon) && server.may_share_events() {
            if opened.len() == MOST_OPENED {
                server.unshare_events(Kept { opened: mem::take(opened), ..Kept::default() });
            }
            // SAFETY: the exporter has recorded it, on the device that we named.
            opened.insert(light.beacon, unsafe { Event::open(&server.driver, &light.handle) }?);
        }
        Some(forecast.lookout(start))
    })?;
    loop {
        if lane.beacons.with(|kept| kept.opened.get(&light.beacon)?.glance())? {
            fence.resolve(Ok(()));
        }
        if !is_open_after(lookout.pause().map_or(SLOW_POLL, |pause| pause.min(SLOW_POLL))) {
            return lock(&lane.beacons.0).as_mut().map(|kept| kept.forecast.note(start));
        }
    }
}
