#include "kernels/cuda/strips.cuh"

namespace shardrun::kernels::cuda {
namespace {

/// The strips' rows are single heads, and their columns a head's pairs.
template <typename T>
__global__ void rotate_kernel(const Rotate pass, std::int64_t heads, const Strips<T> strips) {
  const Strip strip = strips.mine();
  if (strip.first_row >= strip.end_row) return;
  const std::int64_t angle = strip.first_row / heads * pass.pairs + strip.column;
  const std::int64_t i = strip.first_row * 2 * pass.pairs + strip.column;
  const RowPack<T> cosine = load_as<T>(pass.cosines, angle, strip.count);
  const RowPack<T> sine = load_as<T>(pass.sines, angle, strip.count);
  RowPack<T> x = load_as<T>(pass.input, i, strip.count);
  RowPack<T> y = load_as<T>(pass.input, i + pass.pairs, strip.count);
#pragma unroll
  for (int lane = 0; lane < kRowPackNumel<T>; ++lane) {
    turn(x.lanes[lane], y.lanes[lane], cosine.lanes[lane], sine.lanes[lane] * pass.direction);
  }
  store_as<T>(x, pass.output, i, strip.count);
  store_as<T>(y, pass.output, i + pass.pairs, strip.count);
}

}  // namespace

void rotate(const Rotate& pass, Stream stream) {
  const std::int64_t heads = pass.tokens.width / (2 * pass.pairs);
  with_type(pass.tokens.type, [&](auto element) {
    using T = decltype(element);
    const Strips<T> strips(pass.tokens.rows * heads, pass.pairs, 1);
    launch(rotate_kernel<T>, strips.blocks(), stream, pass, heads, strips);
  });
}

}  // namespace shardrun::kernels::cuda
