//! Where the cache is, and how large it may grow.

use std::ffi::OsString;
use std::path::{self, PathBuf};

use crate::Config;

const VARIABLE: &str = "STREAMFENCE_CACHE_DIR";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    folder: Option<PathBuf>,
    pub(crate) disk_bytes: u64,
    pub(crate) memory_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { folder: None, disk_bytes: 512 << 20, memory_bytes: 64 << 20 }
    }
}

impl Config {
    /// The folder for compiled kernels, which is made when first needed. It must belong to this
    /// user, and nobody else may be able to write to it.
    ///
    /// The default is `STREAMFENCE_CACHE_DIR`, where `off` means none, or else `streamfence` in the
    /// user's cache folder.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache.folder = Some(folder.into());
        self
    }

    /// The most bytes of compiled kernels on disk. 512 MiB by default; 0 leaves the disk alone.
    pub fn disk_cache_limit(mut self, bytes: u64) -> Self {
        self.cache.disk_bytes = bytes;
        self
    }

    /// The most bytes of compiled kernels in host memory. 64 MiB by default; 0 keeps none.
    pub fn memory_cache_limit(mut self, bytes: usize) -> Self {
        self.cache.memory_bytes = bytes;
        self
    }
}

impl Settings {
    /// The folder, or why there is none.
    pub(crate) fn folder(
        &self,
        environment: impl Fn(&str) -> Option<OsString>,
    ) -> Result<PathBuf, String> {
        if self.disk_bytes == 0 {
            return Err("`Config::disk_cache_limit` is 0".into());
        }
        let variable = |name| environment(name).filter(|value| !value.is_empty());
        let root = |name| variable(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let folder = match (&self.folder, variable(VARIABLE)) {
            (Some(folder), _) => folder.clone(),
            (None, Some(word)) if word.eq_ignore_ascii_case("off") => {
                return Err(format!("{VARIABLE} is `off`"));
            }
            (None, Some(folder)) => folder.into(),
            (None, None) => {
                let caches = if cfg!(windows) {
                    root("LOCALAPPDATA")
                } else if cfg!(target_vendor = "apple") {
                    root("HOME").map(|home| home.join("Library/Caches"))
                } else {
                    root("XDG_CACHE_HOME").or_else(|| Some(root("HOME")?.join(".cache")))
                };
                let none = || format!("there is no home folder; set {VARIABLE}");
                caches.ok_or_else(none)?.join("streamfence")
            }
        };
        // The program may change its working folder later.
        path::absolute(&folder).map_err(|error| format!("cannot use {folder:?}: {error}"))
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_config_comes_before_the_variable_and_that_before_the_convention() {
        let folder = |config: Config, variables: &[(&str, &str)]| {
            let find = |name: &str| Some(variables.iter().find(|v| v.0 == name)?.1.into());
            config.cache.folder(find).map_or_else(|why| why, |path| path.display().to_string())
        };
        let plain = Config::default;
        let all = [(VARIABLE, "/v"), ("XDG_CACHE_HOME", "/x"), ("HOME", "/h")];
        assert_eq!(folder(plain().cache_dir("/c"), &all), "/c");
        assert_eq!(folder(plain(), &all), "/v");
        assert_eq!(folder(plain(), &all[1..]), "/x/streamfence");
        let unusable = [(VARIABLE, ""), ("XDG_CACHE_HOME", "x"), all[2]];
        assert_eq!(folder(plain(), &unusable), "/h/.cache/streamfence");
        assert!(folder(plain().cache_dir("c"), &[]).starts_with('/'));
        assert!(folder(plain(), &[]).contains("no home folder"));
        assert!(folder(plain(), &[(VARIABLE, "OFF"), all[2]]).contains("`off`"));
        assert!(folder(plain().cache_dir("/c").disk_cache_limit(0), &all).contains("is 0"));
    }
}
