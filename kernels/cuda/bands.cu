#include "kernels/cuda/packs.cuh"

// See Note [Sums by band].
namespace shardrun::kernels::cuda {
namespace {

/// A block takes this many packs of columns. Its teams of as many threads take the bands in turn.
constexpr int kBlockPacks = 8;
constexpr int kTeams = kThreads / kBlockPacks;

template <typename T>
__global__ void add_bands_kernel(const AddBands pass) {
  __shared__ Floats<kPackNumel> sums[kTeams][kBlockPacks];
  const int team = threadIdx.x / kBlockPacks;
  const int pack = threadIdx.x % kBlockPacks;
  const std::int64_t width = pass.tokens.width;
  const std::int64_t column = (std::int64_t{blockIdx.x} * kBlockPacks + pack) * kPackNumel;
  // 0 or less past the last column, where nothing is then loaded or stored.
  const int count = width - column < kPackNumel ? static_cast<int>(width - column) : kPackNumel;
  const std::int64_t bands = pass.tokens.bands();

  Floats<kPackNumel> sum{};
  for (std::int64_t band = team; band < bands; band += kTeams) {
    sum += load(pass.bands + band * width + column, count);
  }
  sums[team][pack] = sum;
  __syncthreads();
  if (team > 0) return;
  for (int other = 1; other < kTeams; ++other) sum += sums[other][pack];
  store(sum, static_cast<T*>(pass.total) + column, count);
}

}  // namespace

void add_bands(const AddBands& pass, Stream stream) {
  constexpr std::int64_t kBlockColumns = kBlockPacks * kPackNumel;
  with_type(pass.tokens.type, [&](auto element) {
    launch(add_bands_kernel<decltype(element)>, (pass.tokens.width + kBlockColumns - 1) / kBlockColumns,
           stream, pass);
  });
}

}  // namespace shardrun::kernels::cuda
