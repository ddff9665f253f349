// Steps whose results show the order, shape and arguments that they ran with.
// support/steps.rs does the same arithmetic on the host.

#define FOR_EACH(i, n) \
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += gridDim.x * blockDim.x)

// With 12 bytes of other arguments, this reaches the limit of 4 KiB.
struct Wide {
    uint32_t words[1021];
};

// One-to-one in x, so no later step can hide an earlier mistake.
__device__ inline uint32_t mix(uint32_t x, uint32_t key, uint32_t factor) {
    x = (x + key + gridDim.x * 1024u + blockDim.x) * factor;
    return x ^ (x >> 15);
}

extern "C" __global__ void step_a(uint32_t* data, uint32_t n, uint32_t key) {
    FOR_EACH(i, n) data[i] = mix(data[i], key, 0x9e3779b1u);
}

// Each kernel has its own parameter layout, so that a chain's nodes must change that too.
extern "C" __global__ void step_b(uint32_t key, uint32_t* data, uint32_t n) {
    FOR_EACH(i, n) data[i] = mix(data[i], key, 0x85ebca6bu);
}

extern "C" __global__ void step_c(uint32_t n, uint64_t key, uint32_t* data) {
    FOR_EACH(i, n) data[i] = mix(data[i], (uint32_t)(key >> 32), 0xc2b2ae35u);
}

extern "C" __global__ void step_wide(uint32_t* data, uint32_t n, Wide wide) {
    FOR_EACH(i, n) data[i] = mix(data[i], wide.words[i % 1021] + wide.words[1020], 0x27d4eb2fu);
}

extern "C" __global__ void step_shared(uint32_t* data, uint32_t n, uint32_t key, uint32_t words) {
    extern __shared__ uint32_t table[];
    for (uint32_t i = threadIdx.x; i < words; i += blockDim.x) table[i] = key * (i + 1);
    __syncthreads();
    FOR_EACH(i, n) data[i] = mix(data[i], table[words - 1 - i * 97 % words], 0x165667b1u);
}

extern "C" __global__ void set(uint32_t* to, uint32_t n, uint32_t value) {
    FOR_EACH(i, n) to[i] = value;
}

extern "C" __global__ void add(uint32_t* to, const uint32_t* from, uint32_t n) {
    FOR_EACH(i, n) to[i] += from[i];
}

// The log's first word counts its entries.
extern "C" __global__ void append(uint32_t* log, uint32_t n, uint32_t value) {
    uint32_t next = log[0] + 1;
    if (next < n) {
        log[next] = value;
        log[0] = next;
    }
}

// Two of these at once lose an update.
extern "C" __global__ void slow_increment(volatile uint32_t* counter, uint32_t micros) {
    uint32_t value = *counter;
    long long start = clock64();
    while (clock64() - start < micros * 2000LL) __nanosleep(20000);
    *counter = value + 1;
}

extern "C" __global__ void fault() {
    __trap();
}
