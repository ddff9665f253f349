// Atomics, fences and cached loads. As in CUDA, an atomic orders no other access.

namespace __sf {

template <class T, class F> inline T update(T* address, F change) {
    T old, wanted;
    __atomic_load(address, &old, __ATOMIC_RELAXED);
    do wanted = change(old);
    while (!__atomic_compare_exchange(address, &old, &wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return old;
}

}  // namespace __sf

// Overloads and not templates, so that `atomicAdd(&unsigned_count, 1)` converts its operand.
#define __SF_ATOMIC(name, T, result) \
    inline T name(T* address, T value) { return result; } \
    inline T name##_block(T* address, T value) { return name(address, value); } \
    inline T name##_system(T* address, T value) { return name(address, value); }

#define __SF_FETCH(name, T, builtin) __SF_ATOMIC(name, T, builtin(address, value, __ATOMIC_RELAXED))
#define __SF_UPDATE(name, T, wanted) \
    __SF_ATOMIC(name, T, __sf::update(address, [=]([[maybe_unused]] T old) -> T { return wanted; }))

#define __SF_CAS(name, T) \
    inline T name(T* address, T expected, T value) { \
        __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED); \
        return expected; \
    }

#define __SF_INTEGER_ATOMICS(T) \
    __SF_FETCH(atomicAdd, T, __atomic_fetch_add) \
    __SF_FETCH(atomicSub, T, __atomic_fetch_sub) \
    __SF_FETCH(atomicAnd, T, __atomic_fetch_and) \
    __SF_FETCH(atomicOr, T, __atomic_fetch_or) \
    __SF_FETCH(atomicXor, T, __atomic_fetch_xor) \
    __SF_FETCH(atomicExch, T, __atomic_exchange_n) \
    __SF_UPDATE(atomicMin, T, value < old ? value : old) \
    __SF_UPDATE(atomicMax, T, value > old ? value : old) \
    __SF_CAS(atomicCAS, T) \
    __SF_CAS(atomicCAS_block, T) \
    __SF_CAS(atomicCAS_system, T)

__SF_INTEGER_ATOMICS(int)
__SF_INTEGER_ATOMICS(unsigned)
__SF_INTEGER_ATOMICS(unsigned long long)
__SF_UPDATE(atomicMin, long long, value < old ? value : old)
__SF_UPDATE(atomicMax, long long, value > old ? value : old)
__SF_CAS(atomicCAS, unsigned short)
__SF_UPDATE(atomicInc, unsigned, old >= value ? 0 : old + 1)
__SF_UPDATE(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
__SF_UPDATE(atomicAdd, float, old + value)
__SF_UPDATE(atomicAdd, double, old + value)
__SF_UPDATE(atomicExch, float, value)

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
// A block's threads share one thread of the host.
inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }

template <class T> inline T __ldg(const T* address) { return *address; }

// The hinted forms are used to see other blocks' writes, so each one really reaches memory.
#define __SF_LOAD(name) \
    template <class T> inline T name(const T* address) { return __threadfence_block(), *address; }
#define __SF_STORE(name) \
    template <class T, class V> inline void name(T* address, V value) { *address = value, __threadfence_block(); }

__SF_LOAD(__ldca)
__SF_LOAD(__ldcg)
__SF_LOAD(__ldcs)
__SF_LOAD(__ldcv)
__SF_LOAD(__ldlu)
__SF_STORE(__stcg)
__SF_STORE(__stcs)
__SF_STORE(__stwb)
__SF_STORE(__stwt)

