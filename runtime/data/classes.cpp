#include "runtime/data/classes.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include <fmt/ranges.h>

#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/data/layout.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;
using Names = std::vector<std::string>;
using LabelList = std::vector<Label>;
/// The training rows of each distinct integer.
using IntegerCounts = std::map<double, std::int64_t>;

std::string listed(const Names& names) { return excerpt(fmt::format("{}", fmt::join(names, ", ")), 100); }

/// False for a code such as 007, 1E5 or a long id, which would lose its spelling as a number.
bool is_integer(const Label& label) {
  if (!label.number || is_fraction(label) || std::abs(*label.number) >= 0x1p53) return false;
  const std::string_view digits = std::string_view(label.text).substr(label.text.find_first_of("0123456789"));
  const bool has_point = digits.find('.') != std::string_view::npos;
  const bool padded = digits.size() > 1 && digits[0] == '0' && digits[1] != '.';
  return !padded && digits.find_first_of(has_point ? "," : ",eE") == std::string_view::npos;
}

IntegerCounts count_integers(const LabelList& labels) {
  IntegerCounts counts;
  // Adding zero turns -0 into 0.
  for (const Label& label : labels) counts[*label.number + 0.0] += label.training_rows;
  return counts;
}

/// The classes of the model's config.json.
struct Head {
  Names names;
  std::map<std::string, std::int64_t> aliases;
  /// Its names are not transformers' LABEL_0 and so on.
  bool named = false;
  /// The labels must fit it: it is no leftover in a language model's file, and may not be replaced.
  bool binding = false;
};

bool has_classes(std::optional<Task> task) {
  return task == Task::kClassification || task == Task::kTokenClassification || task == Task::kMultiLabel;
}

Head head_of(const ModelFacts& model) {
  // transformers leaves its default of two classes out of the file.
  const std::int64_t unstated = has_classes(model.saved_task) ? 2 : 0;
  const std::int64_t count =
      model.num_labels.value_or(std::max<std::int64_t>(model.label2id.size(), unstated));
  if (count > std::int64_t{kMaxClasses}) {
    throw InputError("the model's num_labels is {}, past the limit of {} classes; correct its config.json",
                     count, kMaxClasses);
  }
  if (count < 2) return {};
  Head head{.aliases = model.label_aliases,
            .binding = !is_language_task(model.saved_task) && model.saved_task != Task::kSeq2Seq &&
                       !model.new_head_allowed};
  for (std::int64_t id = 0; id < count; ++id) head.names.push_back(fmt::format("LABEL_{}", id));
  for (const auto& [name, id] : model.label2id) {
    if (id < 0 || id >= count || head.names[id] == name) continue;
    head.names[id] = name;
    head.named = true;
  }
  return head;
}

/// -1 for a text that is not among the names. Letter case counts only where it tells names apart.
std::vector<std::int32_t> ids_by_name(const Names& texts, const Head& head) {
  std::map<std::string, std::int32_t> known;
  for (std::int32_t id = 0; id < std::ssize(head.names); ++id) known.emplace(head.names[id], id);
  for (std::int32_t id = 0; id < std::ssize(head.names); ++id) known.emplace(lower_case(head.names[id]), id);
  for (const auto& [name, id] : head.aliases) {
    if (id < std::ssize(head.names) && !known.contains(lower_case(name))) known.emplace(name, id);
  }
  std::vector<std::int32_t> ids;
  for (const std::string& text : texts) {
    const auto found = known.find(known.contains(text) ? text : lower_case(text));
    ids.push_back(found == known.end() ? -1 : found->second);
  }
  return ids;
}

bool all_found(const std::vector<std::int32_t>& ids) { return std::ranges::count(ids, -1) == 0; }

