#pragma once

#include <cstdint>
#include <string>

#include "runtime/base/error.h"
#include "runtime/base/files.h"

namespace shardrun::weights {

/// Throws the InputError "FILE is damaged: REASON; ...".
[[noreturn]] void fail_damaged(const File& file, std::string_view reason);

/// Reads a stretch of a file in order, a small buffer at a time. Passing its end is an InputError.
class Cursor {
 public:
  Cursor(const File& file, std::int64_t begin, std::int64_t end);

  const File& file() const { return file_; }
  std::int64_t position() const { return position_; }

  /// A little-endian number of up to eight bytes.
  std::uint64_t number(int bytes);
  std::string text(std::uint64_t bytes);
  void skip(std::uint64_t bytes);

 private:
  char next();

  const File& file_;
  std::int64_t position_;
  std::int64_t end_;
  std::string buffer_;
  /// Where in the file the buffer starts.
  std::int64_t buffered_ = 0;
};

}  // namespace shardrun::weights
