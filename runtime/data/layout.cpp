#include "runtime/data/layout.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "runtime/base/text.h"
#include "runtime/data/chat/columns.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;
using Names = std::vector<std::string>;

constexpr std::size_t kLongestLabel = 60;

std::string shown(const Names& columns) { return excerpt(fmt::format("{}", columns), 300); }

void require_column(const Record& first, std::string_view key, const std::string& name) {
  if (among(first.columns, name)) return;
  const auto meant = close_match(name, first.columns);
  throw InputError("{} is {:?}, but the columns of {} are {}; {}", key, name, first.place.file->string(),
                   shown(first.columns),
                   meant ? fmt::format("did you mean {:?}?", excerpt(*meant)) : "name one of those");
}

std::vector<Names> usual_texts() {
  return {Names{"sentence1", "sentence2"},
          {"premise", "hypothesis"},
          {"question1", "question2"},
          {"question", "sentence"},
          {"#1 String", "#2 String"},
          {"text", "text_pair"},
          {"text1", "text2"},
          {"text_a", "text_b"},
          {"text"},
          {"sentence"}};
}

Names usual_text_columns(const Record& first, const std::string& label_column) {
  for (const Names& names : usual_texts()) {
    const auto present = [&](const std::string& name) { return among(first.columns, name); };
    if (std::ranges::all_of(names, present) && !among(names, label_column)) return names;
  }
  return {};
}

/// Ready rows often keep their text, their length and their origin. Another short value may be a label.
void refuse_possible_label(const Record& first, const Layout& layout) {
  const Names notes{"length",
                    "len",
                    "seq_len",
                    "num_tokens",
                    "n_tokens",
                    "source",
                    "url",
                    "title",
                    "date",
                    "timestamp",
                    "overflow_to_sample_mapping"};
  for (const std::string& name : spare_columns(first, layout)) {
    const Cell* cell = first.find(name);
    if (cell == nullptr || cell->kind != Cell::Kind::kScalar || cell->text.starts_with('[') ||
        cell->text.size() > kLongestLabel || is_sentence(cell->text) || among(notes, name) ||
        among(usual_columns(), name) || name.ends_with("_id")) {
      continue;
    }
    first.place.fail(
        "the rows have no \"label\", but {:?} is {}; set label_column_name to learn it, or set task to "
        "causal_lm or masked_lm to leave it out",
        name, cell->shown());
  }
}

/// For a job that names no task: whether its rows are for a language model.
bool infer_language_model(const Record& first, const Layout& layout, const ModelFacts& model) {
  const bool saved_for_labels = model.saved_task && !is_language_task(model.saved_task);
  if (!layout.label_column.empty()) {
    const auto labels = first.at(layout.label_column).as_integers();
    if (!layout.ready() || !labels || labels->size() < 2) return false;
  } else if (saved_for_labels) {
    return false;
  }
  if (saved_for_labels || !model.unsupported_class.empty()) {
    throw InputError(
        "the model is {}, but the rows of {} have no single label, nor words with their tags; set task and "
        "label_column_name, or to train a language model, set task to causal_lm or masked_lm",
        is_list_task(model.saved_task) ? "for lists of labels"
        : saved_for_labels             ? "for one label a row"
                                       : "a " + model.unsupported_class,
        first.place.file->string());
  }
  if (layout.ready()) {
    if (layout.label_column.empty()) refuse_possible_label(first, layout);
    return true;
  }
  const std::size_t unexplained = spare_columns(first, layout).size();
  const bool only_text = unexplained == (layout.input_columns.empty() ? 1U : 0U);
  if (only_text || (model.saved_task == Task::kCausalLm && !layout.input_columns.empty())) return true;
  throw InputError(
      "the columns of {} are {}, and none is named \"label\"; set label_column_name, or task. To learn to "
      "write answers, name the columns prompt and completion",
      first.place.file->string(), shown(first.columns));
}

