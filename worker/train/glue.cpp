#include "worker/train/glue.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardrun::worker {
namespace {

double pearson_correlation(std::span<const double> xs, std::span<const double> ys) {
  const auto is_constant = [](std::span<const double> values) {
    return std::ranges::count(values, values.front()) == std::ssize(values);
  };
  if (xs.empty() || is_constant(xs) || is_constant(ys)) return NAN;
  const double x_mean = std::reduce(xs.begin(), xs.end()) / static_cast<double>(xs.size());
  const double y_mean = std::reduce(ys.begin(), ys.end()) / static_cast<double>(ys.size());
  double covariance = 0;
  double x_variance = 0;
  double y_variance = 0;
  for (std::size_t i = 0; i < xs.size(); ++i) {
    covariance += (xs[i] - x_mean) * (ys[i] - y_mean);
    x_variance += (xs[i] - x_mean) * (xs[i] - x_mean);
    y_variance += (ys[i] - y_mean) * (ys[i] - y_mean);
  }
  return covariance / std::sqrt(x_variance * y_variance);
}

/// Equal values share the mean of their places in the sorted order. Empty if a value is NaN.
std::vector<double> mean_ranks(std::span<const double> values) {
  if (std::ranges::any_of(values, [](double value) { return std::isnan(value); })) return {};
  std::vector<double> sorted(values.begin(), values.end());
  std::ranges::sort(sorted);
  std::vector<double> ranks;
  ranks.reserve(values.size());
  for (const double value : values) {
    const auto [first, end] = std::equal_range(sorted.begin(), sorted.end(), value);
    ranks.push_back(static_cast<double>((first - sorted.begin()) + (end - sorted.begin())) / 2);
  }
  return ranks;
}

}  // namespace

std::vector<std::string_view> glue_score_names(const std::string& task) {
  if (has_correlations(task)) return {"eval_pearson", "eval_spearmanr", "eval_combined_score"};
  if (task == "mrpc" || task == "qqp") return {"eval_combined_score"};
  return {};
}

void add_glue_scores(const std::string& task, std::span<const double> answers,
                     std::span<const double> targets, protocol::Results& results) {
  if (has_correlations(task)) {
    const double pearson = results["eval_pearson"] = pearson_correlation(answers, targets);
    const double spearman = results["eval_spearmanr"] =
        pearson_correlation(mean_ranks(answers), mean_ranks(targets));
    results["eval_combined_score"] = (pearson + spearman) / 2;
  } else if (!glue_score_names(task).empty()) {
    results["eval_combined_score"] = (results.at("eval_accuracy") + results.at("eval_f1")) / 2;
  }
}

std::unique_ptr<data::Data> load_mismatched(const Workload& workload, const DatasetFiles& files,
                                            data::ModelFacts model, const Progress& progress) {
  if (files.mismatched_validation.empty() && files.mismatched_test.empty()) return nullptr;
  config::DataConfig config = files.config;
  config.train_file = config.idle_train_file = {};
  config.validation_file = files.mismatched_validation;
  config.test_file = files.mismatched_test;
  // They are read as a job that evaluates the trained model would read them.
  const std::vector<std::string>& classes = workload.data.label_names;
  model.label2id.clear();
  for (std::int64_t id = 0; id < std::ssize(classes); ++id) model.label2id[classes[id]] = id;
  model.label_aliases.clear();
  model.num_labels = std::ssize(classes);
  model.saved_task = workload.data.task;
  model.new_head_allowed = false;
  model.vocab_size = workload.data.vocab_size;
  return std::make_unique<data::Data>(data::load(config, workload.data.task, model, workload.tokenizer_folder,
                                                 progress, [](const std::string& /*line*/) {}));
}

}  // namespace shardrun::worker
