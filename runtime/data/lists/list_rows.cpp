#include "runtime/data/lists/list_rows.h"

#include <algorithm>

#include "runtime/data/formats/open.h"
#include "runtime/data/lists/cells.h"

namespace shardrun::data {
namespace {

using config::Task;

bool can_do(const ModelFacts& model, Task task) { return std::ranges::count(model.tasks, task) > 0; }

/// A list of one number is also how some files hold a single label, so the other rows decide.
bool some_row_has_other_than_one(const Record& first, const std::string& column) {
  if (!std::filesystem::is_regular_file(*first.place.file)) return false;
  const auto reader = open_records(*first.place.file, {.named_columns = {column}});
  for (Record record; reader->next(record);) {
    const auto items = list_items(record.find(column));
    if (items && items->size() != 1) return true;
  }
  return false;
}

bool lists_several_labels(const Record& first, const std::string& column, const ModelFacts& model) {
  const Cell* cell = first.find(column);
  const auto items = list_items(cell);
  if (!items) return false;
  if (items->size() != 1 || model.saved_task == Task::kMultiLabel || cell->kind == Cell::Kind::kOther)
    return true;
  return some_row_has_other_than_one(first, column);
}

std::optional<Task> infer_from_ready_row(const Record& first, const std::string& column,
                                         const Request& request) {
  const ModelFacts& model = request.model;
  const auto labels = list_items(first.find(column));
  const auto ids = list_items(first.find("input_ids"));
  if (!labels || !ids) return std::nullopt;
  if (is_list_task(model.saved_task)) return model.saved_task;
  if (can_do(model, Task::kSeq2Seq) && !model.saved_task) return Task::kSeq2Seq;
  if (labels->size() == ids->size()) {
    // These would suit a language model too, but for the tags that they were made from.
    const bool tagged =
        std::ranges::any_of(first.columns, [](const auto& name) { return name.ends_with("_tags"); });
    return tagged && model.saved_task != Task::kCausalLm ? std::optional(Task::kTokenClassification)
                                                         : std::nullopt;
  }
  const auto is_bit = [](const std::string& item) { return item == "0" || item == "1"; };
  const bool bits = labels->size() > 1 && std::ranges::all_of(*labels, is_bit);
  return bits && model.saved_task != Task::kRegression ? std::optional(Task::kMultiLabel) : std::nullopt;
}

/// Rows for a classifier or a language model may have lists too, beside their text.
bool has_tagged_words(const Record& first, const std::string& label_column, const Request& request) {
  const std::string column = column_of_words(first, request.config);
  const auto words = list_items(first.find(column));
  const std::string tag_column = column_of_tags(first, request.config);
  const auto tags = list_items(first.find(tag_column));
  if (same_name(column, tag_column)) return false;
  // Reading a row whose list is broken says what is wrong with it.
  if (!words || !tags)
    return column == "tokens" && tag_column == "ner_tags" && label_column.empty() &&
           first.find("text") == nullptr;
  if (request.model.saved_task == Task::kTokenClassification) return true;
  if (!label_column.empty() && !list_items(first.find(label_column))) return false;
  const bool usual = among({"tokens", "words"}, column);
  if (first.find("text") == nullptr || same_name(column, "text"))
    return usual || words->size() == tags->size();
  return usual && words->size() == tags->size() && request.model.saved_task != Task::kCausalLm;
}

std::optional<Task> infer_list_task(const Record& first, const Request& request) {
  const config::DataConfig& config = request.config;
  const ModelFacts& model = request.model;
  if (has_ready_ids(first, config))
    return infer_from_ready_row(first, ready_label_column(first, config), request);
  const std::string column =
      config.label_column_name.empty() ? first_column(first, {"label", "labels"}) : config.label_column_name;
  if (has_tagged_words(first, column, request)) return Task::kTokenClassification;
  if (model.saved_task != Task::kRegression && lists_several_labels(first, column, model))
    return Task::kMultiLabel;
  if (model.saved_task == Task::kTokenClassification && column.empty() &&
      !column_of_tags(first, config).empty())
    return Task::kTokenClassification;
  const bool writes = model.saved_task.value_or(Task::kSeq2Seq) == Task::kSeq2Seq;
  const bool has_target =
      column.empty() || (config.label_column_name.empty() && has_source_and_target(first));
  return writes && has_target ? std::optional(Task::kSeq2Seq) : std::nullopt;
}

}  // namespace

std::unique_ptr<ListRows> find_list_rows(const Record& first, const Request& request, bool labelled,
                                         const Notify& notify) {
  if (request.model.features != 0) return nullptr;
  std::optional<Task> task = request.task;
  if (!task) {
    task = labelled ? infer_list_task(first, request) : request.model.saved_task;
    if (!task || !can_do(request.model, *task)) return nullptr;
  }
  if (task == Task::kSeq2Seq) return seq2seq_rows(first, request, labelled, notify);
  if (task == Task::kTokenClassification) return tagged_rows(first, request, labelled, notify);
  return task == Task::kMultiLabel ? multi_label_rows(first, request, labelled, notify) : nullptr;
}

bool has_ready_ids(const Record& first, const config::DataConfig& config) {
  return among(first.columns, "input_ids") &&
         (config.text_column_names.empty() || among(config.text_column_names, "input_ids"));
}

std::string ready_label_column(const Record& first, const config::DataConfig& config) {
  if (!config.label_column_name.empty()) return config.label_column_name;
  const std::string usual = first_column(first, {"labels", "label_ids", "label"});
  return usual.empty() ? "labels" : usual;
}

void add_list(std::span<const Word> list, Rows& rows) {
  rows.words.insert(rows.words.end(), list.begin(), list.end());
  rows.facts.back().list_length = static_cast<std::uint32_t>(list.size());
}

}  // namespace shardrun::data
