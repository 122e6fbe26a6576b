#include "runtime/data/lists/generation.h"

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/spec.h"

namespace shardrun::data {
namespace {

std::int64_t id_of_added_token(const nlohmann::json& spec, const std::string& text) {
  for (const nlohmann::json& token : spec.at("added_tokens")) {
    if (token.at("content") == text) return token.at("id");
  }
  throw InputError("forced_bos_token is {:?}, which is none of the tokenizer's special tokens; correct it",
                   text);
}

}  // namespace

GenerationPlan plan_generation(const config::Seq2SeqConfig& config,
                               const std::filesystem::path& tokenizer_folder, bool ready_rows) try {
  GenerationPlan plan{
      .max_length = config.generation_max_length.value_or(
          config.val_max_target_length.value_or(config.max_target_length.value_or(kUsualTargetLength)))};
  nlohmann::json spec;
  try {
    spec = read_tokenizer_spec(tokenizer_folder, {.language = config.target_lang, .targets = true});
  } catch (const InputError&) {
    if (!ready_rows || !config.target_lang.empty() || !config.forced_bos_token.empty()) throw;
    return plan;
  }
  plan.detokenizer.emplace(spec);
  const Family family = spec.at("family");
  if (has_languages(family) && !config.target_lang.empty()) {
    // mBART's decoder starts from the last token of its target.
    if (family == Family::kMBart) plan.start_id = id_of_added_token(spec, config.target_lang);
    if (!language_comes_last(family, spec.at("settings")))
      plan.forced_first_id = id_of_added_token(spec, config.target_lang);
  }
  if (!config.forced_bos_token.empty())
    plan.forced_first_id = id_of_added_token(spec, config.forced_bos_token);
  return plan;
} catch (const nlohmann::json::exception& error) {
  throw InputError("the tokenizer in {} is damaged ({}); save it again", tokenizer_folder.string(),
                   error.what());
}

}  // namespace shardrun::data
