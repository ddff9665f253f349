// Each thread moves one unit.
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

template <int N> struct Bytes { uint32_t words[N / 4]; };

// A warp reads its arguments one address at a time, so a thread takes four bytes of them.
#define WRITE \
    const uint32_t first = 4 * INDEX, word = first < count ? bytes.words[INDEX] : 0; \
    for (uint32_t i = 0; i < 4 && first + i < count; ++i) to[first + i] = word >> 8 * i;

extern "C" __global__ void write_small(uint8_t* to, uint32_t count, Bytes<64> bytes) {
    WRITE
}
extern "C" __global__ void write_medium(uint8_t* to, uint32_t count, Bytes<512> bytes) {
    WRITE
}
extern "C" __global__ void write_large(uint8_t* to, uint32_t count, Bytes<2048> bytes) {
    WRITE
}

extern "C" __global__ void fill_units(uint8_t* to, uint32_t count, uint32_t unit, uint32_t value) {
    if (INDEX >= count) return;
    if (unit == 4) ((uint32_t*)to)[INDEX] = value;
    else if (unit == 2) ((uint16_t*)to)[INDEX] = (uint16_t)value;
    else to[INDEX] = (uint8_t)value;
}

extern "C" __global__ void copy_units(uint8_t* to, uint32_t count, uint32_t unit, const uint8_t* from,
                                      uint32_t per_row, uint32_t to_pitch, uint32_t from_pitch) {
    if (INDEX >= count) return;
    uint64_t row = INDEX / per_row, column = INDEX % per_row * unit;
    to += row * to_pitch + column;
    from += row * from_pitch + column;
    if (unit == 4) *(uint32_t*)to = *(const uint32_t*)from;
    else *to = *from;
}
