#pragma once

#include <cstdint>

#include "kernels/cuda/packs.cuh"

/// A strip is one pack's columns in some consecutive rows of a matrix. Each thread takes one, so it reads a
/// parameter once and sums its gradient in registers, while a warp still reads along a row.
namespace shardrun::kernels::cuda {

/// The height of a strip in a pass that sums nothing.
inline constexpr std::int64_t kStripRows = 4;

struct Strip {
  std::int64_t index;
  std::int64_t first_row;
  std::int64_t end_row;
  std::int64_t column;
  /// How many columns the strip has.
  int count;
};

template <typename T>
class Strips {
 public:
  static constexpr int kNumel = kRowPackNumel<T>;

  Strips(std::int64_t rows, std::int64_t width, std::int64_t strip_rows)
      : rows_(rows), width_(width), strip_rows_(strip_rows), packs_((width + kNumel - 1) / kNumel) {}

  std::int64_t blocks() const {
    return ((rows_ + strip_rows_ - 1) / strip_rows_ * packs_ + kThreads - 1) / kThreads;
  }

  /// This thread's strip, in a launch of blocks() blocks. The last few threads get a first row past the end.
  __device__ Strip mine() const {
    const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const std::int64_t index = thread / packs_;
    const std::int64_t column = (thread - index * packs_) * kNumel;
    const std::int64_t end = (index + 1) * strip_rows_;
    return {index, index * strip_rows_, end < rows_ ? end : rows_, column,
            width_ - column < kNumel ? static_cast<int>(width_ - column) : kNumel};
  }

 private:
  std::int64_t rows_;
  std::int64_t width_;
  std::int64_t strip_rows_;
  std::int64_t packs_;
};

template <typename T>
using RowPack = Floats<kRowPackNumel<T>>;

/// Loads a pack of the array, or one full of `filler` if the array is null.
template <typename T>
__device__ RowPack<T> load_as(const void* array, std::int64_t i, int count, float filler = 0) {
  if (array != nullptr) return load<kRowPackNumel<T>>(static_cast<const T*>(array) + i, count, filler);
  RowPack<T> x;
#pragma unroll
  for (float& lane : x.lanes) lane = filler;
  return x;
}

template <typename T>
__device__ void store_as(const RowPack<T>& x, void* array, std::int64_t i, int count) {
  store(x, static_cast<T*>(array) + i, count);
}

/// See Note [Sums by band]; a strip is as high as a band. Does nothing if `bands` is null.
template <int kNumel>
__device__ void store_band(const Floats<kNumel>& sums, float* bands, const Strip& strip, std::int64_t width) {
  if (bands != nullptr) store(sums, bands + strip.index * width + strip.column, strip.count);
}

}  // namespace shardrun::kernels::cuda
