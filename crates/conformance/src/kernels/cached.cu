// Each launch gives the next number after NUMBER, so it shows both the build and the module.

#ifndef NUMBER
#define NUMBER 1
#endif

__device__ uint32_t launches;

extern "C" __global__ void number(uint32_t* out) {
    *out = (NUMBER) + launches++;
}
