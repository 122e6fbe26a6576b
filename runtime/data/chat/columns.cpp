#include "runtime/data/chat/columns.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include <fmt/ranges.h>

#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Columns = std::vector<std::string>;

bool is_alpaca(const Columns& columns) { return columns.size() == 2 && columns[0] == "instruction"; }

/// In JSON, in JSON that is quoted once more, or as Python prints it.
bool has_key(std::string_view objects, std::string_view key) {
  return std::ranges::any_of(std::array{"\"", "\\\"", "'"}, [&](const char* quote) {
    return objects.find(fmt::format("{0}{1}{0}", quote, key)) != std::string_view::npos;
  });
}

/// For a column that may as well hold a text to learn, such as the JSON of people and their roles.
bool surely_has_messages(const Cell* cell) {
  if (!has_messages(cell)) return false;
  const auto has = [&](const char* key) { return has_key(cell->text, key); };
  return cell->kind != Cell::Kind::kScalar || (has("role") && (has("content") || has("tool_calls"))) ||
         (has("from") && has("value"));
}

/// After a plain prompt, a string is a text to learn, whatever it spells.
bool sides_have_messages(const Record& first) {
  const Cell* completion = first.find("completion");
  return surely_has_messages(first.find("prompt")) ||
         (surely_has_messages(completion) && !completion->is_string);
}

Columns chat_columns(const Record& first, const config::DataConfig& config) {
  const auto has = [&](const char* name) { return among(first.columns, name); };
  const Columns& named = config.text_column_names;
  const bool has_sides = has("prompt") && has("completion");
  if (named.size() == 1 && surely_has_messages(first.find(named[0]))) return named;
  if (has_sides && sides_have_messages(first) &&
      (named.empty() || (among(named, "prompt") && among(named, "completion")))) {
    return {"prompt", "completion"};
  }
  if (!named.empty()) return {};
  const config::ChatConfig& chat = config.chat;
  const std::string& field = chat.text_field;
  if (!field.empty() && surely_has_messages(first.find(field))) return {field};
  if ((!field.empty() && field != "text") || (has_sides && !chat.assistant_only_loss)) return {};
  // Rows that were rendered beforehand often keep their parts. Then run_clm.py learns the text, and TRL
  // learns the messages, so the job's keys decide.
  const bool wants_turns = !has("text") || chat.assistant_only_loss || !chat.template_path.empty() ||
                           config.completion_only_loss.value_or(false);
  if (const std::string name = column_of_messages(first); !name.empty() && (wants_turns || chat.whole_texts))
    return {name};
  if (has("instruction") && has("output") && wants_turns) return {"instruction", "output"};
  return {};
}

/// A file's one column may have any name.
Columns sole_column_of_messages(const Record& first, const Layout& layout) {
  const Columns spare = spare_columns(first, layout);
  const bool is_sole = layout.label_column.empty() && spare.size() == 1 && !among(spare, "text");
  return is_sole && surely_has_messages(first.find(spare[0])) ? spare : Columns();
}

/// A JSON list is read as a list of rows, so a chat that is saved as a bare list falls apart.
void refuse_single_message(const Record& first) {
  for (const auto& [speaker, words] : {std::pair{"role", "content"}, std::pair{"from", "value"}}) {
    const Cell* role = first.find(speaker);
    if (role == nullptr || first.columns.size() != 2 || !among(first.columns, words)) continue;
    if (!among({"system", "user", "assistant", "human", "gpt"}, role->text)) continue;
    first.place.fail(
        "the row is a single message; save each chat as {{\"messages\": [...]}}, or set text_column_names to "
        "{} "
        "to learn the texts alone",
        words);
  }
}

}  // namespace

bool has_messages(const Cell* cell) {
  if (cell == nullptr) return false;
  const std::string_view list = trim_start(cell->kind == Cell::Kind::kScalar ? cell->text : cell->json);
  if (!list.starts_with('[')) return false;
  const std::string_view items = trim_start(list.substr(1));
  return (items.starts_with('{') || items.starts_with("\"{")) &&
         (has_key(items, "role") || has_key(items, "from"));
}

std::string column_of_messages(const Record& first) {
  for (const char* name : {"messages", "conversations", "conversation"}) {
    const Cell* cell = first.find(name);
    // A list that is not of messages is better refused for that than as a text.
    const bool is_list = cell != nullptr && cell->kind != Cell::Kind::kScalar;
    if (has_messages(cell) || (is_list && !among(first.columns, "text"))) return name;
  }
  return "";
}

bool find_chat_columns(const Record& first, const Request& request, Layout& layout) {
  using config::Task;
  const config::DataConfig& config = request.config;
  const ModelFacts& model = request.model;
  const bool may_be_causal = model.saved_task.value_or(Task::kCausalLm) == Task::kCausalLm &&
                             std::ranges::count(model.tasks, Task::kCausalLm) > 0 &&
                             config.label_column_name.empty();
  if (model.features != 0 || (request.task ? request.task != Task::kCausalLm : !may_be_causal)) return false;
  Columns columns = chat_columns(first, config);
  if (columns.empty() && config.text_column_names.empty() && config.chat.text_field.empty()) {
    refuse_single_message(first);
    columns = sole_column_of_messages(first, layout);
  }
  if (columns.empty()) return false;
  if (!request.task && !layout.label_column.empty()) {
    if (is_alpaca(columns) || among(first.columns, "text")) return false;
    throw InputError("{} has messages and a column {:?}; set task to causal_lm to learn the messages alone",
                     first.place.file->string(), layout.label_column);
  }
  layout.input = Input::kChat;
  layout.language_task = Task::kCausalLm;
  layout.input_columns = std::move(columns);
  layout.format.token_labels = config.chat.assistant_only_loss || masks_prompt(layout, config);
  return true;
}

void check_plain_text(const Record& record, const Layout& layout) {
  if (!layout.guessed_text || layout.language_task != config::Task::kCausalLm) return;
  const auto has = [&](const char* name) { return among(record.columns, name); };
  const std::string& column = layout.input_columns[0];
  const char* found = has("prompt") && has("completion")         ? "a prompt and a completion"
                      : has("instruction") && has("output")      ? "an instruction and an output"
                      : surely_has_messages(record.find(column)) ? "a list of messages"
                                                                 : nullptr;
  if (found == nullptr) return;
  record.place.fail(
      "the row has {}, but the first row has only a text in {:?}; correct the start of the file, or set "
      "text_column_names to learn that column as plain text",
      found, excerpt(column));
}

bool masks_prompt(const Layout& layout, const config::DataConfig& config) {
  // The answers in the history of an Alpaca row are the assistant's too.
  const bool usually = !is_alpaca(layout.input_columns) || !config.chat.assistant_only_loss;
  return layout.input_columns.size() == 2 && config.completion_only_loss.value_or(usually);
}

std::string describe_chat(const Layout& layout, const config::DataConfig& config) {
  const Columns& columns = layout.input_columns;
  const bool assistant_only = config.chat.assistant_only_loss;
  std::string learnt =
      assistant_only ? "the assistant's turns only" : "all turns, since assistant_only_loss is not set";
  if (masks_prompt(layout, config))
    learnt = fmt::format("{}{:?} only", assistant_only ? "the assistant's turns in " : "", columns[1]);
  return fmt::format("the chats are in {}, and the loss is on {}", columns, learnt);
}

}  // namespace shardrun::data
