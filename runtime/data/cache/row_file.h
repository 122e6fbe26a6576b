#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "runtime/base/files.h"
#include "runtime/base/progress.h"
#include "runtime/config/task.h"
#include "runtime/data/chat/summary.h"
#include "runtime/data/row_ids.h"
#include "runtime/data/rows.h"

/// A job's rows in one file: the words of every record, a table of rows for each part, and the Summary. A row
/// points into the words, so holding rows out, or cutting text into blocks, copies nothing.
namespace shardrun::data {

struct Row {
  /// In words.
  std::int64_t begin = 0;
  std::uint32_t length = 0;
  /// A class, the bits of a regression's target, or the length of its list of labels.
  Word label = 0;
  /// A hash of the rest and of its words.
  std::uint64_t check = 0;
};

/// The rows for training, evaluation or prediction.
struct Part {
  /// Where the index of its rows starts in the cache file.
  std::int64_t offset = 0;
  /// 0 when the job has no such part.
  std::int64_t rows = 0;
  /// Of a row, or of a bin if there are any.
  std::int64_t max_length = 0;
  std::uint64_t fingerprint = 0;
  /// 0 unless the rows are packed. Then a bin is a run of rows, and a table of where each ends follows them.
  std::int64_t bins = 0;
};

/// BERT's recipe: of the chosen tokens 80% become the mask, 10% a random token, and 10% stay.
struct Masking {
  std::int64_t mask_id = 0;
  /// Random tokens are below this. 0 when nothing is masked.
  std::int64_t vocabulary = 0;
  /// Sorted. These are never chosen.
  std::vector<std::int32_t> special_ids;
};

/// All that reading a job's files gives besides their rows, so that a later start opens none of them.
struct Summary {
  config::Task task{};
  RowFormat format;
  /// For a masked language model whose rows bring no labels.
  Masking masking;
  std::vector<std::string> label_names;
  /// The label that each value in a list of labels stands for. Empty if the values are the labels.
  std::vector<std::int32_t> list_meanings;
  /// Sequence to sequence: each row to predict has a target too.
  bool test_has_targets = false;
  RowIds test_ids;
  /// The model's, or more if it must grow.
  std::int64_t vocab_size = 0;
  /// The rows came as ids or vectors, so no tokenizer was used.
  bool ready_rows = false;
  ChatSummary chat;
  /// What the user was told.
  std::vector<std::string> notes;
  Part train;
  Part validation;
  Part test;
};

class RowFile {
 public:
  /// Null if the file is not whole. Throws StorageError.
  static std::shared_ptr<const RowFile> map(File file);
  explicit RowFile(File file) : file_(std::move(file)), mapping_(file_) {}

  const Summary& summary() const { return summary_; }
  Row row(const Part& part, std::int64_t index) const {
    return mapping_.view<Row>(part.offset, part.rows)[index];
  }
  /// The first row of a bin, and the one after its last.
  std::pair<std::int64_t, std::int64_t> bin(const Part& part, std::int64_t index) const;
  /// If they have changed on the disk, it removes the file, so that the next start makes it again, and
  /// throws.
  std::span<const Word> words(const Row& row) const;
  void release() const { mapping_.release(); }

 private:
  [[noreturn]] void discard() const;

  File file_;
  Mapping mapping_;
  Summary summary_;
};

/// A new file, for this user alone, whose name starts with `prefix`. Throws StorageError.
File create_unique(const std::filesystem::path& prefix);
/// The same without a name, so that it goes when the process does.
File create_unnamed(const std::filesystem::path& folder);

/// Buffers the writes to a file, which must outlive it. Throws StorageError.
class Appender {
 public:
  explicit Appender(const File& file) : file_(file) {}

  void append(std::span<const std::byte> bytes);
  template <typename Value>
  void append_one(const Value& value) {
    append(std::as_bytes(std::span(&value, 1)));
  }
  void flush();
  std::int64_t size() const { return written_ + std::ssize(buffer_); }

 private:
  const File& file_;
  std::int64_t written_ = 0;
  std::string buffer_;
};

/// Call its functions in their order here. Throws StorageError.
class RowWriter {
 public:
  /// Both must outlive it.
  RowWriter(const File& file, const Progress& progress) : file_(file), out_(file), progress_(progress) {}

  void add_words(std::span<const Word> words) { out_.append(std::as_bytes(words)); }
  void end_words(RowFormat format);

  /// For each part.
  void add_row(Row row);
  /// In place of add_row(), for all rows of a part that is packed.
  void add_bin(std::span<const Row> rows);
  /// `list_meanings` is as in Summary, and empty for rows to predict.
  Part end_part(bool row_labels, std::span<const std::int32_t> list_meanings);

  void finish(const Summary& summary);

 private:
  /// Keeps this process's share of the file small, and reports progress.
  void note_read(const Mapping& mapping, std::int64_t words);

  const File& file_;
  Appender out_;
  const Progress& progress_;
  RowFormat format_;
  std::optional<Mapping> words_;
  Part part_;
  std::vector<std::int64_t> bin_ends_;
  std::int64_t words_read_ = 0;
  std::int64_t words_released_ = 0;
};

}  // namespace shardrun::data
