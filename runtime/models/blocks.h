#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/state.h"
#include "runtime/models/origin.h"
#include "runtime/models/settings.h"

// The parts that an architecture is put together from. A block maps a matrix with one row per token to
// another. Making a block declares its parameters, so blocks must be made in the order in which they
// run; a braced list is evaluated in that order, and a function's arguments are not.

namespace shardrun::models {

class Block;
using BlockPtr = std::shared_ptr<const Block>;

/// An index into Model::parameters().
using ParameterId = std::size_t;

/// The parameters that a model's blocks have declared.
class Blueprint {
 public:
  struct Entry {
    ParameterShape parameter;
    bool decays = true;
    Origin origin;
  };

  /// `deviation` is that of new weights, unless a block says otherwise.
  explicit Blueprint(double deviation) : deviation_(deviation) {}

  ParameterId add(Entry entry) {
    entry.origin.in_body = in_body_;
    entries_.push_back(std::move(entry));
    return entries_.size() - 1;
  }

  /// What is declared from here on is the task's own, and a pretrained model may well lack it.
  void begin_head() { in_body_ = false; }

  Entry& operator[](ParameterId id) { return entries_[id]; }
  const std::vector<Entry>& entries() const { return entries_; }
  double deviation() const { return deviation_; }

 private:
  std::vector<Entry> entries_;
  double deviation_;
  bool in_body_ = true;
};

BlockPtr sequence(std::vector<BlockPtr> blocks);

/// Adds the input to what the blocks make of it.
BlockPtr residual(std::vector<BlockPtr> blocks);

/// A sequence that gradient checkpointing runs again in the backward pass, keeping only its input.
/// It may hold neither a lookup nor a pick.
BlockPtr layer(std::vector<BlockPtr> blocks);

struct LinearOptions {
  std::int64_t in = 0;
  std::int64_t out = 0;
  bool bias = true;
  /// The weight is [in, out], as in transformers' Conv1D.
  bool transposed = false;
  std::optional<double> deviation;
};

/// Declares NAME.weight and NAME.bias.
BlockPtr linear(Blueprint& blueprint, const std::string& name, const LinearOptions& options);

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon);

enum class LookupKey { kToken, kTokenType, kPosition };

struct TableOptions {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  /// Starts as zeros, and gets no gradient from the lookup.
  std::optional<std::int64_t> padding_row;
  Fill fill = Fill::kNormal;
};

struct Table {
  ParameterId weight = 0;
  TableOptions options;
};

/// Declares NAME.weight.
Table table(Blueprint& blueprint, const std::string& name, const TableOptions& options);

/// Adds each token's row of the table to the input. The model's first block has no input to add to.
BlockPtr lookup(const Table& table, LookupKey key);

struct VocabularyOptions {
  /// Whether the weight is the table of words itself.
  bool tied = true;
  /// The bias's whole name; empty for none.
  std::string bias_name;
  /// Its other names.
  Origin bias_origin;
};

/// The logits of every word. Declares NAME.weight unless that is tied.
BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Table& words,
                               const VocabularyOptions& options);

/// By its name in transformers.
BlockPtr activation(const std::string& name);
/// The one that a field of config.json names.
BlockPtr activation(const Settings& settings, const std::string& key);

BlockPtr dropout(double probability);

struct AttentionOptions {
  std::int64_t heads = 0;
  /// Multiplies the scores.
  double scale = 1;
  double dropout = 0;
  bool causal = false;
  /// Keep the scores in fp32 whatever the model's type.
  bool upcast = false;
};

/// `projections` make the queries, keys and values: three blocks, or one that gives them side by side.
BlockPtr attention(std::vector<BlockPtr> projections, const AttentionOptions& options);

/// Keeps the positions of a language model that have a label to predict.
BlockPtr pick_labelled();
/// Keeps each row's first token.
BlockPtr pick_first();
/// Keeps each row's last real token that is not `skipped_id`, or else its first.
BlockPtr pick_last(std::optional<std::int64_t> skipped_id);

}  // namespace shardrun::models
