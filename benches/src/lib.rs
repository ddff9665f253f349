//! Benchmarks of streamfence against the driver.
