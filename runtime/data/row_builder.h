#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/data/formats/records.h"
#include "runtime/data/layout.h"
#include "runtime/data/rows.h"
#include "runtime/data/tokenizer/tokenizer.h"

/// Each adds a record as one row, and throws InputError for anything that the model could not take.
namespace shardrun::data {

const std::string& text_of(const Record& record, const std::string& column);

/// A list of the model's ids and kNoLabel.
std::vector<std::int64_t> label_ids(const Record& record, const std::string& column, const ModelFacts& model);

/// Refuses ids and types that the model lacks, and clears the types for a model without any.
void fit_to_model(const Record& record, const ModelFacts& model, std::span<Token> tokens);

/// `labels` is empty, or has one for each token.
void add_row(std::span<const Token> tokens, const std::vector<std::int64_t>& labels, bool cut, Rows& rows);

/// Adds a record that is already tokenised: its input_ids, and the lists that go with them.
void add_ready_row(const Record& record, const Layout& layout, const ModelFacts& model, Rows& rows);

void add_vector_row(const Record& record, const Layout& layout, const ModelFacts& model, Rows& rows);

struct TextOptions {
  /// What joins the columns. If it is unset, two columns form a pair, and more are joined with a space.
  std::optional<std::string> delimiter;
  /// Unset for text that is cut into blocks later.
  std::optional<std::int64_t> max_length;
  /// Tokens that the tokenizer adds, and that rendered chat text already has. A row gets each once.
  std::optional<std::int32_t> start_id;
  std::optional<std::int32_t> end_id;
  /// What ends a completion, and with `whole_texts` every text.
  std::optional<std::int32_t> eos_id;
  bool whole_texts = false;
};

/// Sets `start_id` and `end_id`, where the tokenizer puts such tokens around every text.
void find_frame(Tokenizer& tokenizer, TextOptions& options);

/// A language model's line that is blank, and would be a sample by itself, gives an empty row.
void add_text_row(const Record& record, const Layout& layout, const ModelFacts& model,
                  const TextOptions& options, Tokenizer& tokenizer, Rows& rows);

/// The prompt and the completion as one text, and then the token that ends a sequence.
void add_completion_row(const Record& record, const Layout& layout, const ModelFacts& model,
                        const TextOptions& options, Tokenizer& tokenizer, Rows& rows);

/// The numbers in each vector of this record, for a model that takes any.
std::int64_t count_features(const Record& record, const Layout& layout);

}  // namespace shardrun::data
