// Kernels that report how they were launched.

// Twelve words for each thread: its four built-in triples.
extern "C" __global__ void coordinates(uint32_t* out) {
    uint32_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    uint32_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    uint32_t* mine = out + 12 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
    mine[0] = gridDim.x, mine[1] = gridDim.y, mine[2] = gridDim.z;
    mine[3] = blockDim.x, mine[4] = blockDim.y, mine[5] = blockDim.z;
    mine[6] = blockIdx.x, mine[7] = blockIdx.y, mine[8] = blockIdx.z;
    mine[9] = threadIdx.x, mine[10] = threadIdx.y, mine[11] = threadIdx.z;
}

struct Three {
    uint8_t bytes[3];
};

// Ordered so that most parameters need padding before them.
extern "C" __global__ void scalars(uint8_t a, uint64_t* out, int16_t b, double c, Three d, float e,
                                   int64_t f, uint4 g) {
    out[0] = a;
    out[1] = (uint64_t)(int64_t)b;
    out[2] = (uint64_t)(c * 4.0);
    out[3] = d.bytes[0] | d.bytes[1] << 8 | d.bytes[2] << 16;
    out[4] = (uint64_t)(e * 4.0f);
    out[5] = (uint64_t)f;
    out[6] = g.x + 10 * g.y + 100 * g.z + 1000 * g.w;
}

extern "C" __global__ void nothing() {}

extern "C" __global__ void warp_width(uint32_t* out) {
    *out = warpSize;
}

extern "C" __global__ void poke(uint8_t* bytes, uint64_t index, uint8_t value) {
    bytes[index] = value;
}

// Has 16 KiB of static shared memory, and takes at least 1 KiB of dynamic. For 256 threads.
extern "C" __global__ void both_shared(uint32_t* out) {
    __shared__ uint32_t fixed[4096];
    extern __shared__ uint32_t dynamic[];
    for (uint32_t i = threadIdx.x; i < 4096; i += 256) fixed[i] = i;
    dynamic[threadIdx.x] = threadIdx.x << 16;
    __syncthreads();
    out[threadIdx.x] = fixed[4095 - 16 * threadIdx.x] + dynamic[255 - threadIdx.x];
}

extern "C" __global__ void check(uint32_t value) {
    assert(value == 1);
}
