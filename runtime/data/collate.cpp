#include <algorithm>
#include <bit>

#include "runtime/base/error.h"
#include "runtime/data/dataset.h"
#include "runtime/data/random.h"

namespace shardrun::data {
namespace {

using config::Task;

struct Sample {
  std::int64_t index;
  std::int64_t length;
  Word label;
  std::vector<Word> words;

  Token token(std::int64_t position) const { return std::bit_cast<Token>(words[position]); }
};

void add_vectors(const std::vector<Sample>& samples, Batch& batch) {
  batch.features.assign(batch.rows * batch.length * batch.feature_count, 0);
  for (std::int64_t i = 0; i < batch.rows; ++i) {
    std::fill_n(&batch.attention_mask[i * batch.length], samples[i].length, 1);
    std::ranges::transform(samples[i].words, &batch.features[i * batch.length * batch.feature_count],
                           [](Word word) { return std::bit_cast<float>(word); });
  }
}

void add_tokens(const std::vector<Sample>& samples, std::int64_t pad_id, Batch& batch) {
  batch.input_ids.assign(batch.rows * batch.length, pad_id);
  batch.token_type_ids.assign(batch.rows * batch.length, 0);
  bool typed = false;
  for (std::int64_t i = 0; i < batch.rows; ++i) {
    for (std::int64_t at = 0, cell = i * batch.length; at < samples[i].length; ++at, ++cell) {
      const Token token = samples[i].token(at);
      batch.input_ids[cell] = token.id;
      batch.attention_mask[cell] = 1 - token.padding;
      batch.token_type_ids[cell] = token.type;
      typed = typed || token.type != 0;
    }
  }
  if (!typed) batch.token_type_ids.clear();
}

void label_rows(const std::vector<Sample>& samples, Task task, Batch& batch) {
  for (const Sample& sample : samples) {
    if (task == Task::kRegression) {
      batch.targets.push_back(std::bit_cast<float>(sample.label));
    } else {
      batch.labels.push_back(sample.label);
    }
  }
  batch.loss_terms = batch.rows;
}

void mask(const Sample& sample, const Masking& masking, double probability, Random random, std::int64_t* ids,
          std::int64_t* labels) {
  for (std::int64_t at = 0; at < sample.length; ++at) {
    if (random.uniform() >= probability) continue;
    if (sample.token(at).padding != 0 || std::ranges::binary_search(masking.special_ids, ids[at])) continue;
    labels[at] = ids[at];
    const double fate = random.uniform();
    if (fate < 0.9) ids[at] = fate < 0.8 ? masking.mask_id : random.below(masking.vocabulary);
  }
}

void label_tokens(const std::vector<Sample>& samples, const Summary& summary, double mask_probability,
                  std::uint64_t seed, Batch& batch) {
  batch.labels.assign(batch.input_ids.size(), kNoLabel);
  const std::int64_t first_predicted = summary.task == Task::kCausalLm ? 1 : 0;
  for (std::int64_t i = 0; i < batch.rows; ++i) {
    const Sample& sample = samples[i];
    std::int64_t* ids = &batch.input_ids[i * batch.length];
    std::int64_t* labels = &batch.labels[i * batch.length];
    if (summary.format.token_labels) {
      std::ranges::transform(std::span(sample.words).last(sample.length), labels,
                             [](Word word) { return std::bit_cast<std::int32_t>(word); });
    } else if (summary.task == Task::kMaskedLm) {
      mask(sample, summary.masking, mask_probability, Random(derive_seed(seed, "mask", sample.index)), ids,
           labels);
    } else {
      for (std::int64_t at = 0; at < sample.length; ++at) {
        if (sample.token(at).padding == 0) labels[at] = ids[at];
      }
    }
    batch.loss_terms += std::count_if(labels + first_predicted, labels + batch.length,
                                      [](std::int64_t label) { return label != kNoLabel; });
  }
}

/// In rows to predict, token classification has the word that each token starts in place of its label.
void label_from_lists(const std::vector<Sample>& samples, const Summary& summary, bool labelled,
                      Batch& batch) {
  const bool several = summary.task == Task::kMultiLabel;
  if (several && !labelled) return;
  if (summary.task == Task::kSeq2Seq) {
    for (const Sample& sample : samples)
      batch.target_length = std::max<std::int64_t>(batch.target_length, sample.label);
  }
  const std::int64_t width = several                          ? std::ssize(summary.label_names)
                             : summary.task == Task::kSeq2Seq ? batch.target_length
                                                              : batch.length;
  if (several) batch.targets.assign(batch.rows * width, 0);
  if (!several) batch.labels.assign(batch.rows * width, kNoLabel);
  for (std::int64_t i = 0; i < batch.rows; ++i) {
    const std::span<const Word> list = std::span(samples[i].words).last(samples[i].label);
    for (std::int64_t at = 0, cell = i * width; at < std::ssize(list); ++at, ++cell) {
      const auto value = std::bit_cast<std::int32_t>(list[at]);
      if (summary.task == Task::kSeq2Seq) {
        batch.labels[cell] = value;
      } else if (!several) {
        batch.labels[cell] = labelled ? summary.list_meanings[value] : value > 0 ? value - 1 : kNoLabel;
      } else if (summary.format.multi_hot) {
        batch.targets[cell] = static_cast<float>(summary.list_meanings[value]);
      } else {
        batch.targets[(i * width) + summary.list_meanings[value]] = 1;
      }
    }
  }
  batch.loss_terms =
      several ? batch.rows : std::ssize(batch.labels) - std::ranges::count(batch.labels, kNoLabel);
}

}  // namespace

Batch Dataset::batch(std::span<const std::int64_t> indices, std::uint64_t seed) const {
  const Summary& summary = file_->summary();
  std::vector<std::int64_t> rows;
  for (const std::int64_t index : indices) {
    if (index < 0 || index >= size()) throw Error("there is no row {} among the data's {}", index, size());
    const auto [first, end] = part_.bins > 0 ? file_->bin(part_, index) : std::pair(index, index + 1);
    for (std::int64_t row = first; row < end; ++row) rows.push_back(row);
  }
  Batch batch{
      .rows = std::ssize(rows), .length = collation_.min_length, .feature_count = summary.format.features};
  std::vector<Sample> samples;
  for (const std::int64_t index : rows) {
    const Row row = file_->row(part_, index);
    const std::span<const Word> words = file_->words(row);
    samples.push_back({index, row.length, row.label, {words.begin(), words.end()}});
    batch.length = std::max<std::int64_t>(batch.length, row.length);
    // One read can map megabytes around it.
    file_->release();
  }
  batch.attention_mask.assign(batch.rows * batch.length, 0);
  if (batch.feature_count > 0) {
    add_vectors(samples, batch);
  } else {
    add_tokens(samples, collation_.pad_id, batch);
  }
  if (summary.task == Task::kCausalLm || summary.task == Task::kMaskedLm) {
    label_tokens(samples, summary, collation_.mask_probability, seed, batch);
  } else if (summary.format.label_lists) {
    label_from_lists(samples, summary, collation_.labelled, batch);
  } else if (collation_.labelled) {
    label_rows(samples, summary.task, batch);
  }
  batch.tokens = std::ranges::count(batch.attention_mask, 1);
  if (batch.tokens == batch.rows * batch.length) batch.attention_mask.clear();
  return batch;
}

}  // namespace shardrun::data
