#include "worker/train/evaluation.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <numeric>
#include <span>

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "runtime/base/files.h"
#include "runtime/base/seeds.h"

namespace shardrun::worker {
namespace {

using config::Task;
using Visitor = std::function<void(std::int64_t first_row, data::Batch& batch)>;

/// Counts of a classifier's answers, which add up over ranks.
class ClassCounts {
 public:
  explicit ClassCounts(std::size_t classes) : classes_(classes), counts_(3 * classes) {}

  void add(std::int64_t label, std::int64_t prediction) {
    ++counts_.at(3 * label + kLabels);
    ++counts_.at(3 * prediction + kPredictions);
    if (label == prediction) ++counts_[3 * label + kHits];
  }
  std::span<std::int64_t> all() { return counts_; }

  /// With two classes, that of class 1. With more, the mean over those that are labels or predictions.
  double f1() const {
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

  /// 0 where the labels or the predictions are all alike.
  double matthews_correlation() const {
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

 private:
  enum Kind { kLabels, kPredictions, kHits };

  double count(Kind kind, std::size_t index) const { return static_cast<double>(counts_[3 * index + kind]); }

  std::size_t classes_;
  std::vector<std::int64_t> counts_;
};

/// Gives `visit` this rank's batches, and returns the pass's size and speed under `prefix`.
std::optional<Results> sweep(TrainingRank& rank, const data::Dataset& dataset, const std::string& prefix,
                             const std::function<bool()>& interrupted, const Visitor& visit) {
  const auto start = std::chrono::steady_clock::now();
  const c10::NoGradGuard no_grad;
  const std::int64_t size = rank.job().batch.eval;
  for (std::int64_t done = 0; done < dataset.size(); done += size * rank.world_size()) {
    if (interrupted()) return std::nullopt;
    rank.control.progress("evaluating", done, dataset.size());
    const std::int64_t first = done + size * rank.index();
    if (first < dataset.size()) {
      std::vector<std::int64_t> rows(std::min(size, dataset.size() - first));
      std::iota(rows.begin(), rows.end(), first);
      data::Batch batch = dataset.batch(rows, derive_seed(rank.job().seed, "evaluation"));
      visit(first, batch);
    }
    rank.engine->end_forward();
  }
  rank.control.progress("evaluating", dataset.size(), dataset.size());
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const auto samples = static_cast<double>(dataset.size());
  return Results{{prefix + "_samples", samples},
                 {prefix + "_runtime", seconds},
                 {prefix + "_samples_per_second", samples / seconds}};
}

/// For each row, the likeliest class or the predicted number.
std::vector<double> answers_of(const models::Output& output, Task task) {
  const at::Tensor answers = task == Task::kClassification ? output.logits.argmax(1) : output.logits;
  const at::Tensor host = answers.cpu().to(at::kDouble).contiguous();
  return {host.const_data_ptr<double>(), host.const_data_ptr<double>() + host.numel()};
}

/// Whether a spreadsheet would compute it. A number such as -1, or a sign alone, is safe.
bool looks_like_formula(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string::npos && std::string_view("=+-@").find(text[first]) != std::string_view::npos &&
         text.find_first_not_of(text[first] == '=' ? "" : "0123456789.", first + 1) != std::string::npos;
}

std::string as_cell(const std::string& name) {
  std::string text = looks_like_formula(name) ? '\'' + name : name;
  if (text.find_first_of("\t\r\n\"") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string prediction_table(std::span<const double> answers, const data::Data& data) {
  std::string table = "index\tprediction\n";
  for (std::size_t row = 0; row < answers.size(); ++row) {
    table += fmt::format("{}\t{}\n", row,
                         data.task == Task::kClassification
                             ? as_cell(data.label_names.at(static_cast<std::size_t>(answers[row])))
                             : fmt::to_string(static_cast<float>(answers[row])));
  }
  return table;
}

}  // namespace

std::vector<std::string_view> score_names(Task task) {
  if (task == Task::kRegression) return {"eval_loss", "eval_mse"};
  if (task != Task::kClassification) return {"eval_loss", "eval_accuracy", "perplexity"};
  return {"eval_loss", "eval_accuracy", "eval_f1", "eval_matthews_correlation"};
}

std::optional<Results> evaluate(TrainingRank& rank, std::int64_t step,
                                const std::function<bool()>& interrupted) {
  rank.control.enter(Phase::kEvaluating, step);
  const data::Data& data = rank.workload.data;
  const at::Tensor loss_sum = at::zeros({}, at::TensorOptions(at::kDouble).device(rank.device));
  const at::Tensor correct_sum = loss_sum.clone();
  double own_terms = 0;
  ClassCounts counts(data.label_names.size());
  const Visitor visit = [&](std::int64_t /*first_row*/, const data::Batch& batch) {
    const models::Output output = rank.workload.model->forward(batch, /*training=*/false);
    loss_sum.add_(output.loss_sum);
    if (output.correct.defined()) correct_sum.add_(output.correct);
    own_terms += static_cast<double>(batch.loss_terms);
    if (data.task != Task::kClassification) return;
    const std::vector<double> answers = answers_of(output, data.task);
    for (std::size_t i = 0; i < answers.size(); ++i) {
      if (batch.labels[i] >= 0) counts.add(batch.labels[i], static_cast<std::int64_t>(answers[i]));
    }
  };
  std::optional<Results> swept = sweep(rank, *data.validation, "eval", interrupted, visit);
  if (!swept) return std::nullopt;

  std::array sums{loss_sum.item<double>(), correct_sum.item<double>(), own_terms};
  rank.collectives->all_reduce(std::span(sums), comm::Reduction::kSum);
  const auto [loss, correct, terms] = sums;
  Results& results = *swept;
  results["eval_loss"] = loss / terms;
  if (data.task == Task::kRegression) {
    results["eval_mse"] = loss / terms;
    return swept;
  }
  results["eval_accuracy"] = correct / terms;
  if (data.task == Task::kClassification) {
    rank.collectives->all_reduce(counts.all(), comm::Reduction::kSum);
    results["eval_f1"] = counts.f1();
    results["eval_matthews_correlation"] = counts.matthews_correlation();
  } else {
    results["perplexity"] = std::exp(loss / terms);
  }
  return swept;
}

std::optional<Results> predict(TrainingRank& rank, std::int64_t step,
                               const std::function<bool()>& interrupted) {
  rank.control.enter(Phase::kEvaluating, step);
  const data::Data& data = rank.workload.data;
  std::vector<double> answers(data.test->size());
  const Visitor visit = [&](std::int64_t first_row, data::Batch& batch) {
    // A model always computes its loss.
    batch.labels.assign(batch.rows, 0);
    batch.targets.assign(batch.rows, 0);
    const models::Output output = rank.workload.model->forward(batch, /*training=*/false);
    std::ranges::copy(answers_of(output, data.task), answers.begin() + first_row);
  };
  std::optional<Results> results = sweep(rank, *data.test, "predict", interrupted, visit);
  if (!results) return std::nullopt;
  rank.collectives->all_reduce(std::span(answers), comm::Reduction::kSum);
  if (rank.leads()) {
    rank.control.flush();
    write_file_atomically(rank.job().output_dir / "predict_results.txt", prediction_table(answers, data));
  }
  return results;
}

}  // namespace shardrun::worker