void infer_label_column(const Record& first, Layout& layout) {
  const Names spare = spare_columns(first, layout);
  if (layout.input_columns.empty() || spare.size() != 1) {
    throw InputError(
        "the columns of {} are {}, and none is named \"label\"; set label_column_name, or set task to "
        "causal_lm or masked_lm for rows without labels",
        first.place.file->string(), shown(first.columns));
  }
  layout.label_column = spare[0];
}

[[noreturn]] void refuse_text_columns(const Record& record, const Layout& layout) {
  throw InputError(
      "cannot tell which of the columns of {} holds the text: {}; set text_column_names{}",
      record.place.file->string(), shown(record.columns),
      layout.language_task ? ". To learn to write answers, name the columns prompt and completion" : "");
}

/// run_clm.py and run_mlm.py take the first column of a table that has none named "text". That is surely
/// meant only if it alone has prose.
void keep_first_text(const Record& first, Layout& layout, const Notify& notify) {
  Names& columns = layout.input_columns;
  if (columns.size() > 1)
    std::erase_if(columns, [](const std::string& name) { return same_name(name, "label"); });
  if (columns.size() < 2) return;
  const Cell* cell = first.find(columns[0]);
  const auto is_answer = [](const std::string& name) {
    return among({"answer", "response", "output", "completion"}, name);
  };
  if (cell == nullptr || cell->kind != Cell::Kind::kScalar || count_words(cell->text) < 2 ||
      std::ranges::any_of(columns, is_answer)) {
    return;
  }
  layout.passed_over.assign(columns.begin() + 1, columns.end());
  check_passed_over(first, layout);
  notify(fmt::format(
      "of the columns {}, only the first is read, as in the scripts; text_column_names chooses others",
      shown(columns)));
  columns.resize(1);
}

void infer_text_columns(const Record& first, Layout& layout, const Notify& notify) {
  layout.input_columns = spare_columns(first, layout);
  layout.guessed_text = true;
  if (layout.language_task) keep_first_text(first, layout, notify);
  if (layout.input_columns.empty() || layout.input_columns.size() > (layout.language_task ? 1U : 2U)) {
    refuse_text_columns(first, layout);
  }
}

std::string named_label_column(const Record& first, const config::DataConfig& config, bool language_model) {
  if (!config.label_column_name.empty()) {
    require_column(first, "label_column_name", config.label_column_name);
    return config.label_column_name;
  }
  const Cell* label = first.find("label");
  const bool fits_task = !language_model || (label != nullptr && label->as_integers());
  if (fits_task && among(first.columns, "label")) return "label";
  if (among(first.columns, "labels")) return "labels";
  // The Trainer's collators rename it.
  return among(first.columns, "input_ids") && among(first.columns, "label_ids") ? "label_ids" : "";
}

Task task_to_predict(const Request& request) {
  const std::optional<Task> task = request.task ? request.task : request.model.saved_task;
  if (task && !is_language_task(task)) return *task;
  throw InputError(
      "the job has only a test_file, which needs a model for classification or regression; set task");
}

std::string vector_column(const Record& first, const Request& request, const Layout& layout) {
  if (is_language_task(request.task)) {
    throw InputError("the model takes vectors of features, so its task is classification or regression");
  }
  const Names& named = request.config.text_column_names;
  if (named.size() == 1) return named[0];
  for (const std::string& name : {request.model.features_name, std::string("features")}) {
    if (named.empty() && !name.empty() && among(first.columns, name)) return name;
  }
  const Names spare = spare_columns(first, layout);
  if (named.empty() && spare.size() == 1 && !among(spare, "input_ids")) return spare[0];
  throw InputError(
      "the model takes vectors of features, but the columns of {} are {}; put each row's vectors in one "
      "column, and call it \"features\" or name it in text_column_names",
      first.place.file->string(), shown(first.columns));
}

