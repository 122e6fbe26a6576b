#include "runtime/data/row_builder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include "runtime/data/chat/columns.h"
#include "runtime/data/formats/readers.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using Integers = std::vector<std::int64_t>;

Integers integers(const Record& record, std::string_view column) {
  const Cell& cell = record.at(column);
  std::optional<Integers> values = cell.as_integers();
  if (!values) record.place.fail("{} is {}; it must be a list of integers", column, cell.shown());
  return std::move(*values);
}

/// One value for each token; `fill` when the row has no such column.
Integers per_token(const Record& record, std::string_view column, std::size_t tokens, std::int64_t fill) {
  Integers values = record.find(column) != nullptr ? integers(record, column) : Integers(tokens, fill);
  if (values.size() != tokens) {
    record.place.fail("{} has {} values, but input_ids has {}; they must match", column, values.size(),
                      tokens);
  }
  return values;
}

void check_range(const Record& record, std::string_view column, const Integers& values, std::int64_t limit,
                 std::string_view reason, std::optional<std::int64_t> exempt = std::nullopt) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    if ((values[i] >= 0 && values[i] < limit) || values[i] == exempt) continue;
    record.place.fail("{}[{}] is {}, but {} is {}; use 0 to {}{}", column, i, values[i], reason, limit,
                      limit - 1, exempt ? ", or -100 for no label" : "");
  }
}

Integers token_labels(const Record& record, const Layout& layout, const ModelFacts& model,
                      std::size_t tokens) {
  if (!layout.language_task) return {};
  if (layout.label_column.empty()) {
    if (record.find("labels") == nullptr) return {};
    record.place.fail("this row has labels, but the first has none; give them for all rows or for none");
  }
  record.at(layout.label_column);
  Integers labels = per_token(record, layout.label_column, tokens, kNoLabel);
  check_range(record, layout.label_column, labels, id_limit(model), "the model's vocab_size", kNoLabel);
  return labels;
}

Integers attention_mask(const Record& record, std::size_t tokens, bool needs_output) {
  Integers mask = per_token(record, "attention_mask", tokens, 1);
  const auto odd = std::ranges::find_if(mask, [](std::int64_t value) { return value != 0 && value != 1; });
  if (odd != mask.end()) record.place.fail("attention_mask[{}] is {}; use 0 or 1", odd - mask.begin(), *odd);
  if (std::ranges::count(mask, 1) > 0) return mask;
  if (needs_output) record.place.fail("attention_mask is all 0, but the row has a label; remove the row");
  // The row adds nothing to the loss, but attention over no token at all is undefined.
  mask[0] = 1;
  return mask;
}

/// transformers' models take these, or trainers such as TRL's do, and the result would differ without them.
constexpr std::array<std::string_view, 14> kUnsupportedInputs{
    "inputs_embeds",  "head_mask",       "encoder_hidden_states", "past_key_values",    "cache_position",
    "logits_to_keep", "shift_labels",    "seq_lengths",           "completion_mask",    "assistant_masks",
    "loss_mask",      "start_positions", "end_positions",         "next_sentence_label"};

void refuse_unsupported_inputs(const Record& record, const ModelFacts& model) {
  for (std::size_t i = 0; i < record.columns.size(); ++i) {
    const std::string& column = record.columns[i];
    if (record.cells[i].kind == Cell::Kind::kNull) continue;
    if (model.types_are_words && column == "token_type_ids") {
      record.place.fail(
          "token_type_ids is not supported for this model, where transformers would add those words' "
          "embeddings to the tokens'; remove the column");
    }
    if (std::ranges::count(kUnsupportedInputs, column) == 0) continue;
    record.place.fail(
        "{} would change the result, and is not supported; remove the column{}", column,
        column.starts_with("completion") || column.starts_with("assistant") || column == "loss_mask"
            ? ", and give labels of -100 where it is 0"
            : "");
  }
}

/// Rows may bring the positions that the model gives their tokens anyway.
void check_positions(const Record& record, const ModelFacts& model, std::span<const Token> tokens) {
  if (std::ranges::count(record.columns, "position_ids") == 0 || record.find("position_ids") == nullptr)
    return;
  const Integers given = per_token(record, "position_ids", tokens.size(), 0);
  const std::int64_t pad = model.pad_token_id.value_or(0);
  std::int64_t counted = 0;
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    const std::int64_t own = model.positions_after_padding ? pad + (tokens[i].id == pad ? 0 : ++counted) : i;
    if (given[i] == own || tokens[i].padding != 0) continue;
    record.place.fail(
        "position_ids[{}] is {}, but only the model's own positions are supported, here {}; give each packed "
        "document a row of its own, and remove the column",
        i, given[i], own);
  }
}

