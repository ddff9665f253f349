// CUDA's keywords, integer types, limits and vector types.
// `__global__`, `__shared__` and `__launch_bounds__` are left for rewrite.rs.

#define STREAMFENCE_CPU 1

// Tells compile.rs which compiler this is.
#ifdef __clang__
namespace __sf_clang {}
#endif

#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__
#define __noinline__ __attribute__((noinline))
#define __align__(n) __attribute__((aligned(n)))
// The compiler would take it to mean that memory cannot change across a barrier.
#define __restrict__
#define __restrict

// GNU C++ predefines these, and kernels may use the names.
#undef linux
#undef unix

#define __SF_INLINE inline __attribute__((always_inline))

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef __INTPTR_TYPE__ intptr_t;
typedef __UINTPTR_TYPE__ uintptr_t;

#define NULL __null
#define offsetof(type, member) __builtin_offsetof(type, member)

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define DBL_MAX __DBL_MAX__
#define DBL_MIN __DBL_MIN__
#define DBL_EPSILON __DBL_EPSILON__
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ull
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX

inline void* operator new(size_t, void* place) noexcept { return place; }

// Pairs and quadruples are aligned to their size, up to 16 bytes.
#define __SF_VECTORS(name, T) \
    struct name##1 { T x; }; \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct name##3 { T x, y, z; }; \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    constexpr name##1 make_##name##1(T x) { return {x}; } \
    constexpr name##2 make_##name##2(T x, T y) { return {x, y}; } \
    constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

__SF_VECTORS(char, signed char)
__SF_VECTORS(uchar, unsigned char)
__SF_VECTORS(short, short)
__SF_VECTORS(ushort, unsigned short)
__SF_VECTORS(int, int)
__SF_VECTORS(uint, unsigned)
__SF_VECTORS(long, long)
__SF_VECTORS(ulong, unsigned long)
__SF_VECTORS(longlong, long long)
__SF_VECTORS(ulonglong, unsigned long long)
__SF_VECTORS(float, float)
__SF_VECTORS(double, double)

namespace __sf {
// The type of `threadIdx` and its kin. If the fields were neighbours, GCC would move them as one
// vector somewhere, and from then on assume that any pointer may point at them.
struct Index {
    alignas(64) unsigned x;
    alignas(64) unsigned y;
    alignas(64) unsigned z;
    __SF_INLINE constexpr operator uint3() const { return {x, y, z}; }
};
}

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
    __SF_INLINE constexpr dim3(const __sf::Index& v) : x(v.x), y(v.y), z(v.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

constexpr int warpSize = 32;

