#include <cmath>

#include "runtime/models/architecture.h"

namespace shardrun::models {
namespace {

Traits gpt2_traits(const Settings& settings) {
  return {.hidden_size = settings.size("n_embd"),
          .max_positions = settings.size("n_positions"),
          .causal = true,
          .types_are_words = true};
}

BlockPtr norm(const Settings& settings, Blueprint& blueprint, const std::string& name) {
  return layer_norm(blueprint, name, settings.size("n_embd"), settings.number("layer_norm_epsilon"));
}

AttentionOptions attention_options(const Settings& settings, std::int64_t index) {
  AttentionOptions options = {.heads = settings.divisor("n_head", "n_embd"),
                              .dropout = settings.probability("attn_pdrop"),
                              .causal = true};
  const std::int64_t head_width = settings.size("n_embd") / options.heads;
  if (settings.flag("scale_attn_weights")) options.scale /= std::sqrt(head_width);
  if (settings.flag("scale_attn_by_inverse_layer_idx")) options.scale /= static_cast<double>(index + 1);
  return options;
}

BlockPtr decoder_layer(const Settings& settings, Blueprint& blueprint, std::int64_t index) {
  const std::string name = "transformer.h." + std::to_string(index);
  const std::int64_t width = settings.size("n_embd");
  const std::int64_t inner = settings.has("n_inner") ? settings.size("n_inner") : 4 * width;
  const double deviation = settings.number("initializer_range");
  const auto expand = [&](const std::string& part, std::int64_t out) {
    return linear(blueprint, name + part,
                  {.in = width, .out = out, .transposed = true, .deviation = deviation});
  };
  // What adds to the residual stream starts smaller, so that the stream does not grow with the depth.
  const auto rejoin = [&](const std::string& part, std::int64_t in) {
    const double smaller = deviation / std::sqrt(2 * settings.layer_count("n_layer"));
    return linear(blueprint, name + part, {.in = in, .out = width, .transposed = true, .deviation = smaller});
  };
  return layer({
      residual({
          norm(settings, blueprint, name + ".ln_1"),
          attention({expand(".attn.c_attn", 3 * width)}, attention_options(settings, index)),
          rejoin(".attn.c_proj", width),
          dropout(settings.probability("resid_pdrop")),
      }),
      residual({
          norm(settings, blueprint, name + ".ln_2"),
          expand(".mlp.c_fc", inner),
          activation(settings, "activation_function"),
          rejoin(".mlp.c_proj", inner),
          dropout(settings.probability("resid_pdrop")),
      }),
  });
}

BlockPtr assemble_gpt2(const Settings& settings, const Head& head, Blueprint& blueprint) {
  const std::int64_t width = settings.size("n_embd");
  const Embedding words = add_embedding(blueprint, "transformer.wte", {settings.size("vocab_size"), width});
  std::vector<BlockPtr> blocks = {
      lookup(words, LookupKey::kToken),
      lookup(add_embedding(blueprint, "transformer.wpe", {settings.size("n_positions"), width}),
             LookupKey::kPosition),
      dropout(settings.probability("embd_pdrop")),
  };
  for (std::int64_t i = 0; i < settings.layer_count("n_layer"); ++i) {
    blocks.push_back(decoder_layer(settings, blueprint, i));
  }
  blocks.push_back(head.predicts_tokens() ? select_labelled() : select_last(settings.pad_token()));
  blocks.push_back(norm(settings, blueprint, "transformer.ln_f"));
  blueprint.begin_head();
  blocks.push_back(
      head.predicts_tokens()
          ? vocabulary_projection(blueprint, "lm_head", words, {.tied = settings.flag("tie_word_embeddings")})
          : linear(blueprint, "score", {.in = width, .out = head.outputs, .bias = false}));
  return sequence(blocks);
}

}  // namespace

std::vector<Architecture> gpt2() {
  return {{
      .model_type = "gpt2",
      .base_prefix = "transformer.",
      .defaults = R"({
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": null,
        "activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
        "reorder_and_upcast_attn": false, "bos_token_id": 50256, "eos_token_id": 50256,
        "summary_type": "cls_index", "summary_use_proj": true, "summary_activation": null,
        "summary_proj_to_labels": true, "summary_first_dropout": 0.1})",
      .aliases = {{"hidden_size", "n_embd"},
                  {"max_position_embeddings", "n_positions"},
                  {"num_attention_heads", "n_head"},
                  {"num_hidden_layers", "n_layer"}},
      .classifier_class = "GPT2ForSequenceClassification",
      .causal_lm_class = "GPT2LMHeadModel",
      .lora_targets = {"c_attn"},
      .traits = gpt2_traits,
      .assemble = assemble_gpt2,
  }};
}

}  // namespace shardrun::models
