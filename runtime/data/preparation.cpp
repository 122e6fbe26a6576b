#include "runtime/data/preparation.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "runtime/base/host_cores.h"
#include "runtime/config/keys.h"
#include "runtime/data/cache/row_file.h"
#include "runtime/data/chat/chat_rows.h"
#include "runtime/data/chat/templates.h"
#include "runtime/data/classes.h"
#include "runtime/data/formats/open.h"
#include "runtime/data/labels.h"
#include "runtime/data/layout.h"
#include "runtime/data/lists/list_rows.h"
#include "runtime/data/packing.h"
#include "runtime/data/parallel_reader.h"
#include "runtime/data/row_builder.h"

namespace shardrun::data {
namespace {

using config::Task;

/// run_clm.py and run_mlm.py join this many lines at a time, and drop what is left over of each group.
constexpr std::int64_t kLinesPerGroup = 1000;
constexpr std::int64_t kDraftsPerRelease = 1 << 16;
/// As many as one reader can keep busy.
constexpr int kMaxUsualThreads = 16;

/// A record's row, before it is known what its label means and which part it is in.
struct Draft {
  std::int64_t begin = 0;
  RowFacts facts;
  Labels::Reference label;
};

/// The drafts that make a part.
struct Selection {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  /// This many of them, spread evenly, are held out. The part is those, or else the others.
  std::int64_t spread = 0;
  bool takes_spread = false;

  std::int64_t size() const { return end - begin; }
  bool has(std::int64_t index) const { return ((index - begin) * spread % size() < spread) == takes_spread; }
};

class Preparation {
 public:
  Preparation(const Request& request, const File& file, const Progress& progress, const Notify& notify)
      : request_(request),
        config_(request.config),
        model_(request.model),
        progress_(progress),
        notify_([this, &notify](const std::string& line) {
          summary_.notes.push_back(line);
          notify(line);
        }),
        tokenizers_(config_.threads > 0 ? config_.threads : std::min(usable_cores(), kMaxUsualThreads)),
        labels_(request.task == Task::kRegression ||
                (!request.task && model_.saved_task == Task::kRegression)),
        writer_(file, progress),
        draft_file_(create_unnamed(file.path().parent_path())),
        draft_out_(draft_file_) {}

  void run() {
    const bool reads_train_file =
        trains() || config_.validation_split_percentage > 0 || has_unnamed_classes(model_);
    Selection train = reads_train_file ? read(train_file(), Purpose::kTraining) : Selection();
    labels_.end_training();
    Selection validation = read(config_.validation_file, Purpose::kValidation);
    const Selection test = read(config_.test_file, Purpose::kPrediction);
    if (!layout_) throw InputError("the job has no data; set train_file or validation_file");
    summary_.format = layout_->format;
    settle_task_and_labels(train.size() + validation.size() > 0);
    if (train.size() > 0 && validation.size() == 0 && config_.validation_split_percentage > 0) {
      validation = hold_out(train);
    }
    if (summary_.task == Task::kMaskedLm && !layout_->format.token_labels) summary_.masking = masking();
    settle_vocabulary();

    writer_.end_words(layout_->format);
    draft_out_.flush();
    drafts_.emplace(draft_file_);
    if (trains()) summary_.train = write_part(train, config_.max_train_samples, "training", true);
    summary_.validation = write_part(validation, config_.max_eval_samples, "evaluation", true);
    summary_.test = write_part(test, config_.max_predict_samples, "prediction", false);
    writer_.finish(summary_);
  }

 private:
  bool trains() const { return !config_.train_file.empty(); }
  const config::DataFiles& train_file() const {
    return trains() ? config_.train_file : config_.idle_train_file;
  }

  ReadOptions read_options(bool labelled) const {
    const std::optional<Task> task = request_.task;
    // run_mlm.py has no keep_linebreaks, and never keeps them.
    const bool causal =
        task ? task == Task::kCausalLm : std::ranges::count(model_.tasks, Task::kCausalLm) > 0;
    ReadOptions options{
        .named_columns = config_.text_column_names,
        .usual_columns = usual_columns(),
        .text_columns = config_.text_column_names,
        .earlier_columns = first_columns_,
        .needs_labels = task && !is_language_task(task),
        .may_have_labels = !is_language_task(task),
        .keep_linebreaks = config_.keep_linebreaks.value_or(!config_.chat.whole_texts) && causal && labelled,
        .progress = progress_,
        .notify = notify_};
    if (labelled && !config_.label_column_name.empty())
      options.named_columns.push_back(config_.label_column_name);
    if (const std::string& features = config_.dataset.features; !features.empty())
      options.features = std::make_shared<const std::string>(features);
    return options;
  }