Classes by_value(const LabelList& labels, Names names) {
  Classes classes{.names = std::move(names)};
  for (const Label& label : labels) {
    if (!label.number || is_fraction(label) || *label.number < 0 ||
        *label.number >= std::ssize(classes.names)) {
      label.first_seen.fail(
          "the label is {}, but the model's {} classes are 0 to {}; correct it, or set "
          "ignore_mismatched_sizes to train a new head",
          excerpt(label.text), classes.names.size(), classes.names.size() - 1);
    }
    classes.ids.push_back(static_cast<std::int32_t>(*label.number));
  }
  return classes;
}

/// Labels 0 and 1 are two classes of their own, and seldom two of a head's three.
void refuse_fewer_classes(const IntegerCounts& counts, const Head& head) {
  const double low = counts.begin()->first;
  const double high = counts.rbegin()->first;
  const bool whole_run = low <= 1 && high - low + 1 == std::ssize(counts);
  if (counts.size() < 2 || counts.size() >= head.names.size() || (counts.size() > 2 && !whole_run)) return;
  throw InputError(
      "the data has {} classes, numbered {:.0f} to {:.0f}, but the model has {}: {}. Set "
      "ignore_mismatched_sizes to train a new head; to keep this one, give a row of each class, or write the "
      "labels as its names",
      counts.size(), low, high, head.names.size(), listed(head.names));
}

/// The first number in a name such as "4 stars".
std::optional<double> number_in(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_of("0123456789"), name.size()));
  return to_number<double>(name.substr(0, name.find_first_not_of("0123456789")));
}

/// Without a 0, integers that do not fill the head may count from 1. That is likely if its names do, or if
/// they lack only one class of several.
void refuse_unclear_start(const IntegerCounts& counts, const Head& head) {
  if (counts.contains(0)) return;
  std::set<double> in_other_names;
  for (std::int64_t id = 0; id < std::ssize(head.names); ++id) {
    const std::optional<double> number = number_in(head.names[id]);
    if (number && *number != static_cast<double>(id)) in_other_names.insert(*number);
  }
  const bool like_names =
      std::ranges::all_of(counts, [&](const auto& value) { return in_other_names.contains(value.first); });
  if (!like_names && (counts.size() < 3 || counts.size() + 1 != head.names.size())) return;
  const auto low = static_cast<std::size_t>(counts.begin()->first);
  throw InputError(
      "the labels have no 0, and only {} of the model's {} classes, so {} could be {:?} or {:?}; write the "
      "labels as the names in its id2label, or give a row of each class",
      counts.size(), head.names.size(), low, excerpt(head.names[low - 1]), excerpt(head.names[low]));
}

/// Whether the head's names are integers that differ from their ids, such as ratings of 1 to 5.
bool names_are_other_integers(const Head& head) {
  bool other = false;
  for (std::int64_t id = 0; id < std::ssize(head.names); ++id) {
    const auto number = to_number<std::int64_t>(head.names[id]);
    if (!number) return false;
    other = other || number != id;
  }
  return other;
}

Classes by_order_of_value(const LabelList& labels, const IntegerCounts& counts) {
  Classes classes;
  std::vector<double> sorted;
  for (const auto& [value, rows] : counts) {
    sorted.push_back(value);
    classes.names.push_back(fmt::format("{:.0f}", value));
  }
  for (const Label& label : labels) {
    classes.ids.push_back(std::ranges::lower_bound(sorted, *label.number) - sorted.begin());
  }
  return classes;
}

Classes as_ids(const LabelList& labels, double highest) {
  for (const Label& label : labels) {
    if (*label.number >= 0 && *label.number < double{kMaxClasses}) continue;
    label.first_seen.fail("the label is {}; number the classes from 0", label.text);
  }
  Names names;
  for (int id = 0; id <= std::max(highest, 1.0); ++id) names.push_back(std::to_string(id));
  return by_value(labels, std::move(names));
}

bool fills(const IntegerCounts& counts, const Head& head) {
  return counts.size() == head.names.size() &&
         counts.rbegin()->first - counts.begin()->first + 1 == std::ssize(counts);
}

