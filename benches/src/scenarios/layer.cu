// The kernels of a transformer layer. SALT makes each build one that no cache has seen.

__device__ float block_sum(float x) {
    __shared__ float warps[32];
    for (int step = warpSize / 2; step > 0; step /= 2) x += __shfl_down_sync(~0ull, x, step);
    __syncthreads();
    if (threadIdx.x % warpSize == 0) warps[threadIdx.x / warpSize] = x;
    __syncthreads();
    float sum = 0;
    for (unsigned warp = 0; warp * warpSize < blockDim.x; warp++) sum += warps[warp];
    return sum;
}

extern "C" __global__ void rms_norm(float* x, const float* weight, unsigned width) {
    x += blockIdx.x * width;
    float squares = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) squares += x[i] * x[i];
    float scale = rsqrtf(block_sum(squares) / width + 1e-6f);
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) x[i] *= scale * weight[i];
}

extern "C" __global__ void softmax(float* x, float largest, unsigned width) {
    x += blockIdx.x * width;
    float sum = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) sum += x[i] = expf(x[i] - largest);
    sum = block_sum(sum);
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) x[i] /= sum;
}

extern "C" __global__ void rotate(float2* x, unsigned pairs) {
    float angle = blockIdx.x * powf(10000.0f, -(float)threadIdx.x / pairs);
    float2 v = x[blockIdx.x * pairs + threadIdx.x];
    float c = cosf(angle), s = sinf(angle);
    x[blockIdx.x * pairs + threadIdx.x] = make_float2(v.x * c - v.y * s, v.x * s + v.y * c);
}

extern "C" __global__ void swiglu(float* x, const float* gate, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= gate[i] / (1 + expf(-gate[i]));
}

// c = a * b + SALT, for square matrices whose side is a multiple of the tile's.
template <int TILE> __device__ void product(const float* a, const float* b, float* c, unsigned n) {
    __shared__ float left[TILE][TILE], right[TILE][TILE];
    unsigned x = threadIdx.x, y = threadIdx.y;
    unsigned column = blockIdx.x * TILE + x, row = blockIdx.y * TILE + y;
    float sum = SALT;
    for (unsigned start = 0; start < n; start += TILE) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        __syncthreads();
        for (int k = 0; k < TILE; k++) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

extern "C" __global__ void product_16(const float* a, const float* b, float* c, unsigned n) {
    product<16>(a, b, c, n);
}

extern "C" __global__ void product_32(const float* a, const float* b, float* c, unsigned n) {
    product<32>(a, b, c, n);
}
