//! Proving that a handle is `Send` must leave most of the recursion limit, 128, to the user's types.
//!
//! ```
//! #![recursion_limit = "40"]
//! use streamfence::*;
//! fn share(_: impl Send + Sync) {}
//! share(None::<(Device, Stream, Fence, Buffer<u8>, Kernel)>);
//! ```
