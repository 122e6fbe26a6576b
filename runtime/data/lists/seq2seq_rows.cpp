#include <algorithm>
#include <atomic>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "runtime/data/lists/cells.h"
#include "runtime/data/lists/generation.h"
#include "runtime/data/lists/list_rows.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

using ColumnPair = std::pair<std::string, std::string>;

constexpr const char* kTranslation = "translation";

std::vector<ColumnPair> usual_pairs() {
  return {{"text", "summary"},      {"document", "summary"},
          {"dialogue", "summary"},  {"article", "highlights"},
          {"article", "summary"},   {"article", "abstract"},
          {"prompt", "completion"}, {"source", "target"},
          {"input", "target"},      {"inputs", "targets"},
          {"input", "output"},      {"input_text", "target_text"},
          {"src", "tgt"},           {"text", "target"},
          {"question", "answer"},   {"source_text", "target_text"}};
}

/// The name in `names` for a language, which may be a tokenizer's code such as de_DE. Empty if there is none.
std::string name_for_language(const std::vector<std::string>& names, const std::string& language) {
  for (const std::string& name : {language, language.substr(0, language.find('_'))}) {
    if (!name.empty() && std::ranges::count(names, name) > 0) return name;
  }
  return "";
}

/// The record's object of translations, as a record with a column for each language.
Record translations_of(const Record& record) {
  const Cell& cell = record.at(kTranslation);
  const auto object =
      nlohmann::json::parse(cell.json.empty() ? cell.text : cell.json, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) {
    record.place.fail(R"("translation" is {}; it must be an object such as {{"en": "...", "de": "..."}})",
                      cell.shown());
  }
  Record texts{.place = record.place};
  for (const auto& [language, text] : object.items()) {
    texts.columns.push_back(language);
    texts.cells.push_back(text.is_string() ? Cell{.kind = Cell::Kind::kScalar, .text = text} : Cell());
  }
  return texts;
}

/// A row's list is its target's ids.
class Seq2SeqRows final : public ListRows {
 public:
  Seq2SeqRows(const Request& request, Layout layout, bool nested)
      : request_(request), config_(request.config.seq2seq), layout_(std::move(layout)), nested_(nested) {}

  const Layout& layout() const override { return layout_; }
  TokenizerOptions tokenizer_options() const override { return {.language = config_.source_lang}; }

  std::optional<std::int64_t> start(const Tokenizer& tokenizer, std::size_t threads) override {
    check_languages(tokenizer.family());
    if (has_languages(tokenizer.family()) || tokenizer.family() == Family::kMarian) {
      const TokenizerOptions options{.language = config_.target_lang, .targets = true};
      target_tokenizers_.assign(threads, Tokenizer(request_.tokenizer_folder, options));
    }
    return std::min(request_.config.max_seq_length.value_or(kUsualSourceLength),
                    length_limit(request_.model));
  }

  void add(const Record& record, const RowTools& tools, Rows& rows) override {
    if (layout_.ready()) return add_ids(record, tools, rows);
    add_texts(nested_ ? translations_of(record) : record, tools, rows);
  }

  void settle(Summary& summary, const Notify& notify) override {
    summary.task = config::Task::kSeq2Seq;
    summary.test_has_targets = !test_lacks_target_;
    if (empty_rows_ > 0)
      notify(fmt::format("{} rows are left out, since a text of theirs is empty", empty_rows_.load()));
    if (cut_targets_ > 0)
      notify(fmt::format("{} targets are cut short (max_target_length and val_max_target_length)",
                         cut_targets_.load()));
  }

 private:
  void check_languages(Family family) const {
    const std::string& type = request_.model.model_type;
    if (has_languages(family) && (config_.source_lang.empty() || config_.target_lang.empty())) {
      throw InputError(
          "this model marks each text with its language; set source_lang and target_lang, or lang");
    }
    const bool multilingual = type == "mbart" || type == "m2m_100" || type == "nllb-moe" ||
                              type == "plbart" || type.starts_with("seamless_m4t");
    if (multilingual && (family == Family::kOther || family == Family::kUnnamed)) {
      throw InputError(
          "the language tokens of the tokenizer in {} are not supported; tokenise the data yourself, and "
          "give "
          "rows of input_ids and labels",
          request_.tokenizer_folder.string());
    }
  }

