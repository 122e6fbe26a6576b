// GRUs and LSTMs. transformers has none, so the names and first values are those of a torch.nn.Module with
// the children `embedding` (for tokens), `rnn` and `head`.

#include <cmath>

#include <fmt/format.h>

#include "runtime/models/architecture.h"

namespace shardrun::models {
namespace {

std::int64_t input_width(const Settings& settings) {
  if (settings.has("input_size")) return settings.size("input_size");
  if (!settings.has("vocab_size")) {
    settings.reject("input_size", "give the size of a vector of features, or a vocab_size for tokens");
  }
  return settings.size("hidden_size");
}

Traits rnn_traits(const Settings& settings) {
  if (settings.has("proj_size") && settings.number("proj_size") != 0) {
    settings.reject("proj_size", "a projected LSTM is not supported, so remove it");
  }
  return {.hidden_size = settings.size("hidden_size"),
          .causal = !settings.flag("bidirectional"),
          .features = settings.has("vocab_size") ? 0 : input_width(settings)};
}

std::int64_t output_width(const Settings& settings) {
  return settings.size("hidden_size") * (settings.flag("bidirectional") ? 2 : 1);
}

BlockPtr recurrent_layers(const Settings& settings, Blueprint& blueprint, Cell cell) {
  RecurrentOptions options = {cell, input_width(settings), settings.size("hidden_size"),
                              settings.flag("bias")};
  const BlockPtr between = dropout(settings.probability("dropout"));
  std::vector<BlockPtr> layers;
  for (std::int64_t i = 0; i < settings.integer("num_layers", 1, 10'000); ++i) {
    const std::string suffix = "_l" + std::to_string(i);
    BlockPtr directions = recurrent(blueprint, "rnn", suffix, options);
    if (settings.flag("bidirectional")) {
      RecurrentOptions reverse = options;
      reverse.reversed = true;
      directions = side_by_side(directions, recurrent(blueprint, "rnn", suffix + "_reverse", reverse));
    }
    layers.push_back(i == 0 ? layer({directions}) : layer({between, directions}));
    options.in = output_width(settings);
  }
  return sequence(layers);
}

BlockPtr new_head(const Settings& settings, Blueprint& blueprint, std::int64_t outputs) {
  const std::int64_t in = output_width(settings);
  return linear(blueprint, "head",
                {.in = in, .out = outputs, .deviation = 1 / std::sqrt(in), .uniform = true});
}

BlockPtr rnn_token_head(const Settings& settings, Blueprint& blueprint, const Embedding& words) {
  if (!settings.flag("tie_word_embeddings")) return new_head(settings, blueprint, words.options.rows);
  if (words.options.width != output_width(settings)) {
    settings.reject(
        "tie_word_embeddings",
        fmt::format("that needs an input_size of {}, as wide as the output", output_width(settings)));
  }
  return vocabulary_projection(blueprint, "head", words, {.bias_name = "head.bias"});
}

template <Cell cell>
BlockPtr assemble_rnn(const Settings& settings, const Head& head, Blueprint& blueprint) {
  std::optional<Embedding> words;
  if (settings.has("vocab_size")) {
    words = add_embedding(blueprint, "embedding",
                          {settings.size("vocab_size"), input_width(settings), settings.padding_row()});
  }
  const BlockPtr body = sequence({words ? lookup(*words, LookupKey::kToken) : features(input_width(settings)),
                                  recurrent_layers(settings, blueprint, cell)});
  blueprint.begin_head();
  if (head.predicts_tokens())
    return sequence({body, select_labelled(), rnn_token_head(settings, blueprint, *words)});
  return sequence({body, select_final_states(settings.flag("bidirectional")),
                   new_head(settings, blueprint, head.outputs)});
}

template <Cell cell>
Architecture rnn_variant(const std::string& model_type, const std::string& class_prefix) {
  return {
      .model_type = model_type,
      .defaults = R"({
        "vocab_size": null, "input_size": null, "hidden_size": 256, "num_layers": 1, "bias": true,
        "bidirectional": false, "dropout": 0, "initializer_range": 1, "tie_word_embeddings": false})",
      .aliases = {{"num_hidden_layers", "num_layers"}, {"embedding_dim", "input_size"}},
      .classifier_class = class_prefix + "ForSequenceClassification",
      .masked_lm_class = class_prefix + "ForMaskedLM",
      .causal_lm_class = class_prefix + "ForCausalLM",
      .causal_switch = "bidirectional",
      .traits = rnn_traits,
      .assemble = assemble_rnn<cell>,
  };
}

}  // namespace

std::vector<Architecture> rnn() {
  return {rnn_variant<Cell::kGru>("gru", "Gru"), rnn_variant<Cell::kLstm>("lstm", "Lstm")};
}

}  // namespace shardrun::models
