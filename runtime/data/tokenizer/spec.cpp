#include "runtime/data/tokenizer/spec.h"

#include <array>
#include <map>
#include <sstream>

#include <nlohmann/json.hpp>

#include "runtime/base/error.h"
#include "runtime/data/formats/text_file.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::array kSpecialTokenKeys{"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

/// An empty object when there is no such file.
Json read_object(const fs::path& file) {
  if (!fs::exists(file)) return Json::object();
  try {
    Json object = Json::parse(read_text(file));
    if (!object.is_object())
      throw InputError("{} holds a JSON {}, not an object", file.string(), object.type_name());
    return object;
  } catch (const Json::parse_error& error) {
    throw InputError("{} is not valid JSON: {}", file.string(), excerpt(error.what(), 200));
  }
}

std::vector<std::string> read_lines(const fs::path& file) {
  std::istringstream text(read_text(file));
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.emplace_back(trim_end(line));
  return lines;
}

/// A token is saved as its text, or as an object with options.
Json as_token(const Json& token) { return token.is_string() ? Json{{"content", token}} : token; }

Json read_settings(const fs::path& folder) {
  Json settings = read_object(folder / "tokenizer_config.json");
  if (!settings.contains("added_tokens_decoder"))
    settings.update(read_object(folder / "special_tokens_map.json"));
  return settings;
}

void set_defaults(Json& settings, const std::map<std::string, std::string>& defaults) {
  for (const auto& [key, value] : defaults) settings.emplace(key, value);
}

Json word_piece_spec(const fs::path& folder, Json& settings) {
  set_defaults(settings, {{"unk_token", "[UNK]"},
                          {"sep_token", "[SEP]"},
                          {"pad_token", "[PAD]"},
                          {"cls_token", "[CLS]"},
                          {"mask_token", "[MASK]"}});
  Json vocabulary = Json::object();
  std::int64_t id = 0;
  for (const std::string& token : read_lines(folder / "vocab.txt")) vocabulary[token] = id++;
  const Json unknown = as_token(settings["unk_token"]).at("content");
  return {{"normalizer", {{"type", "BertNormalizer"}}},
          {"pre_tokenizer", {{"type", "BertPreTokenizer"}}},
          {"model", {{"type", "WordPiece"}, {"unk_token", unknown}, {"vocab", std::move(vocabulary)}}}};
}

Json byte_level_spec(const fs::path& folder, Json& settings) {
  set_defaults(
      settings,
      {{"unk_token", "<|endoftext|>"}, {"bos_token", "<|endoftext|>"}, {"eos_token", "<|endoftext|>"}});
  std::vector<std::string> merges = read_lines(folder / "merges.txt");
  std::erase_if(merges, [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return {{"pre_tokenizer", {{"type", "ByteLevel"}, {"add_prefix_space", false}}},
          {"model", {{"type", "BPE"}, {"vocab", read_object(folder / "vocab.json")}, {"merges", merges}}}};
}

std::string class_of(const Json& settings) {
  const Json name = settings.value("tokenizer_class", Json());
  return name.is_string() ? name.get<std::string>() : "";
}

/// The older files hold only a vocabulary, and leave the rules to the class.
Json spec_from_vocabulary(const fs::path& folder, Json& settings) {
  const std::string name = class_of(settings);
  const bool word_piece = fs::exists(folder / "vocab.txt");
  if (!word_piece && !(fs::exists(folder / "vocab.json") && fs::exists(folder / "merges.txt"))) {
    throw InputError(
        "{} has no tokenizer.json, vocab.txt, or vocab.json with merges.txt; set tokenizer_name, or give "
        "rows "
        "of input_ids",
        folder.string());
  }
  const bool bert =
      name.starts_with("BertTok") || name.starts_with("DistilBertTok") || name.starts_with("ElectraTok");
  if (!name.empty() && !(word_piece ? bert : name.starts_with("GPT2Tok"))) {
    throw InputError("the {} in {} is supported only with a tokenizer.json; save_pretrained writes one", name,
                     folder.string());
  }
  return word_piece ? word_piece_spec(folder, settings) : byte_level_spec(folder, settings);
}

/// A model's own tokenizer class applies these settings over tokenizer.json; the generic class does not.
void apply_settings(const Json& settings, Json& spec) {
  const std::string name = class_of(settings);
  if (name == "PreTrainedTokenizerFast" || name == "TokenizersBackend") return;
  const auto apply = [&](const char* stage, const char* type, const char* setting, const char* key) {
    if (!settings.contains(setting) || !spec[stage].is_object() || spec[stage]["type"] != type) return;
    spec[stage][key] = settings[setting];
  };
  apply("normalizer", "BertNormalizer", "do_lower_case", "lowercase");
  apply("normalizer", "BertNormalizer", "strip_accents", "strip_accents");
  apply("normalizer", "BertNormalizer", "tokenize_chinese_chars", "handle_chinese_chars");
  apply("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space");
}

/// Gathers the added tokens that several files state, each in its own way.
class TokenList {
 public:
  explicit TokenList(const Json& vocabulary) : vocabulary_(vocabulary), next_id_(vocabulary.size()) {}

  /// Replaces an earlier token of the same text.
  void add(Json token, std::int64_t id) {
    token["id"] = id;
    next_id_ = std::max(next_id_, id + 1);
    const std::string content = token.at("content");
    tokens_[content] = std::move(token);
  }

  void add_special(const Json& token) {
    const std::string content = token.at("content");
    if (!tokens_.contains(content))
      add(token, vocabulary_.is_object() ? vocabulary_.value(content, next_id_) : 0);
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
  for (const char* usual : {"[MASK]", "<mask>"}) {
    if (tokens.contains(usual)) settings.emplace("mask_token", usual);
  }
  return tokens;
}

/// For a tokenizer without a tokenizer.json.
Json post_processor_for(const Json& model, const Json& settings, const TokenList& tokens) {
  const auto entry = [&](const char* key) {
    return Json::array({settings.at(key), tokens.id_of(settings.at(key))});
  };
  if (model.at("type") == "WordPiece") {
    return {{"type", "BertProcessing"}, {"cls", entry("cls_token")}, {"sep", entry("sep_token")}};
  }
  Json processor{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  for (const int type : {0, 1}) {
    const auto add_special = [&](const char* setting, const char* key) {
      if (!settings.value(setting, false)) return;
      processor["special_tokens"][key]["ids"] = Json::array({entry(key)[1]});
      processor["pair"].push_back({{"SpecialToken", {{"id", key}, {"type_id", type}}}});
    };
    add_special("add_bos_token", "bos_token");
    processor["pair"].push_back({{"Sequence", {{"id", type == 0 ? "A" : "B"}, {"type_id", type}}}});
    add_special("add_eos_token", "eos_token");
    if (type == 0) processor["single"] = processor["pair"];
  }
  return processor;
}

}  // namespace

Json read_tokenizer_spec(const fs::path& folder) {
  Json settings = read_settings(folder);
  const bool complete = fs::exists(folder / "tokenizer.json");
  Json spec = complete ? read_object(folder / "tokenizer.json") : spec_from_vocabulary(folder, settings);
  apply_settings(settings, spec);
  std::erase_if(settings.get_ref<Json::object_t&>(),
                [](const auto& entry) { return entry.second.is_null(); });
  const TokenList tokens = gather_added_tokens(folder, spec, settings);
  if (!complete) spec["post_processor"] = post_processor_for(spec["model"], settings, tokens);
  spec["added_tokens"] = tokens.list();
  spec["settings"] = std::move(settings);
  return spec;
}

}  // namespace shardrun::data
