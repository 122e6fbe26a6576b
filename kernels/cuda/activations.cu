#include "kernels/cuda/strips.cuh"

namespace shardrun::kernels::cuda {
namespace {

template <Curve kCurve, typename T>
__global__ void activation_kernel(const Activation pass, void* output, const Strips<T> strips) {
  const Strip strip = strips.mine();
  const RowPack<T> bias = load_as<T>(pass.bias, strip.column, strip.count);
  for (std::int64_t row = strip.first_row; row < strip.end_row; ++row) {
    const std::int64_t i = row * pass.tokens.width + strip.column;
    RowPack<T> x = load_as<T>(pass.input, i, strip.count);
    const RowPack<T> factor = load_as<T>(pass.factor, i, strip.count, 1);
    x += bias;
#pragma unroll
    for (int lane = 0; lane < kRowPackNumel<T>; ++lane) {
      x.lanes[lane] = activate<kCurve, Math>(x.lanes[lane]).value * factor.lanes[lane];
    }
    store_as<T>(x, output, i, strip.count);
  }
}

template <Curve kCurve, typename T>
__global__ void activation_backward_kernel(const Activation pass, const ActivationGradients gradients,
                                           const Strips<T> strips) {
  const Strip strip = strips.mine();
  if (strip.first_row >= strip.end_row) return;
  const RowPack<T> bias = load_as<T>(pass.bias, strip.column, strip.count);
  RowPack<T> of_bias{};
  for (std::int64_t row = strip.first_row; row < strip.end_row; ++row) {
    const std::int64_t i = row * pass.tokens.width + strip.column;
    RowPack<T> x = load_as<T>(pass.input, i, strip.count);
    const RowPack<T> of_output = load_as<T>(gradients.of_output, i, strip.count);
    const RowPack<T> factor = load_as<T>(pass.factor, i, strip.count, 1);
    RowPack<T> of_factor;
    x += bias;
#pragma unroll
    for (int lane = 0; lane < kRowPackNumel<T>; ++lane) {
      const Point<float> point = activate<kCurve, Math>(x.lanes[lane]);
      of_factor.lanes[lane] = of_output.lanes[lane] * point.value;
      x.lanes[lane] = of_output.lanes[lane] * factor.lanes[lane] * point.slope;
    }
    store_as<T>(x, gradients.of_input, i, strip.count);
    if (pass.factor != nullptr) store_as<T>(of_factor, gradients.of_factor, i, strip.count);
    of_bias += x;
  }
  store_band(of_bias, gradients.bias_bands, strip, pass.tokens.width);
}

}  // namespace

void activation_forward(const Activation& pass, void* output, Stream stream) {
  with_curve(pass.curve, [&](auto curve) {
    using Constant = decltype(curve);
    with_type(pass.tokens.type, [&](auto element) {
      using T = decltype(element);
      const Strips<T> strips(pass.tokens.rows, pass.tokens.width, kStripRows);
      launch(activation_kernel<Constant::value, T>, strips.blocks(), stream, pass, output, strips);
    });
  });
}

void activation_backward(const Activation& pass, const ActivationGradients& gradients, Stream stream) {
  with_curve(pass.curve, [&](auto curve) {
    using Constant = decltype(curve);
    with_type(pass.tokens.type, [&](auto element) {
      using T = decltype(element);
      const Strips<T> strips(pass.tokens.rows, pass.tokens.width, pass.tokens.band_rows());
      launch(activation_backward_kernel<Constant::value, T>, strips.blocks(), stream, pass, gradients,
             strips);
    });
  });
}

}  // namespace shardrun::kernels::cuda
