#include "runtime/data/tokenizer/spec.h"

#include <array>
#include <map>
#include <sstream>

#include <nlohmann/json.hpp>

#include "runtime/data/token.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/vocabulary_files.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::array kSpecialTokenKeys{"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

/// A token is saved as its text, or as an object with options.
Json as_token(const Json& token) { return token.is_string() ? Json{{"content", token}} : token; }

Json read_settings(const fs::path& folder) {
  Json settings = read_object(folder / "tokenizer_config.json");
  if (!settings.contains("added_tokens_decoder"))
    settings.update(read_object(folder / "special_tokens_map.json"));
  return settings;
}

/// Gathers the added tokens that several files state, each in its own way.
class TokenList {
 public:
  explicit TokenList(const Json& vocabulary) : vocabulary_(vocabulary), next_id_(vocabulary.size()) {}

  /// Replaces an earlier token of the same text.
  void add(Json token, std::int64_t id) {
    token["id"] = id;
    if (id >= next_id_ && id < Token::kIdLimit) next_id_ = id + 1;
    const std::string content = token.at("content");
    tokens_[content] = std::move(token);
  }

  void add_special(const Json& token) {
    const std::string content = token.at("content");
    if (!tokens_.contains(content)) add(token, id_for(content));
    tokens_[content]["special"] = true;
  }

  bool contains(const std::string& content) const { return tokens_.contains(content); }
  Json id_of(const Json& content) const { return tokens_.at(content).at("id"); }

  Json list() const {
    Json tokens = Json::array();
    for (const auto& entry : tokens_) tokens.push_back(entry.second);
    return tokens;
  }

 private:
  /// Its id in the vocabulary, or else a new one.
  std::int64_t id_for(const std::string& content) const {
    if (vocabulary_.is_object()) return vocabulary_.value(content, next_id_);
    for (std::int64_t id = std::ssize(vocabulary_) - 1; id >= 0; --id) {
      if (vocabulary_.at(id).at(0).get_ref<const std::string&>() == content) return id;
    }
    return next_id_;
  }

  const Json& vocabulary_;
  std::int64_t next_id_;
  std::map<std::string, Json> tokens_;
};

/// Also reduces each special token in `settings` to its text.
TokenList gather_added_tokens(const fs::path& folder, const Json& spec, Json& settings) {
  TokenList tokens(spec.at("model").at("vocab"));
  const Json legacy = read_object(folder / "added_tokens.json");
  for (const auto& [content, id] : legacy.items()) tokens.add(as_token(content), id);
  for (const Json& token : spec.value("added_tokens", Json::array())) tokens.add(token, token.at("id"));
  for (const auto& [id, token] : settings["added_tokens_decoder"].items()) tokens.add(token, Json::parse(id));
  for (const char* key : kSpecialTokenKeys) {
    if (!settings.contains(key)) continue;
    const Json token = as_token(settings[key]);
    tokens.add_special(token);
    settings[key] = token.at("content");
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : settings[key]) tokens.add_special(as_token(token));
  }
  for (const auto& [key, usual] : {std::pair("mask_token", "[MASK]"), std::pair("mask_token", "<mask>"),
                                   std::pair("eos_token", "<|endoftext|>"), std::pair("eos_token", "</s>")}) {
    if (tokens.contains(usual)) settings.emplace(key, usual);
  }
  return tokens;
}

Json post_processor_for(const TemplateText& text, const Json& settings, const TokenList& tokens) {
  Json processor{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  for (const auto& [key, items] : {std::pair("single", text.single), std::pair("pair", text.pair)}) {
    std::istringstream words(items);
    for (std::string word; words >> word;) {
      const std::string name = word.substr(0, word.find(':'));
      const bool is_text = name == "A" || name == "B";
      if (!is_text) processor["special_tokens"][name]["ids"] = Json::array({tokens.id_of(settings.at(name))});
      processor[key].push_back({{is_text ? "Sequence" : "SpecialToken",
                                 {{"id", name}, {"type_id", word.ends_with(":1") ? 1 : 0}}}});
    }
  }
  return processor;
}

}  // namespace

Json read_tokenizer_spec(const fs::path& folder) {
  Json settings = read_settings(folder);
  const bool complete = fs::exists(folder / "tokenizer.json");
  Family family = choose_family(settings, read_object(folder / "config.json"));
  Json spec =
      complete ? read_object(folder / "tokenizer.json") : spec_from_vocabulary(folder, family, settings);
  if (complete && !fits(family, spec)) family = Family::kOther;
  apply_rules(family, settings, spec);
  if (spec["truncation"].is_object() && spec["truncation"]["direction"] == "Left") {
    settings.emplace("truncation_side", "left");
  }
  std::erase_if(settings.get_ref<Json::object_t&>(),
                [](const auto& entry) { return entry.second.is_null(); });
  const TokenList tokens = gather_added_tokens(folder, spec, settings);
  if (const TemplateText text = template_of(family, settings, complete); !text.single.empty()) {
    spec["post_processor"] = post_processor_for(text, settings, tokens);
  }
  spec["added_tokens"] = tokens.list();
  spec["settings"] = std::move(settings);
  return spec;
}

}  // namespace shardrun::data
