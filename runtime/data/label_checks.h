#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// One of the distinct labels of a job's files.
struct Label {
  std::string text;
  /// Set when the text is a finite number.
  std::optional<double> number;
  Place first_seen;
  std::int64_t rows = 0;
  /// Those in train_file. In a job that reads none, all of them.
  std::int64_t training_rows = 0;
};

inline bool is_fraction(const Label& label) {
  return label.number && *label.number != std::trunc(*label.number);
}

/// One of the numbers that data sets, surveys and the Trainer write for a row without a label.
bool is_negative_mark(const Label& label);

// Each of the rest throws InputError for labels that probably do not mean what they would be taken for.
// Labels that the model's id2label lists are not checked. A mark is a value, such as -1, that stands for a
// missing label.

/// Refuses marks among integer classes. `fill_head` says that the labels are a run as long as the model's
/// head.
void refuse_negative_marks(const std::vector<Label>& labels, bool fill_head, bool task_given);
/// Refuses marks among the targets of a regression.
void refuse_outlying_marks(const std::vector<Label>& labels, bool task_given);
/// Refuses the signs of a missing label among classes that are not all integers.
void refuse_missing_labels(const std::vector<Label>& labels, bool task_given);

/// Refuses labels of which most occur only once, as answers, ids and quantities do.
void refuse_free_text(const std::vector<Label>& labels, bool task_given);
/// Refuses a label that lists several others, such as "joy,anger" beside "joy" and "anger".
void refuse_several_in_one(const std::vector<Label>& labels);
/// "good", "Good" and "good." would be three classes, and so would 1 and 1.0, which nobody means.
void refuse_twins(const std::vector<Label>& labels);

}  // namespace shardrun::data
