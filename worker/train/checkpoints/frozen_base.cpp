#include "worker/train/checkpoints/frozen_base.h"

#include <functional>
#include <span>
#include <vector>

#include "runtime/checkpoint/checksum.h"
#include "runtime/checkpoint/planned_tensors.h"
#include "runtime/comm/collectives.h"
#include "runtime/zero/engine.h"

namespace shardrun::worker {

FrozenBase::FrozenBase(const Workload& run, Rank& rank)
    : run_(run), read_(run.initial_weights([](const std::string& /*line*/) {})) {
  std::vector<ParameterShape> tensors = run.shapes();
  std::erase_if(tensors, [&](const ParameterShape& one) {
    return !stays_in_base(run, one.name) && !run.adapter->given.contains(one.name);
  });
  if (tensors.empty()) return;
  std::vector<std::int64_t> sums(tensors.size());
  for (std::int64_t i = rank.index(); i < std::ssize(tensors); i += rank.world_size()) {
    sums[i] =
        checkpoint::checksum_of_values({tensors[i], [&](std::int64_t begin, std::span<float> out) {
                                          read_({tensors[i].name, kMasterSlot, begin, std::ssize(out)}, out);
                                        }});
    rank.progress("checking the base model", i + 1, std::ssize(tensors));
  }
  rank.collectives->all_reduce(std::span(sums), comm::Reduction::kSum);
  for (std::size_t i = 0; i < tensors.size(); ++i) checksums_[tensors[i].name] = sums[i];
}

std::string FrozenBase::checksum() const {
  checkpoint::Checksum all;
  for (const auto& [name, sum] : checksums_) all.add(fmt::format("{} {}\n", name, sum));
  return all.text();
}

void FrozenBase::leave_out(checkpoint::Manifest& manifest) const {
  std::erase_if(manifest.tensors, [&](const checkpoint::TensorRecord& tensor) {
    return stays_in_base(run_, tensor.parameter.name);
  });
  manifest.values[checkpoint::kWithoutFrozenValue] = 1;
}

void FrozenBase::load_adapter(zero::Engine& engine, const checkpoint::Reader& checkpoint,
                              const Progress& progress) const {
  std::vector<std::vector<std::string>> slots;
  for (const zero::Parameter& parameter : engine.parameters())
    slots.emplace_back(stays_in_base(run_, parameter.name) ? 0 : 1, kMasterSlot);
  engine.load_slots(std::bind_front(&checkpoint::Reader::read, &checkpoint), slots, progress);
}

}  // namespace shardrun::worker
