//! What `check.py` needs of a framework built on streamfence, as C functions.
//!
//! Hand-overs are on one stream, and kernels and reads on another. So only the buffer can order them.
//! Each function that can fail gives 0, and leaves its message for [`last_error`].
#![expect(clippy::missing_safety_doc, reason = "`check.py` is the only caller")]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::ptr::NonNull;
use std::slice;
use std::sync::OnceLock;
use std::time::Duration;

use streamfence::dlpack::{self, DataType, Tensor};
use streamfence::{BoxError, Kernel, LaunchConfig, Stream};

const SOURCE: &str = r#"
extern "C" __global__ void slow_copy(volatile char* to, volatile char* from, unsigned n) {
    long long start = clock64();
    while (clock64() - start < 200000000LL) __nanosleep(100000);
    for (unsigned i = 0; i < n; i++) to[i] = from[i];
}"#;
/// Stands for Python's `None` as a stream.
const NO_STREAM: i64 = i64::MIN;

struct Framework {
    hand_overs: Stream,
    work: Stream,
    slow_copy: Kernel,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

fn open() -> streamfence::Result<Framework> {
    let device = streamfence::open("auto")?;
    let slow_copy = device.compile(SOURCE)?.kernel("slow_copy")?;
    Ok(Framework { hand_overs: device.stream()?, work: device.stream()?, slow_copy })
}

fn call<T: Default>(body: impl FnOnce(&Framework) -> Result<T, BoxError>) -> T {
    static FRAMEWORK: OnceLock<streamfence::Result<Framework>> = OnceLock::new();
    let framework = FRAMEWORK.get_or_init(open).as_ref().map_err(|error| error.clone().into());
    framework.and_then(body).unwrap_or_else(|error| {
        LAST_ERROR.set(CString::new(error.to_string()).unwrap_or_default());
        T::default()
    })
}

/// The message of this thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

/// Gives the device's type and number, the stream to tell producers of, and the bytes in use.
#[unsafe(no_mangle)]
pub extern "C" fn status(out: &mut [i64; 4]) -> bool {
    call(|Framework { hand_overs, .. }| {
        let device = dlpack::device(hand_overs.device())?;
        let stream = dlpack::stream_argument(hand_overs)?.unwrap_or(NO_STREAM);
        let in_use = hand_overs.device().memory().in_use as i64;
        *out = [device.device_type.into(), device.device_id.into(), stream, in_use];
        Ok(true)
    })
}

/// Uploads a vector of floats, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn upload(values: *const f32, len: usize) -> Option<Box<Tensor>> {
    call(|Framework { work, .. }| {
        // SAFETY: the caller has that many values.
        let buffer = work.upload(unsafe { slice::from_raw_parts(values, len) })?;
        work.synchronize()?;
        Ok(Some(Box::new(Tensor::new(&buffer, DataType::F32, &[len])?)))
    })
}

/// Queues a kernel that waits a tenth of a second or so, and then copies.
#[unsafe(no_mangle)]
pub extern "C" fn slow_copy(to: &Tensor, from: &Tensor) -> bool {
    call(|Framework { work, slow_copy, .. }| {
        let (mut to, from) = (to.buffer::<u8>()?, from.buffer::<u8>()?);
        let (one, n) = (LaunchConfig::new([1; 3], [1; 3]), to.len().min(from.len()) as u32);
        // SAFETY: the arguments match, and the kernel stays within the shorter buffer.
        unsafe { work.launch(slow_copy, one, (&mut to, &from, n)) }?;
        Ok(true)
    })
}

/// Reads the tensor's memory, which must have `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn read_back(tensor: &Tensor, to: *mut u8, len: usize) -> bool {
    call(|Framework { work, .. }| {
        // SAFETY: the caller has that much room.
        work.read_into(&tensor.buffer()?, unsafe { slice::from_raw_parts_mut(to, len) })?;
        Ok(true)
    })
}

/// The tensor's type, layout and flag as text, which lasts until this thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn describe(tensor: &Tensor) -> *const c_char {
    let (DataType { code, bits, lanes }, shape) = (tensor.data_type(), tensor.shape());
    let (strides, read_only) = (tensor.strides(), tensor.is_read_only());
    let text = format!("[[{code}, {bits}, {lanes}], {shape:?}, {strides:?}, {read_only}]");
    LAST_ERROR.set(CString::new(text).unwrap_or_default());
    last_error()
}

/// Consumes a managed tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn import(managed: NonNull<c_void>, versioned: bool) -> Option<Box<Tensor>> {
    call(|Framework { hand_overs, .. }| {
        // SAFETY: the caller took it from a capsule of that kind, and keeps the protocol.
        let tensor = unsafe {
            match versioned {
                true => Tensor::import(hand_overs, managed.cast()),
                false => Tensor::import_legacy(hand_overs, managed.cast()),
            }
        };
        Ok(Some(Box::new(tensor?)))
    })
}

/// Produces a managed tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn export(
    tensor: &Tensor,
    stream: i64,
    versioned: bool,
) -> Option<NonNull<c_void>> {
    call(|Framework { hand_overs, .. }| {
        let stream = (stream != NO_STREAM).then_some(stream);
        // SAFETY: the stream is PyTorch's, which never destroys one.
        Ok(Some(unsafe {
            match versioned {
                true => tensor.export(hand_overs, stream)?.cast(),
                false => tensor.export_legacy(hand_overs, stream)?.cast(),
            }
        }))
    })
}

/// Drops a tensor.
#[unsafe(no_mangle)]
pub extern "C" fn release(_: Box<Tensor>) {}

/// For Python's `atexit`.
#[unsafe(no_mangle)]
pub extern "C" fn stop_deleters() -> bool {
    call(|_| Ok(dlpack::stop_deleters(Duration::from_secs(5)).map(|()| true)?))
}
