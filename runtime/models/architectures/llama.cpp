// Llama and its relatives. Mistral and Qwen2 differ from it in their biases and in how far back a layer
// looks, and Qwen3 also normalises its queries and keys.

#include <cmath>

#include <fmt/format.h>

#include "runtime/models/architecture.h"

namespace shardrun::models {
namespace {

struct Variation {
  /// Of the queries, keys and values.
  bool input_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  /// For each layer, as AttentionOptions::window. Empty where none has one.
  std::vector<std::int64_t> windows;
  /// Whether each head of the queries and keys goes through a norm before it is rotated.
  bool head_norms = false;
};

/// `window` for the layers that layer_types marks, or without that field for those from `first` on.
std::vector<std::int64_t> windows(const Settings& settings, std::int64_t window, std::int64_t first) {
  std::vector<std::int64_t> result(settings.layer_count("num_hidden_layers"));
  const std::vector<std::string> types =
      settings.words("layer_types", {"full_attention", "sliding_attention"});
  if (settings.has("layer_types") && types.size() < result.size()) {
    settings.reject("layer_types", fmt::format("give one for each of the {} layers", result.size()));
  }
  for (std::int64_t i = 0; i < std::ssize(result); ++i) {
    const bool slides = types.empty() ? i >= first : types[i] == "sliding_attention";
    if (slides && !types.empty() && window == 0) {
      settings.reject("layer_types", "sliding_attention needs a sliding_window that is in use");
    }
    result[i] = slides ? window : 0;
  }
  return result;
}

Variation of_llama(const Settings& settings) {
  return {settings.flag("attention_bias"), settings.flag("attention_bias"), settings.flag("mlp_bias")};
}

Variation of_mistral(const Settings& settings) {
  return {.windows =
              windows(settings, settings.has("sliding_window") ? settings.size("sliding_window") : 0, 0)};
}

Variation of_qwen2(const Settings& settings) {
  const bool slides = settings.flag("use_sliding_window") && settings.has("sliding_window");
  return {.input_bias = true,
          .windows = windows(settings, slides ? settings.size("sliding_window") : 0,
                             settings.layer_count("max_window_layers"))};
}

Variation of_qwen3(const Settings& settings) {
  Variation variation = of_qwen2(settings);
  variation.input_bias = variation.output_bias = settings.flag("attention_bias");
  variation.head_norms = true;
  return variation;
}

std::int64_t head_width(const Settings& settings) {
  const bool stated = settings.has("head_dim");
  const std::int64_t width =
      stated ? settings.size("head_dim")
             : settings.size("hidden_size") / settings.divisor("num_attention_heads", "hidden_size");
  if (width % 2 != 0) {
    settings.reject(stated ? "head_dim" : "num_attention_heads",
                    fmt::format("rotary embeddings need heads of an even width, not {}", width));
  }
  return width;
}

Traits llama_traits(const Settings& settings) {
  return {.hidden_size = settings.size("hidden_size"),
          .max_positions = read_rotation(settings, head_width(settings)).max_positions,
          .causal = true};
}

class Llama {
 public:
  Llama(const Settings& settings, Blueprint& blueprint, Variation (*vary)(const Settings&))
      : settings_(settings),
        blueprint_(blueprint),
        variation_(vary(settings)),
        width_(settings.size("hidden_size")),
        head_width_(head_width(settings)) {}

  BlockPtr assemble(const Head& head) const {
    const Embedding words = add_embedding(blueprint_, "model.embed_tokens",
                                          {settings_.size("vocab_size"), width_, settings_.padding_row()});
    std::vector<BlockPtr> layers;
    const std::int64_t count = settings_.layer_count("num_hidden_layers");
    const BlockPtr labelled = head.predicts_tokens() ? select_labelled() : nullptr;
    layers.reserve(count);
    for (std::int64_t i = 0; i < count; ++i)
      layers.push_back(decoder_layer(i, i == count - 1 ? labelled : nullptr));
    if (count == 0) layers.push_back(labelled);
    const BlockPtr body = sequence({
        lookup(words, LookupKey::kToken),
        with_side(rotary_angles(read_rotation(settings_, head_width_)), layers),
        labelled ? nullptr : select_last(settings_.pad_token()),
        norm("model.norm"),
    });
    blueprint_.begin_head();
    return sequence({body, head.predicts_tokens()
                               ? vocabulary_projection(blueprint_, "lm_head", words,
                                                       {.tied = settings_.flag("tie_word_embeddings")})
                               : linear(blueprint_, "score", {width_, head.outputs, /*bias=*/false})});
  }

