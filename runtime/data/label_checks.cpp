#include "runtime/data/label_checks.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <string_view>

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include "runtime/base/text.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

/// Up to this many labels are too few for an alphabet.
constexpr std::size_t kFewLabels = 12;
/// This many labels that occur once are no chance, and fewer if they are sentences.
constexpr std::int64_t kManySingles = 20;
constexpr std::int64_t kManySentences = 6;

constexpr std::string_view kListClasses = "list the classes in id2label in the model's config.json";

/// What spreadsheets, databases and data frames write for a missing value.
bool is_gap(const Label& label) {
  constexpr std::array<std::string_view, 16> kGaps{
      "nan",    "<na>", "\\n", "#n/a", "#div/0!", "#value!",   "#ref!",     "#num!",
      "#name?", "null", "n/a", "-",    "?",       "undefined", "unlabeled", "unlabelled"};
  return std::ranges::count(kGaps, lower_case(label.text)) > 0;
}

/// Other words for a missing value, which some data uses as the name of a class.
bool may_be_gap(const Label& label) {
  constexpr std::array<std::string_view, 5> kWords{"none", "na", "nil", "inf", "-inf"};
  return std::ranges::count(kWords, lower_case(label.text)) > 0 || is_negative_mark(label);
}

/// The training rows of the median class, not counting what may be a gap.
std::int64_t median_rows(const std::vector<Label>& labels) {
  std::vector<std::int64_t> rows;
  for (const Label& label : labels) {
    if (!is_gap(label) && !may_be_gap(label)) rows.push_back(label.training_rows);
  }
  std::ranges::sort(rows);
  return rows.empty() ? 0 : rows[(rows.size() - 1) / 2];
}

bool is_like_a_class(std::int64_t rows, std::int64_t median) {
  return rows > 0 && rows <= 5 * median && median <= 5 * rows;
}

/// The lowest label that is_negative_mark(). Null if there is none, or if other labels are negative too.
const Label* lowest_mark(const std::vector<Label>& labels) {
  const Label* lowest = nullptr;
  for (const Label& label : labels) {
    if (label.number.value_or(0) >= 0) continue;
    if (!is_negative_mark(label)) return nullptr;
    if (lowest == nullptr || label.number < lowest->number) lowest = &label;
  }
  return lowest;
}

std::set<double> values_from_zero(const std::vector<Label>& labels) {
  std::set<double> values;
  for (const Label& label : labels) {
    if (label.number && *label.number >= 0) values.insert(*label.number);
  }
  return values;
}

[[noreturn]] void refuse_gap(const Label& label, std::string_view cause, bool task_helps) {
  label.first_seen.fail("the label is {}, {}; remove such rows, or if it is a class, {}{}",
                        label.number ? label.text : fmt::format("{:?}", excerpt(label.text)), cause,
                        task_helps ? "set task to classification, or " : "", kListClasses);
}

/// Such as "unknown" or "about 3". A class such as "3+" has a digit, and several rows.
void refuse_words_among_numbers(const std::vector<Label>& labels, std::int64_t median, bool task_given) {
  std::int64_t numbers = 0;
  std::int64_t lead_in_rows = 0;
  for (const Label& label : labels) {
    numbers += label.number ? 1 : 0;
    lead_in_rows += label.number ? label.rows : -label.rows;
  }
  if (numbers < 2 || (2 * numbers < std::ssize(labels) && lead_in_rows <= 0)) return;
  const bool all_single = std::ranges::max(labels, {}, &Label::rows).rows == 1;
  for (const Label& label : labels) {
    const bool has_digit = label.text.find_first_of("0123456789") != std::string::npos;
    if (label.number || (has_digit && (label.rows > 1 || all_single))) continue;
    const bool may_be_class = is_like_a_class(label.training_rows, median);
    if (!may_be_class || !task_given) refuse_gap(label, "and the others are numbers", may_be_class);
  }
}

/// Without the brackets and quotes of a list as Python prints it.
std::string_view bare(std::string_view item) {
  constexpr std::string_view kWrapping = " []()'\"";
  item.remove_prefix(std::min(item.find_first_not_of(kWrapping), item.size()));
  return item.substr(0, item.find_last_not_of(kWrapping) + 1);
}

}  // namespace

bool is_negative_mark(const Label& label) {
  return label.number &&
         std::ranges::count(std::array{-1., -9., -99., -100., -999., -9999.}, *label.number) > 0;
}

void refuse_negative_marks(const std::vector<Label>& labels, bool fill_head, bool task_given) {
  const Label* mark = lowest_mark(labels);
  if (mark == nullptr) return;
  // It may be spelled in several ways.
  std::int64_t rows = 0;
  for (const Label& label : labels) rows += label.number == mark->number ? label.training_rows : 0;
  const std::set<double> others = values_from_zero(labels);
  const bool possible = mark->number == -1 && rows > 0;
  if (possible && (fill_head || others == std::set{1.})) return;
  const bool likely = possible && is_like_a_class(rows, median_rows(labels));
  if (likely && task_given) return;
  refuse_gap(*mark, "which marks a row without one", likely);
}