  /// Unset if the job sets none.
  std::optional<std::int64_t> given_target_length(Purpose purpose) const {
    return purpose != Purpose::kTraining && config_.val_max_target_length ? config_.val_max_target_length
                                                                          : config_.max_target_length;
  }

  void add_texts(const Record& record, const RowTools& tools, Rows& rows) {
    const bool predicts = tools.purpose == Purpose::kPrediction;
    const auto text_or_none = [&](const std::string& column, bool optional) -> std::string {
      if (record.find(column) == nullptr && (optional || among(record.columns, column))) return "";
      return text_of(record, column);
    };
    std::string source;
    for (const std::string& column : layout_.input_columns) {
      if (&column != layout_.input_columns.data())
        source += request_.config.text_column_delimiter.value_or(" ");
      source += text_or_none(column, false);
    }
    const std::string target =
        layout_.label_column.empty() ? "" : text_or_none(layout_.label_column, predicts);
    if (!predicts && (source.empty() || target.empty())) {
      ++empty_rows_;
      rows.facts.emplace_back();
      return;
    }
    std::vector<Token> tokens;
    const bool cut =
        tools.tokenizer->encode(config_.source_prefix + source, std::nullopt, tools.text.max_length, tokens);
    if (tokens.empty()) record.place.fail("the text has no tokens; remove the row");
    fit_to_model(record, tools.model, tokens);
    const std::vector<Word> list =
        target.empty() ? std::vector<Word>() : encode_target(record, target, tools);
    add_row(tokens, {}, cut, rows);
    add_target(list, tools.purpose, rows);
  }

  std::vector<Word> encode_target(const Record& record, const std::string& text, const RowTools& tools) {
    Tokenizer& tokenizer = target_tokenizers_.empty() ? *tools.tokenizer : target_tokenizers_[tools.thread];
    const std::int64_t limit =
        std::min(given_target_length(tools.purpose).value_or(kUsualTargetLength), length_limit(tools.model));
    std::vector<Token> tokens;
    if (tokenizer.encode(text, std::nullopt, limit, tokens)) ++cut_targets_;
    fit_to_model(record, tools.model, tokens);
    std::vector<Word> ids;
    std::ranges::transform(tokens, std::back_inserter(ids), [](Token token) -> Word { return token.id; });
    return ids;
  }

  void add_ids(const Record& record, const RowTools& tools, Rows& rows) {
    for (const char* column : {"decoder_input_ids", "decoder_inputs_embeds", "global_attention_mask"}) {
      if (record.find(column) != nullptr)
        record.place.fail("{} would change the result, and is not supported; remove the column", column);
    }
    const bool absent = tools.purpose == Purpose::kPrediction && record.find(layout_.label_column) == nullptr;
    const std::vector<std::int64_t> labels =
        absent ? std::vector<std::int64_t>() : label_ids(record, layout_.label_column, tools.model);
    const std::int64_t limit =
        std::min(given_target_length(tools.purpose).value_or(INT64_MAX), length_limit(tools.model));
    if (std::ssize(labels) > limit) {
      record.place.fail(
          "{} has {} tokens, but max_target_length or the model allows {}, and ready rows are never cut",
          layout_.label_column, labels.size(), limit);
    }
    add_ready_row(record, layout_, tools.model, rows);
    add_target(std::vector<Word>(labels.begin(), labels.end()), tools.purpose, rows);
  }

  void add_target(std::span<const Word> ids, Purpose purpose, Rows& rows) {
    const bool none = std::ranges::count(ids, static_cast<Word>(kNoLabel)) == std::ssize(ids);
    if (none && purpose == Purpose::kPrediction) test_lacks_target_ = true;
    rows.facts.back().unlabelled = none && purpose != Purpose::kPrediction;
    add_list(ids, rows);
  }

  const Request& request_;
  const config::Seq2SeqConfig& config_;
  Layout layout_;
  /// The layout's columns are the keys of the object in "translation".
  bool nested_;
  /// One for each thread. Empty if targets are encoded as sources are.
  std::vector<Tokenizer> target_tokenizers_;
  std::atomic<std::int64_t> empty_rows_ = 0;
  std::atomic<std::int64_t> cut_targets_ = 0;
  std::atomic<bool> test_lacks_target_ = false;
};

