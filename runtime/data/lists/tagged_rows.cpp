#include <algorithm>
#include <bit>
#include <map>

#include <fmt/ranges.h>

#include "runtime/data/lists/cells.h"
#include "runtime/data/lists/list_classes.h"
#include "runtime/data/lists/list_rows.h"
#include "runtime/data/unicode.h"

namespace shardrun::data {
namespace {

/// Token classification. A row's list has an entry for each token, which is 0 if it has no label. In a row to
/// predict, it is otherwise one more than the word that the token starts. In the others it is tag_entry().
class TaggedRows final : public ListRows {
 public:
  TaggedRows(const Request& request, Layout layout) : request_(request), layout_(std::move(layout)) {}

  const Layout& layout() const override { return layout_; }
  TokenizerOptions tokenizer_options() const override { return {.words = true}; }

  std::optional<std::int64_t> start(const Tokenizer& tokenizer, std::size_t /*threads*/) override {
    return std::min(request_.config.max_seq_length.value_or(tokenizer.max_length()),
                    length_limit(request_.model));
  }

  void add(const Record& record, const RowTools& tools, Rows& rows) override {
    const bool predicts = tools.purpose == Purpose::kPrediction;
    Rows row;
    std::vector<std::int32_t> owners;
    const std::size_t words =
        layout_.ready() ? add_ids(record, tools, row, owners) : add_words(record, tools, row, owners);
    if (predicts && owners.empty()) record.place.fail("the text has no tokens; remove the row");
    const std::vector<std::int32_t> tags =
        predicts ? std::vector<std::int32_t>() : read_tags(record, words, tools);
    std::vector<Word> list(owners.size());
    for (std::size_t i = 0; i < owners.size(); ++i) {
      const bool continues = i > 0 && owners[i] == owners[i - 1];
      if (owners[i] < 0 || (continues && (predicts || !request_.config.label_all_tokens))) continue;
      list[i] = predicts ? owners[i] + 1 : tag_entry(tags[owners[i]], continues);
    }
    row.facts[0].unlabelled = !predicts && std::ranges::count(list, 0U) == std::ssize(list);
    rows.words.insert(rows.words.end(), row.words.begin(), row.words.end());
    rows.facts.push_back(row.facts[0]);
    add_list(list, rows);
  }

  void settle(Summary& summary, const Notify& notify) override {
    summary.task = config::Task::kTokenClassification;
    Classes classes = tags_.classes(request_, summary.task, layout_.ready(), notify);
    std::map<std::string, std::int32_t> ids;
    for (const std::string& name : classes.names) ids.emplace(name, ids.size());
    summary.list_meanings = {kNoLabel};
    for (const std::int32_t id : classes.ids) {
      // Only a word's first token begins an entity.
      const std::string& name = classes.names[id];
      const auto inner = name.starts_with("B-") ? ids.find("I-" + name.substr(2)) : ids.end();
      summary.list_meanings.insert(summary.list_meanings.end(),
                                   {id, inner != ids.end() ? inner->second : id});
    }
    if (std::ranges::none_of(classes.names, [](const std::string& name) { return name.find('-') == 1; }))
      notify(
          "no class is named like B-PER or I-PER, so go by eval_accuracy and not by the scores of entities");
    summary.label_names = std::move(classes.names);
  }

 private:
  static Word tag_entry(std::int32_t tag, bool continues) {
    return tag < 0 ? 0 : (2 * tag) + (continues ? 2 : 1);
  }

  // These two give each token its word, or -1, and return the number of words.

  std::size_t add_words(const Record& record, const RowTools& tools, Rows& row,
                        std::vector<std::int32_t>& owners) const {
    const std::vector<std::string> words = items_at(record, layout_.input_columns[0], " \t");
    std::vector<Token> tokens;
    const bool cut = tools.tokenizer->encode_words(words, *tools.text.max_length, tokens, owners);
    fit_to_model(record, tools.model, tokens);
    add_row(tokens, {}, cut, row);
    return words.size();
  }

