// A kernel that times itself.

// Nanoseconds, by a clock whose rate does not change with the processor's.
__device__ inline long long now() {
#if defined(__CUDA_ARCH__)
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
#elif defined(__AMDGCN__)
    return wall_clock64() * 10;  // It ticks at 100 MHz.
#else
    return clock64();
#endif
}

// Runs for at least `nanos`, and writes when it began and ended.
extern "C" __global__ void take_time(long long* times, long long nanos) {
    long long start = now();
    while (now() - start < nanos) __nanosleep(20000);
    times[0] = start;
    times[1] = now();
}
