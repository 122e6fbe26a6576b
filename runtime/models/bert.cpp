#include <cmath>

#include "runtime/models/architecture.h"

namespace shardrun::models {
namespace {

Traits traits(const Settings& settings) {
  if (settings.text("position_embedding_type") != "absolute") {
    settings.reject("position_embedding_type", "only \"absolute\" is supported");
  }
  return {.hidden_size = settings.size("hidden_size"),
          .max_positions = settings.size("max_position_embeddings"),
          .type_vocab_size = settings.size("type_vocab_size"),
          .causal = settings.flag("is_decoder")};
}

class Bert {
 public:
  Bert(const Settings& settings, Blueprint& blueprint)
      : settings_(settings), blueprint_(blueprint), traits_(traits(settings)), width_(traits_.hidden_size) {}

  BlockPtr assemble(const Head& head) {
    const Table words = embedding("word", settings_.size("vocab_size"), settings_.padding_row());
    std::vector<BlockPtr> blocks = {
        lookup(words, LookupKey::kToken),
        lookup(embedding("token_type", traits_.type_vocab_size), LookupKey::kTokenType),
        lookup(embedding("position", traits_.max_positions), LookupKey::kPosition),
        norm("bert.embeddings"),
        hidden_dropout(),
    };
    for (std::int64_t i = 0; i < settings_.layer_count("num_hidden_layers"); ++i) {
      blocks.push_back(encoder_layer("bert.encoder.layer." + std::to_string(i)));
    }
    blueprint_.begin_head();
    blocks.push_back(head.predicts_tokens() ? token_head(words) : classifier(head.outputs));
    return sequence(blocks);
  }

 private:
  Table embedding(const std::string& kind, std::int64_t rows, std::optional<std::int64_t> padding_row = {}) {
    return table(blueprint_, "bert.embeddings." + kind + "_embeddings", {rows, width_, padding_row});
  }

  BlockPtr square(const std::string& name) { return linear(blueprint_, name, {width_, width_}); }

  BlockPtr norm(const std::string& owner) {
    return layer_norm(blueprint_, owner + ".LayerNorm", width_, settings_.number("layer_norm_eps"));
  }

  BlockPtr hidden_dropout() const { return dropout(settings_.probability("hidden_dropout_prob")); }

  BlockPtr encoder_layer(const std::string& name) {
    const std::int64_t heads = settings_.divisor("num_attention_heads", "hidden_size");
    const std::int64_t head_width = width_ / heads;
    const std::int64_t inner = settings_.size("intermediate_size");
    const std::string self = name + ".attention.self";
    return layer({
        residual({
            attention({square(self + ".query"), square(self + ".key"), square(self + ".value")},
                      {.heads = heads,
                       .scale = 1 / std::sqrt(head_width),
                       .dropout = settings_.probability("attention_probs_dropout_prob"),
                       .causal = traits_.causal}),
            square(name + ".attention.output.dense"),
            hidden_dropout(),
        }),
        norm(name + ".attention.output"),
        residual({
            linear(blueprint_, name + ".intermediate.dense", {width_, inner}),
            activation(settings_, "hidden_act"),
            linear(blueprint_, name + ".output.dense", {inner, width_}),
            hidden_dropout(),
        }),
        norm(name + ".output"),
    });
  }

  BlockPtr classifier(std::int64_t outputs) {
    return sequence({
        pick_first(),
        square("bert.pooler.dense"),
        activation("tanh"),
        settings_.has("classifier_dropout") ? dropout(settings_.probability("classifier_dropout"))
                                            : hidden_dropout(),
        linear(blueprint_, "classifier", {width_, outputs}),
    });
  }

  BlockPtr token_head(const Table& words) {
    // The head has two biases, which transformers 5 ties only if it ties the words. Untied, it uses the
    // decoder's and still saves the other. Version 4 always tied them, and may have saved only the other.
    const std::string own_bias = "cls.predictions.bias";
    const std::string decoder_bias = "cls.predictions.decoder.bias";
    const bool tied = settings_.flag("tie_word_embeddings");
    const VocabularyOptions options =
        tied ? VocabularyOptions{true, own_bias, {.tied_names = {decoder_bias}}}
             : VocabularyOptions{false, decoder_bias, {.fallback_name = own_bias}};
    BlockPtr head = sequence({
        pick_labelled(),
        square("cls.predictions.transform.dense"),
        activation(settings_, "hidden_act"),
        norm("cls.predictions.transform"),
        vocabulary_projection(blueprint_, "cls.predictions.decoder", words, options),
    });
    if (!tied) blueprint_.add({.parameter = {own_bias, {words.options.rows}}, .decays = false});
    return head;
  }

  const Settings& settings_;
  Blueprint& blueprint_;
  Traits traits_;
  std::int64_t width_;
};

}  // namespace

Architecture bert() {
  return {
      .model_type = "bert",
      .base_prefix = "bert.",
      .defaults = R"({
        "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "pad_token_id": 0, "classifier_dropout": null, "is_decoder": false,
        "position_embedding_type": "absolute"})",
      .classifier_class = "BertForSequenceClassification",
      .masked_lm_class = "BertForMaskedLM",
      .causal_lm_class = "BertLMHeadModel",
      .causal_switch = "is_decoder",
      .traits = traits,
      .assemble = [](const Settings& settings, const Head& head,
                     Blueprint& blueprint) { return Bert(settings, blueprint).assemble(head); },
  };
}

}  // namespace shardrun::models
