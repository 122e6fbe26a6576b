#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/config/data_config.h"
#include "runtime/config/task.h"
#include "runtime/data/batch.h"

namespace shardrun::data {

/// What the model allows and suggests. Rows are checked against it.
struct ModelFacts {
  std::int64_t vocab_size = 0;
  std::int64_t max_positions = 0;
  /// 0 when the model takes no token types.
  std::int64_t type_vocab_size = 0;
  std::optional<std::int64_t> pad_token_id;
  /// The tasks that the architecture can do, and the one that its config.json was saved for.
  std::vector<config::Task> tasks;
  std::optional<config::Task> saved_task;
  /// From config.json; empty when it states no labels.
  std::map<std::string, std::int64_t> label2id;
  std::optional<std::int64_t> num_labels;
  /// The job's ignore_mismatched_sizes: labels that do not fit the saved head get a new one.
  bool new_head_allowed = false;
};

class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::int64_t size() const = 0;
  /// A masked language model's masks are a function of `seed` and the row.
  virtual Batch batch(std::span<const std::int64_t> rows, std::uint64_t seed) const = 0;
  /// The longest row's tokens.
  virtual std::int64_t max_length() const = 0;
  /// A hash of the tokenised rows and labels.
  virtual std::uint64_t fingerprint() const = 0;
};

struct Data {
  config::Task task{};
  /// Either may be null.
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> validation;
  /// Classification: the name of each class, by id.
  std::vector<std::string> label_names;
};

/// Reads, tokenises and checks every row. Throws InputError.
Data load(const config::DataConfig& config, std::optional<config::Task> task, const ModelFacts& model,
          const std::filesystem::path& tokenizer_folder, const Progress& progress, const Notify& notify);

/// The files of a tokenizer that a model's folder may hold.
std::vector<std::string> tokenizer_file_names();

}  // namespace shardrun::data
