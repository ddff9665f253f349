// Arithmetic that rounds up, down or towards zero. In a double, a product of floats is exact, and a
// quotient or a root equals a float only if the exact one does.

#define __SF_DIRECTED(suffix, mode) \
    __device__ inline float __fadd##suffix(float x, float y) { return __sf_float::to_float(__sf_float::sum(x, y, mode), mode); } \
    __device__ inline float __fsub##suffix(float x, float y) { return __fadd##suffix(x, -y); } \
    __device__ inline float __fmul##suffix(float x, float y) { return __sf_float::to_float(double(x) * y, mode); } \
    __device__ inline float __fdiv##suffix(float x, float y) { return __sf_float::to_float(double(x) / y, mode); } \
    __device__ inline float __frcp##suffix(float x) { return __fdiv##suffix(1, x); } \
    __device__ inline float __fsqrt##suffix(float x) { return __sf_float::to_float(sqrt(double(x)), mode); } \
    __device__ inline float __fmaf##suffix(float x, float y, float z) { \
        return __sf_float::to_float(__sf_float::sum(double(x) * y, z, mode), mode); \
    } \
    __device__ inline float __fmaf_ieee##suffix(float x, float y, float z) { return __fmaf##suffix(x, y, z); }
__SF_DIRECTED(_rz, __sf_float::Zero)
__SF_DIRECTED(_ru, __sf_float::Up)
__SF_DIRECTED(_rd, __sf_float::Down)
