// A kernel whose answer shows which macros and headers it was compiled with.

#ifdef WITH_HEADERS
#include "outer.h"
#else
#define FROM_HEADERS 0
#endif

#ifndef SCALE
#define SCALE 1
#endif

extern "C" __global__ void answer(uint32_t* out, float x) {
    *out = (uint32_t)(sqrtf(x) + 0.5f) * \
           (SCALE) + FROM_HEADERS;
}
