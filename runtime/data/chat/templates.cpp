#include "runtime/data/chat/templates.h"

#include <algorithm>
#include <ctime>
#include <vector>

#include <nlohmann/json.hpp>

#include "runtime/base/input_limits.h"
#include "runtime/base/text.h"
#include "runtime/data/formats/text_stream.h"
#include "runtime/data/tokenizer/files.h"
#include "runtime/data/tokenizer/spec.h"
#include "runtime/data/tokenizer/tokenizer.h"
#include "runtime/data/tokenizer/vocabulary_files.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

namespace fs = std::filesystem;

std::string read_template(const fs::path& file) {
  TextStream text(file, {});
  while (text.read_more()) {
    if (text.rest().size() > kMaxJsonBytes)
      throw InputError("{} is too long for a chat template", file.string());
  }
  return std::string(text.rest());
}

std::map<std::string, std::string> read_json_templates(const fs::path& file) try {
  std::map<std::string, std::string> templates;
  const nlohmann::json given = read_object(file).value("chat_template", nlohmann::json());
  if (given.is_array()) {
    for (const nlohmann::json& entry : given) templates[entry.at("name")] = entry.at("template");
  } else if (given.is_object()) {
    given.get_to(templates);
  } else if (!given.is_null()) {
    templates["default"] = given;
  }
  return templates;
} catch (const nlohmann::json::exception& error) {
  throw InputError("chat_template in {} is damaged ({}); save it again", file.string(), error.what());
}

}  // namespace

std::map<std::string, std::string> read_chat_templates(const fs::path& folder) {
  std::map<std::string, std::string> templates;
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(folder / kChatTemplateFolder, absent)) {
    if (is_chat_template(file)) templates[file.stem().string()] = read_template(file);
  }
  if (fs::is_regular_file(folder / kChatTemplateFile, absent))
    templates["default"] = read_template(folder / kChatTemplateFile);
  for (const char* name : {"tokenizer_config.json", "chat_template.json"}) {
    if (templates.empty()) templates = read_json_templates(folder / name);
  }
  return templates;
}

ChatSummary chat_replacements(const config::ChatConfig& config) {
  ChatSummary summary{.eos_token = config.eos_token};
  const fs::path path = config.template_path;
  if (path.empty()) return summary;
  if (fs::is_directory(path)) {
    summary.chat_template = read_chat_templates(path)["default"];
    if (!summary.chat_template.empty() && summary.eos_token.empty() && has_vocabulary(path))
      summary.eos_token = read_tokenizer_spec(path).at("settings").value("eos_token", "");
  } else if (lower_case(path.extension().string()) == ".json") {
    summary.chat_template = read_json_templates(path)["default"];
  } else {
    summary.chat_template = read_template(path);
  }
  if (trim(summary.chat_template).empty()) {
    throw InputError(
        "chat_template_path is {}, which holds no chat template; name a Jinja file, or a model that has one",
        path.string());
  }
  return summary;
}

std::optional<std::int32_t> eos_id_of(Tokenizer& tokenizer, const std::string& replacement) {
  if (replacement.empty()) return tokenizer.end_id();
  const std::vector<std::int32_t> ids = tokenizer.encode_bare(replacement);
  if (ids.size() == 1 && std::ranges::binary_search(tokenizer.special_ids(), ids[0])) return ids[0];
  throw InputError("eos_token is {:?}, which is not one of the tokenizer's special tokens; name one that is",
                   replacement);
}

void check_borrowed_tokens(const config::ChatConfig& config, const std::string& source,
                           Tokenizer& tokenizer) {
  if (!fs::is_directory(config.template_path) || !has_vocabulary(config.template_path)) return;
  const nlohmann::json spec = read_tokenizer_spec(config.template_path);
  const std::string eos_token = config.eos_token.empty() ? spec.at("settings").value("eos_token", "") : "";
  std::vector<std::string> missing;
  for (const nlohmann::json& token : spec.at("added_tokens")) {
    const std::string text = token.at("content");
    const bool written = text == eos_token || source.find(text) != std::string::npos;
    if (written && token.value("special", false) && tokenizer.encode_bare(text).size() != 1)
      missing.push_back(text);
  }
  if (missing.empty()) return;
  throw InputError(
      "the template of chat_template_path needs the tokens {}, which the model's tokenizer lacks; set "
      "tokenizer_name to a tokenizer that has them, and the model's embedding grows to fit",
      some_of(missing));
}

std::string today() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  return fmt::format("{:04}-{:02}-{:02}", local.tm_year + 1900, local.tm_mon + 1, local.tm_mday);
}

}  // namespace shardrun::data
