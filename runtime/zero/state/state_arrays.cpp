#include "runtime/zero/state/state_arrays.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "runtime/base/error.h"

namespace shardrun::zero {
namespace {

offload::StateArray& array_of(const StateArrays& arrays, int parameter, const std::string& slot) {
  const bool frozen = arrays.context.layout.frozen(parameter);
  if (slot == kMasterSlot) return frozen ? *arrays.frozen : *arrays.master;
  if (slot == kGradientSlot && !frozen) return *arrays.gradient;
  const auto found = std::ranges::find(arrays.moment_names, slot);
  if (frozen || found == arrays.moment_names.end()) {
    throw InputError("the parameter {} has no state named {}", arrays.context.parameters[parameter].name,
                     slot);
  }
  return *arrays.moments[found - arrays.moment_names.begin()];
}

/// Fills `values`, which is fp32 on the host.
at::Tensor read_chunk(const Context& context, const StateReader& read, const std::string& slot,
                      const Chunk& chunk, const at::Tensor& values) {
  values.zero_();
  for (const Piece& piece : chunk.pieces) {
    float* first = values.mutable_data_ptr<float>() + (piece.position - chunk.position);
    read({context.parameters[piece.parameter].name, slot, piece.begin, piece.numel},
         std::span(first, piece.numel));
  }
  return values;
}

}  // namespace

Tiers tiers_for(const config::EngineConfig& config) {
  using config::Offload;
  const config::ZeroConfig& zero = config.zero;
  const bool fp32 = config.precision == config::Precision::kFp32;
  const bool offloaded = zero.offload_optimizer != Offload::kNone;

  Tiers tiers{.moments = zero.offload_optimizer};
  if (zero.stage >= 2) tiers.gradient = zero.offload_optimizer;
  if (zero.stage < 3) {
    if (offloaded || !fp32) tiers.master = zero.offload_optimizer;
    return tiers;
  }
  // With the optimizer on the device, the masters are the only parameters that there are to offload.
  tiers.master = offloaded ? zero.offload_optimizer : zero.offload_param;
  if (offloaded && !(fp32 && zero.offload_param == zero.offload_optimizer))
    tiers.compute = zero.offload_param;
  return tiers;
}

std::vector<std::string> StateArrays::slots(int parameter) const {
  std::vector<std::string> names{kMasterSlot};
  if (!context.layout.frozen(parameter)) names.insert(names.end(), moment_names.begin(), moment_names.end());
  return names;
}

void StateArrays::read(int parameter, const std::string& slot, std::int64_t begin,
                       std::span<float> out) const {
  const Piece piece = context.layout.piece(parameter, context.owned);
  TORCH_CHECK(begin >= piece.begin && begin + std::ssize(out) <= piece.begin + piece.numel,
              "this rank does not own that range of ", context.parameters[parameter].name);
  offload::StateArray& array = array_of(*this, parameter, slot);
  for (std::int64_t done = 0; done < std::ssize(out); done += kChunkNumel) {
    const std::int64_t numel = std::min(kChunkNumel, std::ssize(out) - done);
    const at::Tensor values = array.load({piece.position + begin - piece.begin + done, numel});
    if (values.is_cpu() && values.scalar_type() == at::kFloat) {
      // copy_ would start a second team of threads.
      std::copy_n(values.const_data_ptr<float>(), numel, out.data() + done);
    } else {
      // It blocks this thread, but must not hold up the kernels that the training thread enqueues.
      context.staging.on_copy_stream(
          [&] { at::from_blob(out.data() + done, {numel}, at::kFloat).copy_(values); });
    }
  }
}

void StateArrays::write(int parameter, const std::string& slot, const Change& change) const {
  const Piece piece = context.layout.piece(parameter, context.owned);
  std::vector targets{&array_of(*this, parameter, slot)};
  if (targets.front() == master && compute != nullptr) targets.push_back(compute);
  for (offload::StateArray* array : targets) {
    for (std::int64_t done = 0; done < piece.numel; done += kChunkNumel) {
      const offload::Range range{piece.position + done, std::min(kChunkNumel, piece.numel - done)};
      const at::Tensor values = array->load(range);
      change.apply(piece.begin + done, values);
      array->store(range, values);
    }
  }
}

void StateArrays::load(const StateReader& read, bool with_moments, const Progress& progress) const {
  Staging& staging = context.staging;
  const auto load_slot = [&](offload::StateArray& array, const std::string& slot, const Chunk& chunk) {
    const offload::Range range{chunk.position, chunk.numel};
    return read_chunk(context, read, slot, chunk, staging.blank(array, range, at::kFloat, c10::kCPU));
  };
  const auto store_rounded = [&](offload::StateArray& array, const offload::Range& range,
                                 const at::Tensor& values) {
    const at::Tensor rounded = staging.blank(array, range, context.dtype, c10::kCPU);
    ops::convert(values, rounded);
    staging.put_back(array, range, rounded);
  };

  const Layout& layout = context.layout;
  const std::int64_t total = (layout.numel() + layout.frozen_numel()) / context.owned.count;
  std::int64_t done = 0;
  for (const Chunk& chunk : layout.chunks(context.owned, kChunkNumel)) {
    const offload::Range range{chunk.position, chunk.numel};
    const at::Tensor values = load_slot(*master, kMasterSlot, chunk);
    if (compute != nullptr) store_rounded(*compute, range, values);
    staging.put_back(*master, range, values);
    for (std::size_t i = 0; with_moments && i < moments.size(); ++i) {
      staging.put_back(*moments[i], range, load_slot(*moments[i], moment_names[i], chunk));
    }
    progress("loading weights", done += chunk.numel, total);
  }
  for (const Chunk& chunk : layout.chunks(context.owned, kChunkNumel, /*frozen=*/true)) {
    store_rounded(*frozen, {chunk.position, chunk.numel},
                  read_chunk(context, read, kMasterSlot, chunk, at::empty({chunk.numel}, at::kFloat)));
    progress("loading weights", done += chunk.numel, total);
  }
  staging.drain();
}

}  // namespace shardrun::zero