Classes integer_classes(const LabelList& labels, const Head& head, const ClassOptions& options) {
  const IntegerCounts counts = count_integers(labels);
  const double low = counts.begin()->first;
  const double high = counts.rbegin()->first;
  const bool may_count_from_one = !options.integers_are_ids && options.declared.empty();
  // Such as one to five stars for a head of five.
  const bool shifted = !options.integers_are_ids && low != 0 && fills(counts, head);
  refuse_negative_marks(labels, shifted, options.task_given);
  if ((head.binding && !shifted) || (low >= 0 && high + 1 == std::ssize(head.names))) {
    Classes classes = by_value(labels, head.names);
    const bool has_meaning = head.named || options.model.saved_task == Task::kClassification;
    if (options.trains && head.binding && has_meaning && options.declared.size() != head.names.size()) {
      refuse_fewer_classes(counts, head);
    }
    if (has_meaning && may_count_from_one) refuse_unclear_start(counts, head);
    return classes;
  }
  if (options.integers_are_ids) return as_ids(labels, high);
  if (options.declared.empty() && !shifted) refuse_free_text(labels, options.task_given);
  return by_order_of_value(labels, counts);
}

/// For integers that are not all among a head's names, which are integers too. As ids they would get those
/// names.
Classes renamed_classes(const LabelList& labels, const Head& head, const Label& stray,
                        const ClassOptions& options) {
  if (head.binding && !fills(count_integers(labels), head)) {
    stray.first_seen.fail(
        "the label is {}, but the model's classes are named {}; correct it, or its id2label", stray.text,
        listed(head.names));
  }
  return head.binding ? by_order_of_value(labels, count_integers(labels))
                      : integer_classes(labels, {}, options);
}

/// Integers that the files name. A head with those names takes them in its own order.
Classes declared_classes(const LabelList& labels, const Head& head, const ClassOptions& options) {
  const Names& declared = options.declared;
  Names texts;
  for (const Label& label : labels) {
    if (*label.number < 0 || *label.number >= std::ssize(declared)) {
      label.first_seen.fail(
          "the label is {}, but the file names the classes 0 to {}; remove the rows without a label",
          label.text, declared.size() - 1);
    }
    texts.push_back(declared[static_cast<std::size_t>(*label.number)]);
  }
  if (head.named && all_found(ids_by_name(declared, head))) return {head.names, ids_by_name(texts, head)};
  Classes classes = integer_classes(labels, head, options);
  if (!options.trains && head.named && classes.names == head.names) return classes;
  if (classes.names.size() == declared.size()) classes.names = declared;
  for (std::size_t i = 0; i < labels.size(); ++i) classes.names[classes.ids[i]] = texts[i];
  return classes;
}

/// Labels that fit the head, with a few that do not, are a slip and not a new set of classes. A job that does
/// not train cannot teach the head new ones.
void refuse_strays(const LabelList& labels, const Head& head, const std::vector<std::int32_t>& ids,
                   bool trains) {
  if (std::ranges::max(ids) >= 0 || (head.named && !trains)) {
    const Label& stray = labels[std::ranges::find(ids, -1) - ids.begin()];
    stray.first_seen.fail("the label is {:?}, but the model's classes are {}; correct it{}",
                          excerpt(stray.text), listed(head.names),
                          trains ? ", or set ignore_mismatched_sizes to train on other classes" : "");
  }
  const auto numbers =
      std::ranges::count_if(labels, [](const Label& label) { return label.number.has_value(); });
  if (2 * numbers > std::ssize(labels)) by_value(labels, head.names);
}

