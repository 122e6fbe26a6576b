#include "runtime/data/tokenizer/files.h"

#include <algorithm>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/spec.h"
#include "runtime/data/tokenizer/vocabulary_files.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kWholeFile = "tokenizer.json";
constexpr const char* kSettingsFile = "tokenizer_config.json";
constexpr const char* kTokenMapFile = "special_tokens_map.json";
constexpr const char* kTokenListKey = "added_tokens_decoder";

std::map<std::string, std::string> read_tokenizer_files(const fs::path& folder) {
  std::vector<std::string> names = tokenizer_file_names();
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder / kChatTemplateFolder, ignored)) {
    if (is_chat_template(file)) names.push_back(kChatTemplateFolder / file.filename());
  }
  std::map<std::string, std::string> files;
  for (const std::string& name : names) {
    if (fs::is_regular_file(folder / name, ignored)) files[name] = read_file(folder / name);
  }
  return files;
}

Json with_all_options(Json token) {
  const bool special = token.value("special", false);
  for (const char* option : {"special", "single_word", "lstrip", "rstrip"}) token.emplace(option, false);
  token.emplace("normalized", !special);
  token.erase("__type");
  return token;
}

/// A token, or a list or a map of tokens, without their options.
Json as_text(Json tokens) {
  if (tokens.contains("content")) return tokens["content"];
  if (tokens.is_structured()) {
    for (Json& token : tokens) token = as_text(token);
  }
  return tokens;
}

/// The parts of a spec that decide the ids of plain text, and that a byte-level class replaces.
Json splitting_of(const Json& spec) {
  Json parts = Json{{"normalizer", spec.value("normalizer", Json())},
                    {"pre_tokenizer", spec.value("pre_tokenizer", Json())},
                    {"ignore_merges", spec.at("model").value("ignore_merges", false)}}
                   .flatten();
  std::erase_if(parts.get_ref<Json::object_t&>(),
                [](const auto& entry) { return entry.first.ends_with("/trim_offsets"); });
  return parts;
}

/// Naming a token as the pad token makes the tokenizer look for its spelling in every text. That does no
/// harm to markup, or to a token with the stand-in for a space.
bool is_rarely_spelled_out(const std::string& token) {
  const bool bracketed =
      (token.starts_with('<') && token.ends_with('>')) || (token.starts_with('[') && token.ends_with(']'));
  return token.size() > 4 && (bracketed || token.starts_with("Ġ") || token.starts_with("▁"));
}

class Exporter {
 public:
  Exporter(const fs::path& folder, const TokenizerUse& use)
      : folder_(folder),
        use_(use),
        spec_(read_tokenizer_spec(folder, {.language = use.language, .words = use.words})),
        trained_(spec_.at("settings")),
        family_(spec_.at("family").get<Family>()),
        settings_(read_object(folder / kSettingsFile)),
        token_map_(read_object(folder / kTokenMapFile)) {
    for (const Json& token : spec_.at("added_tokens")) added_[token.at("id")] = with_all_options(token);
  }

  ExportedTokenizer::Ids apply_to(std::map<std::string, std::string>& files) {
    const Json given_settings = settings_;
    const Json given_map = token_map_;
    // They stand for code, files and rules that training did not use.
    for (const char* key : {"auto_map", "fast_tokenizer_files", "fix_mistral_regex"}) settings_.erase(key);
    if (!use_.chat_template.empty()) settings_.erase("chat_template");
    if (!use_.eos_token.empty()) replace_eos();
    const std::optional<Json> whole = choose_class();
    choose_inputs();
    if (use_.words && trained_.value("add_prefix_space", false)) settings_["add_prefix_space"] = true;
    if (has_languages(family_) && !use_.target_language.empty())
      settings_.update({{"src_lang", trained_.at("src_lang")}, {"tgt_lang", use_.target_language}});
    if (use_.pad_on_the_right && trained_.value("padding_side", "") == "left")
      settings_["padding_side"] = "right";
    const ExportedTokenizer::Ids ids{id_of("bos_token"), id_of("eos_token"), choose_pad()};
    if (settings_.contains(kTokenListKey) || needs_token_list()) list_all_added_tokens();

    if (whole) files[kWholeFile] = whole->dump();
    if (settings_ != given_settings) files[kSettingsFile] = settings_.dump(2) + "\n";
    if (token_map_ != given_map) files[kTokenMapFile] = token_map_.dump(2) + "\n";
    return ids;
  }

