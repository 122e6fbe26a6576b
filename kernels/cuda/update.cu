#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/sums.cuh"

namespace shardrun::kernels::cuda {
namespace {

/// One pack of each of a pass's arrays.
struct Slots {
  Floats<kPackNumel> master;
  Floats<kPackNumel> gradient;
  Floats<kPackNumel> first;
  Floats<kPackNumel> second;

  __device__ Slot<float> get(int lane) const {
    return {master.lanes[lane], first.lanes[lane], second.lanes[lane]};
  }

  __device__ void set(int lane, Slot<float> slot) {
    master.lanes[lane] = slot.master;
    first.lanes[lane] = slot.first;
    second.lanes[lane] = slot.second;
  }
};

template <Rule kRule>
__device__ Slots load_slots(const Update& pass, std::int64_t i, int count) {
  Slots slots{load(pass.master + i, count), load(pass.gradient + i, count), {}, {}};
  if constexpr (moment_count(kRule) > 0) slots.first = load(pass.moments[0] + i, count);
  if constexpr (moment_count(kRule) > 1) slots.second = load(pass.moments[1] + i, count);
  return slots;
}

template <Rule kRule, typename Compute>
__global__ void update_kernel(const Update pass) {
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    Slots slots = load_slots<kRule>(pass, i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane) {
      Slot<float> slot = slots.get(lane);
      take_step<kRule, Math>(slot, slots.gradient.lanes[lane], pass.coefficients);
      slots.set(lane, slot);
    }
    store(slots.master, pass.master + i, count);
    if (moment_count(kRule) > 0) store(slots.first, pass.moments[0] + i, count);
    if (moment_count(kRule) > 1) store(slots.second, pass.moments[1] + i, count);
    if (pass.compute != nullptr) store(slots.master, static_cast<Compute*>(pass.compute) + i, count);
  });
}

__global__ void lamb_norms_kernel(const Update pass, double* partial_master, double* partial_direction) {
  LambNorms norms;
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    const Slots slots = load_slots<Rule::kLamb>(pass, i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane) {
      Slot<float> slot = slots.get(lane);
      norms.master += square(slot.master);
      norms.direction +=
          square(direction<Rule::kLamb, Math>(slot, slots.gradient.lanes[lane], pass.coefficients));
    }
  });
  store_partial_sum(norms.master, partial_master);
  store_partial_sum(norms.direction, partial_direction);
}

}  // namespace

void update(const Update& pass, Stream stream) {
  with_rule(pass.rule, [&](auto rule) {
    using Constant = decltype(rule);
    with_type(pass.compute_type, [&](auto compute) {
      launch(update_kernel<Constant::value, decltype(compute)>, blocks_for(pass.numel), stream, pass);
    });
  });
}

void add_lamb_norms(const Update& pass, double* sums, double* scratch, Stream stream) {
  const std::int64_t blocks = blocks_for(pass.numel);
  launch(lamb_norms_kernel, blocks, stream, pass, scratch, scratch + kMaxBlocks);
  add_sum(scratch, blocks, sums, stream);
  add_sum(scratch + kMaxBlocks, blocks, sums + 1, stream);
}

}  // namespace shardrun::kernels::cuda
