#include "worker/train/early_stopping.h"

#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "runtime/base/seeds.h"

namespace shardrun::worker {
namespace {

// These names are in checkpoints, so they must not change.
constexpr const char* kStoppingBasis = "early_stopping_basis";
constexpr const char* kCountedStep = "early_stopping_step";
constexpr const char* kMisses = "early_stopping_patience_counter";
constexpr const char* kValueToBeat = "early_stopping_best_metric";

}  // namespace

EarlyStopping::EarlyStopping(const Workload& run, const Values& saved) : config_(run.job.early_stopping) {
  if (!is_on() || !run.data.train) return;
  const std::uint64_t hash =
      derive_seed(run.data.validation->fingerprint(), config_.metric, config_.greater_is_better ? 1 : 0);
  basis_ = static_cast<double>(hash >> 32);
  if (!saved.contains(kStoppingBasis) || saved.at(kStoppingBasis) != basis_) return;
  counted_step_ = static_cast<std::int64_t>(saved.at(kCountedStep));
  misses_ = static_cast<std::int64_t>(saved.at(kMisses));
  if (saved.contains(kValueToBeat)) best_ = saved.at(kValueToBeat);
}

void EarlyStopping::count(std::int64_t step, double value) {
  const bool is_first = std::exchange(counted_step_, step) == 0;
  const bool is_better =
      std::isfinite(value) && (!best_ || (config_.greater_is_better ? value > *best_ : value < *best_));
  const bool is_enough = is_better && (!best_ || std::abs(value - *best_) > config_.threshold);
  misses_ = is_first || is_enough ? 0 : misses_ + 1;
  if (is_better) best_ = value;
}

void EarlyStopping::record(Values& values) const {
  for (const char* name : {kStoppingBasis, kCountedStep, kMisses, kValueToBeat}) values.erase(name);
  if (!is_on() || counted_step_ == 0) return;
  values[kStoppingBasis] = basis_;
  values[kCountedStep] = static_cast<double>(counted_step_);
  values[kMisses] = static_cast<double>(misses_);
  if (best_) values[kValueToBeat] = *best_;
}

std::string EarlyStopping::reason() const {
  return fmt::format("{} has not improved{} in {} evaluation{}", config_.metric,
                     config_.threshold > 0 ? fmt::format(" by more than {}", config_.threshold) : "", misses_,
                     misses_ == 1 ? "" : "s");
}

}  // namespace shardrun::worker
