// GPT-2's kernels, compiled for one model's sizes. Matrices are in row order.
//
// WIDTH, INNER  Floats for each token, between layers and inside the feed-forward network.
// HEAD          Floats for each token in one attention head. All three are multiples of 4.
// VOCABULARY    Different tokens.
// THREADS       Threads in a block; ATTENTION_THREADS for `attention`.
// TILE          Outputs of a block that multiplies WIDTH inputs; INNER_TILE for INNER inputs.
// PARTS         Blocks of `best_of_parts`.
//
// Where a kernel takes several rows, one for each token, blockIdx.x is the row. Blocks that run at
// the same time then read the same weights.

// A number and its index as one integer, which is greatest for the first of the greatest numbers.
typedef unsigned long long Rank;

struct Norm {
    const float* gain;
    const float* shift;
    float epsilon;
};

// One head's keys or values. Those before `start` are in the cache, and the rest in this pass's rows.
struct History {
    const float* cached;
    const float* fresh;
    unsigned start;

    __device__ const float* operator[](unsigned position) const {
        if (position < start) return cached + (size_t)position * HEAD;
        return fresh + (size_t)(position - start) * (3 * WIDTH);
    }
};

// The parts in which threads work together: normalize, project, attend and greatest.
#if THREADS == 1
#include "serial.cuh"
#else
#include "parallel.cuh"
#endif

// Told that 3 blocks to a multiprocessor are enough, the compiler spends registers on loading
// everything at once. Otherwise it saves them, and waits for memory several times.
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 3)

// Where the block's row starts in a matrix of this width.
__device__ inline size_t row_of(unsigned width) { return (size_t)blockIdx.x * width; }

__device__ inline float from_half(unsigned bits) {
    const unsigned sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
    if (rest < 0x400) return __uint_as_float(sign | __float_as_uint(rest / 16777216.0f));
    const unsigned exponent = rest < 0x7c00 ? 127 - 15 : 255 - 31;
    return __uint_as_float(sign | ((rest << 13) + (exponent << 23)));
}

// Converts a checkpoint's matrix, and transposes it if the steps say so. `format` is 0 for f32,
// 1 for f16 and 2 for bf16.
KERNEL convert(float* y, const void* x, unsigned format, unsigned columns, unsigned row_step,
               unsigned column_step) {
    for (unsigned column = threadIdx.x; column < columns; column += THREADS) {
        const size_t at = row_of(row_step) + (size_t)column * column_step;
        float value;
        if (format == 0) value = ((const float*)x)[at];
        else if (format == 1) value = from_half(((const uint16_t*)x)[at]);
        else value = __uint_as_float((unsigned)((const uint16_t*)x)[at] << 16);
        y[row_of(columns) + column] = value;
    }
}

KERNEL embed(unsigned start, float* y, const unsigned* tokens, const float* meanings,
             const float* places) {
    const size_t position = start + blockIdx.x;
    // This may be queued behind a `pick` that found no token.
    const size_t token = tokens[position] < VOCABULARY ? tokens[position] : 0;
    const unsigned i = blockIdx.y * THREADS + threadIdx.x;
    if (i < WIDTH) y[row_of(WIDTH) + i] = meanings[token * WIDTH + i] + places[position * WIDTH + i];
}

KERNEL layer_norm(float* y, const float* x, const float* gain, const float* shift, float epsilon) {
    normalize(y + row_of(WIDTH), x + row_of(WIDTH), Norm{gain, shift, epsilon});
}

__device__ inline float gelu_of(float x) {
    return 0.5f * x * (1 + tanhf(0.7978845608028654f * (x + 0.044715f * x * x * x)));
}

KERNEL gelu(float* y, const float* x, unsigned columns) {
    const unsigned column = blockIdx.y * THREADS + threadIdx.x;
    if (column < columns) y[row_of(columns) + column] = gelu_of(x[row_of(columns) + column]);
}

KERNEL add(float* y, const float* a, const float* b, unsigned columns) {
    const unsigned column = blockIdx.y * THREADS + threadIdx.x;
    const size_t at = row_of(columns) + column;
    if (column < columns) y[at] = a[at] + b[at];
}

