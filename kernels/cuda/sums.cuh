#pragma once

#include <cstdint>

#include <cub/block/block_reduce.cuh>

#include "kernels/cuda/packs.cuh"

/// Sums take two launches, a partial sum for each block and then one block over those, because atomic
/// additions would land in a different order each time.
namespace shardrun::kernels::cuda {

/// Every thread of the block must call it, and every thread gets the result.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ T result;
  const T first_threads = Reduce(storage).Reduce(value, combine);
  if (threadIdx.x == 0) result = first_threads;
  __syncthreads();
  const T everyones = result;
  __syncthreads();  // The next call may use the same shared memory.
  return everyones;
}

__device__ inline double block_sum(double value) {
  return block_reduce(value, [](double a, double b) { return a + b; });
}

/// In double precision, where the square of a finite float cannot overflow.
__device__ inline double square(float x) { return static_cast<double>(x) * x; }

/// Stores the block's sum of `value` as its element of `partial_sums`.
__device__ inline void store_partial_sum(double value, double* partial_sums) {
  const double sum = block_sum(value);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

/// Enqueues *total += the sum of the terms.
void add_sum(const double* terms, std::int64_t count, double* total, Stream stream);

/// Enqueues *total = the sum of the terms.
void store_sum(const double* terms, std::int64_t count, float* total, Stream stream);

}  // namespace shardrun::kernels::cuda
