//! Which streams share the device.
//!
//! A GPU has a few hardware queues, which its streams share. Priority gets no stream past what is
//! ahead in its queue, so streams that may be in another's way keep that short. All this only guides
//! scheduling, so loom does not see it.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::util::sync::lock;

/// CUDA's default. With no more streams than this, none is in another's way.
const HARDWARE_QUEUES: usize = 8;
/// The host cannot feed more streams than this in short batches.
const THRONG: usize = 4 * HARDWARE_QUEUES;
/// More streams than this keep the device and the driver busy without overlap, which then only costs.
const MOST_OVERLAPPING: usize = 4;
/// A priority counts as in use for this many seconds after its last work.
const MEMORY: u64 = 5;

pub(crate) struct Traffic {
    origin: Instant,
    streams: AtomicUsize,
    /// Those with work in flight or held back at this moment, of the ones that [count](Presence::start).
    running: AtomicUsize,
    activity: Mutex<Activity>,
    /// What the activity comes to.
    most_urgent: AtomicI32,
    is_heavy: AtomicBool,
}

#[derive(Default)]
struct Activity {
    /// The second in which each priority in use last had work.
    priorities: BTreeMap<i32, u64>,
    /// The latest second, and how many streams have had work in it and in the one before.
    second: u64,
    busy: [usize; 2],
}

/// One stream's part in the traffic.
pub(super) struct Presence {
    traffic: Arc<Traffic>,
    priority: i32,
    /// When it last reported work. Once a second is enough, and keeps the lock off the launch path.
    second: Option<u64>,
    is_running: bool,
}

impl Traffic {
    pub(crate) fn new() -> Arc<Self> {
        let (streams, running, activity, most_urgent, is_heavy) = Default::default();
        Arc::new(Self { origin: Instant::now(), streams, running, activity, most_urgent, is_heavy })
    }

    /// A new stream's priority counts as in use, so that its first work finds the others ready.
    pub(super) fn join(self: &Arc<Self>, priority: i32) -> Presence {
        self.streams.fetch_add(1, Relaxed);
        self.report(priority, self.origin.elapsed().as_secs(), false);
        Presence { traffic: Arc::clone(self), priority, second: None, is_running: false }
    }

    fn report(&self, priority: i32, second: u64, has_work: bool) {
        let Activity { priorities, second: latest, busy } = &mut *lock(&self.activity);
        if second > *latest {
            (*busy, *latest) = ([0, if second == *latest + 1 { busy[0] } else { 0 }], second);
        }
        busy[0] += usize::from(has_work);
        priorities.insert(priority, *latest);
        priorities.retain(|_, last| *latest <= *last + MEMORY);
        self.most_urgent.store(priorities.keys().next().copied().unwrap_or(priority), Relaxed);
        self.is_heavy.store(busy[0].max(busy[1]) > HARDWARE_QUEUES, Relaxed);
    }
}

impl Presence {
    pub(super) fn note_work(&mut self, now: Instant) {
        let second = (now - self.traffic.origin).as_secs();
        if self.second.replace(second) != Some(second) {
            self.traffic.report(self.priority, second, true);
        }
    }

