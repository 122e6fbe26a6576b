#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/config/task.h"

namespace shardrun::worker {

/// The results of an evaluation that say how good the model is.
std::vector<std::string_view> score_names(config::Task task);

/// Counts of a classifier's answers, which add up over ranks.
class ClassCounts {
 public:
  explicit ClassCounts(std::size_t classes) : classes_(classes), counts_(3 * classes) {}

  void add(std::int64_t label, std::int64_t prediction);
  std::span<std::int64_t> all() { return counts_; }

  /// With two classes, that of class 1. With more, the mean over those that are labels or predictions.
  double f1() const;
  /// 0 where the labels or the predictions are all alike.
  double matthews_correlation() const;

 private:
  enum Kind { kLabels, kPredictions, kHits };

  double count(Kind kind, std::size_t index) const;

  std::size_t classes_;
  std::vector<std::int64_t> counts_;
};

}  // namespace shardrun::worker
