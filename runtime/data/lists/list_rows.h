#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "runtime/data/cache/row_file.h"
#include "runtime/data/layout.h"
#include "runtime/data/row_builder.h"

/// The tasks whose rows have a list of labels: sequence to sequence, token classification and multi-label.
namespace shardrun::data {

enum class Purpose { kTraining, kValidation, kPrediction };

/// What one of the reading threads has for making a row.
struct RowTools {
  Purpose purpose{};
  std::int64_t thread = 0;
  /// With the vocabulary that rows may use.
  const ModelFacts& model;
  const TextOptions& text;
  /// Null for ready rows.
  Tokenizer* tokenizer = nullptr;
};

class ListRows {
 public:
  virtual ~ListRows() = default;

  /// The same for all rows. `format.label_lists` is set.
  virtual const Layout& layout() const = 0;
  virtual TokenizerOptions tokenizer_options() const { return {}; }
  /// Comes before any row of text. Returns the most tokens in a row, unless that is as for a classifier.
  virtual std::optional<std::int64_t> start(const Tokenizer& /*tokenizer*/, std::size_t /*threads*/) {
    return std::nullopt;
  }
  /// Adds one row. Several threads call it at once. Throws InputError.
  virtual void add(const Record& record, const RowTools& tools, Rows& rows) = 0;
  /// After all rows: sets the task, the classes and what the lists mean. Throws InputError.
  virtual void settle(Summary& summary, const Notify& notify) = 0;
};

/// Null if the job and its first record are for another task. `request` must outlive it. Throws InputError.
std::unique_ptr<ListRows> find_list_rows(const Record& first, const Request& request, bool labelled,
                                         const Notify& notify);

// The rest is for the three implementations.

std::unique_ptr<ListRows> seq2seq_rows(const Record& first, const Request& request, bool labelled,
                                       const Notify& notify);
std::unique_ptr<ListRows> tagged_rows(const Record& first, const Request& request, bool labelled,
                                      const Notify& notify);
std::unique_ptr<ListRows> multi_label_rows(const Record& first, const Request& request, bool labelled,
                                           const Notify& notify);

/// Whether the record has the usual columns of a source and its target.
bool has_source_and_target(const Record& first);
/// Each is empty if the job names no such column and the record has no usual one.
std::string column_of_words(const Record& first, const config::DataConfig& config);
std::string column_of_tags(const Record& first, const config::DataConfig& config);

bool has_ready_ids(const Record& first, const config::DataConfig& config);
std::string ready_label_column(const Record& first, const config::DataConfig& config);
/// Gives the last of the rows its list.
void add_list(std::span<const Word> list, Rows& rows);

}  // namespace shardrun::data
