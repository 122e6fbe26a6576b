#include "runtime/data/lists/list_classes.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/ranges.h>

#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;
using ClassNames = std::vector<std::string>;

constexpr std::string_view kNewHeadAdvice = "or set ignore_mismatched_sizes to train a new head";

/// The classes of the model's config.json.
struct SavedClasses {
  ClassNames names;
  /// Its names are not transformers' LABEL_0 and so on.
  bool named = false;
  /// The labels must fit them, since the model was saved for this task.
  bool binding = false;
};

SavedClasses saved_classes(const ModelFacts& model, Task task) {
  SavedClasses saved{.names = class_names_of(model)};
  for (std::size_t id = 0; id < saved.names.size(); ++id)
    saved.named = saved.named || saved.names[id] != fmt::format("LABEL_{}", id);
  saved.binding = model.saved_task == task && !model.new_head_allowed && !saved.names.empty();
  return saved;
}

void announce_classes(const ClassNames& names, const SavedClasses& saved, const Notify& notify) {
  notify(fmt::format("{} classes, in this order: {}{}", names.size(), some_of(names, 12),
                     names == saved.names ? "; they are the model's"
                     : saved.named        ? "; they replace the model's " + some_of(saved.names)
                                          : ""));
}

/// `texts` has the name of each label, and `all` those of every class of the data.
Classes classes_by_name(const std::vector<Label>& labels, const ClassNames& texts, const ClassNames& all,
                        const SavedClasses& saved, const Request& request) {
  const std::set<std::string> known(saved.names.begin(), saved.names.end());
  const auto is_known = [&](const std::string& name) { return known.contains(name); };
  const bool resized = request.model.new_head_allowed && all.size() != saved.names.size();
  const bool kept = std::ranges::all_of(saved.binding ? texts : all, is_known) && !resized;
  const bool trains = !request.config.train_file.empty();
  if (!kept && saved.binding && saved.named && (!trains || std::ranges::any_of(texts, is_known))) {
    const auto stray = std::ranges::find_if_not(texts, is_known);
    labels[stray - texts.begin()].first_seen.fail(
        "the label {:?} is not among the model's classes, {}; correct it{}", excerpt(*stray),
        some_of(saved.names, 12), trains ? fmt::format(", {}", kNewHeadAdvice) : "");
  }
  Classes classes{.names = kept ? saved.names : all};
  std::map<std::string_view, std::int32_t> ids;
  for (const std::string& name : classes.names) ids.emplace(name, ids.size());
  for (const std::string& text : texts) classes.ids.push_back(ids.at(text));
  return classes;
}

Classes classes_by_number(const std::vector<Label>& labels, const SavedClasses& saved,
                          const ModelFacts& model, bool integers_are_ids) {
  std::set<std::int64_t> values;
  for (const Label& label : labels) values.insert(static_cast<std::int64_t>(*label.number));
  const std::int64_t needed = *values.rbegin() + 1;
  const std::int64_t held = std::ssize(saved.names);
  if (saved.binding && needed > held) {
    const Label& stray = *std::ranges::max_element(labels, {}, &Label::number);
    stray.first_seen.fail("the label is {}, but the model's {} classes are 0 to {}; correct it, {}",
                          stray.text, held, held - 1, kNewHeadAdvice);
  }
  // Only a config.json without a head of its own can have its classes from the user.
  const bool stated = !model.saved_task && !model.new_head_allowed;
  const bool kept = saved.binding || (stated && needed <= held) || (!saved.named && needed == held);
  Classes classes;
  if (kept || integers_are_ids) {
    for (std::int64_t id = 0; id < (kept ? held : std::max<std::int64_t>(needed, 2)); ++id) values.insert(id);
  }
  std::map<std::int64_t, std::int32_t> ids;
  for (const std::int64_t value : values) {
    ids.emplace(value, ids.size());
    classes.names.push_back(kept ? saved.names[value] : std::to_string(value));
  }
  for (const Label& label : labels) classes.ids.push_back(ids.at(static_cast<std::int64_t>(*label.number)));
  return classes;
}

