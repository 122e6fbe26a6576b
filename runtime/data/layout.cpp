#include "runtime/data/layout.h"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "runtime/base/text.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;
using Names = std::vector<std::string>;

std::string shown(const Names& columns) { return excerpt(fmt::format("{}", columns), 300); }

bool among(const Names& names, std::string_view name) {
  return std::ranges::any_of(names, [&](const std::string& other) { return same_name(other, name); });
}

void require_column(const Record& first, std::string_view key, const std::string& name) {
  if (among(first.columns, name)) return;
  throw InputError("{} is {:?}, but the columns of {} are {}; did you mean {:?}?", key, name,
                   first.place.file->string(), shown(first.columns), excerpt(nearest(name, first.columns)));
}

/// The columns that are neither in use nor the usual bookkeeping.
Names spare_columns(const Record& first, const Layout& layout) {
  const Names bookkeeping{"", "id", "idx", "index", "Unnamed: 0", "label_text", "label_name"};
  Names spare;
  std::ranges::copy_if(first.columns, std::back_inserter(spare), [&](const std::string& name) {
    return !among(bookkeeping, name) && !among(layout.text_columns, name) &&
           !same_name(layout.label_column, name);
  });
  return spare;
}

Names usual_text_columns(const Record& first, const std::string& label_column) {
  const std::array<Names, 10> usual{{{"sentence1", "sentence2"},
                                     {"premise", "hypothesis"},
                                     {"question1", "question2"},
                                     {"question", "sentence"},
                                     {"#1 String", "#2 String"},
                                     {"text", "text_pair"},
                                     {"text1", "text2"},
                                     {"text_a", "text_b"},
                                     {"text"},
                                     {"sentence"}}};
  for (const Names& names : usual) {
    const auto present = [&](const std::string& name) { return among(first.columns, name); };
    if (std::ranges::all_of(names, present) && !among(names, label_column)) return names;
  }
  return {};
}

Task language_task_of(const ModelFacts& model) {
  if (is_language_task(model.saved_task)) return *model.saved_task;
  const auto found = std::ranges::find_if(model.tasks, is_language_task);
  if (found == model.tasks.end()) throw InputError("the data has no label column; set label_column_name");
  return *found;
}

/// For a job that names no task: whether its rows are for a language model.
bool infer_language_model(const Record& first, const Layout& layout, bool ready, const ModelFacts& model) {
  if (!layout.label_column.empty()) {
    const auto labels = first.at(layout.label_column).as_integers();
    return ready && labels && labels->size() > 1;
  }
  if (model.saved_task && !is_language_task(model.saved_task)) return false;
  const std::size_t unexplained = spare_columns(first, layout).size();
  const bool only_text = unexplained == (layout.text_columns.empty() ? 1U : 0U);
  if (ready || only_text || (model.saved_task == Task::kCausalLm && !layout.text_columns.empty()))
    return true;
  throw InputError("the columns of {} are {}, and none is named \"label\"; set label_column_name, or task",
                   first.place.file->string(), shown(first.columns));
}

void infer_label_column(const Record& first, Layout& layout) {
  const Names spare = spare_columns(first, layout);
  if (layout.text_columns.empty() || spare.size() != 1) {
    throw InputError(
        "the columns of {} are {}, and none is named \"label\"; set label_column_name, or set task to "
        "causal_lm or masked_lm for rows without labels",
        first.place.file->string(), shown(first.columns));
  }
  layout.label_column = spare[0];
}

void infer_text_columns(const Record& first, Layout& layout) {
  layout.text_columns = spare_columns(first, layout);
  if (layout.text_columns.empty() || layout.text_columns.size() > (layout.language_task ? 1U : 2U)) {
    throw InputError("cannot tell which of the columns of {} holds the text: {}; set text_column_names",
                     first.place.file->string(), shown(first.columns));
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
  return among(first.columns, "labels") ? "labels" : "";
}

}  // namespace

Layout find_layout(const Record& first, const config::DataConfig& config, std::optional<Task> task,
                   const ModelFacts& model, const Notify& notify) {
  const bool ready = among(first.columns, "input_ids");
  Layout layout{.label_column = named_label_column(first, config, is_language_task(task))};
  if (!ready) {
    for (const std::string& name : config.text_column_names) require_column(first, "text_column_names", name);
    layout.text_columns = config.text_column_names.empty() ? usual_text_columns(first, layout.label_column)
                                                           : config.text_column_names;
  }
  if (task ? is_language_task(task) : infer_language_model(first, layout, ready, model)) {
    layout.language_task = task ? *task : language_task_of(model);
  }

  const bool label_unknown = !layout.language_task && layout.label_column.empty();
  if (label_unknown) infer_label_column(first, layout);
  if (ready) return layout;
  if (layout.text_columns.empty()) infer_text_columns(first, layout);
  if (layout.language_task) layout.label_column.clear();
  if (label_unknown || (config.text_column_names.empty() && first.columns != Names{"text"})) {
    notify(fmt::format("the text is in {}{}", shown(layout.text_columns),
                       layout.language_task ? "" : fmt::format(", the label in {:?}", layout.label_column)));
  }
  return layout;
}

}  // namespace shardrun::data