void refuse_outlying_marks(const std::vector<Label>& labels, bool task_given) {
  const Label* mark = lowest_mark(labels);
  if (mark == nullptr) return;
  const std::set<double> others = values_from_zero(labels);
  if (others.size() < 2) return;
  const double range = *others.rbegin() - *others.begin();
  const double gap = *others.begin() - *mark->number;
  const bool plain = mark->number != -1 && gap > range;
  if (!plain && (task_given || gap <= range / static_cast<double>(others.size() - 1))) return;
  mark->first_seen.fail(
      "the label is {}, which marks a row without one, as the others are {} to {}; remove such rows{}",
      mark->text, *others.begin(), *others.rbegin(),
      plain ? "" : ", or if it is a target, set task to regression");
}

void refuse_missing_labels(const std::vector<Label>& labels, bool task_given) {
  const bool among_values = std::ranges::all_of(labels, [](const Label& label) {
    return label.number || is_gap(label) || may_be_gap(label) || among({"true", "false"}, label.text);
  });
  const bool signs = std::ranges::count(labels, "+", &Label::text) > 0;
  const std::int64_t median = median_rows(labels);
  for (const Label& label : labels) {
    if ((!is_gap(label) && !may_be_gap(label)) || (signs && label.text == "-")) continue;
    if (among_values && !label.number) refuse_gap(label, "and the others are numbers or truth values", false);
    if (is_gap(label) || 2 * label.training_rows < median)
      refuse_gap(label, "which marks a row without one", false);
  }
  refuse_words_among_numbers(labels, median, task_given);
}

void refuse_free_text(const std::vector<Label>& labels, bool task_given) {
  const auto is_single = [](const Label& label) { return label.training_rows <= 1; };
  const std::int64_t singles = std::ranges::count_if(labels, is_single);
  const std::int64_t sentences = std::ranges::count_if(
      labels, [&](const Label& label) { return is_single(label) && is_sentence(label.text); });
  const bool plain = sentences >= kManySentences && 2 * sentences > std::ssize(labels);
  if (!plain && (task_given || singles < kManySingles || 2 * singles <= std::ssize(labels))) return;
  const Label& first = *std::ranges::find_if(labels, is_single);
  if (std::ranges::all_of(labels, [](const Label& label) { return label.number.has_value(); })) {
    first.first_seen.fail(
        "{} of the {} different labels occur once, so they could be ids or quantities; check "
        "label_column_name, or set task to classification or regression",
        singles, labels.size());
  }
  first.first_seen.fail(
      "the labels, such as {:?}, are free text: {} of the {} different ones occur once. To learn to write "
      "them, name the columns prompt and completion, and take a causal model. If they are classes, {}{}",
      excerpt(first.text), singles, labels.size(), plain ? "" : "set task to classification, or ",
      kListClasses);
}

void refuse_several_in_one(const std::vector<Label>& labels) {
  std::set<std::string_view> known;
  for (const Label& label : labels) known.insert(bare(label.text));
  known.erase("");
  for (const Label& label : labels) {
    const std::vector<std::string_view> items = absl::StrSplit(label.text, absl::ByAnyChar(",|;"));
    // Ratings in halves have a decimal comma in many countries.
    if (items.size() < 2 || (label.number && items[1] == "5")) continue;
    const bool printed_list = label.text.starts_with("['") || label.text.starts_with("[\"");
    if (!printed_list &&
        !std::ranges::all_of(items, [&](std::string_view item) { return known.contains(bare(item)); }))
      continue;
    label.first_seen.fail(
        "the label {:?} is several labels; give each row one, or set task to multi_label. If it is {}, {}",
        excerpt(label.text), label.number ? "a number" : "a class",
        label.number ? "set task to regression" : kListClasses);
  }
}

void refuse_twins(const std::vector<Label>& labels) {
  std::map<std::string, const Label*> spellings;
  for (const Label& label : labels) {
    std::string key = folded(label.text);
    const std::size_t last = key.find_last_not_of('0');
    if (label.number && last != std::string::npos && key[last] == '.') key.resize(last);
    if (key.ends_with('.')) key.pop_back();
    const auto [entry, is_new] = spellings.emplace(key, &label);
    const bool of_alphabet = labels.size() > kFewLabels && !label.number && key.size() < 2;
    if (is_new || of_alphabet) continue;
    label.first_seen.fail("the label {:?} is nearly {:?} ({}); spell them alike, or rename one",
                          excerpt(label.text), excerpt(entry->second->text),
                          entry->second->first_seen.text());
  }
}

}  // namespace shardrun::data
