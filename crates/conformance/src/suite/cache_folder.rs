//! Whatever has happened to the cache's folder, a compile gives the right kernel.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, io};

use streamfence_core::{CacheStats, Device};
use tempfile::TempDir;

use super::caching::{assert_builds, numbered};
use crate::harness::Errand;
use crate::support::prelude::*;

scenarios![
    a_fresh_device_finds_the_image_in_a_private_folder,
    a_spoilt_entry_is_ignored_and_rebuilt.slow(),
    the_folder_keeps_to_its_limit,
    a_limit_of_zero_leaves_the_disk_alone,
    a_folder_that_cannot_be_made_loses_only_the_disk_cache,
    an_unwritable_folder_still_serves_its_entries,
    a_folder_that_others_can_write_to_is_not_used,
    what_belongs_to_another_user_is_not_used,
    eight_processes_share_a_folder.slow(),
];

pub(super) const ERRANDS: &[(&str, Errand)] = &[("share a cache", share_a_cache)];

/// The size limit for the processes that share a folder.
const LIMIT: &str = "STREAMFENCE_CONFORMANCE_CACHE_LIMIT";

/// A cache that holds one entry, for the number 1.
struct Cache<'a> {
    cx: &'a Context,
    path: PathBuf,
    entry: PathBuf,
    parent: TempDir,
}

impl<'a> Cache<'a> {
    fn new(cx: &'a Context) -> Outcome<Self> {
        if cx.backend()?.fingerprint(&numbered(1)).is_none() {
            return skip("the back end has no fingerprint, and so no disk cache");
        }
        let parent = tempfile::tempdir()?;
        let path = parent.path().join("not yet/thère");
        let mut cache = Self { cx, path, entry: PathBuf::new(), parent };
        assert_eq!(cache.build(1)?.disk_off, None);
        cache.entry = cache.files()?.pop().expect("the image should be stored");
        Ok(cache)
    }

    fn config(&self) -> Config {
        Config::default().cache_dir(&self.path)
    }

    /// Compiles on a fresh device, and checks the kernel.
    fn build(&self, number: u32) -> Outcome<CacheStats> {
        build(self.cx, self.config(), number)
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(&self.path)?.map(|item| Ok(item?.path())).collect()
    }

    fn bytes(&self) -> io::Result<u64> {
        self.files()?.iter().map(|file| Ok(fs::metadata(file)?.len())).sum()
    }
}

