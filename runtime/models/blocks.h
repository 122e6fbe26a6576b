#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/state.h"
#include "runtime/models/lora_targets.h"
#include "runtime/models/origin.h"
#include "runtime/models/rotation.h"
#include "runtime/models/settings.h"

// The parts that an architecture is put together from. A block maps a matrix with one row per token to
// another. Making a block declares its parameters, so blocks must be made in the order in which they
// run; a braced list is evaluated in that order, and a function's arguments are not.

namespace shardrun::models {

struct Block;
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
    /// Whether its rows are looked up, and whether it gives the logits of words. A tied embedding does both.
    bool is_embedding = false;
    bool is_vocabulary = false;
    /// Whether it belongs to the base of an adapter. add() decides that.
    bool frozen = false;
  };

  /// `deviation` is that of new weights, unless a block says otherwise.
  Blueprint(double deviation, std::optional<LoraTargets> lora)
      : deviation_(deviation), lora_(std::move(lora)) {}

  ParameterId add(Entry entry);

  /// What is declared from here on is the task's own, and a pretrained model may well lack it.
  void begin_head() { in_body_ = false; }

  Entry& operator[](ParameterId id) { return entries_[id]; }
  const std::vector<Entry>& entries() const { return entries_; }
  double deviation() const { return deviation_; }
  const std::optional<LoraTargets>& lora() const { return lora_; }

 private:
  std::vector<Entry> entries_;
  double deviation_;
  std::optional<LoraTargets> lora_;
  bool in_body_ = true;
};

/// One layer's LoRA adapter. A is [rank, in], and B is [out, rank].
struct Factors {
  ParameterId a = 0;
  ParameterId b = 0;
  std::int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
};

/// Runs the blocks one after another. Null blocks are left out, here and in the other lists.
BlockPtr sequence(std::vector<BlockPtr> blocks);

/// Adds the input to what the blocks make of it. If one of them selects tokens, give it as `shortcut` too, so
/// that the input loses the same tokens.
BlockPtr residual(std::vector<BlockPtr> blocks, const BlockPtr& shortcut = nullptr);

/// A sequence that gradient checkpointing runs again in the backward pass, keeping only its input.
/// It may hold neither a lookup nor select_last(), which read the batch.
BlockPtr layer(std::vector<BlockPtr> blocks);

/// Runs a block on each head of `head_width` columns, as if that were a token.
BlockPtr per_head(const BlockPtr& block, std::int64_t head_width);

/// The sum of what two blocks make of the input.
BlockPtr added(const BlockPtr& first, const BlockPtr& second);
/// What two blocks make of the input, the first's columns and then the second's.
BlockPtr side_by_side(const BlockPtr& first, const BlockPtr& second);

struct GatedParts {
  BlockPtr gate;
  BlockPtr activation;
  BlockPtr value;
};

/// activation(gate(input)) x value(input), as in SwiGLU.
BlockPtr gated(const GatedParts& parts);

/// A sequence whose blocks share a side input, Pass::side, such as rotary angles. `side` computes it once for
/// each pass, from no input.
BlockPtr with_side(const BlockPtr& side, std::vector<BlockPtr> blocks);

/// The batch's vectors, as a model's first block.
BlockPtr features(std::int64_t width);

/// Sets the tokens that are padding to zero.
BlockPtr zero_padding();

struct LinearOptions {
  std::int64_t in = 0;
  std::int64_t out = 0;
  bool bias = true;
  /// The weight is [in, out], as in transformers' Conv1D.
  bool transposed = false;
  std::optional<double> deviation;
  /// The weight and the bias start uniform within the deviation, as in torch.nn.
  bool uniform = false;
};

/// Declares NAME.weight and NAME.bias, and any adapter on them.
BlockPtr linear(Blueprint& blueprint, const std::string& name, const LinearOptions& options);

BlockPtr layer_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon);
BlockPtr rms_norm(Blueprint& blueprint, const std::string& name, std::int64_t width, double epsilon);

struct ConvolutionOptions {
  std::int64_t width = 0;
  /// Odd.
  std::int64_t kernel = 0;
  std::int64_t groups = 1;
};

/// Along each row, with zeros beyond its ends. Declares NAME.weight and NAME.bias.
BlockPtr convolution(Blueprint& blueprint, const std::string& name, const ConvolutionOptions& options);

