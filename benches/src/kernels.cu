// The steps do not commute, so a lost launch, a swap or a stale argument changes the result.

extern "C" __global__ void multiply(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x = *x * 3 + k;
}

extern "C" __global__ void rotate(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x = (*x << 5 | *x >> 27) ^ k;
}

extern "C" __global__ void add(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x += k + gridDim.x;
}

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

// Takes `k` nanoseconds. It sleeps until the end is near, so that on the CPU it leaves the core free.
extern "C" __global__ void linger(unsigned* x, unsigned k) {
    if (blockIdx.x != 0 || threadIdx.x != 0) return;
    long long end = now() + k;
    for (long long left = k; left > 0; left = end - now())
        if (left > 200000) __nanosleep(left > 4000000 ? 1000000 : (unsigned)left / 4);
    *x = *x * 3 + k;
}
