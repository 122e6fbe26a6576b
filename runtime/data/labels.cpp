#include "runtime/data/labels.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/base/input_limits.h"
#include "runtime/base/numbers.h"
#include "runtime/data/layout.h"
#include "runtime/data/limits.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using config::Task;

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

bool has_comma(const Label& label) { return label.text.find(',') != std::string::npos; }

/// "1,250" is 1250 in some countries and 1.25 in others, and so is "1.250".
bool groups_digits(const Label& label, char mark) {
  const std::size_t first = label.text.find_first_of("0123456789");
  const std::size_t at = label.text.find(mark);
  return at != std::string::npos && first < at && label.text[first] != '0' && at - first <= 3 &&
         label.text.size() == at + 4 && label.text.find_first_of("eE") == std::string::npos;
}

/// Whether the labels are 0, 1 and so on without a gap, as the ids of classes are.
bool count_from_zero(const std::vector<Label>& labels) {
  std::set<double> values;
  for (const Label& label : labels) values.insert(label.number.value_or(0));
  return values.size() > 1 && *values.begin() == 0 && *values.rbegin() + 1 == std::ssize(values);
}

}  // namespace

void DeclaredClasses::read(const Record& record, const std::string& column) {
  if (!record.features || record.features == features_) return;
  features_ = record.features;
  check_json_limits(*features_, "the metadata of " + record.place.file->string());
  const auto described = nlohmann::json::parse(*features_, nullptr, /*allow_exceptions=*/false);
  const std::string& stored_name = record.columns[&record.at(column) - record.cells.data()];
  auto place = nlohmann::json::json_pointer("/info/features") / stored_name;
  // A list describes its items in one of two ways, by the library's version.
  if (described.contains(place / "feature")) place /= "feature";
  if (described.contains(place) && described[place].is_array()) place /= std::size_t{0};
  place /= "names";
  if (!described.contains(place) || !described[place].is_array()) return;
  std::vector<std::string> names;
  for (const nlohmann::json& name : described[place]) {
    if (!name.is_string()) return;
    names.push_back(name.get<std::string>());
  }
  // label2id could not tell them apart.
  if (std::set(names.begin(), names.end()).size() != names.size()) return;
  if (!names_.empty() && names != names_) {
    record.place.fail(
        "the file names its classes {}, but an earlier one has {}; save them with the same names",
        excerpt(fmt::format("{}", names), 100), excerpt(fmt::format("{}", names_), 100));
  }
  names_ = std::move(names);
}

Labels::Reference Labels::add(const Record& record, const std::string& column) {
  const Cell& cell = record.at(column);
  std::string text(trim(cell.text));
  if (cell.kind == Cell::Kind::kNumbers && cell.numbers.size() == 1) {
    text = fmt::to_string(cell.numbers[0]);
  } else if (cell.kind != Cell::Kind::kScalar || cell.as_integers()) {
    record.place.fail(
        "{:?} is {}; each row needs one class name or one number. For several, set task to multi_label",
        column, cell.shown());
  }
  if (text.empty()) record.place.fail("{:?} is empty; give the row a label, or remove it", column);
  declared_.read(record, column);
  auto entry = index_.find(text);
  if (entry == index_.end()) {
    const Label label{.text = text, .number = parse_number(text), .first_seen = record.place};
    const bool quantity = label.number && (quantities_ || is_fraction(label)) && !groups_digits(label, ',');
    const bool negative = label.number.value_or(0) < 0;
    if (quantity && !is_negative_mark(label) &&
        ++kept_[has_comma(label) ? 1 : 0][negative ? 1 : 0] > kKeptQuantities) {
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
  if (in_training_) ++labels_[entry->second].training_rows;
  return {.index = entry->second};
}

Task Labels::infer_task(const ModelFacts& model, bool trains) const {
  std::int64_t lead_of_numbers = unkept_rows_;
  for (const Label& label : labels_) lead_of_numbers += label.number ? label.rows : -label.rows;
  if (lead_of_numbers <= 0) return Task::kClassification;
  if (std::ranges::any_of(labels_, is_fraction)) {
    if (model.saved_task != Task::kRegression) refuse_several_in_one(labels_);
    return Task::kRegression;
  }
  const auto decimal = std::ranges::find_if(labels_, [](const Label& label) {
    return label.number && label.text.find_first_of(".,") != std::string::npos;
  });
  const bool one_output = model.num_labels == 1 && !is_language_task(model.saved_task);
  if (model.saved_task == Task::kRegression || one_output) {
    if (!trains || decimal != labels_.end() || !(model.new_head_allowed || count_from_zero(labels_)))
      return Task::kRegression;
    throw InputError(
        "the model is for regression, but the labels are integers that could be classes; set task to "
        "regression, or to classification with ignore_mismatched_sizes");
  }
  if (decimal == labels_.end() || model.saved_task == Task::kClassification) return Task::kClassification;
  decimal->first_seen.fail(
      "the label {} could be a class or a quantity; set task to classification or regression", decimal->text);
}

std::vector<float> Labels::targets(bool task_given) const {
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
  refuse_outlying_marks(labels_, task_given);
  return values;
}

Classes Labels::classes(ClassOptions options, const Notify& notify) const {
  if (unkept_rows_ > 0) {
    throw InputError("over {} different labels are fractions; set task to regression", kKeptQuantities);
  }
  if (!declared_.names().empty()) options.declared = declared_.names();
  return find_classes(labels_, options, notify);
}

}  // namespace shardrun::data