Classes choose_classes(const LabelList& labels, Head head, const ClassOptions& options) {
  Names texts;
  for (const Label& label : labels) texts.push_back(label.text);
  const bool integers = std::ranges::all_of(labels, is_integer);
  const std::vector<std::int32_t> ids = ids_by_name(texts, head);
  const bool known = all_found(ids);
  const std::size_t count =
      integers ? count_integers(labels).size() : std::set(ids.begin(), ids.end()).size();
  // As in the scripts, where the data gives num_labels.
  if (options.model.new_head_allowed && count != head.names.size()) head = {};

  if (integers && !options.declared.empty()) return declared_classes(labels, head, options);
  if (known && !head.names.empty()) {
    const bool renumbered = !std::ranges::equal(labels, ids, {}, &Label::number);
    if (!integers || (renumbered && !options.integers_are_ids)) return {head.names, ids};
  }
  if (integers && !known && !options.integers_are_ids && names_are_other_integers(head)) {
    return renamed_classes(labels, head, labels[std::ranges::find(ids, -1) - ids.begin()], options);
  }
  if (integers) return integer_classes(labels, head, options);
  if (const auto fraction = std::ranges::find_if(labels, is_fraction);
      options.integers_are_ids && fraction != labels.end()) {
    fraction->first_seen.fail("the label {} is no class; correct it, or set task to regression",
                              fraction->text);
  }
  if (head.binding) refuse_strays(labels, head, ids, options.trains);
  if (const std::vector<std::int32_t> declared = ids_by_name(texts, {options.declared}); all_found(declared))
    return {options.declared, declared};
  refuse_several_in_one(labels);
  refuse_missing_labels(labels, options.task_given);
  refuse_free_text(labels, options.task_given);
  refuse_twins(labels);
  Head sorted{.names = texts};
  std::ranges::sort(sorted.names);
  return {sorted.names, ids_by_name(texts, sorted)};
}

/// For classes that come from the labels.
void check_new_classes(const LabelList& labels, const Classes& classes, const Notify& notify) {
  if (classes.names.size() < 2) {
    labels[0].first_seen.fail("this row and all others have the label {:?}; check label_column_name",
                              excerpt(labels[0].text));
  }
  std::set<std::int32_t> trained;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    if (labels[i].training_rows > 0) trained.insert(classes.ids[i]);
  }
  std::vector<const Label*> unseen;
  bool any_shared = false;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    if (!trained.contains(classes.ids[i])) {
      unseen.push_back(&labels[i]);
    } else if (labels[i].rows > labels[i].training_rows) {
      any_shared = true;
    }
  }
  if (unseen.empty()) return;
  const Label& first = *unseen[0];
  if (unseen.size() > 1 && !any_shared) {
    first.first_seen.fail(
        "no label of the validation data, such as {:?}, is among the training data's, such as {:?}; spell "
        "them alike",
        excerpt(first.text), excerpt(labels[0].text));
  }
  notify(fmt::format("{}: no training row has the label {:?} ({} such labels in all)",
                     first.first_seen.text(), excerpt(first.text), unseen.size()));
}

}  // namespace

Classes find_classes(const LabelList& labels, const ClassOptions& options, const Notify& notify) {
  const Head head = head_of(options.model);
  if (labels.empty() && head.names.empty()) {
    throw InputError("the model names no classes, and the job has no labelled rows to take them from");
  }
  Classes classes = labels.empty() ? Classes{head.names} : choose_classes(labels, head, options);
  const bool kept = classes.names == head.names;
  const std::size_t used = std::set(classes.ids.begin(), classes.ids.end()).size();
  std::string remark;
  if (kept)
    remark = used == 0 || used == head.names.size()
                 ? "; they are the model's"
                 : fmt::format("; they are the model's, and the data has {} of them", used);
  if (!kept && head.named) remark = "; they replace the model's " + listed(head.names);
  if (classes.names.size() > 1) {
    notify(
        fmt::format("{} classes, in this order: {}{}", classes.names.size(), listed(classes.names), remark));
  }
  if (!kept) check_new_classes(labels, classes, notify);
  return classes;
}

Names class_names_of(const ModelFacts& model) { return head_of(model).names; }

bool has_unnamed_classes(const ModelFacts& model) {
  return has_classes(model.saved_task) && !head_of(model).named;
}

}  // namespace shardrun::data
