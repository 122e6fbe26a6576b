#include <cmath>

#include "runtime/models/architectures/bert_parts.h"

namespace shardrun::models {
namespace {

/// DistilBERT has no field for it.
constexpr double kEpsilon = 1e-12;

Traits distilbert_traits(const Settings& settings) {
  return {.hidden_size = settings.size("dim"), .max_positions = settings.size("max_position_embeddings")};
}

/// `selection` may be null.
BlockPtr transformer_layer(const Settings& settings, Blueprint& blueprint, const std::string& name,
                           const BlockPtr& selection) {
  const std::int64_t width = settings.size("dim");
  const std::int64_t inner = settings.size("hidden_dim");
  const std::int64_t heads = settings.divisor("n_heads", "dim");
  const std::int64_t head_width = width / heads;
  const auto projection = [&](const std::string& which) {
    return linear(blueprint, name + ".attention." + which + "_lin", {width, width});
  };
  const BlockPtr self_attention = attention({projection("q"), projection("k"), projection("v")},
                                            {.heads = heads,
                                             .scale = 1 / std::sqrt(head_width),
                                             .dropout = settings.probability("attention_dropout")});
  return layer({
      residual({self_attention, selection, projection("out")}, selection),
      layer_norm(blueprint, name + ".sa_layer_norm", width, kEpsilon),
      residual({
          linear(blueprint, name + ".ffn.lin1", {width, inner}),
          activation(settings, "activation"),
          linear(blueprint, name + ".ffn.lin2", {inner, width}),
          dropout(settings.probability("dropout")),
      }),
      layer_norm(blueprint, name + ".output_layer_norm", width, kEpsilon),
  });
}

BlockPtr classifier(const Settings& settings, Blueprint& blueprint, std::int64_t outputs) {
  const std::int64_t width = settings.size("dim");
  return sequence({
      linear(blueprint, "pre_classifier", {width, width}),
      activation("relu"),
      dropout(settings.probability("seq_classif_dropout")),
      linear(blueprint, "classifier", {width, outputs}),
  });
}

BlockPtr distilbert_token_head(const Settings& settings, Blueprint& blueprint, const Embedding& words) {
  const std::int64_t width = words.options.width;
  return sequence({
      linear(blueprint, "vocab_transform", {width, width}),
      activation(settings, "activation"),
      layer_norm(blueprint, "vocab_layer_norm", width, kEpsilon),
      vocabulary_projection(
          blueprint, "vocab_projector", words,
          {.tied = settings.flag("tie_word_embeddings"), .bias_name = "vocab_projector.bias"}),
  });
}

BlockPtr assemble_distilbert(const Settings& settings, const Head& head, Blueprint& blueprint) {
  const std::int64_t width = settings.size("dim");
  const Embedding words = add_embedding(blueprint, "distilbert.embeddings.word_embeddings",
                                        {settings.size("vocab_size"), width, settings.padding_row()});
  // Sinusoids are only where the embedding starts: transformers 5 trains it either way.
  const Embedding positions =
      add_embedding(blueprint, "distilbert.embeddings.position_embeddings",
                    {.rows = settings.size("max_position_embeddings"),
                     .width = width,
                     .fill = settings.flag("sinusoidal_pos_embds") ? Fill::kSinusoids : Fill::kNormal});
  std::vector<BlockPtr> blocks = {
      lookup(words, LookupKey::kToken),
      lookup(positions, LookupKey::kPosition),
      layer_norm(blueprint, "distilbert.embeddings.LayerNorm", width, kEpsilon),
      dropout(settings.probability("dropout")),
  };
  const std::int64_t layers = settings.layer_count("n_layers");
  for (std::int64_t i = 0; i < layers; ++i) {
    blocks.push_back(transformer_layer(settings, blueprint,
                                       "distilbert.transformer.layer." + std::to_string(i),
                                       i == layers - 1 ? select_for(head) : nullptr));
  }
  if (layers == 0) blocks.push_back(select_for(head));
  blueprint.begin_head();
  blocks.push_back(head.predicts_tokens() ? distilbert_token_head(settings, blueprint, words)
                                          : classifier(settings, blueprint, head.outputs));
  return sequence(blocks);
}

}  // namespace

std::vector<Architecture> distilbert() {
  return {{
      .model_type = "distilbert",
      .base_prefix = "distilbert.",
      .defaults = R"({
        "vocab_size": 30522, "max_position_embeddings": 512, "sinusoidal_pos_embds": false, "n_layers": 6,
        "n_heads": 12, "dim": 768, "hidden_dim": 3072, "dropout": 0.1, "attention_dropout": 0.1,
        "activation": "gelu", "qa_dropout": 0.1, "seq_classif_dropout": 0.2, "pad_token_id": 0})",
      .aliases = {{"hidden_size", "dim"},
                  {"num_attention_heads", "n_heads"},
                  {"num_hidden_layers", "n_layers"}},
      .classifier_class = "DistilBertForSequenceClassification",
      .masked_lm_class = "DistilBertForMaskedLM",
      .lora_targets = {"q_lin", "v_lin"},
      .traits = distilbert_traits,
      .assemble = assemble_distilbert,
  }};
}

}  // namespace shardrun::models
