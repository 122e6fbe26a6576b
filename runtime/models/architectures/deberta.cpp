// DeBERTa-v2. Version 3 is the same architecture with other weights.

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include "runtime/models/architectures/bert_parts.h"

namespace shardrun::models {
namespace {

constexpr std::int64_t kLargest = std::int64_t{1} << 24;

/// A size that 0 or less turns off.
std::int64_t optional_size(const Settings& settings, const std::string& key) {
  return std::max<std::int64_t>(settings.integer(key, -kLargest, kLargest), 0);
}

/// Whether a field that lists some of `known` has `word`.
bool lists(const Settings& settings, const std::string& key, const std::string& word,
           const std::vector<std::string>& known) {
  return std::ranges::count(settings.words(key, known), word) > 0;
}

Distances read_distances(const Settings& settings) {
  const std::int64_t stated = optional_size(settings, "max_relative_positions");
  const std::int64_t farthest = stated > 0 ? stated : settings.size("max_position_embeddings");
  const std::int64_t buckets = optional_size(settings, "position_buckets");
  if (buckets == 0) return {.span = farthest};
  if (buckets < 2 || buckets / 2 > farthest - 2) {
    settings.reject("position_buckets",
                    fmt::format("with relative positions up to {}, use -1 or a number from 2 to {}", farthest,
                                2 * farthest - 3));
  }
  return {.span = buckets, .farthest = farthest};
}

/// transformers has these fields, and fails with any other value.
void require(const Settings& settings, const std::string& key, std::int64_t value, const char* meaning) {
  if (settings.has(key) && settings.size(key) != value) {
    settings.reject(key, fmt::format("it must be {}, which is {}", meaning, value));
  }
}

Traits deberta_traits(const Settings& settings) {
  // Relative positions alone set no limit.
  const bool absolute = settings.flag("position_biased_input");
  return {.hidden_size = settings.size("hidden_size"),
          .max_positions = absolute ? settings.size("max_position_embeddings") : 0,
          .type_vocab_size = optional_size(settings, "type_vocab_size")};
}

class Deberta {
 public:
  Deberta(const Settings& settings, Blueprint& blueprint)
      : settings_(settings),
        blueprint_(blueprint),
        parts_(settings, blueprint, "deberta"),
        width_(settings.size("hidden_size")),
        relative_(settings.flag("relative_attention")),
        content_to_position_(lists(settings, "pos_att_type", "c2p", {"c2p", "p2c"})),
        position_to_content_(lists(settings, "pos_att_type", "p2c", {"c2p", "p2c"})),
        distances_(relative_ ? read_distances(settings) : Distances()) {}

  BlockPtr assemble(const Head& head) const {
    const std::int64_t word_width =
        settings_.has("embedding_size") ? settings_.size("embedding_size") : width_;
    const Embedding words =
        parts_.embedding("word", {settings_.size("vocab_size"), word_width, settings_.padding_row()});
    const BlockPtr body = sequence({embeddings(words), encoder(select_for(head))});
    blueprint_.begin_head();
    if (!head.predicts_tokens()) return sequence({body, classifier(head.outputs)});
    return sequence({body, settings_.flag("legacy") ? parts_.predictions(words) : token_head(words)});
  }

 private:
  BlockPtr embeddings(const Embedding& words) const {
    const Traits sizes = deberta_traits(settings_);
    const std::int64_t word_width = words.options.width;
    std::vector<BlockPtr> blocks = {lookup(words, LookupKey::kToken)};
    if (sizes.max_positions > 0) {
      blocks.push_back(
          lookup(parts_.embedding("position", {sizes.max_positions, word_width}), LookupKey::kPosition));
    }
    if (sizes.type_vocab_size > 0) {
      blocks.push_back(
          lookup(parts_.embedding("token_type", {sizes.type_vocab_size, word_width}), LookupKey::kTokenType));
    }
    if (word_width != width_) {
      blocks.push_back(linear(blueprint_, "deberta.embeddings.embed_proj",
                              {.in = word_width, .out = width_, .bias = false}));
    }
    blocks.insert(blocks.end(), {parts_.norm("deberta.embeddings"), zero_padding(), parts_.hidden_dropout()});
    return sequence(blocks);
  }