 private:
  bool in_model(std::int64_t id) const { return use_.vocab_size <= 0 || id < use_.vocab_size; }

  std::optional<std::int64_t> id_of(const char* key) const {
    for (const auto& [id, token] : added_) {
      if (token.at("content") == trained_.value(key, Json()) && in_model(id)) return id;
    }
    return std::nullopt;
  }

  void set_token(const char* key, const Json& text) {
    settings_[key] = trained_[key] = text;
    token_map_.erase(key);
  }

  void replace_eos() {
    if (trained_.value("eos_token", Json()) != use_.eos_token) set_token("eos_token", use_.eos_token);
  }

  bool has_qwen2s_rules() const {
    Json spec = spec_;
    Json settings = trained_;
    if (!fits(Family::kQwen2, settings, spec)) return false;
    apply_rules(Family::kQwen2, settings, spec);
    return splitting_of(spec) == splitting_of(spec_);
  }

  /// Makes AutoTokenizer choose a class with the rules of training. Returns a new tokenizer.json, if that
  /// takes one.
  std::optional<Json> choose_class() {
    const Json config = Json::parse(use_.config_json);
    const bool known = family_ != Family::kOther && family_ != Family::kUnnamed;
    const Family served = choose_family(settings_, config);
    if (served == family_ && (known || use_.ready_rows)) return std::nullopt;
    const std::optional<Family> forced = forced_family(config);
    if (forced == Family::kQwen2) {
      if (has_qwen2s_rules()) return std::nullopt;
      // Only an auto_map makes it heed the named class. Without trust_remote_code it is not looked into.
      settings_["auto_map"] = {{"AutoTokenizer", Json::array({"tokenization.Unused", nullptr})}};
    }
    const bool own_class = known && forced != Family::kGeneric;
    settings_["tokenizer_class"] = class_name(own_class ? family_ : Family::kGeneric);
    if (own_class) return std::nullopt;

    // The generic class assumes nothing.
    for (const char* key : kSpecialTokenKeys) {
      if (trained_.contains(key) && !settings_.contains(key)) settings_[key] = trained_[key];
    }
    const std::vector<std::string> inputs = trained_.at("model_input_names");
    if (std::ranges::count(inputs, "token_type_ids") > 0) settings_["model_input_names"] = inputs;
    return as_trained();
  }

  /// Unset if tokenizer.json has the stages of training already.
  std::optional<Json> as_trained() const {
    Json whole = read_object(folder_ / kWholeFile);
    bool changed = false;
    for (const char* part : {"normalizer", "pre_tokenizer", "model", "post_processor"}) {
      const Json stage = spec_.value(part, Json());
      changed |= std::exchange(whole[part], stage) != stage;
    }
    if (!changed) return std::nullopt;
    whole.emplace("decoder", decoder_of(family_));
    whole["added_tokens"] = Json::array();
    for (const auto& [id, token] : added_) whole["added_tokens"].push_back(token);
    return whole;
  }

  /// Training always masks the padding.
  void choose_inputs() {
    std::vector<std::string> inputs = trained_.at("model_input_names");
    if (use_.drop_token_types) std::erase(inputs, "token_type_ids");
    if (std::ranges::count(inputs, "attention_mask") == 0) inputs.emplace_back("attention_mask");
    if (Json(inputs) != trained_.at("model_input_names")) settings_["model_input_names"] = inputs;
  }

  /// Whether transformers would have to work out an added token, or its id, from the settings.
  bool needs_token_list() const {
    std::set<Json> stated;
    if (fs::exists(folder_ / kWholeFile)) {
      for (const Json& token : read_object(folder_ / kWholeFile).value("added_tokens", Json::array()))
        stated.insert(token.at("content"));
    } else {
      for (const char* key : kSpecialTokenKeys) {
        const std::optional<std::int64_t> id = id_of(key);
        if (id && std::cmp_less(*id, spec_.at("model").at("vocab").size())) stated.insert(trained_.at(key));
      }
    }
    const char* list = "additional_special_tokens";
    const bool overruled = settings_.contains(list) && token_map_.contains(list) &&
                           as_text(settings_.at(list)) != as_text(token_map_.at(list));
    return overruled || std::ranges::any_of(added_, [&](const auto& entry) {
             return !stated.contains(entry.second.at("content"));
           });
  }