// y = weight x + bias, with whatever is fused before and after. `weight` has a row for each output.
template <unsigned Inputs, unsigned Tile, bool Normed, bool Gelu, bool Adds>
__device__ __forceinline__ void affine(float* y, const float* x, const float* weight,
                                       const float* bias, unsigned outputs, Norm norm,
                                       const float* residual) {
    const size_t row = row_of(outputs);
    project<Inputs, Tile, Normed>(
        x + row_of(Inputs), norm, weight, outputs,
        [=](unsigned i) { return Adds ? bias[i] + residual[row + i] : bias[i]; },
        [=](unsigned i, float sum) { y[row + i] = Gelu ? gelu_of(sum) : sum; });
}

#define LINEAR float* y, const float* x, const float* weight, const float* bias, unsigned outputs

KERNEL linear(LINEAR) {
    affine<WIDTH, TILE, false, false, false>(y, x, weight, bias, outputs, {}, nullptr);
}

KERNEL linear_inner(LINEAR) {
    affine<INNER, INNER_TILE, false, false, false>(y, x, weight, bias, outputs, {}, nullptr);
}

KERNEL linear_add(LINEAR, const float* residual) {
    affine<WIDTH, TILE, false, false, true>(y, x, weight, bias, outputs, {}, residual);
}

KERNEL linear_inner_add(LINEAR, const float* residual) {
    affine<INNER, INNER_TILE, false, false, true>(y, x, weight, bias, outputs, {}, residual);
}

KERNEL norm_linear(LINEAR, const float* gain, const float* shift, float epsilon) {
    const Norm norm = {gain, shift, epsilon};
    affine<WIDTH, TILE, true, false, false>(y, x, weight, bias, outputs, norm, nullptr);
}

KERNEL norm_linear_gelu(LINEAR, const float* gain, const float* shift, float epsilon) {
    const Norm norm = {gain, shift, epsilon};
    affine<WIDTH, TILE, true, true, false>(y, x, weight, bias, outputs, norm, nullptr);
}

// Causal attention for head blockIdx.y, which also adds the row's key and value to the cache. A row
// of `qkv` has the queries, then the keys, then the values. For each head, `cache` has `capacity`
// keys and then as many values.
extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS, 2)
attention(unsigned start, float* y, const float* qkv, float* cache, unsigned capacity, float scale) {
    const unsigned position = start + blockIdx.x;
    float* const keys = cache + (size_t)blockIdx.y * 2 * capacity * HEAD;
    float* const values = keys + (size_t)capacity * HEAD;
    const float* const head = qkv + blockIdx.y * HEAD;
    const History k = {keys, head + WIDTH, start}, v = {values, head + 2 * WIDTH, start};

    attend(y + row_of(WIDTH) + blockIdx.y * HEAD, head + row_of(3 * WIDTH), k, v, position + 1, scale);
    for (unsigned i = threadIdx.x; i < HEAD; i += ATTENTION_THREADS) {
        const float key = k[position][i], value = v[position][i];
        keys[(size_t)position * HEAD + i] = key;
        values[(size_t)position * HEAD + i] = value;
    }
}

// NaN and infinity rank above all else, with an index that is no token.
__device__ inline Rank rank_of(float number, unsigned index) {
    if (!(number <= FLT_MAX)) return ~0ull << 32;
    const unsigned bits = __float_as_uint(number + 0.0f);
    return (Rank)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

KERNEL best_of_parts(Rank* parts, const float* logits) {
    Rank best = 0;
#pragma unroll 4
    for (unsigned i = blockIdx.x * THREADS + threadIdx.x; i < VOCABULARY; i += PARTS * THREADS) {
        const Rank rank = rank_of(logits[i], i);
        if (rank > best) best = rank;
    }
    best = greatest(best);
    if (threadIdx.x == 0) parts[blockIdx.x] = best;
}

// Writes the token that follows the one at `position`.
KERNEL pick(unsigned position, unsigned* tokens, const Rank* parts) {
    Rank best = 0;
    for (unsigned i = threadIdx.x; i < PARTS; i += THREADS)
        if (parts[i] > best) best = parts[i];
    best = greatest(best);
    if (threadIdx.x == 0) tokens[position + 1] = ~(unsigned)best;
}
