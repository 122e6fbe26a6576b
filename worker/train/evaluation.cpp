#include "worker/train/evaluation.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <numeric>
#include <span>

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "runtime/base/seeds.h"
#include "runtime/data/lists/generation.h"
#include "worker/train/glue.h"
#include "worker/train/predictions.h"
#include "worker/train/scores.h"

namespace shardrun::worker {
namespace {

using config::Task;
using Visitor = std::function<void(std::int64_t first_row, const data::Batch& batch)>;

/// Gives `visit` this rank's batches, and returns the pass's size and speed under `prefix`. Every rank calls
/// `after_turn` once each has had a batch, or has found none left.
std::optional<Results> sweep(
    TrainingRank& rank, const data::Dataset& dataset, const std::string& prefix,
    const std::function<bool()>& interrupted, const Visitor& visit,
    const std::function<void()>& after_turn = [] {}) {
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
      visit(first, dataset.batch(rows, derive_seed(rank.job().seed, "evaluation")));
    }
    rank.engine->end_forward();
    after_turn();
  }
  rank.control.progress("evaluating", dataset.size(), dataset.size());
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const auto samples = static_cast<double>(dataset.size());
  return Results{{prefix + "_samples", samples},
                 {prefix + "_runtime", seconds},
                 {prefix + "_samples_per_second", samples / seconds}};
}

/// Without the padding, which the example scripts do not count either.
Generated generate_for(TrainingRank& rank, const data::Batch& batch) {
  const data::GenerationPlan& plan = *rank.workload.data.generation;
  Generated rows = rank.workload.model->generate(batch, {.max_length = plan.max_length,
                                                         .beams = rank.job().data.seq2seq.num_beams,
                                                         .start_id = plan.start_id,
                                                         .forced_first_id = plan.forced_first_id});
  if (const auto pad = rank.workload.description.facts.pad_token_id) {
    for (std::vector<std::int64_t>& ids : rows) std::erase(ids, *pad);
  }
  return rows;
}

/// The loss and the scores of the batches that have labels.
class Measurement {
 public:
  Measurement(TrainingRank& rank, bool generates)
      : rank_(rank),
        loss_sum_(at::zeros({}, at::TensorOptions(at::kDouble).device(rank.device))),
        correct_sum_(loss_sum_.clone()),
        scores_(make_scores(rank.workload.data, rank.job().data, generates)) {}

  models::Output add(const data::Batch& batch, const Generated& generated) {
    models::Output output = rank_.workload.model->forward(batch, /*training=*/false);
    loss_sum_.add_(output.loss_sum);
    if (output.correct.defined()) correct_sum_.add_(output.correct);
    terms_ += static_cast<double>(batch.loss_terms);
    if (scores_) scores_->add(batch, output, generated);
    return output;
  }

  /// Every rank calls it, once.
  void report(const std::string& prefix, Results& results) {
    const data::Data& data = rank_.workload.data;
    std::array sums{loss_sum_.item<double>(), correct_sum_.item<double>(), terms_};
    rank_.collectives->all_reduce(std::span(sums), comm::Reduction::kSum);
    const auto [loss, correct, terms] = sums;
    results[prefix + "_loss"] = loss / terms;
    if (data.task == Task::kRegression) {
      results[prefix + "_mse"] = loss / terms;
      return;
    }
    results[prefix + "_accuracy"] = correct / terms;
    if (data.label_names.empty() && prefix == "eval") results["perplexity"] = std::exp(loss / terms);
    if (!scores_) return;
    for (const std::span<double> part : scores_->sums())
      rank_.collectives->all_reduce(part, comm::Reduction::kSum);
    for (const auto& [name, value] : scores_->results()) results[fmt::format("{}_{}", prefix, name)] = value;
  }

 private:
  TrainingRank& rank_;
  at::Tensor loss_sum_;
  at::Tensor correct_sum_;
  double terms_ = 0;
  std::unique_ptr<Scores> scores_;
};

