//! The CUDA back end of streamfence.
