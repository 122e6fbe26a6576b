#include "worker/train/checkpoints/best_checkpoint.h"

#include <limits>
#include <utility>

namespace shardrun::worker {
namespace {

namespace fs = std::filesystem;

// These names are in checkpoints, so they must not change.
constexpr const char* kCriterion = "best_criterion";
constexpr const char* kValidationData = "validation_data";
constexpr const char* kElsewhere = "best_model_checkpoint";
constexpr const char* kJudgedStep = "judged_step";
constexpr const char* kStep = "best_global_step";
constexpr const char* kValue = "best_metric";

}  // namespace

BestCheckpoint::BestCheckpoint(config::BestConfig config, std::uint64_t validation_fingerprint,
                               const checkpoint::OutputFolder& folder, checkpoint::Group& group)
    : config_(std::move(config)),
      validation_data_(fmt::format("{:016x}", validation_fingerprint)),
      folder_(folder),
      group_(group) {}

void BestCheckpoint::inherit(const fs::path& path, const checkpoint::Manifest& manifest,
                             const Notify& notify) {
  if (!manifest.values.contains(kStep)) return;
  Holder holder{.step = static_cast<std::int64_t>(manifest.values.at(kStep)),
                .value = manifest.values.at(kValue)};
  if (manifest.run.contains(kElsewhere)) {
    holder.elsewhere = manifest.run.at(kElsewhere);
  } else if (!holds_on_rank_zero(checkpoint::same_folder(path, folder_.checkpoint(manifest.step)))) {
    const checkpoint::OutputFolder home(fs::canonical(path).parent_path());
    holder.elsewhere = holder.step == manifest.step ? path : home.checkpoint(holder.step);
  }
  holder_ = std::move(holder);

  std::string objection;
  if (manifest.run.at(kCriterion) != criterion()) {
    objection = fmt::format("was chosen for the {}", manifest.run.at(kCriterion));
  } else if (manifest.run.at(kValidationData) != validation_data_) {
    objection = "was chosen on other validation data";
  } else if (!holds_on_rank_zero(checkpoint::is_checkpoint(this->path()))) {
    objection = "is gone";
  }
  if (objection.empty()) {
    judged_step_ = static_cast<std::int64_t>(manifest.values.at(kJudgedStep));
    return;
  }
  notify(fmt::format("the best checkpoint so far, {}, {}; only evaluations from step {} on count",
                     this->path().string(), objection, manifest.step));
  holder_.reset();
}

void BestCheckpoint::record(checkpoint::Manifest& manifest) const {
  if (!holder_) return;
  manifest.run[kCriterion] = criterion();
  manifest.run[kValidationData] = validation_data_;
  if (!holder_->elsewhere.empty()) manifest.run[kElsewhere] = holder_->elsewhere;
  manifest.values[kJudgedStep] = static_cast<double>(judged_step_);
  manifest.values[kStep] = static_cast<double>(holder_->step);
  manifest.values[kValue] = holder_->value;
}

bool BestCheckpoint::judge(std::int64_t step, const std::map<std::string, double>& results) {
  judged_step_ = step;
  const double sign = config_.greater_is_better ? 1 : -1;
  const double to_beat = holder_ ? sign * holder_->value : -std::numeric_limits<double>::infinity();
  const double value = results.at(config_.metric);
  if (!holds_on_rank_zero(sign * value > to_beat)) return false;
  holder_ = {.step = step, .value = value};
  return true;
}

std::optional<std::int64_t> BestCheckpoint::step_in_folder() const {
  return holder_ && holder_->elsewhere.empty() ? std::optional(holder_->step) : std::nullopt;
}

fs::path BestCheckpoint::path() const {
  const Holder& holder = holder_.value();
  return holder.elsewhere.empty() ? folder_.checkpoint(holder.step) : holder.elsewhere;
}

std::string BestCheckpoint::criterion() const {
  return fmt::format("{} {}", config_.greater_is_better ? "highest" : "lowest", config_.metric);
}

}  // namespace shardrun::worker
