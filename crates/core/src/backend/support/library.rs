//! Loading a shared library and its functions.

use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, Result};

/// A shared library. It is never unloaded, since drivers start threads of their own.
#[derive(Debug)]
pub struct Library {
    handle: ManuallyDrop<libloading::Library>,
    path: PathBuf,
    remedy: &'static str,
}

impl Library {
    /// Opens the first candidate that loads. A bare file name goes to the system's loader.
    ///
    /// Errors name the library as `what`, list the candidates, and end with `remedy`.
    ///
    /// # Safety
    ///
    /// Loading runs the library's initialisers, which must be sound.
    pub unsafe fn open(
        what: &str,
        candidates: impl IntoIterator<Item = PathBuf>,
        remedy: &'static str,
    ) -> Result<Self> {
        let mut tried = Vec::new();
        for path in candidates {
            // SAFETY: the caller vouches for the candidates.
            match unsafe { libloading::Library::new(&path) } {
                Ok(handle) => return Ok(Self { handle: ManuallyDrop::new(handle), path, remedy }),
                Err(error) => tried.push(attempt(&path, &error)),
            }
        }
        let message = format!("cannot load {what}; tried {}; {remedy}", tried.join(", "));
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// The candidate that loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Finds a function. A missing one is [`ErrorKind::Unavailable`].
    ///
    /// # Safety
    ///
    /// `F` must be the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library outlives the pointer.
        unsafe { self.handle.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            let message = format!("{} lacks `{name}`; {}", self.path.display(), self.remedy);
            Error::new(ErrorKind::Unavailable, message)
        })
    }
}

/// The candidate, with the loader's reason unless it is simply not there.
fn attempt(path: &Path, error: &libloading::Error) -> String {
    let path = path.display().to_string();
    let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    let absent = reason.starts_with(&path) && reason.contains("No such file");
    if absent { path } else { format!("{path} ({reason})") }
}

/// Each of `subfolders` under each folder that one of `variables` names.
pub fn folders_from_env(variables: &[&str], subfolders: &[&str]) -> Vec<PathBuf> {
    let roots = variables.iter().filter_map(std::env::var_os).filter(|root| !root.is_empty());
    roots.flat_map(|root| subfolders.iter().map(move |sub| Path::new(&root).join(sub))).collect()
}

/// The value that a C function writes through its out-parameter, which starts as zeros.
///
/// # Safety
///
/// If `call` succeeds, it must leave a valid `T`.
#[inline]
pub unsafe fn written<T, E>(call: impl FnOnce(*mut T) -> Result<(), E>) -> Result<T, E> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// Copies a C string, unless the pointer is null.
///
/// # Safety
///
/// Any other pointer must lead to text that ends with a NUL.
pub unsafe fn c_text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Declares a table of C functions that return a status, where zero is success.
///
/// The table gets `resolve(&Library)` and a method for each function, whose error is
/// `Status { call, code }` for the type named after `->`. The code stays an integer, since a newer
/// driver may return one that no enum lists. A function under `optional` may be missing, and its
/// method then returns `None`. The compiler checks each `required` one against the function of that
/// name in the bindings after `like`, which are never called.
#[doc(hidden)]
#[macro_export]
macro_rules! __entry_points {
    (
        $(#[$meta:meta])*
        $vis:vis struct $table:ident like $bindings:ident -> $status:ident;
        required { $(fn $name:ident($($arg:ident: $type:ty),* $(,)?);)* }
        optional { $(fn $opt:ident($($opt_arg:ident: $opt_type:ty),* $(,)?);)* }
    ) => {
        $(#[$meta])*
        #[allow(non_snake_case)]
        #[derive(Debug)]
        $vis struct $table {
            $($name: unsafe extern "C" fn($($type),*) -> ::std::ffi::c_int,)*
            $($opt: Option<unsafe extern "C" fn($($opt_type),*) -> ::std::ffi::c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// # Safety
            ///
            /// The library's functions must have the declared signatures.
            $vis unsafe fn resolve(library: &$crate::backend::support::Library) -> $crate::Result<Self> {
                // SAFETY: the caller's promise.
                unsafe {
                    Ok(Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($opt: library.function(stringify!($opt)).ok(),)*
                    })
                }
            }

            $(
                #[inline]
                $vis unsafe fn $name(&self, $($arg: $type),*) -> ::std::result::Result<(), $status> {
                    // SAFETY: the caller keeps the C function's rules.
                    let code = unsafe { (self.$name)($($arg),*) };
                    if code == 0 { Ok(()) } else { Err($status { call: stringify!($name), code }) }
                }
            )*

            $(
                $vis unsafe fn $opt(
                    &self,
                    $($opt_arg: $opt_type),*
                ) -> Option<::std::result::Result<(), $status>> {
                    // SAFETY: the caller keeps the C function's rules.
                    let code = unsafe { (self.$opt?)($($opt_arg),*) };
                    Some(if code == 0 { Ok(()) } else { Err($status { call: stringify!($opt), code }) })
                }
            )*
        }

        const _: () = {
            // SAFETY: the closures are only type-checked.
            $(let _ = |$($arg: $type),*| unsafe { $bindings::$name($($arg),*) };)*
        };
    };
}
