#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "runtime/data/dataset.h"
#include "runtime/data/formats/records.h"
#include "runtime/data/layout.h"
#include "runtime/data/rows.h"
#include "runtime/data/tokenizer/tokenizer.h"

namespace shardrun::data {

/// Adds a record's input_ids, and the lists that go with them, as one row. Throws InputError for anything
/// that the model could not take.
void add_ready_row(const Record& record, const Layout& layout, const ModelFacts& model, Rows& rows);

struct TextOptions {
  /// Joins the columns. Unset, two are a pair, and more are joined with a space.
  std::optional<std::string> delimiter;
  /// Unset for text that is cut into blocks later.
  std::optional<std::int64_t> max_length;
};

/// Adds a record's text as one row. A language model's line that is blank, and would be a sample by
/// itself, gives an empty row.
void add_text_row(const Record& record, const Layout& layout, const ModelFacts& model,
                  const TextOptions& options, Tokenizer& tokenizer, Rows& rows);

}  // namespace shardrun::data
