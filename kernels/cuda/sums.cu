#include "kernels/cuda/sums.cuh"

namespace shardrun::kernels::cuda {
namespace {

template <typename T>
__global__ void sum_kernel(const double* terms, std::int64_t count, T* total, bool onto_content) {
  double mine = 0;
  for (std::int64_t i = threadIdx.x; i < count; i += kThreads) mine += terms[i];
  const double sum = block_sum(mine);
  if (threadIdx.x == 0) *total = static_cast<T>(onto_content ? *total + sum : sum);
}

}  // namespace

void add_sum(const double* terms, std::int64_t count, double* total, Stream stream) {
  launch(sum_kernel<double>, 1, stream, terms, count, total, true);
}

void store_sum(const double* terms, std::int64_t count, float* total, Stream stream) {
  launch(sum_kernel<float>, 1, stream, terms, count, total, false);
}

}  // namespace shardrun::kernels::cuda
