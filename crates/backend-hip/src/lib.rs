//! The HIP back end of streamfence.
