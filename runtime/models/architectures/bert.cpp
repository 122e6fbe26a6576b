#include "runtime/models/architectures/bert_parts.h"

namespace shardrun::models {
namespace {

BlockPtr assemble_bert(const Settings& settings, const Head& head, Blueprint& blueprint) {
  const BertParts parts(settings, blueprint, "bert");
  const std::int64_t width = settings.size("hidden_size");
  const Embedding words =
      parts.embedding("word", {settings.size("vocab_size"), width, settings.padding_row()});
  const BlockPtr encoder = parts.encoder(words, head);
  blueprint.begin_head();
  if (head.predicts_tokens()) return sequence({encoder, parts.predictions(words)});
  return sequence({
      encoder,
      parts.square("bert.pooler.dense"),
      activation("tanh"),
      parts.head_dropout("classifier_dropout"),
      linear(blueprint, "classifier", {width, head.outputs}),
  });
}

}  // namespace

std::vector<Architecture> bert() {
  return {{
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
      .lora_targets = {"query", "value"},
      .traits = BertParts::traits,
      .assemble = assemble_bert,
  }};
}

}  // namespace shardrun::models
