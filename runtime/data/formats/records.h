#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/base/progress.h"

namespace shardrun::data {

/// Where a record starts.
struct Place {
  const std::filesystem::path* file = nullptr;
  std::int64_t line = 0;
  /// What `line` counts.
  const char* unit = "line";

  std::string text() const { return fmt::format("{}, {} {}", file->string(), unit, line); }

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    throw InputError("{}: {}", text(), fmt::format(format, std::forward<Args>(args)...));
  }
};

struct Cell {
  enum class Kind { kNull, kScalar, kNumbers, kOther };

  /// The texts of two kinds of kOther.
  static constexpr std::string_view kObjects = "a list with an object";
  static constexpr std::string_view kMessages = "a list of messages";

  Kind kind = Kind::kNull;
  /// A scalar as text, be it a string or a number. For kOther, what it is.
  std::string text;
  /// A list of numbers, or with a `width`, a list of vectors of that many.
  std::vector<double> numbers;
  std::size_t width = 0;
  /// For kOther: the list or the object as JSON. Empty if JSON cannot hold it.
  std::string json;
  /// The file has types, and this scalar is a string there.
  bool is_string = false;

  // For readers. Both do nothing once the cell is not of kind kNumbers.
  /// Makes a vector of the numbers from `start` on.
  void end_vector(std::size_t start) {
    if (kind != Kind::kNumbers) return;
    if (start == 0) width = numbers.size();
    if (width > 0 && numbers.size() - start == width) return;
    if (start > 0 && width == 0) return spoil_list("both numbers and lists");
    spoil_list(start == 0 ? "an empty list"
                          : fmt::format("vectors of {} and of {}", width, numbers.size() - start));
  }
  void spoil_list(std::string_view item) {
    if (kind == Kind::kNumbers) *this = {.kind = Kind::kOther, .text = fmt::format("a list with {}", item)};
  }

  /// The value, shortened, for a message.
  std::string shown() const;
  /// Also from text, which is how a CSV file holds a list: "[1, 2, 3]".
  std::optional<std::vector<std::int64_t>> as_integers() const;
};

struct Record {
  Place place;
  std::vector<std::string> columns;
  std::vector<Cell> cells;
  /// Null, or the JSON in which the `datasets` library describes the file's columns. Its records share it.
  std::shared_ptr<const std::string> features;

  /// Null when the column is absent, or its value is null. Falls back on same_name().
  const Cell* find(std::string_view column) const;
  /// Throws InputError where find() gives null.
  const Cell& at(std::string_view column) const;
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;
  /// False at the end. Throws InputError.
  virtual bool next(Record& record) = 0;
  /// Counts bytes of the file as it is stored, before any decompression.
  virtual std::int64_t bytes_read() const = 0;
};

struct ReadOptions {
  /// The columns that the job names, and those that data often has. They tell a header from a title or prose.
  std::vector<std::string> named_columns;
  std::vector<std::string> usual_columns;
  /// Those of the named ones that hold text.
  std::vector<std::string> text_columns;
  /// Those of the job's first record, once it has been read.
  std::vector<std::string> earlier_columns;
  /// Both are false for a language model's task. They differ when the job names no task.
  bool needs_labels = false;
  bool may_have_labels = false;
  bool keep_linebreaks = false;
  /// If set, it takes the place of each file's own Record::features.
  std::shared_ptr<const std::string> features;
  Progress progress = ignore_progress;
  Notify notify = [](const std::string& /*line*/) {};
};

/// Equal but for letter case and the spaces around them.
bool same_name(std::string_view a, std::string_view b);
/// Whether one of `names` is the same_name() as `name`.
bool among(const std::vector<std::string>& names, std::string_view name);

}  // namespace shardrun::data
