//! Doing nothing, and waiting, cost next to no CPU. The whole process is measured.

use std::time::Instant;

use crate::support::prelude::*;

scenarios![
    an_idle_device_takes_no_cpu.alone(),
    waiting_for_a_long_kernel_takes_little_cpu.alone(),
    awaiting_and_holding_take_little_cpu.alone(),
];

pub(super) fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for the write.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// One window may catch a thread's last spin or a driver's start. Polling shows in all of them.
#[track_caller]
fn assert_share_of_a_core(most_percent: f64) {
    thread::sleep(10 * MOMENT);
    let mut shares = Vec::new();
    for _ in 0..3 {
        let (start, used) = (Instant::now(), cpu_time());
        thread::sleep(Duration::from_secs(2));
        let share = 100.0 * (cpu_time() - used).div_duration_f64(start.elapsed());
        if share <= most_percent {
            return;
        }
        shares.push(share);
    }
    panic!("the process took {shares:.2?}% of a core, and may take {most_percent}%");
}

fn an_idle_device_takes_no_cpu(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let streams = rig.streams::<4>();
    let mut buffer = streams[0].upload(&[1; LEN])?;
    (0..400).try_for_each(|key| rig.step(&streams[key as usize / 100], &mut buffer, key))?;
    receive(&watch(&streams[3].fence()))?;
    assert_share_of_a_core(0.2);
    Ok(())
}

fn waiting_for_a_long_kernel_takes_little_cpu(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let [stream] = rig.streams();
    let gate = rig.drowsy_gate(&stream)?;
    let waiter = thread::spawn(move || stream.synchronize());
    assert_share_of_a_core(3.0);
    assert!(!waiter.is_finished(), "the wait ended early");
    gate.open();
    Ok(waiter.join().unwrap()?)
}

fn awaiting_and_holding_take_little_cpu(cx: &Context) -> Outcome {
    let rig = cx.open_with(Config::default().queue_commands(4))?;
    let [running, held] = rig.streams();
    let gates = [rig.drowsy_gate(&running)?, Gate::on_host(&held)?];
    let called_back = watch(&running.fence());
    let awaiter = thread::spawn(move || block_on(running.fence()));
    let submitter = thread::spawn(move || (0..10).try_for_each(|_| held.zeros::<u8>(1).map(drop)));
    assert_share_of_a_core(3.0);
    assert!(!awaiter.is_finished() && !submitter.is_finished(), "a wait ended early");
    drop(gates);
    awaiter.join().unwrap()?;
    submitter.join().unwrap()?;
    Ok(receive(&called_back)?)
}