bool has_completions(const Record& first, const Request& request, const Layout& layout) {
  const Names& named = request.config.text_column_names;
  const bool both = among(first.columns, "prompt") && among(first.columns, "completion");
  const bool chosen =
      named.empty() || (named.size() == 2 && same_name(named[0], "prompt") &&
                        same_name(named[1], "completion") && !request.config.text_column_delimiter);
  if (!both || !chosen) return false;
  if (request.task) return request.task == Task::kCausalLm;
  if (request.model.saved_task.value_or(Task::kCausalLm) != Task::kCausalLm ||
      std::ranges::count(request.model.tasks, Task::kCausalLm) == 0 ||
      !request.config.label_column_name.empty()) {
    return false;
  }
  if (layout.label_column.empty()) return true;
  throw InputError(
      "{} has prompts, completions and a column {:?}; set task to causal_lm to learn the completions, or to "
      "classification or regression to learn the labels",
      first.place.file->string(), layout.label_column);
}

/// Leaves the columns of text empty where they have no usual names.
void find_input(const Record& first, const Request& request, Layout& layout) {
  const Names& named = request.config.text_column_names;
  if (request.model.features == 0 && among(first.columns, "input_ids") &&
      (named.empty() || among(named, "input_ids"))) {
    layout.input = Input::kIds;
    return;
  }
  for (const std::string& name : named) require_column(first, "text_column_names", name);
  if (request.model.features != 0) {
    layout.input = Input::kVectors;
    layout.input_columns = {vector_column(first, request, layout)};
  } else if (find_chat_columns(first, request, layout)) {
    return;
  } else if (const std::string& field = request.config.chat.text_field;
             named.empty() && !field.empty() && (field != "text" || !among(first.columns, "completion"))) {
    require_column(first, "dataset_text_field", field);
    layout.input_columns = {field};
  } else if (has_completions(first, request, layout)) {
    layout.input = Input::kCompletion;
    layout.input_columns = {"prompt", "completion"};
  } else {
    layout.input_columns = named.empty() ? usual_text_columns(first, layout.label_column) : named;
  }
}

/// A language model's labels are its own text.
void drop_label_column(const config::DataConfig& config, Layout& layout) {
  layout.label_column.clear();
  if (config.label_column_name.empty()) return;
  throw InputError(
      "label_column_name is {:?}, but {}, and a language model learns from its text alone; remove one of "
      "them",
      config.label_column_name,
      config.language_key.empty() ? "task is that of a language model" : config.language_key);
}

/// For the keys whose effect depends on the rows.
void check_keys(const Record& first, const config::DataConfig& config, const Layout& layout,
                const Notify& notify) {
  if (layout.language_task && config.completion_only_loss.value_or(false) && !layout.format.token_labels) {
    throw InputError(
        "completion_only_loss is true, but the rows of {} are not read as prompts and completions: their "
        "columns are {}; name two columns prompt and completion, or remove the key",
        first.place.file->string(), shown(first.columns));
  }
  if (config.chat.assistant_only_loss && layout.input != Input::kChat) {
    throw InputError(
        "assistant_only_loss is true, but the rows of {} are not read as chats: their columns are {}; give "
        "them "
        "a list of messages, or remove the key",
        first.place.file->string(), shown(first.columns));
  }
  if (const std::string messages = column_of_messages(first);
      layout.language_task == Task::kCausalLm && layout.input == Input::kText && !messages.empty() &&
      config.text_column_names.empty() && config.chat.text_field.empty()) {
    notify(fmt::format("the column {0:?} is not read; to learn its chats, set text_column_names to {0}",
                       messages));
  }
  if (layout.input == Input::kCompletion && !config.chat.template_path.empty()) {
    notify(
        "chat_template_path changes only the export: the prompts are plain text, and no lists of messages");
  }
  if (layout.input == Input::kCompletion && among(first.columns, "system")) {
    notify("the column \"system\" is not read, so it is no part of the prompts");
  }
  if (config.text_column_delimiter && (layout.input != Input::kText || layout.input_columns.size() < 2)) {
    notify("text_column_delimiter has no effect: there are no columns of text to join");
  }
  if (config.keep_linebreaks && layout.language_task == Task::kMaskedLm) {
    notify("keep_linebreaks has no effect: as in run_mlm.py, a masked model's lines lose their ends");
  }
}

