#include "runtime/data/dataset.h"

#include <algorithm>
#include <cmath>

#include "runtime/data/collate.h"
#include "runtime/data/labels.h"
#include "runtime/data/layout.h"
#include "runtime/data/row_builder.h"

namespace shardrun::data {
namespace {

using config::Task;

constexpr std::int64_t kRowsPerReport = 256;
/// The defaults of the examples' scripts.
constexpr std::int64_t kUsualSampleLength = 128;
constexpr std::int64_t kUsualBlockLength = 1024;

/// Takes the job's files to data sets: reads each into rows, settles the labels, and finishes the rows.
class Loader {
 public:
  Loader(const config::DataConfig& config, std::optional<Task> task, const ModelFacts& model,
         const std::filesystem::path& tokenizer_folder, const Notify& notify)
      : config_(config), task_(task), model_(model), tokenizer_folder_(tokenizer_folder), notify_(notify) {}

  Data load(const Progress& progress) {
    std::optional<Rows> train = read(config_.train_file, progress);
    std::optional<Rows> validation = read(config_.validation_file, progress);
    if (!layout_) throw InputError("the job has no data; set train_file or validation_file");
    Data data{.task = settle_task()};
    data.label_names = settle_labels(data.task, {&train, &validation});
    if (train && !validation && config_.validation_split_percentage > 0) validation = hold_out(*train);

    const Collation collation = collation_for(data.task);
    if (train) {
      data.train = collate(finish(std::move(*train), config_.max_train_samples, "training"), collation);
    }
    if (validation) {
      data.validation =
          collate(finish(std::move(*validation), config_.max_eval_samples, "evaluation"), collation);
    }
    return data;
  }

 private:
  /// One row for each record. Until settle_labels(), `classes` holds indices into labels_.
  std::optional<Rows> read(const config::DataFiles& files, const Progress& progress) {
    if (files.empty()) return std::nullopt;
    const std::filesystem::path& file = files.paths[0];
    // run_mlm.py has no keep_linebreaks, and never keeps them.
    const bool causal =
        task_ ? task_ == Task::kCausalLm : std::ranges::count(model_.tasks, Task::kCausalLm) > 0;
    const auto reader = open_records(file, config_.keep_linebreaks && causal);
    const std::string what = "reading " + file.filename().string();
    Rows rows;
    for (Record record; reader->next(record);) {
      if (!layout_) plan(record);
      if (layout_->ready()) {
        add_ready_row(record, *layout_, model_, rows);
      } else {
        add_text_row(record, *layout_, model_, text_options_, *tokenizer_, rows);
      }
      if (!layout_->language_task) rows.classes.push_back(labels_.add(record, layout_->label_column));
      if (rows.size() % kRowsPerReport == 0) progress(what, reader->bytes_read(), reader->bytes());
    }
    if (rows.size() == 0) throw InputError("{} has no rows", file.string());
    progress(what, reader->bytes(), reader->bytes());
    return rows;
  }

  void plan(const Record& first) {
    layout_ = find_layout(first, config_, task_, model_, notify_);
    if (layout_->ready()) {
      if (model_.type_vocab_size == 0 && first.find("token_type_ids") != nullptr) {
        notify_("token_type_ids is ignored: the model has no token types");
      }
      return;
    }
    tokenizer_.emplace(tokenizer_folder_);
    text_options_.delimiter = config_.text_column_delimiter;
    const bool in_blocks = layout_->language_task && !config_.line_by_line;
    (in_blocks ? block_length_ : text_options_.max_length) = row_length();
  }

  std::string_view length_key() const {
    const bool block_size = layout_->language_task == Task::kCausalLm
                                ? config_.block_size || !config_.max_seq_length
                                : layout_->language_task && config_.block_size && !config_.max_seq_length;
    return block_size ? "block_size" : "max_seq_length";
  }

  std::int64_t row_length() const {
    std::int64_t limit = tokenizer_->max_length();
    if (model_.max_positions > 0) limit = std::min(limit, model_.max_positions);
    const auto given = length_key() == "block_size" ? config_.block_size : config_.max_seq_length;
    if (!given) return std::min(limit, layout_->language_task ? kUsualBlockLength : kUsualSampleLength);
    if (*given < 2) throw InputError("{} is {}; use at least 2", length_key(), *given);
    if (*given > limit)
      notify_(fmt::format("{} is {}; using the model's limit, {}", length_key(), *given, limit));
    return std::min(*given, limit);
  }

  Task settle_task() const {
    if (layout_->language_task) return *layout_->language_task;
    return task_ ? *task_ : labels_.infer_task(model_);
  }

  /// Returns the names of the classes.
  std::vector<std::string> settle_labels(Task task, std::initializer_list<std::optional<Rows>*> parts) const {
    if (is_language_task(task)) return {};
    const bool regression = task == Task::kRegression;
    const std::vector<float> targets = regression ? labels_.targets() : std::vector<float>();
    Labels::Classes classes =
        regression ? Labels::Classes() : labels_.classes(model_, layout_->ready(), notify_);
    for (std::optional<Rows>* part : parts) {
      if (!*part) continue;
      Rows& rows = **part;
      for (const std::int32_t label : std::exchange(rows.classes, {})) {
        if (regression) {
          rows.targets.push_back(targets[label]);
        } else {
          rows.classes.push_back(classes.ids[label]);
        }
      }
    }
    return std::move(classes.names);
  }

