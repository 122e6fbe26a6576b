#include "kernels/cuda/strips.cuh"

// A warp takes a row's statistics. It reads the row several times, but from memory only once.
namespace shardrun::kernels::cuda {
namespace {

constexpr int kWarps = kThreads / kWarp;

std::int64_t blocks_for_rows(const Tokens& tokens) { return (tokens.rows + kWarps - 1) / kWarps; }

/// The row that this thread's warp works on.
__device__ std::int64_t my_row() { return std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp; }

/// A thread gets the same columns each time, so it may read what it has stored.
template <typename T, typename Visit>
__device__ void for_each_warp_pack(std::int64_t width, Visit visit) {
  constexpr int kNumel = kRowPackNumel<T>;
  for_each_pack<kNumel>(threadIdx.x % kWarp * kNumel, kWarp * kNumel, width, visit);
}

/// Every thread of the warp must call it, and all get the same bits.
__device__ float row_mean(float sum, std::int64_t width) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  return sum / static_cast<float>(width);
}

template <int kNumel>
__device__ void drop(Floats<kNumel>& x, const Dropout& dropout, std::int64_t row, std::int64_t column) {
  const Dropout::Row mask = dropout.row(row);
#pragma unroll
  for (int lane = 0; lane < kNumel; ++lane) {
    x.lanes[lane] = mask.apply(x.lanes[lane], static_cast<std::uint32_t>(column) + lane);
  }
}

template <typename T>
__device__ void blend(const NormForward& pass, std::int64_t row, std::int64_t column, int count) {
  const std::int64_t i = row * pass.tokens.width + column;
  RowPack<T> x = load_as<T>(pass.input, i, count);
  const RowPack<T> residual = load_as<T>(pass.residual, i, count);
  x += load_as<T>(pass.bias, column, count);
  if (pass.dropout.active()) drop(x, pass.dropout, row, column);
  x += residual;
  store_as<T>(x, pass.sum, i, count);
}

template <typename T>
__global__ void blend_kernel(const NormForward pass, const Strips<T> strips) {
  const Strip strip = strips.mine();
  for (std::int64_t row = strip.first_row; row < strip.end_row; ++row) {
    blend<T>(pass, row, strip.column, strip.count);
  }
}

template <typename T>
__global__ void norm_kernel(const NormForward pass) {
  constexpr int kNumel = kRowPackNumel<T>;
  const std::int64_t row = my_row();
  if (row >= pass.tokens.rows) return;
  const std::int64_t width = pass.tokens.width;
  const T* sum = static_cast<const T*>(pass.sum != nullptr ? pass.sum : pass.input) + row * width;
  if (pass.sum != nullptr) {
    for_each_warp_pack<T>(width, [&](std::int64_t column, int count) { blend<T>(pass, row, column, count); });
  }

  float total = 0;
  if (pass.centred) {
    for_each_warp_pack<T>(width, [&](std::int64_t column, int count) {
      const RowPack<T> x = load<kNumel>(sum + column, count);
#pragma unroll
      for (const float lane : x.lanes) total += lane;
    });
  }
  const float mean = row_mean(total, width);
  float squares = 0;
  for_each_warp_pack<T>(width, [&](std::int64_t column, int count) {
    const RowPack<T> x = load<kNumel>(sum + column, count, mean);
#pragma unroll
    for (const float lane : x.lanes) squares += (lane - mean) * (lane - mean);
  });
  const Moments moments = moments_from(mean, row_mean(squares, width), pass.epsilon);
  if (threadIdx.x % kWarp == 0) pass.moments[row] = moments;

  for_each_warp_pack<T>(width, [&](std::int64_t column, int count) {
    RowPack<T> x = load<kNumel>(sum + column, count);
    const RowPack<T> weight = load_as<T>(pass.weight, column, count);
#pragma unroll
    for (int lane = 0; lane < kNumel; ++lane) {
      x.lanes[lane] = moments.standardize(x.lanes[lane]) * weight.lanes[lane];
    }
    x += load_as<T>(pass.shift, column, count);
    store_as<T>(x, pass.output, row * width + column, count);
  });
}

template <typename T>
__global__ void drift_kernel(const NormBackward pass, Drift* drifts) {
  const std::int64_t row = my_row();
  if (row >= pass.tokens.rows) return;
  const std::int64_t width = pass.tokens.width;
  const Moments moments = pass.moments[row];
  float shift = 0;
  float stretch = 0;
  for_each_warp_pack<T>(width, [&](std::int64_t column, int count) {
    const RowPack<T> gradient = load_as<T>(pass.gradient, row * width + column, count);
    const RowPack<T> sum = load_as<T>(pass.sum, row * width + column, count);
    const RowPack<T> weight = load_as<T>(pass.weight, column, count);
#pragma unroll
    for (int lane = 0; lane < kRowPackNumel<T>; ++lane) {
      const float weighted = gradient.lanes[lane] * weight.lanes[lane];
      shift += weighted;
      stretch += weighted * moments.standardize(sum.lanes[lane]);
    }
  });
  const Drift drift = {pass.centred ? row_mean(shift, width) : 0, row_mean(stretch, width)};
  if (threadIdx.x % kWarp == 0) drifts[row] = drift;
}

template <typename T>
__global__ void norm_backward_kernel(const NormBackward pass, const Drift* drifts, const Strips<T> strips) {
  const Strip strip = strips.mine();
  if (strip.first_row >= strip.end_row) return;
  const std::int64_t width = pass.tokens.width;
  const RowPack<T> weight = load_as<T>(pass.weight, strip.column, strip.count);
  RowPack<T> of_weight{};
  RowPack<T> of_shift{};
  RowPack<T> of_bias{};
  for (std::int64_t row = strip.first_row; row < strip.end_row; ++row) {
    const std::int64_t i = row * width + strip.column;
    RowPack<T> x = load_as<T>(pass.gradient, i, strip.count);
    if (pass.weight != nullptr) {
      const RowPack<T> sum = load_as<T>(pass.sum, i, strip.count);
      const Moments moments = pass.moments[row];
      const Drift drift = drifts[row];
      of_shift += x;
#pragma unroll
      for (int lane = 0; lane < kRowPackNumel<T>; ++lane) {
        const float unit = moments.standardize(sum.lanes[lane]);
        of_weight.lanes[lane] += x.lanes[lane] * unit;
        x.lanes[lane] = drift.input_gradient(x.lanes[lane] * weight.lanes[lane], unit, moments);
      }
      store_as<T>(x, pass.of_sum, i, strip.count);
    }
    if (pass.dropout.active()) {
      drop(x, pass.dropout, row, strip.column);
      store_as<T>(x, pass.of_input, i, strip.count);
    }
    of_bias += x;
  }
  store_band(of_weight, pass.weight_bands, strip, width);
  store_band(of_shift, pass.shift_bands, strip, width);
  store_band(of_bias, pass.bias_bands, strip, width);
}

}  // namespace

void norm_forward(const NormForward& pass, Stream stream) {
  with_type(pass.tokens.type, [&](auto element) {
    using T = decltype(element);
    if (pass.weight != nullptr) return launch(norm_kernel<T>, blocks_for_rows(pass.tokens), stream, pass);
    const Strips<T> strips(pass.tokens.rows, pass.tokens.width, kStripRows);
    if (pass.sum != nullptr) launch(blend_kernel<T>, strips.blocks(), stream, pass, strips);
  });
}

void norm_backward(const NormBackward& pass, Drift* scratch, Stream stream) {
  with_type(pass.tokens.type, [&](auto element) {
    using T = decltype(element);
    if (pass.weight != nullptr) launch(drift_kernel<T>, blocks_for_rows(pass.tokens), stream, pass, scratch);
    const Strips<T> strips(pass.tokens.rows, pass.tokens.width, pass.tokens.band_rows());
    launch(norm_backward_kernel<T>, strips.blocks(), stream, pass, scratch, strips);
  });
}

}  // namespace shardrun::kernels::cuda
