#include "worker/evaluation.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <numeric>
#include <span>

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "runtime/base/seeds.h"

namespace shardrun::worker {

std::optional<Results> evaluate(Rank& rank, std::int64_t step, const std::function<bool()>& interrupted) {
  rank.control.enter(Phase::kEvaluating, step);
  const auto start = std::chrono::steady_clock::now();
  const c10::NoGradGuard no_grad;
  const data::Dataset& dataset = *rank.workload.data.validation;
  const std::int64_t size = rank.job().batch.eval;

  const at::Tensor loss_sum = at::zeros({}, at::TensorOptions(at::kDouble).device(rank.device));
  const at::Tensor correct_sum = loss_sum.clone();
  double own_terms = 0;
  for (std::int64_t done = 0; done < dataset.size(); done += size * rank.world_size()) {
    if (interrupted()) return std::nullopt;
    rank.control.progress("evaluating", done, dataset.size());
    const std::int64_t first = done + size * rank.index();
    if (first < dataset.size()) {
      std::vector<std::int64_t> rows(std::min(size, dataset.size() - first));
      std::iota(rows.begin(), rows.end(), first);
      const data::Batch batch = dataset.batch(rows, derive_seed(rank.job().seed, "evaluation"));
      const models::Output output = rank.workload.model->forward(batch, /*training=*/false);
      loss_sum.add_(output.loss_sum);
      if (output.correct.defined()) correct_sum.add_(output.correct);
      own_terms += static_cast<double>(batch.loss_terms);
    }
    rank.engine->end_forward();
  }
  rank.control.progress("evaluating", dataset.size(), dataset.size());

  std::array sums{loss_sum.item<double>(), correct_sum.item<double>(), own_terms};
  rank.collectives->all_reduce(std::span(sums), comm::Reduction::kSum);
  const auto [loss, correct, terms] = sums;
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  const auto samples = static_cast<double>(dataset.size());
  Results results{{"eval_loss", loss / terms},
                  {"eval_samples", samples},
                  {"eval_runtime", seconds},
                  {"eval_samples_per_second", samples / seconds}};
  const config::Task task = rank.workload.data.task;
  if (task == config::Task::kRegression) {
    results["eval_mse"] = loss / terms;
  } else {
    results["eval_accuracy"] = correct / terms;
  }
  if (task == config::Task::kCausalLm || task == config::Task::kMaskedLm) {
    results["perplexity"] = std::exp(loss / terms);
  }
  return results;
}

}  // namespace shardrun::worker