  Rows hold_out(Rows& train) const {
    const std::int64_t total = train.size();
    const double percentage = config_.validation_split_percentage;
    // Halves go to the even number, as in Python.
    const auto count =
        static_cast<std::int64_t>(std::nearbyint(percentage * static_cast<double>(total) / 100));
    if (count < 1 || count >= total) {
      throw InputError(
          "validation_split_percentage is {}, which takes {} of the {} rows of {}; change it, or set "
          "validation_file",
          percentage, count, total, config_.train_file.string());
    }
    // Labelled files are often sorted by class, so their first rows would be a poor sample.
    const bool spread = !layout_->language_task;
    const auto held = [&](std::int64_t row) { return spread ? row * count % total < count : row < count; };
    notify_(fmt::format("holding out {} of the {} rows of {} for evaluation", count, total,
                        config_.train_file.paths[0].filename().string()));
    Rows validation = train.select(held);
    train = train.select([&](std::int64_t row) { return !held(row); });
    return validation;
  }

  Rows cut_into_blocks(const Rows& lines, std::string_view purpose) const {
    Rows blocks = lines.in_blocks(*block_length_);
    if (blocks.size() == 0) {
      throw InputError(
          "the {} text, {} tokens in {} lines, fills no block of {}; lower {}, or set line_by_line", purpose,
          lines.tokens.size(), lines.size(), *block_length_, length_key());
    }
    const std::size_t left_over = lines.tokens.size() - blocks.tokens.size();
    if (left_over * 20 > lines.tokens.size()) {
      notify_(fmt::format("{} of the {} text's {} tokens are left over from blocks of {}, and not used",
                          left_over, purpose, lines.tokens.size(), *block_length_));
    }
    return blocks;
  }

  Rows finish(Rows rows, std::optional<std::int64_t> max_rows, std::string_view purpose) const {
    if (block_length_) {
      rows = cut_into_blocks(rows, purpose);
    } else if (layout_->language_task && !layout_->ready()) {
      rows = rows.select([&](std::int64_t row) { return !rows.row(row).empty(); });
    }
    if (max_rows && *max_rows < rows.size())
      rows = rows.select([&](std::int64_t row) { return row < *max_rows; });
    if (rows.size() == 0) throw InputError("the {} data has no row with any text", purpose);
    const auto unlabelled = std::ranges::count(rows.token_labels, kNoLabel);
    if (unlabelled == std::ssize(rows.tokens)) {
      throw InputError("all labels of the {} data are -100, so it has no loss; label some tokens", purpose);
    }
    return rows;
  }

  Collation collation_for(Task task) {
    const std::int64_t pad_id = model_.pad_token_id.value_or(0);
    Collation collation{.task = task, .pad_id = pad_id >= 0 && pad_id < model_.vocab_size ? pad_id : 0};
    if (task != Task::kMaskedLm || !layout_->label_column.empty()) return collation;
    try {
      if (!tokenizer_) tokenizer_.emplace(tokenizer_folder_);
    } catch (const InputError& error) {
      throw InputError("masked_lm needs \"labels\" in each row, or a tokenizer to mask with: {}",
                       error.what());
    }
    const std::optional<std::int32_t> mask_id = tokenizer_->mask_id();
    if (!mask_id || *mask_id >= model_.vocab_size) {
      throw InputError(
          "the tokenizer in {} has no mask token that the model knows; set mask_token in its "
          "tokenizer_config.json",
          tokenizer_folder_.string());
    }
    collation.masking = {.probability = config_.mlm_probability,
                         .mask_id = *mask_id,
                         .vocabulary = std::min(tokenizer_->size(), model_.vocab_size),
                         .special_ids = tokenizer_->special_ids()};
    return collation;
  }

  const config::DataConfig& config_;
  std::optional<Task> task_;
  const ModelFacts& model_;
  const std::filesystem::path& tokenizer_folder_;
  const Notify& notify_;

  /// These follow from the first record.
  std::optional<Layout> layout_;
  std::optional<Tokenizer> tokenizer_;
  TextOptions text_options_;
  std::optional<std::int64_t> block_length_;

  Labels labels_;
};

}  // namespace

Data load(const config::DataConfig& config, std::optional<Task> task, const ModelFacts& model,
          const std::filesystem::path& tokenizer_folder, const Progress& progress, const Notify& notify) {
  return Loader(config, task, model, tokenizer_folder, notify).load(progress);
}

std::vector<std::string> tokenizer_file_names() {
  return {"tokenizer.json",
          "tokenizer_config.json",
          "special_tokens_map.json",
          "added_tokens.json",
          "vocab.txt",
          "vocab.json",
          "merges.txt"};
}

}  // namespace shardrun::data
