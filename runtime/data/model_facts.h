#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/config/task.h"

namespace shardrun::data {

/// What the model allows and suggests. Rows are checked against it.
struct ModelFacts {
  /// For `features`: the model takes vectors of whatever size the first row has.
  static constexpr std::int64_t kAnyFeatures = -1;

  /// For these two, 0 means unknown and sets no limit.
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
  /// Unless it is 0, a row is a sequence of vectors of this many numbers, in place of tokens.
  std::int64_t features = 0;
  /// Unless it is 0, no row is longer than this, and every batch is padded to it.
  std::int64_t fixed_length = 0;
  /// The name of the model's input of vectors, if it has one; a row's column may have that name too.
  std::string features_name;
  /// Other names of the classes, which data may use too.
  std::map<std::string, std::int64_t> label_aliases;
  /// Whether vocab_size may grow to hold a tokenizer's added tokens.
  bool may_grow = false;
  /// As in RoBERTa: positions count the tokens that are not pad_token_id, starting after that id.
  bool positions_after_padding = false;
  /// As in GPT-2: transformers looks token_type_ids up among the words.
  bool types_are_words = false;
  /// The class in config.json, if it is for a task that shardrun lacks, as BertForTokenClassification is.
  std::string unsupported_class;
  /// As in config.json.
  std::string model_type;
};

}  // namespace shardrun::data
