#include "worker/train/scores.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/data/lists/generation.h"
#include "runtime/data/scores/entities.h"
#include "runtime/data/scores/text_scores.h"

namespace shardrun::worker {
namespace {

using config::Task;

double share_of(double part, double whole) { return whole > 0 ? part / whole : 0; }

/// How often something is a label, a prediction, and both.
struct Tally {
  double labels = 0;
  double predictions = 0;
  double hits = 0;

  double f1() const { return share_of(2 * hits, labels + predictions); }
  void report(const std::string& prefix, Results& results) const {
    results[prefix + "precision"] = share_of(hits, predictions);
    results[prefix + "recall"] = share_of(hits, labels);
    results[prefix + "f1"] = f1();
  }
};

/// A Tally for each class.
class Tallies {
 public:
  explicit Tallies(std::size_t classes) : counts_(3 * classes) {}

  void add(std::size_t index, bool is_label, bool is_prediction) {
    counts_.at(3 * index) += is_label ? 1 : 0;
    counts_[(3 * index) + 1] += is_prediction ? 1 : 0;
    counts_[(3 * index) + 2] += is_label && is_prediction ? 1 : 0;
  }
  std::span<double> sums() { return counts_; }

  std::size_t size() const { return counts_.size() / 3; }
  Tally operator[](std::size_t index) const {
    return {counts_[3 * index], counts_[(3 * index) + 1], counts_[(3 * index) + 2]};
  }
  Tally total() const {
    Tally all;
    for (std::size_t i = 0; i < size(); ++i) {
      const Tally one = (*this)[i];
      all = {all.labels + one.labels, all.predictions + one.predictions, all.hits + one.hits};
    }
    return all;
  }

 private:
  std::vector<double> counts_;
};

class ClassScores final : public Scores {
 public:
  explicit ClassScores(std::size_t classes) : tallies_(classes) {}

  void add(const data::Batch& batch, const models::Output& output, const Generated& /*generated*/) override {
    const std::vector<std::int64_t> answers = values_of<std::int64_t>(output.logits.argmax(1));
    for (std::size_t i = 0; i < answers.size(); ++i) {
      if (batch.labels[i] < 0) continue;
      tallies_.add(batch.labels[i], true, batch.labels[i] == answers[i]);
      if (batch.labels[i] != answers[i]) tallies_.add(answers[i], false, true);
    }
  }
  std::vector<std::span<double>> sums() override { return {tallies_.sums()}; }
  Results results() const override {
    return {{"f1", f1()}, {"matthews_correlation", matthews_correlation()}};
  }

 private:
  /// With two classes, that of class 1. With more, the mean over those that are labels or predictions.
  double f1() const {
    double sum = 0;
    int present = 0;
    for (std::size_t i = tallies_.size() == 2 ? 1 : 0; i < tallies_.size(); ++i) {
      sum += tallies_[i].f1();
      present += tallies_[i].labels + tallies_[i].predictions > 0 ? 1 : 0;
    }
    return share_of(sum, present);
  }

  /// 0 where the labels or the predictions are all alike.
  double matthews_correlation() const {
    const double samples = tallies_.total().labels;
    double covariance = 0;
    double label_variance = 0;
    double prediction_variance = 0;
    for (std::size_t i = 0; i < tallies_.size(); ++i) {
      const auto [labels, predictions, hits] = tallies_[i];
      covariance += hits * samples - labels * predictions;
      label_variance += labels * (samples - labels);
      prediction_variance += predictions * (samples - predictions);
    }
    return share_of(covariance, std::sqrt(label_variance * prediction_variance));
  }

  Tallies tallies_;
};

/// A class is predicted if its logit is above 0. The scores count all classes together.
class MultiLabelScores final : public Scores {
 public:
  void add(const data::Batch& batch, const models::Output& output, const Generated& /*generated*/) override {
    const std::vector<float> logits = values_of<float>(output.logits);
    const std::size_t classes = logits.size() / batch.rows;
    for (std::size_t first = 0; first < logits.size(); first += classes) {
      bool right = true;
      for (std::size_t i = first; i < first + classes; ++i) {
        tallies_.add(0, batch.targets[i] > 0, logits[i] > 0);
        right = right && (batch.targets[i] > 0) == (logits[i] > 0);
      }
      rows_.add(0, true, right);
    }
  }
  std::vector<std::span<double>> sums() override { return {tallies_.sums(), rows_.sums()}; }
  Results results() const override {
    Results results{{"accuracy", share_of(rows_[0].hits, rows_[0].labels)}};
    tallies_[0].report("", results);
    return results;
  }

