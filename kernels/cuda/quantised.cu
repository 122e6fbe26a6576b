#include "kernels/cuda/packs.cuh"
#include "kernels/optimizers/base/formulas.h"

// A warp updates a block of quantised moments, and each of its threads has one word of either moment's codes.
// See Note [Moments in 8 bits].
namespace shardrun::kernels::cuda {
namespace {

static_assert(QuantisedBlock::kNumel == kWarp * kPackNumel && kPackNumel == sizeof(std::uint32_t));

template <int kMoment>
__device__ Floats<kPackNumel> load_moment(const QuantisedBlock& block) {
  const std::uint32_t word = block.codes[kMoment][threadIdx.x % kWarp];
  const std::uint32_t base = block.bases[kMoment];
  Floats<kPackNumel> values;
#pragma unroll
  for (int lane = 0; lane < kPackNumel; ++lane)
    values.lanes[lane] = MomentCode<kMoment>::template decode<float>((word >> (8 * lane)) & 0xff, base);
  return values;
}

/// Every thread of the warp must call it, after it has loaded that moment.
template <int kMoment>
__device__ void store_moment(const Floats<kPackNumel>& values, std::uint32_t element, std::uint64_t seed,
                             QuantisedBlock& block) {
  using Code = MomentCode<kMoment>;
  std::uint32_t levels[kPackNumel];
  float top = 0;
#pragma unroll
  for (int lane = 0; lane < kPackNumel; ++lane) {
    levels[lane] = Code::level(values.lanes[lane], Code::noise(element + lane, seed));
    top = fmaxf(top, static_cast<float>(levels[lane]));
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
  const std::uint32_t base = Code::base(static_cast<std::uint32_t>(top));
  std::uint32_t word = 0;
#pragma unroll
  for (int lane = 0; lane < kPackNumel; ++lane)
    word |= Code::encode(values.lanes[lane], levels[lane], base) << (8 * lane);
  block.codes[kMoment][threadIdx.x % kWarp] = word;
  // The new base depends on what every thread made of the old one, so none has yet to read that.
  if (threadIdx.x % kWarp == 0) block.bases[kMoment] = base;
}

template <typename Compute>
__global__ void quantised_update_kernel(const Update pass, const QuantisedMoments moments,
                                        const Adam8bit adam) {
  // Threads past the end of the last block have no elements, but take part in the warp's shuffles.
  for_each_flat_pack(QuantisedBlock::count(pass.numel) * QuantisedBlock::kNumel, [&](std::int64_t i, int) {
    const std::int64_t left = i < pass.numel ? pass.numel - i : 0;
    const int count = left < kPackNumel ? static_cast<int>(left) : kPackNumel;
    QuantisedBlock& block = moments.blocks[i / QuantisedBlock::kNumel];
    Floats<kPackNumel> master = load(pass.master + i, count);
    const Floats<kPackNumel> gradient = load(pass.gradient + i, count);
    Floats<kPackNumel> first = load_moment<0>(block);
    Floats<kPackNumel> second = load_moment<1>(block);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane) {
      adam.update<Math>(master.lanes[lane], pass.rule.gradient_scale * gradient.lanes[lane],
                        first.lanes[lane], second.lanes[lane]);
    }
    store(master, pass.master + i, count);
    if (pass.compute != nullptr) store(master, static_cast<Compute*>(pass.compute) + i, count);
    const auto element = static_cast<std::uint32_t>(moments.first_element + i);
    store_moment<0>(first, element, moments.seed, block);
    store_moment<1>(second, element, moments.seed, block);
  });
}

}  // namespace

void update_quantised(const Update& pass, const QuantisedMoments& moments, Stream stream) {
  with_type(pass.compute_type, [&](auto compute) {
    launch(quantised_update_kernel<decltype(compute)>, blocks_for(pass.numel), stream, pass, moments,
           formula_of<Adam8bit>(pass.rule));
  });
}

}  // namespace shardrun::kernels::cuda
