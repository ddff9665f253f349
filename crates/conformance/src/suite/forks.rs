//! In a forked child, everything works or blames the fork. Nothing hangs, and the parent goes on.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use streamfence_core::Device;

use super::caching::numbered;
use crate::kernels::CACHED;
use crate::support::prelude::*;

scenarios![
    inherited_handles_work_or_name_the_fork.alone(),
    a_child_of_a_parent_without_a_device_opens_one.alone(),
    a_child_of_a_parent_that_only_looked_opens_one_or_names_the_fork.alone(),
    a_fork_in_the_middle_of_a_compile_hangs_nobody.alone(),
];

fn fork(child: impl FnOnce() -> Outcome) -> Outcome {
    // SAFETY: the child uses only the allocator, standard error and the library, whose behaviour
    // after a fork is under test. It never returns from here.
    let id = unsafe { libc::fork() };
    if id == 0 {
        // SAFETY: these two take plain numbers.
        unsafe {
            libc::alarm(patience().as_secs().max(1) as u32);
            libc::_exit(child().is_err().into());
        }
    }
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    if id < 0 || unsafe { libc::waitpid(id, &mut status, 0) } != id {
        return Err(io::Error::last_os_error().into());
    }
    let status = ExitStatus::from_raw(status);
    assert_ne!(status.signal(), Some(libc::SIGALRM), "the child hung, in the last step above");
    assert!(status.success(), "the child ended with {status}");
    Ok(())
}

#[track_caller]
fn works_or_names_the_fork<T>(step: &str, attempt: impl FnOnce() -> Result<T>) {
    eprintln!("in the child: {step}");
    if let Err(error) = attempt() {
        assert_mentions(&error, &["fork"]);
    }
}

fn open_and_use(cx: &Context) -> Result<()> {
    let stream = Device::new(cx.backend()?, Config::default())?.stream()?;
    let data = random::<u32>(LEN);
    assert_same(&read(&stream, &stream.upload(&data)?)?, &data);
    stream.host_task(|| Ok(()))?;
    receive(&watch(&stream.fence()))
}

fn inherited_handles_work_or_name_the_fork(cx: &Context) -> Outcome {
    let rig = cx.open()?;
    let ([stream, held], data) = (rig.streams(), random(LEN));
    let mut buffer = stream.upload(&data)?;
    receive(&watch(&stream.fence()))?;
    let gate = Gate::on_host(&held)?;
    let (open, download) = (held.fence(), held.download(&buffer)?);
    let (mut only_handle, recording) = (stream.zeros::<u32>(LEN)?, rig.device.record()?);

    fork(|| {
        works_or_names_the_fork("launch", || rig.step(&stream, &mut only_handle, 1));
        works_or_names_the_fork("download", || read(&stream, &only_handle));
        works_or_names_the_fork("alloc", || stream.alloc::<u8>(100 * MIB));
        works_or_names_the_fork("synchronize", || stream.synchronize());
        works_or_names_the_fork("wait", || open.wait_sync());
        works_or_names_the_fork("await", || block_on(open.clone()));
        works_or_names_the_fork("callback", || receive(&watch(&open)));
        works_or_names_the_fork("collect", || download.wait_sync());
        works_or_names_the_fork("stream", || rig.device.stream());
        let recorded = rig.step(&recording.stream(), &mut only_handle, 1);
        assert_mentions(&assert_fails(recorded, ErrorKind::Unavailable), &["fork"]);
        works_or_names_the_fork("trim", || rig.device.trim());
        works_or_names_the_fork("shutdown", || rig.device.shutdown(Duration::MAX));
        works_or_names_the_fork("open", || open_and_use(cx));
        eprintln!("in the child: drop");
        drop((only_handle, open));
        Ok(())
    })?;

    gate.open();
    rig.step(&stream, &mut buffer, 1)?;
    assert_holds(&held, &buffer, &stepped(&data, [1]));
    Ok(())
}

fn a_child_of_a_parent_without_a_device_opens_one(cx: &Context) -> Outcome {
    fork(|| Ok(open_and_use(cx)?))?;
    Ok(open_and_use(cx)?)
}

fn a_child_of_a_parent_that_only_looked_opens_one_or_names_the_fork(cx: &Context) -> Outcome {
    // This starts the driver, as listing devices does, but no server.
    drop(cx.backend()?);
    fork(|| {
        works_or_names_the_fork("open", || open_and_use(cx));
        Ok(())
    })?;
    Ok(open_and_use(cx)?)
}

fn a_fork_in_the_middle_of_a_compile_hangs_nobody(cx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    let config = Config::default().cache_dir(folder.path().join("cache"));
    let (rig, options) = (cx.open_with(config.clone())?, numbered(3));
    let (signal, until) = Fence::manual();
    rig.probe.stall_next(Call::Compile, until);
    let pending = rig.device.compile_async(CACHED.1, &options);
    eventually("the compile starts", || rig.probe.calls(Call::Compile) == 1);

    fork(|| {
        let awaited = |device: &Device| device.compile_async(CACHED.1, &options).wait_sync();
        works_or_names_the_fork("compile", || rig.device.compile_with(CACHED.1, &options));
        works_or_names_the_fork("await", || awaited(&rig.device));
        works_or_names_the_fork("wait", || pending.fence().wait_sync());
        assert_eq!(rig.device.cache_stats().misses, 0);
        works_or_names_the_fork("open", || awaited(&Device::new(cx.backend()?, config)?));
        Ok(())
    })?;

    signal.complete();
    assert_eq!(super::caching::number(&pending.wait_sync()?)?, 3);
    Ok(())
}
