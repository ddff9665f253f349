// What NVRTC has with no `#include`, and the compilers of the CPU and of HIP do not.

__device__ inline float __fmaf_ieee_rn(float x, float y, float z) { return __fmaf_rn(x, y, z); }

namespace std {
template <class _T> struct __sf_plain { typedef _T type; };
template <class _T> struct __sf_plain<_T&> { typedef _T type; };
template <class _T> __device__ constexpr typename __sf_plain<_T>::type&& move(_T&& x) noexcept {
    return static_cast<typename __sf_plain<_T>::type&&>(x);
}
template <class _T> __device__ constexpr _T&& forward(typename __sf_plain<_T>::type& x) noexcept {
    return static_cast<_T&&>(x);
}
template <class _T> __device__ constexpr _T&& forward(typename __sf_plain<_T>::type&& x) noexcept {
    return static_cast<_T&&>(x);
}

// The compiler fills in the fields.
template <class _T> class initializer_list {
    const _T* first;
    decltype(sizeof 0) count;
    __device__ constexpr initializer_list(const _T* at, decltype(sizeof 0) n) : first(at), count(n) {}

public:
    __device__ constexpr initializer_list() : first(nullptr), count(0) {}
    __device__ constexpr const _T* begin() const { return first; }
    __device__ constexpr const _T* end() const { return first + count; }
    __device__ constexpr decltype(sizeof 0) size() const { return count; }
};
}

// Never defined. They go with inline PTX, and do no harm in a function that no kernel calls.
__device__ size_t __cvta_generic_to_global(const void*);
__device__ size_t __cvta_generic_to_shared(const void*);
