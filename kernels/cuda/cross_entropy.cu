#include <cassert>
#include <cmath>

#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/sums.cuh"

// One block takes one row, so all of its threads agree on the label, and take the same branches on it.
namespace shardrun::kernels::cuda {
namespace {

/// This thread's packs of a row. With an odd vocabulary most rows start unaligned, so a short first
/// pack brings the others onto boundaries.
template <typename T, typename Visit>
__device__ void for_each_row_pack(const T* row, std::int64_t classes, Visit visit) {
  constexpr int kNumel = kRowPackNumel<T>;
  const int past_boundary = static_cast<int>(reinterpret_cast<std::uintptr_t>(row) % kPackBytes / sizeof(T));
  const int to_boundary = (kNumel - past_boundary) % kNumel;
  const int head = classes < to_boundary ? static_cast<int>(classes) : to_boundary;
  if (threadIdx.x == 0 && head > 0) visit(0, head);
  for_each_pack<kNumel>(head + threadIdx.x * kNumel, kThreads * kNumel, classes, visit);
}

/// Reads the row once: each thread keeps a sum relative to its own maximum so far. fmaxf passes over
/// NaNs; they surface in the sum.
template <typename T>
__device__ Normalizer normalizer(const T* logits, std::int64_t classes) {
  constexpr int kNumel = kRowPackNumel<T>;
  float max = kLowestLogit;
  float sum = 0;
  for_each_row_pack(logits, classes, [&](std::int64_t i, int count) {
    const Floats<kNumel> x = load<kNumel>(logits + i, count, -INFINITY);
    const float old_max = max;
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) max = fmaxf(max, x.lanes[lane]);
    float pack_sum = 0;
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) pack_sum += expf(x.lanes[lane] - max);
    sum = sum * expf(old_max - max) + pack_sum;
  });
  const float row_max = block_reduce(max, [](float a, float b) { return fmaxf(a, b); });
  return {row_max, logf(static_cast<float>(block_sum(sum * expf(max - row_max))))};
}

template <typename T>
__global__ void forward_kernel(const CrossEntropy pass, double* losses) {
  const std::int64_t row = blockIdx.x;
  const std::int64_t label = pass.labels[row];
  const T* logits = static_cast<const T*>(pass.logits) + row * pass.row_stride;
  const bool ignored = label == pass.ignored_label;
  const Normalizer softmax = ignored ? Normalizer{} : normalizer(logits, pass.classes);
  if (threadIdx.x == 0) {
    assert((ignored || (label >= 0 && label < pass.classes)) && "a label is outside the model's classes");
    pass.normalizers[row] = softmax;
    losses[row] = ignored ? 0 : -softmax.log_probability(widen(logits[label]));
  }
}

template <typename T>
__global__ void backward_kernel(const CrossEntropy pass, const float* upstream) {
  constexpr int kNumel = kRowPackNumel<T>;
  const std::int64_t row = blockIdx.x;
  const std::int64_t label = pass.labels[row];
  T* logits = static_cast<T*>(pass.logits) + row * pass.row_stride;
  const Normalizer softmax = pass.normalizers[row];
  const float scale = *upstream;
  for_each_row_pack(logits, pass.classes, [&](std::int64_t i, int count) {
    Floats<kNumel> x{};
    if (label != pass.ignored_label) {
      x = load<kNumel>(logits + i, count, -INFINITY);
#pragma unroll
      for (int lane = 0; lane < kNumel; ++lane) {
        x.lanes[lane] = logit_gradient<Math>(x.lanes[lane], label - i == lane ? 1.0F : 0.0F, softmax, scale);
      }
    }
    store(x, logits + i, count);
  });
}

}  // namespace

void cross_entropy_forward(const CrossEntropy& pass, float* loss, double* scratch, Stream stream) {
  with_type(pass.type,
            [&](auto logit) { launch(forward_kernel<decltype(logit)>, pass.rows, stream, pass, scratch); });
  store_sum(scratch, pass.rows, loss, stream);
}

void cross_entropy_backward(const CrossEntropy& pass, const float* upstream, Stream stream) {
  with_type(pass.type,
            [&](auto logit) { launch(backward_kernel<decltype(logit)>, pass.rows, stream, pass, upstream); });
}

}  // namespace shardrun::kernels::cuda