 private:
  BlockPtr norm(const std::string& name) const {
    return rms_norm(blueprint_, name, width_, settings_.number("rms_norm_eps"));
  }

  /// Unless it is null, `selection` drops tokens as soon as attention has used them.
  BlockPtr decoder_layer(std::int64_t index, const BlockPtr& selection) const {
    const std::string name = "model.layers." + std::to_string(index);
    const std::int64_t inner = settings_.size("intermediate_size");
    const bool bias = variation_.mlp_bias;
    return layer({
        residual({norm(name + ".input_layernorm"), self_attention(name + ".self_attn", index, selection)},
                 selection),
        residual({
            norm(name + ".post_attention_layernorm"),
            gated({.gate = linear(blueprint_, name + ".mlp.gate_proj", {width_, inner, bias}),
                   .activation = activation(settings_, "hidden_act"),
                   .value = linear(blueprint_, name + ".mlp.up_proj", {width_, inner, bias})}),
            linear(blueprint_, name + ".mlp.down_proj", {inner, width_, bias}),
        }),
    });
  }

  BlockPtr self_attention(const std::string& name, std::int64_t index, const BlockPtr& selection) const {
    const std::int64_t heads = settings_.size("num_attention_heads");
    const std::int64_t key_heads = settings_.has("num_key_value_heads")
                                       ? settings_.divisor("num_key_value_heads", "num_attention_heads")
                                       : heads;
    const auto project = [&](const std::string& part, std::int64_t count) {
      return linear(blueprint_, name + part, {width_, count * head_width_, variation_.input_bias});
    };
    const auto head_norm = [&](const std::string& part) -> BlockPtr {
      if (!variation_.head_norms) return nullptr;
      return per_head(rms_norm(blueprint_, name + part, head_width_, settings_.number("rms_norm_eps")),
                      head_width_);
    };
    return sequence({
        attention(
            {sequence({project(".q_proj", heads), head_norm(".q_norm"), rotary()}),
             sequence({project(".k_proj", key_heads), head_norm(".k_norm"), rotary()}),
             project(".v_proj", key_heads)},
            {.heads = heads,
             .scale = 1 / std::sqrt(head_width_),
             .dropout = settings_.has("attention_dropout") ? settings_.probability("attention_dropout") : 0,
             .causal = true,
             .window = variation_.windows.empty() ? 0 : variation_.windows[index]}),
        selection,
        linear(blueprint_, name + ".o_proj", {heads * head_width_, width_, variation_.output_bias}),
    });
  }

  const Settings& settings_;
  Blueprint& blueprint_;
  Variation variation_;
  std::int64_t width_;
  std::int64_t head_width_;
};

template <Variation (*vary)(const Settings&)>
Architecture llama_variant(const std::string& model_type, const std::string& class_prefix,
                           const std::string& defaults) {
  return {
      .model_type = model_type,
      .base_prefix = "model.",
      .defaults = R"({
        "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_dropout": 0, "tie_word_embeddings": false,
        "rope_theta": 10000, "rope_scaling": null, "rope_parameters": null, )" +
                  defaults + "}",
      .classifier_class = class_prefix + "ForSequenceClassification",
      .causal_lm_class = class_prefix + "ForCausalLM",
      .lora_targets = {"q_proj", "v_proj"},
      .traits = llama_traits,
      .assemble = [](const Settings& settings, const Head& head,
                     Blueprint& blueprint) { return Llama(settings, blueprint, vary).assemble(head); },
  };
}

}  // namespace

std::vector<Architecture> llama() {
  return {
      llama_variant<of_llama>("llama", "Llama", R"(
        "vocab_size": 32000, "intermediate_size": 11008, "num_key_value_heads": null,
        "max_position_embeddings": 2048, "bos_token_id": 1, "eos_token_id": 2, "attention_bias": false,
        "mlp_bias": false, "head_dim": null)"),
      llama_variant<of_mistral>("mistral", "Mistral", R"(
        "vocab_size": 32000, "intermediate_size": 14336, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 4096,
        "head_dim": null)"),
      llama_variant<of_qwen2>("qwen2", "Qwen2", R"(
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": null,
        "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null)"),
      llama_variant<of_qwen3>("qwen3", "Qwen3", R"(
        "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
        "max_position_embeddings": 32768, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null, "attention_bias": false)"),
  };
}

}  // namespace shardrun::models
