// RoBERTa and XLM-RoBERTa: BERT's encoder, with positions that start after the padding id, and other heads.

#include <fmt/format.h>

#include "runtime/models/architectures/bert_parts.h"

namespace shardrun::models {
namespace {

std::int64_t position_padding(const Settings& settings) {
  return settings.integer("pad_token_id", 0, settings.size("max_position_embeddings") - 2);
}

Traits roberta_traits(const Settings& settings) {
  Traits found = BertParts::traits(settings);
  found.max_positions -= position_padding(settings) + 1;
  found.positions_after_padding = true;
  return found;
}

BlockPtr assemble_roberta(const Settings& settings, const Head& head, Blueprint& blueprint) {
  const BertParts parts(settings, blueprint, "roberta");
  const std::int64_t width = settings.size("hidden_size");
  const Embedding words =
      parts.embedding("word", {settings.size("vocab_size"), width, settings.padding_row()});
  const BlockPtr encoder = parts.encoder(words, head, position_padding(settings));
  blueprint.begin_head();
  if (head.predicts_tokens()) {
    return sequence({
        encoder,
        parts.square("lm_head.dense"),
        activation("gelu"),
        layer_norm(blueprint, "lm_head.layer_norm", width, settings.number("layer_norm_eps")),
        parts.decoder("lm_head", words),
    });
  }
  return sequence({
      encoder,
      parts.head_dropout("classifier_dropout"),
      parts.square("classifier.dense"),
      activation("tanh"),
      parts.head_dropout("classifier_dropout"),
      linear(blueprint, "classifier.out_proj", {width, head.outputs}),
  });
}

Architecture roberta_variant(const std::string& model_type, const std::string& class_prefix, int words) {
  return {
      .model_type = model_type,
      .base_prefix = "roberta.",
      .defaults = fmt::format(R"({{
        "vocab_size": {}, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 2,
        "layer_norm_eps": 1e-12, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
        "classifier_dropout": null, "is_decoder": false, "position_embedding_type": "absolute"}})",
                              words),
      .classifier_class = class_prefix + "ForSequenceClassification",
      .masked_lm_class = class_prefix + "ForMaskedLM",
      .causal_lm_class = class_prefix + "ForCausalLM",
      .causal_switch = "is_decoder",
      .lora_targets = {"query", "value"},
      .traits = roberta_traits,
      .assemble = assemble_roberta,
  };
}

}  // namespace

std::vector<Architecture> roberta() {
  return {roberta_variant("roberta", "Roberta", 50265), roberta_variant("xlm-roberta", "XLMRoberta", 30522)};
}

}  // namespace shardrun::models
