#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/data/dataset.h"
#include "runtime/data/formats/records.h"

namespace shardrun::data {

/// What the columns of a job's files are for.
struct Layout {
  /// Set for a language model. Otherwise each row has one label, and the labels decide the task.
  std::optional<config::Task> language_task;
  /// Empty when the rows hold ready input_ids.
  std::vector<std::string> text_columns;
  /// Of the rows' labels, or of the tokens'. Empty when a language model makes its own.
  std::string label_column;

  bool ready() const { return text_columns.empty(); }
};

/// Takes what the job says, and infers the rest from the first record where that is unambiguous.
/// Throws InputError.
Layout find_layout(const Record& first, const config::DataConfig& config, std::optional<config::Task> task,
                   const ModelFacts& model, const Notify& notify);

inline bool is_language_task(std::optional<config::Task> task) {
  return task == config::Task::kCausalLm || task == config::Task::kMaskedLm;
}

}  // namespace shardrun::data
