#include "runtime/data/tokenizer/spec.h"

#include <algorithm>
#include <map>
#include <sstream>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/base/text.h"
#include "runtime/data/rows.h"
#include "runtime/data/tokenizer/family.h"
#include "runtime/data/tokenizer/marian.h"
#include "runtime/data/tokenizer/vocabulary_files.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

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
  explicit TokenList(const Json& vocabulary) : vocabulary_(vocabulary), next_id_(vocabulary.size()) {
    for (std::size_t id = 0; vocabulary.is_array() && id < vocabulary.size(); ++id)
      pieces_[vocabulary[id].at(0).get_ref<const std::string&>()] = static_cast<std::int64_t>(id);
  }

  /// As in tokenizers, it gets its id in the vocabulary, or else the next free one, whichever id it states.
  /// A token of the same text keeps its id and takes the new options.
  void add(Json token) {
    const std::string content = token.at("content");
    const std::int64_t stated = token.value("id", std::int64_t{0});
    // An impossible id stays, to be refused.
    if (stated >= 0 && stated < Token::kIdLimit) {
      const std::int64_t id =
          tokens_.contains(content) ? id_of(content).get<std::int64_t>() : id_for(content);
      token["id"] = id;
      if (id >= next_id_ && id < Token::kIdLimit) next_id_ = id + 1;
    }
    tokens_[content] = std::move(token);
  }

  void add_special(const Json& token) {
    const std::string content = token.at("content");
    if (!tokens_.contains(content)) add(token);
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
  std::int64_t id_for(const std::string& content) const {
    if (vocabulary_.is_object()) return vocabulary_.value(content, next_id_);
    const auto found = pieces_.find(content);
    return found != pieces_.end() ? found->second : next_id_;
  }

  const Json& vocabulary_;
  /// Of a vocabulary that is a list.
  std::unordered_map<std::string_view, std::int64_t> pieces_;
  std::int64_t next_id_;
  std::map<std::string, Json> tokens_;
};

/// The tokens that the files give an id, in the order in which transformers adds them: by that id, but
/// tokenizer.json's first for a class that loads that file whole. A later file's options win.
std::vector<Json> numbered_tokens(const fs::path& folder, Family family, const Json& spec, Json& settings) {
  const bool loads_whole =
      family == Family::kGeneric || family == Family::kOther || family == Family::kUnnamed;
  // Whether it comes after tokenizer.json's, and its id.
  using Place = std::pair<bool, std::int64_t>;
  std::map<Place, Json> ordered;
  std::map<std::string, Place> first_places;
  const auto state = [&](Json token, std::int64_t id, bool comes_first) {
    token["id"] = id;
    const Place place(!comes_first, id);
    const std::string content = token.at("content");
    if (comes_first) first_places[content] = place;
    ordered[first_places.contains(content) ? first_places[content] : place] = std::move(token);
  };
  const Json legacy =
      settings.contains("added_tokens_decoder") ? Json::object() : read_object(folder / "added_tokens.json");
  for (const auto& [content, id] : legacy.items()) state(as_token(content), id, false);
  for (const Json& token : spec.value("added_tokens", Json::array()))
    state(token, token.at("id"), loads_whole);
  for (const auto& [id, token] : settings["added_tokens_decoder"].items())
    state(token, Json::parse(id), false);
  std::vector<Json> tokens;
  tokens.reserve(ordered.size());
  for (auto& [place, token] : ordered) tokens.push_back(std::move(token));
  return tokens;
}

/// Also reduces each special token in `settings` to its text.
TokenList gather_added_tokens(const fs::path& folder, Family family, const Json& spec, Json& settings) {
  TokenList tokens(spec.at("model").at("vocab"));
  for (Json& token : numbered_tokens(folder, family, spec, settings)) tokens.add(std::move(token));
  for (const char* key : kSpecialTokenKeys) {
    if (!settings.contains(key)) continue;
    const Json token = as_token(settings[key]);
    tokens.add_special(token);
    settings[key] = token.at("content");
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    for (const Json& token : settings[key]) tokens.add_special(as_token(token));
  }
  // Models add special tokens of their own, such as image_token.
  for (const auto& [key, token] : settings.items()) {
    if (key.ends_with("_token") && token.is_string()) tokens.add_special(as_token(token));
  }
  return tokens;
}

