//! The program's kernels as ours.

use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use rustc_hash::FxHashMap;
use streamfence_backend_cuda::ForeignModule;
use streamfence_core::{Device, Module};

use super::real::real;
use crate::translate::{Function, Handle, SUCCESS, Status};

const INVALID_VALUE: Status = 1;

#[derive(Default)]
pub(super) struct Kernels(RwLock<Known>);

#[derive(Default)]
struct Known {
    /// Holds nothing for a kernel that we cannot queue.
    functions: FxHashMap<Handle, Option<Arc<Function>>>,
    /// Our graphs hold their kernels, so it is for us to unload these.
    modules: FxHashMap<Handle, Module>,
    /// The PTX of modules that are not ours yet, which their kernels need in order to overlap.
    texts: FxHashMap<Handle, Box<[u8]>>,
    /// candle asks for a kernel by name before every launch.
    names: FxHashMap<Handle, FxHashMap<Box<[u8]>, Handle>>,
}

impl Kernels {
    pub(super) fn by_name(&self, module: Handle, name: &CStr) -> Option<Handle> {
        self.read().names.get(&module)?.get(name.to_bytes()).copied()
    }

    /// Keeps the start of a module's image, if that is PTX and so the whole of it.
    pub(super) fn add_text(&self, module: Handle, start: &CStr) {
        if start.to_str().is_ok_and(|text| text.contains(".version")) {
            let text = start.to_bytes().into();
            self.write().texts.insert(module, text);
        }
    }

    pub(super) fn add_name(&self, module: Handle, name: &CStr, function: Handle) {
        self.write().names.entry(module).or_default().insert(name.to_bytes().into(), function);
    }

    /// # Safety
    ///
    /// The handle is one that `cuLaunchKernel` takes.
    pub(super) unsafe fn function(&self, device: &Device, handle: Handle) -> Option<Arc<Function>> {
        if let Some(known) = self.read().functions.get(&handle) {
            return known.clone();
        }
        let mut known = self.write();
        // SAFETY: the caller's promise.
        let function = unsafe { known.adopt(device, handle) }.map(Arc::new);
        known.functions.insert(handle, function.clone());
        function
    }

    /// Forgets a module, and returns whether it was ours to unload. That happens once the device is idle.
    pub(super) fn unload(&self, module: Handle) -> bool {
        let mut known = self.write();
        known.names.remove(&module);
        known.texts.remove(&module);
        // The other modules' kernels are adopted again as they are launched.
        known.functions.clear();
        known.modules.remove(&module).is_some()
    }

    fn read(&self) -> RwLockReadGuard<'_, Known> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Known> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Known {
    unsafe fn adopt(&mut self, device: &Device, handle: Handle) -> Option<Function> {
        let (mut module, mut name): (Handle, *const c_char) = (0, ptr::null());
        // SAFETY: the driver writes a handle, and a string that the module owns. The module is of our
        // context, and the program's `cuModuleUnload` comes to `unload`. `cuModuleLoadData` takes no options.
        unsafe {
            if real!(cuFuncGetModule(&raw mut module, handle)) != SUCCESS
                || real!(cuFuncGetName(&raw mut name, handle)) != SUCCESS
            {
                return None;
            }
            if let Entry::Vacant(entry) = self.modules.entry(module) {
                let mut foreign = ForeignModule::from_raw(ptr::with_exposed_provenance_mut(module));
                if let Some(text) = self.texts.remove(&module) {
                    foreign = foreign.with_image(&text);
                }
                entry.insert(device.load_object(foreign).ok()?);
            }
            let kernel = self.modules[&module].kernel(CStr::from_ptr(name).to_str().ok()?).ok()?;
            let is_same = kernel.handle().ok()?.0 == handle as u64;
            let sizes = parameters(handle).filter(|_| is_same)?.iter().map(Range::len).collect();
            Some(Function { kernel, sizes })
        }
    }
}

/// Where each of a kernel's parameters lies among its arguments' bytes.
pub(super) unsafe fn parameters(function: Handle) -> Option<Vec<Range<usize>>> {
    let mut places = Vec::new();
    loop {
        let (mut offset, mut size) = (0usize, 0usize);
        // SAFETY: the caller's kernel is live, and the driver writes two integers.
        match unsafe {
            real!(cuFuncGetParamInfo(function, places.len(), &raw mut offset, &raw mut size))
        } {
            SUCCESS => places.push(offset..offset + size),
            INVALID_VALUE => return Some(places),
            _ => return None,
        }
    }
}