  Selection read(const config::DataFiles& files, Purpose purpose) {
    const bool labelled = purpose != Purpose::kPrediction;
    const std::int64_t first = draft_count_;
    if (files.empty()) return {first, first};
    RecordSource source(files, read_options(labelled));
    const std::string name = std::filesystem::path(files.string()).filename().string();
    bool is_first = true;
    const auto next = [&](Record& record) {
      if (!source.next(record)) return false;
      if (!layout_) plan(record, labelled);
      if (!labelled && layout_->language_task) {
        throw InputError(
            "test_file is for classification and regression; for a language model, use validation_file");
      }
      if (!labelled) summary_.test_ids.add(record, std::exchange(is_first, false));
      return true;
    };
    const auto collect = [&](std::span<const Record> records, const Rows& rows) {
      if (records.empty()) return;
      tell_of(rows);
      add_drafts(records, rows, labelled && !layout_->language_task && !lists_);
      progress_((layout_->ready() ? "reading " : "tokenising ") + name, source.bytes_read(), source.bytes());
    };
    read_in_parallel(std::ssize(tokenizers_),
                     {next, std::bind_front(&Preparation::convert, this, purpose), collect});
    return {first, draft_count_};
  }

  void convert(Purpose purpose, const Record& record, std::int64_t thread, Rows& rows) {
    if (lists_) {
      std::optional<Tokenizer>& own = tokenizers_[thread];
      if (tokenizer_ && !own) own.emplace(*tokenizer_);
      return lists_->add(record, {purpose, thread, model_, text_options_, own ? &*own : nullptr}, rows);
    }
    if (layout_->input == Input::kIds) return add_ready_row(record, *layout_, model_, rows);
    if (layout_->input == Input::kVectors) return add_vector_row(record, *layout_, model_, rows);
    std::optional<Tokenizer>& tokenizer = tokenizers_[thread];
    if (!tokenizer) tokenizer.emplace(*tokenizer_);
    if (chats_) return chats_->add(record, thread, *tokenizer, rows);
    const auto add = layout_->input == Input::kText ? add_text_row : add_completion_row;
    add(record, *layout_, model_, text_options_, *tokenizer, rows);
  }

  void tell_of(const Rows& rows) {
    if (spellings_ && !has_shown_a_row_) {
      const std::string row = spellings_->show_a_row(rows, layout_->format);
      has_shown_a_row_ = !row.empty();
      if (has_shown_a_row_) notify_("a row, with its trained tokens in ⟦ ⟧: " + row);
    }
    for (const std::string& note : rows.notes) {
      if (std::ranges::count(summary_.notes, note) == 0) notify_(note);
    }
  }

  void add_drafts(std::span<const Record> records, const Rows& rows, bool row_labels) {
    for (std::size_t i = 0; i < records.size(); ++i) {
      Draft draft{.begin = word_count_, .facts = rows.facts[i]};
      if (layout_->ready()) check_ready_length(records[i], draft.facts.length);
      if (row_labels) draft.label = labels_.add(records[i], layout_->label_column);
      draft_out_.append_one(draft);
      word_count_ += layout_->format.words(draft.facts.length) + draft.facts.list_length;
      ++draft_count_;
    }
    if (added_ids_unused_) {
      const auto is_added = [&](Word word) {
        return std::bit_cast<Token>(word).id >= request_.model.vocab_size;
      };
      added_ids_unused_ = std::ranges::none_of(rows.words, is_added);
    }
    writer_.add_words(rows.words);
  }

  void check_ready_length(const Record& record, std::int64_t length) const {
    const std::optional<std::int64_t> given =
        config_.block_size ? config_.block_size : config_.max_seq_length;
    if (!given || length <= *given) return;
    record.place.fail(
        "the row's length is {}, but {} is {}, and ready rows are never cut; shorten them, or remove the key",
        length, name_of_length(config_.block_size.has_value()), *given);
  }

  /// A model of text may share the tokenizer of a model of images, whose last token only holds an image's
  /// place and is never looked up.
  bool lacks_only_the_image_token() {
    return tokenizer_->size() == model_.vocab_size + 1 &&
           std::ranges::count(tokenizer_->encode_bare("<image_soft_token>"), model_.vocab_size) > 0;
  }