  BlockPtr encoder(const BlockPtr& selection) const {
    // transformers has these parameters even where no layer uses them.
    std::vector<BlockPtr> positions;
    if (relative_) {
      const Embedding rows =
          add_embedding(blueprint_, "deberta.encoder.rel_embeddings", {2 * distances_.span, width_});
      positions.push_back(relative_rows(rows, distances_));
    }
    if (lists(settings_, "norm_rel_ebd", "layer_norm", {"layer_norm"})) {
      positions.push_back(parts_.norm("deberta.encoder"));
    }
    std::vector<BlockPtr> layers;
    const std::int64_t count = settings_.integer("num_hidden_layers", 1, 10'000);
    for (std::int64_t i = 0; i < count; ++i) {
      const BlockPtr if_last = i == count - 1 ? selection : nullptr;
      if (i == 0 && optional_size(settings_, "conv_kernel_size") > 0) {
        layers.insert(
            layers.end(),
            {layer(beside_convolution(parts_.layer_around(self_attention(i), i, nullptr))), if_last});
      } else {
        layers.push_back(layer(parts_.layer_around(self_attention(i), i, if_last)));
      }
    }
    const bool used = relative_ && (content_to_position_ || position_to_content_);
    return used ? with_side(sequence(positions), layers) : sequence(layers);
  }

  BlockPtr self_attention(std::int64_t index) const {
    const std::int64_t heads = settings_.divisor("num_attention_heads", "hidden_size");
    const std::int64_t head_width = width_ / heads;
    require(settings_, "attention_head_size", head_width, "hidden_size over num_attention_heads");
    const std::string self = parts_.layer_name(index) + ".attention.self.";
    const auto of_positions = [&](bool wanted, const BlockPtr& of_content, const std::string& name) {
      if (!relative_ || !wanted) return BlockPtr();
      return settings_.flag("share_att_key") ? of_content : parts_.square(self + name);
    };
    DisentangledProjections projections = {.query = parts_.square(self + "query_proj")};
    projections.position_query = of_positions(position_to_content_, projections.query, "pos_query_proj");
    projections.key = parts_.square(self + "key_proj");
    projections.position_key = of_positions(content_to_position_, projections.key, "pos_key_proj");
    projections.value = parts_.square(self + "value_proj");
    const int terms = 1 + (content_to_position_ ? 1 : 0) + (position_to_content_ ? 1 : 0);
    return disentangled_attention(projections,
                                  {.heads = heads,
                                   .scale = 1 / std::sqrt(terms * head_width),
                                   .dropout = settings_.probability("attention_probs_dropout_prob"),
                                   .position_dropout = settings_.probability("hidden_dropout_prob"),
                                   .distances = distances_});
  }

  std::vector<BlockPtr> beside_convolution(const std::vector<BlockPtr>& first_layer) const {
    const std::int64_t kernel = settings_.size("conv_kernel_size");
    if (kernel % 2 == 0) settings_.reject("conv_kernel_size", "use an odd number, or 0 for no convolution");
    const ConvolutionOptions options = {width_, kernel, settings_.divisor("conv_groups", "hidden_size")};
    const BlockPtr convolved = sequence({
        convolution(blueprint_, "deberta.encoder.conv.conv", options),
        parts_.hidden_dropout(),
        activation(settings_, "conv_act"),
    });
    return {added(sequence(first_layer), convolved), parts_.norm("deberta.encoder.conv"), zero_padding()};
  }

  BlockPtr classifier(std::int64_t outputs) const {
    require(settings_, "pooler_hidden_size", width_, "hidden_size");
    return sequence({
        dropout(settings_.probability("pooler_dropout")),
        parts_.square("pooler.dense"),
        activation(settings_, "pooler_hidden_act"),
        parts_.head_dropout("cls_dropout"),
        linear(blueprint_, "classifier", {width_, outputs}),
    });
  }

  /// It always projects with the word embedding.
  BlockPtr token_head(const Embedding& words) const {
    require(settings_, "embedding_size", width_, "hidden_size unless legacy is true");
    const std::string name = "lm_predictions.lm_head";
    return sequence({
        parts_.square(name + ".dense"),
        activation(settings_, "hidden_act"),
        parts_.norm(name),
        vocabulary_projection(blueprint_, name, words, {.bias_name = name + ".bias", .is_layer = false}),
    });
  }

  const Settings& settings_;
  Blueprint& blueprint_;
  BertParts parts_;
  std::int64_t width_;
  bool relative_;
  bool content_to_position_;
  bool position_to_content_;
  Distances distances_;
};

}  // namespace

std::vector<Architecture> deberta() {
  return {{
      .model_type = "deberta-v2",
      .base_prefix = "deberta.",
      .defaults = R"({
        "vocab_size": 128100, "hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24,
        "intermediate_size": 6144, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 0,
        "layer_norm_eps": 1e-7, "pad_token_id": 0, "relative_attention": false, "max_relative_positions": -1,
        "position_buckets": -1, "position_biased_input": true, "pos_att_type": null, "share_att_key": false,
        "norm_rel_ebd": "none", "embedding_size": null, "attention_head_size": null, "conv_kernel_size": 0,
        "conv_groups": 1, "conv_act": "tanh", "pooler_dropout": 0, "pooler_hidden_act": "gelu",
        "pooler_hidden_size": null, "cls_dropout": null, "legacy": true})",
      .classifier_class = "DebertaV2ForSequenceClassification",
      .masked_lm_class = "DebertaV2ForMaskedLM",
      .lora_targets = {"query_proj", "value_proj"},
      .traits = deberta_traits,
      .assemble = [](const Settings& settings, const Head& head,
                     Blueprint& blueprint) { return Deberta(settings, blueprint).assemble(head); },
  }};
}

}  // namespace shardrun::models
