#include "runtime/data/labels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include <fmt/ranges.h>

#include "runtime/base/numbers.h"
#include "runtime/base/text.h"
#include "runtime/data/layout.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;
using Label = Labels::Label;
using Classes = Labels::Classes;
using Names = std::vector<std::string>;

constexpr std::int64_t kKeptQuantities = 1 << 14;

/// Takes a decimal comma too, and a typographic minus.
std::optional<double> parse_number(std::string text) {
  constexpr std::string_view kMinus = "\u2212";
  if (text.starts_with(kMinus)) text.replace(0, kMinus.size(), "-");
  if (text.starts_with("+-")) return std::nullopt;
  std::ranges::replace(text, ',', '.');
  const auto number = to_number<double>(std::string_view(text).substr(text.starts_with('+') ? 1 : 0));
  return number && std::abs(*number) <= std::numeric_limits<float>::max() ? number : std::nullopt;
}

/// What spreadsheets and data frames write for a gap.
bool is_gap(const Label& label) {
  const std::string text = lower_case(label.text);
  const Names gaps{"na",      "n/a",     "nan",   "null",  "<na>",  "#n/a",
                   "#div/0!", "#value!", "#ref!", "#num!", "#name?"};
  return std::ranges::count(gaps, text) > 0;
}

bool has_comma(const Label& label) { return label.text.find(',') != std::string::npos; }
bool is_whole_number(const Label& label) {
  return label.number && *label.number == std::trunc(*label.number);
}
bool is_fraction(const Label& label) { return label.number && !is_whole_number(label); }

/// "1,250" is 1250 in some countries and 1.25 in others, and so is "1.250".
bool groups_digits(const Label& label, char mark) {
  const std::size_t first = label.text.find_first_of("0123456789");
  const std::size_t at = label.text.find(mark);
  return at != std::string::npos && first < at && label.text[first] != '0' && at - first <= 3 &&
         label.text.size() == at + 4 && label.text.find_first_of("eE") == std::string::npos;
}

std::string listed(const Names& names) { return excerpt(fmt::format("{}", fmt::join(names, ", ")), 100); }

/// The classes of the model's config.json.
struct Head {
  Names names;
  /// The labels must fit it: it is no leftover in a language model's file, and may not be replaced.
  bool binding = false;
};

Head head_of(const ModelFacts& model) {
  // transformers leaves its default of two classes out of the file.
  const std::int64_t unstated = model.saved_task == Task::kClassification ? 2 : 0;
  const std::int64_t count =
      model.num_labels.value_or(std::max<std::int64_t>(model.label2id.size(), unstated));
  if (count < 2) return {};
  Head head{.binding = !is_language_task(model.saved_task) && !model.new_head_allowed};
  for (std::int64_t id = 0; id < count; ++id) head.names.push_back(fmt::format("LABEL_{}", id));
  for (const auto& [name, id] : model.label2id) {
    if (id >= 0 && id < count) head.names[id] = name;
  }
  return head;
}

/// -1 for a label that is not among the names. Letter case counts only where it tells names apart.
Classes by_name(const std::vector<Label>& labels, const Names& names) {
  std::map<std::string, std::int32_t> ids;
  for (std::int32_t id = 0; id < std::ssize(names); ++id) ids.emplace(names[id], id);
  for (std::int32_t id = 0; id < std::ssize(names); ++id) ids.emplace(lower_case(names[id]), id);
  Classes classes{.names = names};
  for (const Label& label : labels) {
    const auto found = ids.find(ids.contains(label.text) ? label.text : lower_case(label.text));
    classes.ids.push_back(found == ids.end() ? -1 : found->second);
  }
  return classes;
}

Classes by_value(const std::vector<Label>& labels, Names names) {
  Classes classes{.names = std::move(names)};
  for (const Label& label : labels) {
    if (!is_whole_number(label) || *label.number < 0 || *label.number >= std::ssize(classes.names)) {
      label.first_seen.fail(
          "the label is {}, but the model's {} classes are 0 to {}; correct it, or set "
          "ignore_mismatched_sizes to train a new head",
          excerpt(label.text), classes.names.size(), classes.names.size() - 1);
    }
    classes.ids.push_back(static_cast<std::int32_t>(*label.number));
  }
  return classes;
}