  /// run_clm.py and run_mlm.py give the model a row for each of the tokenizer's ids. The classifiers' scripts
  /// fail at the first id past the model's, so there it grows only for such a row, and not for a tokenizer so
  /// much larger that it is another model's.
  void make_room_for_added_tokens() {
    const std::int64_t size = tokenizer_->size();
    if (!model_.may_grow || size <= model_.vocab_size || lacks_only_the_image_token()) return;
    if (!layout_->language_task && (!trains() || 2 * size > 3 * model_.vocab_size)) return;
    model_.vocab_size = size;
    added_ids_unused_ = !layout_->language_task;
  }

  void settle_vocabulary() {
    const std::int64_t stated = request_.model.vocab_size;
    summary_.vocab_size = added_ids_unused_ ? stated : model_.vocab_size;
    if (summary_.vocab_size == stated) return;
    notify_(fmt::format("the tokenizer has {} ids, so the model's vocab_size grows to that from {}",
                        summary_.vocab_size, stated));
  }

  void plan(const Record& first, bool labelled) {
    lists_ = find_list_rows(first, request_, labelled, notify_);
    layout_ = lists_ ? lists_->layout() : find_layout(first, request_, labelled, notify_);
    first_columns_ = first.columns;
    if (layout_->format.features == ModelFacts::kAnyFeatures)
      layout_->format.features = count_features(first, *layout_);
    if (layout_->input == Input::kIds && model_.type_vocab_size == 0 && !model_.types_are_words &&
        first.find("token_type_ids") != nullptr) {
      notify_("token_type_ids is ignored: the model has no token types");
    }
    summary_.ready_rows = layout_->ready();
    summary_.chat = chat_replacements(config_.chat);
    if (layout_->ready()) return;
    tokenizer_.emplace(request_.tokenizer_folder, lists_ ? lists_->tokenizer_options() : TokenizerOptions());
    make_room_for_added_tokens();
    if (std::ranges::count(model_.tasks, Task::kCausalLm) > 0) find_frame(*tokenizer_, text_options_);
    check_borrowed_tokens(config_.chat, summary_.chat.chat_template, *tokenizer_);
    text_options_.eos_id = eos_id_of(*tokenizer_, summary_.chat.eos_token);
    text_options_.whole_texts = config_.chat.whole_texts && layout_->language_task == Task::kCausalLm;
    if (layout_->input == Input::kCompletion && !text_options_.eos_id) {
      notify_("the tokenizer has no eos_token, so nothing marks the end of a completion");
    }
    text_options_.delimiter = config_.text_column_delimiter;
    if (lists_) text_options_.max_length = lists_->start(*tokenizer_, tokenizers_.size());
    if (text_options_.max_length) return;
    const bool in_blocks = layout_->input == Input::kText && layout_->language_task &&
                           !config_.line_by_line && !text_options_.whole_texts;
    (in_blocks ? block_length_ : text_options_.max_length) = row_length();
    if (layout_->input == Input::kCompletion || layout_->input == Input::kChat)
      spellings_.emplace(request_.tokenizer_folder);
    if (layout_->input != Input::kChat) return;
    chats_.emplace(ChatRows::Options{request_, *layout_, model_, *spellings_, *text_options_.max_length,
                                     std::ssize(tokenizers_)},
                   *tokenizer_, summary_.chat, notify_);
  }

  std::string_view name_of_length(bool block_size) const {
    if (block_size) return "block_size";
    return config_.chat.length_key.empty() ? std::string_view("max_seq_length") : config_.chat.length_key;
  }

  std::string_view length_key() const {
    if (summary_.task == Task::kSeq2Seq) return "max_source_length";
    const bool as_in_trl = layout_->input == Input::kChat || text_options_.whole_texts;
    if (as_in_trl && !config_.block_size && !config_.max_seq_length) return "max_length";
    const bool block_size = layout_->language_task == Task::kCausalLm
                                ? config_.block_size || !config_.max_seq_length
                                : layout_->language_task && config_.block_size && !config_.max_seq_length;
    return name_of_length(block_size);
  }

  std::int64_t row_length() const {
    const std::int64_t limit = std::min(tokenizer_->max_length(), length_limit(model_));
    const auto given = length_key() == "block_size" ? config_.block_size : config_.max_seq_length;
    if (!given && model_.fixed_length > 0) return limit;
    if (!given && length_key() == "block_size" && limit > kUsualBlockLength &&
        limit == tokenizer_->max_length() && model_.max_positions > 0) {
      notify_(fmt::format("block_size is {} by default; run_clm.py would take the tokenizer's limit, {}",
                          kUsualBlockLength, limit));
    }
    if (!given) return std::min(limit, layout_->language_task ? kUsualBlockLength : kUsualSampleLength);
    if (*given < 2) throw InputError("{} is {}; use at least 2", length_key(), *given);
    if (*given > limit) {
      const std::string shown =
          static_cast<double>(*given) < config::kMaxCount ? std::to_string(*given) : "None";
      notify_(fmt::format("{} is {}; using the model's limit, {}", length_key(), shown, limit));
    }
    return std::min(*given, limit);
  }

