// Each kernel has one thread for each element. The steps do not commute, so a lost command, a swap
// or a stale argument changes the result.

__device__ inline unsigned element() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void absorb(unsigned* x, const unsigned* input) {
    x[element()] = x[element()] * 3 + input[element()];
}

// It leaves `zeros` dirty for whoever gets that memory next.
extern "C" __global__ void soil(unsigned* x, unsigned* zeros, unsigned k) {
    x[element()] = x[element()] * 3 + k + zeros[element()];
    zeros[element()] = k | 1;
}

extern "C" __global__ void advance(unsigned* to, const unsigned* from, unsigned k) {
    to[element()] = from[element()] * 3 + k;
}

// On whole numbers below 251, which bf16 holds exactly.
extern "C" __global__ void advance_bf16(unsigned short* to, const unsigned short* from, unsigned k) {
    const unsigned x = (unsigned)__uint_as_float((unsigned)from[element()] << 16);
    to[element()] = __float_as_uint((float)((x * 3 + k) % 251)) >> 16;
}
