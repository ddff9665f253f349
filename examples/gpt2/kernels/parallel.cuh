// For GPUs. Decoding reads each weight once, in kernels of a few microseconds, so what counts is the
// latency of memory. A thread therefore asks for all its data at the start, 16 bytes at a time and
// next to its neighbours', and keeps it in registers.

// Shuffles stay within groups of this many lanes, so a wavefront of 64 acts as two warps.
#define LANES 32
#define WARPS (THREADS / LANES)

__device__ inline float4 zero4() { return make_float4(0, 0, 0, 0); }

__device__ inline float dot(float4 a, float4 b) {
    return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// a x + b y
__device__ inline float4 mix(float a, float4 x, float b, float4 y) {
    return make_float4(a * x.x + b * y.x, a * x.y + b * y.y, a * x.z + b * y.z, a * x.w + b * y.w);
}

// Gives each of `Group` neighbouring lanes their sum.
template <unsigned Group> __device__ __forceinline__ float sum_over(float value) {
#pragma unroll
    for (unsigned step = Group / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// One thread's share of `Floats` numbers that `Team` threads hold together, padded with zeros.
template <unsigned Floats, unsigned Team> struct Share {
    static constexpr unsigned count = (Floats / 4 + Team - 1) / Team;
    float4 quads[count];

    __device__ static unsigned index(unsigned i) { return i * Team + threadIdx.x % Team; }
    __device__ static bool has(unsigned i) { return Floats / 4 % Team == 0 || index(i) < Floats / 4; }

    __device__ __forceinline__ void load(const float* from) {
#pragma unroll
        for (unsigned i = 0; i < count; ++i)
            quads[i] = has(i) ? ((const float4*)from)[index(i)] : zero4();
    }
};

// Each warp normalises its own copy, which costs less than sums through shared memory.
__device__ __forceinline__ void apply(Norm norm, Share<WIDTH, LANES>& x) {
    Share<WIDTH, LANES> gain, shift;
    gain.load(norm.gain);
    shift.load(norm.shift);
    const float4 ones = make_float4(1, 1, 1, 1);
    float sum = 0, squares = 0;
#pragma unroll
    for (unsigned i = 0; i < x.count; ++i) sum += dot(x.quads[i], ones);
    // A real division has a branch, which keeps NVRTC from putting off the loads above.
    const float mean = sum_over<LANES>(sum) / WIDTH;
#pragma unroll
    for (unsigned i = 0; i < x.count; ++i) {
        if (x.has(i)) x.quads[i] = mix(1, x.quads[i], -mean, ones);
        squares += dot(x.quads[i], x.quads[i]);
    }
    const float scale = rsqrtf(sum_over<LANES>(squares) * (1.0f / WIDTH) + norm.epsilon);
#pragma unroll
    for (unsigned i = 0; i < x.count; ++i) {
        const float4 v = x.quads[i], g = gain.quads[i];
        const float4 gained = make_float4(v.x * g.x, v.y * g.y, v.z * g.z, v.w * g.w);
        x.quads[i] = mix(scale, gained, 1, shift.quads[i]);
    }
}

__device__ __forceinline__ void normalize(float* y, const float* x, Norm norm) {
    Share<WIDTH, LANES> row;
    row.load(x);
    apply(norm, row);
#pragma unroll
    for (unsigned i = 0; i < row.count; ++i)
        if (row.has(i) && threadIdx.x < LANES) ((float4*)y)[row.index(i)] = row.quads[i];
}

// Calls put(i, offset(i) + weight[i] . x) for the `Tile` outputs of block blockIdx.y.
//
// A team of threads takes two outputs. With a small tile the team is several warps, so that few
// long rows fill the device as well as many short ones.
template <unsigned Inputs, unsigned Tile, bool Normed, class Offset, class Put>
__device__ __forceinline__ void project(const float* x, Norm norm, const float* weight,
                                        unsigned outputs, Offset offset, Put put) {
    constexpr unsigned team = THREADS / (Tile / 2);
    const unsigned member = threadIdx.x % team, first = blockIdx.y * Tile + threadIdx.x / team * 2;
    // Teams past the end repeat the last row, since all must reach the shuffles.
    const auto clamp = [=](unsigned i) { return i < outputs ? i : outputs - 1; };

    Share<Inputs, team> even, odd, input;
    even.load(weight + (size_t)clamp(first) * Inputs);
    odd.load(weight + (size_t)clamp(first + 1) * Inputs);
    input.load(x);
    const unsigned mine = first + member % 2;
    const float added = offset(clamp(mine));
    if constexpr (Normed) apply(norm, input);

    float sums[2] = {0, 0};
#pragma unroll
    for (unsigned i = 0; i < input.count; ++i) {
        sums[0] += dot(even.quads[i], input.quads[i]);
        sums[1] += dot(odd.quads[i], input.quads[i]);
    }
    sums[0] = sum_over<LANES>(sums[0]);
    sums[1] = sum_over<LANES>(sums[1]);
    float sum = member % 2 ? sums[1] : sums[0];
    if constexpr (team > LANES) {
        __shared__ float partial[WARPS][2];
        if (threadIdx.x % LANES < 2) partial[threadIdx.x / LANES][member % 2] = sum;
        __syncthreads();
        sum = 0;
#pragma unroll
        for (unsigned warp = 0; warp < team / LANES; ++warp)
            sum += partial[(threadIdx.x - member) / LANES + warp][member % 2];
    }
    if (member < 2 && mine < outputs) put(mine, sum + added);
}

// y = softmax(scale keys . query) values, over `length` positions.
//
// A group of lanes takes a few positions at a time, and keeps a softmax of those that it has seen.
// The groups' results are merged at the end.
__device__ __forceinline__ void attend(float* y, const float* query, History keys, History values,
                                       unsigned length, float scale) {
    constexpr unsigned lanes = HEAD <= 64 ? 16 : 32, groups = ATTENTION_THREADS / lanes, few = 4;
    const unsigned lane = threadIdx.x % lanes, group = threadIdx.x / lanes;
    const bool is_in_head = lane < HEAD / 4;
    const auto quad = [=](const float* of) { return is_in_head ? ((const float4*)of)[lane] : zero4(); };

    const float4 q = quad(query);
    float top = -FLT_MAX, total = 0;
    float4 sum = zero4();
    for (unsigned first = 0; first < length; first += groups * few) {
        float4 k[few], v[few];
#pragma unroll
        for (unsigned i = 0; i < few; ++i) {
            const unsigned wanted = first + i * groups + group;
            const unsigned position = wanted < length ? wanted : length - 1;
            k[i] = quad(keys[position]);
            v[i] = quad(values[position]);
        }
        float scores[few], new_top = top;
#pragma unroll
        for (unsigned i = 0; i < few; ++i) {
            const float score = scale * sum_over<lanes>(dot(q, k[i]));
            scores[i] = first + i * groups + group < length ? score : -INFINITY;
            new_top = fmaxf(new_top, scores[i]);
        }
        float kept = expf(top - new_top);
        top = new_top;
#pragma unroll
        for (unsigned i = 0; i < few; ++i) {
            const float share = expf(scores[i] - top);
            total = kept * total + share;
            sum = mix(kept, sum, share, v[i]);
            kept = 1;
        }
    }

    __shared__ float tops[groups], totals[groups];
    __shared__ float4 sums[groups][HEAD / 4];
    if (lane == 0) tops[group] = top;
    __syncthreads();
    float overall = top;
#pragma unroll
    for (unsigned other = 0; other < groups; ++other) overall = fmaxf(overall, tops[other]);
    const float kept = expf(top - overall);
    if (lane == 0) totals[group] = kept * total;
    if (is_in_head) sums[group][lane] = mix(kept, sum, 0, zero4());
    __syncthreads();
    if (threadIdx.x < HEAD) {
        float above = 0, below = 0;
#pragma unroll
        for (unsigned other = 0; other < groups; ++other) {
            above += ((const float*)sums[other])[threadIdx.x];
            below += totals[other];
        }
        y[threadIdx.x] = above / below;
    }
}

// The greatest of the block's ranks.
__device__ __forceinline__ Rank greatest(Rank rank) {
    __shared__ Rank of_warp[WARPS];
#pragma unroll
    for (unsigned step = LANES / 2; step > 0; step /= 2) {
        const Rank other = __shfl_xor_sync(~0u, rank, step);
        if (other > rank) rank = other;
    }
    if (threadIdx.x % LANES == 0) of_warp[threadIdx.x / LANES] = rank;
    __syncthreads();
#pragma unroll
    for (unsigned warp = 0; warp < WARPS; ++warp)
        if (of_warp[warp] > rank) rank = of_warp[warp];
    return rank;
}
