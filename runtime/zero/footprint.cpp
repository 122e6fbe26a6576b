#include "runtime/zero/footprint.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "runtime/comm/group_options.h"
#include "runtime/zero/state/bf16_array.h"
#include "runtime/zero/state/sharded_muon.h"
#include "runtime/zero/state/state_arrays.h"
#include "runtime/zero/weights/residency.h"

namespace shardrun::zero {
namespace {

using config::Offload;

constexpr std::int64_t kFloatBytes = 4;

void add(Bytes& bytes, std::optional<Offload> tier, std::int64_t amount) {
  if (tier == Offload::kNone) bytes.device += amount;
  if (tier == Offload::kCpu) bytes.host += amount;
  if (tier == Offload::kNvme) bytes.disk += amount;
}

/// The most elements resident at stage 3, leaving out an oversized unit.
std::int64_t resident_numel(const Layout& layout, const config::ZeroConfig& config) {
  const std::int64_t budget = budget_for(layout, config).live_numel;
  const std::int64_t room = std::max(budget, 2 * layout.typical_unit_numel());
  std::int64_t persistent = 0;
  std::int64_t paged = 0;
  for (const Unit& unit : layout.units()) {
    if (unit.persistent) persistent += unit.numel;
    if (!unit.persistent && unit.numel <= room) paged += unit.numel;
  }
  return persistent + std::min(paged, room);
}

}  // namespace

Footprint footprint(std::span<const Parameter> parameters, const config::EngineConfig& config, int world_size,
                    bool on_gpu) {
  const config::ZeroConfig& zero = config.zero;
  std::vector<std::int64_t> parameter_numels;
  std::vector<bool> frozen;
  for (const Parameter& parameter : parameters) {
    parameter_numels.push_back(parameter.numel());
    frozen.push_back(parameter.frozen());
  }
  const Layout layout(parameter_numels, zero, world_size, on_gpu, frozen);
  const Tiers tiers = tiers_for(config);
  const std::int64_t width = config.precision == config::Precision::kFp32 ? 4 : 2;
  const int owners = zero.stage == 0 ? 1 : world_size;
  const std::int64_t owned = layout.numel() / owners;

  Footprint result;
  if (zero.stage < 3) result.state.device += width * (layout.numel() + layout.frozen_numel());
  if (zero.stage == 3) add(result.state, zero.offload_param, width * layout.frozen_numel() / world_size);
  if (!tiers.gradient) result.state.device += kFloatBytes * layout.numel();
  add(result.state, tiers.gradient, (tiers.bf16_sums ? 2 : kFloatBytes) * owned);
  add(result.state, tiers.master, kFloatBytes * owned);
  add(result.state, tiers.moments, Moments::bytes(parameters, layout, config.optimizer) / owners);
  add(result.state, tiers.compute, width * owned);

  // One gradient fresh from autograd; and where they are sharded, an open bucket and those in flight.
  const std::int64_t unit = layout.typical_unit_numel();
  const std::int64_t buckets = tiers.gradient ? (on_gpu ? 4 : 2) : 1;
  result.buffers.device += width * std::min(buckets * unit, layout.numel());
  if (zero.stage == 3) result.buffers.device += width * resident_numel(layout, zero);
  if (on_gpu && world_size > 1) result.buffers.device += 2 * comm::kDeviceStagingBytes;
  std::int64_t largest = 0;
  for (std::size_t i = 0; i < parameter_numels.size(); ++i) {
    // A frozen parameter has no gradient, so it needs a buffer only where it is gathered.
    if (zero.stage == 3 || frozen.empty() || !frozen[i]) largest = std::max(largest, parameter_numels[i]);
  }
  result.largest_parameter = largest > unit ? width * largest : 0;

  // The largest shard passes through a buffer on its way to the sums.
  const std::int64_t shard = kFloatBytes * std::max(largest, unit) / world_size;
  if (on_gpu && tiers.gradient.value_or(Offload::kNone) != Offload::kNone) result.buffers.device += shard;
  if (tiers.bf16_sums) {
    const std::int64_t slice = kFloatBytes * Bf16Array::slice_numel(on_gpu ? c10::kCUDA : c10::kCPU);
    result.buffers.device += 2 * (world_size == 1 ? std::min(shard, slice) : shard);
  }
  if (tiers.gradient == Offload::kNvme) result.buffers.host += shard;
  if (result.state.disk > 0 && owned > 0) {
    // A chunk of each array is being read, one updated and one written.
    const std::int64_t chunk = std::min(StateArrays::kChunkNumel, owned);
    result.buffers.host += 3 * chunk * (result.state.disk / owned);
  }
  result.update = ShardedMuon::buffer_bytes(parameters, config, world_size, on_gpu);
  return result;
}

}  // namespace shardrun::zero