std::string describe_columns(const Layout& layout, bool labelled) {
  if (layout.input == Input::kCompletion) {
    return layout.format.token_labels ? "the loss is on \"completion\" only, not on \"prompt\""
                                      : "the loss is on both \"prompt\" and \"completion\"";
  }
  std::string input = layout.input == Input::kIds
                          ? "the tokens are in \"input_ids\""
                          : fmt::format("the {} in {}", layout.ready() ? "vectors are" : "text is",
                                        shown(layout.input_columns));
  if (!labelled || layout.label_column.empty()) return input;
  return fmt::format("{}, the label{} in {:?}", input, layout.language_task ? "s" : "", layout.label_column);
}

}  // namespace

Names spare_columns(const Record& first, const Layout& layout) {
  const Names bookkeeping{"",           "id",    "idx",   "index", "Unnamed: 0", "label_text",
                          "label_name", "#1 ID", "#2 ID", "qid1",  "qid2",       "__index_level_0__"};
  Names spare;
  std::ranges::copy_if(first.columns, std::back_inserter(spare), [&](const std::string& name) {
    return !among(bookkeeping, name) && !among(layout.input_columns, name) &&
           !same_name(layout.label_column, name);
  });
  return spare;
}

Task language_task_of(const ModelFacts& model, std::string_view reason) {
  if (is_language_task(model.saved_task)) return *model.saved_task;
  const auto found = std::ranges::find_if(model.tasks, is_language_task);
  if (found != model.tasks.end()) return *found;
  throw InputError(
      "{}, which is for a language model, but this model can only do classification and regression; set task "
      "and label_column_name",
      reason);
}

Layout find_layout(const Record& first, const Request& request, bool labelled, const Notify& notify) {
  const config::DataConfig& config = request.config;
  const ModelFacts& model = request.model;
  const std::optional<Task> task = labelled ? request.task : task_to_predict(request);
  Layout layout;
  if (labelled) {
    layout.label_column = named_label_column(first, config, is_language_task(task));
  } else {
    layout.label_column = config.label_column_name.empty() ? "label" : config.label_column_name;
  }
  find_input(first, request, layout);
  if (layout.input == Input::kCompletion) {
    layout.language_task = Task::kCausalLm;
    layout.format.token_labels = config.completion_only_loss.value_or(true);
  } else if (layout.input != Input::kVectors && layout.input != Input::kChat &&
             (task ? is_language_task(task) : infer_language_model(first, layout, model))) {
    layout.language_task =
        task ? *task : language_task_of(model, "the data has no column with a label for each row");
  }

  if (!layout.language_task && layout.label_column.empty()) infer_label_column(first, layout);
  if (!task && !layout.language_task && config.label_column_name.empty() &&
      !config.default_language_key.empty()) {
    throw InputError(
        "{}, which is for a language model, but the rows of {} have labels in {:?}; set task, or remove the "
        "key",
        config.default_language_key, first.place.file->string(), layout.label_column);
  }
  if (layout.ready()) {
    layout.format = {model.features, layout.language_task && !layout.label_column.empty()};
  } else {
    if (layout.input_columns.empty()) infer_text_columns(first, layout, notify);
    if (layout.language_task) drop_label_column(config, layout);
  }
  notify(layout.input == Input::kChat ? describe_chat(layout, config) : describe_columns(layout, labelled));
  check_keys(first, config, layout, notify);
  return layout;
}

void check_passed_over(const Record& record, const Layout& layout) {
  for (const std::string& name : layout.passed_over) {
    const Cell* cell = record.find(name);
    if (cell != nullptr && (cell->kind != Cell::Kind::kScalar || is_sentence(cell->text)))
      refuse_text_columns(record, layout);
  }
}

Names usual_columns() {
  Names names{"label", "labels", "input_ids", "features", "prompt", "completion", "id", "idx", "index"};
  names.insert(names.end(),
               {"messages", "conversations", "instruction", "tokens", "ner_tags", "summary", "translation"});
  for (const Names& texts : usual_texts()) {
    std::ranges::copy_if(texts, std::back_inserter(names),
                         [&](const auto& name) { return !among(names, name); });
  }
  return names;
}

}  // namespace shardrun::data