/// As Tokenizer::encode, into an empty vector.
bool encode_framed(std::string_view first, std::optional<std::string_view> second,
                   std::optional<std::int64_t> max_length, const TextOptions& options, Tokenizer& tokenizer,
                   std::vector<Token>& tokens) {
  const auto twice = [&](const auto& from, std::optional<std::int32_t> id) {
    return id && tokens.size() > 1 && from[0].id == *id && from[1].id == *id;
  };
  bool cut = tokenizer.encode(first, second, max_length, tokens);
  if (cut && twice(tokens.begin(), options.start_id)) {
    tokens.clear();
    cut = tokenizer.encode(first, second, *max_length + 1, tokens);
  }
  if (twice(tokens.begin(), options.start_id)) tokens.erase(tokens.begin());
  if (twice(tokens.rbegin(), options.end_id)) tokens.pop_back();
  return cut;
}

/// A CSV file holds them as JSON text.
Cell vectors_of(const Record& record, const std::string& column) {
  const Cell& given = record.at(column);
  Cell cell = given.kind == Cell::Kind::kScalar ? parse_cell(given.text) : given;
  if (cell.kind != Cell::Kind::kNumbers || cell.numbers.empty()) {
    record.place.fail("{:?} is {}; it must be a list of vectors, such as [[0.5, 1], [2, 0]]", column,
                      (cell.kind == Cell::Kind::kOther ? cell : given).shown());
  }
  return cell;
}

/// Appends the EOS token if it is missing, and then cuts the row. Returns whether anything was cut.
bool end_and_cut(const TextOptions& options, std::vector<Token>& tokens) {
  const std::optional<std::int32_t> end = options.eos_id;
  if (end && (tokens.empty() || tokens.back().id != *end))
    tokens.push_back({.id = static_cast<std::uint32_t>(*end)});
  const bool cut = std::ssize(tokens) > *options.max_length;
  if (cut) tokens.resize(*options.max_length);
  return cut;
}

}  // namespace

const std::string& text_of(const Record& record, const std::string& column) {
  const Cell& cell = record.at(column);
  if (cell.kind == Cell::Kind::kOther && has_messages(&cell)) {
    record.place.fail(
        "{:?} is a list of messages, but a chat template is applied only for the task causal_lm, and only if "
        "the first row has messages too",
        column);
  }
  if (cell.kind != Cell::Kind::kScalar) {
    record.place.fail("{:?} is {}, not text; correct it, or set text_column_names", column, cell.shown());
  }
  return cell.text;
}

Integers label_ids(const Record& record, const std::string& column, const ModelFacts& model) {
  Integers labels = integers(record, column);
  check_range(record, column, labels, id_limit(model), "the model's vocab_size", kNoLabel);
  return labels;
}

void fit_to_model(const Record& record, const ModelFacts& model, std::span<Token> tokens) {
  for (Token& token : tokens) {
    if (token.id >= id_limit(model)) {
      record.place.fail(
          "the tokenizer gives id {}, but the model's vocab_size is {}; use the model's own tokenizer",
          std::int64_t{token.id}, model.vocab_size);
    }
    if (model.type_vocab_size == 0) token.type = 0;
    if (token.type > 0 && token.type >= model.type_vocab_size) {
      record.place.fail(
          "the tokenizer gives token type {}, but the model's type_vocab_size is {}; set "
          "text_column_delimiter to join the texts",
          std::int64_t{token.type}, model.type_vocab_size);
    }
  }
}

void add_row(std::span<const Token> tokens, const Integers& labels, bool cut, Rows& rows) {
  for (const Token token : tokens) rows.words.push_back(std::bit_cast<Word>(token));
  for (const std::int64_t label : labels) rows.words.push_back(static_cast<Word>(label));
  const bool unlabelled = !labels.empty() && std::ranges::count(labels, kNoLabel) == std::ssize(labels);
  rows.facts.push_back({static_cast<std::uint32_t>(tokens.size()), cut, unlabelled});
}

void find_frame(Tokenizer& tokenizer, TextOptions& options) {
  std::vector<Token> frame;
  std::vector<Token> framed;
  tokenizer.encode("", std::nullopt, std::nullopt, frame);
  tokenizer.encode("a", std::nullopt, std::nullopt, framed);
  if (frame.empty() || framed.empty()) return;
  if (frame.front().id == framed.front().id) options.start_id = std::int32_t{frame.front().id};
  if (frame.back().id == framed.back().id) options.end_id = std::int32_t{frame.back().id};
}

void add_ready_row(const Record& record, const Layout& layout, const ModelFacts& model, Rows& rows) {
  refuse_unsupported_inputs(record, model);
  const Integers ids = integers(record, "input_ids");
  if (ids.empty()) record.place.fail("input_ids is empty; remove the row");
  if (std::ssize(ids) > length_limit(model)) {
    record.place.fail("input_ids has {} tokens, but the model has {} positions; shorten the row", ids.size(),
                      length_limit(model));
  }
  check_range(record, "input_ids", ids, id_limit(model), "the model's vocab_size");
  Integers types(ids.size());
  if (model.type_vocab_size > 0) {
    types = per_token(record, "token_type_ids", ids.size(), 0);
    check_range(record, "token_type_ids", types, std::min(model.type_vocab_size, Token::kTypeLimit),
                "the model's type_vocab_size");
  }
  const Integers labels = token_labels(record, layout, model, ids.size());
  const bool labelled = !layout.language_task || std::ranges::count(labels, kNoLabel) < std::ssize(labels);
  const Integers mask = attention_mask(record, ids.size(), labelled);

  std::vector<Token> tokens;
  tokens.reserve(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    tokens.push_back({.id = static_cast<std::uint32_t>(ids[i]),
                      .type = static_cast<std::uint32_t>(types[i]),
                      .padding = mask[i] == 0});
  }
  check_positions(record, model, tokens);
  add_row(tokens, labels, false, rows);
}