 private:
  Tallies tallies_{1};
  /// A hit is a row whose classes are all right.
  Tallies rows_{1};
};

/// An entity is a hit only if its type and both its ends are right.
class EntityScores final : public Scores {
 public:
  EntityScores(const std::vector<std::string>& classes, bool by_type)
      : finder_(classes), by_type_(by_type), entities_(finder_.types().size()) {}

  void add(const data::Batch& batch, const models::Output& output, const Generated& /*generated*/) override {
    if (batch.loss_terms == 0) return;
    const std::vector<std::int64_t> answers = values_of<std::int64_t>(output.logits.argmax(1));
    std::size_t done = 0;
    for (auto row = batch.labels.begin(); row != batch.labels.end(); row += batch.length) {
      std::vector<std::int64_t> labels(row, row + batch.length);
      std::erase(labels, data::kNoLabel);
      add_row(labels, std::span(answers).subspan(done, labels.size()));
      done += labels.size();
    }
  }
  std::vector<std::span<double>> sums() override { return {entities_.sums(), tokens_.sums()}; }

  Results results() const override {
    Results results{{"accuracy", share_of(tokens_[0].hits, tokens_[0].labels)}};
    entities_.total().report("", results);
    if (!by_type_) return results;
    for (const auto& [name, value] : Results(results)) results["overall_" + name] = value;
    for (std::size_t type = 1; type < entities_.size(); ++type) {
      entities_[type].report(finder_.types()[type] + '_', results);
      results[finder_.types()[type] + "_number"] = entities_[type].labels;
    }
    return results;
  }

 private:
  void add_row(std::span<const std::int64_t> labels, std::span<const std::int64_t> answers) {
    for (std::size_t i = 0; i < labels.size(); ++i) tokens_.add(0, true, labels[i] == answers[i]);
    const auto wanted = finder_.find(labels);
    const auto found = finder_.find(answers);
    for (const auto& entity : wanted) entities_.add(entity.type, true, std::ranges::count(found, entity) > 0);
    for (const auto& entity : found) {
      if (std::ranges::count(wanted, entity) == 0) entities_.add(entity.type, false, true);
    }
  }

  data::EntityFinder finder_;
  bool by_type_;
  Tallies entities_;
  Tallies tokens_{1};
};

/// As in the example scripts, a target is what its ids decode to, after any cut.
class GenerationScores final : public Scores {
 public:
  explicit GenerationScores(const data::GenerationPlan& plan) : plan_(plan) {}

  void add(const data::Batch& batch, const models::Output& /*output*/, const Generated& generated) override {
    for (std::int64_t row = 0; row < batch.rows; ++row) {
      ++lengths_[0];
      lengths_[1] += static_cast<double>(generated[row].size());
      if (!plan_.detokenizer) continue;
      const auto target = std::span(batch.labels).subspan(row * batch.target_length, batch.target_length);
      texts_.add(plan_.detokenizer->decode(generated[row], /*tidy=*/false),
                 plan_.detokenizer->decode(target, /*tidy=*/false));
    }
  }
  std::vector<std::span<double>> sums() override { return {texts_.sums(), lengths_}; }
  Results results() const override {
    Results results{{"gen_len", share_of(lengths_[1], lengths_[0])}};
    if (plan_.detokenizer) results.merge(texts_.results());
    return results;
  }

 private:
  const data::GenerationPlan& plan_;
  data::TextScores texts_;
  /// The rows, and their generated tokens.
  std::array<double, 2> lengths_{};
};

}  // namespace

std::unique_ptr<Scores> make_scores(const data::Data& data, const config::DataConfig& config,
                                    bool generates) {
  if (data.task == Task::kClassification) return std::make_unique<ClassScores>(data.label_names.size());
  if (data.task == Task::kMultiLabel) return std::make_unique<MultiLabelScores>();
  if (data.task == Task::kTokenClassification)
    return std::make_unique<EntityScores>(data.label_names, config.entity_level_metrics);
  return generates && data.generation ? std::make_unique<GenerationScores>(*data.generation) : nullptr;
}

std::vector<std::string> score_names(const data::Data& data, const config::DataConfig& config) {
  if (data.task == Task::kRegression) return {"eval_loss", "eval_mse"};
  std::vector<std::string> names{"eval_loss", "eval_accuracy"};
  if (data.label_names.empty()) names.emplace_back("perplexity");
  const std::unique_ptr<Scores> scores = make_scores(data, config, config.seq2seq.predict_with_generate);
  for (const auto& [name, value] : scores ? scores->results() : Results()) {
    if (name != "accuracy") names.push_back("eval_" + name);
  }
  return names;
}

}  // namespace shardrun::worker
