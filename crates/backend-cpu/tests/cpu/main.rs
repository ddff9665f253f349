//! What is particular to the CPU back end, tested through the back-end trait.
#![cfg(target_os = "linux")]

#[macro_use]
mod rig;

mod dialect;