void add_vector_row(const Record& record, const Layout& layout, const ModelFacts& model, Rows& rows) {
  const std::string& column = layout.input_columns[0];
  const Cell cell = vectors_of(record, column);
  const std::size_t features = layout.format.features;
  if (cell.width > 0 ? cell.width != features : features > 1 && cell.numbers.size() != features) {
    record.place.fail("{:?} is a list of {}{} numbers, but {} vectors of {}", column,
                      cell.width > 0 ? "lists of " : "", cell.width > 0 ? cell.width : cell.numbers.size(),
                      model.features > 0 ? "the model takes" : "the first row has", features);
  }
  const std::size_t length = cell.numbers.size() / features;
  if (static_cast<std::int64_t>(length) > length_limit(model)) {
    record.place.fail("{:?} has {} vectors, but the model takes {}; shorten the row", column, length,
                      length_limit(model));
  }
  if (record.find("attention_mask") != nullptr && integers(record, "attention_mask") != Integers(length, 1)) {
    record.place.fail(
        "attention_mask is not a 1 for each vector; leave out the padding, as rows may differ in length");
  }
  for (const double number : cell.numbers) {
    if (!(std::abs(number) <= std::numeric_limits<float>::max())) {
      record.place.fail("{:?} has {}; features must be finite in fp32", column, number);
    }
    rows.words.push_back(std::bit_cast<Word>(static_cast<float>(number)));
  }
  rows.facts.push_back({.length = static_cast<std::uint32_t>(length)});
}

std::int64_t count_features(const Record& record, const Layout& layout) {
  const Cell cell = vectors_of(record, layout.input_columns[0]);
  return static_cast<std::int64_t>(cell.width > 0 ? cell.width : cell.numbers.size());
}

void add_text_row(const Record& record, const Layout& layout, const ModelFacts& model,
                  const TextOptions& options, Tokenizer& tokenizer, Rows& rows) {
  const std::vector<std::string>& columns = layout.input_columns;
  check_passed_over(record, layout);
  check_plain_text(record, layout);
  std::string text = text_of(record, columns[0]);
  std::optional<std::string_view> second;
  if (columns.size() == 2 && !options.delimiter && !layout.language_task) {
    second = text_of(record, columns[1]);
  } else {
    for (std::size_t i = 1; i < columns.size(); ++i) {
      text += options.delimiter.value_or(" ") + text_of(record, columns[i]);
    }
  }
  std::vector<Token> tokens;
  const bool blank_sample = layout.language_task && options.max_length && trim(text).empty();
  const std::optional<std::int64_t> limit = options.whole_texts ? std::nullopt : options.max_length;
  bool cut = !blank_sample && encode_framed(text, second, limit, options, tokenizer, tokens);
  if (options.whole_texts && !blank_sample) cut = end_and_cut(options, tokens);
  if (tokens.empty() && !layout.language_task) record.place.fail("the text has no tokens; remove the row");
  fit_to_model(record, model, tokens);
  add_row(tokens, {}, cut, rows);
}

void add_completion_row(const Record& record, const Layout& layout, const ModelFacts& model,
                        const TextOptions& options, Tokenizer& tokenizer, Rows& rows) {
  const std::string& prompt = text_of(record, layout.input_columns[0]);
  std::vector<Token> prompt_tokens;
  std::vector<Token> tokens;
  encode_framed(prompt, std::nullopt, std::nullopt, options, tokenizer, prompt_tokens);
  encode_framed(prompt + text_of(record, layout.input_columns[1]), std::nullopt, std::nullopt, options,
                tokenizer, tokens);
  const bool cut = end_and_cut(options, tokens);
  if (tokens.empty()) record.place.fail("the text has no tokens; remove the row");
  fit_to_model(record, model, tokens);

  // A token that spans the end of the prompt, as " the" does after a final space, is the completion's.
  Integers labels;
  bool in_prompt = true;
  for (std::size_t i = 0; layout.format.token_labels && i < tokens.size(); ++i) {
    in_prompt = in_prompt && i < prompt_tokens.size() && prompt_tokens[i].id == tokens[i].id;
    labels.push_back(in_prompt ? std::int64_t{kNoLabel} : std::int64_t{tokens[i].id});
  }
  add_row(tokens, labels, cut, rows);
}

}  // namespace shardrun::data
