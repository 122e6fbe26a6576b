#include "runtime/data/chat/columns.h"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/ranges.h>

#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Columns = std::vector<std::string>;

bool is_alpaca(const Columns& columns) { return columns.size() == 2 && columns[0] == "instruction"; }

Columns chat_columns(const Record& first, const config::DataConfig& config) {
  const auto has = [&](const char* name) { return among(first.columns, name); };
  const Columns& named = config.text_column_names;
  const bool has_sides = has("prompt") && has("completion");
  if (named.size() == 1 && has_messages(first.find(named[0]))) return named;
  if (has_sides && (has_messages(first.find("prompt")) || has_messages(first.find("completion"))) &&
      (named.empty() || (among(named, "prompt") && among(named, "completion")))) {
    return {"prompt", "completion"};
  }
  if (!named.empty()) return {};
  const std::string& field = config.chat.text_field;
  if (!field.empty() && has_messages(first.find(field))) return {field};
  if ((!field.empty() && field != "text") || (has_sides && !config.chat.assistant_only_loss)) return {};
  for (const char* name : {"messages", "conversations", "conversation"}) {
    const Cell* cell = first.find(name);
    // A list that is not of messages is better refused for that than as a text.
    if (has_messages(cell) || (cell != nullptr && cell->kind != Cell::Kind::kScalar && !has("text")))
      return {name};
  }
  // Alpaca's own files also have each row as one text.
  const bool wants_turns = config.chat.assistant_only_loss || !config.chat.template_path.empty() ||
                           config.completion_only_loss.has_value();
  if (has("instruction") && has("output") && (!has("text") || wants_turns)) return {"instruction", "output"};
  return {};
}

}  // namespace

bool has_messages(const Cell* cell) {
  if (cell == nullptr) return false;
  const std::string_view list = trim_start(cell->kind == Cell::Kind::kScalar ? cell->text : cell->json);
  if (!list.starts_with('[')) return false;
  const std::string_view items = trim_start(list.substr(1));
  if (!items.starts_with('{') && !items.starts_with("\"{")) return false;
  constexpr std::array kSpeakers{R"("role")", R"("from")", "'role'", "'from'", R"(\"role\")"};
  return std::ranges::any_of(kSpeakers,
                             [&](const char* key) { return items.find(key) != std::string_view::npos; });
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
