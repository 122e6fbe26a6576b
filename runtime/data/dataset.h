#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/config/data_config.h"
#include "runtime/config/task.h"
#include "runtime/data/batch.h"
#include "runtime/data/cache/row_file.h"
#include "runtime/data/model_facts.h"

namespace shardrun::data {

struct Collation {
  std::int64_t pad_id = 0;
  /// Shorter batches are padded to it.
  std::int64_t min_length = 0;
  double mask_probability = 0;
  bool labelled = true;
};

/// One part of a job's rows. They are padded and labelled when a batch asks for them.
class Dataset {
 public:
  Dataset(std::shared_ptr<const RowFile> file, const Part& part, const Collation& collation)
      : file_(std::move(file)), part_(part), collation_(collation) {}

  /// The number of samples. A sample is a row, or with packing a bin, which a batch holds as its separate
  /// rows.
  std::int64_t size() const { return part_.bins > 0 ? part_.bins : part_.rows; }
  /// A masked language model's masks are a function of `seed` and the row.
  Batch batch(std::span<const std::int64_t> indices, std::uint64_t seed) const;
  /// The longest sample's tokens, or vectors.
  std::int64_t max_length() const { return part_.max_length; }
  /// A hash of the tokenised rows and labels.
  std::uint64_t fingerprint() const { return part_.fingerprint; }

 private:
  std::shared_ptr<const RowFile> file_;
  Part part_;
  Collation collation_;
};

struct GenerationPlan;

struct Data {
  config::Task task{};
  /// Any may be null. Batches of `test` have no labels and no loss terms, but for two tasks. In token
  /// classification a word's first token has the word's position as its label. Targets stay if there are any.
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> validation;
  std::unique_ptr<Dataset> test;
  /// The name of each class, by id.
  std::vector<std::string> label_names;
  /// The model's, or more if it must grow to hold the tokenizer's ids.
  std::int64_t vocab_size = 0;
  /// The rows came as ids or vectors, so no tokenizer was used.
  bool ready_rows = false;
  /// Not 0: no file was read, and rows are assumed to be this long.
  std::int64_t assumed_length = 0;
  ChatSummary chat;
  RowIds test_ids;
  /// Sequence to sequence: every row of `test` has a target.
  bool test_has_targets = false;
  /// Set if the job generates text, or tells its export how to.
  std::shared_ptr<const GenerationPlan> generation;
};

/// Reads, tokenises and checks every row, or maps the cache of an earlier call. Throws InputError.
Data load(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model,
          const std::filesystem::path& tokenizer_folder, const Progress& progress, const Notify& notify);

/// What load() would probably find, judged by the job's keys and the model alone. It has no rows.
Data assume(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model);

}  // namespace shardrun::data
