#include "worker/train/scores.h"

#include <cmath>

namespace shardrun::worker {

std::vector<std::string_view> score_names(config::Task task) {
  if (task == config::Task::kRegression) return {"eval_loss", "eval_mse"};
  if (task != config::Task::kClassification) return {"eval_loss", "eval_accuracy", "perplexity"};
  return {"eval_loss", "eval_accuracy", "eval_f1", "eval_matthews_correlation"};
}

void ClassCounts::add(std::int64_t label, std::int64_t prediction) {
  ++counts_.at(3 * label + kLabels);
  ++counts_.at(3 * prediction + kPredictions);
  if (label == prediction) ++counts_[3 * label + kHits];
}

double ClassCounts::count(Kind kind, std::size_t index) const {
  return static_cast<double>(counts_[3 * index + kind]);
}

double ClassCounts::f1() const {
  double sum = 0;
  int present = 0;
  for (std::size_t i = classes_ == 2 ? 1 : 0; i < classes_; ++i) {
    const double mentions = count(kLabels, i) + count(kPredictions, i);
    if (mentions == 0) continue;
    sum += 2 * count(kHits, i) / mentions;
    ++present;
  }
  return present > 0 ? sum / present : 0;
}

double ClassCounts::matthews_correlation() const {
  double samples = 0;
  for (std::size_t i = 0; i < classes_; ++i) samples += count(kLabels, i);
  double covariance = 0;
  double label_variance = 0;
  double prediction_variance = 0;
  for (std::size_t i = 0; i < classes_; ++i) {
    const double labels = count(kLabels, i);
    const double predictions = count(kPredictions, i);
    covariance += count(kHits, i) * samples - labels * predictions;
    label_variance += labels * (samples - labels);
    prediction_variance += predictions * (samples - predictions);
  }
  const double scale = std::sqrt(label_variance * prediction_variance);
  return scale > 0 ? covariance / scale : 0;
}

}  // namespace shardrun::worker
