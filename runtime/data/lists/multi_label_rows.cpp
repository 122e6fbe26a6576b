#include <algorithm>
#include <mutex>

#include "runtime/base/numbers.h"
#include "runtime/data/lists/cells.h"
#include "runtime/data/lists/list_classes.h"
#include "runtime/data/lists/list_rows.h"

namespace shardrun::data {
namespace {

/// A row's list has an index for each item of its cell. Whether those are classes, or a 0 or a 1 for every
/// class, is known only once all rows are read.
class MultiLabelRows final : public ListRows {
 public:
  MultiLabelRows(const Request& request, Layout layout) : request_(request), layout_(std::move(layout)) {}

  const Layout& layout() const override { return layout_; }

  void add(const Record& record, const RowTools& tools, Rows& rows) override {
    const std::vector<Word> list =
        tools.purpose == Purpose::kPrediction ? std::vector<Word>() : read_labels(record, tools.purpose);
    if (layout_.ready()) {
      add_ready_row(record, layout_, tools.model, rows);
    } else {
      add_text_row(record, layout_, tools.model, tools.text, *tools.tokenizer, rows);
    }
    add_list(list, rows);
  }

  void settle(Summary& summary, const Notify& notify) override {
    summary.task = config::Task::kMultiLabel;
    const std::vector<Label>& labels = labels_.all();
    const bool bits = !labels.empty() && std::ranges::all_of(labels, [](const Label& label) {
      return label.number == 0 || label.number == 1;
    });
    // Rows that all listed both of two classes would have nothing to teach.
    if (bits && longest_.items >= 2 && shortest_.items == longest_.items) {
      notify("each row's labels are a 0 or a 1 for every class");
      summary.format.multi_hot = true;
      summary.label_names = names_for_vectors(request_.model, longest_.items, notify);
      for (const Label& label : labels)
        summary.list_meanings.push_back(static_cast<std::int32_t>(*label.number));
      return;
    }
    if (bits && longest_.items > 2) {
      shortest_.place.fail("{:?} has {} zeros and ones, but {} has {}; give each row one for every class",
                           layout_.label_column, shortest_.items, longest_.place.text(), longest_.items);
    }
    Classes classes = labels_.classes(request_, summary.task, layout_.ready(), notify);
    summary.label_names = std::move(classes.names);
    summary.list_meanings = std::move(classes.ids);
  }

 private:
  struct Extreme {
    std::size_t items = 0;
    Place place;
  };

  std::vector<Word> read_labels(const Record& record, Purpose purpose) {
    const std::string& column = layout_.label_column;
    const Cell& cell = record.at(column);
    const bool one_name = cell.kind == Cell::Kind::kScalar && request_.model.label2id.contains(cell.text);
    const std::vector<std::string> items =
        one_name ? std::vector{cell.text} : items_at(record, column, ",;|");
    for (const std::string& item : items) {
      const std::optional<double> number = to_number<double>(item);
      // In a list of strings, "4.2" is a name.
      if (!number || cell.kind == Cell::Kind::kOther || *number <= 0 || *number >= 1) continue;
      record.place.fail("{:?} has {}; list the row's classes, or give a 0 or a 1 for every class", column,
                        item);
    }
    const std::vector<std::int32_t> indices =
        labels_.add(record, column, items, purpose == Purpose::kTraining);
    const std::scoped_lock lock(mutex_);
    if (items.size() > longest_.items) longest_ = {items.size(), record.place};
    if (items.size() < shortest_.items) shortest_ = {items.size(), record.place};
    return {indices.begin(), indices.end()};
  }

  const Request& request_;
  Layout layout_;
  ListedLabels labels_;
  std::mutex mutex_;
  Extreme longest_;
  Extreme shortest_{.items = SIZE_MAX};
};

}  // namespace

std::unique_ptr<ListRows> multi_label_rows(const Record& first, const Request& request, bool labelled,
                                           const Notify& notify) {
  Request named = request;
  named.task = config::Task::kMultiLabel;
  Layout layout = find_layout(first, named, labelled, notify);
  layout.format.label_lists = true;
  return std::make_unique<MultiLabelRows>(request, std::move(layout));
}

}  // namespace shardrun::data
