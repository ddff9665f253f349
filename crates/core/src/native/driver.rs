//! The one door to a back end.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::backend::ComputeBackend;
use crate::error::Site;
use crate::exit::Visit;
use crate::helpers::Crew;
use crate::process::Origin;
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Fence, Result};

/// A back end whose panics become errors, and whose loss is noticed whoever made the call.
pub(crate) struct Driver {
    /// Empty only while being dropped.
    backend: Option<Box<dyn ComputeBackend>>,
    pub(crate) origin: Origin,
    /// Fails when the device is lost.
    pub(crate) lost: Fence,
    /// In debug mode, the one operation that is on the device.
    pub(crate) suspect: Mutex<Option<(String, Site)>>,
    /// Set if we cannot tell that the device has stopped. Leaking is then the only safe course.
    leaks: AtomicBool,
}

impl Driver {
    pub(crate) fn new(backend: Box<dyn ComputeBackend>) -> Self {
        Self {
            backend: Some(backend),
            origin: Origin::here(),
            lost: Fence::on_host(),
            suspect: Mutex::default(),
            leaks: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce(&dyn ComputeBackend) -> Result<T>) -> Result<T> {
        self.origin.check()?;
        let backend = self.backend.as_deref().expect("present until the drop");
        match catch_unwind(AssertUnwindSafe(|| call(backend))) {
            Ok(Err(error)) if error.kind() == ErrorKind::DeviceLost => Err(self.lose(error)),
            Ok(result) => result,
            Err(panic) => {
                Err(self.lose(Error::panicked(ErrorKind::DeviceLost, "the back end", panic)))
            }
        }
    }

    /// For calls without which the server cannot follow the device: any failure loses it.
    #[inline]
    pub(super) fn vital<T>(
        &self,
        call: impl FnOnce(&dyn ComputeBackend) -> Result<T>,
    ) -> Result<T> {
        self.call(call).map_err(|error| self.lose(error))
    }

    /// Gives the device up, and returns the first reason for which that was done.
    #[cold]
    pub(crate) fn lose(&self, cause: Error) -> Error {
        let mut error = cause.into_device_lost();
        // A fork may have copied the lock while it was held.
        if self.origin.is_here()
            && let Some((operation, site)) = self.suspect.lock().clone()
        {
            error = error.blamed_on(operation.into(), &site);
        }
        self.lost.resolve(Err(error.clone()));
        self.lost.is_complete().err().unwrap_or(error)
    }

    /// Destroys an object, and returns false if it has to be leaked. There is nobody to tell of a
    /// failure, and nothing to do about it.
    pub(super) fn destroy(&self, call: impl FnOnce(&dyn ComputeBackend) -> Result<()>) -> bool {
        let may_go = self.origin.is_here() && !self.leaks.load(Ordering::Acquire);
        Visit::begin().filter(|_| may_go).map(|_visit| self.call(call)).is_some()
    }

    /// Runs other libraries' calls, which must not unwind, with the context current.
    pub(crate) fn enter(&self, calls: &mut dyn FnMut()) -> Result<()> {
        self.call(|backend| match backend.interop() {
            Some(interop) => interop.enter(calls),
            None => {
                calls();
                Ok(())
            }
        })
    }

    pub(super) fn leak_everything(&self) {
        self.leaks.store(true, Ordering::Release);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let backend = self.backend.take();
        if *self.leaks.get_mut() || !self.origin.is_here() {
            return std::mem::forget(backend);
        }
        // Releasing a context is slow, and the last owner may be any thread.
        Crew::Background.spawn(move || match Visit::begin() {
            Some(_visit) => drop(backend),
            None => std::mem::forget(backend),
        });
    }
}