/// A model always computes its loss, so the batch gets labels of class 0.
at::Tensor logits_for(TrainingRank& rank, data::Batch batch) {
  const data::Data& data = rank.workload.data;
  if (data.task == Task::kTokenClassification) {
    std::ranges::replace_if(batch.labels, [](std::int64_t word) { return word != data::kNoLabel; }, 0);
  } else {
    batch.loss_terms = batch.rows;
    if (data.task != Task::kMultiLabel) batch.labels.assign(batch.rows, 0);
    batch.targets.assign(batch.rows * (data.task == Task::kMultiLabel ? data.label_names.size() : 1), 0);
  }
  return rank.workload.model->forward(batch, /*training=*/false).logits;
}

/// All ranks' texts, in their order. Each writes into its own part of a buffer of zeros, and a bitwise OR
/// joins them.
std::string joined_over_ranks(TrainingRank& rank, const std::string& own) {
  std::vector<std::int64_t> sizes(rank.world_size());
  sizes[rank.index()] = std::ssize(own);
  rank.collectives->all_reduce(std::span(sizes), comm::Reduction::kSum);
  const auto bytes = static_cast<std::size_t>(std::reduce(sizes.begin(), sizes.end()));
  std::vector<std::int64_t> buffer((bytes / sizeof(std::int64_t)) + 1);
  char* text = reinterpret_cast<char*>(buffer.data());
  own.copy(text + std::reduce(sizes.begin(), sizes.begin() + rank.index()), own.size());
  rank.collectives->all_reduce(std::span(buffer), comm::Reduction::kOr);
  return {text, bytes};
}

}  // namespace

std::optional<Results> evaluate(TrainingRank& rank, const data::Data& data, std::int64_t step,
                                const std::function<bool()>& interrupted) {
  rank.control.enter(Phase::kEvaluating, step);
  const bool generates = data.generation && rank.job().data.seq2seq.predict_with_generate;
  Measurement measurement(rank, generates);
  const std::string& glue_task = rank.job().data.dataset.glue_task;
  std::vector<double> answers(has_correlations(glue_task) ? data.validation->size() : 0);
  std::vector<double> targets(answers.size());
  const Visitor visit = [&](std::int64_t first_row, const data::Batch& batch) {
    const models::Output output = measurement.add(batch, generates ? generate_for(rank, batch) : Generated());
    if (answers.empty()) return;
    const at::Tensor host = output.logits.cpu().to(at::kDouble).contiguous();
    std::copy_n(host.const_data_ptr<double>(), batch.rows, answers.begin() + first_row);
    std::ranges::copy(batch.targets, targets.begin() + first_row);
  };
  std::optional<Results> results = sweep(rank, *data.validation, "eval", interrupted, visit);
  if (!results) return std::nullopt;
  measurement.report("eval", *results);
  for (std::vector<double>* values : {&answers, &targets}) {
    if (!values->empty()) rank.collectives->all_reduce(std::span(*values), comm::Reduction::kSum);
  }
  add_glue_scores(glue_task, answers, targets, *results);
  return results;
}

std::optional<Results> predict(TrainingRank& rank, const data::Data& data, const std::string& suffix,
                               std::int64_t step, const std::function<bool()>& interrupted) {
  rank.control.enter(Phase::kEvaluating, step);
  std::optional<PredictionFiles> files;
  if (rank.leads()) files.emplace(rank.job().output_dir, data.task, suffix);
  std::optional<Measurement> measurement;
  if (data.test_has_targets) measurement.emplace(rank, /*generates=*/true);
  PredictionTexts texts;
  const Visitor visit = [&](std::int64_t first_row, const data::Batch& batch) {
    const Generated generated = data.generation ? generate_for(rank, batch) : Generated();
    if (measurement) measurement->add(batch, generated);
    texts = describe_predictions(data, first_row, batch,
                                 data.generation ? at::Tensor() : logits_for(rank, batch), generated);
  };
  const auto write = [&] {
    for (std::string& text : texts) text = joined_over_ranks(rank, text);
    if (files) files->append(texts);
    texts = {};
  };
  std::optional<Results> results = sweep(rank, *data.test, "predict", interrupted, visit, write);
  if (!results) return std::nullopt;
  if (measurement) measurement->report("predict", *results);
  if (files) {
    rank.control.flush();
    files->publish();
  }
  return results;
}

}  // namespace shardrun::worker