  /// Each token is a word. Those to predict are the real ones, or those with labels if the row has any.
  std::size_t add_ids(const Record& record, const RowTools& tools, Rows& row,
                      std::vector<std::int32_t>& owners) const {
    add_ready_row(record, layout_, tools.model, row);
    const bool predicts = tools.purpose == Purpose::kPrediction;
    const auto labels = predicts ? list_items(record.find(layout_.label_column)) : std::nullopt;
    const bool marked = labels && labels->size() == row.words.size() &&
                        std::ranges::count(*labels, kUntagged) < std::ssize(*labels);
    std::int32_t words = 0;
    for (std::size_t i = 0; i < row.words.size(); ++i) {
      const bool skipped =
          marked ? (*labels)[i] == kUntagged : predicts && std::bit_cast<Token>(row.words[i]).padding != 0;
      owners.push_back(skipped ? -1 : words++);
    }
    return words;
  }

  /// The index of each word's tag, or -1.
  std::vector<std::int32_t> read_tags(const Record& record, std::size_t words, const RowTools& tools) {
    const std::string& column = layout_.label_column;
    const std::vector<std::string> items = items_at(record, column, " \t");
    if (items.size() != words) {
      record.place.fail("{:?} has {} labels, but {:?} has {} items; give one for each", column, items.size(),
                        layout_.ready() ? "input_ids" : layout_.input_columns[0], words);
    }
    std::vector<std::string> given = items;
    std::erase(given, kUntagged);
    const std::vector<std::int32_t> indices =
        tags_.add(record, column, given, tools.purpose == Purpose::kTraining);
    std::vector<std::int32_t> tags;
    auto next = indices.begin();
    std::ranges::transform(items, std::back_inserter(tags),
                           [&](const std::string& item) { return item == kUntagged ? -1 : *next++; });
    return tags;
  }

  static constexpr std::string_view kUntagged = "-100";

  const Request& request_;
  Layout layout_;
  ListedLabels tags_;
};

/// The columns that hold lists, for rows whose columns have no usual names.
std::vector<std::string> list_columns(const Record& first) {
  std::vector<std::string> columns;
  for (std::size_t i = 0; i < first.columns.size(); ++i) {
    if (list_items(&first.cells[i])) columns.push_back(first.columns[i]);
  }
  return columns;
}

}  // namespace

std::string column_of_words(const Record& first, const config::DataConfig& config) {
  if (!config.text_column_names.empty()) return config.text_column_names[0];
  const std::string usual = first_column(first, {"tokens", "words"});
  const std::vector<std::string> lists = list_columns(first);
  const bool plain = lists.size() == 2 || (lists.size() == 1 && first.columns.size() == 1);
  return usual.empty() && plain ? lists[0] : usual;
}

std::string column_of_tags(const Record& first, const config::DataConfig& config) {
  if (!config.label_column_name.empty()) return config.label_column_name;
  const std::string usual = first_column(first, {"ner_tags", "tags", "labels", "label", "ner"});
  std::vector<std::string> lists = list_columns(first);
  std::erase_if(lists, [&](const auto& name) { return same_name(name, column_of_words(first, config)); });
  return usual.empty() && lists.size() == 1 ? lists[0] : usual;
}

std::unique_ptr<ListRows> tagged_rows(const Record& first, const Request& request, bool labelled,
                                      const Notify& notify) {
  const config::DataConfig& config = request.config;
  Layout layout{.format = RowFormat{.label_lists = true}};
  if (has_ready_ids(first, config)) {
    layout.input = Input::kIds;
    layout.label_column = ready_label_column(first, config);
    notify(fmt::format("the tokens are in \"input_ids\", and their labels in {:?}", layout.label_column));
    if (config.label_all_tokens)
      notify("label_all_tokens has no effect: the rows have a label for each token");
    return std::make_unique<TaggedRows>(request, std::move(layout));
  }
  std::string words = column_of_words(first, config);
  if (words.empty()) words = first_column(first, {"text", "sentence"});
  layout.input_columns = {words};
  layout.label_column = column_of_tags(first, config);
  const auto missing = [&](const std::string& column) {
    return column.empty() || !among(first.columns, column);
  };
  if (missing(words) || config.text_column_names.size() > 1 ||
      (labelled && (missing(layout.label_column) || same_name(words, layout.label_column)))) {
    throw InputError(
        "token classification needs a list of words and a list of their tags, but the columns of {} are {}; "
        "name two of them in text_column_name and label_column_name",
        first.place.file->string(), excerpt(fmt::format("{}", first.columns), 300));
  }
  notify(fmt::format("the words are in {:?}{}", words,
                     labelled ? fmt::format(", and their tags in {:?}", layout.label_column) : ""));
  return std::make_unique<TaggedRows>(request, std::move(layout));
}

}  // namespace shardrun::data
