// The three steps do not commute, so a lost launch, a swap or a stale argument changes the result.

extern "C" __global__ void multiply(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x = *x * 3 + k;
}

extern "C" __global__ void rotate(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x = (*x << 5 | *x >> 27) ^ k;
}

extern "C" __global__ void add(unsigned* x, unsigned k) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *x += k + gridDim.x;
}

// Takes at least a millisecond for each of `k`.
extern "C" __global__ void linger(unsigned* x, unsigned k) {
    if (blockIdx.x != 0 || threadIdx.x != 0) return;
    for (unsigned i = 0; i < k; i++) __nanosleep(1000000);
    *x += k;
}
