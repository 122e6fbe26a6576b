#include "kernels/cuda/packs.cuh"
#include "kernels/cuda/sums.cuh"
#include "kernels/optimizers/base/formulas.h"

namespace shardrun::kernels::cuda {
namespace {

/// One pack of each of a pass's arrays.
struct Slots {
  Floats<kPackNumel> master;
  Floats<kPackNumel> gradient;
  Floats<kPackNumel> moments[Rule::kMaxMoments];

  __device__ Slot<float> get(int lane) const {
    Slot<float> slot{master.lanes[lane]};
#pragma unroll
    for (int m = 0; m < Rule::kMaxMoments; ++m) slot.moments[m] = moments[m].lanes[lane];
    return slot;
  }

  __device__ void set(int lane, const Slot<float>& slot) {
    master.lanes[lane] = slot.master;
#pragma unroll
    for (int m = 0; m < Rule::kMaxMoments; ++m) moments[m].lanes[lane] = slot.moments[m];
  }
};

template <int kCount>
__device__ Slots load_slots(const Update& pass, std::int64_t i, int count) {
  Slots slots{load(pass.master + i, count), load(pass.gradient + i, count), {}};
#pragma unroll
  for (int m = 0; m < kCount; ++m) slots.moments[m] = load(pass.moments[m] + i, count);
  return slots;
}

template <typename Formula, int kCount, typename Compute>
__global__ void update_kernel(const Update pass, const Formula formula) {
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    Slots slots = load_slots<kCount>(pass, i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane) {
      Slot<float> slot = slots.get(lane);
      take_step<kCount, Math>(formula, slot, pass.rule.gradient_scale * slots.gradient.lanes[lane]);
      slots.set(lane, slot);
    }
    store(slots.master, pass.master + i, count);
#pragma unroll
    for (int m = 0; m < kCount; ++m) store(slots.moments[m], pass.moments[m] + i, count);
    if (pass.compute != nullptr) store(slots.master, static_cast<Compute*>(pass.compute) + i, count);
  });
}

__global__ void lamb_norms_kernel(const Update pass, const Lamb lamb, double* partial_master,
                                  double* partial_direction) {
  LambNorms norms;
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    const Slots slots = load_slots<kMomentCount<Lamb>>(pass, i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane) {
      Slot<float> slot = slots.get(lane);
      const float gradient = pass.rule.gradient_scale * slots.gradient.lanes[lane];
      norms.master += square(slot.master);
      norms.direction +=
          square(lamb.direction<Math>(slot.master, gradient, slot.moments[0], slot.moments[1]));
    }
  });
  store_partial_sum(norms.master, partial_master);
  store_partial_sum(norms.direction, partial_direction);
}

__global__ void muon_direction_kernel(const Update pass, const Muon muon, Bf16* direction) {
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    Floats<kPackNumel> values = load(pass.gradient + i, count);
    Floats<kPackNumel> buffer = load(pass.moments[0] + i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane)
      values.lanes[lane] = muon.direction(pass.rule.gradient_scale * values.lanes[lane], buffer.lanes[lane]);
    store(values, direction + i, count);
    store(buffer, pass.moments[0] + i, count);
  });
}

template <typename Compute>
__global__ void muon_update_kernel(const Update pass, const Muon muon, const Bf16* orthogonalised) {
  for_each_flat_pack(pass.numel, [&](std::int64_t i, int count) {
    Floats<kPackNumel> master = load(pass.master + i, count);
    const Floats<kPackNumel> direction = load(orthogonalised + i, count);
#pragma unroll
    for (int lane = 0; lane < kPackNumel; ++lane)
      master.lanes[lane] = muon.moved(master.lanes[lane], direction.lanes[lane]);
    store(master, pass.master + i, count);
    if (pass.compute != nullptr) store(master, static_cast<Compute*>(pass.compute) + i, count);
  });
}

}  // namespace

void update(const Update& pass, Stream stream) {
  with_formula(pass.rule, [&](auto formula, auto moment_count) {
    using Formula = decltype(formula);
    using Count = decltype(moment_count);
    with_type(pass.compute_type, [&](auto compute) {
      launch(update_kernel<Formula, Count::value, decltype(compute)>, blocks_for(pass.numel), stream, pass,
             formula);
    });
  });
}

void add_lamb_norms(const Update& pass, double* sums, double* scratch, Stream stream) {
  const std::int64_t blocks = blocks_for(pass.numel);
  launch(lamb_norms_kernel, blocks, stream, pass, formula_of<Lamb>(pass.rule), scratch, scratch + kMaxBlocks);
  add_sum(scratch, blocks, sums, stream);
  add_sum(scratch + kMaxBlocks, blocks, sums + 1, stream);
}

void muon_direction(const Update& pass, Bf16* direction, Stream stream) {
  launch(muon_direction_kernel, blocks_for(pass.numel), stream, pass, formula_of<Muon>(pass.rule), direction);
}

void muon_update(const Update& pass, const Bf16* orthogonalised, Stream stream) {
  with_type(pass.compute_type, [&](auto compute) {
    launch(muon_update_kernel<decltype(compute)>, blocks_for(pass.numel), stream, pass,
           formula_of<Muon>(pass.rule), orthogonalised);
  });
}

}  // namespace shardrun::kernels::cuda
