#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/models/architecture.h"

namespace shardrun::models {

/// Keeps the tokens that an encoder's head reads.
BlockPtr select_for(const Head& head);

/// What BERT's descendants have kept of it, in their fields and in their parameters' names.
class BertParts {
 public:
  /// `body` is the name of the base model, such as "bert".
  BertParts(const Settings& settings, Blueprint& blueprint, std::string body);

  /// Of a model with BERT's own encoder.
  static Traits traits(const Settings& settings);

  /// Declares BODY.embeddings.KIND_embeddings.
  Embedding embedding(const std::string& kind, const EmbeddingOptions& options) const;
  BlockPtr square(const std::string& name) const;
  /// Declares OWNER.LayerNorm.
  BlockPtr norm(const std::string& owner, std::optional<std::int64_t> width = {}) const;
  BlockPtr hidden_dropout() const;
  /// With the probability under `key`, or else that of hidden_dropout().
  BlockPtr head_dropout(const std::string& key) const;

  std::string layer_name(std::int64_t index) const;
  /// The blocks of a layer, which begins with `self_attention`. `selection` may be null.
  std::vector<BlockPtr> layer_around(const BlockPtr& self_attention, std::int64_t index,
                                     const BlockPtr& selection) const;
  /// BERT's own, from tokens to the last layer's states that the head reads. The position embedding has a
  /// padding row if one is given.
  BlockPtr encoder(const Embedding& words, const Head& head,
                   std::optional<std::int64_t> position_padding = {}) const;

  /// The projection onto the vocabulary: OWNER.decoder and OWNER.bias.
  BlockPtr decoder(const std::string& owner, const Embedding& words) const;
  /// The language-model head under cls.predictions.
  BlockPtr predictions(const Embedding& words) const;

 private:
  BlockPtr self_attention(std::int64_t index) const;

  const Settings& settings_;
  Blueprint& blueprint_;
  std::string body_;
  std::int64_t width_;
};

}  // namespace shardrun::models
