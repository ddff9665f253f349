// Kernels that keep running until they are told to stop.

// A minute or two. The watchdog comes first; this frees a device whose process has hung for good.
#define GATE_CYCLES 200000000000LL

// Raises one flag, then waits for another. The same flag for both means no wait.
extern "C" __global__ void raise_and_wait(volatile uint32_t* raise, volatile uint32_t* wait,
                                          uint32_t nap_ns) {
    *raise = 1;
    __threadfence();
    long long start = clock64();
    while (*wait == 0 && clock64() - start < GATE_CYCLES) __nanosleep(nap_ns);
}

extern "C" __global__ void address_of(uint64_t* out, const uint32_t* buffer) {
    *out = (uint64_t)buffer;
}
