#pragma once

// Note [Shared formulas]
// The formulas here and in kernels/optimizers are templates over a number type F, which is a float on a GPU
// and a vector of floats on a CPU, and over a class Math that supplies what has no operator, such as sqrt.
// They choose with ?:, which works on both. None is contracted into fused multiply-adds unasked, so an
// optimizer step gives the same bits at any position and with any instruction set, and replicas on
// unlike hosts cannot drift apart.

#ifdef __CUDACC__
#define SHARDRUN_HD __host__ __device__ __forceinline__
#else
#define SHARDRUN_HD [[gnu::always_inline]] inline
#endif