enum class LookupKey {
  kToken,
  kTokenType,
  kPosition,
  /// A token whose id is the embedding's padding row gets that row. The others count up from the next one.
  kPositionAfterPadding,
};

struct EmbeddingOptions {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  /// Starts as zeros, and gets no gradient from the lookup.
  std::optional<std::int64_t> padding_row;
  Fill fill = Fill::kNormal;
};

struct Embedding {
  ParameterId weight = 0;
  EmbeddingOptions options;
  std::optional<Factors> factors;
};

/// Declares NAME.weight, and any adapter on it.
Embedding add_embedding(Blueprint& blueprint, const std::string& name, const EmbeddingOptions& options);

/// Adds each token's row of the embedding to the input. The model's first block has no input to add to.
BlockPtr lookup(const Embedding& embedding, LookupKey key);

struct VocabularyOptions {
  /// Whether the weight is the word embedding itself.
  bool tied = true;
  /// The bias's whole name; empty for none.
  std::string bias_name;
  /// Holds the other names that the bias may have in a file of weights.
  Origin bias_origin;
  /// False where transformers multiplies by the embedding's weight, with no layer that PEFT could adapt or
  /// copy.
  bool is_layer = true;
};

/// The logits of every word. Declares NAME.weight unless that is tied. As in PEFT, the tie is undone if an
/// adapter trains either layer whole.
BlockPtr vocabulary_projection(Blueprint& blueprint, const std::string& name, const Embedding& words,
                               const VocabularyOptions& options);

/// The activation that transformers calls `name`.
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
  /// Unless it is 0, a causal model's token sees only this many tokens, itself included.
  std::int64_t window = 0;
};

/// `projections` make the queries, keys and values: three blocks, or one that gives them side by side.
/// Of three, the keys and values may have fewer heads, each for a group of queries.
BlockPtr attention(std::vector<BlockPtr> projections, const AttentionOptions& options);

/// Rotates each head of queries or keys by its position. Its side input is rotary_angles().
BlockPtr rotary();
BlockPtr rotary_angles(const Rotation& rotation);

/// How a distance between two tokens picks one of the 2 x `span` rows of an embedding.
struct Distances {
  std::int64_t span = 0;
  /// Unless it is 0, distances from half the span up to this share rows, in buckets that grow geometrically.
  std::int64_t farthest = 0;
};

struct DisentangledProjections {
  BlockPtr query;
  /// Null leaves out the term that needs it. It may be `query` itself, and `position_key` may be `key`.
  BlockPtr position_query;
  BlockPtr key;
  BlockPtr position_key;
  BlockPtr value;
};

struct DisentangledOptions {
  std::int64_t heads = 0;
  double scale = 1;
  double dropout = 0;
  double position_dropout = 0;
  Distances distances;
};

/// DeBERTa's attention. Its side input is made from relative_rows(), the rows of the embedding in use.
BlockPtr disentangled_attention(DisentangledProjections projections, const DisentangledOptions& options);
BlockPtr relative_rows(const Embedding& embedding, const Distances& distances);

enum class Cell { kGru, kLstm };

struct RecurrentOptions {
  Cell cell{};
  std::int64_t in = 0;
  std::int64_t width = 0;
  bool bias = true;
  /// From a row's end to its start.
  bool reversed = false;
};

/// The state after each token; padding leaves it unchanged. Declares OWNER.weight_ihSUFFIX and the like.
BlockPtr recurrent(Blueprint& blueprint, const std::string& owner, const std::string& suffix,
                   const RecurrentOptions& options);

// The blocks below keep only the tokens that the task's head needs. Tokens do not affect each other after the
// last attention, so a model may select right there, and skip the rest of that layer for the others.

/// Keeps the positions of a language model that have a label to predict.
BlockPtr select_labelled();
/// Keeps each row's first token.
BlockPtr select_first();
/// Keeps each row's last real token that is not `skipped_id`, or else its first.
BlockPtr select_last(std::optional<std::int64_t> skipped_id);
/// Keeps each row's last state of a recurrent layer, or of two directions side by side.
BlockPtr select_final_states(bool bidirectional);

}  // namespace shardrun::models