fn build(cx: &Context, config: Config, number: u32) -> Outcome<CacheStats> {
    cx.with(config, |rig| {
        assert_builds(&rig.device, number);
        let stats = rig.device.cache_stats();
        assert_eq!(stats.misses, rig.probe.calls(Call::Compile));
        Ok(stats)
    })
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

#[track_caller]
fn assert_off(stats: CacheStats, reason: &str) {
    let says_why = stats.disk_off.as_ref().is_some_and(|why| why.contains(reason));
    assert!(stats.misses == 1 && says_why, "expected a miss and {reason:?}: {stats:?}");
}

fn a_fresh_device_finds_the_image_in_a_private_folder(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    assert_eq!(fs::metadata(&cache.path)?.mode() & 0o777, 0o700);
    assert_eq!(fs::metadata(&cache.entry)?.mode() & 0o777, 0o600);
    let rig = cx.open_with(cache.config())?;
    assert_builds(&rig.device, 1);
    fs::remove_dir_all(&cache.path)?;
    assert_builds(&rig.device, 1);
    let stats = rig.device.cache_stats();
    assert_eq!((stats.disk_hits, stats.memory_hits, rig.probe.calls(Call::Compile)), (1, 1, 0));
    assert_builds(&rig.device, 2);
    assert_eq!(cache.files()?.len(), 1, "a folder that was removed is made again");
    Ok(())
}

fn a_spoilt_entry_is_ignored_and_rebuilt(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    let (entry, good) = (&cache.entry, fs::read(&cache.entry)?);
    cache.build(2)?;
    let other = cache.files()?.into_iter().find(|file| file != entry).expect("there are two");
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    let elsewhere = cache.parent.path().join("elsewhere");
    let spoilers: [(&str, &dyn Fn() -> io::Result<()>); 7] = [
        ("empty", &|| fs::write(entry, "")),
        ("truncated", &|| fs::write(entry, &good[..good.len() - 1])),
        ("damaged", &|| fs::write(entry, &flipped)),
        ("oversized", &|| File::options().write(true).open(entry)?.set_len(1 << 30)),
        ("another kernel's", &|| fs::copy(&other, entry).map(drop)),
        ("writable by others", &|| set_mode(entry, 0o666)),
        ("a link", &|| fs::rename(entry, &elsewhere).and_then(|()| symlink(&elsewhere, entry))),
    ];
    for (what, spoil) in spoilers {
        spoil()?;
        assert_eq!(cache.build(1)?.misses, 1, "an entry that is {what} was used");
        assert_eq!(cache.build(1)?.disk_hits, 1, "an entry that is {what} was not replaced");
    }
    Ok(())
}

fn the_folder_keeps_to_its_limit(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    let limit = cache.bytes()? * 5 / 2;
    for (number, hits) in [(2, 0), (1, 1), (3, 0), (1, 1), (2, 0)] {
        assert_eq!(build(cx, cache.config().disk_cache_limit(limit), number)?.disk_hits, hits);
        assert!(cache.bytes()? <= limit);
    }
    Ok(())
}

fn a_limit_of_zero_leaves_the_disk_alone(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    assert_off(build(cx, cache.config().disk_cache_limit(0), 1)?, "disk_cache_limit");
    assert!(cache.entry.exists());
    Ok(())
}

fn a_folder_that_cannot_be_made_loses_only_the_disk_cache(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    let device = cx.open_with(Config::default().cache_dir(cache.entry.join("in a file")))?.device;
    assert_builds(&device, 1);
    assert_builds(&device, 1);
    assert_off(device.cache_stats(), "in a file");
    Ok(())
}

fn an_unwritable_folder_still_serves_its_entries(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    let device = cx.open_with(cache.config())?.device;
    set_mode(&cache.path, 0o500)?;
    let attempt = || {
        // Root would write regardless. Capabilities belong to a thread, so this ends with it.
        #[cfg(target_os = "linux")]
        if let Ok(mut sets) = rustix::thread::capabilities(None) {
            sets.effective.remove(rustix::thread::CapabilitySet::DAC_OVERRIDE);
            let _ = rustix::thread::set_capabilities(None, sets);
        }
        if File::create(cache.path.join("trial")).is_ok() {
            return skip("this user can write to a read-only folder");
        }
        assert_builds(&device, 1);
        assert_builds(&device, 2);
        Ok(())
    };
    let outcome = thread::scope(|scope| scope.spawn(attempt).join().expect("it should not panic"));
    set_mode(&cache.path, 0o700)?;
    outcome?;
    assert_eq!(device.cache_stats().disk_hits, 1);
    assert_off(device.cache_stats(), "denied");
    assert_builds(&device, 3);
    assert_eq!((device.cache_stats().disk_off, cache.files()?.len()), (None, 2));
    Ok(())
}

fn a_folder_that_others_can_write_to_is_not_used(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    for (mode, number) in [(0o720, 1), (0o1707, 2)] {
        set_mode(&cache.path, mode)?;
        assert_off(cache.build(number)?, "other users can write");
    }
    assert_eq!(cache.files()?.len(), 1);
    set_mode(&cache.path, 0o755)?;
    assert_eq!(cache.build(1)?.disk_hits, 1);
    Ok(())
}

fn what_belongs_to_another_user_is_not_used(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    let stranger = Some(fs::metadata(&cache.path)?.uid() + 1);
    if chown(&cache.entry, stranger, None).is_err() {
        return skip("only root can give a file to another user");
    }
    assert_eq!(cache.build(1)?.misses, 1);
    chown(&cache.path, stranger, None)?;
    assert_off(cache.build(1)?, "another user");
    Ok(())
}

/// With no memory cache, every call reads the folder while the other processes change it.
fn share_a_cache(cx: &Context) -> Outcome {
    let limit = env::var(LIMIT).ok().and_then(|text| text.parse().ok()).expect("a limit is set");
    let config = Config::default().memory_cache_limit(0).disk_cache_limit(limit);
    let device = Device::new(cx.backend()?, config)?;
    for number in [1, 2, 2, 3, 3, 2] {
        assert_builds(&device, number);
        assert_eq!(device.cache_stats().disk_off, None);
    }
    Ok(())
}

fn eight_processes_share_a_folder(cx: &Context) -> Outcome {
    let cache = Cache::new(cx)?;
    // Room for two of the three, so that they evict too.
    let limit = cache.bytes()? * 5 / 2;
    in_parallel(8, |_| {
        let mut process = cx.errand(ERRANDS[0].0)?;
        process.env("STREAMFENCE_CACHE_DIR", &cache.path).env(LIMIT, limit.to_string());
        // Eight compilers may share one core.
        process.env("STREAMFENCE_CONFORMANCE_WATCHDOG", (8 * patience().as_secs() + 8).to_string());
        let output = process.stdin(Stdio::null()).output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    });
    let files = cache.files()?;
    assert!(cache.bytes()? <= limit && !files.contains(&cache.entry), "{files:?}");
    assert!(files.iter().all(|file| file.extension() == cache.entry.extension()), "{files:?}");
    Ok(())
}
