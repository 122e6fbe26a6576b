#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardrun::config {

struct DataConfig {
  /// Either may be empty, not both.
  std::filesystem::path train_file;
  std::filesystem::path validation_file;
  /// Empty: inferred as the example scripts do.
  std::vector<std::string> text_column_names;
  /// Set: the text columns are joined with it into one text. Unset: two columns are a pair.
  std::optional<std::string> text_column_delimiter;
  std::string label_column_name;
  std::optional<std::int64_t> max_seq_length;
  std::optional<std::int64_t> block_size;
  std::optional<std::int64_t> max_train_samples;
  std::optional<std::int64_t> max_eval_samples;
  bool line_by_line = false;
  bool keep_linebreaks = true;
  double mlm_probability = 0.15;
  /// Language models without a validation file hold out this much of the training file. It is 0 in a job
  /// that does not ask for evaluation.
  double validation_split_percentage = 5;
  bool shuffle = true;
  bool drop_last = false;
  std::uint64_t seed = 42;
};

}  // namespace shardrun::config
