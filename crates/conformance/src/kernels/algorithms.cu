// Kernels as people write them, for warps of 32 or 64. All but matmul take blocks of 256.

// Cut down to 32 bits where warps have 32 lanes.
#define ALL_LANES (warpSize == 64 ? ~0ull : 0xffffffffull)

extern "C" __global__ void saxpy(float a, const float* x, float* y, uint32_t n) {
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

__device__ inline uint32_t warp_sum(uint32_t value) {
    for (int offset = warpSize / 2; offset > 0; offset /= 2)
        value += __shfl_down_sync(ALL_LANES, value, offset);
    return value;
}

extern "C" __global__ void reduce(uint32_t* total, const uint32_t* in, uint32_t n) {
    __shared__ uint32_t partial[32];
    uint32_t lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize, sum = 0;
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        sum += in[i];
    sum = warp_sum(sum);
    if (lane == 0) partial[warp] = sum;
    __syncthreads();
    if (warp == 0) {
        sum = warp_sum(lane < blockDim.x / warpSize ? partial[lane] : 0);
        if (lane == 0) atomicAdd(total, sum);
    }
}

#define TILE 16

// c (m by n) = a (m by k) times b (k by n), in blocks of TILE by TILE.
extern "C" __global__ void matmul(float* c, const float* a, const float* b, uint32_t m, uint32_t n,
                                  uint32_t k) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    uint32_t x = threadIdx.x, y = threadIdx.y;
    uint32_t row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0.0f;
    for (uint32_t start = 0; start < k; start += TILE) {
        a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0.0f;
        b_tile[y][x] = column < n && start + y < k ? b[(start + y) * n + column] : 0.0f;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < TILE; i++) sum += a_tile[y][i] * b_tile[i][x];
        __syncthreads();
    }
    if (row < m && column < n) c[row * n + column] = sum;
}

__device__ inline uint32_t warp_scan(uint32_t value, uint32_t lane) {
    for (uint32_t offset = 1; offset < (uint32_t)warpSize; offset *= 2) {
        uint32_t before = __shfl_up_sync(ALL_LANES, value, offset);
        if (lane >= offset) value += before;
    }
    return value;
}

// An inclusive scan within each block, which also gives the block's total.
extern "C" __global__ void scan_blocks(uint32_t* data, uint32_t* totals, uint32_t n) {
    __shared__ uint32_t warp_totals[64];
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    uint32_t lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
    uint32_t value = warp_scan(i < n ? data[i] : 0, lane);
    if (lane == (uint32_t)warpSize - 1) warp_totals[warp] = value;
    __syncthreads();
    if (warp == 0)
        warp_totals[lane] = warp_scan(lane < blockDim.x / warpSize ? warp_totals[lane] : 0, lane);
    __syncthreads();
    if (warp > 0) value += warp_totals[warp - 1];
    if (i < n) data[i] = value;
    if (threadIdx.x == blockDim.x - 1) totals[blockIdx.x] = value;
}

extern "C" __global__ void add_offsets(uint32_t* data, const uint32_t* totals, uint32_t n) {
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (blockIdx.x == 0 || i >= n) return;
    data[i] += totals[blockIdx.x - 1];
}

extern "C" __global__ void histogram(uint32_t* bins, const uint8_t* in, uint32_t n) {
    __shared__ uint32_t local[256];
    local[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        atomicAdd(&local[in[i]], 1u);
    __syncthreads();
    atomicAdd(&bins[threadIdx.x], local[threadIdx.x]);
}

// Gives every thread the block's sum or maximum.
template <bool SUM>
__device__ float across_block(float value, float* partial) {
    for (int mask = warpSize / 2; mask > 0; mask /= 2) {
        float other = __shfl_xor_sync(ALL_LANES, value, mask);
        value = SUM ? value + other : fmaxf(value, other);
    }
    __syncthreads();
    if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
    __syncthreads();
    value = partial[0];
    for (uint32_t warp = 1; warp < blockDim.x / warpSize; warp++)
        value = SUM ? value + partial[warp] : fmaxf(value, partial[warp]);
    return value;
}

// One block for each row.
extern "C" __global__ void softmax(float* out, const float* in, uint32_t columns) {
    extern __shared__ float scratch[];
    in += (size_t)blockIdx.x * columns;
    out += (size_t)blockIdx.x * columns;
    float top = -INFINITY, sum = 0.0f;
    for (uint32_t i = threadIdx.x; i < columns; i += blockDim.x) top = fmaxf(top, in[i]);
    top = across_block<false>(top, scratch);
    for (uint32_t i = threadIdx.x; i < columns; i += blockDim.x) sum += expf(in[i] - top);
    sum = across_block<true>(sum, scratch);
    for (uint32_t i = threadIdx.x; i < columns; i += blockDim.x) out[i] = expf(in[i] - top) / sum;
}