  void settle_task_and_labels(bool labelled) {
    if (lists_) return lists_->settle(summary_, notify_);
    if (layout_->language_task) {
      summary_.task = *layout_->language_task;
      return;
    }
    summary_.task = request_.task ? *request_.task
                    : labelled    ? labels_.infer_task(model_, trains())
                                  : *model_.saved_task;
    if (summary_.task == Task::kRegression) {
      targets_ = labels_.targets(request_.task.has_value());
    } else {
      Classes classes = labels_.classes({.model = model_,
                                         .trains = trains(),
                                         .integers_are_ids = layout_->ready(),
                                         .task_given = request_.task.has_value(),
                                         .declared = config_.dataset.class_names},
                                        notify_);
      class_ids_ = std::move(classes.ids);
      summary_.label_names = std::move(classes.names);
    }
  }

  Word label_of(const Labels::Reference& label) const {
    if (summary_.task == Task::kClassification) return class_ids_[label.index];
    return std::bit_cast<Word>(label.index < 0 ? label.quantity : targets_[label.index]);
  }

  Selection hold_out(Selection& train) const {
    const std::int64_t total = train.size();
    const double percentage = config_.validation_split_percentage;
    // Halves go to the even number, as in Python.
    const auto count =
        static_cast<std::int64_t>(std::nearbyint(percentage * static_cast<double>(total) / 100));
    if (count < 1 || count >= total) {
      throw InputError(
          "validation_split_percentage is {}, which takes {} of the {} rows of {}; change it, or set "
          "validation_file",
          percentage, count, total, train_file().string());
    }
    notify_(fmt::format("holding out {} of the {} rows of {} for evaluation", count, total,
                        std::filesystem::path(train_file().string()).filename().string()));
    if (layout_->language_task) {
      train.begin += count;
      return {train.begin - count, train.begin};
    }
    // Labelled files are often sorted by class, so their first rows would be a poor sample.
    train.spread = count;
    return {train.begin, train.end, count, true};
  }

  Masking masking() {
    try {
      if (!tokenizer_) tokenizer_.emplace(request_.tokenizer_folder);
    } catch (const InputError& error) {
      throw InputError("masked_lm needs \"labels\" in each row, or a tokenizer to mask with: {}",
                       error.what());
    }
    const std::optional<std::int32_t> mask_id = tokenizer_->mask_id();
    if (!mask_id || *mask_id >= id_limit(model_)) {
      throw InputError(
          "the tokenizer in {} has no mask token that the model knows; set mask_token in its "
          "tokenizer_config.json",
          request_.tokenizer_folder.string());
    }
    return {*mask_id, std::min(tokenizer_->size(), id_limit(model_)), tokenizer_->special_ids()};
  }

  Draft draft_at(std::int64_t index) {
    if (++drafts_read_ % kDraftsPerRelease == 0) drafts_->release();
    return drafts_->view<Draft>(0, draft_count_)[index];
  }

  Part write_part(const Selection& drafts, std::optional<std::int64_t> max_rows, std::string_view purpose,
                  bool labelled) {
    if (drafts.size() == 0) return {};
    const bool row_labels = labelled && !layout_->language_task && !lists_;
    if (block_length_) {
      write_blocks(drafts, max_rows.value_or(INT64_MAX), purpose);
    } else {
      write_samples(drafts, max_rows.value_or(INT64_MAX), purpose, row_labels);
    }
    return writer_.end_part(row_labels,
                            labelled ? std::span(summary_.list_meanings) : std::span<std::int32_t>());
  }

