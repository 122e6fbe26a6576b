#pragma once

#include <optional>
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
  kDistilBert,
  kGpt2,
  kRoberta,
  kQwen2,
  kLlama,
  kDebertaV2,
  kXlmRoberta,
  kT5,
  kGemma,
  kMBart,
  kMBart50,
  kNllb,
  kMarian,
};

/// Whether the class marks each text with a token for its language, which the setting "src_lang" names.
inline bool has_languages(Family family) {
  return family == Family::kMBart || family == Family::kMBart50 || family == Family::kNllb;
}

/// The class that AutoTokenizer chooses, from the contents of tokenizer_config.json and config.json.
Family choose_family(const nlohmann::json& settings, const nlohmann::json& model_config);
/// Empty if neither file names one.
std::string named_class(const nlohmann::json& settings, const nlohmann::json& model_config);
/// The class that a model of this type gets, whichever the files name.
std::optional<Family> forced_family(const nlohmann::json& model_config);
/// The class's name in transformers. A family without rules of its own gets the name of kGeneric.
std::string class_name(Family family);

/// False for a tokenizer.json of another kind than the class, whose rules would then make nonsense of it.
bool fits(Family family, const nlohmann::json& settings, const nlohmann::json& spec);

/// Puts the class's stages in `spec`, and the special tokens and inputs that it assumes in `settings`.
void apply_rules(Family family, nlohmann::json& settings, nlohmann::json& spec);

/// What turns the class's tokens back into text, for a tokenizer.json that is made from older files.
nlohmann::json decoder_of(Family family);

/// Whether the language's token ends a text, and does not start it.
bool language_comes_last(Family family, const nlohmann::json& settings);

/// A template is words divided by spaces. Each is A or B for a text, or the setting that names a special
/// token, and ends in ":1" if it has the second token type.
struct TemplateText {
  std::string single;
  std::string pair;
};
/// Empty where the post-processor of tokenizer.json stays.
TemplateText template_of(Family family, const nlohmann::json& settings, bool has_tokenizer_json);

}  // namespace shardrun::data
