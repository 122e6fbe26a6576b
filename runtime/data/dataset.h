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
#include "runtime/data/model_facts.h"

namespace shardrun::data {

class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::int64_t size() const = 0;
  /// A masked language model's masks are a function of `seed` and the row.
  virtual Batch batch(std::span<const std::int64_t> rows, std::uint64_t seed) const = 0;
  /// The longest row's tokens, or vectors.
  virtual std::int64_t max_length() const = 0;
  /// A hash of the tokenised rows and labels.
  virtual std::uint64_t fingerprint() const = 0;
};

struct Data {
  config::Task task{};
  /// Any may be null. Batches of `test` have no labels and no loss terms.
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> validation;
  std::unique_ptr<Dataset> test;
  /// Classification: the name of each class, by id.
  std::vector<std::string> label_names;
  /// The model's, or more if it must grow to hold the tokenizer's ids.
  std::int64_t vocab_size = 0;
  /// The rows came as ids or vectors, so no tokenizer was used.
  bool ready_rows = false;
  /// Not 0: no file was read, and rows are assumed to be this long.
  std::int64_t assumed_length = 0;
};

/// Reads, tokenises and checks every row, or maps the cache of an earlier call. Throws InputError.
Data load(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model,
          const std::filesystem::path& tokenizer_folder, const Progress& progress, const Notify& notify);

/// What load() would probably find, judged by the job's keys and the model alone. It has no rows.
Data assume(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model);

}  // namespace shardrun::data
