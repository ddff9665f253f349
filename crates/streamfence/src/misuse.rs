//! Attempts at a use after free or a data race in safe code. Each must fail to compile, for the
//! reason that its code gives; `.ci/run` has rustdoc check the codes.
//!
//! Reading pinned memory that the device may be writing:
//! ```compile_fail,E0382
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let host = stream.device().pinned::<u32>(4)?;
//! let pending = stream.read_pinned(&buffer, host)?;
//! println!("{}", host[0]);
//! # Ok(()) }
//! ```
//!
//! Keeping a slice of it across the transfer:
//! ```compile_fail,E0505
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut host = stream.device().pinned::<u32>(4)?;
//! let view = &mut host[..];
//! let pending = stream.write_pinned(&mut buffer, host)?;
//! view[0] = 1;
//! # Ok(()) }
//! ```
//!
//! Changing a vector that an upload is staging:
//! ```compile_fail,E0382
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut data = vec![0u32; 4];
//! stream.write_vec(&mut buffer, data)?;
//! data.push(1);
//! # Ok(()) }
//! ```
//!
//! A host task that borrows from its caller:
//! ```compile_fail,E0373
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut count = 0;
//! stream.host_task(|| Ok(count += 1))?;
//! # Ok(()) }
//! ```
//!
//! A callback that does:
//! ```compile_fail,E0373
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut done = false;
//! stream.fence().on_complete(|_| done = true);
//! # Ok(()) }
//! ```
//!
//! A host task that shares a value which is not thread-safe:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let shared = std::rc::Rc::new(1);
//! stream.host_task(move || Ok(drop(shared)))?;
//! # Ok(()) }
//! ```
//!
//! Sending such a value away inside a `Pending`:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let pending = stream.enqueue(|_| Ok(std::rc::Rc::new(1)))?;
//! std::thread::spawn(move || drop(pending));
//! # Ok(()) }
//! ```
//!
//! Downloading arbitrary bytes as a type that has invalid values:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let flags = stream.alloc::<bool>(4)?;
//! # Ok(()) }
//! ```
//!
//! Or as pointers:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let boxes = stream.device().pinned::<&'static u8>(4)?;
//! # Ok(()) }
//! ```
//!
//! Giving a kernel a host address:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let host = vec![0u32; 4];
//! Args::new().push(&host[..]);
//! # Ok(()) }
//! ```
//!
//! Or a value with padding, whose bytes are not initialised:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! Args::new().push((1u8, 1u32));
//! # Ok(()) }
//! ```
//!
//! Freeing a buffer that a list of arguments still names:
//! ```compile_fail,E0505
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut args = Args::new();
//! args.push(buffer.read_write());
//! drop(buffer);
//! println!("{args:?}");
//! # Ok(()) }
//! ```
//!
//! Inventing a kind of argument that declares no access:
//! ```compile_fail,E0277
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! struct Undeclared;
//! impl KernelArg for Undeclared {}
//! # Ok(()) }
//! ```
//!
//! Keeping a native call's state after the call:
//! ```compile_fail,E0521
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let (sender, _) = std::sync::mpsc::channel::<&mut u32>();
//! unsafe { stream.native((), move |call| Ok(drop(sender.send(call.state(|| Ok::<_, Error>(0))?)))) }?;
//! # Ok(()) }
//! ```
//!
//! Running a kernel without promising that its arguments match:
//! ```compile_fail,E0133
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let kernel = stream.device().compile("")?.kernel("any")?;
//! stream.launch(&kernel, LaunchConfig::linear(1 << 30), (&mut buffer,))?;
//! # Ok(()) }
//! ```
//!
//! Pointing a recorded launch at a shorter buffer without that promise:
//! ```compile_fail,E0133
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let mut graph = stream.device().record()?.finish()?;
//! let node = graph.launches_of(&stream.device().compile("")?.kernel("any")?)[0];
//! graph.set_arg(node, 0, &buffer.slice(..0)?)?;
//! # Ok(()) }
//! ```
//!
//! Making a buffer of an address that was freed:
//! ```compile_fail,E0133
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! let address = buffer.address();
//! drop(buffer);
//! stream.device().adopt_buffer::<u32>(address, 4, || ())?;
//! # Ok(()) }
//! ```
//!
//! Loading a forged image:
//! ```compile_fail,E0133
//! # use streamfence::*; fn f(stream: Stream, mut buffer: Buffer<u32>) -> Result<()> {
//! stream.device().load(b"\x7fELF")?;
//! # Ok(()) }
//! ```