/// The tokens that the settings leave out, by their usual spellings.
void guess_special_tokens(Family family, const TokenList& tokens, Json& settings) {
  const auto guess = [&](const char* key, std::initializer_list<const char*> spellings) {
    for (const char* text : spellings) {
      if (tokens.contains(text)) settings.emplace(key, text);
    }
  };
  guess("mask_token", {"[MASK]", "<mask>"});
  guess("eos_token", {"<|endoftext|>", "</s>"});
  if (family != Family::kOther && family != Family::kUnnamed) return;
  guess("bos_token", {"<s>"});
  guess("unk_token", {"[UNK]", "<unk>"});
  guess("pad_token", {"[PAD]", "<pad>"});
  guess("cls_token", {"[CLS]"});
  guess("sep_token", {"[SEP]"});
}

Json post_processor_for(const TemplateText& text, const Json& settings, const TokenList& tokens) {
  Json processor{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  for (const auto& [key, items] : {std::pair("single", text.single), std::pair("pair", text.pair)}) {
    std::istringstream words(items);
    for (std::string word; words >> word;) {
      const std::string name = word.substr(0, word.find(':'));
      const bool is_text = name == "A" || name == "B";
      if (!is_text) {
        processor["special_tokens"][name] = {{"id", name},
                                             {"ids", Json::array({tokens.id_of(settings.at(name))})},
                                             {"tokens", Json::array({settings.at(name)})}};
      }
      processor[key].push_back({{is_text ? "Sequence" : "SpecialToken",
                                 {{"id", name}, {"type_id", word.ends_with(":1") ? 1 : 0}}}});
    }
  }
  return processor;
}

void check_language(const fs::path& folder, const std::string& language, const TokenList& tokens) {
  std::vector<std::string> known;
  for (const Json& token : tokens.list()) {
    const std::string text = token.at("content");
    if (!text.starts_with('<')) known.push_back(text);
  }
  if (std::ranges::count(known, language) > 0) return;
  const auto longer =
      std::ranges::find_if(known, [&](const auto& code) { return code.starts_with(language); });
  throw InputError(
      "the tokenizer in {} has no token for the language {:?}; use one of its codes, such as {:?}",
      folder.string(), language, longer != known.end() ? *longer : nearest(language, known));
}

}  // namespace

Json read_tokenizer_spec(const fs::path& folder, const TokenizerOptions& options) {
  Json settings = read_settings(folder);
  const bool complete = fs::exists(folder / "tokenizer.json");
  const Json config = read_object(folder / "config.json");
  Family family = choose_family(settings, config);
  const bool named = !named_class(settings, config).empty() || family == Family::kOther ||
                     family == Family::kGemma || has_languages(family);
  Json spec = complete                    ? read_object(folder / "tokenizer.json")
              : family == Family::kMarian ? marian_spec(folder, settings, options.targets)
                                          : spec_from_vocabulary(folder, named, family, settings);
  if (complete && !fits(family, settings, spec)) family = Family::kOther;
  if (has_languages(family) && !options.language.empty()) settings["src_lang"] = options.language;
  if (options.words && (family == Family::kGpt2 || family == Family::kRoberta ||
                        (family == Family::kOther && config.value("model_type", Json()) == "deberta"))) {
    settings["add_prefix_space"] = true;
  }
  apply_rules(family, settings, spec);
  if (spec["truncation"].is_object() && spec["truncation"]["direction"] == "Left") {
    settings.emplace("truncation_side", "left");
  }
  if (Json& padding = spec["padding"]; padding.is_object()) {
    settings.emplace("pad_token", padding["pad_token"]);
    settings.emplace("padding_side", padding["direction"] == "Left" ? "left" : "right");
  }
  if (family == Family::kLlama || family == Family::kGemma) settings.emplace("padding_side", "left");
  std::erase_if(settings.get_ref<Json::object_t&>(),
                [](const auto& entry) { return entry.second.is_null(); });
  const TokenList tokens = gather_added_tokens(folder, family, spec, settings);
  guess_special_tokens(family, tokens, settings);
  if (has_languages(family)) check_language(folder, settings.at("src_lang"), tokens);
  if (const TemplateText text = template_of(family, settings, complete); !text.single.empty()) {
    spec["post_processor"] = post_processor_for(text, settings, tokens);
  }
  spec["added_tokens"] = tokens.list();
  spec["family"] = family;
  spec["settings"] = std::move(settings);
  return spec;
}

}  // namespace shardrun::data
