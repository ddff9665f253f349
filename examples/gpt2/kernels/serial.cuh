// For the CPU, where shuffles and barriers are slow: the functions of parallel.cuh, for blocks of
// one thread.

// With separate sums the compiler can vectorise this without reordering additions.
template <unsigned Floats> __device__ inline float dot(const float* a, const float* b) {
    constexpr unsigned ways = 32, whole = Floats / ways * ways;
    float sums[ways] = {};
    for (unsigned i = 0; i < whole; i += ways)
        for (unsigned way = 0; way < ways; ++way) sums[way] += a[i + way] * b[i + way];
    for (unsigned i = whole; i < Floats; ++i) sums[i - whole] += a[i] * b[i];
    float sum = 0;
    for (unsigned way = 0; way < ways; ++way) sum += sums[way];
    return sum;
}

__device__ inline void normalize(float* y, const float* x, Norm norm) {
    float sum = 0;
    for (unsigned i = 0; i < WIDTH; ++i) sum += x[i];
    for (unsigned i = 0; i < WIDTH; ++i) y[i] = x[i] - sum / WIDTH;
    const float scale = rsqrtf(dot<WIDTH>(y, y) / WIDTH + norm.epsilon);
    for (unsigned i = 0; i < WIDTH; ++i) y[i] = y[i] * norm.gain[i] * scale + norm.shift[i];
}

template <unsigned Inputs, unsigned Tile, bool Normed, class Offset, class Put>
__device__ inline void project(const float* x, Norm norm, const float* weight, unsigned outputs,
                               Offset offset, Put put) {
    float normed[WIDTH];
    if (Normed) normalize(normed, x, norm);
    const unsigned first = blockIdx.y * Tile;
    for (unsigned i = first; i < first + Tile && i < outputs; ++i)
        put(i, dot<Inputs>(weight + (size_t)i * Inputs, Normed ? normed : x) + offset(i));
}

__device__ inline void attend(float* y, const float* query, History keys, History values,
                              unsigned length, float scale) {
    float top = -FLT_MAX, total = 0, sum[HEAD] = {};
    for (unsigned position = 0; position < length; ++position) {
        const float score = scale * dot<HEAD>(query, keys[position]), new_top = fmaxf(top, score);
        const float kept = expf(top - new_top), share = expf(score - new_top);
        const float* const value = values[position];
        for (unsigned i = 0; i < HEAD; ++i) sum[i] = kept * sum[i] + share * value[i];
        total = kept * total + share;
        top = new_top;
    }
    for (unsigned i = 0; i < HEAD; ++i) y[i] = sum[i] / total;
}

__device__ inline Rank greatest(Rank rank) { return rank; }