Classes integer_classes(const std::vector<Label>& labels, const Head& head, bool are_ids) {
  std::set<double> distinct;
  for (const Label& label : labels) distinct.insert(*label.number + 0.0);
  const double low = *distinct.begin();
  const double high = *distinct.rbegin();
  const auto size = static_cast<double>(head.names.size());
  // Such as one to five stars for a head of five.
  const bool shifted = !are_ids && low != 0 && distinct.size() == head.names.size() && high - low + 1 == size;
  if ((head.binding && !shifted) || (low >= 0 && high + 1 == size)) return by_value(labels, head.names);

  Classes classes;
  if (are_ids) {
    for (const Label& label : labels) {
      if (*label.number >= 0 && *label.number < double{kMaxClasses}) continue;
      label.first_seen.fail("the label is {}; number the classes from 0", label.text);
    }
    for (int id = 0; id <= std::max(high, 1.0); ++id) classes.names.push_back(std::to_string(id));
    return by_value(labels, classes.names);
  }
  const std::vector<double> sorted(distinct.begin(), distinct.end());
  for (const double value : sorted) classes.names.push_back(fmt::format("{:.0f}", value));
  for (const Label& label : labels) {
    classes.ids.push_back(std::ranges::lower_bound(sorted, *label.number) - sorted.begin());
  }
  return classes;
}

/// "good", "Good" and "good." would be three classes, which nobody means.
void refuse_twins(const std::vector<Label>& labels) {
  std::map<std::string, const Label*> spellings;
  for (const Label& label : labels) {
    std::string key = folded(label.text);
    if (key.ends_with('.')) key.pop_back();
    const auto [entry, is_new] = spellings.emplace(key, &label);
    if (is_new || key.size() < 2) continue;
    label.first_seen.fail("the label {:?} is nearly {:?} ({}); spell them alike, or rename one",
                          excerpt(label.text), excerpt(entry->second->text),
                          entry->second->first_seen.text());
  }
}

/// Among names, "NA" may be one. Among numbers, it is a missing label.
void refuse_gaps(const std::vector<Label>& labels) {
  if (!std::ranges::all_of(labels, [](const Label& label) { return label.number || is_gap(label); })) return;
  const auto gap = std::ranges::find_if(labels, is_gap);
  if (gap == labels.end()) return;
  gap->first_seen.fail("the label is {:?}, and the others are numbers; give the row one, or remove it",
                       gap->text);
}

Classes sorted_classes(const std::vector<Label>& labels) {
  refuse_gaps(labels);
  refuse_twins(labels);
  Names names;
  for (const Label& label : labels) names.push_back(label.text);
  std::ranges::sort(names);
  return by_name(labels, names);
}

/// Labels that fit the head, with a few that do not, are a slip and not a new set of classes.
void refuse_strays(const std::vector<Label>& labels, const Head& head, const Classes& known) {
  if (std::ranges::any_of(known.ids, [](std::int32_t id) { return id >= 0; })) {
    const Label& stray = labels[std::ranges::find(known.ids, -1) - known.ids.begin()];
    stray.first_seen.fail(
        "the label is {:?}, but the model's classes are {}; correct it, or set ignore_mismatched_sizes to "
        "train on other classes",
        excerpt(stray.text), listed(head.names));
  }
  const auto numbers =
      std::ranges::count_if(labels, [](const Label& label) { return label.number.has_value(); });
  if (2 * numbers > std::ssize(labels)) by_value(labels, head.names);
}

void describe_new_classes(const std::vector<Label>& labels, const Classes& classes, std::size_t trained,
                          const Notify& notify) {
  if (classes.names.size() < 2) {
    labels[0].first_seen.fail("this row and all others have the label {:?}; check label_column_name",
                              excerpt(labels[0].text));
  }
  notify(fmt::format("{} classes, in this order: {}", classes.names.size(), listed(classes.names)));
  if (trained == 0 || trained == labels.size()) return;
  notify(fmt::format("{}: no training row has the label {:?} ({} such labels in all)",
                     labels[trained].first_seen.text(), excerpt(labels[trained].text),
                     labels.size() - trained));
}

}  // namespace

