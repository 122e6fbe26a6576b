#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/base/progress.h"
#include "runtime/data/formats/records.h"
#include "runtime/data/request.h"
#include "runtime/data/rows.h"

namespace shardrun::data {

/// The default lengths of rows in the example scripts of transformers.
inline constexpr std::int64_t kUsualSampleLength = 128;
inline constexpr std::int64_t kUsualBlockLength = 1024;

enum class Input { kText, kCompletion, kChat, kIds, kVectors };

/// What the columns of a job's files are for.
struct Layout {
  Input input = Input::kText;
  /// Set for a language model. Otherwise each row has one label, and the labels decide the task.
  std::optional<config::Task> language_task;
  /// Of the text, of the messages, of the prompt and the completion, or of the vectors. Empty for input_ids.
  std::vector<std::string> input_columns;
  /// Of the rows' labels, or of the tokens'. Empty when a language model makes its own.
  std::string label_column;
  RowFormat format;
  /// The columns that a language model leaves out because another comes first.
  std::vector<std::string> passed_over;
  /// Whether the text is in a column that neither the job nor a usual name chose.
  bool guessed_text = false;

  /// Whether the rows are ready: they come as ids or vectors, and so need no tokenizer.
  bool ready() const { return input == Input::kIds || input == Input::kVectors; }
};

/// Takes what the job says, and infers the rest from the first record where that is unambiguous. A job that
/// only predicts is not `labelled`. Throws InputError.
Layout find_layout(const Record& first, const Request& request, bool labelled, const Notify& notify);

/// The columns that are neither in use nor the usual bookkeeping.
std::vector<std::string> spare_columns(const Record& first, const Layout& layout);

/// Refuses a record that has more text in a column that is passed over.
void check_passed_over(const Record& record, const Layout& layout);

/// The kind of language model that the model is. `reason` says why the job needs one. Throws InputError.
config::Task language_task_of(const ModelFacts& model, std::string_view reason);

/// The names that find_layout() knows.
std::vector<std::string> usual_columns();

inline bool is_language_task(std::optional<config::Task> task) {
  return task == config::Task::kCausalLm || task == config::Task::kMaskedLm;
}

/// Whether each row has a list of labels.
inline bool is_list_task(std::optional<config::Task> task) {
  return task == config::Task::kSeq2Seq || task == config::Task::kTokenClassification ||
         task == config::Task::kMultiLabel;
}

/// One more than the highest id that the model takes.
inline std::int64_t id_limit(const ModelFacts& model) {
  return model.vocab_size > 0 ? std::min(model.vocab_size, Token::kIdLimit) : Token::kIdLimit;
}

/// The most tokens or vectors that the model takes in a row.
inline std::int64_t length_limit(const ModelFacts& model) {
  const auto or_any = [](std::int64_t limit) { return limit > 0 ? limit : INT32_MAX; };
  return std::min(or_any(model.max_positions), or_any(model.fixed_length));
}

}  // namespace shardrun::data
