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

namespace shardrun::data {

/// Where a record starts.
struct Place {
  const std::filesystem::path* file = nullptr;
  std::int64_t line = 0;

  std::string text() const { return fmt::format("{}, line {}", file->string(), line); }

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    throw InputError("{}: {}", text(), fmt::format(format, std::forward<Args>(args)...));
  }
};

struct Cell {
  enum class Kind { kNull, kScalar, kIntegers, kOther };

  Kind kind = Kind::kNull;
  /// A scalar as text, be it a string or a number; the start of anything that is of kind kOther.
  std::string text;
  std::vector<std::int64_t> integers;

  /// The value, shortened, for a message.
  std::string shown() const;
  /// Also from text, which is how a CSV file holds a list: "[1, 2, 3]".
  std::optional<std::vector<std::int64_t>> as_integers() const;
};

struct Record {
  Place place;
  std::vector<std::string> columns;
  std::vector<Cell> cells;

  /// Null when the column is absent, or its value is null. Falls back on same_name().
  const Cell* find(std::string_view column) const;
  /// Throws InputError where find() gives null.
  const Cell& at(std::string_view column) const;
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;
  /// False at the end. Takes the same `record` each time. Throws InputError.
  virtual bool next(Record& record) = 0;
  virtual std::int64_t bytes_read() const = 0;
  virtual std::int64_t bytes() const = 0;
};

/// Chooses the format by the file's extension. Each line of plain text is a record with the column "text".
/// `file` must outlive the reader and its records.
std::unique_ptr<RecordReader> open_records(const std::filesystem::path& file, bool keep_linebreaks);

/// Equal but for letter case and the spaces around them.
bool same_name(std::string_view a, std::string_view b);

}  // namespace shardrun::data
