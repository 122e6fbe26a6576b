#include "runtime/data/chat/chat_rows.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "runtime/data/chat/columns.h"
#include "runtime/data/chat/templates.h"
#include "runtime/data/row_builder.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Json = nlohmann::json;

std::map<std::string, std::string> templates_of(const Request& request, const ChatSummary& summary) {
  if (!summary.chat_template.empty()) return {{"default", summary.chat_template}};
  std::map<std::string, std::string> templates = read_chat_templates(request.tokenizer_folder);
  if (templates.contains("default") && !trim(templates["default"]).empty()) return templates;
  throw InputError(
      "the rows are chats, but the tokenizer in {} has no {}chat template; set chat_template_path to a Jinja "
      "file or to a model that has one, or start from an instruction-tuned model",
      request.tokenizer_folder.string(), templates.empty() ? "" : "default ");
}

/// The first and the last of the tokens after an answer, if they are added tokens. Phi-3 has two.
std::vector<std::int64_t> stops_in(std::vector<std::int32_t> ending, const Spellings& spellings) {
  std::erase_if(ending, [&](std::int32_t id) { return trim(spellings.of(id)).empty(); });
  std::vector<std::int64_t> stops;
  for (std::size_t i = 0; i < ending.size(); ++i) {
    if ((i == 0 || i + 1 == ending.size()) && spellings.is_added(ending[i])) stops.push_back(ending[i]);
  }
  return stops;
}

/// TRL passes over these columns too, though they look like part of the chat.
void note_unread_columns(const Record& record, const Json& request, const std::string& text, Rows& rows) {
  for (const char* name : {"system", "system_prompt", "context", "documents", "functions"}) {
    const Cell* cell = record.find(name);
    if (cell == nullptr || request["texts"].contains(name) || request["values"].contains(name)) continue;
    if (text.find(trim(cell->text)) == std::string::npos)
      rows.notes.insert(fmt::format("the column {:?} is not read, so it is no part of the chats", name));
  }
}

}  // namespace

ChatRows::ChatRows(const Options& options, Tokenizer& tokenizer, ChatSummary& summary, const Notify& notify)
    : options_(options), renderers_(options.threads) {
  const Request& request = options.request;
  const config::ChatConfig& chat = request.config.chat;
  origin_ = chat.template_path.empty() ? request.tokenizer_folder.string() : chat.template_path;
  const std::map<std::string, std::string> templates = templates_of(request, summary);
  for (const auto& [name, source] : templates) {
    if (source.find("strftime_now") != std::string::npos) summary.date = chat.date;
  }
  std::map<std::string, std::string> named_tokens = options.spellings.named_tokens();
  if (!summary.eos_token.empty()) named_tokens["eos_token"] = summary.eos_token;
  std::vector<std::string> special_texts;
  for (const std::int32_t id : tokenizer.special_ids()) {
    if (options.spellings.is_added(id)) special_texts.push_back(options.spellings.of(id));
  }
  setup_ = Json{{"templates", templates},
                {"named_tokens", named_tokens},
                {"special_texts", special_texts},
                {"date", chat.date},
                {"columns", options.layout.input_columns},
                {"assistant_only", chat.assistant_only_loss},
                {"completion_only", masks_prompt(options.layout, request.config)}}
               .dump(-1, ' ', false, Json::error_handler_t::replace);

  const std::string ending = start_renderer(0);
  summary.stop_ids = stops_in(tokenizer.encode_bare(ending), options.spellings);
  if (summary.stop_ids.empty() && !trim(ending).empty()) {
    notify(
        fmt::format("the chat template ends a turn with {:?}, which is no special token, so generation will "
                    "not stop there",
                    excerpt(ending)));
  }
}

std::string ChatRows::start_renderer(std::int64_t thread) {
  renderers_[thread] = std::make_unique<Renderer>();
  const Json answer = renderers_[thread]->ask(Json::parse(setup_));
  if (answer.contains("error"))
    throw InputError("the chat template of {} {}", origin_, answer["error"].get<std::string>());
  return answer.at("ending");
}