  /// Where the settings have a list, transformers reads no other file's, nor special_tokens_map.json.
  void list_all_added_tokens() {
    if (!settings_.contains(kTokenListKey)) {
      for (const auto& item : token_map_.items())
        settings_[item.key()] = as_text(trained_.value(item.key(), Json()));
    }
    Json given = std::exchange(settings_[kTokenListKey], Json::object());
    for (auto [id, token] : added_) {
      token.erase("id");
      const std::string key = std::to_string(id);
      settings_[kTokenListKey][key] = as_text(given[key]) == token.at("content") ? given[key] : token;
    }
  }

  /// The tokens that could pad without changing how text is encoded.
  std::map<std::int64_t, std::string> possible_pads() const {
    std::map<std::int64_t, std::string> tokens;
    const Json& vocabulary = spec_.at("model").at("vocab");
    std::int64_t index = 0;
    for (const auto& [key, entry] : vocabulary.items()) {
      const std::string text = vocabulary.is_array() ? entry.at(0).get<std::string>() : key;
      if (is_rarely_spelled_out(text))
        tokens[vocabulary.is_array() ? index : entry.get<std::int64_t>()] = text;
      ++index;
    }
    for (const auto& [id, token] : added_) tokens[id] = token.at("content");
    return tokens;
  }

  std::optional<std::int64_t> choose_pad() {
    const std::optional<std::int64_t> own = id_of("pad_token");
    const auto may_pad = [&](std::int64_t id) { return !use_.may_pad || use_.may_pad(id); };
    if (own ? may_pad(*own) : !use_.may_pad && !trained_.contains("pad_token")) return own;
    const std::map<std::int64_t, std::string> tokens = possible_pads();
    std::vector candidates{use_.usual_pad, id_of("eos_token"), id_of("unk_token")};
    for (const auto& [id, token] : added_) candidates.emplace_back(id);
    // The last are the rarest.
    for (auto token = tokens.rbegin(); token != tokens.rend(); ++token) candidates.emplace_back(token->first);
    for (const std::optional<std::int64_t>& id : candidates) {
      if (!id || !tokens.contains(*id) || !in_model(*id) || !may_pad(*id)) continue;
      set_token("pad_token", tokens.at(*id));
      return id;
    }
    // Then a batch is refused, which is better than wrong logits.
    set_token("pad_token", nullptr);
    return std::nullopt;
  }

  const fs::path& folder_;
  const TokenizerUse& use_;
  Json spec_;
  /// The settings as training completed them.
  Json trained_;
  Family family_;
  Json settings_;
  Json token_map_;
  std::map<std::int64_t, Json> added_;
};

}  // namespace

std::vector<std::string> tokenizer_file_names() {
  std::vector<std::string> names(kTokenizerFiles.begin(), kTokenizerFiles.end());
  names.insert(names.end(), kVocabularyFiles.begin(), kVocabularyFiles.end());
  names.emplace_back("chat_template.json");
  return names;
}

bool has_vocabulary(const fs::path& folder) {
  const auto has = [&](std::string_view name) { return fs::exists(folder / name); };
  return has(kWholeFile) || std::ranges::any_of(kVocabularyFiles, [&](std::string_view name) {
           return name == "vocab.json" || name == "merges.txt" ? has("vocab.json") && has("merges.txt")
                                                               : has(name);
         });
}

bool is_chat_template(const fs::path& name) { return name.extension() == ".jinja"; }

ExportedTokenizer export_tokenizer(const fs::path& folder, const TokenizerUse& use) {
  ExportedTokenizer exported{.files = read_tokenizer_files(folder)};
  if (!use.chat_template.empty()) {
    std::erase_if(exported.files, [](const auto& file) {
      return is_chat_template(file.first) || file.first == "chat_template.json";
    });
    exported.files[kChatTemplateFile] = use.chat_template;
  }
  try {
    exported.ids = Exporter(folder, use).apply_to(exported.files);
  } catch (const InputError&) {
    return exported;
  } catch (const Json::exception&) {
    return exported;
  }
  return exported;
}

}  // namespace shardrun::data