  void write_blocks(const Selection& lines, std::int64_t max_rows, std::string_view purpose) {
    const std::int64_t length = *block_length_;
    std::int64_t blocks = 0;
    std::int64_t tokens = 0;
    for (std::int64_t first = lines.begin; first < lines.end; first += kLinesPerGroup) {
      const Draft last = draft_at(std::min(first + kLinesPerGroup, lines.end) - 1);
      const std::int64_t end = last.begin + last.facts.length;
      std::int64_t begin = draft_at(first).begin;
      drafts_->release();
      for (tokens += end - begin; begin + length <= end; begin += length) {
        if (blocks++ < max_rows)
          writer_.add_row({.begin = begin, .length = static_cast<std::uint32_t>(length)});
      }
    }
    if (blocks == 0) {
      throw InputError(
          "the {} text, {} tokens in {} lines, fills no block of {}; lower {}, or set line_by_line", purpose,
          tokens, lines.size(), length, length_key());
    }
    if (const std::int64_t left_over = tokens - blocks * length; left_over * 20 > tokens) {
      notify_(fmt::format("{} of the {} text's {} tokens are left over from blocks of {}, and not used",
                          left_over, purpose, tokens, length));
    }
  }

  std::int64_t bin_length() const {
    const std::int64_t wanted =
        config_.block_size.value_or(config_.max_seq_length.value_or(kUsualBlockLength));
    return text_options_.max_length.value_or(std::min(wanted, length_limit(model_)));
  }

  void write_samples(const Selection& drafts, std::int64_t max_rows, std::string_view purpose,
                     bool row_labels) {
    std::int64_t rows = 0;
    std::int64_t cut = 0;
    std::int64_t unlabelled = 0;
    // An evaluation has the same loss either way, and without bins it counts rows.
    std::optional<Packer> packer;
    if (config_.packing && purpose == "training") packer.emplace(writer_, bin_length());
    const bool chats = layout_->input == Input::kChat;
    for (std::int64_t index = drafts.begin; index < drafts.end && rows < max_rows; ++index) {
      const Draft draft = draft_at(index);
      if (!drafts.has(index) || draft.facts.length == 0) continue;
      const Row row{draft.begin, draft.facts.length,
                    row_labels ? label_of(draft.label) : draft.facts.list_length};
      if (!chats || !draft.facts.unlabelled) packer ? packer->add(row) : writer_.add_row(row);
      ++rows;
      cut += draft.facts.cut ? 1 : 0;
      unlabelled += draft.facts.unlabelled ? 1 : 0;
    }
    if (rows == 0) throw InputError("the {} data has no row with any text", purpose);
    if (unlabelled == rows && (chats || layout_->input == Input::kCompletion)) {
      throw InputError(
          "no {} row has any of its {} in its first {} tokens, so there is nothing to learn; raise {}",
          purpose, chats ? "answer" : "completion", *text_options_.max_length, length_key());
    }
    if (unlabelled == rows) {
      throw InputError("all labels of the {} data are -100, so it has no loss; label some tokens", purpose);
    }
    if (packer) notify_(packer->finish());
    if (cut == 0) return;
    const std::string_view fate =
        chats ? "keep none of their answer, and are left out" : "keep none of their completion";
    notify_(fmt::format("{} of the {} {} rows are cut to {} tokens ({}){}", cut, rows, purpose,
                        *text_options_.max_length, length_key(),
                        unlabelled > 0 && !lists_ ? fmt::format("; {} {}", unlabelled, fate) : ""));
  }

  const Request& request_;
  const config::DataConfig& config_;
  /// With the vocabulary that rows may use.
  ModelFacts model_;
  const Progress& progress_;
  Summary summary_;
  Notify notify_;

  /// These follow from the first record.
  std::optional<Layout> layout_;
  /// Null unless each row has a list of labels.
  std::unique_ptr<ListRows> lists_;
  std::vector<std::string> first_columns_;
  std::optional<Tokenizer> tokenizer_;
  TextOptions text_options_;
  std::optional<std::int64_t> block_length_;
  std::optional<Spellings> spellings_;
  std::optional<ChatRows> chats_;
  bool has_shown_a_row_ = false;
  /// The vocabulary of a classifier has room for added tokens, and no row so far has one.
  bool added_ids_unused_ = false;
  /// A copy for each thread, made when it first has work.
  std::vector<std::optional<Tokenizer>> tokenizers_;

  Labels labels_;
  /// By the index of a label.
  std::vector<std::int32_t> class_ids_;
  std::vector<float> targets_;

  RowWriter writer_;
  std::int64_t word_count_ = 0;
  File draft_file_;
  Appender draft_out_;
  std::int64_t draft_count_ = 0;
  std::optional<Mapping> drafts_;
  std::int64_t drafts_read_ = 0;
};

}  // namespace

void prepare_rows(const Request& request, const File& file, const Progress& progress, const Notify& notify) {
  Preparation(request, file, progress, notify).run();
}

}  // namespace shardrun::data