Json ChatRows::request_for(const Record& record) const {
  // Only Parquet counts rows and not lines, and there every object of a column has the same keys.
  const bool filled = record.place.unit == std::string_view("row");
  Json request{{"texts", Json::object()}, {"values", Json::object()}, {"filled", filled}};
  const auto add = [&](const std::string& name, const Cell& cell) {
    if (cell.kind == Cell::Kind::kOther && cell.json.empty())
      record.place.fail("{:?} is {}, but a chat may hold only text", name, cell.shown());
    if (cell.kind == Cell::Kind::kScalar) {
      request["texts"][name] = cell.text;
    } else {
      request["values"][name] = cell.kind == Cell::Kind::kOther ? cell.json : Json(cell.numbers).dump();
    }
  };
  const std::vector<std::string>& columns = options_.layout.input_columns;
  for (const std::string& name : columns) add(name, record.at(name));
  const auto add_if_present = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (const Cell* cell = record.find(name)) add(name, *cell);
    }
  };
  add_if_present({"tools", "chat_template_kwargs"});
  if (columns[0] == "instruction") add_if_present({"system", "input", "history"});
  if (columns[0] == "conversations") add_if_present({"system"});
  return request;
}

std::vector<bool> ChatRows::mask_of(const Json& rendered, const std::vector<std::int32_t>& ids,
                                    Tokenizer& tokenizer) const {
  const std::string_view text = rendered.at("text").get_ref<const std::string&>();
  const Spellings& spellings = options_.spellings;
  std::vector<bool> mask(ids.size(), !rendered.contains("turns"));
  if (rendered.contains("turns")) {
    std::vector<std::size_t> starts{0};
    for (const std::int32_t id : ids) starts.push_back(starts.back() + spellings.of(id).size());
    // A normalizer changes lengths, so a position in the text is measured by the tokens of what precedes it.
    const auto position_of = [&](std::size_t offset) {
      if (offset == text.size()) return starts.back();
      std::size_t position = 0;
      for (const std::int32_t id : tokenizer.encode_bare(text.substr(0, offset)))
        position += spellings.of(id).size();
      return std::min(position, starts.back());
    };
    for (const Json& turn : rendered["turns"]) {
      // As in transformers, a token that is partly in a turn belongs to it.
      const std::int64_t first = std::ranges::upper_bound(starts, position_of(turn[0])) - starts.begin() - 1;
      const std::int64_t end = std::ranges::lower_bound(starts, position_of(turn[1])) - starts.begin();
      for (std::int64_t at = first; at < end; ++at) mask[at] = true;
      if (first >= options_.max_length && !rendered.contains("prompt")) break;
    }
  }
  if (rendered.contains("prompt")) {
    // As in TRL, the completion starts at the first token that the prompt alone does not have.
    const std::vector<std::int32_t> prompt =
        tokenizer.encode_bare(text.substr(0, rendered["prompt"].get<std::size_t>()));
    std::fill_n(mask.begin(), std::ranges::mismatch(prompt, ids).in1 - prompt.begin(), false);
  }
  return mask;
}

void ChatRows::add(const Record& record, std::int64_t thread, Tokenizer& tokenizer, Rows& rows) {
  if (!renderers_[thread]) start_renderer(thread);
  const Json request = request_for(record);
  const Json rendered = renderers_[thread]->ask(request);
  if (rendered.contains("error")) record.place.fail("{}", rendered["error"].get<std::string>());
  for (const Json& note : rendered.at("notes")) rows.notes.insert(note.get<std::string>());
  const auto& text = rendered.at("text").get_ref<const std::string&>();
  note_unread_columns(record, request, text, rows);

  std::vector<std::int32_t> ids = tokenizer.encode_bare(text);
  const std::vector<bool> mask = mask_of(rendered, ids, tokenizer);
  // Nothing predicts the first token.
  if (ids.empty() || std::count(mask.begin() + 1, mask.end(), true) == 0)
    record.place.fail("the chat template writes no text for the answer, so the row has nothing to learn");
  const bool cut = std::ssize(ids) > options_.max_length;
  if (cut) ids.resize(options_.max_length);
  std::vector<Token> tokens;
  std::vector<std::int64_t> labels;
  for (std::size_t at = 0; at < ids.size(); ++at) {
    tokens.push_back({.id = static_cast<std::uint32_t>(ids[at])});
    if (options_.layout.format.token_labels) labels.push_back(mask[at] ? ids[at] : kNoLabel);
  }
  fit_to_model(record, options_.model, tokens);
  add_row(tokens, labels, cut, rows);
}

}  // namespace shardrun::data