    /// Takes in that work is in flight. All streams share the count, so only those that it guides pay for it.
    #[inline]
    pub(super) fn start(&mut self, may_overlap: bool) {
        if !self.is_running && (may_overlap || self.is_outranked()) {
            self.is_running = true;
            self.traffic.running.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub(super) fn stop(&mut self) {
        if std::mem::take(&mut self.is_running) {
            self.traffic.running.fetch_sub(1, Relaxed);
        }
    }

    /// Whether no stream is likely to need the multiprocessors that waiting blocks would hold.
    pub(super) fn has_room_to_overlap(&self) -> bool {
        !self.is_outranked() && self.traffic.running.load(Relaxed) <= MOST_OVERLAPPING
    }

    /// Whether a more urgent stream has had work lately.
    pub(super) fn is_outranked(&self) -> bool {
        self.traffic.most_urgent.load(Relaxed) < self.priority
    }

    /// Whether it is outranked, or more streams have had work lately than there are queues.
    pub(super) fn is_competing(&self) -> bool {
        self.is_outranked() || (self.traffic.is_heavy.load(Relaxed) && self.shares_a_queue())
    }

    pub(super) fn is_in_throng(&self) -> bool {
        self.traffic.running.load(Relaxed) > THRONG
    }

    pub(super) fn shares_a_queue(&self) -> bool {
        self.traffic.streams.load(Relaxed) > HARDWARE_QUEUES
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        self.stop();
        self.traffic.streams.fetch_sub(1, Relaxed);
    }
}

#[cfg(all(test, not(streamfence_loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_stream_is_outranked_while_a_more_urgent_one_has_had_work_lately() {
        let traffic = Traffic::new();
        let at = |seconds| traffic.origin + Duration::from_secs(seconds);
        let [mut low, mut middle, mut high] = [1, 0, -3].map(|priority| traffic.join(priority));
        assert_eq!([&low, &middle, &high].map(Presence::is_outranked), [true, true, false]);
        middle.note_work(at(100));
        low.note_work(at(100 + MEMORY));
        assert_eq!([&low, &middle].map(Presence::is_outranked), [true, false]);
        low.note_work(at(101 + MEMORY));
        assert!(!low.is_outranked());
        high.note_work(at(200));
        assert_eq!([&low, &middle, &high].map(Presence::is_outranked), [true, true, false]);
    }

    #[test]
    fn streams_of_one_priority_compete_only_while_many_have_work() {
        let traffic = Traffic::new();
        let mut streams: Vec<_> = (0..100).map(|_| traffic.join(0)).collect();
        let mut competes_after = |seconds, busy| {
            let now = traffic.origin + Duration::from_secs(seconds);
            streams[..busy].iter_mut().for_each(|stream: &mut Presence| stream.note_work(now));
            streams[0].is_competing()
        };
        let [few, many] = [HARDWARE_QUEUES, HARDWARE_QUEUES + 1];
        let work = [(100, few), (100, few), (101, many), (102, 1), (103, 1), (104, many), (106, 1)];
        let found = work.map(|(seconds, busy)| competes_after(seconds, busy));
        assert_eq!(found, [false, false, true, true, false, true, false]);
    }

    #[test]
    fn a_throng_is_of_outranked_streams_that_are_running_now() {
        let traffic = Traffic::new();
        let mut streams: Vec<_> = (0..=THRONG).map(|_| traffic.join(0)).collect();
        streams.iter_mut().for_each(|stream| stream.start(false));
        assert!(!streams[0].is_in_throng());
        let _urgent = traffic.join(-1);
        streams.iter_mut().for_each(|stream| stream.start(false));
        assert!(streams[0].is_in_throng());
        streams[1].stop();
        streams[0].start(false);
        assert!(!streams[0].is_in_throng());
    }

    #[test]
    fn overlap_depends_on_the_streams_that_are_running_now_and_on_urgent_ones() {
        let traffic = Traffic::new();
        let mut streams: Vec<_> = (0..100).map(|_| traffic.join(0)).collect();
        streams.iter_mut().for_each(|stream| stream.note_work(traffic.origin));
        let mut has_room_beside = |running| {
            streams[..running].iter_mut().for_each(|stream| stream.start(true));
            streams[running..].iter_mut().for_each(Presence::stop);
            streams[0].has_room_to_overlap()
        };
        let [few, many] = [MOST_OVERLAPPING, MOST_OVERLAPPING + 1];
        assert_eq!(
            [few, few, many, 1, 100].map(&mut has_room_beside),
            [true, true, false, true, false]
        );
        streams.truncate(few);
        assert!(streams[0].has_room_to_overlap());
        let _urgent = traffic.join(-1);
        assert!(!streams[0].has_room_to_overlap());
    }

    #[test]
    fn only_live_streams_share_queues() {
        let traffic = Traffic::new();
        let mut streams: Vec<_> = (0..=HARDWARE_QUEUES).map(|_| traffic.join(0)).collect();
        assert!(streams[0].shares_a_queue());
        streams.pop();
        assert!(!streams[0].shares_a_queue());
    }
}
