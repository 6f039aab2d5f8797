// Marks a function that CPU and CUDA kernels share. It is static because it is compiled for several
// instruction sets.
#pragma once

#ifdef __CUDACC__
#define DTENSOR_RULES_BOTH_BACKENDS static __device__ __forceinline__
#else
#define DTENSOR_RULES_BOTH_BACKENDS static inline
#endif
