// NVRTC itself has size_t, assert, printf and CUDA's intrinsics.
#define STREAMFENCE_CUDA 1

// Unlike __int_as_float, these are constant expressions.
#ifndef INFINITY
#define INFINITY __INFINITY__
#endif
#ifndef NAN
#define NAN __NAN__
#endif

// Older devices cannot sleep, and any shorter time is allowed.
#if __CUDA_ARCH__ < 700
#define __nanosleep(nanoseconds) ((void)(nanoseconds))
#endif