void note_untrained(const std::vector<Label>& labels, const Notify& notify) {
  const auto untrained = [](const Label& label) { return label.training_rows == 0; };
  const Label* first = nullptr;
  for (const Label& label : labels) {
    if (untrained(label) && (first == nullptr || label.text < first->text)) first = &label;
  }
  if (first == nullptr) return;
  notify(fmt::format("{}: no training row has the label {:?} ({} such labels in all)",
                     first->first_seen.text(), excerpt(first->text),
                     std::ranges::count_if(labels, untrained)));
}

}  // namespace

std::vector<std::int32_t> ListedLabels::add(const Record& record, const std::string& column,
                                            std::span<const std::string> items, bool training) {
  const std::scoped_lock lock(mutex_);
  declared_.read(record, column);
  std::vector<std::int32_t> indices;
  for (const std::string& item : items) {
    const std::string text(trim(item));
    if (text.empty()) record.place.fail("{:?} has an empty label; correct it", column);
    const auto [entry, is_new] = index_.emplace(text, labels_.size());
    if (is_new) {
      if (labels_.size() == kMaxClasses)
        record.place.fail("{:?} has more than {} different labels, the limit", column, kMaxClasses);
      const std::optional<std::int64_t> integer = to_number<std::int64_t>(text);
      labels_.push_back({.text = text, .first_seen = record.place});
      if (integer && std::to_string(*integer) == text) labels_.back().number = static_cast<double>(*integer);
    }
    Label& label = labels_[entry->second];
    if (label.first_seen.file == record.place.file && record.place.line < label.first_seen.line)
      label.first_seen = record.place;
    if (training) ++label.training_rows;
    indices.push_back(entry->second);
  }
  return indices;
}

Classes ListedLabels::classes(const Request& request, Task task, bool integers_are_ids,
                              const Notify& notify) const {
  const SavedClasses saved = saved_classes(request.model, task);
  const ClassNames& declared = declared_.names();
  const bool integers =
      std::ranges::all_of(labels_, [](const Label& label) { return label.number.has_value(); });
  const bool coded = integers && !declared.empty();
  ClassNames texts;
  for (const Label& label : labels_) {
    if (integers && (*label.number < 0 || (coded && *label.number >= std::ssize(declared)))) {
      label.first_seen.fail("the label {} is no class, since they are numbered from 0{}; correct it",
                            label.text, coded ? fmt::format(" to {}", declared.size() - 1) : "");
    }
    if (integers_are_ids && integers && *label.number >= double{kMaxClasses})
      label.first_seen.fail("the label {} is past the limit of {} classes; correct it", label.text,
                            kMaxClasses);
    texts.push_back(coded ? declared[static_cast<std::size_t>(*label.number)] : label.text);
  }
  ClassNames sorted = texts;
  std::ranges::sort(sorted);
  const auto is_saved_name = [&](const std::string& text) {
    return std::ranges::count(saved.names, text) > 0;
  };
  const bool by_name = !integers || coded || (!integers_are_ids && std::ranges::all_of(texts, is_saved_name));
  Classes classes = labels_.empty() ? Classes{saved.names}
                    : by_name ? classes_by_name(labels_, texts, coded ? declared : sorted, saved, request)
                              : classes_by_number(labels_, saved, request.model, integers_are_ids);
  if (!integers && classes.names != saved.names) refuse_twins(labels_);
  if (classes.names.size() < 2) {
    throw InputError(
        "the task needs two classes or more, and the rows and the model give {}; check "
        "label_column_name",
        classes.names.size());
  }
  announce_classes(classes.names, saved, notify);
  if (classes.names != saved.names && !request.config.train_file.empty()) note_untrained(labels_, notify);
  return classes;
}

ClassNames names_for_vectors(const ModelFacts& model, std::size_t count, const Notify& notify) {
  const SavedClasses saved = saved_classes(model, Task::kMultiLabel);
  if (saved.binding && saved.names.size() != count) {
    throw InputError(
        "each row's labels are {} zeros and ones, but the model has {} classes; correct them, {}", count,
        saved.names.size(), kNewHeadAdvice);
  }
  // The names of another task's head would not mean these classes.
  const bool kept =
      saved.names.size() == count && model.saved_task.value_or(Task::kMultiLabel) != Task::kClassification;
  ClassNames names;
  for (std::size_t id = 0; id < count; ++id)
    names.push_back(kept ? saved.names[id] : fmt::format("LABEL_{}", id));
  announce_classes(names, saved, notify);
  return names;
}

}  // namespace shardrun::data
