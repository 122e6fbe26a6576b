#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/dataset.h"
#include "runtime/models/model.h"
#include "worker/train/training_rank.h"

namespace shardrun::worker {

/// The ids that a model wrote for each row of a batch.
using Generated = std::vector<std::vector<std::int64_t>>;

/// A task's own measures of a model, beside its loss and accuracy.
class Scores {
 public:
  virtual ~Scores() = default;

  virtual void add(const data::Batch& batch, const models::Output& output, const Generated& generated) = 0;
  /// Each adds up over the ranks.
  virtual std::vector<std::span<double>> sums() = 0;
  /// The names have no prefix, and are the same whatever was added.
  virtual Results results() const = 0;
};

/// Null if the task has none. `generates` says that add() gets generated ids.
std::unique_ptr<Scores> make_scores(const data::Data& data, const config::DataConfig& config, bool generates);

/// The results of an evaluation that say how good the model is.
std::vector<std::string> score_names(const data::Data& data, const config::DataConfig& config);

/// A tensor's elements, on the host.
template <typename Value>
std::vector<Value> values_of(const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu().to(c10::CppTypeToScalarType<Value>::value).contiguous();
  return {host.const_data_ptr<Value>(), host.const_data_ptr<Value>() + host.numel()};
}

}  // namespace shardrun::worker
