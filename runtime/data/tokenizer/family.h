#pragma once

#include <string>

#include <nlohmann/json_fwd.hpp>

namespace shardrun::data {

/// Transformers' tokenizer classes. Each takes the vocabulary from the files, and brings rules of its own.
enum class Family {
  /// The files' own rules apply, whatever tokenizer_config.json says.
  kGeneric,
  /// No class is named.
  kUnnamed,
  /// A class whose rules we do not know, so that it needs a tokenizer.json.
  kOther,
  kBert,
  kGpt2,
  kRoberta,
  kQwen2,
  kLlama,
  kDebertaV2,
  kXlmRoberta,
  kT5,
};

/// The class that AutoTokenizer chooses, from the contents of tokenizer_config.json and config.json.
Family choose_family(const nlohmann::json& settings, const nlohmann::json& model_config);

/// False for a tokenizer.json of another kind than the class, whose rules would then make nonsense of it.
bool fits(Family family, const nlohmann::json& spec);

/// Puts the class's stages in `spec`, and the special tokens that it assumes in `settings`.
void apply_rules(Family family, nlohmann::json& settings, nlohmann::json& spec);

/// Words divided by spaces: A, B, or the setting that names a token, each with ":1" for the second type.
struct TemplateText {
  std::string single;
  std::string pair;
};
/// Empty where the post-processor of tokenizer.json stays.
TemplateText template_of(Family family, const nlohmann::json& settings, bool has_tokenizer_json);

}  // namespace shardrun::data
