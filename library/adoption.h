#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "library/process.h"
#include "shardrun/engine.h"

namespace shardrun::library {

/// A model whose parameters an engine has taken over.
struct Adopted {
  /// The buffers, and the parameters of integers.
  std::vector<NamedTensor> buffers() const;
  /// Updates so far, with the skipped ones.
  std::int64_t steps() const;
  /// Shows in `status`, if this is the engine whose steps are the job's.
  void enter(worker::Phase phase, std::int64_t step) const;

  std::shared_ptr<Shards> shards;
  /// Every name of every parameter, with its index in the engine.
  std::vector<std::pair<std::string, int>> names;
  std::vector<NamedTensor> other_parameters;
  std::function<std::vector<NamedTensor>()> find_buffers;
};

/// Every rank calls it. The model is unchanged if it throws InputError.
Adopted adopt(ModelTensors model, const config::EngineConfig& config,
              const std::vector<ParameterGroup>& groups, bool trains_all, zero::EngineOptions options);

/// The same for a model or groups that have changed since. The engine keeps the state of those that stay.
void readopt(Adopted& adopted, ModelTensors model, const std::vector<ParameterGroup>& groups,
             const config::OptimizerConfig& optimizer);

/// Rank 0's values of a tensor of any type, on the host. Every rank calls it, after a barrier.
at::Tensor copy_of_rank_zero(const at::Tensor& tensor);

/// Throws unless `description` is the same on all ranks. Every rank calls it, after a barrier.
void check_same_everywhere(const std::string& description, const std::string& what);

std::string describe(const std::vector<NamedTensor>& tensors);

}  // namespace shardrun::library
