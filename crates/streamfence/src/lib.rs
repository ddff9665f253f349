//! A GPU compute server: streams, fences and automatic batching on CUDA, HIP and the CPU.