/// Each is empty if it cannot be told.
ColumnPair guess_pair(const Record& first, const config::DataConfig& config, bool labelled) {
  const std::string source = name_for_language(first.columns, config.seq2seq.source_lang);
  const std::string target = name_for_language(first.columns, config.seq2seq.target_lang);
  if (!source.empty() && source != target && !(labelled && target.empty())) return {source, target};
  const std::vector<std::string>& named = config.text_column_names;
  // Alpaca's "input" is only the smaller part of what the model must read.
  for (const auto& pair : among(first.columns, "instruction") ? std::vector<ColumnPair>() : usual_pairs()) {
    if (among(first.columns, pair.first) && (!labelled || among(first.columns, pair.second)) &&
        !among(named, pair.second) && !same_name(pair.first, config.label_column_name)) {
      return pair;
    }
  }
  const std::vector<std::string> spare =
      spare_columns(first, {.input_columns = named, .label_column = config.label_column_name});
  const std::size_t sources = named.empty() ? 1 : 0;
  const bool needs_target = config.label_column_name.empty() && (labelled || spare.size() > sources);
  if (spare.empty() || spare.size() != sources + (needs_target ? 1 : 0)) return {};
  return {spare.front(), needs_target ? spare.back() : ""};
}

void choose_columns(const Record& first, const config::DataConfig& config, bool labelled, Layout& layout) {
  const auto [source, target] = guess_pair(first, config, labelled);
  layout.input_columns = config.text_column_names.empty() ? std::vector{source} : config.text_column_names;
  layout.label_column = config.label_column_name.empty() ? target : config.label_column_name;
  const auto missing = [&](const std::string& column) {
    return column.empty() || !among(first.columns, column);
  };
  if (std::ranges::none_of(layout.input_columns, missing) && !(labelled && missing(layout.label_column)))
    return;
  throw InputError(
      "a sequence-to-sequence model needs a source and a target, but the columns of {} are {}; name them in "
      "text_column and summary_column",
      first.place.file->string(), excerpt(fmt::format("{}", first.columns), 300));
}

void choose_languages(const Record& texts, const config::DataConfig& config, bool labelled, Layout& layout) {
  const std::vector<std::string>& named = config.text_column_names;
  const std::string& target =
      config.label_column_name.empty() ? config.seq2seq.target_lang : config.label_column_name;
  layout.input_columns = {
      name_for_language(texts.columns, named.empty() ? config.seq2seq.source_lang : named[0])};
  layout.label_column = name_for_language(texts.columns, target);
  const std::string& source = layout.input_columns[0];
  if (!source.empty() && source != layout.label_column && !(labelled && layout.label_column.empty())) return;
  texts.place.fail(
      "the translations are in {}; set source_lang and target_lang to two of those, or text_column and "
      "summary_column if the tokenizer has other codes",
      excerpt(fmt::format("{}", texts.columns), 300));
}

}  // namespace

bool has_source_and_target(const Record& first) {
  return among(first.columns, kTranslation) ||
         std::ranges::any_of(usual_pairs(), [&](const ColumnPair& pair) {
           return among(first.columns, pair.first) && among(first.columns, pair.second);
         });
}

std::unique_ptr<ListRows> seq2seq_rows(const Record& first, const Request& request, bool labelled,
                                       const Notify& notify) {
  const config::DataConfig& config = request.config;
  Layout layout{.format = RowFormat{.label_lists = true}};
  if (has_ready_ids(first, config)) {
    layout.input = Input::kIds;
    layout.label_column = ready_label_column(first, config);
    notify(fmt::format("the source's tokens are in \"input_ids\", and the target's in {:?}",
                       layout.label_column));
    if (!config.seq2seq.source_prefix.empty()) notify("source_prefix has no effect: the rows are tokenised");
    return std::make_unique<Seq2SeqRows>(request, std::move(layout), false);
  }
  const Cell* translation = first.find(kTranslation);
  const bool nested = translation != nullptr && first_column(first, config.text_column_names).empty() &&
                      (translation->kind == Cell::Kind::kOther || translation->text.starts_with('{'));
  if (nested) {
    choose_languages(translations_of(first), config, labelled, layout);
  } else {
    choose_columns(first, config, labelled, layout);
  }
  notify(fmt::format("the source is in {}{}", layout.input_columns,
                     labelled ? fmt::format(", and the target in {:?}", layout.label_column) : ""));
  return std::make_unique<Seq2SeqRows>(request, std::move(layout), nested);
}

}  // namespace shardrun::data
