// See Note [CUDA on the host]. accesses.cpp exports the table, once it has wrapped its kernels.
#define shardrun_cuda_module shardrun_unwrapped_cuda_module

#include "kernels/cuda/activations.cu"
#include "kernels/cuda/bands.cu"
#include "kernels/cuda/cross_entropy.cu"
#include "kernels/cuda/flat.cu"
#include "kernels/cuda/module.cu"
#include "kernels/cuda/norms.cu"
#include "kernels/cuda/quantised.cu"
#include "kernels/cuda/rotate.cu"
#include "kernels/cuda/sums.cu"
#include "kernels/cuda/update.cu"
