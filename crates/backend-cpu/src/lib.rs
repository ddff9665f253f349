//! The CPU back end of streamfence.
