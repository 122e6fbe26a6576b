#include "runtime/models/architectures/bert_parts.h"

#include <cmath>
#include <utility>

namespace shardrun::models {

BlockPtr select_for(const Head& head) { return head.predicts_tokens() ? select_labelled() : select_first(); }

BertParts::BertParts(const Settings& settings, Blueprint& blueprint, std::string body)
    : settings_(settings),
      blueprint_(blueprint),
      body_(std::move(body)),
      width_(settings.size("hidden_size")) {}

Traits BertParts::traits(const Settings& settings) {
  if (settings.text("position_embedding_type") != "absolute") {
    settings.reject("position_embedding_type", "only \"absolute\" is supported");
  }
  return {.hidden_size = settings.size("hidden_size"),
          .max_positions = settings.size("max_position_embeddings"),
          .type_vocab_size = settings.size("type_vocab_size"),
          .causal = settings.flag("is_decoder")};
}

Embedding BertParts::embedding(const std::string& kind, const EmbeddingOptions& options) const {
  return add_embedding(blueprint_, body_ + ".embeddings." + kind + "_embeddings", options);
}

BlockPtr BertParts::square(const std::string& name) const {
  return linear(blueprint_, name, {width_, width_});
}

BlockPtr BertParts::norm(const std::string& owner, std::optional<std::int64_t> width) const {
  return layer_norm(blueprint_, owner + ".LayerNorm", width.value_or(width_),
                    settings_.number("layer_norm_eps"));
}

BlockPtr BertParts::hidden_dropout() const { return dropout(settings_.probability("hidden_dropout_prob")); }

BlockPtr BertParts::head_dropout(const std::string& key) const {
  return settings_.has(key) ? dropout(settings_.probability(key)) : hidden_dropout();
}

std::string BertParts::layer_name(std::int64_t index) const {
  return body_ + ".encoder.layer." + std::to_string(index);
}

std::vector<BlockPtr> BertParts::layer_around(const BlockPtr& self_attention, std::int64_t index,
                                              const BlockPtr& selection) const {
  const std::string name = layer_name(index);
  const std::int64_t inner = settings_.size("intermediate_size");
  return {
      residual({self_attention, selection, square(name + ".attention.output.dense"), hidden_dropout()},
               selection),
      norm(name + ".attention.output"),
      residual({
          linear(blueprint_, name + ".intermediate.dense", {width_, inner}),
          activation(settings_, "hidden_act"),
          linear(blueprint_, name + ".output.dense", {inner, width_}),
          hidden_dropout(),
      }),
      norm(name + ".output"),
  };
}

BlockPtr BertParts::self_attention(std::int64_t index) const {
  const std::int64_t heads = settings_.divisor("num_attention_heads", "hidden_size");
  const std::int64_t head_width = width_ / heads;
  const std::string self = layer_name(index) + ".attention.self";
  return attention({square(self + ".query"), square(self + ".key"), square(self + ".value")},
                   {.heads = heads,
                    .scale = 1 / std::sqrt(head_width),
                    .dropout = settings_.probability("attention_probs_dropout_prob"),
                    .causal = settings_.flag("is_decoder")});
}

BlockPtr BertParts::encoder(const Embedding& words, const Head& head,
                            std::optional<std::int64_t> position_padding) const {
  std::vector<BlockPtr> blocks = {
      lookup(words, LookupKey::kToken),
      lookup(embedding("token_type", {settings_.size("type_vocab_size"), width_}), LookupKey::kTokenType),
      lookup(embedding("position", {settings_.size("max_position_embeddings"), width_, position_padding}),
             position_padding ? LookupKey::kPositionAfterPadding : LookupKey::kPosition),
      norm(body_ + ".embeddings"),
      hidden_dropout(),
  };
  const std::int64_t layers = settings_.layer_count("num_hidden_layers");
  for (std::int64_t i = 0; i < layers; ++i) {
    blocks.push_back(layer(layer_around(self_attention(i), i, i == layers - 1 ? select_for(head) : nullptr)));
  }
  if (layers == 0) blocks.push_back(select_for(head));
  return sequence(blocks);
}

BlockPtr BertParts::decoder(const std::string& owner, const Embedding& words) const {
  // The head has two biases, which transformers 5 ties only if it ties the words. Untied, it uses the
  // decoder's and still saves the other. Version 4 always tied them, and may have saved only the other.
  const std::string own_bias = owner + ".bias";
  const std::string decoder_bias = owner + ".decoder.bias";
  const bool tied = settings_.flag("tie_word_embeddings");
  const VocabularyOptions options = tied
                                        ? VocabularyOptions{true, own_bias, {.tied_names = {decoder_bias}}}
                                        : VocabularyOptions{false, decoder_bias, {.fallback_name = own_bias}};
  BlockPtr projection = vocabulary_projection(blueprint_, owner + ".decoder", words, options);
  if (!tied) blueprint_.add({.parameter = {own_bias, {words.options.rows}}, .decays = false});
  return projection;
}

BlockPtr BertParts::predictions(const Embedding& words) const {
  return sequence({
      linear(blueprint_, "cls.predictions.transform.dense", {width_, words.options.width}),
      activation(settings_, "hidden_act"),
      norm("cls.predictions.transform", words.options.width),
      decoder("cls.predictions", words),
  });
}

}  // namespace shardrun::models
