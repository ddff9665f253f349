// CUDA's maths library, over the C library's. Declared here, since <cmath> is slow to compile.

namespace __sf {
template <class T> struct Integer {};
template <> struct Integer<int> { typedef double Real; };
template <> struct Integer<unsigned> : Integer<int> {};
template <> struct Integer<long> : Integer<int> {};
template <> struct Integer<unsigned long> : Integer<int> {};
template <> struct Integer<long long> : Integer<int> {};
template <> struct Integer<unsigned long long> : Integer<int> {};
}

// Each has a double form, a float form that ends in f, and overloads of the first.
#define __SF_OVERLOADS_1(name) \
    inline float name(float x) { return name##f(x); } \
    template <class T, class R = typename __sf::Integer<T>::Real> inline R name(T x) { return name(R(x)); }

#define __SF_MATH_1(name) \
    extern "C" double name(double); \
    extern "C" float name##f(float); \
    __SF_OVERLOADS_1(name)

#define __SF_MATH_2(name) \
    extern "C" double name(double, double); \
    extern "C" float name##f(float, float); \
    inline float name(float x, float y) { return name##f(x, y); } \
    template <class T, class U, class = decltype(double(T() * U()))> \
    inline double name(T x, U y) { return name(double(x), double(y)); }

__SF_MATH_1(acos) __SF_MATH_1(acosh) __SF_MATH_1(asin) __SF_MATH_1(asinh) __SF_MATH_1(atan)
__SF_MATH_1(atanh) __SF_MATH_1(cbrt) __SF_MATH_1(ceil) __SF_MATH_1(cos) __SF_MATH_1(cosh)
__SF_MATH_1(erf) __SF_MATH_1(erfc) __SF_MATH_1(exp) __SF_MATH_1(exp10) __SF_MATH_1(exp2)
__SF_MATH_1(expm1) __SF_MATH_1(fabs) __SF_MATH_1(floor) __SF_MATH_1(lgamma) __SF_MATH_1(log)
__SF_MATH_1(log10) __SF_MATH_1(log1p) __SF_MATH_1(log2) __SF_MATH_1(logb) __SF_MATH_1(nearbyint)
__SF_MATH_1(rint) __SF_MATH_1(round) __SF_MATH_1(sin) __SF_MATH_1(sinh) __SF_MATH_1(sqrt)
__SF_MATH_1(tan) __SF_MATH_1(tanh) __SF_MATH_1(tgamma) __SF_MATH_1(trunc)

__SF_MATH_2(atan2) __SF_MATH_2(copysign) __SF_MATH_2(fdim) __SF_MATH_2(fmod) __SF_MATH_2(hypot)
__SF_MATH_2(nextafter) __SF_MATH_2(pow) __SF_MATH_2(remainder)

#define __SF_MATH_REST(T, f) \
    extern "C" { \
    T fma##f(T, T, T); \
    T frexp##f(T, int*); \
    T ldexp##f(T, int); \
    T modf##f(T, T*); \
    T nan##f(const char*); \
    T remquo##f(T, T, int*); \
    T scalbn##f(T, int); \
    int ilogb##f(T); \
    long lrint##f(T); \
    long lround##f(T); \
    long long llrint##f(T); \
    long long llround##f(T); \
    void sincos##f(T, T*, T*); \
    } \
    /* Written out, since a call to the C library for each would halt vectorisation. */ \
    constexpr T fmin##f(T x, T y) { return x < y || y != y ? x : y; } \
    constexpr T fmax##f(T x, T y) { return x > y || y != y ? x : y; } \
    inline T rsqrt##f(T x) { return 1 / sqrt(x); } \
    inline T rcbrt##f(T x) { return 1 / cbrt(x); } \
    inline T rhypot##f(T x, T y) { return 1 / hypot(x, y); } \
    inline T norm3d##f(T x, T y, T z) { return hypot(hypot(x, y), z); } \
    inline T normcdf##f(T x) { return erfc(x * -0.70710678118654752440) / 2; } \
    inline T sinpi##f(T x) { return __sf::sine_of_half_turns(x); } \
    inline T cospi##f(T x) { return __sf::sine_of_half_turns(0.5 - fabs(remainder(x, 2.0))); } \
    inline void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi##f(x), *cosine = cospi##f(x); } \
    constexpr bool isnan(T x) { return __builtin_isnan(x); } \
    constexpr bool isinf(T x) { return __builtin_isinf(x); } \
    constexpr bool isfinite(T x) { return __builtin_isfinite(x); } \
    inline bool signbit(T x) { return __builtin_signbit(x); }

namespace __sf {
// Reduced before the multiplication by pi, so that whole numbers give exactly zero.
inline double sine_of_half_turns(double x) {
    x = remainder(x, 2.0);
    return sin(3.14159265358979323846 * (fabs(x) > 0.5 ? copysign(1.0, x) - x : x));
}
}

__SF_MATH_REST(double, )
__SF_MATH_REST(float, f)
__SF_OVERLOADS_1(rsqrt) __SF_OVERLOADS_1(rcbrt) __SF_OVERLOADS_1(normcdf)
__SF_OVERLOADS_1(sinpi) __SF_OVERLOADS_1(cospi)

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float frexp(float x, int* exponent) { return frexpf(x, exponent); }
inline float ldexp(float x, int exponent) { return ldexpf(x, exponent); }
inline float modf(float x, float* whole) { return modff(x, whole); }
inline float pow(float x, int y) { return powf(x, y); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float fdividef(float x, float y) { return x / y; }

constexpr int abs(int x) { return x < 0 ? 0u - x : x; }
constexpr long abs(long x) { return x < 0 ? 0ul - x : x; }
constexpr long long abs(long long x) { return x < 0 ? 0ull - x : x; }
constexpr long labs(long x) { return abs(x); }
constexpr long long llabs(long long x) { return abs(x); }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }

#define __SF_MIN_MAX(min, max, R, T, U) \
    constexpr R min(T x, U y) { return (R)x < (R)y ? x : y; } \
    constexpr R max(T x, U y) { return (R)x > (R)y ? x : y; }
#define __SF_INTEGER_MIN_MAX(T) \
    __SF_MIN_MAX(min, max, T, T, T) \
    __SF_MIN_MAX(min, max, unsigned T, unsigned T, unsigned T) \
    __SF_MIN_MAX(min, max, unsigned T, T, unsigned T) \
    __SF_MIN_MAX(min, max, unsigned T, unsigned T, T)

__SF_INTEGER_MIN_MAX(int)
__SF_INTEGER_MIN_MAX(long)
__SF_INTEGER_MIN_MAX(long long)
__SF_MIN_MAX(umin, umax, unsigned, unsigned, unsigned)
__SF_MIN_MAX(llmin, llmax, long long, long long, long long)
__SF_MIN_MAX(ullmin, ullmax, uint64_t, uint64_t, uint64_t)

#define __SF_REAL_MIN_MAX(name, real) \
    constexpr float name(float x, float y) { return real##f(x, y); } \
    constexpr double name(float x, double y) { return real(double(x), y); } \
    constexpr double name(double x, float y) { return real(x, double(y)); }

__SF_REAL_MIN_MAX(fmin, fmin)
__SF_REAL_MIN_MAX(fmax, fmax)
__SF_REAL_MIN_MAX(min, fmin)
__SF_REAL_MIN_MAX(max, fmax)
constexpr double min(double x, double y) { return fmin(x, y); }
constexpr double max(double x, double y) { return fmax(x, y); }