Labels::Reference Labels::add(const Record& record, const std::string& column) {
  const Cell& cell = record.at(column);
  std::string text(trim(cell.text));
  if (cell.kind == Cell::Kind::kNumbers && cell.numbers.size() == 1) {
    text = fmt::to_string(cell.numbers[0]);
  } else if (cell.kind != Cell::Kind::kScalar || cell.as_integers()) {
    record.place.fail("{:?} is {}; each row needs one class name or one number", column, cell.shown());
  }
  if (text.empty()) record.place.fail("{:?} is empty; give the row a label, or remove it", column);
  auto entry = index_.find(text);
  if (entry == index_.end()) {
    const Label label{.text = text, .number = parse_number(text), .first_seen = record.place};
    const bool quantity = label.number && (quantities_ || is_fraction(label)) && !groups_digits(label, ',');
    if (quantity && ++kept_[has_comma(label) ? 1 : 0] > kKeptQuantities) {
      ++unkept_rows_;
      return {.quantity = static_cast<float>(*label.number)};
    }
    if (labels_.size() == kMaxClasses) {
      record.place.fail("{:?} has more than {} different values, the limit; check label_column_name and task",
                        column, kMaxClasses);
    }
    entry = index_.emplace(text, labels_.size()).first;
    labels_.push_back(label);
  }
  ++labels_[entry->second].rows;
  return {.index = entry->second};
}

Task Labels::infer_task(const ModelFacts& model) const {
  std::int64_t lead_of_numbers = unkept_rows_;
  for (const Label& label : labels_) lead_of_numbers += label.number ? label.rows : -label.rows;
  if (lead_of_numbers <= 0) return Task::kClassification;
  const bool one_output = model.num_labels == 1 && !is_language_task(model.saved_task);
  if (model.saved_task == Task::kRegression || one_output) return Task::kRegression;
  const bool classifier = model.saved_task == Task::kClassification;
  if (std::ranges::any_of(labels_, is_fraction)) return Task::kRegression;
  const auto decimal = std::ranges::find_if(labels_, [](const Label& label) {
    return label.number && label.text.find_first_of(".,") != std::string::npos;
  });
  if (decimal == labels_.end() || classifier) return Task::kClassification;
  decimal->first_seen.fail(
      "the label {} could be a class or a quantity; set task to classification or regression", decimal->text);
}

std::vector<float> Labels::targets() const {
  const auto marks_decimals = [&](char mark) {
    return std::ranges::any_of(labels_, [&](const Label& label) {
      return label.number && label.text.find(mark) != std::string::npos && !groups_digits(label, mark);
    });
  };
  const bool decimal_commas = marks_decimals(',');
  const bool decimal_points = marks_decimals('.');
  std::vector<float> values;
  for (const Label& label : labels_) {
    if (!label.number) {
      label.first_seen.fail("the label is {:?}, but regression needs a finite number", excerpt(label.text));
    }
    if (groups_digits(label, '.') && decimal_commas && !decimal_points) {
      label.first_seen.fail(
          "other labels have decimal commas, so the point in {} could mark thousands; write it without one",
          label.text);
    }
    if (groups_digits(label, ',') && !decimal_commas) {
      label.first_seen.fail("the comma in {} could mark thousands or decimals; write it without one",
                            label.text);
    }
    values.push_back(static_cast<float>(*label.number));
  }
  return values;
}

Classes Labels::classes(const ModelFacts& model, bool integers_are_ids, const Notify& notify) const {
  const Head head = head_of(model);
  if (labels_.empty() && head.names.empty()) {
    throw InputError("the model names no classes, and the job has no labelled rows to take them from");
  }
  if (unkept_rows_ > 0) {
    throw InputError("over {} different labels are fractions; set task to regression", kKeptQuantities);
  }
  const bool integers = std::ranges::all_of(
      labels_, [](const Label& label) { return is_whole_number(label) && !has_comma(label); });
  Classes known = by_name(labels_, head.names);
  if (std::ranges::count(known.ids, -1) == 0 && !(integers && integers_are_ids)) return known;
  if (const auto fraction = std::ranges::find_if(labels_, is_fraction);
      integers_are_ids && fraction != labels_.end()) {
    fraction->first_seen.fail("the label {} is no class; correct it, or set task to regression",
                              fraction->text);
  }
  if (head.binding && !integers) refuse_strays(labels_, head, known);
  Classes classes = integers ? integer_classes(labels_, head, integers_are_ids) : sorted_classes(labels_);
  if (classes.names != head.names) describe_new_classes(labels_, classes, trained_, notify);
  return classes;
}

}  // namespace shardrun::data
