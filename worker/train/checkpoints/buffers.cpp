#include "worker/train/checkpoints/buffers.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <nlohmann/json.hpp>

#include "runtime/checkpoint/export_plan.h"

namespace shardrun::worker {
namespace {

ExtraArrays buffer_arrays(const Workload& run) {
  ExtraArrays arrays;
  for (const auto& [name, buffer] : run.buffers()) {
    const at::Tensor values = buffer.to(at::kCPU, at::kFloat).contiguous();
    const auto* first = values.const_data_ptr<float>();
    arrays[{name, kMasterSlot}].assign(first, first + values.numel());
  }
  return arrays;
}

}  // namespace

void save_buffers(const Workload& run, bool leads, Save& save) {
  for (const auto& [name, buffer] : run.buffers())
    save.manifest.tensors.push_back({.parameter = {name, buffer.sizes().vec()}, .slots = {kMasterSlot}});
  if (leads) save.arrays.merge(buffer_arrays(run));
}

void restore_buffers(const Workload& run, const checkpoint::Reader& checkpoint) {
  for (const auto& [name, buffer] : run.buffers()) {
    const at::Tensor values = at::empty(buffer.sizes(), at::kFloat);
    checkpoint.read({name, kMasterSlot, 0, values.numel()},
                    std::span(values.mutable_data_ptr<float>(), values.numel()));
    buffer.copy_(values);
  }
}

std::string plan_with_buffers(const Workload& run) {
  const hosted::Tensors buffers = run.buffers();
  nlohmann::json plan{{"version", checkpoint::kPlanVersion}};
  for (const auto& [name, shape] : run.shapes()) {
    plan["model"]["tensors"].push_back(
        {{"name", name}, {"source", name}, {"shape", shape}, {"integer", buffers.contains(name)}});
  }
  return plan.dump();
}

void export_buffers(const Workload& run, std::vector<StateRange>& owned, StateReader& read) {
  ExtraArrays arrays = buffer_arrays(run);
  for (const auto& [key, values] : arrays) owned.push_back({key.first, key.second, 0, std::ssize(values)});
  read = [arrays = std::move(arrays), others = std::move(read)](const StateRange& range,
                                                                std::span<float> out) {
    const auto found = arrays.find({range.parameter, range.slot});
    if (found == arrays.end()) return others(range, out);
    std::copy_n(found->second.begin() + range.begin, range.numel, out.begin());
  };
}

}  // namespace shardrun::worker
